//! A layer is `defaults`, one group or one override. Each is read once, and then laid over the others.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use drover_proto::vm_settings::{Key, Level, Plain, Value};
use drover_proto::{ClusterName, GroupName, NodeName, Size, StorageId, Vmid, pb};

use super::availability::{HaLayer, ReplicateLayer};
use super::cloud_init::CloudInitLayer;
use super::firewall::FirewallLayer;
use super::hardware::{self, DiskLayer, Smbios};
use super::images::{self, Images};
use super::networks::{self, Networks};
use super::operating::{self, Count, HooksLayer, RolloutLayer};
use super::options::{self, QmOptions};
use super::plain_settings;
use super::tuning::{self, OptionsLayer};
use crate::fleet::cloud_init::Scope;
use crate::fleet::read::values::{self, Checked, boolean, invalid};
use crate::fleet::read::{Field, Fields, Layered, Reader, references};
use crate::fleet::{CloneMode, CloudInit, Network, OnStorageChange, Probe, ReplaceOn, Source};
use crate::fleet::{Span, Spanned, Spread, TemplateRef, known_keys, limits};

/// The sections that groups refer to; `None` for one that was refused as a whole.
pub struct Definitions {
    pub images: Option<Images>,
    pub networks: Option<Networks>,
}

/// The keys that make up a `VmSpec`.
#[derive(Clone, Default)]
pub struct SpecLayer {
    /// Those that the layer mentions.
    pub plain: BTreeMap<Plain, Layered<Spanned<Value>>>,
    pub source: Layered<Spanned<Source>>,
    pub clone: Layered<Spanned<CloneMode>>,
    pub memory: Layered<Spanned<Size>>,
    pub disk: Layered<Spanned<Size>>,
    pub storage: Layered<Spanned<StorageId>>,
    pub disk_options: Layered<Spanned<OptionsLayer>>,
    pub data_disks: Layered<Vec<DiskLayer>>,
    pub networks: Layered<Vec<Spanned<Arc<Network>>>>,
    pub pci: Layered<Vec<Spanned<pb::PciDevice>>>,
    pub nodes: Layered<Spanned<Vec<Spanned<NodeName>>>>,
    pub cloud_init: Layered<Spanned<CloudInitLayer>>,
    pub start: Layered<bool>,
    pub tags: Layered<Vec<String>>,
    pub pool: Layered<Spanned<String>>,
    pub description: Layered<String>,
    pub ha: Layered<Spanned<HaLayer>>,
    pub replicate: Layered<Spanned<ReplicateLayer>>,
    pub firewall: Layered<Spanned<FirewallLayer>>,
    pub smbios: Layered<Smbios>,
    pub ready: Layered<Ready>,
    pub protect: Layered<bool>,
    pub stop_timeout: Layered<Duration>,
    pub options: Layered<QmOptions>,
    pub replace_on: Layered<ReplaceOn>,
    pub on_storage_change: Layered<OnStorageChange>,
    pub rollout: Layered<RolloutLayer>,
    pub hooks: Layered<HooksLayer>,
    pub expires: Layered<Spanned<u32>>,
    pub adopted: Layered<bool>,
}

#[derive(Clone, Default)]
pub struct Ready {
    pub probe: Layered<Spanned<Probe>>,
    pub timeout: Layered<Duration>,
}

pub type GroupList = Layered<Vec<Spanned<GroupName>>>;

/// `defaults`, or a group.
#[derive(Default)]
pub struct GroupLayer {
    pub spec: SpecLayer,
    pub name: Layered<Spanned<String>>,
    pub vmid: Layered<Spanned<Vmid>>,
    pub count: Layered<Spanned<Count>>,
    pub cluster: Layered<Spanned<ClusterName>>,
    pub spread: Layered<Spanned<Spread>>,
    pub apart_from: GroupList,
    pub after: GroupList,
    pub overrides: Layered<BTreeMap<String, Override>>,
}

#[derive(Clone, Default)]
pub struct Override {
    pub place: Span,
    /// Unset when the VM can share its group's spec.
    pub spec: Option<Rc<SpecLayer>>,
    pub name: Layered<Spanned<String>>,
    pub vmid: Layered<Spanned<Vmid>>,
    pub node: Layered<Spanned<NodeName>>,
    pub ips: Layered<Vec<Spanned<IpAddr>>>,
    pub mac: Layered<Vec<Spanned<String>>>,
}

