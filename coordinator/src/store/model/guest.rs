//! The record of a guest: a VM, or a template or scratch VM that drover makes for VMs.

use std::collections::BTreeMap;

use drover_proto::pb::report::State;
use drover_proto::{ClusterName, Condition, FleetName, GroupName, ImageKey, NodeId, NodeName};
use drover_proto::{Size, StorageId, Uid, VmName, Vmid, VmidRange, pb};
use serde::{Deserialize, Serialize};

use super::expiry::Expiry;
use super::hooks::{HookCall, HookState};
use crate::fleet::{HookEvent, Rollout};

/// For what its fields add up to, see [`GuestRecord::lifecycle`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuestRecord {
    pub uid: Uid,
    pub cluster: ClusterName,
    pub vmid: Vmid,
    /// Where another VMID may come from after a collision. Unset when the file fixed it.
    pub vmids: Option<VmidRange>,
    pub name: VmName,
    pub role: Role,
    pub revision: u64,
    pub goal: pb::Goal,
    /// The guest spec.
    pub recipe: pb::Recipe,
    /// The node whose agent works on it: first the one with its source, then whichever holds its config.
    pub driver: NodeName,
    pub promise: Reservation,
    /// Why the planner chose its node.
    pub placement: String,
    /// What it is made from and how, in words.
    #[serde(deserialize_with = "drover_proto::web_url::read_without_credentials")]
    pub source: String,
    /// Its driver's latest report, which may be about an earlier revision.
    pub report: Option<pb::Report>,
    /// Why the coordinator itself gave up on this revision.
    pub verdict: Option<pb::Failure>,
    /// How often its VMID turned out to be taken.
    pub collisions: u32,
    /// The operation that the current revision carries out.
    #[serde(default)]
    pub errand: pb::Errand,
    /// A restart, replace or move that waits for its turn in a rollout. The other fields do not show it yet.
    #[serde(default)]
    pub queued: Option<Box<QueuedChange>>,
    /// The version to revert to while a replace has not succeeded.
    #[serde(default)]
    pub previous: Option<Box<VmVersion>>,
    /// An operator's `stop` (`false`) or `start` (`true`), which overrides the file's `start`.
    #[serde(default)]
    pub held_running: Option<bool>,
    /// The timelines of its first and latest commands.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stints: Vec<pb::Stint>,
    /// The volumes that the current revision may erase. Unset only if release 0.2 planned it.
    #[serde(default)]
    pub consent: Option<pb::Consent>,
    /// `protect` and `keep` as last applied, in any version. Unset until a change; see `protection`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied_protection: Option<pb::Protection>,
    /// The node that it left in a drain, or while that was lost, and that `uncordon --return` takes it back to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<NodeName>,
    #[serde(default, skip_serializing_if = "HookState::is_empty")]
    pub hooks: HookState,
    /// It is ready after its turn in a rollout, which goes on once its hooks have run and the pause is over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub settling: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expiry: Option<Box<Expiry>>,
    /// A larger reservation that it had, and may use until its work has succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shrinks_from: Option<Box<Reservation>>,
}

/// The parts of a VM's record that a change replaces.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VmVersion {
    pub role: VmRole,
    pub recipe: pb::Recipe,
    pub promise: Reservation,
    #[serde(deserialize_with = "drover_proto::web_url::read_without_credentials")]
    pub source: String,
}

/// A restart, replace or move that waits for its turn in a rollout, or any change that waits for hooks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueuedChange {
    pub version: VmVersion,
    /// A replace names its scratch VM by `donor_uid`; the VMID is filled in when its turn comes.
    pub errand: pb::Errand,
    /// How many more VMs of its group must be ready before the rest may begin.
    pub canary: u32,
    pub max_unavailable: u32,
    /// Becomes the record's consent when its turn comes.
    #[serde(default)]
    pub consent: Option<pb::Consent>,
    /// Set once its turn has come: the `before_` hooks that have yet to pass.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hooks: Option<Vec<HookCall>>,
    /// The change is the VM's deletion.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deletes: bool,
}

