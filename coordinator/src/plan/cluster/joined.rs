//! Which cluster a group belongs to.

use drover_proto::{ClusterName, pb};

use crate::fleet::{Group, Span};
use crate::plan::model::{list, typo_or};
use crate::store::Records;

/// The clusters of which a node has joined, by name.
pub struct Joined<'a>(Vec<&'a ClusterName>);

impl<'a> Joined<'a> {
    pub fn of(records: &'a Records) -> Self {
        let mut names: Vec<_> = records.nodes.keys().map(|node| &node.cluster).collect();
        names.dedup();
        Self(names)
    }

    /// The cluster a group names, or else the only one there is.
    pub fn cluster_of(&self, group: &Group) -> Result<ClusterName, pb::Problem> {
        let joined = self.0.as_slice();
        match (&group.cluster, joined) {
            (_, []) => Err(Span::default()
                .problem("no node has joined this coordinator")
                .because(pb::Reason::Unschedulable)
                .hint("run `drover token`, then `drover-agent join TOKEN` on each node")),
            (Some(named), _) if joined.binary_search(&&named.value).is_ok() => {
                Ok(named.value.clone())
            }
            (Some(named), _) => {
                let message =
                    format!("no cluster `{}` has joined; there is {}", named.value, list(joined));
                let known = joined.iter().map(|name| name.as_str());
                Err(named.place.problem(message).hint(typo_or(named, known, "name one of those")))
            }
            (None, [only]) => Ok((*only).clone()),
            (None, _) => {
                let message =
                    format!("group {} names no cluster, and several have joined", *group.name);
                let hint = format!("set `cluster` for the fleet or the group: {}", list(joined));
                Err(group.name.place.problem(message).hint(hint))
            }
        }
    }
}
