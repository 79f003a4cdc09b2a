//! The facts that a step may ask for. `executor::facts` reads them.

use std::collections::BTreeMap;

use drover_proto::{Vmid, pb};

use crate::disks::Disks;
use crate::driver::{Failure, Presence, State};
use crate::pve::ha_rules::{HaConfig, WantedRules};
use crate::pve::replication::Job;
use crate::pve::{Config, ProcessId, Stamps, Storage};
use crate::vm_config::ExpectedConfig;

/// What has been read for one decision.
pub struct Seen<'a> {
    /// The guest's own config; empty unless the guest is here and ours.
    pub config: &'a Config,
    /// The parts of the step whose commands have just been run.
    pub parts_run: &'a [String],
    /// The last answer to a question counts.
    pub answers: Vec<(Question, Answer)>,
}

/// For each line, makes a variant of `Question` and of `Answer`, and the method of `Seen` that pairs them.
macro_rules! facts {
    ($($(#[$doc:meta])* $fact:ident: $method:ident($($argument:ident: $key:ty)?) -> $answer:ty;)*) => {
        #[derive(Debug, PartialEq)]
        pub enum Question { $($fact $(($key))?),* }

        #[expect(clippy::large_enum_variant, reason = "a decision holds only a few")]
        pub enum Answer { $($fact($answer)),* }

        impl Seen<'_> {
            $($(#[$doc])* pub fn $method(&self $(, $argument: $key)?) -> Result<$answer, Question> {
                let question = Question::$fact $(($argument))?;
                match self.answers.iter().rfind(|(asked, _)| *asked == question) {
                    None => Err(question),
                    Some((_, Answer::$fact(answer))) => Ok(answer.clone()),
                    Some(_) => unreachable!("{question:?} was given another question's answer"),
                }
            })*
        }
    };
}

facts! {
    /// The guest's QEMU process.
    Process: process() -> Option<ProcessId>;
    /// The pid of the `qm cleanup` that follows the guest's last process, while that runs.
    CleanupPid: cleanup_pid() -> Option<i32>;
    IsHaResource: is_ha_resource() -> bool;
    HaKeepsRunning: ha_keeps_running() -> bool;
    /// HA, and not `qm` itself, would migrate it.
    IsUnderHa: is_under_ha() -> bool;
    /// Why HA's migration of the guest failed, if one has since the guest's last command.
    HaMigrationFailure: ha_migration_failure() -> Option<Failure>;
    /// The guest's last task is older than HA takes to act on a request.
    HaIsOverdue: ha_is_overdue() -> bool;
    Ha: ha_config() -> HaConfig;
    /// `None` while the version of Proxmox is not known.
    WantedHaRules: wanted_ha_rules() -> Option<WantedRules>;
    ReplicationJobs: replication_jobs() -> Vec<Job>;
    Members: members() -> Vec<pb::Member>;
    IsQuorate: is_quorate() -> bool;
    Bridges: bridges() -> Vec<String>;
    Storages: storages() -> Vec<Storage>;
    Pools: pools() -> BTreeMap<String, Vec<Vmid>>;
    /// Empty when it is not known.
    PveVersion: pve_version() -> String;
    /// Read anew, even for the guest's own VMID.
    ConfigOf: config_of(vmid: Vmid) -> Option<Config>;
    /// Read anew.
    Presence: presence() -> Presence;
    /// Who is working on a VM that has a `lock:` line.
    LockHolder: lock_holder(vmid: Vmid) -> Option<String>;
    FlockHolder: flock_holder(vmid: Vmid) -> Option<String>;
    ExclusiveFlockHolder: exclusive_flock_holder(vmid: Vmid) -> Option<String>;
    /// A task in the coordinator's last report still runs, or someone holds the VMID's flock.
    IsBeingWorkedOn: is_being_worked_on() -> bool;
    /// The VMID and state that another guest's driver on this node last reported.
    ReportOf: report_of(uid: String) -> Option<(u32, State)>;
    /// One of these volumes that another guest has attached, and that guest.
    OtherUser: other_user(volumes: Vec<String>) -> Option<(String, Vmid)>;
    Expected: expected_config() -> ExpectedConfig;
    /// This and the facts below ask a storage, which is slow and may hang.
    Disks: disks() -> Disks;
    /// `None` while a storage is unavailable.
    DisksIfAvailable: disks_if_available() -> Option<Disks>;
    /// A setting is written, and takes effect only at a restart.
    HasPendingDrift: has_pending_drift() -> bool;
    /// Of the volumes in another VM's config.
    StampsOf: stamps_of(vm: (Vmid, Box<Config>)) -> Stamps;
    /// Of all the volumes on a storage that are named for the guest.
    StampsOn: stamps_on(storage: String) -> Stamps;
}

impl<'a> Seen<'a> {
    pub fn new(config: &'a Config, parts_run: &'a [String]) -> Self {
        Self { config, parts_run, answers: Vec::new() }
    }

    /// One of the step's commands has just been run.
    pub fn has_acted(&self) -> bool {
        !self.parts_run.is_empty()
    }

    pub fn is_running(&self) -> Result<bool, Question> {
        Ok(self.process()?.is_some())
    }
}
