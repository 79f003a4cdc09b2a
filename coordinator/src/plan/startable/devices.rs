//! The checks of firmware, machine type, drives, PCI and USB.

use std::collections::BTreeMap;

use drover_proto::pb::owned_volume::Attachment;
use drover_proto::tuning::{self, DRIVE, bus_of, is_true, value_in};
use drover_proto::vm_settings::Key;

use super::{Finding, NextConfig};
use crate::fleet::{Options, Span, Spanned};
use crate::plan::model::join;

const CPUS_OF_32_BITS: [&str; 8] =
    ["486", "athlon", "coreduo", "kvm32", "pentium", "pentium2", "pentium3", "qemu32"];

/// An option of a drive, and the one that Proxmox takes it only with.
const NEEDS: [(&str, &str); 9] = [
    ("mbps_max", "mbps"),
    ("mbps_rd_max", "mbps_rd"),
    ("mbps_wr_max", "mbps_wr"),
    ("bps_max_length", "mbps_max"),
    ("bps_rd_max_length", "mbps_rd_max"),
    ("bps_wr_max_length", "mbps_wr_max"),
    ("iops_max_length", "iops_max"),
    ("iops_rd_max_length", "iops_rd_max"),
    ("iops_wr_max_length", "iops_wr_max"),
];

static NO_OPTIONS: Options = Options(BTreeMap::new());

/// Each can be limited in all, or for reading and writing apart.
const LIMITS: [&str; 2] = ["mbps", "iops"];

pub fn check<'a>(config: &NextConfig<'a, '_>) -> Vec<Finding<'a>> {
    [firmware(config), drives(config), pci(config), usb(config)].into_iter().flatten().collect()
}

/// Such a VM starts, but no console shows it.
pub fn unseen_display<'a>(config: &NextConfig<'a, '_>) -> Option<Finding<'a>> {
    let port = config.property("vga", "type", true).filter(|it| it.starts_with("serial"))?;
    let what = format!("the display is {port}, which the VM does not have, so it has no console");
    config
        .get(&port)
        .is_none()
        .then(|| config.finding(&["vga"], what, format!("set `options: {{{port}: socket}}`")))
}

fn firmware<'a>(config: &NextConfig<'a, '_>) -> Vec<Finding<'a>> {
    let mut found = Vec::new();
    let mut refuse = |keys: &[&str], what: &str, hint: &str| {
        found.push(config.finding(keys, format!("a VM cannot start with {what}"), hint));
    };
    let (cpu, is_uefi) = (config.cpu(), config.get("bios").as_deref() == Some("ovmf"));
    if is_uefi && CPUS_OF_32_BITS.contains(&cpu.as_str()) {
        refuse(
            &["cpu", "bios"],
            &format!("UEFI on the 32-bit CPU {cpu}"),
            "use a 64-bit `cpu`, or `bios: seabios`",
        );
    }
    if cpu == "host" && config.is_on("kvm") == Some(false) {
        refuse(&["kvm", "cpu"], "the CPU `host` and no KVM", "use `cpu: max`, or turn `kvm` on");
    }
    for key in
        ["amd-sev", "intel-tdx"].into_iter().filter(|key| !is_uefi && config.get(key).is_some())
    {
        refuse(&[key, "bios"], &format!("`{key}` and no UEFI"), "set `bios: ovmf`");
    }
    let [iommu, bits] = ["viommu", "aw-bits"].map(|name| config.property("machine", name, false));
    match (iommu.as_deref(), bits.as_deref()) {
        (Some("intel"), _) if !config.machine().contains("q35") => {
            refuse(
                &["machine"],
                "an Intel vIOMMU on a machine that is not q35",
                "use q35, or `viommu=virtio`",
            );
        }
        (Some("intel"), Some(bits)) if !["39", "48"].contains(&bits) => {
            refuse(
                &["machine"],
                &format!("an Intel vIOMMU of {bits} bits"),
                "use `aw-bits=39` or `aw-bits=48`",
            );
        }
        (None, Some(_)) => {
            refuse(&["machine"], "`aw-bits` and no vIOMMU", "add `viommu`, or leave `aw-bits` out")
        }
        _ => {}
    }
    found
}

