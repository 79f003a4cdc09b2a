//! The driver's pure decisions, against a node that is only a struct.

mod build;
mod erase;
mod moves;
mod ownership;
mod power;
mod replace;
mod rollback;

use std::collections::BTreeMap;

use drover_proto::pb::report::State;
use drover_proto::{Uid, Vmid, pb};

use super::Failure;
use super::error::Halt;
use super::guest::{Condition, Guest};
use super::order::{OperationKind, Order};
use super::ownership::Presence;
use super::steps::{self, Action, Answer, Decision, Need, Question, Seen, Undecided};
use crate::disks::tests::disks_of;
use crate::disks::{Disks, LedgerEntry};
use crate::journal::Step;
use crate::pve::config::Config;
use crate::pve::configure::Extras;
use crate::pve::ha_rules::HaConfig;
use crate::pve::process::ProcessId;
use crate::pve::stamps::Stamps;
use crate::pve::storage;
use crate::vm_config::{ExpectedConfig, Marker};

const STORAGES: &str = "lvmthin: s\n\nlvm: thick\n\nnfs: nas\n";
/// A boot disk and the data disk `db`, which drover made, and a disk that someone added.
const VM: &str = "boot: order=scsi0\ntags: drover\nscsi0: s:vm-100-disk-0,size=4G\n\
                  scsi1: s:vm-100-disk-1,serial=db,size=1G\nscsi2: s:vm-100-disk-2,size=1G\n";

fn config(text: &str) -> Config {
    Config::parse(text.as_bytes())
}

fn vmid(number: u32) -> Vmid {
    number.try_into().unwrap()
}

/// A config that carries our marker for this VMID and uid.
fn marked(number: u32, uid: &str, text: &str) -> Config {
    let mark = pb::Mark { uid: uid.into(), ..Default::default() };
    let marker = Marker { ca: "ca".into(), vmid: vmid(number), mark };
    Config { description: marker.to_string(), ..config(text) }
}

/// The node's answers.
#[derive(Default)]
struct Node {
    running: bool,
    cleanup_pid: Option<i32>,
    in_ha: bool,
    ha_keeps_running: bool,
    ha_failure: Option<Failure>,
    ha_is_overdue: bool,
    no_quorum: bool,
    pools: BTreeMap<String, Vec<Vmid>>,
    version: &'static str,
    /// By VMID; ours too, if it differs from `Case::presence`.
    configs: BTreeMap<u32, Config>,
    lock_holder: Option<String>,
    /// The VMID, and whether the flock is exclusive.
    flock: Option<(u32, bool)>,
    worked_on: bool,
    reports: BTreeMap<String, (u32, State)>,
    /// A volume that guest 200 has attached.
    shared_volume: Option<&'static str>,
    storage_down: bool,
    pending_drift: bool,
    stamps: Stamps,
}

/// The VM prod/web under VMID 100 on node `a`.
struct Case {
    guest: Guest,
    presence: Presence,
    node: Node,
    parts_run: Vec<String>,
    ledger: Option<Vec<LedgerEntry>>,
    /// By the last decision.
    asked: Vec<String>,
}

impl Case {
    /// About to be built.
    fn new() -> Self {
        let mut order = Order::for_rollback(Uid::from([1; 16]), Vmid::MIN);
        (order.goal, order.revision, order.spec.node) = (pb::Goal::Present, 1, "a".into());
        (order.fleet, order.name) = ("prod".into(), "web".into());
        let mut guest = Guest::new(order, None, "a".parse().unwrap(), "ca".into());
        guest.begin_revision();
        let (node, parts_run, ledger, asked) = Default::default();
        Self { guest, presence: Presence::Absent, node, parts_run, ledger, asked }
    }

    /// Built as `VM`, and now given this operation.
    fn built(kind: OperationKind) -> Self {
        let mut case = Self::new();
        let db = pb::DataDisk {
            name: "db".into(),
            storage: "s".into(),
            bytes: 1 << 30,
            keep: false,
            ..Default::default()
        };
        case.guest.order.settings.data_disks = vec![db];
        case.guest.order.operation.set_kind(kind);
        case.set_config(VM);
        case.guest.note_created(&config(VM));
        let report = &mut case.guest.entry.report;
        (case.guest.order.revision, report.revision, report.settled_revision) = (2, 2, 1);
        report.system_disks = vec!["scsi0".into()];
        case.ledger = Some(case.disks().entries());
        case
    }

