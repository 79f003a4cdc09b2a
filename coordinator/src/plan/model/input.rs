//! What the planner is given.

use std::collections::BTreeMap;

use drover_proto::{ClusterName, ImageKey, NodeId, Size, VmidRange, pb};
use ring::hmac;

use super::policy::Policy;
use crate::fleet::{Fleet, Image, ImageOrigin, Secret};
use crate::store::Records;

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

impl<'a> Input<'a> {
    pub(crate) fn base_vmids(&self) -> VmidRange {
        self.fleet.base_vmids.as_deref().copied().unwrap_or(self.policy.base_vmids)
    }

    /// What the server found out about an image on one cluster.
    pub(crate) fn image(&self, image: &Image, cluster: &ClusterName) -> Option<&'a ImageLookup> {
        self.images.get(&(image.origin.value.clone(), cluster.clone()))
    }
}

/// Fresh inventories. A node that has joined but is not here is disconnected.
pub type Inventories = BTreeMap<NodeId, pb::Inventory>;

/// What the server found out about each image the fleet names. A volume is looked up per cluster.
pub type ImageLookups = BTreeMap<(ImageOrigin, ClusterName), ImageLookup>;
type ImageLookup = Result<ImageFacts, pb::Failure>;

#[derive(Clone, Debug, PartialEq)]
pub struct ImageFacts {
    pub key: ImageKey,
    /// Unset when only the whole download would tell.
    pub virtual_size: Option<Size>,
    /// The node that has it as a volume, which is the cheapest place to import it.
    pub on_node: Option<NodeId>,
}

/// Makes the digests that stand for secrets. Without the key, even a short password's reveals nothing.
pub struct SecretKey(hmac::Key);

impl SecretKey {
    pub fn new(key: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    pub fn digest(&self, secret: &Secret) -> String {
        hex::encode(&hmac::sign(&self.0, secret.expose().as_bytes()).as_ref()[..16])
    }
}