fn drives<'a>(config: &NextConfig<'a, '_>) -> Vec<Finding<'a>> {
    let (spec, boot) = (config.spec, config.boot_disk());
    let boot_bus = bus_of(boot).unwrap_or("scsi");
    let held = config.inherited(boot).unwrap_or_default();
    let mut found = drive(config, (Key::DiskOptions, boot), held, &spec.boot_disk_options);
    found.extend(off_bus(config, Key::DiskOptions, boot_bus, spec.boot_disk_options.iter()));
    for disk in &spec.data_disks {
        found.extend(drive(config, (Key::DataDisks, ""), "", &disk.options));
        let bus = disk
            .slot
            .as_ref()
            .and_then(|slot| bus_of(slot))
            .unwrap_or(if boot_bus == "ide" { "sata" } else { boot_bus });
        let is_own = |(name, value): &(&str, &Spanned<String>)| {
            spec.boot_disk_options.get(name).is_none_or(|shared| shared.place != value.place)
                && value.place != disk.place
        };
        found.extend(off_bus(config, Key::DataDisks, bus, disk.options.iter().filter(is_own)));
        let is_taken = |slot: &str| {
            let mut known =
                config.basis().into_iter().flat_map(|it| &it.holdings).flat_map(|it| &it.volumes);
            // An adopted VM's disk may be given a name, but not a second one.
            let may_claim = spec.adopted
                && known.any(|it| {
                    it.key == slot
                        && it.attachment() == Attachment::Drive
                        && (it.name.is_empty() || it.name == disk.name)
                });
            let has_another =
                |line: &str| value_in(line, "serial") != Some(&disk.name) && !may_claim;
            slot == boot
                || spec.options.contains_key(slot)
                || config.inherited(slot).is_some_and(has_another)
        };
        if let Some(slot) = disk.slot.as_ref().filter(|slot| is_taken(slot)) {
            let what = format!(
                "data disk {} cannot be at {}, where the VM has another drive",
                disk.name, slot.value
            );
            found.push(
                config
                    .finding(&[], what, "choose another `slot`, or leave it out; a disk that is there cannot be renamed")
                    .at(Key::DataDisks, &slot.place),
            );
        }
    }
    for (key, line) in spec.options.iter().filter(|(key, _)| bus_of(key).is_some()) {
        found.extend(drive(config, (Key::Options, key), line, &NO_OPTIONS));
        if key.starts_with("virtio") && value_in(line, "media") == Some("cdrom") {
            found.push(config.finding(
                &[key],
                "Proxmox has no CD drive on the virtio bus",
                "use ide, sata or scsi",
            ));
        }
    }
    let order =
        spec.options.get("boot").and_then(|boot| value_in(boot, "order")).unwrap_or_default();
    // The slots of data disks and of the cloud-init drive are chosen on the node, from the first free one on.
    let first_free = |bus| {
        (0..31).map(|number| format!("{bus}{number}")).find(|slot| config.get(slot).is_none())
    };
    let may_be_filled = |slot: &str| {
        bus_of(slot).is_none_or(|bus| {
            slot == "ide2"
                || !spec.data_disks.is_empty()
                || (bus != "virtio" && first_free(bus).as_deref() == Some(slot))
        })
    };
    if let Some(slot) =
        order.split(';').next().filter(|slot| config.get(slot).is_none() && !may_be_filled(slot))
    {
        let what = format!("the VM would boot from {slot}, which it does not have");
        found.push(config.finding(&["boot"], what, format!("its disk is at {boot}")));
    }
    found
}

fn off_bus<'a>(
    config: &NextConfig<'a, '_>,
    key: Key,
    bus: &'static str,
    options: impl Iterator<Item = (&'static str, &'a Spanned<String>)>,
) -> Vec<Finding<'a>> {
    let finding = |(name, value): (&str, &'a Spanned<String>)| {
        let buses = tuning::find(DRIVE, name).filter(|it| !it.buses.contains(&bus))?.buses;
        let (what, hint) = (
            format!("a disk on the {bus} bus cannot have `{name}`"),
            format!("it is for {}; remove it", join(buses, ", ")),
        );
        Some(config.finding(&[], what, hint).at(key, &value.place))
    };
    options.filter_map(finding).collect()
}

