//! A VM's settings: hardware, NICs and cloud-init.

use std::collections::HashSet;
use std::net::IpAddr;

use drover_proto::vm_settings::Plain;
use drover_proto::{FleetName, pb};

use super::nics::{AllGateways, nics};
use super::readiness::seconds;
use crate::fleet::cloud_init::Documents;
use crate::fleet::{Group, Network, Secret, Source, Vm, VmSpec};
use crate::plan::diff::AppliedConfig;
use crate::store::VmRole;

/// The bridge that the agent gives a base, and so a VM made from an image.
pub const IMAGE_BRIDGE: &str = "vmbr0";

/// The parts that every VM's guest spec has, however the VM came to be.
pub fn vm_guest_spec(spec: &VmSpec, settings: pb::Settings, ready: pb::Readiness) -> pb::Recipe {
    pb::Recipe {
        settings: Some(settings),
        start: spec.start,
        ready: Some(ready),
        stop_timeout_seconds: seconds(spec.stop_timeout),
        bakes: spec.bakes.as_ref().map(ToString::to_string).unwrap_or_default(),
        ..Default::default()
    }
}

pub fn vm_role(fleet: &FleetName, group: &Group, vm: &Vm, asked: AppliedConfig) -> VmRole {
    VmRole {
        fleet: fleet.clone(),
        group: group.name.value.clone(),
        index: vm.index,
        protect: vm.spec.protect,
        after: group.after.iter().map(|name| name.value.clone()).collect(),
        hooks: vm.spec.hook_names(),
        asked,
    }
}

/// The network has settings that only cloud-init can bring into the guest.
pub fn configures_guest(network: &Network) -> bool {
    !(network.pools.is_empty() && network.dns.is_empty() && network.search.is_empty())
        || network.mode6.is_some()
}

/// What the planner has chosen for a VM, beyond what its spec says.
pub struct PlannedSettings<'a> {
    /// One per data disk.
    pub data_storages: Vec<&'a str>,
    pub snippets: Option<(Documents, &'a pb::Storage)>,
    /// One per address pool.
    pub ips: &'a [IpAddr],
    /// It begins as a bare disk, so it needs a NIC and a cloud-init drive.
    pub from_image: bool,
    pub guest_agent: bool,
    pub gateways: AllGateways,
    /// With `replicate`: the nodes that hold its disks.
    pub replicas: Vec<String>,
}

/// `seal` swaps a secret for the digest that stands for it.
pub fn vm_settings(
    vm: &Vm,
    planned: PlannedSettings,
    seal: impl FnMut(Secret) -> String,
) -> pb::Settings {
    let PlannedSettings {
        data_storages,
        snippets,
        ips,
        from_image,
        guest_agent,
        gateways,
        replicas,
    } = planned;
    let spec = &*vm.spec;
    let data_disks =
        spec.data_disks.iter().zip(data_storages).map(|(disk, storage)| pb::DataDisk {
            name: disk.name.clone(),
            bytes: disk.size.0,
            storage: storage.to_owned(),
            keep: disk.keep,
            options: disk.options.to_string(),
            slot: disk.slot.as_deref().cloned().unwrap_or_default(),
        });
    let options = spec.options.iter().map(|(key, value)| (key.clone(), value.value.clone()));
    let mut settings = pb::Settings {
        memory_mib: spec.memory.as_ref().map(|memory| memory.mib()),
        disk_bytes: spec.disk.as_ref().map(|disk| disk.0),
        disk_options: spec.disk_options.as_deref().copied(),
        data_disks: data_disks.collect(),
        nics: nics(vm, ips, from_image, gateways),
        pci: spec.pci.iter().map(|device| device.value.clone()).collect(),
        cloud_init: cloud_init(spec, from_image, snippets, seal),
        tags: spec.tags.clone(),
        pool: spec.pool.as_deref().cloned(),
        description: spec.description.clone(),
        ha: spec.ha.as_deref() == Some(&true),
        ha_rules: spec.ha_rules,
        ha_options: spec.ha_options.to_string(),
        boot_disk_options: spec.boot_disk_options.to_string(),
        smbios: spec
            .smbios
            .iter()
            .map(|(field, text)| ((*field).into(), text.value.clone()))
            .collect(),
        firewall: firewall(spec),
        replication: spec.replicate.as_ref().map(|it| pb::Replication {
            nodes: replicas,
            schedule: it.schedule.clone(),
            rate: it.rate.clone().unwrap_or_default(),
        }),
        guest_agent,
        options: options.collect(),
        ..Default::default()
    };
    for key in Plain::ALL {
        spec.plain(*key).into_iter().for_each(|(value, _)| key.set(&mut settings, value));
    }
    settings
}

pub fn firewall(spec: &VmSpec) -> Option<pb::Firewall> {
    let networks = spec.networks.iter().flatten().map(|network| network.name.as_str());
    spec.firewall.as_ref().map(|firewall| firewall.for_agent(&Vec::from_iter(networks)))
}

/// Whether the VM can take another VMID when its own turns out to be taken.
pub fn may_be_renumbered(vm: &Vm) -> bool {
    vm.vmid.is_none() && !vm.spec.cloud_init.as_ref().is_some_and(|init| init.uses_vmid())
}

pub fn is_from_image(spec: &VmSpec) -> bool {
    matches!(spec.source.value, Source::Image(_))
}

fn cloud_init(
    spec: &VmSpec,
    image: bool,
    snippets: Option<(Documents, &pb::Storage)>,
    mut seal: impl FnMut(Secret) -> String,
) -> Option<pb::CloudInit> {
    let networks = || spec.networks.iter().flatten();
    if !image && spec.cloud_init.is_none() && !networks().any(|network| configures_guest(network)) {
        return None;
    }
    let mut init = pb::CloudInit {
        nameservers: distinct(networks().flat_map(|network| &network.dns).map(IpAddr::to_string)),
        search: distinct(networks().flat_map(|network| &network.search).cloned()),
        // Proxmox would upgrade every package at first boot.
        upgrade: spec.cloud_init.as_ref().and_then(|init| init.upgrade).or(image.then_some(false)),
        ..Default::default()
    };
    if let Some(wanted) = &spec.cloud_init {
        init.user.clone_from(&wanted.user);
        init.password = wanted.password.clone().map(&mut seal);
        init.ssh_keys.clone_from(&wanted.ssh_keys);
    }
    if let Some((documents, storage)) = snippets {
        let mut snippet = |body| pb::Snippet { storage: storage.id.clone(), content: seal(body) };
        init.vendor_data = documents.vendor.map(&mut snippet);
        init.user_data = documents.user.map(&mut snippet);
    }
    Some(init)
}

fn distinct(items: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = HashSet::new();
    items.filter(|item| seen.insert(item.clone())).collect()
}
