//! Turns a spec into what an agent is told. A recipe holds only what differs from the source.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use drover_proto::pb::readiness::Kind;
use drover_proto::{FleetName, Size, StorageId, Vmid, pb};

use super::Input;
use super::addresses::{Addresses, pools};
use super::asked::Asked;
use super::problems::Problems;
use super::site::{IMAGE_BRIDGE, Site};
use crate::fleet::cloud_init::{self, Context, Documents};
use crate::fleet::{Group, Network, Place, Probe, Secret, Source, Vm, VmSpec};
use crate::store::VmRole;

/// For names and numbers that came in an inventory.
pub fn checked<T>(parsed: Result<T, impl Display>) -> Result<T, pb::Problem> {
    parsed.map_err(|error| {
        Place::default().problem(format!("a node reported something unusable: {error}"))
    })
}

pub fn seconds(duration: Duration) -> u32 {
    duration.as_secs().try_into().unwrap_or(u32::MAX)
}

pub fn by_storage(disks: &[(&pb::Storage, u64)]) -> Result<BTreeMap<StorageId, Size>, pb::Problem> {
    let mut sums = BTreeMap::new();
    for (storage, bytes) in disks {
        let sum: &mut Size = sums.entry(checked(storage.id.parse())?).or_default();
        sum.0 = sum.0.saturating_add(*bytes);
    }
    Ok(sums)
}

pub fn role(fleet: &FleetName, group: &Group, vm: &Vm, asked: Asked) -> VmRole {
    VmRole {
        fleet: fleet.clone(),
        group: group.name.value.clone(),
        index: vm.index,
        protect: vm.spec.protect,
        after: group.after.iter().map(|name| name.value.clone()).collect(),
        asked,
    }
}

/// It has settings that only cloud-init can bring into the guest.
pub fn configures_guest(network: &Network) -> bool {
    !(network.pools.is_empty() && network.dns.is_empty() && network.search.is_empty())
}

fn installs_guest_agent(spec: &VmSpec) -> bool {
    spec.cloud_init.as_ref().is_some_and(|init| init.installs_guest_agent())
}

pub fn has_guest_agent(spec: &VmSpec, template: Option<&pb::Guest>) -> bool {
    let is_on =
        |part: &str| matches!(part.trim_start_matches("enabled="), "1" | "on" | "yes" | "true");
    match spec.options.get("agent") {
        Some(option) => option.split(',').any(is_on),
        None => installs_guest_agent(spec) || template.is_some_and(|template| template.guest_agent),
    }
}

/// The probe dials an address that only the guest knows.
pub fn probes_unknown_address(spec: &VmSpec, template: Option<&pb::Guest>) -> bool {
    let dials = match spec.ready.as_deref() {
        Some(Probe::Tcp(_)) => true,
        Some(Probe::Http(url)) => url.expose().contains("{ip}"),
        _ => false,
    };
    let inherited = spec.networks.is_none() && template.is_some_and(|t| !t.addresses.is_empty());
    dials && !inherited && pools(spec).next().is_none()
}

/// With whether the file needs the guest-agent channel turned on.
pub fn readiness(spec: &VmSpec, template: Option<&pb::Guest>) -> (pb::Readiness, bool) {
    let mut ready =
        pb::Readiness { timeout_seconds: seconds(spec.ready_timeout), ..Default::default() };
    let kind = match spec.ready.as_deref() {
        None if has_guest_agent(spec, template) => Kind::Agent,
        None | Some(Probe::Started) => Kind::Started,
        Some(Probe::Agent) => Kind::Agent,
        Some(Probe::CloudInit) => Kind::CloudInit,
        Some(Probe::Tcp(port)) => {
            ready.port = (*port).into();
            Kind::Tcp
        }
        Some(Probe::Http(url)) => {
            url.expose().clone_into(&mut ready.url);
            Kind::Http
        }
    };
    ready.set_kind(kind);
    let asks_agent = matches!(spec.ready.as_deref(), Some(Probe::Agent | Probe::CloudInit));
    (ready, asks_agent || installs_guest_agent(spec) || probes_unknown_address(spec, template))
}

/// `ips` has one address per pool. `seal` keeps a secret and returns its digest.
pub fn recipe(
    vm: &Vm,
    site: &Site,
    origin: pb::FromTemplate,
    ips: &[IpAddr],
    documents: Option<Documents>,
    seal: impl FnMut(Secret) -> String,
) -> pb::Recipe {
    let spec = &*vm.spec;
    let (ready, guest_agent) =
        readiness(spec, site.route.template().map(|template| template.guest));
    let parts = Parts {
        data_storages: site.data_storages.iter().map(|storage| storage.id.as_str()).collect(),
        snippets: documents.zip(site.snippet_storage),
        ips,
        from_image: is_from_image(spec),
        guest_agent,
    };
    pb::Recipe {
        origin: Some(pb::recipe::Origin::FromTemplate(origin)),
        node: site.node.name().to_owned(),
        settings: Some(settings(vm, parts, seal)),
        start: spec.start,
        ready: Some(ready),
        stop_timeout_seconds: seconds(spec.stop_timeout),
        ..Default::default()
    }
}

