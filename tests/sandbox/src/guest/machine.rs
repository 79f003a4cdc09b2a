//! The process that stands for a running VM. It binds its agent socket and, if its static address
//! is a loopback one, two TCP ports there. It dials nothing.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::unistd;
use serde::{Deserialize, Serialize};

use super::{RUN_DIR, qga, run_file};
use crate::node::{Node, Vmid};
use crate::process::Process;
use crate::pve::config::Config;
use crate::pve::formats::cidr;
use crate::pve::props::{Nic, Props};
use crate::pve::volume::Volume;
use crate::{files, sys};

const SSH: (u16, &str) = (2222, "SSH-2.0-sandbox\r\n");
const HTTP: (u16, &str) =
    (8080, "HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nok\n");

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
    boot_disk: Option<PathBuf>,
    pub nics: Vec<Interface>,
}

impl Machine {
    pub fn describe(node: &Node, vmid: Vmid, config: &Config) -> Self {
        let installs_agent = |volid: &String| {
            Volume::parse(node, volid)
                .is_ok_and(|snippet| files::text(&snippet.path()).contains("qemu-guest-agent"))
        };
        Self {
            vmid,
            name: config.get("name").map_or(format!("vm{vmid}"), str::to_owned),
            has_socket: config.enables_agent(),
            runs_agent: super::has_agent(node, vmid)
                || config.snippets().iter().any(installs_agent),
            boot_disk: boot_disk(node, config),
            nics: (0..32).filter_map(|index| interface(node, vmid, config, index)).collect(),
        }
    }
}

fn boot_disk(node: &Node, config: &Config) -> Option<PathBuf> {
    let boot = Props::parse(config.get("boot")?, &[]);
    let drive = Props::parse(config.get(boot.get("order")?.split(';').next()?)?, &["file"]);
    Some(Volume::parse(node, &drive.head).ok()?.path())
}

/// A disk whose first sector is all 0xDD stands for a system that never comes up.
fn is_broken(disk: &PathBuf) -> bool {
    let read =
        Command::new("qemu-io").args(["-r", "-U", "-c", "read -P 0xdd 0 512"]).arg(disk).output();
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
    if wanted.get("ip").map_or(addresses.is_empty(), |ip| ip == "dhcp") {
        addresses.insert(0, (lease(node, vmid, index).into(), 10));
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

pub fn main(node: &Node, _: &[String]) -> Result<()> {
    let machine: Machine = serde_json::from_str(&std::io::read_to_string(std::io::stdin())?)?;
    let (pid_file, socket) = (run_file(node, machine.vmid, "pid"), format!("{}.qga", machine.vmid));
    std::env::set_current_dir(node.path(RUN_DIR))?;
    files::remove(socket.as_ref())?;
    let listener = machine.has_socket.then(|| UnixListener::bind(&socket)).transpose()?;
    unistd::setsid()?;
    if let Some(pid) = sys::fork()? {
        Process::find(pid).context("the guest died")?.register(&node.sandbox, &node.spec.id)?;
        return files::replace(&pid_file, format!("{pid}\n"));
    }
    let null = File::options().write(true).open("/dev/null")?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;

    let boot_time = node.sandbox.settings.boot_time;
    let cloud_init_done = Instant::now() + boot_time * 2;
    thread::sleep(boot_time);
    let addresses = machine.nics.iter().flat_map(|nic| &nic.addresses).map(|(address, _)| *address);
    let serves = |address: &IpAddr| {
        address.is_ipv4()
            && address.is_loopback()
            && !machine.boot_disk.as_ref().is_some_and(is_broken)
    };
    for address in addresses.filter(serves) {
        for service in [SSH, HTTP] {
            thread::spawn(move || serve_tcp(address, service));
        }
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

fn serve_tcp(address: IpAddr, (port, greeting): (u16, &str)) {
    // Another guest may hold the address for now.
    let listener = loop {
        match TcpListener::bind((address, port)) {
            Ok(listener) => break listener,
            Err(_) => thread::sleep(Duration::from_millis(200)),
        }
    };
    for mut client in listener.incoming().flatten() {
        if port == HTTP.0 {
            let _ = client.set_read_timeout(Some(Duration::from_secs(2)));
            let _ = client.read(&mut [0; 8192]);
        }
        let _ = client.write_all(greeting.as_bytes());
    }
}
