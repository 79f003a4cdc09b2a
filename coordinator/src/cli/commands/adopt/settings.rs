//! The keys that describe one existing VM, each as `key: value` on one line.
//!
//! A key is written only if the next plan would find nothing to change. The rest stays unmanaged.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_proto::tuning::{self, DRIVE, PCI, value_in};
use drover_proto::{Size, pb};

use super::yaml::{is_accepted, map, options, yaml};
use crate::cli::render::text::joined;

pub fn settings(vm: &pb::Guest) -> Vec<String> {
    let boot = vm.disks.iter().find(|disk| disk.key == vm.boot_disk);
    let disk = boot.map(|disk| disk.bytes).filter(|it| *it > 0 && it.is_multiple_of(Size::MIB.0));
    let is_tag = |tag: &&String| {
        tag.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && tag.chars().all(|c| c.is_ascii_alphanumeric() || "-_+.".contains(c))
    };
    let tags = BTreeSet::from_iter(vm.tags.iter().filter(is_tag));
    // Managing a key at its present value would take back its owner's pending change.
    let not_pending = |key: &str| vm.pending.iter().all(|pending| pending != key);
    let settings = [
        not_pending("cores").then(|| format!("cores: {}", vm.cores)),
        not_pending("sockets").then(|| format!("sockets: {}", vm.sockets)),
        not_pending("memory").then(|| format!("memory: {}", Size::from_mib(vm.memory_mib).exact())),
        (disk.filter(|_| not_pending(&vm.boot_disk) && not_pending("boot")))
            .map(|bytes| format!("disk: {}", Size(bytes).exact())),
        (!tags.is_empty()).then(|| format!("tags: [{}]", joined(tags.iter().map(|it| yaml(it))))),
        Some(format!("onboot: {}", vm.onboot)),
        Some(format!("start: {}", vm.running)),
    ];
    let plain = ["cpu", "bios", "machine", "vga"].into_iter().filter(|key| not_pending(key));
    // The agent would make the EFI disk that is missing.
    let plain = plain.filter(|key| *key != "bios" || vm.setting("efidisk0").is_some() || !vm.uefi);
    let plain = plain.filter_map(|key| Some(format!("{key}: {}", yaml(vm.setting(key)?))));
    let is_settled = |stem: &str| vm.pending.iter().all(|key| !key.starts_with(stem));
    let disks = vm
        .pending
        .iter()
        .all(|key| key != "boot" && tuning::bus_of(key).is_none())
        .then(|| disks(vm));
    let devices =
        [pci(vm).filter(|_| is_settled("hostpci")), smbios(vm).filter(|_| is_settled("smbios"))];
    let more = plain.chain(devices.into_iter().flatten()).filter(|line| is_accepted("", line));
    settings.into_iter().flatten().chain(more).chain(disks.into_iter().flatten()).collect()
}

/// `disk_options` and `data_disks`. A further disk is known by its slot, and is kept.
fn disks(vm: &pb::Guest) -> Vec<String> {
    let shared = options(DRIVE, vm.setting(&vm.boot_disk).unwrap_or_default());
    let is_own = |disk: &&pb::Disk| {
        let name = disk.volume.rsplit([':', '/']).next().unwrap_or_default();
        disk.kind() == pb::disk::Kind::Data
            && disk.key != vm.boot_disk
            && name.starts_with(&format!("vm-{}-", vm.vmid))
    };
    let entry = |disk: &pb::Disk| {
        let line = vm.setting(&disk.key)?;
        let mut own = options(DRIVE, line);
        let lacks = |name: &str| name != "wwn" && own.iter().all(|(held, _)| *held != name);
        let lacking = Vec::from_iter(
            shared
                .iter()
                .filter(|(name, _)| lacks(name))
                .map(|(name, _)| (*name, "null".to_owned())),
        );
        own.retain(|option| option.0 == "wwn" || !shared.contains(option));
        own.extend(lacking);
        let keys = [
            ("name", disk.key.clone()),
            ("slot", disk.key.clone()),
            ("size", Size(disk.bytes).exact()),
            ("storage", yaml(&disk.storage)),
            ("keep", "true".into()),
        ];
        let entry = map(keys.into_iter().chain((!own.is_empty()).then(|| ("options", map(own)))));
        is_accepted("", &format!("data_disks: [{entry}]")).then_some(entry)
    };
    let entries = Vec::from_iter(vm.disks.iter().filter(is_own).filter_map(entry).take(29));
    let shared = (!shared.is_empty()).then(|| format!("disk_options: {}", map(shared)));
    shared
        .into_iter()
        .chain((!entries.is_empty()).then(|| format!("data_disks: [{}]", joined(entries))))
        .collect()
}

/// Only mapped devices can be named. A `romfile` is left out, as it would need the node's permission.
fn pci(vm: &pb::Guest) -> Option<String> {
    let entry = |(_, line): (u32, &str)| {
        let own = Vec::from_iter(
            options(PCI, line).into_iter().filter(|(name, _)| *name != tuning::ROM_FILE),
        );
        let keys = [
            ("mapping", Some(yaml(value_in(line, "mapping")?))),
            ("mdev", value_in(line, "mdev").map(yaml)),
            ("options", (!own.is_empty()).then(|| map(own))),
        ];
        Some(map(keys.into_iter().filter_map(|(key, value)| Some((key, value?)))))
    };
    let entries = Vec::from_iter(vm.numbered("hostpci").into_iter().filter_map(entry));
    (!entries.is_empty()).then(|| format!("pci: [{}]", joined(entries)))
}

fn smbios(vm: &pb::Guest) -> Option<String> {
    let line = vm.setting("smbios1")?;
    let field = |name: &'static str| {
        let value = value_in(line, name)?;
        let text = match value_in(line, "base64").is_some_and(tuning::is_true) {
            true => String::from_utf8(BASE64_STANDARD.decode(value).ok()?).ok()?,
            false => value.to_owned(),
        };
        (text == text.trim()).then(|| (name, yaml(&text)))
    };
    let fields = Vec::from_iter(tuning::SMBIOS.into_iter().filter_map(field));
    (!fields.is_empty()).then(|| format!("smbios: {}", map(fields)))
}
