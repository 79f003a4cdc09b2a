//! What a command would do.

use std::collections::BTreeSet;

use drover_proto::pb::action::Kind;
use drover_proto::{Size, pb};

use super::FOLD_ABOVE;
use super::text::{self, counted, grouped, joined, lower, row, table};

pub fn plan(plan: &pb::PlanReply, all: bool) -> String {
    let busy = plan.busy.as_ref().map(|busy| format!("Busy: {}.\n", holder(&plan.fleet, busy)));
    let busy = busy.unwrap_or_default();
    if plan.actions.is_empty() {
        let vms = counted(plan.unchanged as usize, "VM");
        return format!("Fleet {}: nothing to change; {vms} unchanged.\n{busy}", plan.fleet);
    }
    let clusters = BTreeSet::from_iter(plan.actions.iter().map(|action| &action.cluster));
    let several = clusters.len() > 1;
    format!(
        "Fleet {} on {} {}\n\n{}{}{}; {} unchanged.\n{busy}",
        plan.fleet,
        if several { "clusters" } else { "cluster" },
        joined(clusters),
        list(&plan.actions, all),
        loads(&plan.loads, several),
        summary(&plan.actions),
        plan.unchanged,
    )
}

pub fn actions(actions: &[pb::Action], all: bool) -> String {
    format!("{}{}.\n", list(actions, all), summary(actions))
}

pub fn holder(fleet: &str, holder: &pb::Holder) -> String {
    format!(
        "{} has held fleet {fleet} since {}, with {} unfinished",
        holder.operator,
        text::timestamp(holder.since_ms),
        counted(holder.unfinished as usize, "VM")
    )
}

fn summary(actions: &[pb::Action]) -> String {
    let mut kinds = grouped(actions, |action| action.kind());
    kinds.sort_by_key(|(kind, _)| *kind);
    joined(kinds.iter().map(|(kind, actions)| format!("{} to {}", actions.len(), lower(kind))))
}

fn list(actions: &[pb::Action], all: bool) -> String {
    let several = actions.iter().zip(actions.iter().skip(1)).any(|(a, b)| a.cluster != b.cluster);
    let fold = !all && actions.len() > FOLD_ABOVE;
    let mut rows = Vec::new();
    let mut footer = "";
    if fold {
        // What needs more consent than its neighbours keeps a line of its own.
        for (_, alike) in grouped(actions, |it| (it.kind, &it.cluster, &it.group, &it.needs)) {
            match alike.as_slice() {
                [first, _, _, .., last] if !first.group.is_empty() => {
                    rows.push(folded(first, last, &alike, several));
                    footer = "  (folded by group; --all lists each VM)\n";
                }
                few => rows.extend(few.iter().map(|action| single(action, several))),
            }
        }
    } else {
        rows.extend(actions.iter().map(|action| single(action, several)));
    }
    format!("{}{footer}\n", table("  ", &[], rows))
}

fn verb(action: &pb::Action) -> String {
    let sign = match action.kind() {
        Kind::Create | Kind::Import | Kind::Replicate | Kind::Adopt => '+',
        Kind::Delete | Kind::Release => '-',
        Kind::Retry | Kind::Amend | Kind::Change | Kind::Start => '~',
        Kind::Restart
        | Kind::Replace
        | Kind::Revert
        | Kind::Stop
        | Kind::Cancel
        | Kind::Unspecified => '!',
    };
    format!("{sign} {}", lower(action.kind()))
}

fn single(action: &pb::Action, name_cluster: bool) -> Vec<String> {
    let mut why = action.why.clone();
    let unsaid: Vec<_> = action.ips.iter().filter(|ip| !why.contains(ip.as_str())).collect();
    if action.kind() == Kind::Create && !unsaid.is_empty() {
        why += &format!("; address {}", joined(unsaid));
    }
    let cluster = if name_cluster { action.cluster.as_str() } else { "" };
    row([&verb(action), &action.name, &action.vmid, &cluster, &action.node, &why])
}

fn folded(
    first: &pb::Action,
    last: &pb::Action,
    alike: &[&pb::Action],
    name_cluster: bool,
) -> Vec<String> {
    let names = format!("{} .. {} ({})", first.name, last.name, alike.len());
    let vmids = text::ranges(alike.iter().map(|action| action.vmid));
    let nodes = text::nodes(alike.iter().map(|action| &action.node));
    let cluster = if name_cluster { first.cluster.as_str() } else { "" };
    // Only the clauses that hold for all of them.
    let shared = |clause: &&str| alike.iter().all(|it| it.why.split("; ").any(|c| c == *clause));
    let why = first.why.split("; ").filter(shared).collect::<Vec<_>>().join("; ");
    row([&verb(first), &names, &vmids, &cluster, &nodes, &why])
}

fn loads(loads: &[pb::NodeLoad], name_cluster: bool) -> String {
    let changed = loads
        .iter()
        .filter(|it| (it.memory_before, it.guests_before) != (it.memory_after, it.guests_after));
    let rows: Vec<_> = changed
        .map(|it| {
            let (before, after) = (Size(it.memory_before), Size(it.memory_after));
            row([
                &if name_cluster { it.cluster.as_str() } else { "" },
                &it.node,
                &format!("{before} -> {after} of {}", Size(it.memory_bytes)),
                &format!("{} -> {} on {} cores", it.vcpus_before, it.vcpus_after, it.cores),
                &format!("{} -> {}", it.guests_before, it.guests_after),
            ])
        })
        .collect();
    if rows.is_empty() {
        return String::new();
    }
    table("  ", &["CLUSTER", "NODE", "MEMORY", "VCPUS", "GUESTS"], rows) + "\n"
}
