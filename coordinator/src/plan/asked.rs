//! What the file asks of a VM, as canonical text by key, and what a change to each key means.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::ClusterName;

use super::Input;
use super::words::join;
use crate::fleet::{At, CloneMode, CloudInit, Group, Network, Place, Probe, Secret};
use crate::fleet::{Source, Spread, TemplateRef, Vm, VmSpec};
use crate::store::GuestRecord;

pub type Asked = BTreeMap<String, String>;

pub const IMAGE_CONTENT: &str = "image content";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// Only what drover keeps about the VM changes.
    Amend,
    /// Existing VMs keep what they were built with.
    NewVmsOnly,
    /// The VM itself would have to change.
    Rebuild,
}

pub struct Change<'a> {
    pub key: &'a str,
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
    pub effect: Effect,
}

impl Change<'_> {
    /// `4G -> 8G`
    pub fn values(&self) -> String {
        let show = |value: Option<&str>| match value {
            None => "unset".to_owned(),
            Some(text) if text.chars().count() <= 200 => text.replace('\n', "\\n"),
            Some(text) => text.chars().take(200).collect::<String>().replace('\n', "\\n") + "...",
        };
        format!("{} -> {}", show(self.old), show(self.new))
    }
}

/// The part that VMs with one spec have in common. A key at its default is left out.
pub fn of_spec(input: &Input, cluster: &ClusterName, group: &Group, spec: &VmSpec) -> Asked {
    let mut asked = Asked::new();
    let mut put = |key: &str, value: Option<String>| {
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            asked.insert(key.to_owned(), value);
        }
    };
    fn text<T: ToString>(value: &Option<At<T>>) -> Option<String> {
        value.as_deref().map(T::to_string)
    }
    let when = |holds: bool, value: &str| holds.then(|| value.to_owned());

    put("cluster", Some(cluster.to_string()));
    match &spec.source.value {
        Source::Image(image) => {
            put("image", Some(image.origin.to_string()));
            let facts = input.images.get(&(image.origin.value.clone(), cluster.clone()));
            put(IMAGE_CONTENT, facts.and_then(|f| f.as_ref().ok()).map(|f| f.key.to_string()));
        }
        Source::Template(TemplateRef::Name(name)) => put("template", Some(name.clone())),
        Source::Template(TemplateRef::Vmid(vmid)) => put("template", Some(vmid.to_string())),
    }
    put("clone", when(*spec.clone == CloneMode::Linked, "linked"));
    put("clone", when(*spec.clone == CloneMode::Full, "full"));
    put("cores", text(&spec.cores));
    put("sockets", text(&spec.sockets));
    put("cpu", text(&spec.cpu));
    put("memory", spec.memory.as_ref().map(|size| size.exact()));
    put("bios", text(&spec.bios));
    put("machine", text(&spec.machine));
    put("disk", spec.disk.as_ref().map(|size| size.exact()));
    put("storage", text(&spec.storage));
    if let Some(options) = &spec.disk_options {
        for (key, value) in [
            ("discard", options.discard),
            ("ssd", options.ssd),
            ("iothread", options.iothread),
            ("backup", options.backup),
        ] {
            put(&format!("disk_options.{key}"), value.map(|on| on.to_string()));
        }
    }
    let data_disks = spec.data_disks.iter().map(|disk| {
        let storage = disk.storage.as_deref().map(|id| format!(" on {id}")).unwrap_or_default();
        let keep = if disk.keep { " keep" } else { "" };
        format!("{} {}{storage}{keep}", disk.name, disk.size.exact())
    });
    put("data_disks", Some(join(data_disks, ", ")));
    let networks = spec.networks.as_ref();
    put(
        "networks",
        networks.map(|list| format!("[{}]", join(list.iter().map(|n| network(n)), ", "))),
    );
    let pci = spec.pci.iter().map(|d| join(std::iter::once(&d.mapping).chain(&d.mdev), " "));
    put("pci", Some(join(pci, ", ")));
    put("cloud_init", spec.cloud_init.as_ref().map(|init| cloud_init(input, init)));
    put("start", when(!spec.start, "false"));
    put("onboot", spec.onboot.map(|on| on.to_string()));
    put("tags", Some(set(spec.tags.iter().map(|tag| tag.to_lowercase()))));
    put("pool", text(&spec.pool));
    put("description", spec.description.as_ref().map(|text| text.trim_end().to_owned()));
    put("ha", when(spec.ha.as_deref() == Some(&true), "true"));
    for (key, value) in &spec.options {
        put(&format!("options.{key}"), Some(value.value.clone()));
    }

    put("protect", when(spec.protect, "true"));
    put("after", Some(set(group.after.iter().map(|name| name.as_str()))));
    put("apart_from", Some(set(group.apart_from.iter().map(|name| name.as_str()))));
    put("spread", when(*group.spread == Spread::Node, "node"));
    put("nodes", spec.nodes.as_ref().map(|nodes| set(nodes.iter().map(|name| name.as_str()))));
    put("ready", spec.ready.as_deref().map(probe));
    put("ready.timeout", Some(format!("{}s", spec.ready_timeout.as_secs())));
    put("stop_timeout", Some(format!("{}s", spec.stop_timeout.as_secs())));
    put("group", Some(group.name.to_string()));
    asked
}