/// What the planner adds to a spec to make its settings.
pub struct Parts<'a> {
    /// One per data disk.
    pub data_storages: Vec<&'a str>,
    pub snippets: Option<(Documents, &'a pb::Storage)>,
    pub ips: &'a [IpAddr],
    /// It begins as a bare disk, so it needs a NIC and a cloud-init drive.
    pub from_image: bool,
    pub guest_agent: bool,
}

pub fn settings(vm: &Vm, parts: Parts, seal: impl FnMut(Secret) -> String) -> pb::Settings {
    let Parts { data_storages, snippets, ips, from_image, guest_agent } = parts;
    let spec = &*vm.spec;
    let data_disks =
        spec.data_disks.iter().zip(data_storages).map(|(disk, storage)| pb::DataDisk {
            name: disk.name.clone(),
            bytes: disk.size.0,
            storage: storage.to_owned(),
            keep: disk.keep,
        });
    pb::Settings {
        cores: spec.cores.as_deref().copied(),
        sockets: spec.sockets.as_deref().copied(),
        memory_mib: spec.memory.as_ref().map(|memory| memory.mib()),
        cpu: spec.cpu.as_deref().cloned(),
        bios: spec.bios.as_deref().cloned(),
        machine: spec.machine.as_deref().cloned(),
        disk_bytes: spec.disk.as_ref().map(|disk| disk.0),
        disk_options: spec.disk_options.as_deref().copied(),
        data_disks: data_disks.collect(),
        nics: nics(vm, ips, from_image),
        pci: spec.pci.iter().map(|device| device.value.clone()).collect(),
        cloud_init: cloud_init(spec, from_image, snippets, seal),
        onboot: spec.onboot,
        tags: spec.tags.clone(),
        pool: spec.pool.as_deref().cloned(),
        description: spec.description.clone(),
        ha: spec.ha.as_deref() == Some(&true),
        guest_agent,
        options: spec
            .options
            .iter()
            .map(|(key, value)| (key.clone(), value.value.clone()))
            .collect(),
    }
}

/// Unset when it has no cloud-init settings, or after an error.
pub fn documents(
    input: &Input,
    addresses: &Addresses,
    (group, vm): (&Group, &Vm),
    vmid: Vmid,
    ips: &[IpAddr],
    problems: &mut Problems,
) -> Option<Documents> {
    // Addresses that ran out, or that an error took away, would only be reported again as missing.
    let init = vm.spec.cloud_init.as_ref().filter(|_| addresses.complete)?;
    let context =
        Context { fleet: input.fleet, vm, group, vmid, ips, group_ips: &addresses.of_groups };
    let report = |problem| {
        problems.errors.of_vm(&group.name, &vm.name, "cloud_init documents", || problem);
    };
    cloud_init::documents(init, &context).map_err(report).ok()
}

/// Whether it can take another VMID when its own turns out to be taken.
pub fn may_be_renumbered(vm: &Vm) -> bool {
    vm.vmid.is_none() && !vm.spec.cloud_init.as_ref().is_some_and(|init| init.uses_vmid())
}

pub fn is_from_image(spec: &VmSpec) -> bool {
    matches!(spec.source.value, Source::Image(_))
}

fn nics(vm: &Vm, ips: &[IpAddr], from_image: bool) -> Option<pb::Nics> {
    let mut ips = ips.iter();
    let mut list = match &vm.spec.networks {
        Some(networks) => networks.iter().map(|network| nic(network, &mut ips)).collect(),
        None if from_image => {
            vec![pb::Nic { bridge: IMAGE_BRIDGE.to_owned(), ..Default::default() }]
        }
        None => return None,
    };
    if let Some(first) = list.first_mut() {
        first.mac = vm.mac.as_deref().cloned();
    }
    Some(pb::Nics { list, implied: vm.spec.networks.is_none() })
}

fn nic<'a>(network: &Network, ips: impl Iterator<Item = &'a IpAddr>) -> pb::Nic {
    let Network { bridge, vlan, mtu, firewall, .. } = network;
    let mut nic = pb::Nic {
        bridge: bridge.value.clone(),
        vlan: *vlan,
        mtu: *mtu,
        firewall: *firewall,
        ..Default::default()
    };
    for (pool, ip) in network.pools.iter().zip(ips) {
        let address = Some(format!("{ip}/{}", pool.subnet.prefix_len()));
        let gateway = pool.gateway.map(|gateway| gateway.to_string());
        match ip {
            IpAddr::V4(_) => (nic.ipv4, nic.gateway4) = (address, gateway),
            IpAddr::V6(_) => (nic.ipv6, nic.gateway6) = (address, gateway),
        }
    }
    nic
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
    if let Some(asked) = &spec.cloud_init {
        init.user.clone_from(&asked.user);
        init.password = asked.password.clone().map(&mut seal);
        init.ssh_keys.clone_from(&asked.ssh_keys);
    }
    if let Some((documents, storage)) = snippets {
        let mut snippet = |body| pb::Snippet { storage: storage.id.clone(), content: seal(body) };
        init.vendor_data = documents.vendor.map(&mut snippet);
        init.user_data = documents.user.map(&mut snippet);
    }
    Some(init)
}

fn distinct(items: impl Iterator<Item = String>) -> Vec<String> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