/// One of the key's words, as the variant of that name.
fn choice<T: std::str::FromStr>(r: &mut Reader, field: &Field) -> Option<Spanned<T>> {
    let word = r.word(field)?;
    Some(word.with(word.parse().ok()?))
}

fn name_pattern(text: &str) -> Checked<String> {
    if text.len() > 253 {
        Err(invalid("is too long for a name", "shorten it"))
    } else {
        Ok(text.into())
    }
}

impl GroupLayer {
    pub fn read(r: &mut Reader, field: &Field, defined: &Definitions) -> Option<Self> {
        let f = r.map(field, &known_keys::GROUP)?;
        let groups = |r: &mut Reader, it: &Field| {
            let names = r.items(it, limits::GROUPS, |r, it| r.value(it, values::name))?;
            Some(names.into_iter().flatten().collect())
        };
        Some(Self {
            spec: SpecLayer::read(r, &f, defined),
            name: f.read(Key::Name, |it| r.value(it, name_pattern)),
            vmid: f.read(Key::Vmid, |it| r.value(it, values::vmid)),
            count: f.read(Key::Count, |it| operating::count(r, it)),
            cluster: f.read(Key::Cluster, |it| r.value(it, values::name)),
            spread: f.read(Key::Spread, |it| choice(r, it)),
            apart_from: f.read(Key::ApartFrom, |it| groups(r, it)),
            after: f.read(Key::After, |it| groups(r, it)),
            overrides: f.read(Key::Overrides, |it| {
                let entries = r.entries(it)?;
                if entries.len() > limits::VMS as usize {
                    let hint = format!("a fleet has at most {} VMs", limits::VMS);
                    let message = format!("{} has {} entries", it.path, entries.len());
                    return r.refuse(it, message, hint);
                }
                let read =
                    |(name, it): (&str, _)| Some((name.into(), Override::read(r, &it, defined)?));
                Some(entries.into_iter().filter_map(read).collect())
            }),
        })
    }

    /// Stands in for a `defaults` that could not be read, so that no group is blamed for what it lacks.
    pub fn unreadable() -> Self {
        let spec = SpecLayer { source: Layered::Invalid, ..Default::default() };
        Self { spec, ..Default::default() }
    }
}