pub fn of_vm(of_spec: &Asked, vm: &Vm) -> Asked {
    let own = [
        ("index", Some(vm.index.to_string())),
        ("vmid", vm.vmid.as_deref().map(ToString::to_string)),
        ("node", vm.node.as_deref().map(ToString::to_string)),
        ("mac", vm.mac.as_deref().cloned()),
        ("ip", (!vm.ips.is_empty()).then(|| set(vm.ips.iter().map(|ip| ip.value)))),
    ];
    let mut asked = of_spec.clone();
    asked.extend(own.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
    asked
}

fn set<T: Ord + std::fmt::Display>(items: impl Iterator<Item = T>) -> String {
    join(items.collect::<BTreeSet<_>>(), ", ")
}

/// Only what reaches the VM: a network's name, `range` and `exclude` may change freely.
fn network(network: &Network) -> String {
    let mut words = vec![network.bridge.value.clone()];
    words.extend(network.vlan.map(|vlan| format!("vlan {vlan}")));
    words.extend(network.mtu.map(|mtu| format!("mtu {mtu}")));
    words.extend(network.firewall.map(|on| format!("firewall {on}")));
    let mut pools: Vec<_> = network.pools.iter().collect();
    pools.sort_by_key(|pool| pool.subnet.value);
    for pool in pools {
        words.push(pool.subnet.trunc().to_string());
        words.extend(pool.gateway.map(|gateway| format!("via {gateway}")));
    }
    words.extend(network.dns.iter().map(|server| format!("dns {server}")));
    words.extend(network.search.iter().map(|domain| format!("search {domain}")));
    words.join(" ")
}

/// A keyed digest, since it covers secrets.
fn cloud_init(input: &Input, init: &CloudInit) -> String {
    let user_data = init.user_data.as_ref().map(|data| data.expose());
    let is_used =
        |name: &str| init.render && user_data.is_some_and(|d| d.contains(&format!("vars.{name}")));
    let vars = input.fleet.vars.iter().filter(|(name, _)| is_used(name));
    let whole = serde_json::json!([
        init.user,
        init.password.as_ref().map(Secret::expose),
        init.ssh_keys.iter().collect::<BTreeSet<_>>(),
        init.packages.iter().collect::<BTreeSet<_>>(),
        init.upgrade,
        user_data,
        init.storage.as_deref(),
        init.raw,
        init.render,
        vars.map(|(name, value)| (name, value.expose())).collect::<Vec<_>>(),
    ]);
    input.secrets.digest(&Secret::new(whole.to_string()))
}

fn probe(probe: &Probe) -> String {
    match probe {
        Probe::Started => "started".to_owned(),
        Probe::Agent => "agent".to_owned(),
        Probe::CloudInit => "cloud-init".to_owned(),
        Probe::Tcp(port) => format!("tcp {port}"),
        Probe::Http(url) => format!("http {url}"),
    }
}

/// `home` is the node the VM is on now.
pub fn changes<'a>(
    record: &GuestRecord,
    home: &str,
    old: &'a Asked,
    new: &'a Asked,
) -> Vec<Change<'a>> {
    if old == new {
        return Vec::new();
    }
    let same_image = old.get("image") == new.get("image");
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).map(String::as_str).collect();
    let change = |key: &'a str| {
        let (old, new) = (old.get(key).map(String::as_str), new.get(key).map(String::as_str));
        let has_address = |ip: &str| record.recipe.addresses().any(|held| held == ip);
        let effect = match key {
            _ if old == new => return None,
            IMAGE_CONTENT if !same_image || old.is_none() || new.is_none() => return None,
            IMAGE_CONTENT | "cloud_init" => Effect::NewVmsOnly,
            "protect" | "after" | "ready" | "ready.timeout" | "stop_timeout" | "nodes"
            | "spread" | "apart_from" | "group" | "index" => Effect::Amend,
            // Dropping a pin, or pinning what a VM already has, asks nothing of it.
            "vmid" if new.is_none_or(|vmid| vmid == record.vmid.to_string()) => Effect::Amend,
            "node" if new.is_none_or(|node| node == home) => Effect::Amend,
            "ip" if new.is_none_or(|ips| ips.split(", ").all(has_address)) => Effect::Amend,
            _ => Effect::Rebuild,
        };
        Some(Change { key, old, new, effect })
    };
    let mut changes: Vec<_> = keys.into_iter().filter_map(change).collect();
    // Going from an image to a template is one change, told by the key that is now written.
    changes.retain(|change| !matches!((change.key, change.new), ("image" | "template", None)));
    changes
}

