//! From merged layers to a `VmSpec`.

use std::sync::Arc;
use std::time::Duration;

use super::cloud_init::Scope;
use super::layer::{Pace, SpecLayer};
use super::reader::{Reader, Setting};
use super::{At, CloneMode, CloudInit, Place, ReplaceOn, Rollout, Source, VmSpec};

const READY_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const STOP_TIMEOUT: Duration = Duration::from_secs(3 * 60);
const REPLACE_ON: ReplaceOn = ReplaceOn { image: true, template: false, cloud_init: false };
const ROLLOUT: Rollout = Rollout { canary: 1, max_unavailable: 1 };

/// The layer's cloud-init settings, checked as a whole.
pub fn cloud_init(r: &mut Reader<'_>, layer: &SpecLayer, scope: &Scope) -> Option<At<CloudInit>> {
    layer.cloud_init.get().map(|init| init.with(init.finish(r, scope)))
}

pub fn build(
    r: &mut Reader<'_>,
    layer: &SpecLayer,
    cloud_init: Option<At<CloudInit>>,
    place: &Place,
) -> Option<Arc<VmSpec>> {
    let here = At { value: (), place: place.clone() };
    let source = match &layer.source {
        Setting::Is(source) => source.clone(),
        Setting::Bad => return None,
        _ if layer.adopted.get() == Some(&true) => here.with(Source::None),
        _ if layer.adopted.is_bad() => return None,
        Setting::Unset | Setting::Cleared => {
            let message = format!("{} has neither `image` nor `template`", place.path);
            r.error(place, message, "add one, here or under `defaults`");
            return None;
        }
    };
    let spec = fold(layer, source, cloud_init, here);
    check_drive_format(r, &spec);
    r.spend(place, weight(&spec))?;
    Some(Arc::new(spec))
}

impl VmSpec {
    /// That of a group which names nothing but its source.
    pub fn of_source(source: Source) -> Self {
        fold(&SpecLayer::default(), At::nowhere(source), None, At::nowhere(()))
    }
}

fn fold(
    layer: &SpecLayer,
    source: At<Source>,
    cloud_init: Option<At<CloudInit>>,
    here: At<()>,
) -> VmSpec {
    let ready = layer.ready.cloned().unwrap_or_default();
    let options = layer.options.get().into_iter().flatten();
    let with_defaults = [
        ("clone", layer.clone.is_bad()),
        ("cores", layer.cores.is_bad()),
        ("sockets", layer.sockets.is_bad()),
        ("memory", layer.memory.is_bad()),
        ("disk", layer.disk.is_bad()),
        ("storage", layer.storage.is_bad()),
        ("networks", layer.networks.is_bad()),
        ("adopted", layer.adopted.is_bad()),
    ];
    VmSpec {
        source,
        clone: layer.clone.cloned().unwrap_or_else(|| here.with(CloneMode::Auto)),
        cores: layer.cores.cloned(),
        sockets: layer.sockets.cloned(),
        cpu: layer.cpu.cloned(),
        memory: layer.memory.cloned(),
        bios: layer.bios.cloned(),
        machine: layer.machine.cloned(),
        disk: layer.disk.cloned(),
        storage: layer.storage.cloned(),
        disk_options: layer.disk_options.get().map(|options| options.with(options.finish())),
        data_disks: layer.data_disks.cloned().unwrap_or_default(),
        networks: layer.networks.cloned(),
        pci: layer.pci.cloned().unwrap_or_default(),
        nodes: layer.nodes.cloned(),
        cloud_init,
        start: layer.start.cloned().unwrap_or(true),
        onboot: layer.onboot.cloned(),
        tags: layer.tags.cloned().unwrap_or_default(),
        pool: layer.pool.cloned(),
        description: layer.description.cloned(),
        ha: layer.ha.cloned(),
        ready: ready.probe.into_option(),
        ready_timeout: ready.timeout.into_option().unwrap_or(READY_TIMEOUT),
        protect: layer.protect.cloned().unwrap_or(false),
        stop_timeout: layer.stop_timeout.cloned().unwrap_or(STOP_TIMEOUT),
        options: options.filter_map(|(key, value)| Some((key.clone(), value.cloned()?))).collect(),
        replace_on: layer.replace_on.cloned().unwrap_or(REPLACE_ON),
        rollout: match layer.rollout.get() {
            Some(Pace::All) => Rollout::ALL,
            Some(Pace::InTurn { canary, max_unavailable }) => Rollout {
                canary: canary.cloned().unwrap_or(ROLLOUT.canary),
                max_unavailable: max_unavailable.cloned().unwrap_or(ROLLOUT.max_unavailable),
            },
            None => ROLLOUT,
        },
        adopted: layer.adopted.cloned().unwrap_or(false),
        broken: with_defaults.into_iter().filter_map(|(key, bad)| bad.then_some(key)).collect(),
        place: here,
    }
}

/// Only the NoCloud format carries vendor data that cloud-init reads as YAML.
fn check_drive_format(r: &mut Reader<'_>, spec: &VmSpec) {
    let uses_vendor_data = spec.cloud_init.as_ref().is_some_and(|it| it.needs_snippet() && !it.raw);
    let format = spec.options.get("citype").filter(|format| format.value != "nocloud");
    if let Some(format) = format.filter(|_| uses_vendor_data) {
        let message =
            format!("with {}, `packages` and `user_data` miss the guest", format.place.path);
        r.error(&format.place, message, "use `nocloud`, or `mode: raw` in `cloud_init`");
    }
}

/// Roughly the memory it takes.
fn weight(spec: &VmSpec) -> usize {
    const ITEM: usize = 200;
    let init = spec.cloud_init.iter().flat_map(|init| init.ssh_keys.iter().chain(&init.packages));
    let options = spec.options.values().map(|option| &option.value);
    let singles = spec
        .description
        .iter()
        .chain([&spec.cpu, &spec.machine, &spec.pool].into_iter().flatten().map(|it| &it.value));
    let devices = spec.pci.iter().flat_map(|it| std::iter::once(&it.mapping).chain(&it.mdev));
    let texts = init.chain(options).chain(singles).chain(devices).chain(&spec.tags);
    let items = spec.data_disks.len()
        + spec.options.len()
        + spec.networks.as_ref().map_or(0, Vec::len)
        + spec.nodes.as_ref().map_or(0, |nodes| nodes.len());
    size_of::<VmSpec>() + items * ITEM + texts.map(|text| text.len() + 48).sum::<usize>()
}
