//! A fleet file, checked as far as it can be without a cluster, with `defaults` and `overrides` folded in.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use drover_proto::{
    ClusterName, FleetName, GroupName, NodeName, Size, StorageId, VmName, Vmid, VmidRange, WebUrl,
    pb,
};
use ipnet::IpNet;

use super::{At, Place};

#[derive(Clone, Debug, PartialEq)]
pub struct Fleet {
    pub name: At<FleetName>,
    pub vmids: Option<At<VmidRange>>,
    /// For the bases and replicas this fleet needs; the coordinator has a default.
    pub base_vmids: Option<At<VmidRange>>,
    pub vars: BTreeMap<String, Secret>,
    /// In the file's order. A key that had an error is left out of its group, so the rest is still checked.
    pub groups: Vec<Group>,
    /// Groups too broken to check further. Their VMs must not be taken for removed.
    pub broken_groups: BTreeSet<String>,
    /// The file has errors, so a plan of it serves only to find more.
    pub flawed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: At<GroupName>,
    /// Its own, or else the fleet's.
    pub cluster: Option<At<ClusterName>>,
    /// Points at `count`, or at the group when it has none.
    pub count: At<u32>,
    pub spread: At<Spread>,
    pub apart_from: Vec<At<GroupName>>,
    /// Free of cycles.
    pub after: Vec<At<GroupName>>,
    /// What its VMs are without overrides; checked even when `count` is 0.
    pub spec: Arc<VmSpec>,
    pub vms: Vec<Vm>,
    /// An error may have cost it a key, so it says nothing reliable about VMs that exist.
    pub flawed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    Even,
    /// One per node, or an error.
    Node,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vm {
    /// Unique in the fleet.
    pub name: At<VmName>,
    /// From 0.
    pub index: u32,
    /// Unique in its cluster as far as this file goes.
    pub vmid: Option<At<Vmid>>,
    pub node: Option<At<NodeName>>,
    /// Each lies in the subnet of one of its networks.
    pub ips: Vec<At<IpAddr>>,
    /// Of the first NIC, in upper case with colons.
    pub mac: Option<At<String>>,
    pub spec: Arc<VmSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct VmSpec {
    /// The group or override, for errors about a key that is absent.
    pub place: At<()>,
    pub source: At<Source>,
    pub clone: At<CloneMode>,
    pub cores: Option<At<u32>>,
    pub sockets: Option<At<u32>>,
    pub cpu: Option<At<String>>,
    pub memory: Option<At<Size>>,
    pub bios: Option<At<String>>,
    pub machine: Option<At<String>>,
    pub disk: Option<At<Size>>,
    pub storage: Option<At<StorageId>>,
    pub disk_options: Option<At<pb::DiskOptions>>,
    pub data_disks: Vec<At<DataDisk>>,
    /// Each points at its mention in the list.
    pub networks: Option<Vec<At<Arc<Network>>>>,
    pub pci: Vec<At<pb::PciDevice>>,
    pub nodes: Option<At<Vec<At<NodeName>>>>,
    pub cloud_init: Option<At<CloudInit>>,
    pub start: bool,
    pub onboot: Option<bool>,
    pub tags: Vec<String>,
    pub pool: Option<At<String>>,
    pub description: Option<String>,
    pub ha: Option<At<bool>>,
    /// Unset leaves the choice to the planner, which knows the template.
    pub ready: Option<At<Probe>>,
    pub ready_timeout: Duration,
    pub protect: bool,
    pub stop_timeout: Duration,
    /// Each is `Plain` or `ReachesHost` by `drover_proto::options::classify`.
    pub options: BTreeMap<String, At<String>>,
    pub replace_on: ReplaceOn,
    pub rollout: Rollout,
    /// The VM exists already, under its VMID, and its name is only drover's handle for it.
    pub adopted: bool,
    /// Keys left out for an error. What their defaults would lead to is no further error.
    pub broken: Vec<&'static str>,
}

/// Which changes replace a VM that exists. The others reach new VMs only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplaceOn {
    pub image: bool,
    pub template: bool,
    pub cloud_init: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rollout {
    pub canary: u32,
    pub max_unavailable: u32,
}

impl Rollout {
    pub const ALL: Self = Self { canary: u32::MAX, max_unavailable: u32::MAX };
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Image(Arc<Image>),
    Template(TemplateRef),
    /// Only for adopted VMs.
    None,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// Its key under `images`, or else its file name.
    pub name: String,
    pub origin: At<ImageOrigin>,
    pub checksum: Option<At<ChecksumSpec>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ImageOrigin {
    Url(WebUrl),
    /// As written; a key of `FleetSource.images`.
    File(String),
    Volume(String),
}

impl fmt::Display for ImageOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => url.fmt(f),
            Self::File(text) | Self::Volume(text) => f.write_str(text),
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

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TemplateRef {
    Name(String),
    Vmid(Vmid),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CloneMode {
    Auto,
    Linked,
    Full,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DataDisk {
    pub name: String,
    pub size: Size,
    pub storage: Option<At<StorageId>>,
    pub keep: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub name: String,
    pub bridge: At<String>,
    pub vlan: Option<u32>,
    pub mtu: Option<u32>,
    pub firewall: Option<bool>,
    /// At most one per address family; none means DHCP.
    pub pools: Vec<AddressPool>,
    pub dns: Vec<IpAddr>,
    pub search: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AddressPool {
    pub subnet: At<IpNet>,
    pub gateway: Option<IpAddr>,
    /// Inside the subnet. Without one, every VM must name its own `ip`.
    pub range: Option<At<RangeInclusive<IpAddr>>>,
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
    pub user_data: Option<At<Secret>>,
    pub storage: Option<At<StorageId>>,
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

impl Fleet {
    /// Every use of an image, by a group or by an override in it.
    pub fn images(&self) -> impl Iterator<Item = (&Group, &Arc<Image>)> {
        self.groups.iter().flat_map(|group| {
            let overridden = group.vms.iter().map(|vm| &vm.spec);
            let overridden = overridden.filter(|spec| spec.source != group.spec.source);
            std::iter::once(&group.spec).chain(overridden).filter_map(move |spec| {
                match &spec.source.value {
                    Source::Image(image) => Some((group, image)),
                    Source::Template(_) | Source::None => None,
                }
            })
        })
    }
}

impl VmSpec {
    pub fn is_broken(&self, keys: &[&str]) -> bool {
        self.broken.iter().any(|key| keys.contains(key))
    }

    /// Where to point when the key that is to blame was not written.
    pub fn place_of<'a, T>(&'a self, key: Option<&'a At<T>>) -> &'a Place {
        key.map_or(&self.place.place, |key| &key.place)
    }
}
