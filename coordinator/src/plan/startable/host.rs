//! The checks that need to know the node: its processor, QEMU, bridges, storages and mappings.

use std::sync::Arc;

use drover_proto::pb;
use drover_proto::tuning::{bus_of, value_in};
use drover_proto::vm_settings::Key;

use super::devices::machine_version;
use super::{Finding, NextConfig};
use crate::fleet::{Network, Options, Span, Spanned};
use crate::plan::cluster::Node;
use crate::plan::model::list;

/// A CPU type that is a level of x86-64, and a flag that the node's processor must have for it.
const LEVELS: [(&str, &str); 4] = [
    ("x86-64-v2", "sse4_2"),
    ("x86-64-v2-AES", "aes"),
    ("x86-64-v3", "avx2"),
    ("x86-64-v4", "avx512f"),
];

/// These storages are no files or block devices to QEMU, so it has no `aio` for them.
const WITHOUT_AIO: [&str; 3] = ["rbd", "iscsidirect", "zfs"];

/// `starts` says that the VM is to run there now, and not only to be kept there.
pub fn on_node<'a>(config: &NextConfig<'a, '_>, node: &Node, starts: bool) -> Vec<Finding<'a>> {
    let Some(host) = node.inventory.host.as_ref().filter(|_| config.is_known()) else {
        return Vec::new();
    };
    let mut found = processor(config, node.inventory, host, starts);
    found.extend(nics(config, host));
    found.extend(native_aio(config, node));
    for (key, line) in config.numbered("usb") {
        if let Some(id) =
            value_in(&line, "mapping").filter(|id| !host.usb_mappings.iter().any(|it| it == id))
        {
            let hint = "add it under Datacenter > Resource Mappings, or choose other `nodes`";
            found.push(config.finding(&[&key], format!("no USB mapping `{id}`"), hint));
        }
    }
    found
}

fn processor<'a>(
    config: &NextConfig<'a, '_>,
    inventory: &pb::Inventory,
    host: &pb::Host,
    starts: bool,
) -> Vec<Finding<'a>> {
    let mut found = Vec::new();
    let mut refuse =
        |key: &str, what: String, hint: String| found.push(config.finding(&[key], what, hint));
    let (cpu, machine) = (config.cpu(), config.machine());
    let uses_kvm = starts
        && config.is_on("kvm") != Some(false)
        && config.get("arch").is_none_or(|it| it == "x86_64");
    if uses_kvm && !host.kvm {
        let hint = "turn on virtualisation in the node's firmware, or nesting if it is a VM itself; `options: {kvm: false}` emulates, slowly";
        refuse("kvm", "a VM cannot start without KVM, which is missing".into(), hint.into());
    }
    let lacks = |flag: &str| {
        !inventory.cpu_flags.is_empty() && !inventory.cpu_flags.split(' ').any(|it| it == flag)
    };
    if let Some((_, flag)) =
        LEVELS.iter().find(|(level, flag)| *level == cpu && uses_kvm && host.kvm && lacks(flag))
    {
        refuse(
            "cpu",
            format!("the CPU type {cpu} needs `{flag}`, which is missing"),
            "use a lower `cpu`, or choose other `nodes`".into(),
        );
    }
    if cpu
        .strip_prefix("custom-")
        .is_some_and(|model| !host.cpu_models.iter().any(|it| it == model))
    {
        let hint =
            format!("/etc/pve/virtual-guest/cpu-models.conf defines {}", list(&host.cpu_models));
        refuse("cpu", format!("no CPU model `{cpu}`"), hint);
    }
    if machine_version(&machine)
        .zip(machine_version(&host.qemu_version))
        .is_some_and(|(wanted, has)| wanted > has)
    {
        let hint = format!(
            "QEMU there is {}; use an older version, or one without a number",
            host.qemu_version
        );
        refuse("machine", format!("QEMU is too old for the machine {machine}"), hint);
    }
    let is_offered = |mib: u64| {
        host.huge_pages_mib.is_empty() || host.huge_pages_mib.iter().any(|it| u64::from(*it) == mib)
    };
    if let Some(mib) = config.number("hugepages").filter(|mib| !is_offered(*mib)) {
        refuse(
            "hugepages",
            format!("no huge pages of {mib} MiB"),
            format!("its kernel has {}", list(&host.huge_pages_mib)),
        );
    }
    let cores = config.get("affinity").unwrap_or_default();
    let lowest = cores.split([',', '-']).filter_map(|core| core.parse::<u32>().ok()).min();
    if lowest.is_some_and(|core| core >= inventory.cores) {
        refuse(
            "affinity",
            format!("none of the cores {cores} in `affinity` is there"),
            "they count from 0".into(),
        );
    }
    found
}

