//! What `defaults`, one group or one override says, read once and then laid over the others.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use drover_proto::{ClusterName, GroupName, NodeName, Size, StorageId, Vmid, pb};

use super::cloud_init_layer::CloudInitLayer;
use super::hardware::{self, DiskOptions, Options};
use super::images::{self, Images};
use super::networks::{self, Networks};
use super::reader::{Field, Fields, Reader, Setting};
use super::text::quoted;
use super::values::{self, Checked, bad, boolean, keyword, number};
use super::{At, CloneMode, DataDisk, Network, Place, Probe, ReplaceOn, Source, Spread};
use super::{keys, limits};

/// The sections that groups refer to; `None` for one that was refused as a whole.
pub struct Catalog {
    pub images: Option<Images>,
    pub networks: Option<Networks>,
}

/// The keys that make up a `VmSpec`.
#[derive(Clone, Default)]
pub struct SpecLayer {
    pub source: Setting<At<Source>>,
    pub clone: Setting<At<CloneMode>>,
    pub cores: Setting<At<u32>>,
    pub sockets: Setting<At<u32>>,
    pub cpu: Setting<At<String>>,
    pub memory: Setting<At<Size>>,
    pub bios: Setting<At<String>>,
    pub machine: Setting<At<String>>,
    pub disk: Setting<At<Size>>,
    pub storage: Setting<At<StorageId>>,
    pub disk_options: Setting<At<DiskOptions>>,
    pub data_disks: Setting<Vec<At<DataDisk>>>,
    pub networks: Setting<Vec<At<Arc<Network>>>>,
    pub pci: Setting<Vec<At<pb::PciDevice>>>,
    pub nodes: Setting<At<Vec<At<NodeName>>>>,
    pub cloud_init: Setting<At<CloudInitLayer>>,
    pub start: Setting<bool>,
    pub onboot: Setting<bool>,
    pub tags: Setting<Vec<String>>,
    pub pool: Setting<At<String>>,
    pub description: Setting<String>,
    pub ha: Setting<At<bool>>,
    pub ready: Setting<Ready>,
    pub protect: Setting<bool>,
    pub stop_timeout: Setting<Duration>,
    pub options: Setting<Options>,
    pub replace_on: Setting<ReplaceOn>,
    pub rollout: Setting<Pace>,
    pub adopted: Setting<bool>,
}

/// What one layer says of `rollout`.
#[derive(Clone)]
pub enum Pace {
    All,
    InTurn { canary: Setting<u32>, max_unavailable: Setting<u32> },
}

impl Pace {
    fn over(&self, lower: &Self) -> Self {
        match (self, lower) {
            (
                Self::InTurn { canary, max_unavailable },
                Self::InTurn { canary: first, max_unavailable: most },
            ) => Self::InTurn {
                canary: canary.over(first),
                max_unavailable: max_unavailable.over(most),
            },
            _ => self.clone(),
        }
    }
}

#[derive(Clone, Default)]
pub struct Ready {
    pub probe: Setting<At<Probe>>,
    pub timeout: Setting<Duration>,
}

/// `defaults`, or a group.
#[derive(Default)]
pub struct GroupLayer {
    pub spec: SpecLayer,
    pub name: Setting<At<String>>,
    pub vmid: Setting<At<Vmid>>,
    pub count: Setting<At<u32>>,
    pub cluster: Setting<At<ClusterName>>,
    pub spread: Setting<At<Spread>>,
    pub apart_from: Setting<Vec<At<GroupName>>>,
    pub after: Setting<Vec<At<GroupName>>>,
    pub overrides: Setting<BTreeMap<String, Override>>,
}

#[derive(Clone, Default)]
pub struct Override {
    pub place: Place,
    /// Unset when the VM can share its group's spec.
    pub spec: Option<Rc<SpecLayer>>,
    pub name: Setting<At<String>>,
    pub vmid: Setting<At<Vmid>>,
    pub node: Setting<At<NodeName>>,
    pub ips: Setting<Vec<At<IpAddr>>>,
    pub mac: Setting<At<String>>,
}

