//! The `qm` commands that change nothing.

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::ser::PrettyFormatter;

use super::pending::deletions;
use crate::guest;
use crate::node::Node;
use crate::pve::args::Args;
use crate::pve::config::encode_text;
use crate::pve::{cfs, options};
use crate::units::{GIB, MIB};

fn shown(key: &str, value: &str) -> String {
    match key {
        "cipassword" => "**********".to_owned(),
        "description" => encode_text(value),
        _ => value.to_owned(),
    }
}

/// Shows pending changes as if applied, unless `--current`.
pub fn config(node: &Node, args: &Args) -> Result<()> {
    let mut config = cfs::load(node, args.vmid()?)?;
    if !args.flag("current") {
        for (key, _) in deletions(&config) {
            config.main.remove(&key);
        }
        config.pending.remove("delete");
        config.main.append(&mut config.pending);
    }
    config.main.iter().for_each(|(key, value)| say!("{key}: {}", shown(key, value)));
    Ok(())
}

pub fn pending(node: &Node, args: &Args) -> Result<()> {
    let config = cfs::load(node, args.vmid()?)?;
    let deleted = deletions(&config);
    let keys: std::collections::BTreeSet<&String> =
        config.main.keys().chain(config.pending.keys()).collect();
    for key in keys.into_iter().filter(|key| *key != "delete") {
        let state = if deleted.iter().any(|(other, _)| other == key) { "del" } else { "cur" };
        for (state, section) in [(state, &config.main), ("new", &config.pending)] {
            section
                .get(key)
                .into_iter()
                .for_each(|value| say!("{state} {key}: {}", shown(key, value)));
        }
    }
    Ok(())
}

fn state(pid: Option<i32>) -> &'static str {
    if pid.is_some() { "running" } else { "stopped" }
}

pub fn list(node: &Node, _: &Args) -> Result<()> {
    let vmids = cfs::local_vmids(node);
    if !vmids.is_empty() {
        say!(
            "{:>10} {:20} {:10} {:10} {:>12} {:10}",
            "VMID",
            "NAME",
            "STATUS",
            "MEM(MB)",
            "BOOTDISK(GB)",
            "PID"
        );
    }
    for vmid in vmids {
        let Some(config) = cfs::peek(node, vmid) else { continue };
        let name = config.get("name").map_or(format!("VM {vmid}"), str::to_owned);
        let (pid, disk) = (guest::pid(node, vmid), config.boot_disk_bytes() as f64 / GIB as f64);
        say!(
            "{vmid:>10} {name:20} {:10} {:<10} {disk:>12.2} {:<10}",
            state(pid),
            config.memory_mib(),
            pid.unwrap_or(0)
        );
    }
    Ok(())
}

pub fn status(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    let (config, pid) = (cfs::load(node, vmid)?, guest::pid(node, vmid));
    let exact = guest::state::of(node, vmid).map_or("stopped", |state| state.name());
    if !args.flag("verbose") {
        say!("status: {exact}");
        return Ok(());
    }
    let number = |value: u64| Some(value.to_string());
    let copied = |key| config.get(key).map(str::to_owned);
    let has_serial = config.main.keys().any(|key| options::family(key) == "serial");
    let fields = [
        ("cpus", number(config.cpus())),
        ("disk", number(0)),
        ("lock", copied("lock")),
        ("maxdisk", number(config.boot_disk_bytes())),
        ("maxmem", number(config.memory_mib().saturating_mul(MIB))),
        ("mem", number(0)),
        ("name", copied("name").or(Some(format!("VM {vmid}")))),
        ("netin", number(0)),
        ("netout", number(0)),
        ("pid", pid.map(|pid| pid.to_string())),
        ("qmpstatus", Some(exact.to_owned())),
        ("serial", number(1).filter(|_| has_serial)),
        ("status", Some(state(pid).to_owned())),
        ("tags", copied("tags")),
        ("template", copied("template")),
        ("uptime", number(pid.map_or(0, |_| guest::uptime(node, vmid)))),
        ("vmid", number(vmid.into())),
    ];
    for (key, value) in fields {
        value.into_iter().for_each(|value| say!("{key}: {value}"));
    }
    Ok(())
}

pub fn guest_command(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    if !cfs::load(node, vmid)?.enables_agent() {
        bail!("No QEMU guest agent configured");
    }
    if guest::pid(node, vmid).is_none() {
        bail!("VM {vmid} is not running");
    }
    let Ok(reply) = guest::ask(node, vmid, &format!("guest-{}", args.required("command")?)) else {
        bail!("QEMU guest agent is not running");
    };
    let result = reply.get("return").unwrap_or(&reply);
    if result.as_object().is_none_or(|fields| !fields.is_empty()) {
        let mut text = Vec::new();
        result.serialize(&mut serde_json::Serializer::with_formatter(
            &mut text,
            PrettyFormatter::with_indent(b"   "),
        ))?;
        say!("{}", String::from_utf8(text)?.replace("\": ", "\" : "));
    }
    Ok(())
}
