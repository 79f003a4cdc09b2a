//! The state of VMs: tables, counts, logs and explanations.

use std::time::Duration;

use drover_client::{Health, TrackedVm};
use drover_proto::pb::{self, Phase, VmStatus};

use super::text::{self, FOLD_ABOVE, counted, grouped, joined, printable, row, table};
use super::{drift, failures};
use crate::vm_document::time_left;

pub fn status(vms: &[VmStatus], all: bool) -> String {
    if vms.is_empty() {
        return "No VMs.\n".into();
    }
    let list = if all || vms.len() <= FOLD_ABOVE { by_vm(vms) } else { by_group(vms) };
    format!(
        "{list}{}{}\n{}: {}{}.\n",
        failures::report(vms),
        drift::report(vms, all),
        counted(vms.len(), "VM"),
        phase_counts(vms, None),
        drift::counts(vms)
    )
}

fn by_vm(vms: &[VmStatus]) -> String {
    let several = vms.windows(2).any(|pair| pair[0].cluster != pair[1].cluster);
    let rows = vms.iter().map(|vm| {
        let cluster = if several { vm.cluster.as_str() } else { "" };
        let detail = match (&vm.failure, vm.progress) {
            (Some(failure), _) => failure.reason().to_string(),
            _ if Health::of(vm) == Health::Healthy => drift::label(vm),
            _ if Health::of(vm) == Health::Unhealthy => String::new(),
            (None, Some(progress)) => format!("{} {}", vm.detail, text::amounts(progress, None)),
            (None, None) => vm.detail.clone(),
        };
        let (phase, ips) = (vm.phase(), joined(&vm.ips));
        row([
            &vm.fleet,
            &vm.name,
            &vm.vmid,
            &cluster,
            &vm.node,
            &phase,
            &ips,
            &expires(vm),
            &detail,
        ])
    });
    let header =
        ["FLEET", "VM", "VMID", "CLUSTER", "NODE", "PHASE", "ADDRESS", "EXPIRES", "DETAIL"];
    table("", &header, rows.collect())
}

/// Empty for a VM that does not expire.
fn expires(vm: &VmStatus) -> String {
    match vm.expiry.as_ref().map(|it| (it.suspended.is_empty(), time_left(it))) {
        None => String::new(),
        Some((false, _)) => "suspended".to_owned(),
        Some((true, left)) if left.0 == 0 => "now".to_owned(),
        Some((true, left)) => format!("in {}", left.rounded()),
    }
}

fn by_group(vms: &[VmStatus]) -> String {
    let groups = grouped(vms, |vm| (&vm.fleet, &vm.group));
    let rows = groups.into_iter().map(|((fleet, group), vms)| {
        let vmids = text::ranges(vms.iter().map(|vm| vm.vmid));
        let nodes = text::node_list(vms.iter().map(|vm| &vm.node));
        let first = vms
            .iter()
            .filter(|vm| vm.expiry.is_some())
            .min_by_key(|vm| vm.expiry.as_ref().map(|it| time_left(it).0));
        let first = first.map(|vm| expires(vm)).unwrap_or_default();
        let counts = phase_counts(vms.clone(), None) + &drift::counts(vms);
        row([fleet, group, &vmids, &nodes, &first, &counts])
    });
    table("", &["FLEET", "GROUP", "VMIDS", "NODES", "FIRST EXPIRES", "VMS"], rows.collect())
        + "(folded by group; --all lists each VM)\n"
}

/// Such as `17 ready, 1 failed, 2 provisioning`, or with a `total`, `17 of 20 ready, ...`.
/// Unhealthy phases come early, where a narrow window does not cut them off.
pub fn phase_counts<'a>(
    vms: impl IntoIterator<Item = &'a VmStatus>,
    total: Option<usize>,
) -> String {
    let mut counts = grouped(vms, |vm| vm.phase());
    counts.sort_by_key(|(phase, vms)| {
        (*phase != Phase::Ready, Health::of(vms[0]) != Health::Unhealthy, *phase)
    });
    joined(counts.iter().map(|(phase, vms)| match (phase, total) {
        (Phase::Ready, Some(total)) => format!("{} of {total} ready", vms.len()),
        _ => format!("{} {}", vms.len(), text::phase_word(*phase)),
    }))
}

/// The VMs in progress, the longest wait first, and those that are only queued last.
pub fn longest_waiting<'a>(vms: &[&'a TrackedVm]) -> Vec<&'a TrackedVm> {
    let mut waiting = vms.to_vec();
    waiting.retain(|it| Health::of(&it.vm) == Health::InProgress);
    waiting.sort_by_key(|it| (it.vm.phase() == Phase::Pending, it.since));
    waiting
}

/// What a VM does or waits for, and for how long: `waiting for 192.0.2.7:22 (12s)`.
pub fn wait(TrackedVm { vm, since, .. }: &TrackedVm, now: Duration) -> String {
    let what = if vm.detail.is_empty() { text::phase_word(vm.phase()) } else { vm.detail.clone() };
    let waited = now.saturating_sub(*since);
    if waited.as_secs() < 2 { what } else { format!("{what} ({})", text::duration(waited)) }
}

