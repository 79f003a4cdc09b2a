//! Each node's load before and after a plan, and whether the fleet could lose a node.

use std::collections::BTreeSet;

use drover_proto::{Size, pb};

use super::Input;
use super::capacity::{Ledger, Load};
use super::diff::Diff;
use super::view::Cluster;
use super::words::list;

pub struct Forecast<'a> {
    cluster: &'a Cluster<'a>,
    ledger: &'a Ledger<'a>,
    after: Vec<Load>,
    /// The memory of each of the fleet's VMs, by node.
    fleet: Vec<Vec<u64>>,
}

impl<'a> Forecast<'a> {
    /// `built` has the node of each new VM, `grown` what changes add to those that exist.
    pub fn new(
        cluster: &'a Cluster<'a>,
        ledger: &'a Ledger<'a>,
        diff: &Diff<'a>,
        built: &[(usize, Load)],
        grown: &[(usize, Load)],
    ) -> Self {
        let held = |record: &'a crate::store::GuestRecord| {
            let node = cluster
                .node(cluster.home_of(record))
                .filter(|_| record.cluster == *cluster.name)?;
            Some((node.index, Load::of_record(record, cluster.guest_of(record))?))
        };
        let mut after = ledger.loads.clone();
        built.iter().chain(grown).for_each(|(node, load)| after[*node].add(*load));
        for (node, load) in diff.deleted.iter().filter_map(|record| held(record)) {
            after[node].subtract(load);
        }
        let mut fleet = vec![Vec::new(); after.len()];
        for (node, load) in
            diff.kept.iter().filter_map(|kept| held(kept.record)).chain(built.iter().copied())
        {
            fleet[node].push(load.memory);
        }
        fleet.iter_mut().for_each(|vms| vms.sort_by(|a, b| b.cmp(a)));
        Self { cluster, ledger, after, fleet }
    }

    pub fn loads(&self) -> impl Iterator<Item = pb::NodeLoad> {
        let loads = self.ledger.loads.iter().zip(&self.after);
        self.cluster.nodes.iter().zip(loads).map(|(node, (before, after))| pb::NodeLoad {
            cluster: self.cluster.name.to_string(),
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
    pub fn warning(&self, input: &Input) -> Option<pb::Problem> {
        let nodes = &self.cluster.nodes;
        if nodes.len() < 2 {
            return None;
        }
        let room = |node: usize| {
            self.ledger.resources[Ledger::memory(node)]
                .limit
                .saturating_sub(self.after[node].memory)
        };
        let open = nodes.iter().filter(|node| !node.cordoned);
        let mut rooms: BTreeSet<_> = open.map(|node| (room(node.index), node.index)).collect();
        let stranded = nodes
            .iter()
            .map(|node| (node.name(), stranded(&mut rooms, node.index, &self.fleet[node.index])));
        let vital: Vec<_> = stranded.filter(|(_, bytes)| *bytes > 0).collect();
        let (worst, bytes) = vital.iter().max_by_key(|(_, bytes)| *bytes)?;
        let message = format!(
            "fleet {} would not survive the loss of one node ({}): without {worst}, VMs with {} of memory would fit nowhere",
            input.fleet.name.value,
            list(vital.iter().map(|(node, _)| node)),
            Size(*bytes)
        );
        let problem = input.fleet.name.place.problem(message).because(pb::Reason::Unschedulable);
        Some(problem.hint("add a node or memory, or make the fleet smaller"))
    }
}

/// The memory of those of `vms` that best fit finds no other node for. Leaves `rooms` as it was.
fn stranded(rooms: &mut BTreeSet<(u64, usize)>, lost: usize, vms: &[u64]) -> u64 {
    let mut stranded: u64 = 0;
    let mut moves = Vec::new();
    for &memory in vms {
        match rooms.range((memory, 0)..).find(|(_, node)| *node != lost).copied() {
            Some((room, node)) => {
                rooms.remove(&(room, node));
                rooms.insert((room - memory, node));
                moves.push((room, memory, node));
            }
            None => stranded = stranded.saturating_add(memory),
        }
    }
    for (room, memory, node) in moves.into_iter().rev() {
        rooms.remove(&(room - memory, node));
        rooms.insert((room, node));
    }
    stranded
}
