//! The planner: a pure function of the fleet, the records and what the nodes report.
//!
//! ```text
//! view ─▶ diff ─▶ addresses ─▶ per cluster: vmids
//!   ─▶ VMs that exist: adopt, or change (origin, version, fields, drift, replace, errand, erasure)
//!   ─▶ new VMs: source, checks, route, site, terrain ─▶ placement, ranking ─▶ copies, recipe
//!   ─▶ loads
//! ```
//!
//! Every stage goes on after an error, so that one run reports them all. Groups are taken in the
//! order of their names, so their order in the file decides nothing.

mod addresses;
mod adopt;
mod asked;
mod build;
mod capacity;
mod change;
mod checks;
mod copies;
mod delete;
mod diff;
mod drift;
mod erasure;
mod errand;
mod explain;
mod fields;
mod first_boot;
mod holdings;
mod loads;
mod model;
mod notices;
mod obstacle;
mod origin;
mod placement;
mod policy;
mod presets;
mod problems;
mod protection;
mod ranking;
mod recipe;
mod recover;
mod renew;
mod replace;
mod retry;
mod route;
mod schedule;
mod site;
mod source;
mod terrain;
#[cfg(test)]
mod tests;
mod unseen;
mod unseen_addresses;
mod users;
mod version;
mod view;
mod vmids;
mod words;

use drover_proto::pb;

pub use capacity::promised_memory;
pub use delete::{delete_action, delete_now, volumes_of};
pub use erasure::{Erasure, Refusal, Snapshots, check_old_agent_power};
pub use errand::protected;
pub use model::{ImageFacts, ImageLookups, Input, Inventories, Plan, SecretKey, action};
pub use policy::{NodePolicy, Policy, Ratio};
pub use protection::held as protection_of;
pub use recover::{Recovered, Recovery, recover};
pub use renew::{follow_vm, replace_now, replacement};
pub use retry::{retry_erasure, retry_may_erase};
pub use unseen::Unseen;
pub use users::users_of;
pub use view::Joined;
pub use vmids::another_vmid;

/// What it would take to make the clusters match the fleet, or every reason why they cannot.
pub fn plan(input: &Input) -> Result<Plan, Vec<pb::Problem>> {
    plan_with(input, Snapshots::SkipVm)
}

pub fn plan_with(input: &Input, snapshots: Snapshots) -> Result<Plan, Vec<pb::Problem>> {
    let clusters = view::clusters(input.records, input.inventories);
    let mut problems = problems::Problems::default();
    let mut plan = Plan::default();

    let diff = diff::diff(input, &clusters, &mut plan, &mut problems);
    let addresses = addresses::assign(input, &clusters, &diff, &mut problems);
    for cluster in clusters.values().filter(|cluster| diff.clusters.contains(cluster.name)) {
        build::on_cluster((input, snapshots), cluster, &diff, &addresses, &mut plan, &mut problems);
    }
    if input.fleet.flawed {
        plan = Plan::default();
    }
    plan.warnings = problems.finish()?;
    Ok(plan)
}