/// A NIC as it will be.
struct Nic<'a, 'b> {
    bridge: &'b str,
    has_tag: bool,
    has_trunks: bool,
    /// Set only for a virtio NIC; Proxmox ignores it on the others.
    mtu: Option<u32>,
    /// Its key in the config, if it is inherited.
    key: String,
    place: Option<&'a Span>,
}

fn nics<'a>(config: &NextConfig<'a, '_>, host: &pb::Host) -> Vec<Finding<'a>> {
    let held = config.basis().map(|guest| guest.numbered("net")).unwrap_or_default();
    let is_virtio = |line: &str| line.split([',', '=']).any(|part| part == "virtio");
    let mtu_in = |line: &str| value_in(line, "mtu")?.parse().ok();
    let nics: Vec<_> = match &config.spec.networks {
        Some(networks) => {
            let nic = |(position, network): (usize, &'a Spanned<Arc<Network>>)| {
                let (index, line) = held.get(position).copied().unwrap_or_default();
                let like = held.get(position).or(held.first());
                let virtio = network
                    .options
                    .get("model")
                    .map_or(like.is_none_or(|it| is_virtio(it.1)), |it| it.value == "virtio");
                let trunks = network.options.get("trunks").map(|it| it.as_str());
                let is_inherited = (network.mtu.is_none() && mtu_in(line).is_some())
                    || (trunks.is_none() && value_in(line, "trunks").is_some());
                Nic {
                    bridge: &network.bridge,
                    has_tag: network.vlan.is_some(),
                    has_trunks: trunks
                        .or(value_in(line, "trunks"))
                        .is_some_and(|it| !it.is_empty()),
                    mtu: network.mtu.or(mtu_in(line)).filter(|_| virtio),
                    key: if is_inherited { format!("net{index}") } else { String::new() },
                    place: Some(&network.bridge.place),
                }
            };
            networks.iter().enumerate().map(nic).collect()
        }
        None => (held.iter())
            .map(|(index, line)| Nic {
                bridge: value_in(line, "bridge").unwrap_or_default(),
                has_tag: value_in(line, "tag").is_some(),
                has_trunks: value_in(line, "trunks").is_some(),
                mtu: mtu_in(line).filter(|_| is_virtio(line)),
                key: format!("net{index}"),
                place: None,
            })
            .collect(),
    };
    let finding = |nic: Nic<'a, '_>| {
        let (what, hint) = unfit(&nic, host.bridges.iter().find(|it| it.name == nic.bridge)?)?;
        let finding = config.finding(
            &Vec::from_iter(Some(&*nic.key).filter(|it| !it.is_empty())),
            what,
            hint,
        );
        Some(match nic.place {
            Some(place) => finding.at(Key::Networks, place),
            None => finding,
        })
    };
    nics.into_iter().filter_map(finding).collect()
}

fn unfit(nic: &Nic, bridge: &pb::Bridge) -> Option<(String, String)> {
    let (name, kind) = (&bridge.name, if bridge.vnet { "VNet" } else { "bridge" });
    if let Some(mtu) = nic.mtu.filter(|mtu| bridge.mtu > 0 && *mtu > bridge.mtu) {
        let hint =
            format!("it has {}; raise that, or write `mtu: 1` to take the bridge's", bridge.mtu);
        return Some((format!("an `mtu` of {mtu} is above that of {kind} {name}"), hint));
    }
    // On a plain bridge, Proxmox makes a VLAN out of the physical ports.
    let needs_awareness = nic.has_trunks || (nic.has_tag && (bridge.vnet || bridge.isolated));
    let key = if nic.has_trunks { "trunks" } else { "vlan" };
    (needs_awareness && !bridge.vlan_aware).then(|| {
        (
            format!("`{key}` cannot be used, as {kind} {name} is not VLAN-aware"),
            format!("make it so in Proxmox, or leave `{key}` out"),
        )
    })
}