impl QueuedChange {
    pub fn new(
        version: VmVersion,
        errand: pb::Errand,
        consent: Option<pb::Consent>,
        rollout: Rollout,
    ) -> Self {
        let Rollout { canary, max_unavailable, .. } = rollout;
        Self { version, errand, canary, max_unavailable, consent, hooks: None, deletes: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Vm(VmRole),
    /// An image imported to one storage, of one node unless it is shared.
    Base {
        image: ImageKey,
        storage: StorageId,
    },
    /// A copy on another node of a user's template, as it was when its config had this digest.
    Replica {
        template: Vmid,
        digest: String,
        storage: Option<StorageId>,
    },
    /// A linked clone of a base with the settings that have this digest, as a template.
    Preset {
        digest: String,
    },
    /// A bare clone whose disks go to a VM that is being replaced. It is removed once no VM names it as donor.
    Scratch {
        vm: Uid,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VmRole {
    pub fleet: FleetName,
    pub group: GroupName,
    pub index: u32,
    pub protect: bool,
    pub after: Vec<GroupName>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hooks: BTreeMap<HookEvent, Vec<String>>,
    /// The applied config: the file's values by key, so that a later plan can name what differs.
    #[serde(deserialize_with = "super::url_key::read_applied_config")]
    pub asked: BTreeMap<String, String>,
}

/// A fleet and a group.
pub type GroupKey<'a> = (&'a str, &'a str);

impl VmRole {
    pub fn group_key(&self) -> GroupKey<'_> {
        (&self.fleet, &self.group)
    }
}

/// What a guest takes from its node once built, counted from the moment it is planned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub memory: Size,
    pub vcpus: u32,
    pub disks: BTreeMap<StorageId, Size>,
}

impl Reservation {
    pub fn disk_bytes(&self) -> u64 {
        self.disks.values().fold(0, |sum, size| size.0.saturating_add(sum))
    }
}

impl GuestRecord {
    pub fn vm(&self) -> Option<&VmRole> {
        match &self.role {
            Role::Vm(vm) => Some(vm),
            _ => None,
        }
    }

    pub fn fleet(&self) -> Option<&FleetName> {
        self.vm().map(|vm| &vm.fleet)
    }

    /// Empty for a guest that is not a VM.
    pub fn fleet_name(&self) -> &str {
        self.fleet().map_or("", |fleet| fleet)
    }

    pub fn base_image(&self) -> Option<&ImageKey> {
        if let Role::Base { image, .. } = &self.role { Some(image) } else { None }
    }

    /// The key of the image that it exists to bake. Such a VM is in its fleet, but not in the file.
    pub fn baked_image(&self) -> Option<&str> {
        Some(self.recipe.bakes.as_str()).filter(|key| !key.is_empty())
    }

    pub fn driver_id(&self) -> NodeId {
        NodeId { cluster: self.cluster.clone(), name: self.driver.clone() }
    }

    /// The node that it is on, or is going to be on.
    pub fn node(&self) -> &str {
        if self.was_completed() { &self.driver } else { &self.recipe.node }
    }

    /// Whether any revision has been carried out in full.
    pub fn was_completed(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.settled_revision > 0)
    }

    /// The base or replica it is cloned from.
    pub fn source_uid(&self) -> Option<&str> {
        self.recipe.from_template().map(|origin| origin.uid.as_str()).filter(|uid| !uid.is_empty())
    }

    /// The preset it is cloned from instead, if that is usable.
    pub fn preset_uid(&self) -> Option<&str> {
        let origin = self.recipe.from_template()?;
        Some(origin.preset_uid.as_str()).filter(|uid| !uid.is_empty())
    }

    /// Whether it has ever existed on a node.
    pub fn was_made(&self) -> bool {
        self.report.as_ref().is_some_and(|report| !report.smbios_uuid.is_empty())
    }

    /// Whether the condition has ever been true.
    pub fn has_reached(&self, condition: Condition) -> bool {
        self.report.as_ref().is_some_and(|report| report.condition(condition).is_some())
    }

    pub fn current_report(&self) -> Option<&pb::Report> {
        self.report.as_ref().filter(|report| report.revision == self.revision)
    }

    /// The reported state of the current revision; `Working` until there is a report.
    pub fn state(&self) -> State {
        match self.current_report().map(pb::Report::state) {
            None | Some(State::Unspecified | State::Moved) => State::Working,
            Some(state) => state,
        }
    }

    /// Why the current revision failed. The coordinator's verdict overrides the driver's reason.
    pub fn failure(&self) -> Option<&pb::Failure> {
        let reported = self.current_report().filter(|report| report.state() == State::Failed)?;
        self.verdict.as_ref().or(reported.failure.as_ref())
    }

    /// Its current guest spec, then the queued and the previous one.
    pub fn recipes(&self) -> impl Iterator<Item = &pb::Recipe> {
        let others =
            self.queued.iter().map(|queued| &queued.version).chain(self.previous.as_deref());
        std::iter::once(&self.recipe).chain(others.map(|version| &version.recipe))
    }

    /// Its static addresses, in any of those.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = std::net::IpAddr> {
        self.recipes().flat_map(pb::Recipe::addresses).filter_map(|address| address.parse().ok())
    }

