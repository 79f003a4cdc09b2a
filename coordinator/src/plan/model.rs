//! What the planner takes and gives.

use std::collections::BTreeMap;

use drover_proto::{ImageKey, NodeId, Size, Uid, Vmid, VmidRange, pb};
use ring::hmac;
use sha2::{Digest, Sha256};

use super::Policy;
use crate::fleet::{Fleet, ImageOrigin, Place, Secret};
use crate::store::{GuestRecord, Records};

pub struct Input<'a> {
    pub fleet: &'a Fleet,
    pub records: &'a Records,
    pub inventories: &'a Inventories,
    pub images: &'a ImageLookups,
    pub policy: &'a Policy,
    pub secrets: &'a SecretKey,
    /// Makes the uids of new guests unique. Nothing else depends on it.
    pub nonce: [u8; 16],
}

impl Input<'_> {
    pub(super) fn mint(&self) -> Mint {
        Mint { nonce: self.nonce, base_vmids: self.base_vmids(), place: self.base_place().clone() }
    }

    pub(super) fn base_vmids(&self) -> VmidRange {
        self.fleet.base_vmids.as_deref().copied().unwrap_or(self.policy.base_vmids)
    }

    fn base_place(&self) -> &Place {
        self.fleet.base_vmids.as_ref().map_or(&self.fleet.name.place, |range| &range.place)
    }

    /// Keeps a secret for the plan, and gives the digest that stands for it.
    pub(super) fn seal(&self, secret: Secret, kept: &mut BTreeMap<String, Secret>) -> String {
        let digest = self.secrets.digest(&secret);
        kept.insert(digest.clone(), secret);
        digest
    }
}

/// Where new guests get their uids, and drover's own their VMIDs.
pub(super) struct Mint {
    pub nonce: [u8; 16],
    pub base_vmids: VmidRange,
    /// What to blame when that range is full.
    pub place: Place,
}

impl Mint {
    pub fn uid(&self, cluster: &str, vmid: Vmid, name: &str) -> Uid {
        let identity = format!("{cluster}/{vmid}/{name}");
        let hash = Sha256::new().chain_update(self.nonce).chain_update(identity).finalize();
        Uid::from(std::array::from_fn::<u8, 16, _>(|i| hash[i]))
    }

    pub fn no_vmid(&self, cluster: &str) -> pb::Problem {
        let message = format!(
            "{} has too few free VMIDs for bases, replicas and scratch VMs on cluster {cluster}",
            self.base_vmids
        );
        (self.place.problem(message).because(pb::Reason::VmidTaken))
            .hint("give `base_vmids` a wider range, or run `drover image prune`")
    }
}

/// Fresh inventories. A node that has joined but is not here is silent.
pub type Inventories = BTreeMap<NodeId, pb::Inventory>;

/// What the server found out about each image the fleet names. A volume is looked up per cluster.
pub type ImageLookups =
    BTreeMap<(ImageOrigin, drover_proto::ClusterName), Result<ImageFacts, pb::Failure>>;

#[derive(Clone, Debug, PartialEq)]
pub struct ImageFacts {
    pub key: ImageKey,
    /// Unset when only the whole download would tell.
    pub virtual_size: Option<Size>,
    /// The node that has it as a volume, which is the cheapest place to import it.
    pub on_node: Option<NodeId>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub actions: Vec<pb::Action>,
    pub unchanged: u32,
    pub warnings: Vec<pb::Problem>,
    /// VMs that are refused alone.
    pub skipped: Vec<pb::Failure>,
    pub loads: Vec<pb::NodeLoad>,
    /// New and changed records, to be stored together.
    pub guests: Vec<GuestRecord>,
    /// The values behind the digests in `guests`.
    pub secrets: BTreeMap<String, Secret>,
}

impl Plan {
    pub(super) fn add(&mut self, action: pb::Action, record: GuestRecord) {
        self.actions.push(action);
        self.guests.push(record);
    }
}

pub fn action(kind: pb::action::Kind, record: &GuestRecord, why: String) -> pb::Action {
    pb::Action {
        changes: Vec::new(),
        kind: kind.into(),
        name: record.name.to_string(),
        group: record.vm().map(|vm| vm.group.to_string()).unwrap_or_default(),
        cluster: record.cluster.to_string(),
        node: record.node().to_owned(),
        vmid: record.vmid.get(),
        ips: record.recipe.addresses().map(str::to_owned).collect(),
        why,
        needs: Vec::new(),
        erases: Vec::new(),
    }
}

/// Lets `record` take over from one whose guest does not exist, as its next revision.
pub(super) fn succeed(record: &mut GuestRecord, previous: &GuestRecord) {
    record.uid = previous.uid.clone();
    record.revision = previous.revision;
    record.revise(pb::Goal::Present);
    record.report = previous.report.clone().map(|report| pb::Report {
        smbios_uuid: String::new(),
        settled_revision: 0,
        holdings: None,
        protection: None,
        ..report
    });
}

/// Makes the digests that stand for secrets; without the key they give nothing away, even of a short password.
pub struct SecretKey(hmac::Key);

impl SecretKey {
    pub fn new(key: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    pub fn digest(&self, secret: &Secret) -> String {
        hex::encode(&hmac::sign(&self.0, secret.expose().as_bytes()).as_ref()[..16])
    }
}
