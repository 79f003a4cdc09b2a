//! Each node's load before and after a plan, and whether the fleet could lose a node.

use std::collections::BTreeSet;

use drover_proto::{Size, pb};

use super::capacity::Capacity;
use super::load::Load;
use crate::plan::diff::Diff;
use crate::plan::model::{Input, Problems, list};
use crate::store::GuestRecord;

/// What changes to existing VMs add to nodes and take from them.
#[derive(Default)]
pub struct LoadChanges {
    pub gained: Vec<(usize, Load)>,
    pub left: Vec<(usize, Load)>,
}

pub struct Forecast<'a> {
    capacity: &'a Capacity<'a>,
    after: Vec<Load>,
    /// The memory of each of the fleet's VMs, by node.
    fleet: Vec<Vec<u64>>,
}

impl<'a> Forecast<'a> {
    /// `created` has the node and load of each new VM.
    pub fn new(
        capacity: &'a Capacity<'a>,
        diff: &Diff<'a>,
        created: &[(usize, Load)],
        changes: &LoadChanges,
    ) -> Self {
        let cluster = capacity.cluster;
        let held = |record: &'a GuestRecord| {
            let node = cluster.node(cluster.host_of(record));
            let node = node.filter(|_| record.cluster == *cluster.name)?;
            Some((node.index, Load::of_record(record, cluster.guest_of(record))?))
        };
        let mut after = capacity.loads.clone();
        created.iter().chain(&changes.gained).for_each(|(node, load)| after[*node].add(*load));
        changes.left.iter().for_each(|(node, load)| after[*node].subtract(*load));
        for (node, load) in diff.deleted.iter().filter_map(|record| held(record)) {
            after[node].subtract(load);
        }
        let mut fleet = vec![Vec::new(); after.len()];
        let existing = diff.existing.iter().filter_map(|it| held(it.record));
        for (node, load) in existing.chain(created.iter().copied()) {
            fleet[node].push(load.memory);
        }
        fleet.iter_mut().for_each(|vms| vms.sort_by(|a, b| b.cmp(a)));
        Self { capacity, after, fleet }
    }

    pub fn loads(&self) -> impl Iterator<Item = pb::NodeLoad> {
        let loads = self.capacity.loads.iter().zip(&self.after);
        self.capacity.cluster.nodes.iter().zip(loads).map(|(node, (before, after))| pb::NodeLoad {
            cluster: self.capacity.cluster.name.to_string(),
            node: node.name().to_owned(),
            memory_bytes: node.inventory.memory_bytes,
            memory_before: before.memory,
            memory_after: after.memory,
            cores: node.inventory.cores,
            vcpus_before: before.vcpus,
            vcpus_after: after.vcpus,
            guests_before: before.guests,
            guests_after: after.guests,
        })
    }

    /// Warns of nodes whose share of the fleet would not fit in the memory the others have left.
    pub fn warn_of_node_loss(&self, input: &Input, problems: &mut Problems) {
        let nodes = &self.capacity.cluster.nodes;
        if nodes.len() < 2 {
            return;
        }
        let free = |node: usize| {
            let limit = self.capacity.resources[Capacity::memory(node)].limit;
            limit.saturating_sub(self.after[node].memory)
        };
        let open = nodes.iter().filter(|node| !node.cordoned);
        let mut spare: BTreeSet<_> = open.map(|node| (free(node.index), node.index)).collect();
        let stranded = nodes
            .iter()
            .map(|it| (it.name(), stranded(&mut spare, it.index, &self.fleet[it.index])));
        let vital: Vec<_> = stranded.filter(|(_, bytes)| *bytes > 0).collect();
        let Some((worst, bytes)) = vital.iter().max_by_key(|(_, bytes)| *bytes) else { return };
        let message = format!(
            "fleet {} would not survive the loss of one node ({}): without {worst}, VMs with {} of memory would fit nowhere",
            input.fleet.name.value,
            list(vital.iter().map(|(node, _)| node)),
            Size(*bytes)
        );
        let problem = input.fleet.name.place.problem(message).because(pb::Reason::Unschedulable);
        problems.warnings.add(problem.hint("add a node or memory, or make the fleet smaller"));
    }
}

/// The memory of the `vms` that a best-fit search finds no other node for. Restores `spare`.
fn stranded(spare: &mut BTreeSet<(u64, usize)>, lost: usize, vms: &[u64]) -> u64 {
    let mut stranded: u64 = 0;
    let mut moves = Vec::new();
    for &memory in vms {
        match spare.range((memory, 0)..).find(|(_, node)| *node != lost).copied() {
            Some((free, node)) => {
                spare.remove(&(free, node));
                spare.insert((free - memory, node));
                moves.push((free, memory, node));
            }
            None => stranded = stranded.saturating_add(memory),
        }
    }
    for (free, memory, node) in moves.into_iter().rev() {
        spare.remove(&(free - memory, node));
        spare.insert((free, node));
    }
    stranded
}
