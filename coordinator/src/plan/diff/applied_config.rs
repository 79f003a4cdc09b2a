//! What the file asks of a VM, as canonical text by key.
//!
//! Records store this text, so no key or value may be reworded.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use drover_proto::pb;
use drover_proto::vm_settings::{Effect, Key};

use super::field::Field;
use crate::fleet::{CloneMode, CloudInit, DataDisk, Group, ImageOrigin, Network, Probe, Secret};
use crate::fleet::{Replicas, Replicate, Source, Spread, Vm, VmSpec};
use crate::plan::cluster::Cluster;
use crate::plan::guest_spec::firewall;
use crate::plan::model::{Input, count, join};
use crate::store::UrlKey;

pub type AppliedConfig = BTreeMap<String, String>;

pub const IMAGE_CREDENTIALS: &str = UrlKey::IMAGE.digest_key;
pub const IMAGE_CONTENT: &str = "image content";
/// In a record, the template version it was cloned from. From the file, every one the name matches.
pub const TEMPLATE_CONTENT: &str = "template content";

/// The entries that say what a VM's system disks are built from; see `update/source_changes.rs`.
pub fn source_entries() -> impl Iterator<Item = &'static str> {
    let keys = Key::ALL.iter().filter(|key| key.setting().effect == Effect::Replace);
    keys.map(|key| key.name()).chain([IMAGE_CREDENTIALS, IMAGE_CONTENT, TEMPLATE_CONTENT])
}

pub fn value_of(config: &AppliedConfig, key: Key) -> Option<&str> {
    config.get(key.name()).map(String::as_str)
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
    let mut put = |entry: &dyn Display, value: Option<String>| {
        let value = value.filter(|value| !value.is_empty());
        config.extend(value.map(|value| (entry.to_string(), value)));
    };
    for key in Key::ALL {
        put(key, canonical_text(*key, input, cluster, group, spec));
    }
    if let Some(pb::DiskOptions { discard, ssd, iothread, backup }) = spec.disk_options.as_deref() {
        for (part, on) in
            [("discard", discard), ("ssd", ssd), ("iothread", iothread), ("backup", backup)]
        {
            put(&Field::Part(Key::DiskOptions, part), on.map(|on| on.to_string()));
        }
    }
    let options = [
        (Key::DiskOptions, &spec.boot_disk_options.0),
        (Key::Ha, &spec.ha_options.0),
        (Key::Smbios, &spec.smbios),
    ];
    for (key, options) in options {
        options
            .iter()
            .for_each(|(name, value)| put(&Field::Part(key, name), Some(value.value.clone())));
    }
    if let Some(pb::Firewall { options, rules, .. }) = firewall(spec) {
        options
            .into_iter()
            .for_each(|(name, value)| put(&Field::Part(Key::Firewall, &name), Some(value)));
        for (rule, number) in rules.iter().zip(1..) {
            let line = rule.line(rule.nic.map(|nic| format!("net{nic}")).as_deref());
            put(
                &Field::Part(Key::Firewall, &format!("rule {number}")),
                Some(line.trim_end_matches(" # drover").to_owned()),
            );
        }
    }
    for (event, hooks) in &spec.hooks {
        put(
            &Field::Part(Key::Hooks, &event.to_string()),
            Some(join(hooks.iter().map(|it| &it.value), ", ")),
        );
    }
    for (option, value) in &spec.options {
        put(&Field::Part(Key::Options, option), Some(value.value.clone()));
    }
    put(&Field::Part(Key::Ready, "timeout"), Some(format!("{}s", spec.ready_timeout.as_secs())));
    put(&Field::Part(Key::Ha, "rules"), spec.ha_rules.then(|| true.to_string()));
    put(&"group", Some(group.name.to_string()));
    match &spec.source.value {
        Source::Image(image) => {
            let facts = input.image(image, cluster.name).and_then(|facts| facts.as_ref().ok());
            put(&IMAGE_CONTENT, facts.map(|facts| facts.key.to_string()));
            if let ImageOrigin::Url(url) = &image.origin.value {
                UrlKey::IMAGE.put(&mut config, url);
            }
        }
        Source::Template(named) => {
            // A backup's lock changes the digest for a while, and nothing else.
            let found = cluster.templates_named(named);
            let unlocked = found.iter().all(|template| template.lock.is_empty());
            put(&TEMPLATE_CONTENT, unlocked.then(|| set(found.into_iter().map(template_version))));
        }
        Source::None => {}
    }
    if let Some(Probe::Http(url)) = spec.ready.as_deref() {
        UrlKey::PROBE.put(&mut config, url);
    }
    config
}

