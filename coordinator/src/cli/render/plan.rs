//! What a command would do.

use std::collections::BTreeSet;

use drover_proto::pb::action::Kind;
use drover_proto::pb::owned_volume::{Attachment, Role};
use drover_proto::{Allow, Size, pb};

use super::text::{self, FOLD_ABOVE, counted, grouped, joined, row, setting_value, some_of, table};
use crate::period::Period;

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
        "Fleet {} on {} {}\n\n{}{}{}{}; {} unchanged.\n{busy}",
        plan.fleet,
        if several { "clusters" } else { "cluster" },
        joined(clusters),
        list(&plan.actions, all),
        loads(&plan.loads, several),
        alerts(&plan.actions, &plan.removed_groups),
        summary(&plan.actions),
        plan.unchanged,
    )
}

/// What `--target` leaves undone.
pub fn left(actions: &[pb::Action]) -> String {
    if actions.is_empty() {
        return String::new();
    }
    let names = text::printable(&some_of(actions.iter().map(|action| &action.name)));
    format!("Left by --target: {} ({names}).\n", summary(actions))
}

/// Each VM and group under `FLEET/NAME`, if they are of `several` fleets.
fn with_fleets(actions: &[pb::Action], several: bool) -> Vec<pb::Action> {
    let mut actions = actions.to_vec();
    for it in actions.iter_mut().filter(|it| several && !it.fleet.is_empty()) {
        (it.name, it.group) =
            (format!("{}/{}", it.fleet, it.name), format!("{}/{}", it.fleet, it.group));
    }
    actions
}

pub fn actions(actions: &[pb::Action], all: bool) -> String {
    // They name their fleets only if the target is a pattern.
    let actions = &with_fleets(actions, true);
    format!("{}{}{}.\n", list(actions, all), alerts(actions, &[]), summary(actions))
}

/// The actions of a command that moves VMs, which may be of several fleets.
pub fn moves(plan: &pb::MoveReply, all: bool) -> String {
    let fleets = BTreeSet::from_iter(plan.vms.iter().map(|vm| &vm.fleet));
    let actions = with_fleets(&plan.actions, fleets.len() > 1);
    let several = BTreeSet::from_iter(plan.loads.iter().map(|load| &load.cluster)).len() > 1;
    format!(
        "{}{}{}{}.\n",
        list(&actions, all),
        loads(&plan.loads, several),
        alerts(&actions, &[]),
        summary(&actions)
    )
}

pub fn skipped(refusals: &[pb::Failure]) -> String {
    let lines = refusals.iter().flat_map(|it| [row([&"skipped:", it]), row([&"hint:", &it.hint])]);
    paragraph(table("", &[], lines.collect()))
}

pub fn holder(fleet: &str, holder: &pb::Holder) -> String {
    let (operator, since) = (&holder.operator, text::timestamp(holder.since_ms));
    let unfinished = counted(holder.unfinished as usize, "VM");
    format!("{operator} has held fleet {fleet} since {since}, with {unfinished} unfinished")
}

/// The kinds of action under their signs, from the mildest to the gravest.
const SIGNS: [(char, &[Kind]); 4] = [
    ('+', &[Kind::Create, Kind::Bake, Kind::Import, Kind::Replicate, Kind::Adopt]),
    ('~', &[Kind::Retry, Kind::Amend, Kind::Change, Kind::Move, Kind::Start, Kind::Release]),
    ('!', &[Kind::Cancel, Kind::Stop, Kind::Restart, Kind::Revert, Kind::Replace]),
    ('-', &[Kind::Delete]),
];

/// Clauses that would make a longer line than this get a line each.
const CLAUSES_WIDTH: usize = 72;

fn by_kind(actions: &[pb::Action]) -> Vec<(Kind, Vec<&pb::Action>)> {
    let mut kinds = grouped(actions, |action| action.kind());
    kinds.sort_by_key(|(kind, _)| SIGNS.iter().flat_map(|(_, all)| *all).position(|it| it == kind));
    kinds
}