/// One drive, which has the line `held` at `slot` and gets `options` on top.
fn drive<'a>(
    config: &NextConfig<'a, '_>,
    (key, slot): (Key, &str),
    held: &str,
    options: &'a Options,
) -> Vec<Finding<'a>> {
    let mut all = BTreeMap::from_iter(tuning::pairs(held));
    all.extend(options.iter().map(|(name, value)| (name, value.as_str())));
    let amount =
        |name: &str| all.get(name).and_then(|it| it.parse::<f64>().ok()).filter(|it| *it > 0.0);
    let mut found = Vec::new();
    let mut refuse = |names: [&str; 2], what: String, hint: &str| {
        let place: Option<&'a Span> = names.iter().find_map(|name| Some(&options.get(name)?.place));
        let is_inherited =
            names.iter().any(|name| all.contains_key(name) && options.get(name).is_none());
        let finding = config.finding(&Vec::from_iter(is_inherited.then_some(slot)), what, hint);
        found.push(match place {
            Some(place) => finding.at(key, place),
            None => finding,
        });
    };
    for (name, needed) in NEEDS
        .into_iter()
        .filter(|(name, needed)| amount(name).is_some() && amount(needed).is_none())
    {
        refuse(
            [name, needed],
            format!("Proxmox takes a drive's `{name}` only with `{needed}`"),
            "add that",
        );
    }
    for total in LIMITS {
        for part in [format!("{total}_rd"), format!("{total}_wr")]
            .iter()
            .filter(|it| amount(it).and(amount(total)).is_some())
        {
            let hint = "limit either the sum or reading and writing apart; 0 lifts a limit";
            refuse(
                [part, total],
                format!("Proxmox refuses a drive with both `{total}` and `{part}`"),
                hint,
            );
        }
        for steady in ["", "_rd", "_wr"].map(|part| format!("{total}{part}")) {
            let burst = format!("{steady}_max");
            let is_lone = total == "iops" && amount(&steady).is_none();
            if amount(&burst)
                .is_some_and(|burst| is_lone || amount(&steady).is_some_and(|it| burst < it))
            {
                refuse(
                    [&burst, &steady],
                    format!("a VM cannot start unless a drive's `{burst}` has a lower `{steady}`"),
                    "set both",
                );
            }
        }
    }
    found
}

fn pci<'a>(config: &NextConfig<'a, '_>) -> Vec<Finding<'a>> {
    let is_q35 = config.machine().contains("q35");
    let is_named = |line: &str| {
        config.spec.pci.iter().any(|it| value_in(line, "mapping") == Some(&it.mapping))
    };
    let held = config.numbered("hostpci").into_iter().filter(|(_, line)| !is_named(line));
    let held = held.map(|(key, line)| (key, line, None));
    let wanted = config.spec.pci.iter().map(|it| {
        let mediated = if it.mdev.is_some() { ",mdev=" } else { "" };
        (String::new(), format!("{}{mediated}", it.options), Some(&it.place))
    });
    let mut found = Vec::new();
    for (key, line, place) in held.chain(wanted) {
        let has = |name| value_in(&line, name).map(is_true);
        let suits_igd = !is_q35
            && config.property("vga", "type", true).as_deref() == Some("none")
            && has("rombar") != Some(false)
            && has("x-vga") != Some(true)
            && has("mdev").is_none();
        let (what, hint) = match () {
            () if has("pcie") == Some(true) && !is_q35 => (
                "a `pcie` device on a machine that is not q35",
                "set `machine: q35`, or `pcie: false`",
            ),
            () if has("legacy-igd") == Some(true) && !suits_igd => (
                "this `legacy-igd` device",
                "that needs `machine: pc`, `vga: none` and `rombar`, and rules out `x-vga` and `mdev`",
            ),
            () => continue,
        };
        let finding =
            config.finding(&["machine", &key], format!("a VM cannot start with {what}"), hint);
        found.push(match place {
            Some(place) => finding.at(Key::Pci, place),
            None => finding,
        });
    }
    found
}

/// Only the controller of newer guests has more than five ports.
fn usb<'a>(config: &NextConfig<'a, '_>) -> Vec<Finding<'a>> {
    let is_modern = config
        .get("ostype")
        .is_some_and(|os| ["l26", "win8", "win10", "win11"].contains(&os.as_str()))
        && machine_version(&config.machine()).is_none_or(|version| version >= (7, 1));
    let ports = config.numbered("usb").into_iter().map(|(key, _)| key);
    let beyond =
        ports.filter(|key| !is_modern && key[3..].parse::<u8>().is_ok_and(|number| number >= 5));
    let hint = "that needs the `ostype` l26, or win8 or later, and a machine of 7.1 or later; use usb0 to usb4";
    beyond
        .map(|key| {
            config.finding(
                &[&key, "ostype", "machine"],
                format!("this VM cannot start with `{key}`"),
                hint,
            )
        })
        .collect()
}

/// Of `pc-q35-9.0+pve1` or `10.0.2`.
pub(super) fn machine_version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.rsplit('-').next()?.split(['.', '+']).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