/// Every key is named, so that a new one cannot be left out of the diff.
fn canonical_text(
    key: Key,
    input: &Input,
    cluster: &Cluster,
    group: &Group,
    spec: &VmSpec,
) -> Option<String> {
    Some(match key {
        Key::Plain(plain) => spec.plain(plain)?.0.to_string(),
        Key::Image if let Source::Image(image) = &*spec.source => image.origin.to_string(),
        Key::Template if let Source::Template(named) = &*spec.source => named.to_string(),
        Key::Image | Key::Template => return None,
        Key::Clone => Some(*spec.clone).filter(|mode| *mode != CloneMode::Auto)?.to_string(),
        Key::Memory => spec.memory.as_ref()?.exact(),
        Key::Disk => spec.disk.as_ref()?.exact(),
        Key::Storage => spec.storage.as_ref()?.to_string(),
        Key::DataDisks => join(spec.data_disks.iter().map(|disk| data_disk(disk)), ", "),
        Key::Networks => {
            format!("[{}]", join(spec.networks.as_ref()?.iter().map(|it| network(it)), ", "))
        }
        Key::Pci => join(spec.pci.iter().map(|device| pci_device(device)), ", "),
        Key::Nodes => set(spec.nodes.as_ref()?.iter().map(|name| name.as_str())),
        Key::CloudInit => cloud_init(input, spec.cloud_init.as_ref()?),
        Key::Start => (!spec.start).then_some(false)?.to_string(),
        Key::Tags => set(spec.tags.iter().map(|tag| tag.to_lowercase())),
        Key::Pool => spec.pool.as_ref()?.to_string(),
        Key::Description => spec.description.as_ref()?.trim_end().to_owned(),
        Key::Ha => spec.ha.as_deref().filter(|on| **on)?.to_string(),
        Key::Replicate => replicate(spec.replicate.as_ref()?),
        Key::Firewall => spec.firewall.as_ref().map(|_| true)?.to_string(),
        Key::Ready => probe(spec.ready.as_ref()?),
        Key::Protect => spec.protect.then_some(true)?.to_string(),
        Key::StopTimeout => format!("{}s", spec.stop_timeout.as_secs()),
        Key::Cluster => cluster.name.to_string(),
        Key::Spread => Some(*group.spread).filter(|it| *it != Spread::Even)?.to_string(),
        Key::ApartFrom => set(group.apart_from.iter().map(|name| name.as_str())),
        Key::After => set(group.after.iter().map(|name| name.as_str())),
        // Recorded part by part in `of_spec`, or VM by VM in `of_vm`.
        Key::DiskOptions
        | Key::Hooks
        | Key::Options
        | Key::Smbios
        | Key::Vmid
        | Key::Node
        | Key::Ip
        | Key::Mac => {
            return None;
        }
        // `Effect::None`.
        Key::Name
        | Key::Count
        | Key::Overrides
        | Key::ReplaceOn
        | Key::OnStorageChange
        | Key::Rollout
        | Key::Expires
        | Key::Adopted => {
            return None;
        }
    })
}

pub fn of_vm(of_spec: &AppliedConfig, vm: &Vm) -> AppliedConfig {
    let own = [
        ("index", Some(vm.index.to_string())),
        (Key::Vmid.name(), vm.vmid.as_deref().map(ToString::to_string)),
        (Key::Node.name(), vm.node.as_deref().map(ToString::to_string)),
        (Key::Mac.name(), vm.mac.as_ref().map(|_| join(vm.macs().map(|mac| &mac.value), ", "))),
        (Key::Ip.name(), (!vm.ips.is_empty()).then(|| set(vm.ips.iter().map(|ip| ip.value)))),
    ];
    let mut config = of_spec.clone();
    config.extend(own.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))));
    config
}

fn set<T: Ord + Display>(items: impl Iterator<Item = T>) -> String {
    join(items.collect::<BTreeSet<_>>(), ", ")
}

fn data_disk(disk: &DataDisk) -> String {
    let storage = disk.storage.as_deref().map(|id| format!(" on {id}")).unwrap_or_default();
    let keep = if disk.keep { " keep" } else { "" };
    let slot = disk.slot.as_deref().map(|slot| format!(" at {slot}")).unwrap_or_default();
    format!("{} {}{storage}{keep}{slot} {}", disk.name, disk.size.exact(), disk.options)
        .trim_end()
        .to_owned()
}

fn pci_device(device: &pb::PciDevice) -> String {
    join(
        [&device.mapping]
            .into_iter()
            .chain(&device.mdev)
            .chain(Some(&device.options).filter(|it| !it.is_empty())),
        " ",
    )
}

/// Only what reaches the VM: a network's name, `range` and `exclude` may change freely.
fn network(network: &Network) -> String {
    let mut words = vec![network.bridge.value.clone()];
    words.extend(network.vlan.map(|vlan| format!("vlan {vlan}")));
    words.extend(network.mtu.map(|mtu| format!("mtu {mtu}")));
    words.extend(network.firewall.map(|on| format!("firewall {on}")));
    words.extend(network.options.iter().map(|(name, value)| format!("{name}={}", value.value)));
    words.extend(network.mode4.map(|mode| format!("ipv4 {mode}")));
    words.extend(network.mode6.map(|mode| format!("ipv6 {mode}")));
    words.extend(network.default_route.as_deref().map(|on| format!("default_route {on}")));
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

fn replicate(Replicate { to, schedule, rate }: &Replicate) -> String {
    let to = match &**to {
        Replicas::Count(nodes) => count(*nodes as usize, "node"),
        Replicas::Nodes(named) => set(named.iter().map(|name| name.as_str())),
    };
    format!(
        "to {to} at {schedule}{}",
        rate.as_ref().map(|rate| format!(", up to {rate}M")).unwrap_or_default()
    )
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
