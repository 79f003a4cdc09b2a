//! What Proxmox lets pass and QEMU then refuses.

use super::machine::MachineType;
use super::{attached, network, numbered};
use crate::node::{Node, Vmid};
use crate::pve::config::Config;
use crate::pve::props::{Nic, Props};
use crate::pve::qemu::Release;
use crate::pve::volume::Volume;

/// What QEMU prints before it exits, if it does.
pub fn refusal(node: &Node, vmid: Vmid, config: &Config) -> Option<String> {
    let drives =
        || attached(config).find_map(|(_, drive)| limits(&drive).or(io_mode(node, &drive)));
    let own = machine(config)
        .or_else(|| topology(config))
        .or_else(|| drives().map(str::to_owned))
        .or_else(|| isa_device(config));
    own.map(|complaint| format!("kvm: {complaint}")).or_else(|| bridges(node, vmid, config))
}

fn machine(config: &Config) -> Option<String> {
    let MachineType { name, release, .. } = MachineType::of(config);
    let was_released = |Release(major, minor)| match major {
        ..2 => false,
        2 => (4..=12).contains(&minor),
        3 => minor <= 1,
        _ => minor <= 2,
    };
    let has_family = name.starts_with("pc-q35-") || name.starts_with("pc-i440fx-");
    let is_known = release.map_or(name != "virt", |release| has_family && was_released(release));
    (!is_known && config.get("arch") != Some("aarch64")).then(|| {
        format!(
            "unsupported machine type: \"{name}\"\nUse -machine help to list supported machines"
        )
    })
}

fn topology(config: &Config) -> Option<String> {
    let [sockets, cores] = ["sockets", "cores"].map(|key| config.number(key).unwrap_or(1));
    let most = config.cpus();
    match config.number("vcpus").filter(|vcpus| *vcpus > most) {
        Some(_) if config.hot_plugs("cpu") => Some(format!(
            "Invalid CPU socket-id: {sockets} must be in range 0:{}",
            sockets.saturating_sub(1)
        )),
        Some(vcpus) => Some(format!(
            "Invalid CPU topology: maxcpus must be equal to or greater than smp: sockets ({sockets}) * dies (1) * \
             modules (1) * cores ({cores}) * threads (1) == maxcpus ({most}) < smp_cpus ({vcpus})"
        )),
        None => numbered(config, "numa").filter(|_| config.flag("numa")).find_map(|(_, value)| {
            let guest = Props::parse(value, &[]);
            let mut cpus = guest.get("cpus")?.split([';', '-']).filter_map(|cpu| cpu.parse().ok());
            let cpu: u64 = cpus.find(|cpu| *cpu >= most)?;
            Some(format!("CPU index ({cpu}) should be smaller than maxcpus ({most})"))
        }),
    }
}

fn limits(drive: &Props) -> Option<&'static str> {
    let rate = |key: &str| drive.get(key).and_then(|rate| rate.parse().ok()).unwrap_or(0.0_f64);
    ["mbps", "mbps_rd", "mbps_wr", "iops", "iops_rd", "iops_wr"].iter().find_map(|key| {
        match (rate(key), rate(&format!("{key}_max"))) {
            (steady, burst) if steady < 0.0 || burst < 0.0 => {
                Some("bps/iops/max values must be within [0, 1000000000000000]")
            }
            (0.0, burst) if burst > 0.0 => {
                Some("bps_max/iops_max require corresponding bps/iops values")
            }
            (steady, burst) if burst > 0.0 && burst < steady => {
                Some("bps_max/iops_max cannot be lower than bps/iops")
            }
            _ => None,
        }
    })
}

/// A drive with no `cache` is read directly, unless it is a CD drive or on copy-on-write btrfs.
fn io_mode(node: &Node, drive: &Props) -> Option<&'static str> {
    if drive.get("aio") != Some("native") || drive.head == "none" {
        return None;
    }
    let copies_on_write = || {
        Volume::parse(node, &drive.head)
            .is_ok_and(|volume| volume.storage.is_btrfs() && !volume.storage.entry.flag("nocow"))
    };
    let is_direct = match drive.get("cache") {
        Some(cache) => matches!(cache, "none" | "directsync"),
        None => !drive.is_cdrom() && !copies_on_write(),
    };
    (!is_direct).then_some(
        "aio=native was specified, but it requires cache.direct=on, which was not specified.",
    )
}

/// Proxmox gives every NIC and watchdog a PCI address, also the two models that are ISA cards.
fn isa_device(config: &Config) -> Option<String> {
    let watchdog = config.get("watchdog").map(|value| Props::parse(value, &["model"]).head);
    let nics = numbered(config, "net").map(|(_, value)| Nic::parse(value).props.head);
    let model =
        nics.chain(watchdog).find(|model| matches!(model.as_str(), "ib700" | "ne2k_isa"))?;
    Some(format!("Device '{model}' can't go on PCI bus"))
}

fn bridges(node: &Node, vmid: Vmid, config: &Config) -> Option<String> {
    const SCRIPT: &str = "/usr/libexec/qemu-server/pve-bridge";
    numbered(config, "net").find_map(|(key, value)| {
        let (nic, index) = (Nic::parse(value).props, key.trim_start_matches("net"));
        let error = network::check_plug(node, &nic).err()?;
        Some(format!(
            "{error:#}\nkvm: -netdev type=tap,id={key},ifname=tap{vmid}i{index},script={SCRIPT},downscript={SCRIPT}down: {}",
            network::script_failure(node, &nic, SCRIPT)
        ))
    })
}
