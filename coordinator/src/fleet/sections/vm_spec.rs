//! From merged layers to a `VmSpec`.

use std::collections::BTreeMap;
use std::sync::Arc;

use drover_proto::vm_settings::{Key, Plain, Value};

use super::availability::ReplicateLayer;
use super::firewall::{self, FirewallLayer};
use super::layers::SpecLayer;
use super::operating::{self, RolloutLayer};
use super::{hardware, networks, tuning};
use crate::fleet::cloud_init::needs_windows;
use crate::fleet::read::{Layered, Reader};
use crate::fleet::{CloudInit, Source, Span, Spanned, VmSpec};

pub fn build(
    r: &mut Reader,
    layer: &SpecLayer,
    cloud_init: Option<Spanned<CloudInit>>,
    place: &Span,
) -> Option<Arc<VmSpec>> {
    let here = Spanned { value: (), place: place.clone() };
    let source = match &layer.source {
        Layered::Set(source) => source.clone(),
        Layered::Invalid => return None,
        _ if layer.adopted.get() == Some(&true) => here.with(Source::None),
        _ if layer.adopted.is_invalid() => return None,
        Layered::Unset | Layered::Cleared => {
            let message = format!("{} has neither `image` nor `template`", place.path);
            r.error(place, message, "add one, here or under `defaults`");
            return None;
        }
    };
    let mut spec = with_defaults(layer, source, cloud_init, here);
    check_plain_options(r, &mut spec);
    check_adopted_slots(r, &spec);
    networks::check_default_routes(r, &spec);
    firewall::check_networks(r, &spec);
    check_drive_format(r, &spec);
    r.charge(place, estimated_bytes(&spec))?;
    Some(Arc::new(spec))
}

pub fn with_defaults(
    layer: &SpecLayer,
    source: Spanned<Source>,
    cloud_init: Option<Spanned<CloudInit>>,
    here: Spanned<()>,
) -> VmSpec {
    let ready = layer.ready.cloned().unwrap_or_default();
    let options = layer.options.get().into_iter().flatten();
    let defaults = VmSpec::of_source(Source::None);
    // Only the keys whose defaults could cause further errors. Any of them hides a lack of room.
    let is_invalid = |key| layer.plain.get(&key).is_some_and(Layered::is_invalid);
    let checked = [
        (Key::Clone, layer.clone.is_invalid()),
        (Key::Plain(Plain::Cores), is_invalid(Plain::Cores)),
        (Key::Plain(Plain::Sockets), is_invalid(Plain::Sockets)),
        (Key::Memory, layer.memory.is_invalid()),
        (Key::Disk, layer.disk.is_invalid()),
        (Key::Storage, layer.storage.is_invalid()),
        (Key::Networks, layer.networks.is_invalid()),
        (Key::Adopted, layer.adopted.is_invalid()),
    ];
    let (flags, boot_disk_options) =
        layer.disk_options.get().map(|it| hardware::finish_disk_options(it)).unwrap_or_default();
    let mut plain = layer.plain.iter().filter_map(|(key, it)| Some((*key, it.cloned()?))).collect();
    VmSpec {
        source,
        clone: layer.clone.cloned().unwrap_or_else(|| here.with(*defaults.clone)),
        cores: take(&mut plain, Plain::Cores),
        sockets: take(&mut plain, Plain::Sockets),
        cpu: take(&mut plain, Plain::Cpu),
        bios: take(&mut plain, Plain::Bios),
        machine: take(&mut plain, Plain::Machine),
        onboot: take(&mut plain, Plain::Onboot).map(|it| it.value),
        other_plain: plain,
        memory: layer.memory.cloned(),
        disk: layer.disk.cloned(),
        storage: layer.storage.cloned(),
        disk_options: layer.disk_options.get().map(|options| options.with(flags)),
        data_disks: layer
            .data_disks
            .get()
            .into_iter()
            .flatten()
            .map(|it| it.finish(flags, &boot_disk_options))
            .collect(),
        boot_disk_options,
        smbios: layer.smbios.get().map(|fields| tuning::finish(fields).0).unwrap_or_default(),
        firewall: layer.firewall.get().and_then(FirewallLayer::finish),
        replicate: layer.replicate.get().and_then(ReplicateLayer::finish),
        networks: layer.networks.cloned(),
        pci: layer.pci.cloned().unwrap_or_default(),
        nodes: layer.nodes.cloned(),
        cloud_init,
        start: layer.start.cloned().unwrap_or(defaults.start),
        tags: layer.tags.cloned().unwrap_or_default(),
        pool: layer.pool.cloned(),
        description: layer.description.cloned(),
        ha: layer.ha.get().map(|ha| ha.with(ha.on)),
        ha_rules: layer.ha.get().is_some_and(|ha| ha.rules.get() == Some(&true)),
        ha_options: layer.ha.get().map(|ha| tuning::finish(&ha.options)).unwrap_or_default(),
        ready: ready.probe.into_option(),
        ready_timeout: ready.timeout.into_option().unwrap_or(defaults.ready_timeout),
        protect: layer.protect.cloned().unwrap_or(false),
        stop_timeout: layer.stop_timeout.cloned().unwrap_or(defaults.stop_timeout),
        options: options.filter_map(|(key, value)| Some((key.clone(), value.cloned()?))).collect(),
        replace_on: layer.replace_on.cloned().unwrap_or(defaults.replace_on),
        on_storage_change: layer.on_storage_change.cloned().unwrap_or(defaults.on_storage_change),
        rollout: layer.rollout.get().map_or(defaults.rollout, RolloutLayer::finish),
        hooks: layer.hooks.get().map(operating::finish_hooks).unwrap_or_default(),
        expires: layer.expires.cloned(),
        adopted: layer.adopted.cloned().unwrap_or(false),
        broken: checked.iter().filter(|(_, invalid)| *invalid).map(|(key, _)| key.name()).collect(),
        place: here,
        bakes: None,
    }
}

