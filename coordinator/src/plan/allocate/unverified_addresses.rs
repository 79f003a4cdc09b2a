//! An address is known to be free only if every guest that might hold it has been read.

use std::collections::HashSet;
use std::net::IpAddr;

use drover_proto::{ClusterName, pb};
use ipnet::IpNet;

use crate::fleet::{AddressPool, Group, Network, Spanned, Vm};
use crate::plan::cluster::{Cluster, Clusters, UnreadGuests, addresses_in};
use crate::plan::model::{Input, Problems};

const REMEDY: &str = "`drover doctor` says which nodes are in trouble";

pub struct UnverifiedAddresses<'a> {
    /// Each cluster that has unread guests, with their description.
    unread: Vec<(&'a Cluster<'a>, String)>,
    checked: HashSet<(&'a ClusterName, IpNet)>,
}

impl<'a> UnverifiedAddresses<'a> {
    pub fn new(input: &Input, clusters: &'a Clusters<'a>) -> Self {
        let describe = |cluster: &'a Cluster<'a>| {
            // The config of a guest that drover is writing says what its record does.
            let underway = cluster.records.iter().filter(|record| record.is_underway());
            let underway: HashSet<u32> = underway.map(|record| record.vmid.get()).collect();
            let unread = UnreadGuests::of(cluster.name, input.inventories);
            Some((cluster, unread.describe(|vmid, _| !underway.contains(&vmid))?))
        };
        Self { unread: clusters.values().filter_map(describe).collect(), checked: HashSet::new() }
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
        if self.unread.is_empty() || !self.checked.insert((home, subnet)) {
            return;
        }
        // On a cluster without quorum, the VM itself is refused.
        for (cluster, who) in self.unread.iter().filter(|(it, _)| it.name != home || it.quorate) {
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

    /// An address that the file fixes is accepted, though it could not be checked.
    pub fn warn_of_fixed(
        &self,
        group: &Group,
        vm: &Vm,
        ip: &Spanned<IpAddr>,
        problems: &mut Problems,
    ) {
        for (_, who) in &self.unread {
            problems.warnings.of_vm(group, vm, who, || {
                let message = format!("{} may be taken: no node could describe {who}", ip.value);
                ip.place.problem(message).hint(REMEDY)
            });
        }
    }
}

fn has_address_in(cluster: &Cluster, subnet: IpNet) -> bool {
    let seen = cluster.guests.values().flat_map(|guest| addresses_in(guest));
    let recorded = cluster.records.iter().flat_map(|record| record.addresses());
    seen.chain(recorded).any(|ip| subnet.contains(&ip))
}
