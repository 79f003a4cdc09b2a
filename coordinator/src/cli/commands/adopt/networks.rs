//! The networks that existing VMs' NICs are on.
//!
//! `networks` stands for all of a VM's NICs, so it is left out if one of them cannot be said exactly.

use std::collections::BTreeMap;
use std::net::IpAddr;

use drover_proto::pb;
use drover_proto::tuning::{self, NIC, value_in};
use ipnet::IpNet;

use super::yaml::{is_accepted, map, options, yaml};
use crate::cli::render::text::joined;

pub struct Networks {
    /// Each name by its definition.
    names: BTreeMap<String, String>,
    /// How many of the VMs have each MAC and address. A file may give one to only one.
    holders: BTreeMap<String, usize>,
}

/// What one VM's part of the file says of its NICs.
#[derive(Default)]
pub struct VmNetworks {
    pub networks: Option<String>,
    /// Those that only `overrides` takes.
    pub own: Vec<String>,
}

impl Networks {
    pub fn of(vms: &[&pb::Guest]) -> Self {
        let mut holders = BTreeMap::new();
        for value in vms.iter().flat_map(|vm| vm.macs.iter().chain(&vm.addresses)) {
            *holders.entry(value.clone()).or_default() += 1;
        }
        Self { names: BTreeMap::new(), holders }
    }

    /// The top-level section; empty if no VM has a network.
    pub fn section(&self) -> String {
        let sorted =
            BTreeMap::from_iter(self.names.iter().map(|(definition, name)| (name, definition)));
        let lines =
            String::from_iter(sorted.iter().map(|(name, it)| format!("  {}: {it}\n", yaml(name))));
        if lines.is_empty() { lines } else { format!("networks:\n{lines}\n") }
    }

    pub fn add(&mut self, vm: &pb::Guest) -> VmNetworks {
        let is_unique =
            vm.macs.iter().chain(&vm.addresses).all(|it| self.holders.get(it) == Some(&1));
        let is_settled =
            vm.pending.iter().all(|key| !key.starts_with("net") && !key.starts_with("ipconfig"));
        let mut ips = Vec::new();
        let nics: Option<Vec<_>> =
            vm.numbered("net").into_iter().map(|nic| definition(vm, nic, &mut ips)).collect();
        let Some(nics) = nics
            .filter(|it| is_unique && is_settled && !it.is_empty() && it.len() == vm.macs.len())
        else {
            return VmNetworks::default();
        };
        let lists =
            [("mac", &vm.macs), ("ip", &ips)].into_iter().filter(|(_, list)| !list.is_empty());
        let own = Vec::from_iter(
            lists.map(|(key, list)| format!("{key}: [{}]", joined(list.iter().map(|it| yaml(it))))),
        );
        let trial = joined(
            nics.iter().enumerate().map(|(at, (_, definition))| format!("n{at}: {definition}")),
        );
        let names = joined((0..nics.len()).map(|at| format!("n{at}")));
        if !is_accepted(&trial, &format!("networks: [{names}], {}", joined(&own))) {
            return VmNetworks::default();
        }
        let names = Vec::from_iter(
            nics.into_iter().map(|(stem, definition)| yaml(&self.name(&stem, definition))),
        );
        VmNetworks { networks: Some(format!("networks: [{}]", joined(names))), own }
    }

    fn name(&mut self, stem: &str, definition: String) -> String {
        if let Some(name) = self.names.get(&definition) {
            return name.clone();
        }
        let mut names =
            [stem.to_owned()].into_iter().chain((2_u32..).map(|number| format!("{stem}-{number}")));
        let name =
            names.find(|name| self.names.values().all(|taken| taken != name)).unwrap_or_default();
        self.names.insert(definition, name.clone());
        name
    }
}

/// A name to begin with, and the network as a map. The NIC's static addresses go into `ips`.
fn definition(
    vm: &pb::Guest,
    (index, line): (u32, &str),
    ips: &mut Vec<String>,
) -> Option<(String, String)> {
    let (bridge, tag) = (value_in(line, "bridge")?, value_in(line, "tag"));
    let model = tuning::pairs(line).find(|(_, value)| value.matches(':').count() == 5)?.0;
    let firewall = value_in(line, "firewall").map(|on| tuning::is_true(on).to_string());
    let [vlan, mtu] = [tag, value_in(line, "mtu")].map(|it| it.map(str::to_owned));
    let named = [("vlan", vlan), ("mtu", mtu), ("firewall", firewall)];
    let mut keys = vec![("bridge", yaml(bridge))];
    keys.extend(named.into_iter().filter_map(|(key, value)| Some((key, value?))));
    keys.extend(options(NIC, &format!("model={model},{line}")));
    // Without a cloud-init drive, nothing brings an address into the guest.
    if vm.disks.iter().any(|disk| disk.kind() == pb::disk::Kind::CloudInit) {
        keys.extend(addressing(vm.setting(&format!("ipconfig{index}")).unwrap_or_default(), ips)?);
    }
    Some((tag.map_or(bridge.to_owned(), |tag| format!("{bridge}-vlan{tag}")), map(keys)))
}

fn addressing(line: &str, ips: &mut Vec<String>) -> Option<Vec<(&'static str, String)>> {
    let (mut keys, mut on_link) = (Vec::new(), false);
    for ([ip, gw], [subnet, gateway]) in
        [(["ip", "gw"], ["subnet", "gateway"]), (["ip6", "gw6"], ["subnet6", "gateway6"])]
    {
        match (value_in(line, ip), value_in(line, gw)) {
            (None, None) => keys.extend((ip == "ip").then(|| (subnet, "none".to_owned()))),
            (Some(mode @ ("dhcp" | "auto")), None) => keys.push((subnet, mode.to_owned())),
            (address, router) => {
                // The agent would write another spelling of it.
                let net = address?
                    .parse::<IpNet>()
                    .ok()
                    .filter(|it| Some(&*it.to_string()) == address)?;
                ips.push(net.addr().to_string());
                keys.push((subnet, yaml(&net.trunc().to_string())));
                if let Some(text) = router {
                    on_link |= !net.contains(
                        &text.parse::<IpAddr>().ok().filter(|it| it.to_string() == text)?,
                    );
                    keys.push((gateway, yaml(text)));
                }
            }
        }
    }
    keys.extend(on_link.then(|| ("on_link", "true".to_owned())));
    Some(keys)
}
