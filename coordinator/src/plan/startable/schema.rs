//! The values of a file that each node's own `qm` is asked about, since its release decides what it takes.

use std::collections::BTreeSet;

use drover_proto::pb;
use drover_proto::vm_settings::{Key, Plain};

use super::Finding;
use crate::fleet::{Fleet, Group, Span, VmSpec};
use crate::plan::cluster::Node;
use crate::plan::diff::Field;

/// So many distinct values are put to the nodes for one plan.
const MAX_OPTIONS: usize = 2000;

/// Each as `qm set` would get it, with the key and the place that it comes from.
fn values(spec: &VmSpec) -> Vec<(&str, String, Key, &Span)> {
    let options = spec
        .options
        .iter()
        .map(|(key, it)| (key.as_str(), it.value.clone(), Key::Options, &it.place));
    let plain = [Plain::Cpu, Plain::Machine, Plain::Vga].into_iter().filter_map(|plain| {
        let (value, place) = spec.plain(plain)?;
        Some((plain.setting().name, value.for_qm(), Key::Plain(plain), place))
    });
    // Only these two options of a device are younger than the oldest Proxmox that drover runs on.
    let nics =
        spec.networks.iter().flatten().filter_map(|network| network.options.get("host-tunnel"));
    let nics = nics
        .map(|it| ("net0", format!("virtio,host-tunnel={}", it.value), Key::Networks, &it.place));
    let devices = spec.pci.iter().filter(|device| device.options.contains("driver="));
    let devices = devices.map(|it| {
        ("hostpci0", format!("mapping={},{}", it.mapping, it.options), Key::Pci, &it.place)
    });
    options.chain(plain).chain(nics).chain(devices).collect()
}

pub fn options_to_try(fleet: &Fleet) -> Vec<pb::QmOption> {
    let specs = fleet.groups.iter().flat_map(Group::specs);
    let distinct = BTreeSet::from_iter(specs.flat_map(values).map(|(key, value, ..)| (key, value)));
    distinct
        .into_iter()
        .take(MAX_OPTIONS)
        .map(|(key, value)| pb::QmOption { key: key.into(), value })
        .collect()
}

pub fn refused_on<'a>(spec: &'a VmSpec, node: &Node) -> Vec<Finding<'a>> {
    let Some(host) = node.inventory.host.as_ref().filter(|host| !host.refused.is_empty()) else {
        return Vec::new();
    };
    let finding = |(name, value, key, place): (&str, String, Key, &'a Span)| {
        let is_it = |it: &pb::QmOption| it.key == name && it.value == value;
        let why = &host.refused.iter().find(|it| it.option.as_ref().is_some_and(is_it))?.why;
        let what =
            format!("Proxmox refuses `{name}: {}`", String::from_iter(value.chars().take(100)));
        Some(Finding {
            fields: vec![Field::Key(key)],
            place,
            what,
            hint: format!("it says: {why}; see `man qm` there"),
        })
    };
    values(spec).into_iter().filter_map(finding).collect()
}