fn pattern(text: &str) -> Checked<String> {
    if text.len() > 253 {
        Err(bad("is too long for a name", "shorten it"))
    } else {
        Ok(text.into())
    }
}

impl GroupLayer {
    pub fn read(r: &mut Reader<'_>, field: &Field<'_>, catalog: &Catalog) -> Option<Self> {
        let f = r.map(field, &[keys::VM, keys::GROUP_ONLY].concat())?;
        let spreads = [("even", Spread::Even), ("node", Spread::Node)];
        let groups = |r: &mut Reader<'_>, it: &Field<'_>| {
            let names = r.items(it, limits::GROUPS, |r, it| r.value(it, values::name))?;
            Some(names.into_iter().flatten().collect())
        };
        Some(Self {
            spec: SpecLayer::read(r, &f, catalog),
            name: f.setting("name", |it| r.value(it, pattern)),
            vmid: f.setting("vmid", |it| r.value(it, values::vmid)),
            count: f.setting("count", |it| r.value(it, number(0..=limits::VMS))),
            cluster: f.setting("cluster", |it| r.value(it, values::name)),
            spread: f.setting("spread", |it| r.value(it, keyword(&spreads))),
            apart_from: f.setting("apart_from", |it| groups(r, it)),
            after: f.setting("after", |it| groups(r, it)),
            overrides: f.setting("overrides", |it| {
                let entries = r.entries(it)?;
                if entries.len() > limits::VMS as usize {
                    let hint = format!("a fleet has at most {} VMs", limits::VMS);
                    return r.refuse(
                        it,
                        format!("{} has {} entries", it.path, entries.len()),
                        hint,
                    );
                }
                let read =
                    |(name, it): (&str, _)| Some((name.into(), Override::read(r, &it, catalog)?));
                Some(entries.into_iter().filter_map(read).collect())
            }),
        })
    }

    /// Stands in for a `defaults` that could not be read, so that no group is blamed for what it lacks.
    pub fn unreadable() -> Self {
        let spec = SpecLayer { source: Setting::Bad, ..Default::default() };
        Self { spec, ..Default::default() }
    }
}

impl Override {
    fn read(r: &mut Reader<'_>, field: &Field<'_>, catalog: &Catalog) -> Option<Self> {
        let place = r.key_place(field);
        let f = r.map(field, &[keys::VM, keys::OVERRIDE_ONLY].concat())?;
        let has_spec =
            keys::VM.iter().any(|key| !["name", "vmid"].contains(key) && f.get(key).is_some());
        r.spend(&place, size_of::<Self>() + if has_spec { size_of::<SpecLayer>() } else { 0 })?;
        Some(Self {
            place,
            spec: has_spec.then(|| Rc::new(SpecLayer::read(r, &f, catalog))),
            name: f.setting("name", |it| r.value(it, pattern)),
            vmid: f.setting("vmid", |it| r.value(it, values::vmid)),
            node: f.setting("node", |it| r.value(it, values::name)),
            ips: f.setting("ip", |it| r.list(it, 64, |r, it| r.value(it, values::address))),
            mac: f.setting("mac", |it| r.value(it, values::mac)),
        })
    }

    pub fn over(&self, lower: &Self) -> Self {
        let spec = match (&self.spec, &lower.spec) {
            (Some(upper), Some(lower)) => Some(Rc::new(upper.over(lower))),
            (upper, lower) => upper.clone().or_else(|| lower.clone()),
        };
        Self {
            place: self.place.clone(),
            spec,
            name: self.name.over(&lower.name),
            vmid: self.vmid.over(&lower.vmid),
            node: self.node.over(&lower.node),
            ips: self.ips.over(&lower.ips),
            mac: self.mac.over(&lower.mac),
        }
    }
}

