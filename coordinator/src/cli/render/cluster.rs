//! Nodes, images and the doctor's findings.

use drover_client::Versions;
use drover_proto::pb::finding::Level;
use drover_proto::{Size, pb};

use super::text::{self, counted, grouped, joined, printable, row, some_of, table};

pub fn nodes(nodes: &[pb::NodeStatus]) -> String {
    if nodes.is_empty() {
        return "No node has joined.\n".into();
    }
    let header =
        ["CLUSTER", "NODE", "STATE", "PVE", "CORES", "RESERVED", "GUESTS", "OURS", "BRIDGES"];
    let mut tables = vec![table("", &header, nodes.iter().map(node).collect())];
    let answered = || nodes.iter().filter_map(|node| Some((node, node.inventory.as_ref()?)));

    let storages = answered()
        .flat_map(|(node, inventory)| inventory.storages.iter().map(move |it| (node, it)));
    // A shared storage is listed once, unless nodes disagree on its health.
    let mut storages = grouped(storages, |&(node, it)| {
        (&node.cluster, &it.id, (!it.shared).then_some(&node.name), &it.trouble)
    });
    storages.sort_by_key(|(key, _)| *key);
    let rows = storages.iter().map(|(_, alike)| {
        let (_, it) = alike[0];
        let nodes = some_of(alike.iter().map(|(node, _)| &node.name));
        let kind = format!("{}{}", it.r#type, if it.shared { ", shared" } else { "" });
        let free = format!("{} of {}", Size(it.free_bytes()), Size(it.total_bytes));
        row([&it.id, &nodes, &kind, &free, &it.content.join(","), &it.trouble])
    });
    let header = ["STORAGE", "NODE", "TYPE", "FREE", "CONTENT", "ERROR"];
    tables.push(table("", &header, rows.collect()));

    let templates = answered().flat_map(|(node, inventory)| {
        let is_unmanaged =
            |it: &&pb::Guest| it.template && it.mark.is_none() && it.node == node.name;
        inventory.guests.iter().filter(is_unmanaged).map(|it| row([&it.name, &it.vmid, &it.node]))
    });
    tables.push(table("", &["TEMPLATE", "VMID", "NODE"], templates.collect()));
    tables.retain(|table| !table.is_empty());
    tables.join("\n")
}

fn node(node: &pb::NodeStatus) -> Vec<String> {
    let mut state = vec![match (&node.inventory, node.connected) {
        _ if node.revoked => "revoked",
        (_, false) if node.lost => "lost",
        (_, false) => "disconnected",
        (None, true) => "not answering",
        (Some(inventory), true) if !inventory.quorate => "no quorum",
        (Some(_), true) => "connected",
    }];
    state.extend(node.cordoned.then_some("cordoned"));
    let mut facts = ["-"; 5].map(String::from);
    if let Some(it) = &node.inventory {
        let memory = format!("{} of {}", Size(node.promised_memory_bytes), Size(it.memory_bytes));
        let guests = it.guests.iter().filter(|it| it.node == node.name && !it.template).count();
        let (cores, bridges) = (it.cores.to_string(), some_of(&it.bridges));
        facts = [it.pve_version.clone(), cores, memory, guests.to_string(), bridges];
    }
    let ([pve, cores, memory, guests, bridges], state) = (&facts, joined(state));
    row([&node.cluster, &node.name, &state, pve, cores, memory, guests, &node.vms, bridges])
}

/// A line for each version that is not the coordinator's.
pub fn version_warnings(versions: &Versions) -> String {
    let own = versions.warning().map(|warning| format!("warning: {warning}\n"));
    let differing = versions.agents.iter().filter(|agent| !agent.remark.is_empty());
    let alike = grouped(differing, |agent| (agent.refused, &agent.remark));
    let lines = alike.into_iter().map(|((refused, remark), agents)| {
        let level = if refused { "error" } else { "warning" };
        format!("{level}: {}: {remark}\n", some_of(agents.iter().map(|agent| &agent.node)))
    });
    own.into_iter().chain(lines).collect()
}

fn location(entry: &pb::ImageEntry) -> String {
    if entry.node.is_empty() {
        return "coordinator".into();
    }
    format!("{}/{} {}", entry.cluster, entry.node, entry.storage)
}

pub fn images(entries: &[pb::ImageEntry]) -> String {
    if entries.is_empty() {
        return "No images.\n".into();
    }
    let rows = entries.iter().map(|it| {
        let vmid = if it.vmid == 0 { String::new() } else { it.vmid.to_string() };
        let users = if it.used_by.is_empty() { "nothing".into() } else { some_of(&it.used_by) };
        let state = match it.phase() {
            pb::Phase::Ready | pb::Phase::Unspecified => String::new(),
            phase => phase.to_string(),
        };
        let (kind, size) = (it.kind().name(), Size(it.bytes));
        row([&it.name, &kind, &location(it), &vmid, &size, &state, &users, &it.source])
    });
    let header = ["NAME", "KIND", "WHERE", "VMID", "SIZE", "PHASE", "USED BY", "SOURCE"];
    let erases = entries.iter().flat_map(|entry| &entry.erases);
    let erases = Vec::from_iter(erases.map(|volume| row([&format!("erases {volume}")])));
    let erases =
        if erases.is_empty() { String::new() } else { format!("\n{}", table("  ", &[], erases)) };
    table("", &header, rows.collect()) + &erases + &failures(entries)
}

fn failures(entries: &[pb::ImageEntry]) -> String {
    let failed = entries.iter().filter_map(|entry| {
        let failure = entry.failure.as_ref()?;
        let message = format!("{} on {}: {failure}", entry.name, location(entry));
        Some(text::error(&printable(&message), &printable(&failure.hint)))
    });
    failed.collect()
}

pub fn pruned(entries: &[pb::ImageEntry]) -> String {
    let gone = entries.iter().filter(|entry| entry.failure.is_none()).count();
    format!("{}Removed {gone} of {}.\n", failures(entries), entries.len())
}

pub fn findings(findings: &[pb::Finding]) -> String {
    let mut rows = Vec::new();
    let (passed, mut others): (Vec<_>, Vec<_>) =
        findings.iter().partition(|it| it.level() == Level::Ok && !it.fixed);
    for (check, alike) in grouped(passed, |it| &it.check) {
        rows.push(match alike.as_slice() {
            [it] => row([&"ok", check, &it.node, &it.message]),
            _ => row([&"ok", check, &"", &format!("{} passed", counted(alike.len(), "check"))]),
        });
    }
    // The worst comes last, where it stays on the screen.
    others.sort_by_key(|it| (!it.fixed, it.level));
    for it in &others {
        let level = if it.fixed { "fixed" } else { it.level().name() };
        rows.push(row([&level, &it.check, &it.node, &it.message]));
        if !it.fixed && !it.command.is_empty() {
            rows.push(row([&"", &"", &"", &format!("to fix: {}", it.command)]));
        }
    }
    let open = |level| others.iter().filter(|it| !it.fixed && it.level() == level).count();
    let errors = counted(open(Level::Error), "error");
    let warnings = counted(open(Level::Warning), "warning");
    format!("{}\n{errors}, {warnings}.\n", table("", &[], rows))
}
