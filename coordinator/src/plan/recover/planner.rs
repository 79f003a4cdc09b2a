//! Plans a recovery: finds the guests, then writes their records as adoptions.

use drover_proto::pb;
use drover_proto::pb::action::Kind;

use super::recoverable::Recovery;
use super::search::{Recovered, Search};
use super::vm_records::complete_vm;
use crate::fleet::Span;
use crate::plan::adopt::adoption_record;
use crate::plan::allocate::assign_addresses;
use crate::plan::cluster::Cluster;
use crate::plan::context::Context;
use crate::plan::diff::{Adoption, applied_config, diff_fleet};
use crate::plan::model::{Input, Plan, Problems, action};

pub fn recover(input: &Input, recovery: &Recovery) -> Result<Recovered, Vec<pb::Problem>> {
    let clusters = Cluster::all(input.records, input.inventories);
    let (mut problems, mut recovered) = (Problems::default(), Recovered::default());
    // The rest of the file is planned only for its addresses, which cloud-init documents may name.
    let mut ignored = Problems::default();
    let mut diff = diff_fleet(input, &clusters, None, &mut Plan::default(), &mut ignored);
    if diff.groups.len() < input.fleet.groups.len() {
        // A group's cluster is not known, and these errors say so.
        return ignored.finish().map(|_| Recovered::default());
    }
    let (from_file, mut guests, mut parents) = (diff.adoptions.len(), Vec::new(), Vec::new());
    for cluster in clusters.values().filter(|cluster| diff.clusters.contains(cluster.name)) {
        let (problems, recovered) = (&mut problems, &mut recovered);
        let mut search = Search { input, recovery, cluster, problems, recovered };
        search.check_cluster();
        for (found, group, vm) in search.find_vms(&diff) {
            let common = applied_config::of_spec(input, cluster, group, &vm.spec);
            diff.adoptions.push(Adoption {
                cluster: cluster.name,
                group,
                vm,
                vmid: found.vmid,
                guest: found.marked.guest,
                node: found.node,
                desired: applied_config::of_vm(&common, vm),
                previous: None,
            });
            guests.push((cluster, found));
        }
        parents.extend(search.recover_copies());
    }

    let addresses = assign_addresses(input, &clusters, &diff, &mut ignored);
    let Recovered { plan, forgotten, left } = recovered;
    let mut cx = Context { input, diff: &diff, addresses: &addresses, plan, problems };
    let adoptions = diff.adoptions.iter().zip(&addresses.of_adoptions).skip(from_file);
    for ((adoption, ips), (cluster, found)) in adoptions.zip(guests) {
        let mut record = adoption_record(&mut cx, adoption, found.uid.clone(), ips);
        let mut why = vec![found.take_over(&mut record, recovery)];
        why.extend(complete_vm(&mut cx, &mut record, cluster, adoption, &parents));
        cx.plan.add(action(Kind::Adopt, &record, why.join("; ")), record);
    }
    for ca in recovery.from {
        let mut guests = clusters.values().flat_map(|cluster| cluster.guests.values());
        if !guests.any(|guest| guest.other_ca == *ca) {
            let message = format!("no guest has a marker of CA {}", ca.escape_debug());
            let hint = "without --from, this command names the CAs that it finds";
            cx.problems.warnings.add(Span::default().problem(message).hint(hint));
        }
    }
    Ok(Recovered { plan: Plan { warnings: cx.problems.finish()?, ..cx.plan }, forgotten, left })
}