    /// The VM as it is now, in this role.
    pub fn version(&self, role: &VmRole) -> VmVersion {
        VmVersion {
            role: role.clone(),
            recipe: self.recipe.clone(),
            promise: self.promise.clone(),
            source: self.source.clone(),
        }
    }

    pub fn install(&mut self, version: VmVersion) {
        let VmVersion { role, recipe, promise, source } = version;
        (self.role, self.recipe) = (Role::Vm(role), recipe);
        (self.promise, self.source) = (promise, source);
    }

    /// Notes what it had reserved before its current revision, if that was more.
    pub(crate) fn note_shrinking(&mut self, before: &Reservation) {
        let mut most = self.shrinks_from.as_deref().unwrap_or(&self.promise).clone();
        most.memory = most.memory.max(before.memory);
        if before.disk_bytes() > most.disk_bytes() {
            most.disks = before.disks.clone();
        }
        self.shrinks_from = (most != self.promise).then(|| Box::new(most));
    }

    pub fn swap(&self) -> Option<&pb::Swap> {
        self.report.as_ref()?.swap.as_ref()
    }

    /// The disk swap of a replace whose old disks are not yet erased.
    pub fn open_swap(&self) -> Option<&pb::Swap> {
        self.swap().filter(|swap| !swap.finished)
    }

    /// Whether its last report came from an agent of release 0.2, which has no gate and holds no protection.
    pub fn has_old_agent(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.protection.is_none())
    }

    /// The store's copy of `protect` and `keep`.
    pub fn protection(&self) -> pb::Protection {
        self.applied_protection.clone().unwrap_or_else(|| {
            let queued = self.queued.iter().map(|queued| &queued.version);
            let protect =
                self.vm().into_iter().chain(queued.clone().map(|it| &it.role)).any(|vm| vm.protect);
            let recipes = queued.map(|it| &it.recipe).chain([&self.recipe]);
            let keep = recipes.flat_map(|it| &it.settings).flat_map(pb::Settings::kept_disks);
            // Release 0.2 did not note whether a disk that it was removing had been marked `keep`.
            let unfinished =
                self.report.as_ref().is_none_or(|it| it.settled_revision < self.revision);
            let removed =
                self.errand.remove.iter().filter(|_| unfinished && self.consent.is_none());
            pb::Protection::new(protect, keep.chain(removed.flat_map(|it| it.disks.clone())), 0)
        })
    }

    /// A record of release 0.2 has part of its protection only in `errand` and `queued`, which are about to change.
    fn pin_protection(&mut self) {
        if self.consent.is_none() && self.vm().is_some() {
            self.applied_protection = Some(self.protection());
        }
    }

    /// Whether its node has yet to report that it holds the `protect` and `keep` last applied.
    pub fn awaits_protection(&self) -> bool {
        let held = self.report.as_ref().and_then(|report| report.protection.as_ref());
        held.zip(self.applied_protection.as_ref())
            .is_some_and(|(held, it)| held.updated_by(it) != *held)
    }

    /// Begins a new revision, which may erase nothing.
    pub fn revise(&mut self, goal: pb::Goal) {
        self.revise_with(goal, pb::Consent::default());
    }

    pub fn revise_with(&mut self, goal: pb::Goal, consent: pb::Consent) {
        self.pin_protection();
        self.revision += 1;
        self.goal = goal;
        self.verdict = None;
        self.consent = Some(consent);
    }

    /// For a record from a backup, whose consents may since have been withdrawn or used up.
    pub fn void_consent(&mut self) {
        self.pin_protection();
        self.consent = Some(pb::Consent::default());
        self.errand.remove.iter_mut().for_each(|remove| remove.disks.clear());
        self.queued.take_if(|queued| {
            let removes = queued.errand.remove.as_ref().is_some_and(|it| !it.disks.is_empty());
            removes
                || queued.deletes
                || queued.errand.kind() == pb::errand::Kind::Replace
                || queued.errand.moving().is_some()
        });
        self.expiry.iter_mut().for_each(|it| it.voided = Some(Expiry::RESTORED.to_owned()));
        self.errand.destination.take_if(|to| to.lost);
        self.queued.iter_mut().for_each(|queued| queued.consent = Some(pb::Consent::default()));
    }
}