impl SpecLayer {
    fn read(r: &mut Reader<'_>, f: &Fields<'_>, catalog: &Catalog) -> Self {
        let clones =
            [("auto", CloneMode::Auto), ("linked", CloneMode::Linked), ("full", CloneMode::Full)];
        let firmware = ["seabios", "ovmf"].map(|name| (name, name.to_owned()));
        Self {
            source: source(r, f, catalog),
            clone: f.setting("clone", |it| r.value(it, keyword(&clones))),
            cores: f.setting("cores", |it| r.value(it, number(1..=4096))),
            sockets: f.setting("sockets", |it| r.value(it, number(1..=64))),
            cpu: f.setting("cpu", |it| hardware::cpu(r, it)),
            memory: f.setting("memory", |it| memory(r, it)),
            bios: f.setting("bios", |it| r.value(it, keyword(&firmware))),
            machine: f.setting("machine", |it| r.value(it, hardware::machine)),
            disk: f.setting("disk", |it| r.value(it, values::disk)),
            storage: f.setting("storage", |it| r.value(it, values::name)),
            disk_options: f.setting("disk_options", |it| DiskOptions::read(r, it)),
            data_disks: f.setting("data_disks", |it| hardware::data_disks(r, it)),
            networks: f.setting("networks", |it| networks::used(r, it, catalog.networks.as_ref())),
            pci: f.setting("pci", |it| hardware::pci(r, it)),
            nodes: f.setting("nodes", |it| nodes(r, it)),
            cloud_init: f.setting("cloud_init", |it| CloudInitLayer::read(r, it)),
            start: f.setting("start", |it| r.bare(it, boolean)),
            onboot: f.setting("onboot", |it| r.bare(it, boolean)),
            tags: f.setting("tags", |it| r.list(it, 256, |r, it| r.bare(it, values::tag))),
            pool: f.setting("pool", |it| r.value(it, values::pool)),
            description: f.setting("description", |it| r.bare(it, values::description)),
            ha: f.setting("ha", |it| r.value(it, boolean)),
            ready: f.setting("ready", |it| ready(r, it)),
            protect: f.setting("protect", |it| r.bare(it, boolean)),
            stop_timeout: f.setting("stop_timeout", |it| r.bare(it, values::duration)),
            options: f.setting("options", |it| hardware::options(r, it)),
            replace_on: f.setting("replace_on", |it| replace_on(r, it)),
            rollout: f.setting("rollout", |it| rollout(r, it)),
            adopted: f.setting("adopted", |it| r.bare(it, boolean)),
        }
    }

    /// Maps merge; lists and single values replace.
    pub fn over(&self, lower: &Self) -> Self {
        macro_rules! replacing {
            ($($key:ident)*; $($merged:tt)*) => { Self { $($key: self.$key.over(&lower.$key),)* $($merged)* } };
        }
        replacing! {
            source clone cores sockets cpu memory bios machine disk storage data_disks networks pci nodes
            start onboot tags pool description ha protect stop_timeout replace_on adopted;
            rollout: self.rollout.merged(&lower.rollout, Pace::over),
            disk_options: self.disk_options.merged(&lower.disk_options, |a, b| a.with(a.over(b))),
            cloud_init: self.cloud_init.merged(&lower.cloud_init, |a, b| a.with(a.over(b))),
            ready: self.ready.merged(&lower.ready, |upper, lower| Ready {
                probe: upper.probe.over(&lower.probe),
                timeout: upper.timeout.over(&lower.timeout),
            }),
            options: self.options.merged(&lower.options, |upper, lower| {
                lower.clone().into_iter().chain(upper.clone()).collect()
            }),
        }
    }
}

/// `image` and `template` are one setting, so that either replaces the other.
fn source(r: &mut Reader<'_>, f: &Fields<'_>, catalog: &Catalog) -> Setting<At<Source>> {
    let image = f.setting("image", |it| images::used(r, it, catalog.images.as_ref()));
    let template = f.setting("template", |it| r.value(it, images::template));
    if let [(_, first), (_, second)] = f.any_of(&["image", "template"]).as_slice() {
        let message = format!("both {} and {} are set", first.path, second.path);
        r.error(&r.key_place(second), message, "a VM comes from one or the other; remove one");
        return Setting::Bad;
    }
    match (image, template) {
        (Setting::Is(source), _) | (_, Setting::Is(source)) => Setting::Is(source),
        (Setting::Bad, _) | (_, Setting::Bad) => Setting::Bad,
        (image, template) => image.over(&template),
    }
}

