//! What the file asks of a VM, as canonical text by key, and how two such configs differ.
//!
//! Records store this text, so no key or value may be reworded.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb;

use crate::fleet::{CloneMode, CloudInit, Group, ImageOrigin, Network, Probe, Secret};
use crate::fleet::{Source, Span, Spanned, Spread, TemplateRef, Vm, VmSpec};
use crate::plan::cluster::Cluster;
use crate::plan::model::{Input, join};
use crate::store::UrlKey;

pub type AppliedConfig = BTreeMap<String, String>;

pub const IMAGE_CREDENTIALS: &str = UrlKey::IMAGE.digest_key;
/// Stands for a URL that differs from the one before only in what is not shown.
pub const OTHER_CREDENTIALS: &str = "(other credentials or query)";
pub const IMAGE_CONTENT: &str = "image content";
/// In a record, the template version it was cloned from. From the file, every one the name matches.
pub const TEMPLATE_CONTENT: &str = "template content";

/// The keys that decide what a VM's system disks are built from; see `update/source_changes.rs`.
pub const SOURCE_KEYS: [&str; 8] = [
    "image",
    IMAGE_CREDENTIALS,
    IMAGE_CONTENT,
    "template",
    TEMPLATE_CONTENT,
    "cloud_init",
    "storage",
    "clone",
];

#[derive(Clone, Copy)]
pub struct ConfigChange<'a> {
    pub key: &'a str,
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
}

fn template_version(template: &pb::Guest) -> String {
    format!("{}@{}", template.vmid, template.digest.chars().take(12).collect::<String>())
}

/// Records the exact template that a VM is cloned from.
pub fn set_template(config: &mut AppliedConfig, template: Option<&pb::Guest>) {
    config.remove(TEMPLATE_CONTENT);
    config.extend(template.map(|it| (TEMPLATE_CONTENT.to_owned(), template_version(it))));
}

/// The part that VMs with one spec have in common. A key at its default is left out.
pub fn of_spec(input: &Input, cluster: &Cluster, group: &Group, spec: &VmSpec) -> AppliedConfig {
    let mut config = AppliedConfig::new();
    let mut put = |key: &str, value: Option<String>| {
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            config.insert(key.to_owned(), value);
        }
    };
    fn text<T: ToString>(value: &Option<Spanned<T>>) -> Option<String> {
        value.as_deref().map(T::to_string)
    }
    let when = |holds: bool, value: &str| holds.then(|| value.to_owned());

    put("cluster", Some(cluster.name.to_string()));
    match &spec.source.value {
        Source::Image(image) => {
            put("image", Some(image.origin.to_string()));
            let facts = input.image(image, cluster.name);
            put(IMAGE_CONTENT, facts.and_then(|f| f.as_ref().ok()).map(|f| f.key.to_string()));
        }
        Source::Template(named) => {
            let written = match named {
                TemplateRef::Name(name) => name.clone(),
                TemplateRef::Vmid(vmid) => vmid.to_string(),
            };
            put("template", Some(written));
            // A backup's lock changes the digest for a while, and nothing else.
            let found = cluster.templates_named(named);
            let unlocked = found.iter().all(|template| template.lock.is_empty());
            put(TEMPLATE_CONTENT, unlocked.then(|| set(found.into_iter().map(template_version))));
        }
        Source::None => {}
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
    if let Source::Image(image) = &spec.source.value
        && let ImageOrigin::Url(url) = &image.origin.value
    {
        UrlKey::IMAGE.put(&mut config, url);
    }
    if let Some(Probe::Http(url)) = spec.ready.as_deref() {
        UrlKey::PROBE.put(&mut config, url);
    }
    config
}

pub fn of_vm(of_spec: &AppliedConfig, vm: &Vm) -> AppliedConfig {
    let own = [
        ("index", Some(vm.index.to_string())),
        ("vmid", vm.vmid.as_deref().map(ToString::to_string)),
        ("node", vm.node.as_deref().map(ToString::to_string)),
        ("mac", vm.mac.as_deref().cloned()),
        ("ip", (!vm.ips.is_empty()).then(|| set(vm.ips.iter().map(|ip| ip.value)))),
    ];
    let mut config = of_spec.clone();
    config.extend(own.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
    config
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

/// The keys that differ, except those of `SOURCE_KEYS`.
pub fn config_changes<'a>(old: &'a AppliedConfig, new: &'a AppliedConfig) -> Vec<ConfigChange<'a>> {
    if old == new {
        return Vec::new();
    }
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).map(String::as_str).collect();
    let change = |key: &'a str| {
        let values = |key| (old.get(key).map(String::as_str), new.get(key).map(String::as_str));
        let (old, new) = values(key);
        if key == UrlKey::PROBE.digest_key {
            let (key, (was, is)) = (UrlKey::PROBE.key, values(UrlKey::PROBE.key));
            let change = ConfigChange { key, old: was, new: Some(OTHER_CREDENTIALS) };
            return (old != new && was == is).then_some(change);
        }
        // The order of an option's properties means nothing.
        let parts = |value: Option<&'a str>| value.map(|v| v.split(',').collect::<BTreeSet<_>>());
        let same = old == new || (key.starts_with("options.") && parts(old) == parts(new));
        (!same && !SOURCE_KEYS.contains(&key)).then_some(ConfigChange { key, old, new })
    };
    keys.into_iter().filter_map(change).collect()
}

/// Where the file sets a key, or else where it names the VM's group.
pub fn span_of<'a>(key: &str, group: &'a Group, vm: &'a Vm) -> &'a Span {
    let spec = &*vm.spec;
    let (stem, rest) = key.split_once('.').unwrap_or((key, ""));
    let place = match stem {
        "cluster" => spec.place_of(group.cluster.as_ref()),
        "image" | "template" => &spec.source.place,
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
