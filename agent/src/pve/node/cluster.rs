//! What pmxcfs says of the whole cluster.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use drover_proto::{ClusterName, NodeName, Vmid, pb};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Node;
use crate::pve::Config;
use crate::pve::files::{file_names, pmxcfs_error};
use crate::pve::props::{Props, is_true};

#[derive(Debug, Deserialize)]
pub struct Members {
    pub nodename: NodeName,
    cluster: Option<Cluster>,
    #[serde(default)]
    nodelist: BTreeMap<String, Member>,
}

#[derive(Debug, Deserialize)]
struct Cluster {
    name: String,
    #[serde(default)]
    quorate: u8,
}

#[derive(Debug, Deserialize)]
pub struct Member {
    #[serde(default)]
    online: u8,
    ip: Option<String>,
}

impl Member {
    /// Unset while it is offline.
    pub fn address(&self) -> Option<std::net::IpAddr> {
        self.ip.as_ref().filter(|_| self.online == 1)?.parse().ok()
    }
}

impl Members {
    pub fn read(root: &Path) -> io::Result<Self> {
        read_json(&root.join("etc/pve/.members"))
    }

    pub fn quorate(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.quorate == 1)
    }

    /// A stand-alone node is a cluster of its own name.
    pub fn cluster_name(&self) -> Result<ClusterName, drover_proto::BadName> {
        self.cluster.as_ref().map_or(self.nodename.as_str(), |cluster| &cluster.name).parse()
    }

    pub fn others(&self) -> impl Iterator<Item = (&str, &Member)> {
        let all = self.nodelist.iter().map(|(name, member)| (name.as_str(), member));
        all.filter(|(name, _)| *name != self.nodename.as_str())
    }

    pub(crate) fn is_online(&self, node: &str) -> bool {
        self.nodelist.get(node).is_some_and(|member| member.online == 1)
    }

    pub fn list(&self) -> Vec<pb::Member> {
        if self.nodelist.is_empty() {
            return vec![pb::Member { name: self.nodename.to_string(), online: true }];
        }
        let all = self.nodelist.iter();
        all.map(|(name, node)| pb::Member { name: name.clone(), online: node.online == 1 })
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Listed {
    pub node: NodeName,
    #[serde(rename = "type")]
    kind: String,
    /// Rises with every write of its config.
    #[serde(default)]
    pub version: u64,
}

impl Listed {
    pub fn is_container(&self) -> bool {
        self.kind != "qemu"
    }
}

/// Who has a VMID.
pub enum Holder {
    Here(Config),
    Elsewhere(NodeName, Config),
    Container(NodeName),
    /// Absent from the list of a cluster that has quorum.
    Nobody,
    /// Absent, but without quorum the list may be old.
    NoQuorum,
}

/// The name of the pool that a guest is in; empty if none.
pub(crate) fn pool_of(pools: &BTreeMap<String, Vec<Vmid>>, vmid: Vmid) -> String {
    let pool = pools.iter().find(|(_, members)| members.contains(&vmid));
    pool.map(|(name, _)| name.clone()).unwrap_or_default()
}

impl Node {
    pub fn open(root: &Path) -> io::Result<Self> {
        Self::named(root, Members::read(root)?.nodename)
    }

    pub fn members(&self) -> io::Result<Members> {
        self.access(&self.path("/etc/pve/.members"), read_json)
    }

    pub fn vmlist(&self) -> io::Result<BTreeMap<Vmid, Listed>> {
        #[derive(Deserialize)]
        struct List {
            #[serde(default)]
            ids: BTreeMap<String, Listed>,
        }
        let list: List = self.access(&self.path("/etc/pve/.vmlist"), read_json)?;
        Ok(list.ids.into_iter().filter_map(|(id, it)| Some((id.parse().ok()?, it))).collect())
    }

    /// Differs whenever the list of guests, a config or the membership does.
    pub fn cluster_version(&self) -> io::Result<Vec<u8>> {
        self.access(&self.path("/etc/pve/.version"), |path| fs::read(path))
    }

    pub fn holder(&self, vmid: Vmid) -> io::Result<Holder> {
        if let Some(config) = self.config(vmid)? {
            return Ok(Holder::Here(config));
        }
        let quorate = self.members()?.quorate();
        let Some(listed) = self.vmlist()?.remove(&vmid) else {
            return Ok(if quorate { Holder::Nobody } else { Holder::NoQuorum });
        };
        if listed.is_container() {
            return Ok(Holder::Container(listed.node));
        }
        match self.config_on(&listed.node, vmid)? {
            Some(config) if listed.node == self.name => Ok(Holder::Here(config)),
            Some(config) => Ok(Holder::Elsewhere(listed.node, config)),
            None => Err(io::Error::other(format!("VM {vmid} is just being moved or deleted"))),
        }
    }

    /// The config of a guest in the list, and the node that holds it now. `None` once it is deleted.
    pub fn listed_config(
        &self,
        vmid: Vmid,
        listed: &Listed,
    ) -> io::Result<Option<(NodeName, Config)>> {
        let read = |node: NodeName| {
            let read = if listed.is_container() { Self::container_config } else { Self::config_on };
            let config = read(self, &node, vmid)?;
            io::Result::Ok(config.map(|config| (node, config)))
        };
        if let found @ Some(_) = read(listed.node.clone())? {
            return Ok(found);
        }
        // A migration renames the config. One pass over the nodes could miss that; two cannot.
        let names = self.access(&self.path("/etc/pve/nodes"), file_names)?;
        let nodes = names.iter().chain(&names).filter_map(|name| name.parse().ok());
        let mut nodes = nodes.chain([listed.node.clone()]);
        nodes.find_map(|node| read(node).transpose()).transpose()
    }

    /// Each pool with its members.
    pub fn pools(&self) -> io::Result<BTreeMap<String, Vec<Vmid>>> {
        let pool = |line: &str| {
            let mut fields = line.strip_prefix("pool:")?.split(':');
            let name = fields.next()?.to_owned();
            let members = fields.nth(1).unwrap_or_default().split(',');
            Some((name, members.filter_map(|id| id.parse().ok()).collect()))
        };
        Ok(self.read("/etc/pve/user.cfg")?.unwrap_or_default().lines().filter_map(pool).collect())
    }

    /// The datacenter's range for new VMIDs, both ends included.
    pub fn free_range(&self) -> io::Result<(u32, u32)> {
        let text = self.read("/etc/pve/datacenter.cfg")?.unwrap_or_default();
        let range = Config::parse(text.as_bytes()).props("next-id");
        let bound =
            |key, default| range.get(key).and_then(|id| id.parse::<u32>().ok()).unwrap_or(default);
        Ok((bound("lower", 100), bound("upper", 1_000_000).saturating_sub(1)))
    }

    pub fn pci_mappings(&self) -> io::Result<Vec<pb::PciMapping>> {
        let mut mappings: Vec<pb::PciMapping> = Vec::new();
        for line in self.read("/etc/pve/mapping/pci.cfg")?.unwrap_or_default().lines() {
            if line.starts_with(|c: char| c.is_ascii_alphanumeric()) {
                mappings.push(pb::PciMapping { id: line.trim().to_owned(), ..Default::default() });
            } else if let (Some(mapping), Some((key, value))) =
                (mappings.last_mut(), line.trim().split_once(' '))
            {
                let is_here = || Props::parse(value).get("node") == Some(&self.name);
                match key {
                    "map" if is_here() => mapping.devices += 1,
                    "mdev" => mapping.mdev = is_true(value.trim()),
                    _ => {}
                }
            }
        }
        mappings.retain(|mapping| mapping.devices > 0);
        Ok(mappings)
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    serde_json::from_slice(&fs::read(path).map_err(|error| pmxcfs_error(path, &error))?)
        .map_err(|error| pmxcfs_error(path, &error))
}
