//! Runs the stages of a plan in order.

use std::collections::BTreeSet;

use drover_proto::pb::action::Kind;
use drover_proto::{ClusterName, pb};

use super::adopt::adopt_vms;
use super::allocate::{IdAllocator, VmidAllocator, assign_addresses};
use super::amendments::Amendments;
use super::cluster::Cluster;
use super::context::{Context, Resources};
use super::create::{Draft, create_vms};
use super::diff::{Part, diff_fleet};
use super::erasure::Snapshots;
use super::model::{Input, Plan, Problems, list};
use super::placement::{Capacity, Forecast, place_vms};
use super::sources::TemplateCopies;
use super::update::{check_rules, update_vms};
use super::{bakes, expiry, namesakes};
use crate::store::Scope;

/// What it would take to make the clusters match the fleet, or every reason why they cannot.
pub fn plan(input: &Input) -> Result<Plan, Vec<pb::Problem>> {
    plan_with(input, Snapshots::SkipVm)
}

pub fn plan_with(input: &Input, snapshots: Snapshots) -> Result<Plan, Vec<pb::Problem>> {
    plan_within(input, snapshots, &Scope::default())
}

/// For an operator who is limited to `scope`: what another fleet holds is refused without naming the holder.
pub fn plan_within(
    input: &Input,
    snapshots: Snapshots,
    scope: &Scope,
) -> Result<Plan, Vec<pb::Problem>> {
    plan_part(input, &BTreeSet::new(), snapshots, scope, None)
}

/// The same for some VMs. What the file would change of the others is neither planned nor checked.
/// The clusters in `left_out` must hold nothing that the fleet has or could clash with.
pub fn plan_part(
    input: &Input,
    left_out: &BTreeSet<ClusterName>,
    snapshots: Snapshots,
    scope: &Scope,
    part: Part,
) -> Result<Plan, Vec<pb::Problem>> {
    let mut clusters = Cluster::all_but(left_out, input.records, input.inventories);
    clusters.values_mut().for_each(|cluster| cluster.scope = Some(scope));
    let mut problems = Problems::default();
    let mut plan = Plan::default();

    let diff = diff_fleet(input, &clusters, part, &mut plan, &mut problems);
    if let Some(warning) = namesakes::warning(input, scope) {
        problems.warnings.add(warning);
    }
    bakes::suggest(&diff, &mut problems);
    let addresses = assign_addresses(input, &clusters, &diff, &mut problems);
    let mut cx = Context { input, diff: &diff, addresses: &addresses, plan, problems };
    for cluster in clusters.values().filter(|cluster| diff.clusters.contains(cluster.name)) {
        plan_cluster(&mut cx, cluster, snapshots);
    }
    let mut amendments = Amendments::new(&mut cx.plan);
    amendments.retry_failed_hooks(&diff);
    expiry::plan(&diff, &clusters, &mut amendments, &mut cx.problems);
    let plan = if input.fleet.flawed { Plan::default() } else { cx.plan };
    Ok(Plan { warnings: cx.problems.finish()?, ..plan })
}

/// Existing VMs come first, so that they reserve what they gain before new VMs are placed.
fn plan_cluster<'a>(cx: &mut Context<'a, '_>, cluster: &'a Cluster<'a>, snapshots: Snapshots) {
    let Context { input, diff, addresses, .. } = *cx;
    let all = diff.new_vms.iter().zip(&addresses.of_new_vms);
    let (new_vms, ips): (Vec<_>, Vec<_>) = all.filter(|(it, _)| it.cluster == cluster.name).unzip();
    if cluster.nodes.is_empty() && !new_vms.is_empty() {
        let hint = format!("see `systemctl status drover-agent` on {}", list(cluster.node_names()));
        let problem = cluster.no_agent().because(pb::Reason::Unschedulable);
        return cx.problems.errors.add(problem.hint(hint));
    }

    let mut resources = Resources {
        capacity: Capacity::new(cluster, input.policy, &diff.recreated),
        copies: TemplateCopies::new(cluster),
        ids: IdAllocator::for_fleet(input, VmidAllocator::new(cluster, &diff.recreated)),
    };
    let vmids = resources.ids.vmids.assign(input, &new_vms, &mut cx.problems);
    adopt_vms(cx, &resources.ids);
    let changed = update_vms(cx, &mut resources, snapshots);
    check_rules(cx, cluster);
    if cluster.nodes.is_empty() {
        return;
    }
    let acts = |it: &pb::Action| it.cluster == cluster.name.as_str() && it.kind() != Kind::Amend;
    if !cluster.quorate && (cx.plan.actions.iter().any(acts) || !new_vms.is_empty()) {
        cx.problems.errors.add(cluster.no_quorum());
    }

    let Resources { capacity, copies, .. } = &resources;
    let placements = place_vms(input, diff, &new_vms, capacity, copies, &mut cx.problems);
    let all = new_vms.into_iter().zip(ips).zip(vmids).zip(placements);
    let drafts = all.map(|(((new, ips), vmid), placement)| Draft { new, ips, vmid, placement });
    let created = create_vms(cx, drafts.collect(), &mut resources);

    let forecast = Forecast::new(&resources.capacity, diff, &created, &changed);
    cx.plan.loads.extend(forecast.loads());
    if !created.is_empty() {
        forecast.warn_of_node_loss(input, &mut cx.problems);
    }
}
