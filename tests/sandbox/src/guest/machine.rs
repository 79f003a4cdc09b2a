//! The process that stands for a running VM. It binds its monitor's and its agent's socket and, if its static address
//! is a loopback one, two TCP ports there. It dials nothing.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use nix::unistd;
use serde::{Deserialize, Serialize};

use super::bake::{self, Bake};
use super::ports::Ports;
use super::state::{self, State};
use super::{RUN_DIR, qga, qmp, run_file};
use crate::layout::Sandbox;
use crate::node::{Node, POLL, Vmid};
use crate::process::Process;
use crate::pve::config::Config;
use crate::pve::formats::cidr;
use crate::pve::props::{Nic, Props};
use crate::pve::qemu;
use crate::pve::volume::Volume;
use crate::{files, sys};

#[derive(Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub mac: String,
    pub addresses: Vec<(IpAddr, u8)>,
}

#[derive(Serialize, Deserialize)]
pub struct Machine {
    vmid: Vmid,
    pub name: String,
    has_socket: bool,
    runs_agent: bool,
    /// The addresses at which it opens its ports.
    served: Vec<IpAddr>,
    booted: SystemTime,
    /// The node that it is migrating from.
    pub source: Option<String>,
    pub nics: Vec<Interface>,
    bake: Option<Bake>,
}

impl Machine {
    pub fn describe(node: &Node, vmid: Vmid, config: &Config) -> Self {
        let installs_agent = |volid: &String| {
            Volume::parse(node, volid)
                .is_ok_and(|snippet| files::text(&snippet.path()).contains("qemu-guest-agent"))
        };
        let nics: Vec<_> =
            (0..32).filter_map(|index| interface(node, vmid, config, index)).collect();
        let addresses = nics.iter().flat_map(|nic| &nic.addresses).map(|(address, _)| *address);
        let disk = boot_disk(node, config);
        let holds = |sector, byte| disk.as_ref().is_some_and(|disk| is_filled(disk, sector, byte));
        // Such a disk stands for a system that never comes up.
        let is_broken = || holds(0, 0xdd);
        let serves = |address: &IpAddr| address.is_ipv4() && address.is_loopback() && !is_broken();
        Self {
            vmid,
            name: config.get("name").map_or(format!("vm{vmid}"), str::to_owned),
            has_socket: config.enables_agent(),
            runs_agent: super::has_agent(node, vmid)
                || config.snippets().iter().any(installs_agent)
                || (config.enables_agent() && holds(bake::AGENT_SECTOR, 1)),
            bake: disk.as_ref().and_then(|disk| Bake::of(node, config, disk, is_broken)),
            served: addresses.filter(serves).collect(),
            booted: SystemTime::now(),
            source: None,
            nics,
        }
    }
}

fn boot_disk(node: &Node, config: &Config) -> Option<PathBuf> {
    let boot = Props::parse(config.get("boot")?, &[]);
    let drive = Props::parse(config.get(boot.get("order")?.split(';').next()?)?, &["file"]);
    Some(Volume::parse(node, &drive.head).ok()?.path())
}

fn is_filled(disk: &PathBuf, sector: u64, byte: u8) -> bool {
    let check = format!("read -P {byte} {} 512", sector * 512);
    let read = Command::new("qemu-io").args(["-r", "-U", "-c", &check]).arg(disk).output();
    read.is_ok_and(|read| read.status.success())
}

fn interface(node: &Node, vmid: Vmid, config: &Config, index: u8) -> Option<Interface> {
    let mac = Nic::parse(config.get(&format!("net{index}"))?).mac?.to_lowercase();
    let [a, b, c, d, e, f] = <[u8; 6]>::try_from(hex::decode(mac.replace(':', "")).ok()?).ok()?;
    let link_local =
        Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    let wanted = Props::parse(config.get(&format!("ipconfig{index}")).unwrap_or_default(), &[]);
    let mut addresses: Vec<_> =
        ["ip", "ip6"].iter().filter_map(|key| cidr(wanted.get(key)?)).collect();
    if wanted.get("ip").map_or(wanted.get("ip6").is_none(), |ip| ip == "dhcp") {
        addresses.insert(0, (lease(node, vmid, index).into(), 10));
    }
    if matches!(wanted.get("ip6"), Some("auto" | "dhcp")) {
        let own = link_local.to_bits() & u128::from(u64::MAX);
        addresses.push((Ipv6Addr::from_bits(0xfd00 << 112 | own).into(), 64));
    }
    addresses.push((link_local.into(), 64));
    Some(Interface { name: format!("eth{index}"), mac, addresses })
}

