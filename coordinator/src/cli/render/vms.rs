//! VMs as they are.

use drover_proto::pb;

use super::text::{self, counted, grouped, joined, printable, row, table};
use super::{FOLD_ABOVE, drift, is_ill, is_well, phase_counts, trouble};

pub fn status(vms: &[pb::VmStatus], all: bool) -> String {
    if vms.is_empty() {
        return "No VMs.\n".into();
    }
    let list = if all || vms.len() <= FOLD_ABOVE { each(vms) } else { by_group(vms) };
    format!(
        "{list}{}{}\n{}: {}{}.\n",
        trouble::report(vms),
        drift::report(vms, all),
        counted(vms.len(), "VM"),
        phase_counts(vms),
        drift::counts(vms)
    )
}

fn each(vms: &[pb::VmStatus]) -> String {
    let several = vms.iter().zip(vms.iter().skip(1)).any(|(a, b)| a.cluster != b.cluster);
    let rows = vms.iter().map(|vm| {
        let cluster = if several { vm.cluster.as_str() } else { "" };
        let detail = match (&vm.failure, vm.progress) {
            (Some(failure), _) => failure.reason().to_string(),
            _ if is_well(vm) => drift::label(vm),
            _ if is_ill(vm) => String::new(),
            (None, Some(progress)) => format!("{} {}", vm.detail, text::amounts(progress, None)),
            (None, None) => vm.detail.clone(),
        };
        row([
            &vm.fleet,
            &vm.name,
            &vm.vmid,
            &cluster,
            &vm.node,
            &vm.phase(),
            &joined(&vm.ips),
            &detail,
        ])
    });
    let header = ["FLEET", "VM", "VMID", "CLUSTER", "NODE", "PHASE", "ADDRESS", "DETAIL"];
    table("", &header, rows.collect())
}

fn by_group(vms: &[pb::VmStatus]) -> String {
    let rows =
        grouped(vms, |vm| (&vm.fleet, &vm.group)).into_iter().map(|((fleet, group), vms)| {
            let vmids = text::ranges(vms.iter().map(|vm| vm.vmid));
            let nodes = text::nodes(vms.iter().map(|vm| &vm.node));
            let counts = phase_counts(vms.iter().copied()) + &drift::counts(vms);
            row([fleet, group, &vmids, &nodes, &counts])
        });
    table("", &["FLEET", "GROUP", "VMIDS", "NODES", "VMS"], rows.collect())
        + "(folded by group; --all lists each VM)\n"
}

pub fn next_move(vms: &[pb::VmStatus]) -> String {
    let with = |phase| vms.iter().find(|vm| vm.phase() == phase);
    let next = if let Some(vm) = with(pb::Phase::Failed) {
        format!(
            "`drover explain {0}/{1}` for the cause, then `drover retry {0}`",
            vm.fleet, vm.name
        )
    } else if with(pb::Phase::Unknown).is_some() {
        "`drover doctor` says which nodes are silent".into()
    } else if let Some(vm) = with(pb::Phase::Missing) {
        format!("drover explain {}/{}", vm.fleet, vm.name)
    } else if let Some(vm) = vms.iter().find(|vm| !is_well(vm)) {
        format!("drover watch {}", vm.fleet)
    } else if vms.iter().any(drift::owes_restart) {
        "`drover apply FILE --allow restart` gives the restarts that are owed".into()
    } else if vms.iter().any(drift::has_drifted) {
        "`drover plan FILE` shows what undoing the drift takes; only `apply` undoes it".into()
    } else if let Some(vm) = vms.first() {
        format!("`drover explain {}/{}` tells a VM's story", vm.fleet, vm.name)
    } else {
        return String::new();
    };
    format!("Next: {}", printable(&next))
}

/// `before` are the VMs as they were last seen.
pub fn released(before: &[pb::VmStatus]) -> String {
    let fates = grouped(before, |vm| match vm.phase() {
        pb::Phase::Ready => "left running",
        pb::Phase::Stopped => "left stopped",
        _ => "left untouched",
    });
    let fates = joined(fates.iter().map(|(fate, vms)| format!("{} {fate}", vms.len())));
    format!("Released {}: {fates}.", counted(before.len(), "VM"))
}

pub fn transfers(transfers: &[pb::Transfer]) -> String {
    if transfers.is_empty() {
        return String::new();
    }
    let rows = transfers.iter().map(|it| {
        let amounts = it.progress.map(|progress| text::amounts(progress, None));
        row([&it.name, &it.node, &it.activity, &amounts.unwrap_or_default()])
    });
    format!("\nUnder way:\n{}", table("  ", &[], rows.collect()))
}

fn heading(vm: &pb::VmStatus) -> String {
    let pb::VmStatus { fleet, name, vmid, cluster, node, .. } = vm;
    printable(&format!("{fleet}/{name} is VM {vmid} on {cluster}/{node}")) + "\n"
}

pub fn logs(logs: &pb::LogsReply) -> String {
    let mut text = logs.vm.as_ref().map(heading).unwrap_or_default();
    if logs.tasks.is_empty() {
        text += "No Proxmox task has run for it.\n";
    }
    for task in &logs.tasks {
        text += &format!("\n== {}\n", printable(&task.upid));
        // Progress meters redraw their line with a carriage return.
        let lines = task.text.lines().flat_map(|line| line.split('\r'));
        text.extend(lines.map(|line| printable(line) + "\n"));
        if !task.error.is_empty() {
            text +=
                &format!("(no log from {}: {})\n", printable(&task.node), printable(&task.error));
        }
    }
    text
}

pub fn explain(reply: &pb::ExplainReply) -> String {
    let vm = reply.vm.clone().unwrap_or_default();
    let hint = vm.failure.as_ref().map(|failure| failure.hint.clone());
    let mut facts = vec![
        ("State", trouble::state(&vm)),
        ("Progress", vm.progress.map(|it| text::amounts(it, None)).unwrap_or_default()),
        ("Remedy", hint.unwrap_or_default()),
        ("Address", joined(&vm.ips)),
        ("Why here", reply.placement.clone()),
        ("Made from", reply.source.clone()),
    ];
    facts.extend(vm.warnings.iter().map(|warning| ("Warning", warning.clone())));
    facts.extend(vm.drift.iter().map(|it| ("Differs", drift::describe(it))));
    facts.retain(|(_, fact)| !fact.is_empty());
    let facts = facts.iter().map(|(name, fact)| row([name, fact]));
    let mut text = format!("{}\n{}", heading(&vm), table("  ", &[], facts.collect()));
    if !reply.events.is_empty() {
        let events = reply.events.iter().map(|it| row([&text::timestamp(it.at_ms), &it.text]));
        text += &format!("\n{}", table("  ", &[], events.collect()));
    }
    text
}