/// QEMU's native I/O works only past the host's cache.
fn native_aio<'a>(config: &NextConfig<'a, '_>, node: &Node) -> Vec<Finding<'a>> {
    let (spec, boot) = (config.spec, config.boot_disk());
    let held = config.inherited(boot).unwrap_or_default();
    let boot_storage =
        spec.storage.as_ref().map_or(held.split(':').next().unwrap_or_default(), |id| id.as_str());
    let data = spec.data_disks.iter().map(|it| {
        (
            Key::DataDisks,
            &it.options,
            "",
            it.storage.as_ref().map_or(boot_storage, |id| id.as_str()),
        )
    });
    let all =
        [(Key::DiskOptions, &spec.boot_disk_options, held, boot_storage)].into_iter().chain(data);
    let finding = |(key, options, held, storage): (Key, &'a Options, &str, &str)| {
        let value = |name| options.get(name).map(|it| it.as_str()).or(value_in(held, name));
        let cache = value("cache").filter(|mode| {
            value("aio") == Some("native") && !["none", "directsync"].contains(mode)
        })?;
        let (place, is_partial) = (
            &options.get("aio").or(options.get("cache"))?.place,
            options.get("aio").and(options.get("cache")).is_none(),
        );
        let what = format!("QEMU does not start with `aio: native` and `cache: {cache}`");
        let finding = config.finding(
            &Vec::from_iter(is_partial.then_some(boot)),
            what,
            "use `cache: none`, or `aio: io_uring`",
        );
        node.storage(storage)
            .is_none_or(|it| !WITHOUT_AIO.contains(&it.r#type.as_str()))
            .then(|| finding.at(key, place))
    };
    all.filter_map(finding).collect()
}

/// The CDs that it has in its drives, and that the node does not have.
pub fn missing_media<'a>(config: &NextConfig<'a, '_>, node: &Node) -> Vec<Finding<'a>> {
    let held = config.basis().into_iter().flat_map(pb::Guest::settings);
    let held = held.filter(|(key, _)| !config.spec.options.contains_key(*key));
    let written = config.spec.options.iter().map(|(key, line)| (key.as_str(), line.as_str()));
    let finding = |(key, line): (&str, &str)| {
        let volume =
            line.split(',').next().filter(|it| it.contains(":iso/") && bus_of(key).is_some())?;
        let (id, name) = volume.split_once(":iso/")?;
        let is_listed = |it: &pb::Storage| it.files.iter().any(|file| file.volume == volume);
        let (what, hint) = match node.storage(id).filter(|it| it.holds("iso")) {
            None => (
                format!("no storage `{id}` holds ISO files for `{key}`"),
                "enable that content there",
            ),
            Some(it)
                if it.trouble.is_empty()
                    && it.file_based
                    && !name.contains('/')
                    && !is_listed(it) =>
            {
                (format!("the CD {volume} of `{key}` is missing"), "upload it there")
            }
            _ if value_in(line, "media").is_none()
                && !node.inventory.pve_version.starts_with("8.") =>
            {
                return Some(config.finding(
                    &[key],
                    format!("Proxmox takes {volume} only as a CD"),
                    "add `,media=cdrom`",
                ));
            }
            Some(_) => return None,
        };
        Some(config.finding(
            &[key],
            what,
            format!("{hint}, or set `options: {{{key}: \"none,media=cdrom\"}}`"),
        ))
    };
    held.chain(written)
        .filter(|_| node.inventory.host.is_some() && config.is_known())
        .filter_map(finding)
        .collect()
}