fn summary(actions: &[pb::Action]) -> String {
    joined(by_kind(actions).iter().map(|(kind, all)| format!("{} to {kind}", all.len())))
}

fn erases_only_at_expiry(action: &pb::Action) -> bool {
    let is_covered = [Kind::Replace, Kind::Revert].contains(&action.kind());
    action.expiry.as_ref().is_some_and(|it| is_covered || it.volumes.len() == action.erases.len())
}

fn erases_added_disk(action: &pb::Action) -> bool {
    let mut disks = action.erases.iter().filter(|it| it.attachment() != Attachment::SavedMemory);
    disks.any(|disk| disk.role() == Role::Added)
}

/// The disruptive effects. They stand next to the summary, where a long list cannot scroll them away.
fn alerts(actions: &[pb::Action], removed_groups: &[String]) -> String {
    let mut rows = Vec::new();
    let mut alert = |word: &str, affected: &[&pb::Action], effect: &str| {
        let names = some_of(affected.iter().map(|action| &action.name));
        let words = format!("{} ({names}): {effect}", counted(affected.len(), "VM"));
        rows.extend((!affected.is_empty()).then(|| row([&format!("! {word}"), &words])));
    };
    for (kind, all) in by_kind(actions) {
        match kind {
            Kind::Stop => alert("STOP", &all, "shut down"),
            Kind::Restart => alert("RESTART", &all, "shut down and started again"),
            Kind::Move => {
                let stopped =
                    Vec::from_iter(all.into_iter().filter(|it| it.requires(Allow::Restart)));
                alert("RESTART", &stopped, "shut down, moved and started again");
            }
            Kind::Revert => alert("REVERT", &all, "back on the old system disks"),
            Kind::Replace => alert("REPLACE", &all, "the system disks are erased"),
            Kind::Delete => alert("DELETE", &all, "deleted with all disks"),
            _ => {}
        }
    }
    for group in removed_groups {
        let deleted = |it: &&pb::Action| it.kind() == Kind::Delete && it.group == *group;
        let effect = format!("group {group} is not in the file; a renamed group is deleted too");
        alert("GROUP GONE", &Vec::from_iter(actions.iter().filter(deleted)), &effect);
    }
    let all =
        |test: &dyn Fn(&pb::Action) -> bool| Vec::from_iter(actions.iter().filter(|it| test(it)));
    let expiring = all(&|it| it.expiry.is_some() && it.vmid > 0);
    for (seconds, alike) in grouped(expiring, |it| it.expiry.as_ref().map_or(0, |it| it.seconds)) {
        alert(
            "EXPIRES",
            &alike,
            &format!("deleted with all disks in {}, without asking again", Period(seconds)),
        );
    }
    let mut erasing = all(&|it| {
        it.requires(Allow::Delete) && it.kind() != Kind::Delete && !erases_only_at_expiry(it)
    });
    erasing.extend(all(&|it| {
        // The lines above already cover these three kinds.
        ![Kind::Delete, Kind::Replace, Kind::Revert].contains(&it.kind())
            && !it.erases.is_empty()
            && !it.requires(Allow::Delete)
    }));
    alert("ERASES DISK", &erasing, "the disks named above are erased");
    let (erased, exposed): (Vec<_>, Vec<_>) =
        all(&|it| it.requires(Allow::DeleteData)).into_iter().partition(|it| {
            it.kind() == Kind::Delete || it.erases.iter().any(|it| it.role() == Role::Kept)
        });
    alert("ERASES KEPT DISK", &erased, "a data disk marked `keep` is erased");
    alert("LIFTS KEEP", &exposed, "a data disk is no longer marked `keep`");
    let with_added = all(&erases_added_disk);
    alert("ERASES ADDED DISK", &with_added, "a volume that drover did not make is erased");
    let with_snapshots = all(&|it| it.requires(Allow::DeleteSnapshots));
    alert("DELETES SNAPSHOTS", &with_snapshots, "all snapshots are deleted");
    paragraph(table("", &[], rows))
}