fn take<T: TryFrom<Value>>(
    plain: &mut BTreeMap<Plain, Spanned<Value>>,
    key: Plain,
) -> Option<Spanned<T>> {
    let Spanned { value, place } = plain.remove(&key)?;
    Some(Spanned { value: value.try_into().ok()?, place })
}

/// A disk that is known only by its slot could not be told from its successor in a replace.
fn check_adopted_slots(r: &mut Reader, spec: &VmSpec) {
    let erasable = spec.data_disks.iter().filter(|disk| spec.adopted && !disk.keep);
    for slot in erasable.filter_map(|disk| disk.slot.as_ref()) {
        let message = format!(
            "{} names a disk that drover did not make, so it needs `keep: true`",
            slot.place.path
        );
        r.error(&slot.place, message, "add that; to erase the disk, take it out of `data_disks`");
    }
}

/// A plain setting may also be written under `options`, but not both ways at once.
fn check_plain_options(r: &mut Reader, spec: &mut VmSpec) {
    for (key, value) in &spec.other_plain {
        if let Some(option) = spec.options.remove(key.setting().name) {
            let message = format!("both {} and {} are set", value.place.path, option.place.path);
            r.error(&option.place, message, "keep one; `null` takes back an inherited value");
        }
    }
}

/// Only the NoCloud format carries vendor data that cloud-init reads as YAML. Windows needs none.
fn check_drive_format(r: &mut Reader, spec: &VmSpec) {
    let init = spec.cloud_init.as_ref().filter(|it| it.needs_snippet() && !it.raw);
    let Some((init, format)) = init.zip(spec.options.get("citype")) else { return };
    let needs_windows = needs_windows(init);
    let is_windows = spec.options.get("ostype").is_some_and(|os| os.starts_with('w'));
    let (lost, hint) = match format.as_str() {
        "configdrive2" if needs_windows || is_windows => return,
        _ if needs_windows => ("a Windows script misses", "use `configdrive2`"),
        "nocloud" => return,
        _ => (
            "`packages` and `user_data` miss",
            "use `nocloud`, or `mode: raw` in `cloud_init`; for Windows, use `configdrive2` and set \
             `ostype` too",
        ),
    };
    r.error(&format.place, format!("with {}, {lost} the guest", format.place.path), hint);
}

fn estimated_bytes(spec: &VmSpec) -> usize {
    const ITEM: usize = 200;
    let init = spec.cloud_init.iter().flat_map(|init| init.ssh_keys.iter().chain(&init.packages));
    let options = spec.options.values().map(|option| &option.value);
    let singles = [&spec.cpu, &spec.machine, &spec.pool].into_iter().flatten().map(|it| &it.value);
    let devices = spec.pci.iter().flat_map(|it| std::iter::once(&it.mapping).chain(&it.mdev));
    let texts = init.chain(options).chain(singles).chain(devices);
    let texts = texts.chain(&spec.description).chain(&spec.tags);
    let items = spec.data_disks.len()
        + spec.options.len()
        + spec.other_plain.len()
        + spec.hooks.values().map(Vec::len).sum::<usize>()
        + spec.firewall.as_ref().map_or(0, |it| it.groups.len() + 4 * it.rules.len())
        + spec.data_disks.iter().map(|disk| disk.options.0.len()).sum::<usize>()
        + spec.smbios.values().map(|text| 1 + text.len() / ITEM).sum::<usize>()
        + spec.networks.as_ref().map_or(0, Vec::len)
        + spec.nodes.as_ref().map_or(0, |nodes| nodes.len());
    size_of::<VmSpec>() + items * ITEM + texts.map(|text| text.len() + 48).sum::<usize>()
}