/// A made-up DHCP address in 100.64.0.0/10: the same for a NIC each time, and no other NIC's.
fn lease(node: &Node, vmid: Vmid, index: u8) -> Ipv4Addr {
    let (file, holder) =
        (node.sandbox.dir.join("run/leases"), format!("{} {vmid} {index}", node.spec.cluster));
    let position = || files::text(&file).lines().position(|line| line == holder);
    let number = position().or_else(|| {
        files::print_line(files::append(&file).ok()?, holder.clone());
        position()
    });
    let number = number.and_then(|number| u32::try_from(number).ok()).unwrap_or(0);
    Ipv4Addr::from_bits(
        Ipv4Addr::new(100, 64, 0, 2).to_bits() + ((number / 250) << 8) + number % 250,
    )
}

pub fn main(node: &Node, words: &[String]) -> Result<()> {
    if matches!(words, [word] if word == "--version" || word == "-version") {
        let version = qemu::version(node);
        say!("QEMU emulator version {version} (pve-qemu-kvm_{version}-1)");
        say!("Copyright (c) 2003-2025 Fabrice Bellard and the QEMU Project developers");
        return Ok(());
    }
    let mut machine: Machine = serde_json::from_str(&std::io::read_to_string(std::io::stdin())?)?;
    let (vmid, pid_file) = (machine.vmid, run_file(node, machine.vmid, "pid"));
    let source = machine.source.as_ref().map(|id| Node::find(&node.sandbox, id)).transpose()?;
    let (socket, ports_socket) = (format!("{vmid}.qga"), format!("{vmid}.ports"));
    let mut ports = Ports::default();
    if let Some(source) = &source {
        std::env::set_current_dir(source.path(RUN_DIR))?;
        ports = Ports::shared_at(ports_socket.as_ref());
    }
    std::env::set_current_dir(node.path(RUN_DIR))?;
    let listener = machine.has_socket.then(|| UnixListener::bind(socket)).transpose()?;
    let sharer =
        (!machine.served.is_empty()).then(|| UnixListener::bind(ports_socket)).transpose()?;
    let monitor = UnixListener::bind(format!("{vmid}.qmp"))?;
    let serial_ports = machine.bake.as_ref().map(|_| bake::Ports::bind(vmid)).transpose()?;
    unistd::setsid()?;
    if let Some(pid) = sys::fork()? {
        Process::find(pid).context("the guest died")?.register(&node.sandbox, &node.spec.id)?;
        return files::replace(&pid_file, format!("{pid}\n"));
    }
    let null = File::options().write(true).open("/dev/null")?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;

    let (dir, id) = (node.sandbox.dir.clone(), node.spec.id.clone());
    thread::spawn(move || -> Result<()> {
        let node = Node::find(&Sandbox::open(&dir)?.into(), &id)?;
        monitor.incoming().flatten().for_each(|client| _ = qmp::serve(&node, vmid, &client));
        Ok(())
    });
    sharer.into_iter().for_each(|socket| ports.share(socket));
    source.map_or(Ok(()), |source| await_resume(node, &source, vmid))?;
    let (boot_time, age) =
        (node.sandbox.settings.boot_time, machine.booted.elapsed().unwrap_or_default());
    let cloud_init_done = Instant::now() + (boot_time * 2).saturating_sub(age);
    thread::sleep(boot_time.saturating_sub(age));
    machine.served.iter().for_each(|address| ports.open(*address));
    if let Some((bake, ports)) = machine.bake.take().zip(serial_ports) {
        bake.begin(node, vmid, ports)?;
    }
    if let Some(listener) = listener {
        thread::spawn(move || {
            let mut agent = qga::Agent::new(&machine, cloud_init_done);
            for mut client in listener.incoming().flatten() {
                let _ = match machine.runs_agent {
                    true => agent.serve(&client),
                    false => std::io::copy(&mut client, &mut std::io::sink()).map(drop),
                };
            }
        });
    }
    while node.sandbox.still_exists() {
        thread::sleep(Duration::from_secs(2));
    }
    Ok(())
}

/// Fails if the worker dies during the memory transfer, as its tunnel closes. A source that has
/// lost power closes nothing, so then the guest goes on waiting.
fn await_resume(node: &Node, source: &Node, vmid: Vmid) -> Result<()> {
    let is_abandoned =
        || state::sender_died(node, vmid) && state::recorded(node, vmid) == State::InMigrate;
    loop {
        node.wait_for(None, || state::recorded(node, vmid) == State::Running || is_abandoned())?;
        if state::recorded(node, vmid) == State::Running {
            return Ok(());
        }
        // A power cut takes the source's guest a moment after the worker.
        thread::sleep(POLL * 10);
        if is_abandoned() && node.reaches(source) && super::pid(source, vmid).is_some() {
            bail!("load of migration failed");
        }
        files::remove(&run_file(node, vmid, "sender"))?;
    }
}