impl Override {
    fn read(r: &mut Reader, field: &Field, defined: &Definitions) -> Option<Self> {
        let place = r.key_span(field);
        let f = r.map(field, &known_keys::OVERRIDE)?;
        let is_of_spec = |key: &&Key| {
            key.setting().level == Level::Anywhere && ![Key::Name, Key::Vmid].contains(key)
        };
        let has_spec = Key::ALL.iter().filter(is_of_spec).any(|key| f.get(key.name()).is_some());
        r.charge(&place, size_of::<Self>() + if has_spec { size_of::<SpecLayer>() } else { 0 })?;
        Some(Self {
            place,
            spec: has_spec.then(|| Rc::new(SpecLayer::read(r, &f, defined))),
            name: f.read(Key::Name, |it| r.value(it, name_pattern)),
            vmid: f.read(Key::Vmid, |it| r.value(it, values::vmid)),
            node: f.read(Key::Node, |it| r.value(it, values::name)),
            ips: f.read(Key::Ip, |it| r.list(it, 64, |r, it| r.value(it, values::address))),
            mac: f.read(Key::Mac, |it| r.list(it, 32, |r, it| r.value(it, values::mac))),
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
    fn read(r: &mut Reader, f: &Fields, defined: &Definitions) -> Self {
        let plain = Plain::ALL
            .iter()
            .map(|key| (*key, f.read(Key::Plain(*key), |it| plain_settings::read(r, it, *key))));
        Self {
            plain: plain.filter(|(_, value)| !value.is_unset()).collect(),
            source: source(r, f, defined),
            clone: f.read(Key::Clone, |it| choice(r, it)),
            memory: f.read(Key::Memory, |it| memory(r, it)),
            disk: f.read(Key::Disk, |it| r.value(it, values::disk)),
            storage: f.read(Key::Storage, |it| r.value(it, values::name)),
            disk_options: f.read(Key::DiskOptions, |it| hardware::disk_options(r, it)),
            data_disks: f.read(Key::DataDisks, |it| hardware::data_disks(r, it)),
            networks: f.read(Key::Networks, |it| networks::used(r, it, defined.networks.as_ref())),
            pci: f.read(Key::Pci, |it| hardware::pci(r, it)),
            nodes: f.read(Key::Nodes, |it| nodes(r, it)),
            cloud_init: f.read(Key::CloudInit, |it| CloudInitLayer::read(r, it)),
            start: f.read(Key::Start, |it| r.unspanned(it, boolean)),
            tags: f.read(Key::Tags, |it| r.list(it, 256, |r, it| r.unspanned(it, values::tag))),
            pool: f.read(Key::Pool, |it| r.value(it, values::pool)),
            description: f.read(Key::Description, |it| r.unspanned(it, values::description)),
            ha: f.read(Key::Ha, |it| HaLayer::read(r, it)),
            replicate: f.read(Key::Replicate, |it| ReplicateLayer::read(r, it)),
            firewall: f.read(Key::Firewall, |it| FirewallLayer::read(r, it)),
            smbios: f.read(Key::Smbios, |it| hardware::smbios(r, it)),
            ready: f.read(Key::Ready, |it| ready(r, it)),
            protect: f.read(Key::Protect, |it| r.unspanned(it, boolean)),
            stop_timeout: f.read(Key::StopTimeout, |it| r.unspanned(it, values::duration)),
            options: f.read(Key::Options, |it| options::read(r, it)),
            replace_on: f.read(Key::ReplaceOn, |it| replace_on(r, it)),
            on_storage_change: f.read(Key::OnStorageChange, |it| Some(choice(r, it)?.value)),
            rollout: f.read(Key::Rollout, |it| RolloutLayer::read(r, it)),
            hooks: f.read(Key::Hooks, |it| operating::hooks(r, it)),
            expires: f.read(Key::Expires, |it| r.value(it, operating::expires)),
            adopted: f.read(Key::Adopted, |it| r.unspanned(it, boolean)),
        }
    }

    /// The cloud-init settings, checked as a whole.
    pub fn finish_cloud_init(&self, r: &mut Reader, scope: &Scope) -> Option<Spanned<CloudInit>> {
        self.cloud_init.get().map(|init| init.with(init.finish(r, scope)))
    }

    /// Maps merge; lists and single values replace.
    pub fn over(&self, lower: &Self) -> Self {
        macro_rules! replacing {
            ($($key:ident)*; $($merged:tt)*) => { Self { $($key: self.$key.over(&lower.$key),)* $($merged)* } };
        }
        replacing! {
            source clone memory disk storage data_disks networks pci nodes
            start tags pool description protect stop_timeout replace_on on_storage_change adopted expires;
            hooks: self.hooks.merged(&lower.hooks, |upper, lower| {
                lower.clone().into_iter().chain(upper.clone()).collect()
            }),
            plain: lower.plain.clone().into_iter().chain(self.plain.clone()).collect(),
            rollout: self.rollout.merged(&lower.rollout, RolloutLayer::over),
            disk_options: self.disk_options.merged(&lower.disk_options, |a, b| a.with(tuning::over(a, b))),
            smbios: self.smbios.merged(&lower.smbios, tuning::over),
            ha: self.ha.merged(&lower.ha, |a, b| a.with(a.over(b))),
            replicate: self.replicate.merged(&lower.replicate, |a, b| a.with(a.over(b))),
            firewall: self.firewall.merged(&lower.firewall, |a, b| a.with(a.over(b))),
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
fn source(r: &mut Reader, f: &Fields, defined: &Definitions) -> Layered<Spanned<Source>> {
    let image = f.read(Key::Image, |it| images::used(r, it, defined.images.as_ref()));
    let template = f.read(Key::Template, |it| template(r, it));
    if let [(_, first), (_, second)] = f.any_of(&["image", "template"]).as_slice() {
        let message = format!("both {} and {} are set", first.path, second.path);
        r.error(&r.key_span(second), message, "a VM comes from one or the other; remove one");
        return Layered::Invalid;
    }
    match (image, template) {
        (Layered::Set(source), _) | (_, Layered::Set(source)) => Layered::Set(source),
        (Layered::Invalid, _) | (_, Layered::Invalid) => Layered::Invalid,
        (image, template) => image.over(&template),
    }
}

fn template(r: &mut Reader, field: &Field) -> Option<Spanned<Source>> {
    if field.node.entries().is_empty() {
        return r.value(field, images::template);
    }
    let f = r.map(field, known_keys::TEMPLATE)?;
    let tags = r.required(field, &f, "tags", "[debian, stable]")?;
    let mut list = r.list(tags, 16, |r, it| Some(r.unspanned(it, values::tag)?.to_lowercase()))?;
    if list.is_empty() {
        return r.refuse(tags, format!("{} names no tag", tags.path), "name at least one");
    }
    list.sort();
    list.dedup();
    Some(r.spanned(tags, Source::Template(TemplateRef::Tags(list.join(";")))))
}

pub fn memory(r: &mut Reader, field: &Field) -> Option<Spanned<Size>> {
    let size = r.value(field, values::memory)?;
    if size.mib() <= 128 && field.node.text().is_some_and(values::is_digits) {
        let mib = size.mib();
        let message = format!("{} is {mib} MiB, as a bare number counts in MiB", field.path);
        r.warn(&size.place, message, format!("write {mib}G or {mib}M"));
    }
    Some(size)
}

fn nodes(r: &mut Reader, field: &Field) -> Option<Spanned<Vec<Spanned<NodeName>>>> {
    let nodes = r.list(field, 1000, |r, it| r.value(it, values::name))?;
    if nodes.is_empty() {
        let hint = "name at least one; to allow all, remove it or write `nodes: null`";
        return r.refuse(field, format!("{} allows no node", field.path), hint);
    }
    Some(r.spanned(field, nodes))
}

fn ready(r: &mut Reader, field: &Field) -> Option<Ready> {
    let probe_named = |word| match word {
        "started" => Probe::Started,
        "agent" => Probe::Agent,
        _ => Probe::CloudInit,
    };
    if field.node.text().is_some() {
        let hint = "use started, agent, cloud-init, `{tcp: PORT}` or `{http: URL}`";
        let probe = r.value(field, |text| {
            values::word(text, field.shape).map(probe_named).map_err(|it| invalid(it.why, hint))
        })?;
        return Some(Ready { probe: Layered::Set(probe), timeout: Layered::Unset });
    }
    let f = r.map(field, known_keys::READY)?;
    let timeout = f.read("timeout", |it| r.unspanned(it, values::duration));
    let probe = match f.any_of(&["started", "agent", "cloud-init", "tcp", "http"]).as_slice() {
        [] => return Some(Ready { probe: Layered::Unset, timeout }),
        [("tcp", it)] => r.value(it, |text| {
            let port = text.parse().ok().filter(|port| *port > 0);
            port.map(Probe::Tcp)
                .ok_or_else(|| invalid("is not a port", "use a number from 1 to 65535"))
        }),
        [("http", it)] => references::url(r, it, http_probe),
        [(word, it)] => r.value(it, |text| match boolean(text)? {
            true => Ok(probe_named(word)),
            false => {
                Err(invalid("names no probe", "write the one to use, such as `ready: started`"))
            }
        }),
        [(first, _), (second, it), ..] => {
            r.refuse(it, format!("{} has both `{first}` and `{second}`", field.path), "keep one")
        }
    };
    Some(Ready { probe: probe.map_or(Layered::Invalid, Layered::Set), timeout })
}

fn http_probe(text: &str) -> Checked<Probe> {
    let example = text.replace("{ip}", "192.0.2.1");
    if example.contains(['{', '}']) {
        let hint = "only `{ip}` is filled in, with single braces";
        return Err(invalid("has an unknown placeholder", hint));
    }
    values::url(&example).map(|_| Probe::Http(text.into()))
}

fn replace_on(r: &mut Reader, field: &Field) -> Option<ReplaceOn> {
    let listed = r.list(field, 16, |r, it| Some(r.word(it)?.value))?;
    let [image, template, cloud_init] =
        [Key::Image, Key::Template, Key::CloudInit].map(|key| listed.contains(&key.name()));
    Some(ReplaceOn { image, template, cloud_init })
}
