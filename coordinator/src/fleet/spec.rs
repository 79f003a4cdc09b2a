//! A fleet file, checked as far as it can be without a cluster, with `defaults` and `overrides` folded in.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use drover_proto::vm_settings::{Plain, Value};
use drover_proto::{
    ClusterName, FleetName, GroupName, ImageKey, NodeName, Size, StorageId, VmName, Vmid,
    VmidRange, WebUrl, pb,
};
use ipnet::IpNet;
use strum::{Display, EnumString};

use super::bake::Bake;
use super::firewall::Firewall;
use super::{Span, Spanned, placeholders};

/// Whether an entry of `packages` is QEMU's guest agent, in whatever version.
pub(crate) fn is_guest_agent(package: &str) -> bool {
    package.split(['=', '/', ':']).next() == Some("qemu-guest-agent")
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fleet {
    pub name: Spanned<FleetName>,
    pub vmids: Option<Spanned<VmidRange>>,
    /// For the bases and replicas this fleet needs; the coordinator has a default.
    pub base_vmids: Option<Spanned<VmidRange>>,
    pub vars: BTreeMap<String, Secret>,
    /// In the file's order. A key that had an error is left out of its group, so the rest is still checked.
    pub groups: Vec<Group>,
    /// The baked images that it uses, each after the one that it is baked from.
    pub bakes: Vec<Bake>,
    /// Groups too broken to check further. Their VMs must not be taken for removed.
    pub broken_groups: BTreeSet<String>,
    /// The file has errors, so a plan of it serves only to find more.
    pub flawed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: Spanned<GroupName>,
    /// Its own, or else the fleet's.
    pub cluster: Option<Spanned<ClusterName>>,
    /// Points at `count`, or at the group when it has none.
    pub count: Spanned<u32>,
    pub spread: Spanned<Spread>,
    pub apart_from: Vec<Spanned<GroupName>>,
    /// Free of cycles.
    pub after: Vec<Spanned<GroupName>>,
    /// What its VMs are without overrides; checked even when `count` is 0.
    pub spec: Arc<VmSpec>,
    /// With `bounds`, its least, until the coordinator has chosen the members from these and `spare`.
    pub vms: Vec<Vm>,
    pub bounds: Option<Bounds>,
    /// The further VMs that a group with `bounds` may have.
    pub spare: Vec<Vm>,
    /// An error may have cost it a key, so it says nothing reliable about VMs that exist.
    pub flawed: bool,
}

/// `count: {min, max}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub min: u32,
    pub max: u32,
}

