//! The records. Each is stored whole as JSON, so a field added later needs a default.

use std::collections::BTreeMap;

use drover_proto::pb::report::State;
use drover_proto::{
    ClusterName, FleetName, GroupName, ImageKey, NodeId, NodeName, Size, StorageId,
};
use drover_proto::{Uid, VmName, Vmid, VmidRange, pb};
use serde::{Deserialize, Serialize};

/// A VM, base or replica.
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
    pub recipe: pb::Recipe,
    /// The node that drives it: at first the one that has its source, then whichever holds its config.
    pub driver: NodeName,
    pub promise: Promise,
    /// Why the planner chose its node.
    pub placement: String,
    /// What it is made from and how, in words.
    #[serde(deserialize_with = "drover_proto::web_url::read_without_credentials")]
    pub source: String,
    /// The last word of its driver, which may be about an earlier revision.
    pub report: Option<pb::Report>,
    /// Why the coordinator itself gave up on this revision.
    pub verdict: Option<pb::Failure>,
    /// How often its VMID turned out to be taken.
    pub collisions: u32,
    /// What the current revision is for.
    #[serde(default)]
    pub errand: pb::Errand,
    /// A restart or replace that waits for its turn; until then the VM is as the rest of this record says.
    #[serde(default)]
    pub queued: Option<Box<Queued>>,
    /// What it was before a replace that has not ended well, to which it can go back.
    #[serde(default)]
    pub previous: Option<Box<Version>>,
    /// An operator's `stop` or `start` (`false` or `true`), which outranks the file's `start`.
    #[serde(default)]
    pub held_running: Option<bool>,
    /// Where the time of its first and latest commands went.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stints: Vec<pb::Stint>,
    /// All that the current revision may erase. Unset only for one that release 0.2 planned.
    #[serde(default)]
    pub consent: Option<pb::Consent>,
    /// As last applied, whichever version the VM is in. Unset until a change; see `protection`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied_protection: Option<pb::Protection>,
}

/// The parts of a VM's record that a change replaces.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub role: VmRole,
    pub recipe: pb::Recipe,
    pub promise: Promise,
    #[serde(deserialize_with = "drover_proto::web_url::read_without_credentials")]
    pub source: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queued {
    pub version: Version,
    /// A replace names its scratch VM by `donor_uid`; the VMID is filled in when its turn comes.
    pub errand: pb::Errand,
    /// So many of its group go first, and the rest only once those are ready.
    pub canary: u32,
    pub max_unavailable: u32,
    /// Becomes the record's when its turn comes.
    #[serde(default)]
    pub consent: Option<pb::Consent>,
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
    /// What the file asked for, by key, so that a later plan can name what differs.
    #[serde(deserialize_with = "super::asked::read")]
    pub asked: BTreeMap<String, String>,
}

/// What a guest takes from its node once built, counted from the moment it is planned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Promise {
    pub memory: Size,
    pub vcpus: u32,
    pub disks: BTreeMap<StorageId, Size>,
}

impl GuestRecord {
    pub fn vm(&self) -> Option<&VmRole> {
        match &self.role {
            Role::Vm(vm) => Some(vm),
            _ => None,
        }
    }

    pub fn driver_id(&self) -> NodeId {
        NodeId { cluster: self.cluster.clone(), name: self.driver.clone() }
    }

    /// Where it is, or is going to be.
    pub fn node(&self) -> &str {
        let arrived = self.report.as_ref().is_some_and(|report| report.settled_revision > 0);
        if arrived { &self.driver } else { &self.recipe.node }
    }

    /// The base or replica it is cloned from.
    pub fn source_uid(&self) -> Option<&str> {
        self.recipe.from_template().map(|origin| origin.uid.as_str()).filter(|uid| !uid.is_empty())
    }

    /// The preset it is cloned from instead, where that can be.
    pub fn preset_uid(&self) -> Option<&str> {
        let origin = self.recipe.from_template()?;
        Some(origin.preset_uid.as_str()).filter(|uid| !uid.is_empty())
    }

    /// It has existed on a node.
    pub fn was_made(&self) -> bool {
        self.report.as_ref().is_some_and(|report| !report.smbios_uuid.is_empty())
    }

    pub fn current_report(&self) -> Option<&pb::Report> {
        self.report.as_ref().filter(|report| report.revision == self.revision)
    }

    /// Where the current revision stands; `Working` until someone says otherwise.
    pub fn state(&self) -> State {
        match self.current_report().map(pb::Report::state) {
            None | Some(State::Unspecified | State::Moved) => State::Working,
            Some(state) => state,
        }
    }

    pub fn failure(&self) -> Option<&pb::Failure> {
        let reported = self.current_report().filter(|report| report.state() == State::Failed)?;
        self.verdict.as_ref().or(reported.failure.as_ref())
    }

    /// Its own, then those it is about to have or can go back to.
    pub fn recipes(&self) -> impl Iterator<Item = &pb::Recipe> {
        let others =
            self.queued.iter().map(|queued| &queued.version).chain(self.previous.as_deref());
        std::iter::once(&self.recipe).chain(others.map(|version| &version.recipe))
    }