    fn set_config(&mut self, text: &str) {
        self.presence = Presence::Ours(config(text));
    }

    fn config(&self) -> Config {
        if let Presence::Ours(config) = &self.presence { config.clone() } else { Config::default() }
    }

    fn disks(&self) -> Disks {
        disks_of(&self.config(), self.ledger.as_deref(), &self.guest.disk_history(None))
    }

    /// The operator agrees to erase the volumes at these config keys.
    fn consent_to(&mut self, keys: &[&str]) {
        let disks = self.disks();
        let volumes = disks.infos().filter(|it| keys.contains(&it.key.as_str())).cloned().collect();
        self.guest.order.consent = Some(pb::Consent { volumes, ..Default::default() });
    }

    fn protect(&mut self) {
        self.guest.entry.report.protection = Some(pb::Protection::new(true, [], 1));
    }

    /// One of the step's commands has just been run.
    fn after(&mut self, part: &str) -> &mut Self {
        self.parts_run.push(part.into());
        self
    }

    fn answer(&self, question: &Question) -> Result<Answer, Halt> {
        use {Answer as A, Question as Q};
        let node = &self.node;
        let flock = |vmid: &Vmid, exclusive_only: bool| {
            let held = node.flock.filter(|it| it.0 == vmid.get() && (it.1 || !exclusive_only));
            held.map(|_| "pid 7".to_owned())
        };
        Ok(match question {
            Q::Process => A::Process(node.running.then(|| ProcessId::of_this_boot(7, 7))),
            Q::CleanupPid => A::CleanupPid(node.cleanup_pid),
            Q::IsHaResource => A::IsHaResource(node.in_ha),
            Q::HaKeepsRunning => A::HaKeepsRunning(node.ha_keeps_running),
            Q::IsUnderHa => A::IsUnderHa(node.in_ha),
            Q::HaMigrationFailure => A::HaMigrationFailure(node.ha_failure.clone()),
            Q::HaIsOverdue => A::HaIsOverdue(node.ha_is_overdue),
            Q::Ha => A::Ha(HaConfig::default()),
            Q::WantedHaRules => A::WantedHaRules(None),
            Q::ReplicationJobs => A::ReplicationJobs(Vec::new()),
            Q::Members => A::Members(Vec::new()),
            Q::IsQuorate => A::IsQuorate(!node.no_quorum),
            Q::Bridges => A::Bridges(vec!["vmbr0".into()]),
            Q::Storages => A::Storages(storage::parse(STORAGES)),
            Q::Pools => A::Pools(node.pools.clone()),
            Q::PveVersion => A::PveVersion(node.version.into()),
            Q::ConfigOf(vmid) => {
                A::ConfigOf(match (node.configs.get(&vmid.get()), &self.presence) {
                    (None, Presence::Ours(own)) if *vmid == Vmid::MIN => Some(own.clone()),
                    (config, _) => config.cloned(),
                })
            }
            Q::Presence => A::Presence(self.presence.clone()),
            Q::LockHolder(_) => A::LockHolder(node.lock_holder.clone()),
            Q::FlockHolder(vmid) => A::FlockHolder(flock(vmid, false)),
            Q::ExclusiveFlockHolder(vmid) => A::ExclusiveFlockHolder(flock(vmid, true)),
            Q::IsBeingWorkedOn => A::IsBeingWorkedOn(node.worked_on),
            Q::ReportOf(uid) => A::ReportOf(node.reports.get(uid).copied()),
            Q::OtherUser(volumes) => {
                let shared = volumes.iter().find(|it| Some(it.as_str()) == node.shared_volume);
                A::OtherUser(shared.map(|volume| (volume.clone(), vmid(200))))
            }
            Q::Expected => A::Expected(ExpectedConfig {
                ha_rules: None,
                peers: Default::default(),
                vmid: Vmid::MIN,
                settings: self.guest.order.settings.clone(),
                extras: Extras { storages: storage::parse(STORAGES), ..Extras::default() },
                stale_process: String::new(),
            }),
            Q::Disks if node.storage_down => return Err(Halt::storage_unavailable("down".into())),
            Q::Disks => A::Disks(self.disks()),
            Q::DisksIfAvailable => A::DisksIfAvailable((!node.storage_down).then(|| self.disks())),
            Q::HasPendingDrift => A::HasPendingDrift(node.pending_drift),
            Q::StampsOf((_, config)) => {
                let own = node.stamps.iter().filter(|(it, _)| config.volumes().contains(it));
                A::StampsOf(own.map(|(volume, stamp)| (volume.clone(), stamp.clone())).collect())
            }
            Q::StampsOn(_) => A::StampsOn(node.stamps.clone()),
        })
    }

