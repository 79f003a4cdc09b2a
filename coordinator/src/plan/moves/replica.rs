//! The replicas from which a lost node's VM can run.

use drover_proto::pb;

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
    /// Of the volumes that are `lost` with the VM's node. A replica without the boot disk is of no use.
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
        let is_boot_disk =
            |disk: &&pb::Disk| disk.key == mover.guest.boot_disk && lost.contains(&disk.volume);
        if mover
            .guest
            .disks
            .iter()
            .find(is_boot_disk)
            .is_some_and(|disk| !volumes.contains(&disk.volume))
        {
            return Self::default();
        }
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
    pub fn offer(&self, node: &str) -> Option<String> {
        let (_, at) = self.holders.iter().find(|(name, _)| *name == node)?;
        let time = jiff::Timestamp::from_millisecond(*at).ok()?;
        Some(format!("runs from its replica of {time}, without what it has written since"))
    }
}
