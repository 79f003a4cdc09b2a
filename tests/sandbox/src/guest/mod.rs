//! Running guests, as the node sees them: a process, a pid file and an agent socket.

mod bake;
pub mod held;
mod machine;
mod ports;
mod qga;
mod qmp;
pub mod state;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::unistd::Pid;

use self::machine::Machine;
pub use self::machine::main;
use crate::files;
use crate::node::{Node, Vmid};
use crate::process::Process;
use crate::pve::config::Config;
use crate::pve::{cfs, rrd};

pub const PROGRAM: &str = "usr/bin/kvm";

/// Sockets are bound and dialled from inside this folder, as their full paths may be too long.
const RUN_DIR: &str = "var/run/qemu-server";

fn run_file(node: &Node, vmid: Vmid, extension: &str) -> PathBuf {
    node.path(&format!("{RUN_DIR}/{vmid}.{extension}"))
}

pub fn pid(node: &Node, vmid: Vmid) -> Option<i32> {
    let file = run_file(node, vmid, "pid");
    let pid = files::text(&file).trim().parse().ok()?;
    let command_line = files::text(format!("/proc/{pid}/cmdline").as_ref());
    command_line.contains(&format!("\0-pidfile\0{}\0", file.display())).then_some(pid)
}

pub fn uptime(node: &Node, vmid: Vmid) -> u64 {
    let started = run_file(node, vmid, "pid").metadata().and_then(|meta| meta.modified());
    started.ok().and_then(|time| time.elapsed().ok()).map_or(0, |age| age.as_secs())
}

pub fn check_config_is_here(node: &Node, vmid: Vmid) -> Result<()> {
    if !cfs::config_path(node, vmid).exists() {
        bail!("unable to find configuration file for VM {vmid} on node '{}'", node.spec.name);
    }
    Ok(())
}

fn agent_marker(node: &Node, vmid: Vmid) -> PathBuf {
    node.common(&format!("guest-agents/{vmid}"))
}

/// Whether the VM's disk came with the guest agent installed.
pub fn has_agent(node: &Node, vmid: Vmid) -> bool {
    agent_marker(node, vmid).exists()
}

pub fn record_agent(node: &Node, vmid: Vmid, installed: bool) -> Result<()> {
    let marker = agent_marker(node, vmid);
    if installed { files::append(&marker).map(drop) } else { files::remove(&marker) }
}

/// Adds a line to `logs/guests.log`, by which a test tells a boot from a migration.
fn log_event(node: &Node, vmid: Vmid, event: &str) -> Result<()> {
    let log = files::append(&node.sandbox.dir.join("logs/guests.log"))?;
    files::print_line(log, format!("{event} {vmid} {}", node.spec.id));
    Ok(())
}

/// Boots the guest.
pub fn spawn(node: &Node, vmid: Vmid, config: &Config) -> Result<()> {
    launch(node, vmid, &Machine::describe(node, vmid, config))?;
    log_event(node, vmid, "boot")
}

/// Starts a process that waits to take over from the guest on `source`, as that one was booted.
pub fn spawn_incoming(node: &Node, vmid: Vmid, source: &Node) -> Result<()> {
    let mut machine: Machine =
        serde_json::from_str(&files::text(&run_file(source, vmid, "machine")))
            .with_context(|| format!("VM {vmid} not running"))?;
    machine.source = Some(source.spec.id.clone());
    launch(node, vmid, &machine)
}

fn clear_files(node: &Node, vmid: Vmid) -> Result<()> {
    let extensions =
        ["pid", "qga", "qmp", "serial0", "serial1", "ports", "machine", "state", "sender", "held"];
    extensions.iter().try_for_each(|extension| files::remove(&run_file(node, vmid, extension)))
}

/// Returns once the guest has written its pid file.
fn launch(node: &Node, vmid: Vmid, machine: &Machine) -> Result<()> {
    clear_files(node, vmid)?;
    files::replace(&run_file(node, vmid, "machine"), serde_json::to_string(machine)?)?;
    if machine.source.is_some() {
        state::set(node, vmid, state::State::InMigrate)?;
    }
    let incoming = format!("unix:/run/qemu-server/{vmid}.migrate");
    let mut child = Command::new(node.path(PROGRAM))
        .args(["-id", &vmid.to_string(), "-name", &machine.name, "-pidfile"])
        .arg(run_file(node, vmid, "pid"))
        .arg("-daemonize")
        .args(machine.source.iter().flat_map(|_| ["-incoming", &incoming, "-S"]))
        .stdin(Stdio::piped())
        .spawn()?;
    serde_json::to_writer(child.stdin.take().context("no stdin")?, machine)?;
    if !child.wait()?.success() {
        bail!("start failed: QEMU exited with code 1");
    }
    rrd::request_refresh(node);
    Ok(())
}

/// Ends the guest if it runs, and clears its files.
pub fn end(node: &Node, vmid: Vmid) -> Result<()> {
    if let Some(process) = pid(node, vmid).and_then(|pid| Process::find(Pid::from_raw(pid))) {
        process.kill();
        node.wait_for(None, || !process.is_alive())?;
        rrd::request_refresh(node);
    }
    clear_files(node, vmid)
}

/// Sends the guest agent one command that takes no arguments.
pub fn ask(node: &Node, vmid: Vmid, command: &str) -> Result<serde_json::Value> {
    std::env::set_current_dir(node.path(RUN_DIR))?;
    let mut socket = UnixStream::connect(format!("{vmid}.qga"))?;
    socket.set_read_timeout(Some(node.patience(3).max(std::time::Duration::from_secs(1))))?;
    socket.write_all(format!("{}\n", serde_json::json!({ "execute": command })).as_bytes())?;
    let mut reply = String::new();
    BufReader::new(socket).read_line(&mut reply)?;
    Ok(serde_json::from_str(&reply)?)
}
