//! What decides whether a VM starts on this node: its kernel, its bridges and the cluster's definitions.

use std::collections::BTreeMap;
use std::io;

use drover_proto::pb;
use serde::Deserialize;

use super::Node;
use crate::pve::files::file_names;
use crate::pve::{Props, section_config};

/// What Proxmox plugs into a bridge for a guest.
const GUEST_PORTS: [&str; 4] = ["tap", "veth", "fwpr", "fwln"];

impl Node {
    /// All but what only `qm` and QEMU can tell.
    pub(crate) fn describe_host(&self) -> io::Result<pb::Host> {
        let models = self.read("/etc/pve/virtual-guest/cpu-models.conf")?.unwrap_or_default();
        let models = section_config::parse(&models).into_iter();
        let usb = self.read("/etc/pve/mapping/usb.cfg")?.unwrap_or_default();
        let is_here = |(key, value): &(String, String)| {
            key == "map" && Props::parse(value).get("node") == Some(&self.name)
        };
        let usb = section_config::parse(&usb).into_iter().filter(|(_, it)| it.iter().any(is_here));
        let pages = file_names(&self.path("/sys/kernel/mm/hugepages")).unwrap_or_default();
        let page_mib = |name: &String| {
            Some(name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse::<u32>().ok()? / 1024)
        };
        Ok(pb::Host {
            kvm: self.path("/dev/kvm").exists(),
            bridges: self.linux_bridges()?,
            cpu_models: models
                .filter_map(|(header, _)| Some(header.split_once(':')?.1.trim().into()))
                .collect(),
            usb_mappings: usb.map(|(id, _)| id.trim().to_owned()).collect(),
            huge_pages_mib: pages.iter().filter_map(page_mib).collect(),
            firewall: Some(self.firewall("cluster")?.describe_cluster()),
            addresses: self.addresses(),
            ..Default::default()
        })
    }

    fn linux_bridges(&self) -> io::Result<Vec<pb::Bridge>> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Sdn {
            vnets: Vnets,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Vnets {
            ids: BTreeMap<String, serde::de::IgnoredAny>,
        }
        let sdn = self.read("/etc/pve/sdn/.running-config")?.unwrap_or_default();
        let vnets = serde_json::from_str::<Sdn>(&sdn).unwrap_or_default().vnets.ids;
        let describe = |name: String| {
            let folder = self.path(format!("/sys/class/net/{name}"));
            let number =
                |file| std::fs::read_to_string(folder.join(file)).ok()?.trim().parse::<u32>().ok();
            let ports = folder
                .join("brif")
                .exists()
                .then(|| file_names(&folder.join("brif")).ok())
                .flatten();
            let is_guest_s =
                |port: &String| GUEST_PORTS.iter().any(|start| port.starts_with(start));
            folder.join("bridge").exists().then(|| pb::Bridge {
                vlan_aware: number("bridge/vlan_filtering") == Some(1),
                mtu: number("mtu").unwrap_or_default(),
                vnet: vnets.contains_key(&name),
                isolated: ports.is_some_and(|ports| ports.iter().all(is_guest_s)),
                name,
            })
        };
        Ok(self.bridges().into_iter().filter_map(describe).collect())
    }

    fn addresses(&self) -> Vec<String> {
        let address = |line: &str| {
            let address = line.trim().strip_prefix("address")?.trim().split('/').next()?;
            address.parse::<std::net::IpAddr>().ok().map(|it| it.to_string())
        };
        self.interface_files().iter().flat_map(|text| text.lines()).filter_map(address).collect()
    }
}
