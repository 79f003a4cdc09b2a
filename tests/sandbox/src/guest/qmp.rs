//! QEMU's monitor, as far as it shows a pause, and lists and ends what a killed mirror has left in a guest.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::held::{self, Held};
use crate::node::{Node, Vmid};

pub fn serve(node: &Node, vmid: Vmid, mut client: &UnixStream) -> Result<()> {
    writeln!(client, "{}", json!({"QMP": {"capabilities": []}}))?;
    for line in BufReader::new(client).lines() {
        let reply = match answer(node, vmid, &serde_json::from_str(&line?)?) {
            Ok(value) => json!({"return": value}),
            Err(why) => json!({"error": {"class": "GenericError", "desc": why.to_string()}}),
        };
        writeln!(client, "{reply}")?;
    }
    Ok(())
}

fn answer(node: &Node, vmid: Vmid, request: &Value) -> Result<Value> {
    let (all, arguments) = (held::all(node, vmid), &request["arguments"]);
    let job = |held: &Held| match held {
        Held::Job(key, _) => {
            Some(json!({"type": "mirror", "device": format!("mirror-{key}"), "status": "ready"}))
        }
        _ => None,
    };
    let block_node = |held: &Held| match held {
        Held::Volume(id) => Some(json!({"node-name": id, "file": id})),
        Held::Export(key) => Some(
            json!({"node-name": key, "file": format!("nbd+unix:///drive-{key}?socket={vmid}_nbd.migrate")}),
        ),
        Held::Job(..) => None,
    };
    let close = |describe: &dyn Fn(&Held) -> Option<Value>, key: &str| {
        let is_meant = |held: &Held| describe(held).is_some_and(|it| it[key] == arguments[key]);
        ensure!(all.iter().any(is_meant), "{} not found", arguments[key]);
        held::release(node, vmid, is_meant).map(|()| json!({}))
    };
    match request["execute"].as_str().unwrap_or_default() {
        "qmp_capabilities" => Ok(json!({})),
        "query-status" => Ok(json!({"status": super::state::recorded(node, vmid).name()})),
        "query-block-jobs" => Ok(all.iter().filter_map(job).collect()),
        "query-named-block-nodes" => Ok(all.iter().filter_map(block_node).collect()),
        "block-job-cancel" => close(&job, "device"),
        "blockdev-del" => {
            let is_drive =
                arguments["node-name"].as_str().is_some_and(|it| it.contains("cloudinit"));
            ensure!(!is_drive && !all.iter().any(|it| job(it).is_some()), "Node is in use");
            close(&block_node, "node-name")
        }
        other => bail!("The command {other} has not been found"),
    }
}
