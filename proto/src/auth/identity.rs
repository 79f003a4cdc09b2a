//! Who a certificate says its holder is.

use std::fmt;

use serde::{Deserialize, Serialize};
use x509_parser::extensions::GeneralName;

use crate::{ClusterName, NodeName};

/// Two clusters may both have a `pve1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId {
    pub cluster: ClusterName,
    pub name: NodeName,
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.cluster, self.name)
    }
}

/// The one role a client certificate names, as a URI among its alternative names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    Agent(NodeId),
    Operator(String),
    Viewer(String),
    /// The holder of the join token with this id.
    Joiner(String),
    /// Whoever can read the CA's key, and has made this certificate with it.
    Owner,
}

impl Identity {
    pub fn uri(&self) -> String {
        match self {
            Self::Agent(node) => format!("drover://agent/{node}"),
            Self::Operator(name) => format!("drover://operator/{name}"),
            Self::Viewer(name) => format!("drover://viewer/{name}"),
            Self::Joiner(token) => format!("drover://join/{token}"),
            Self::Owner => "drover://owner".to_owned(),
        }
    }

    fn from_uri(uri: &str) -> Option<Self> {
        match uri.strip_prefix("drover://")?.split('/').collect::<Vec<_>>()[..] {
            ["agent", cluster, name] => Some(Self::Agent(NodeId {
                cluster: cluster.parse().ok()?,
                name: name.parse().ok()?,
            })),
            ["operator", name] => Some(Self::Operator(name.to_owned())),
            ["viewer", name] => Some(Self::Viewer(name.to_owned())),
            ["join", token] => Some(Self::Joiner(token.to_owned())),
            ["owner"] => Some(Self::Owner),
            _ => None,
        }
    }

    /// Reads a certificate that TLS has already verified.
    pub fn from_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        match certificate.subject_alternative_name().ok()??.value.general_names[..] {
            [GeneralName::URI(uri)] => Self::from_uri(uri),
            _ => None,
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent(node) => write!(f, "the agent of {node}"),
            Self::Operator(name) => write!(f, "operator {name}"),
            Self::Viewer(name) => write!(f, "viewer {name}"),
            Self::Joiner(_) => f.write_str("a join token"),
            Self::Owner => f.write_str("the CA's owner"),
        }
    }
}