/// Where a key was written, or else the VM's group.
pub fn place<'a>(key: &str, group: &'a Group, vm: &'a Vm) -> &'a Place {
    let spec = &*vm.spec;
    let (stem, rest) = key.split_once('.').unwrap_or((key, ""));
    let place = match stem {
        "cluster" => spec.place_of(group.cluster.as_ref()),
        "image" | "template" | IMAGE_CONTENT => &spec.source.place,
        "clone" => &spec.clone.place,
        "cores" => spec.place_of(spec.cores.as_ref()),
        "sockets" => spec.place_of(spec.sockets.as_ref()),
        "cpu" => spec.place_of(spec.cpu.as_ref()),
        "memory" => spec.place_of(spec.memory.as_ref()),
        "bios" => spec.place_of(spec.bios.as_ref()),
        "machine" => spec.place_of(spec.machine.as_ref()),
        "disk" => spec.place_of(spec.disk.as_ref()),
        "storage" => spec.place_of(spec.storage.as_ref()),
        "disk_options" => spec.place_of(spec.disk_options.as_ref()),
        "data_disks" => spec.place_of(spec.data_disks.first()),
        "networks" => spec.place_of(spec.networks.iter().flatten().next()),
        "pci" => spec.place_of(spec.pci.first()),
        "cloud_init" => spec.place_of(spec.cloud_init.as_ref()),
        "pool" => spec.place_of(spec.pool.as_ref()),
        "ha" => spec.place_of(spec.ha.as_ref()),
        "options" => spec.place_of(spec.options.get(rest)),
        "vmid" => spec.place_of(vm.vmid.as_ref()),
        "node" => spec.place_of(vm.node.as_ref()),
        "ip" => spec.place_of(vm.ips.first()),
        "mac" => spec.place_of(vm.mac.as_ref()),
        _ => &spec.place.place,
    };
    if place.path.is_empty() { &group.name.place } else { place }
}