pub fn reattach_hint(target: &str) -> String {
    format!(
        "Work goes on; `{}` re-attaches.",
        format!(
            "drover watch {}",
            if target.contains(['*', '?']) {
                text::shell_quoted(target.as_ref())
            } else {
                target.to_owned()
            }
        )
        .trim_end()
    )
}

pub fn next_step(vms: &[VmStatus]) -> String {
    let with = |phase| vms.iter().find(|vm| vm.phase() == phase);
    let next = if let Some(VmStatus { fleet, name, .. }) = with(Phase::Failed) {
        format!("`drover explain {fleet}/{name}` for the cause, then `drover retry {fleet}`")
    } else if with(Phase::Unknown).is_some() {
        "`drover doctor` shows which nodes are disconnected".into()
    } else if let Some(vm) = with(Phase::Missing) {
        format!("drover explain {}/{}", vm.fleet, vm.name)
    } else if let Some(vm) = vms.iter().find(|vm| Health::of(vm) != Health::Healthy) {
        format!("drover watch {}", vm.fleet)
    } else if vms.iter().any(drift::owes_restart) {
        "`drover apply FILE --allow restart` restarts the VMs that owe a restart".into()
    } else if vms.iter().any(drift::has_drifted) {
        "`drover plan FILE` shows what undoing the drift takes; only `apply` undoes it".into()
    } else if let Some(vm) = vms.first() {
        format!("`drover explain {}/{}` shows a VM's placement and events", vm.fleet, vm.name)
    } else {
        return String::new();
    };
    format!("Next: {}", printable(&next))
}

/// `before` are the VMs as they were last seen.
pub fn released(before: &[VmStatus]) -> String {
    let states = grouped(before, |vm| match vm.phase() {
        Phase::Ready => "left running",
        Phase::Stopped => "left stopped",
        _ => "left untouched",
    });
    let states = joined(states.iter().map(|(state, vms)| format!("{} {state}", vms.len())));
    format!("Released {}: {states}.", counted(before.len(), "VM"))
}

pub fn transfers(transfers: &[pb::Transfer]) -> String {
    if transfers.is_empty() {
        return String::new();
    }
    let rows = transfers.iter().map(|it| {
        let amounts = it.progress.map(|progress| text::amounts(progress, None));
        row([&it.name, &it.node, &it.activity, &amounts.unwrap_or_default()])
    });
    format!("\nIn progress:\n{}", table("  ", &[], rows.collect()))
}

fn heading(vm: &VmStatus) -> String {
    let VmStatus { fleet, name, vmid, cluster, node, .. } = vm;
    printable(&format!("{fleet}/{name} is VM {vmid} on {cluster}/{node}")) + "\n"
}

pub fn logs(logs: &pb::LogsReply) -> String {
    let mut text = logs.vm.as_ref().map(heading).unwrap_or_default();
    if logs.tasks.is_empty() {
        text += "No Proxmox task has run for it.\n";
    }
    for task in &logs.tasks {
        text += &format!("\n== {}\n", printable(&task.upid));
        text += &log_lines(&task.text);
        if !task.error.is_empty() {
            text +=
                &format!("(no log from {}: {})\n", printable(&task.node), printable(&task.error));
        }
    }
    for run in &logs.hooks {
        let outcome = match run.took_ms {
            None => "is running".to_owned(),
            Some(_) if !run.error.is_empty() => run.error.clone(),
            Some(ms) => format!("passed in {}", text::duration(Duration::from_millis(ms.into()))),
        };
        let title = format!(
            "hook {} ({}) of {} {outcome}",
            run.hook,
            run.event,
            text::timestamp(run.at_ms)
        );
        text += &format!("\n== {}\n{}", printable(&title), log_lines(&run.output));
    }
    text
}

/// Progress meters redraw their line with a carriage return.
fn log_lines(log: &str) -> String {
    log.lines().flat_map(|line| line.split('\r')).map(|line| printable(line) + "\n").collect()
}

/// The warnings and drift of a VM, each under its label.
pub fn remarks(vm: &VmStatus) -> impl Iterator<Item = (&'static str, String)> {
    let warnings = vm.warnings.iter().map(|warning| ("Warning", warning.clone()));
    warnings.chain(vm.drift.iter().map(|it| ("Differs", drift::describe(it))))
}

pub fn explain(reply: &pb::ExplainReply) -> String {
    let vm = reply.vm.clone().unwrap_or_default();
    let hint = vm.failure.as_ref().map(|failure| failure.hint.clone());
    let mut facts = vec![
        ("State", failures::describe(&vm)),
        ("Progress", vm.progress.map(|it| text::amounts(it, None)).unwrap_or_default()),
        ("Hint", hint.unwrap_or_default()),
        ("Address", joined(&vm.ips)),
        ("Expires", expires(&vm)),
        ("Placement", reply.placement.clone()),
        ("Made from", reply.source.clone()),
    ];
    facts.extend(remarks(&vm));
    facts.retain(|(_, fact)| !fact.is_empty());
    let facts = facts.iter().map(|(name, fact)| row([name, fact]));
    let mut text = format!("{}\n{}", heading(&vm), table("  ", &[], facts.collect()));
    if !reply.events.is_empty() {
        let events = reply.events.iter().map(|it| row([&text::timestamp(it.at_ms), &it.text]));
        text += &format!("\n{}", table("  ", &[], events.collect()));
    }
    text
}
