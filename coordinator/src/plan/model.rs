//! What the planner takes and gives.

use std::collections::BTreeMap;

use drover_proto::{ImageKey, NodeId, Size, pb};
use ring::hmac;

use crate::fleet::{ImageOrigin, Secret};
use crate::store::GuestRecord;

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
    pub loads: Vec<pb::NodeLoad>,
    /// New and changed records, to be stored together.
    pub guests: Vec<GuestRecord>,
    /// The values behind the digests in `guests`.
    pub secrets: BTreeMap<String, Secret>,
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
