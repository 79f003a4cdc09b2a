//! An address is free only if every guest that might hold it has been seen.

use std::collections::HashSet;
use std::net::IpAddr;

use drover_proto::{ClusterName, pb};
use ipnet::IpNet;

use super::Input;
use super::addresses::addresses_of;
use super::problems::Problems;
use super::unseen::Unseen;
use super::view::{Cluster, Clusters};
use crate::fleet::{AddressPool, At, Group, Network, Vm};

const REMEDY: &str = "`drover doctor` says which nodes are in trouble";

pub struct UnseenHolders<'a> {
    /// Each cluster that has unseen guests, and those in words.
    doubts: Vec<(&'a Cluster<'a>, String)>,
    checked: HashSet<(&'a ClusterName, IpNet)>,
}

impl<'a> UnseenHolders<'a> {
    pub fn new(input: &Input, clusters: &'a Clusters<'a>) -> Self {
        let doubt = |cluster: &'a Cluster<'a>| {
            // The config of a guest that drover is writing says what its record does.
            let in_work = cluster.records.iter().filter(|record| record.is_underway());
            let in_work: HashSet<u32> = in_work.map(|record| record.vmid.get()).collect();
            let unseen = Unseen::of(cluster.name, input.inventories);
            Some((cluster, unseen.describe(|vmid, _| !in_work.contains(&vmid))?))
        };
        Self { doubts: clusters.values().filter_map(doubt).collect(), checked: HashSet::new() }
    }

    /// For a pool that gives a new address to a VM on cluster `home`.
    pub fn check_pool(
        &mut self,
        home: &'a ClusterName,
        network: &Network,
        pool: &AddressPool,
        problems: &mut Problems,
    ) {
        let subnet = pool.subnet.value;
        if self.doubts.is_empty() || !self.checked.insert((home, subnet)) {
            return;
        }
        // On a cluster without quorum, the VM itself is refused.
        for (cluster, who) in self.doubts.iter().filter(|(it, _)| it.name != home || it.quorate) {
            let problem = pool.subnet.place.problem(format!(
                "no address of network {} is known to be free: no node could describe {who}",
                network.name.as_str()
            ));
            // Another cluster may well be on another network, and its outage should not stop this one.
            if cluster.name == home || has_address_in(cluster, subnet) {
                let hint = format!("{REMEDY}; or give each new VM an `ip` that you know is free");
                problems.errors.add(problem.because(pb::Reason::Unschedulable).hint(hint));
            } else {
                let hint = format!("this matters only if cluster {} uses {subnet}", cluster.name);
                problems.warnings.add(problem.hint(hint));
            }
        }
    }

    /// The file's own choice is taken, but could not be checked as usual.
    pub fn warn_of_fixed(&self, group: &Group, vm: &Vm, ip: &At<IpAddr>, problems: &mut Problems) {
        for (_, who) in &self.doubts {
            problems.warnings.of_vm(&group.name, &vm.name, who, || {
                let message = format!("{} may be taken: no node could describe {who}", ip.value);
                ip.place.problem(message).hint(REMEDY)
            });
        }
    }
}

fn has_address_in(cluster: &Cluster, subnet: IpNet) -> bool {
    let seen = cluster.guests.values().flat_map(|guest| &guest.addresses);
    let recorded = cluster.records.iter().flat_map(|record| addresses_of(record));
    seen.filter_map(|ip| ip.parse().ok()).chain(recorded).any(|ip: IpAddr| subnet.contains(&ip))
}