/// In the order of a VM's life. The names are stored, and hooks are told them.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Display,
    EnumString,
    serde::Serialize,
    serde::Deserialize,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum HookEvent {
    AfterCreate,
    AfterReady,
    BeforeStop,
    BeforeDelete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Spread {
    Even,
    /// One per node, or an error.
    Node,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vm {
    /// Unique in the fleet.
    pub name: Spanned<VmName>,
    /// From 0.
    pub index: u32,
    /// Unique in its cluster as far as this file goes.
    pub vmid: Option<Spanned<Vmid>>,
    pub node: Option<Spanned<NodeName>>,
    /// Each lies in the subnet of one of its networks.
    pub ips: Vec<Spanned<IpAddr>>,
    /// Of the first NIC, in upper case with colons.
    pub mac: Option<Spanned<String>>,
    /// Of the NICs after the first. `macs` gives all.
    pub more_macs: Vec<Spanned<String>>,
    pub spec: Arc<VmSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VmSpec {
    /// The group or override, for errors about a key that is absent.
    pub place: Spanned<()>,
    pub source: Spanned<Source>,
    pub clone: Spanned<CloneMode>,
    pub cores: Option<Spanned<u32>>,
    pub sockets: Option<Spanned<u32>>,
    pub cpu: Option<Spanned<String>>,
    pub memory: Option<Spanned<Size>>,
    pub bios: Option<Spanned<String>>,
    pub machine: Option<Spanned<String>>,
    /// The plain settings that have no field of their own. `plain` reads both kinds.
    pub other_plain: BTreeMap<Plain, Spanned<Value>>,
    pub disk: Option<Spanned<Size>>,
    pub storage: Option<Spanned<StorageId>>,
    pub disk_options: Option<Spanned<pb::DiskOptions>>,
    /// The rest of the key `disk_options`.
    pub boot_disk_options: Options,
    pub data_disks: Vec<Spanned<DataDisk>>,
    /// Each points at its mention in the list.
    pub networks: Option<Vec<Spanned<Arc<Network>>>>,
    pub pci: Vec<Spanned<pb::PciDevice>>,
    pub nodes: Option<Spanned<Vec<Spanned<NodeName>>>>,
    pub cloud_init: Option<Spanned<CloudInit>>,
    pub start: bool,
    pub onboot: Option<bool>,
    pub tags: Vec<String>,
    pub pool: Option<Spanned<String>>,
    pub description: Option<String>,
    pub ha: Option<Spanned<bool>>,
    /// With `ha`: Proxmox's HA is told its placement rules.
    pub ha_rules: bool,
    /// With `ha`.
    pub ha_options: Options,
    pub replicate: Option<Spanned<Replicate>>,
    pub firewall: Option<Spanned<Arc<Firewall>>>,
    /// By field.
    pub smbios: BTreeMap<&'static str, Spanned<String>>,
    /// Unset leaves the choice to the planner, which knows the template.
    pub ready: Option<Spanned<Probe>>,
    pub ready_timeout: Duration,
    pub protect: bool,
    pub stop_timeout: Duration,
    /// Each is `Plain` or `ReachesHost` by `drover_proto::options::classify_on_node`.
    pub options: BTreeMap<String, Spanned<String>>,
    pub replace_on: ReplaceOn,
    pub on_storage_change: OnStorageChange,
    pub rollout: Rollout,
    /// An event without hooks is left out.
    pub hooks: BTreeMap<HookEvent, Vec<Spanned<String>>>,
    /// In seconds.
    pub expires: Option<Spanned<u32>>,
    /// The VM exists already, under its VMID, and its name is only drover's handle for it.
    pub adopted: bool,
    /// The key of the image that the VM exists to bake.
    pub bakes: Option<ImageKey>,
    /// Keys left out because of an error. The planner reports nothing that only their defaults would cause.
    pub broken: Vec<&'static str>,
}

/// Options from one table of `drover_proto::tuning`, each with its value as in a config.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options(pub BTreeMap<&'static str, Spanned<String>>);

impl Options {
    pub fn get(&self, name: &str) -> Option<&Spanned<String>> {
        self.0.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &Spanned<String>)> {
        self.0.iter().map(|(name, value)| (*name, value))
    }
}

/// As a property string.
impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.iter().map(|(name, value)| format!("{name}={}", value.value));
        f.write_str(&Vec::from_iter(pairs).join(","))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Replicate {
    pub to: Spanned<Replicas>,
    pub schedule: String,
    /// In MiB a second.
    pub rate: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Replicas {
    /// So many other nodes, of the planner's choice.
    Count(u32),
    Nodes(Vec<Spanned<NodeName>>),
}

/// What a changed `storage` does to a VM that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum OnStorageChange {
    Replace,
    Move,
}

/// Which changes replace a VM that exists. The others reach new VMs only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplaceOn {
    pub image: bool,
    pub template: bool,
    pub cloud_init: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Rollout {
    pub canary: u32,
    pub max_unavailable: u32,
    /// How long a VM must have been ready before the next goes down.
    #[serde(default)]
    pub pause_seconds: u32,
}

impl Default for Rollout {
    fn default() -> Self {
        Self { canary: 1, max_unavailable: 1, pause_seconds: 0 }
    }
}

impl Rollout {
    pub const ALL: Self = Self { canary: u32::MAX, max_unavailable: u32::MAX, pause_seconds: 0 };
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Image(Arc<Image>),
    Template(TemplateRef),
    /// Only for adopted VMs.
    None,
}

impl Source {
    /// Whether it was baked with the guest agent among its `packages`.
    pub fn has_guest_agent(&self) -> bool {
        matches!(self, Self::Image(it) if matches!(*it.origin, ImageOrigin::Baked(Baked { has_guest_agent: true, .. })))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// Its key under `images`, or else its file name.
    pub name: String,
    pub origin: Spanned<ImageOrigin>,
    pub checksum: Option<Spanned<ChecksumSpec>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ImageOrigin {
    Url(WebUrl),
    /// As the first file would write it; a key of `FleetSource.images`.
    File(String),
    Volume(String),
    /// By one of `Fleet::bakes`.
    Baked(Baked),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Baked {
    /// Its key under `images`.
    pub name: String,
    pub has_guest_agent: bool,
}

impl fmt::Display for ImageOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => url.fmt(f),
            Self::File(text) | Self::Volume(text) => f.write_str(text),
            Self::Baked(baked) => write!(f, "baked {}", baked.name),
        }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum ChecksumSpec {
    /// In lower-case hex.
    Sha256(String),
    Sha512(String),
    /// The URL of a list of checksums.
    List(String),
}

impl fmt::Debug for ChecksumSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sha256(hex) => write!(f, "Sha256({hex:?})"),
            Self::Sha512(hex) => write!(f, "Sha512({hex:?})"),
            Self::List(url) => write!(f, "List({:?})", WebUrl::from(url)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Display)]
pub enum TemplateRef {
    #[strum(to_string = "{0}")]
    Name(String),
    #[strum(to_string = "{0}")]
    Vmid(Vmid),
    /// In lower case and in order, joined by `;`.
    #[strum(to_string = "tagged {0}")]
    Tags(String),
}

impl TemplateRef {
    /// The reverse of `Display`.
    pub(crate) fn from_text(text: &str) -> Self {
        match text.strip_prefix("tagged ") {
            Some(tags) => Self::Tags(tags.into()),
            None => text.parse().map_or_else(|_| Self::Name(text.into()), Self::Vmid),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum CloneMode {
    Auto,
    Linked,
    Full,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DataDisk {
    pub name: String,
    pub size: Size,
    pub storage: Option<Spanned<StorageId>>,
    pub keep: bool,
    /// Its own, over those of `VmSpec::boot_disk_options` that every disk can have.
    pub options: Options,
    pub slot: Option<Spanned<String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub name: String,
    pub bridge: Spanned<String>,
    pub vlan: Option<u32>,
    pub mtu: Option<u32>,
    pub firewall: Option<bool>,
    pub options: Options,
    /// At most one per address family.
    pub pools: Vec<AddressPool>,
    /// As in `pb::Nic`.
    pub mode4: Option<&'static str>,
    pub mode6: Option<&'static str>,
    pub default_route: Option<Spanned<bool>>,
    pub dns: Vec<IpAddr>,
    pub search: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddressPool {
    pub subnet: Spanned<IpNet>,
    pub gateway: Option<IpAddr>,
    /// Inside the subnet. Without one, every VM must name its own `ip`.
    pub range: Option<Spanned<RangeInclusive<IpAddr>>>,
    pub exclude: Vec<RangeInclusive<IpAddr>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CloudInit {
    pub user: Option<String>,
    pub password: Option<Secret>,
    /// One valid public key each.
    pub ssh_keys: Vec<String>,
    pub packages: Vec<String>,
    pub upgrade: Option<bool>,
    pub user_data: Option<Spanned<Secret>>,
    pub storage: Option<Spanned<StorageId>>,
    pub raw: bool,
    pub render: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    Started,
    Agent,
    CloudInit,
    Tcp(u16),
    /// `{ip}` stands for the guest's address.
    Http(WebUrl),
}

/// Text that never shows in a plan, a record or a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<str>);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into().into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

impl CloudInit {
    pub fn needs_snippet(&self) -> bool {
        self.user_data.is_some() || !self.raw && !self.packages.is_empty()
    }

    /// Its documents are right for one VMID only.
    pub fn uses_vmid(&self) -> bool {
        let rendered = self.user_data.as_ref().filter(|_| self.render);
        rendered.is_some_and(|data| placeholders::uses(data.expose(), "vmid"))
    }

    pub fn installs_guest_agent(&self) -> bool {
        !self.raw && self.packages.iter().any(|it| is_guest_agent(it))
    }
}

impl Group {
    /// Its VMs, and the spare ones.
    pub(crate) fn possible_vms(&self) -> impl Iterator<Item = &Vm> {
        self.vms.iter().chain(&self.spare)
    }

    /// Makes those that pass the test its VMs, and the others spare.
    pub(crate) fn choose_vms(&mut self, is_member: impl Fn(&Vm) -> bool) {
        let mut all = std::mem::take(&mut self.vms);
        all.append(&mut self.spare);
        all.sort_by_key(|vm| vm.index);
        (self.vms, self.spare) = all.into_iter().partition(is_member);
        self.count.value = self.vms.len().try_into().unwrap_or(u32::MAX);
    }

    /// Its own spec, and that of each VM that has another.
    pub(crate) fn specs(&self) -> impl Iterator<Item = &VmSpec> {
        let own =
            self.possible_vms().map(|vm| &vm.spec).filter(|spec| !Arc::ptr_eq(spec, &self.spec));
        [&self.spec].into_iter().chain(own).map(Arc::as_ref)
    }
}

impl Vm {
    /// By NIC, from the first.
    pub fn macs(&self) -> impl Iterator<Item = &Spanned<String>> {
        self.mac.iter().flat_map(|first| [first].into_iter().chain(&self.more_macs))
    }
}

impl Fleet {
    /// Every use of an image, by a group, an override in it or a bake.
    pub fn images(&self) -> impl Iterator<Item = (&Group, &Arc<Image>)> {
        self.groups.iter().chain(self.bakes.iter().map(|bake| &bake.group)).flat_map(|group| {
            let overridden = group.possible_vms().map(|vm| &vm.spec);
            let overridden = overridden.filter(|spec| spec.source != group.spec.source);
            std::iter::once(&group.spec).chain(overridden).filter_map(move |spec| {
                match &spec.source.value {
                    Source::Image(image) => Some((group, image)),
                    Source::Template(_) | Source::None => None,
                }
            })
        })
    }

    /// The local image files, each once, by their path from the first file.
    pub fn local_images(&self) -> BTreeMap<&str, &Spanned<ImageOrigin>> {
        let files = self.images().filter_map(|(_, image)| match &image.origin.value {
            ImageOrigin::File(written) => Some((written.as_str(), &image.origin)),
            ImageOrigin::Url(_) | ImageOrigin::Volume(_) | ImageOrigin::Baked(_) => None,
        });
        files.collect()
    }

    /// Whether the `checksum` of a local image may be a SHA-512.
    pub fn needs_sha512(&self, written: &str) -> bool {
        self.images().any(|(_, image)| {
            matches!(&image.origin.value, ImageOrigin::File(file) if file == written)
                && !matches!(image.checksum.as_deref(), None | Some(ChecksumSpec::Sha256(_)))
        })
    }

    /// For `image bake`: leaves no group, and only the bakes that lead to that image, which comes last.
    pub(crate) fn keep_only_bake(&mut self, name: &str) {
        let is_named =
            |it: &&Bake| matches!(&*it.image.origin, ImageOrigin::Baked(it) if it.name == name);
        let source_of = |bake: &&Bake| self.bakes.iter().find(|it| it.image == bake.from);
        let chain = std::iter::successors(self.bakes.iter().find(is_named), source_of);
        (self.bakes, self.groups) = (chain.cloned().collect(), Vec::new());
        self.bakes.reverse();
    }
}

impl VmSpec {
    pub(crate) fn hook_names(&self) -> BTreeMap<HookEvent, Vec<String>> {
        let names = |hooks: &[Spanned<String>]| hooks.iter().map(|it| it.value.clone()).collect();
        self.hooks.iter().map(|(event, hooks)| (*event, names(hooks))).collect()
    }

    /// The defaults: the spec of a group that names nothing but its source.
    #[rustfmt::skip]
    pub fn of_source(source: Source) -> Self {
        Self {
            source: Spanned::nowhere(source),
            clone: Spanned::nowhere(CloneMode::Auto),
            start: true,
            ready_timeout: Duration::from_secs(10 * 60),
            stop_timeout: Duration::from_secs(3 * 60),
            replace_on: ReplaceOn { image: true, template: false, cloud_init: false },
            rollout: Rollout::default(),
            on_storage_change: OnStorageChange::Replace,
            place: Spanned::nowhere(()), cores: None, sockets: None, cpu: None, memory: None, bios: None,
            machine: None, other_plain: BTreeMap::new(), disk: None, storage: None, disk_options: None,
            data_disks: Vec::new(), networks: None, pci: Vec::new(), nodes: None, cloud_init: None,
            onboot: None, tags: Vec::new(), pool: None, description: None, ha: None, ha_rules: false, ready: None,
            protect: false, options: BTreeMap::new(), adopted: false, broken: Vec::new(),
            boot_disk_options: Options::default(), ha_options: Options::default(), replicate: None,
            firewall: None, smbios: BTreeMap::new(),
            hooks: BTreeMap::new(), expires: None, bakes: None,
        }
    }

    /// A plain setting, and where it was written.
    pub fn plain(&self, key: Plain) -> Option<(Value, &Span)> {
        fn of<T: Clone + Into<Value>>(field: Option<&Spanned<T>>) -> Option<(Value, &Span)> {
            field.map(|it| (it.value.clone().into(), &it.place))
        }
        match key {
            Plain::Cores => of(self.cores.as_ref()),
            Plain::Sockets => of(self.sockets.as_ref()),
            Plain::Cpu => of(self.cpu.as_ref()),
            Plain::Bios => of(self.bios.as_ref()),
            Plain::Machine => of(self.machine.as_ref()),
            Plain::Onboot => self.onboot.map(|on| (on.into(), &self.place.place)),
            _ => of(self.other_plain.get(&key)),
        }
    }

    pub fn is_broken(&self, keys: &[&str]) -> bool {
        self.broken.iter().any(|key| keys.contains(key))
    }

    /// Where a key was written, or else the group or override that lacks it.
    pub fn place_of<'a, T>(&'a self, key: Option<&'a Spanned<T>>) -> &'a Span {
        key.map_or(&self.place.place, |key| &key.place)
    }
}
