//! A node that has joined, and the tokens that let nodes join.

use drover_proto::{ClusterName, NodeId, pb};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub id: NodeId,
    /// SHA-256 of the certificate it joined with. Only that one and its renewals are accepted.
    pub certificate: String,
    pub certificate_expires_ms: i64,
    pub cordoned: bool,
    /// An operator has declared it lost, and has not uncordoned it since.
    #[serde(default)]
    pub lost: bool,
    /// The VMs that were to be recovered from it, each VMID once. It may still run them, or hold their old disks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub evictions: Vec<pb::Eviction>,
}

impl NodeRecord {
    /// The record with no certificate accepted until the node joins again.
    pub fn revoked(self) -> Self {
        Self { certificate: String::new(), ..self }
    }

    pub fn is_revoked(&self) -> bool {
        self.certificate.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenRecord {
    pub id: String,
    pub uses_left: u32,
    pub expires_ms: i64,
    #[serde(default)]
    pub reach: TokenScope,
}

/// Which nodes may join with a token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenScope {
    #[default]
    Anywhere,
    /// Becomes `Cluster` when the first node joins.
    FirstCluster,
    Cluster(ClusterName),
}