    /// As `executor::decide` does it.
    fn decide<T>(&mut self, step: impl Fn(&mut Guest, &Seen) -> Decision<T>) -> Result<T, Halt> {
        let (config, parts_run) = (self.config(), self.parts_run.clone());
        let mut seen = Seen::new(&config, &parts_run);
        self.asked.clear();
        loop {
            match step(&mut self.guest, &seen) {
                Ok(decided) => return Ok(decided),
                Err(Undecided::Halt(halt)) => return Err(halt),
                Err(Undecided::Ask(question)) => {
                    self.asked.extend(format!("{question:?}").split('(').next().map(String::from));
                    assert!(self.asked.len() < 20, "{:?}", self.asked);
                    let answer = self.answer(&question)?;
                    seen.answers.push((question, answer));
                }
            }
        }
    }

    fn decision(&mut self, step: Step) -> Result<Need, Halt> {
        let presence = self.presence.clone();
        self.decide(|guest, seen| steps::need(step, &presence, guest, seen))
    }

    fn need(&mut self, step: Step) -> String {
        describe(self.decision(step))
    }

    fn action(&mut self, step: Step) -> Action {
        match self.decision(step) {
            Ok(Need::Run(action)) => *action,
            other => panic!("{}", describe(other)),
        }
    }
}

/// A command is shown without its digest, and with `…` for the notes that it sets.
fn describe(decision: Result<Need, Halt>) -> String {
    match decision {
        Ok(Need::Done) => "done".into(),
        Ok(Need::Wait { detail, on_timeout: None, .. }) => detail,
        Ok(Need::Wait { detail, on_timeout: Some(it), .. }) => {
            format!("{detail} [{}]", it.reason())
        }
        Ok(Need::Run(action)) => {
            let (mut words, mut args) = (vec![action.call.program], action.call.args.iter());
            while let Some(arg) = args.next() {
                match arg.as_str() {
                    "--digest" | "--target-digest" => _ = args.next(),
                    "--description" => words.extend(args.next().map(|_| "--description …")),
                    arg => words.push(arg),
                }
            }
            words.join(" ")
        }
        Err(Halt::Failed(failure)) => format!("{}: {failure}", failure.reason()),
        Err(Halt::Retryable(failure)) => format!("retry {}: {failure}", failure.reason()),
        Err(halt) => format!("{halt:?}"),
    }
}

#[test]
fn the_names_of_conditions_are_a_stored_format() {
    let mut guest = Case::new().guest;
    for condition in
        [Condition::Created, Condition::Configured, Condition::Started, Condition::Ready]
    {
        guest.set(condition, true);
    }
    let names = Vec::from_iter(guest.entry.report.conditions.iter().map(|it| it.r#type.as_str()));
    assert_eq!(names, ["Created", "Configured", "Started", "Ready"]);
}

#[test]
fn each_operation_has_its_steps() {
    let steps = |kind| {
        let mut order = Case::built(kind).guest.order;
        order.spec.start = true;
        Vec::from_iter(steps::steps_for(&order).iter().map(Step::to_string)).join(" ")
    };
    let update = "configure record grow shutdown start ready discard record";
    assert_eq!(steps(OperationKind::Build), "clone configure record grow start ready");
    assert_eq!(steps(OperationKind::Update), update);
    let undo = "shutdown delete-snapshots restore";
    assert_eq!(steps(OperationKind::Replace), format!("{undo} detach move fit {update}"));
    assert_eq!(steps(OperationKind::Revert), format!("{undo} {update}"));
    assert_eq!(steps(OperationKind::Power), "shutdown start ready discard record");
    assert_eq!(steps(OperationKind::Adopt), "mark record");
}