fn list<'a>(actions: &'a [pb::Action], all: bool) -> String {
    let several = actions.windows(2).any(|pair| pair[0].cluster != pair[1].cluster);
    // Actions are folded together only if they need the same consents and change the same fields.
    let group_key = |&it: &&'a pb::Action| {
        let fields = Vec::from_iter(it.changes.iter().map(|it| (&it.field, it.takes, it.drift)));
        // A disk that drover did not make is never folded away.
        let own_line = erases_added_disk(it).then_some(&it.name);
        (it.kind, &it.cluster, &it.group, &it.needs, fields, own_line)
    };
    let mut rows = Vec::new();
    let mut footer = "";
    if !all && actions.len() > FOLD_ABOVE {
        for (_, alike) in grouped(actions, group_key) {
            if alike.len() > 3 && !alike[0].group.is_empty() {
                rows.extend(folded(&alike, several));
                footer = "  (folded by group; --all lists each VM)\n";
            } else {
                rows.extend(alike.iter().flat_map(|action| single(action, several)));
            }
        }
    } else {
        rows.extend(actions.iter().flat_map(|action| single(action, several)));
    }
    format!("{}{footer}\n", table("  ", &[], rows))
}

fn signed_verb(action: &pb::Action) -> String {
    let known = SIGNS.iter().find(|(_, kinds)| kinds.contains(&action.kind()));
    let known = known.filter(|_| action.kind() != Kind::Move || action.needs.is_empty());
    format!("{} {}", known.map_or('!', |(sign, _)| *sign), action.kind())
}

/// Such as `disk 40G -> 80G, live`. A field that forces the action gets no such suffix.
fn change(action: &pb::Action, change: &pb::FieldChange, values: bool) -> String {
    let drift = if change.drift { "drift: " } else { "" };
    let takes = match change.takes() {
        Kind::Change => ", live",
        Kind::Restart if action.kind() != Kind::Restart => ", needs a restart",
        Kind::Delete => ", erased",
        _ => "",
    };
    let (field, old, new) = (&change.field, setting_value(&change.old), setting_value(&change.new));
    match () {
        () if !values => format!("{drift}{field} (values differ by VM){takes}"),
        () if change.old == change.new => format!("{drift}{field} changed{takes}"),
        () => format!("{drift}{field} {old} -> {new}{takes}"),
    }
}

/// Such as `restart: cores 2 -> 4`. Only these two kinds have a `why` that says more and stands still.
pub fn brief(action: &pb::Action) -> String {
    let mut clauses = Vec::from_iter(action.changes.iter().map(|it| change(action, it, true)));
    if clauses.is_empty() && matches!(action.kind(), Kind::Retry | Kind::Amend) {
        clauses.extend(reasons(action).map(text::printable));
    }
    let expiry = action.expiry.as_ref();
    clauses.extend(expiry.map(|it| format!("deleted with all disks in {}", Period(it.seconds))));
    let colon = if clauses.is_empty() { "" } else { ": " };
    format!("{}{colon}{}", action.kind(), clauses.join("; "))
}

/// The clauses of `why`, less those that only repeat a field's change. The protocol has them only as text.
fn reasons(action: &pb::Action) -> impl Iterator<Item = &str> {
    let repeats = |clause: &str| {
        action.changes.iter().any(|it| {
            clause == it.field
                || clause.contains(&format!("{} ", it.field)) && clause.contains(" -> ")
        })
    };
    action.why.split("; ").filter(move |clause| !clause.is_empty() && !repeats(clause))
}

