//! The replicas from which a lost node's VM can run.

use super::mover::Mover;
use super::volumes::storage_of;
use crate::plan::cluster::{Cluster, Node};

/// A VM's jobs run one after another, so replicas that are this close are of the same round.
const SAME_ROUND_MS: i64 = 5 * 60 * 1000;

#[derive(Default)]
pub struct Replicas<'a> {
    pub volumes: Vec<String>,
    /// The nodes that have all of them from the latest round, each with the time of its oldest.
    pub holders: Vec<(&'a str, i64)>,
}

impl<'a> Replicas<'a> {
    /// Of the volumes that are `lost` with the VM's node.
    pub fn of(cluster: &'a Cluster<'a>, mover: &Mover, lost: &[String]) -> Self {
        let synced = |node: &Node, id: &String| {
            let volume =
                node.disk_storage(storage_of(id))?.volumes.iter().find(|it| it.id == *id)?;
            Some(volume.replicated_ms).filter(|at| *at > 0)
        };
        let nodes = Vec::from_iter(
            mover.mobility.replicas.iter().filter_map(|name| cluster.usable_node(name)),
        );
        let held_by = |node: &&Node| {
            Vec::from_iter(lost.iter().filter(|id| synced(node, id).is_some()).cloned())
        };
        let volumes = nodes.iter().map(held_by).max_by_key(Vec::len).unwrap_or_default();
        // `None` is the least, so a node that lacks a volume drops out.
        let oldest = |node: &&'a Node<'a>| {
            Some((node.name(), volumes.iter().map(|id| synced(node, id)).min()??))
        };
        let mut holders = Vec::from_iter(nodes.iter().filter_map(oldest));
        let latest = holders.iter().map(|(_, at)| *at).max().unwrap_or_default();
        holders.retain(|(_, at)| latest - at <= SAME_ROUND_MS);
        Self { volumes, holders }
    }

    /// For a plan. Unset if the node is no holder.
    pub fn offer(&self, node: &str, is_rebuilt: bool) -> Option<String> {
        let (_, at) = self.holders.iter().find(|(name, _)| *name == node)?;
        let time = jiff::Timestamp::from_millisecond(*at).ok()?;
        let what = if is_rebuilt { "has its `keep` disks" } else { "runs" };
        Some(format!("{what} from its replica of {time}, without what it has written since"))
    }
}