fn memory(r: &mut Reader<'_>, field: &Field<'_>) -> Option<At<Size>> {
    let size = r.value(field, values::memory)?;
    if size.mib() <= 128 && field.node.text().is_some_and(values::is_digits) {
        let mib = size.mib();
        let message = format!("{} is {mib} MiB, as a bare number counts in MiB", field.path);
        r.warn(&size.place, message, format!("write {mib}G or {mib}M"));
    }
    Some(size)
}

fn nodes(r: &mut Reader<'_>, field: &Field<'_>) -> Option<At<Vec<At<NodeName>>>> {
    let nodes = r.list(field, 1000, |r, it| r.value(it, values::name))?;
    if nodes.is_empty() {
        let hint = "name at least one; to allow all, remove it or write `nodes: null`";
        return r.refuse(field, format!("{} allows no node", field.path), hint);
    }
    Some(r.at(field, nodes))
}

fn ready(r: &mut Reader<'_>, field: &Field<'_>) -> Option<Ready> {
    let words =
        [("started", Probe::Started), ("agent", Probe::Agent), ("cloud-init", Probe::CloudInit)];
    if field.node.text().is_some() {
        let hint = "use started, agent, cloud-init, `{tcp: PORT}` or `{http: URL}`";
        let probe = r.value(field, |text| keyword(&words)(text).map_err(|it| bad(it.why, hint)))?;
        return Some(Ready { probe: Setting::Is(probe), timeout: Setting::Unset });
    }
    let f = r.map(field, keys::READY)?;
    let timeout = f.setting("timeout", |it| r.bare(it, values::duration));
    let probe = match f.any_of(&["started", "agent", "cloud-init", "tcp", "http"]).as_slice() {
        [] => return Some(Ready { probe: Setting::Unset, timeout }),
        [("tcp", it)] => r.value(it, |text| {
            let port = text.parse().ok().filter(|port| *port > 0);
            port.map(Probe::Tcp).ok_or_else(|| bad("is not a port", "use a number from 1 to 65535"))
        }),
        [("http", it)] => r.value(it, http_probe),
        [(word, it)] => r.value(it, |text| match boolean(text)? {
            true => keyword(&words)(word),
            false => Err(bad("names no probe", "write the one to use, such as `ready: started`")),
        }),
        [(first, _), (second, it), ..] => {
            r.refuse(it, format!("{} has both `{first}` and `{second}`", field.path), "keep one")
        }
    };
    Some(Ready { probe: probe.map_or(Setting::Bad, Setting::Is), timeout })
}

fn http_probe(text: &str) -> Checked<Probe> {
    let example = text.replace("{ip}", "192.0.2.1");
    if example.contains(['{', '}']) {
        return Err(bad(
            "has an unknown placeholder",
            "only `{ip}` is filled in, with single braces",
        ));
    }
    values::url(&example).map(|_| Probe::Http(text.into()))
}

fn replace_on(r: &mut Reader<'_>, field: &Field<'_>) -> Option<ReplaceOn> {
    let causes = ["image", "template", "cloud_init"].map(|cause| (cause, cause));
    let listed = r.list(field, 16, |r, it| r.bare(it, keyword(&causes)))?;
    let [image, template, cloud_init] = causes.map(|(cause, _)| listed.contains(&cause));
    Some(ReplaceOn { image, template, cloud_init })
}

fn rollout(r: &mut Reader<'_>, field: &Field<'_>) -> Option<Pace> {
    if let Some(text) = field.node.text() {
        let message = format!("{} is {}, which is not a rollout", field.path, quoted(text));
        let hint = "write `all` or `{canary: 1, max_unavailable: 1}`";
        return if text.eq_ignore_ascii_case("all") {
            Some(Pace::All)
        } else {
            r.refuse(field, message, hint)
        };
    }
    let f = r.map(field, keys::ROLLOUT)?;
    Some(Pace::InTurn {
        canary: f.setting("canary", |it| r.bare(it, number(0..=limits::VMS))),
        max_unavailable: f.setting("max_unavailable", |it| r.bare(it, number(1..=limits::VMS))),
    })
}