/// `head` is the cells before the clauses.
fn rows(head: Vec<String>, clauses: Vec<String>, may_wrap: bool) -> Vec<Vec<String>> {
    let line = clauses.join("; ");
    let lines = if may_wrap && line.len() > CLAUSES_WIDTH { clauses } else { vec![line] };
    let blank = vec![String::new(); head.len()];
    let heads = std::iter::once(head).chain(std::iter::repeat(blank));
    heads.zip(lines).map(|(head, line)| [head, vec![line]].concat()).collect()
}

fn single(action: &pb::Action, name_cluster: bool) -> Vec<Vec<String>> {
    let changes = action.changes.iter().map(|it| change(action, it, true));
    let mut clauses: Vec<_> = changes.chain(reasons(action).map(str::to_owned)).collect();
    let unmentioned: Vec<_> = action.ips.iter().filter(|ip| !action.why.contains(*ip)).collect();
    if matches!(action.kind(), Kind::Create | Kind::Bake) && !unmentioned.is_empty() {
        clauses.push(format!("address {}", joined(unmentioned)));
    }
    // Their names are long and generated, and the reason names the source.
    let name = match action.kind() {
        Kind::Bake => "(image)",
        Kind::Import => "(base)",
        Kind::Replicate => "(copy)",
        _ => &action.name,
    };
    let cluster = if name_cluster { action.cluster.as_str() } else { "" };
    let vmid = if action.vmid == 0 { String::new() } else { action.vmid.to_string() };
    let head = row([&signed_verb(action), &name, &vmid, &cluster, &action.node]);
    rows(head, clauses, !action.changes.is_empty() || !action.erases.is_empty())
}

fn folded(alike: &[&pb::Action], name_cluster: bool) -> Vec<Vec<String>> {
    let (first, last) = (alike[0], alike[alike.len() - 1]);
    let names = format!("{} .. {} ({})", first.name, last.name, alike.len());
    let vmids = text::ranges(alike.iter().map(|action| action.vmid));
    let nodes = text::node_list(alike.iter().map(|action| &action.node));
    let cluster = if name_cluster { first.cluster.as_str() } else { "" };
    let changes = (first.changes.iter())
        .map(|it| change(first, it, alike.iter().all(|other| other.changes.contains(it))));
    // Only the reasons that hold for all of them.
    let shared = |clause: &&str| alike.iter().all(|it| it.why.split("; ").any(|c| c == *clause));
    let erases = Vec::from_iter(alike.iter().flat_map(|action| &action.erases));
    let bytes = Size(erases.iter().fold(0, |sum, volume| sum.saturating_add(volume.bytes)));
    let erases = (!erases.is_empty())
        .then(|| format!("erases {} ({bytes})", counted(erases.len(), "volume")));
    let clauses =
        changes.chain(reasons(first).filter(shared).map(str::to_owned)).chain(erases).collect();
    let head = row([&signed_verb(first), &names, &vmids, &cluster, &nodes]);
    rows(head, clauses, !first.changes.is_empty())
}

fn loads(loads: &[pb::NodeLoad], name_cluster: bool) -> String {
    let has_changed = |it: &&pb::NodeLoad| {
        it.memory_before != it.memory_after || it.guests_before != it.guests_after
    };
    let rows = loads.iter().filter(has_changed).map(|it| {
        let (before, after) = (Size(it.memory_before), Size(it.memory_after));
        let cluster = if name_cluster { it.cluster.as_str() } else { "" };
        let memory = format!("{before} -> {after} of {}", Size(it.memory_bytes));
        let vcpus = format!("{} -> {} on {} cores", it.vcpus_before, it.vcpus_after, it.cores);
        let guests = format!("{} -> {}", it.guests_before, it.guests_after);
        row([&cluster, &it.node, &memory, &vcpus, &guests])
    });
    paragraph(table("  ", &["CLUSTER", "NODE", "MEMORY", "VCPUS", "GUESTS"], rows.collect()))
}

/// Ends a table with a blank line, unless it is empty.
fn paragraph(table: String) -> String {
    if table.is_empty() { table } else { table + "\n" }
}