    /// The VM as it is now, in this role.
    pub fn version(&self, role: &VmRole) -> Version {
        Version {
            role: role.clone(),
            recipe: self.recipe.clone(),
            promise: self.promise.clone(),
            source: self.source.clone(),
        }
    }

    pub fn install(&mut self, version: Version) {
        let Version { role, recipe, promise, source } = version;
        (self.role, self.recipe) = (Role::Vm(role), recipe);
        (self.promise, self.source) = (promise, source);
    }

    pub fn swap(&self) -> Option<&pb::Swap> {
        self.report.as_ref()?.swap.as_ref()
    }

    /// Of a replace whose old disks are still there.
    pub fn open_swap(&self) -> Option<&pb::Swap> {
        self.swap().filter(|swap| !swap.finished)
    }

    /// Its last report came from an agent of release 0.2, which has no gate and holds no protection.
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

    /// A record of release 0.2 has some of it only in its errand and queue, which are about to change.
    fn pin_protection(&mut self) {
        if self.consent.is_none() && self.vm().is_some() {
            self.applied_protection = Some(self.protection());
        }
    }

    /// Its node has yet to say that it holds the `protect` and `keep` last applied.
    pub fn awaits_protection(&self) -> bool {
        let held = self.report.as_ref().and_then(|report| report.protection.as_ref());
        held.zip(self.applied_protection.as_ref())
            .is_some_and(|(held, it)| held.updated_by(it) != *held)
    }

    /// Gives its driver something new to do, which may erase nothing.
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

    /// For a record from a backup, whose consents may since have been taken back or used up.
    pub fn void_consent(&mut self) {
        self.pin_protection();
        self.consent = Some(pb::Consent::default());
        self.errand.remove.iter_mut().for_each(|remove| remove.disks.clear());
        self.queued.take_if(|queued| {
            let removes = queued.errand.remove.as_ref().is_some_and(|it| !it.disks.is_empty());
            removes || queued.errand.kind() == pb::errand::Kind::Replace
        });
        self.queued.iter_mut().for_each(|queued| queued.consent = Some(pb::Consent::default()));
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub id: NodeId,
    /// SHA-256 of the certificate it joined with. Only that one and its renewals speak for it.
    pub certificate: String,
    pub certificate_expires_ms: i64,
    pub cordoned: bool,
}

impl NodeRecord {
    /// No certificate speaks for it until it joins again.
    pub fn revoked(self) -> Self {
        Self { certificate: String::new(), ..self }
    }

    pub fn is_revoked(&self) -> bool {
        self.certificate.is_empty()
    }
}

/// Who last gave a fleet work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetRecord {
    pub name: FleetName,
    pub operator: String,
    pub since_ms: i64,
    /// Why rollouts have stopped short since.
    #[serde(default)]
    pub halts: Vec<pb::Failure>,
}

/// Where an image comes from. Its bytes are in the image store, or on their way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageRecord {
    pub key: ImageKey,
    #[serde(deserialize_with = "drover_proto::web_url::read_without_credentials")]
    pub name: String,
    pub source: ImageSource,
    pub virtual_size: Option<Size>,
    /// What nodes were told to pull. It outlives the bytes, which a new leader lacks and a node may have.
    #[serde(default)]
    pub blob: Option<pb::Blob>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ImageSource {
    Url {
        url: drover_proto::WebUrl,
        /// `sha256:HEX` or `sha512:HEX`: stated, read from a list, or of the first download.
        checksum: Option<String>,
        /// The URL means these bytes until `image update`.
        pinned: bool,
    },
    File {
        path: String,
    },
    Volume {
        node: NodeId,
        file: pb::VolumeFile,
        shared: bool,
        /// Needs unpacking, so even its own node gets it from the image store.
        packed: bool,
        /// Verified on the way into the image store, so its own node gets it from there too.
        #[serde(default)]
        checksum: Option<String>,
        /// No connected node had it at the last apply.
        #[serde(default)]
        gone: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenRecord {
    pub id: String,
    pub uses_left: u32,
    pub expires_ms: i64,
    #[serde(default)]
    pub reach: TokenReach,
}

/// Which nodes may join with a token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenReach {
    #[default]
    Anywhere,
    /// Becomes `Cluster` when the first node joins.
    FirstCluster,
    Cluster(ClusterName),
}

impl Records {
    /// For work on every node, which would otherwise look at every guest for each.
    pub fn guests_by_cluster(&self) -> BTreeMap<&ClusterName, Vec<&GuestRecord>> {
        let mut clusters: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.guests.values().for_each(|it| clusters.entry(&it.cluster).or_default().push(it));
        clusters
    }
}

/// Everything in the store but its events.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    pub guests: BTreeMap<Uid, GuestRecord>,
    pub nodes: BTreeMap<NodeId, NodeRecord>,
    pub fleets: BTreeMap<FleetName, FleetRecord>,
    pub images: BTreeMap<ImageKey, ImageRecord>,
    pub tokens: BTreeMap<String, TokenRecord>,
    pub operators: BTreeMap<String, super::OperatorRecord>,
    /// Rises with every start of a coordinator.
    pub epoch: u64,
}
