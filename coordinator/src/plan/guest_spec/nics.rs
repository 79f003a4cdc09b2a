//! A VM's NICs, with their addresses and default routes.

use std::net::IpAddr;

use drover_proto::{pb, tuning};

use super::settings::IMAGE_BRIDGE;
use crate::fleet::{Network, Vm, VmSpec};

/// For IPv4 and IPv6: whether a VM keeps the gateway of each of its networks, as one that has them does.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct AllGateways([bool; 2]);

impl AllGateways {
    pub fn of_nics(nics: &[pb::Nic]) -> Self {
        let v4 = nics.iter().filter(|nic| nic.gateway4.is_some()).count();
        Self([v4 > 1, nics.iter().filter(|nic| nic.gateway6.is_some()).count() > 1])
    }

    /// An agent that sends no config has only VMs that were given every gateway.
    pub fn of_guest(guest: &pb::Guest) -> Self {
        let lines = guest.numbered("ipconfig");
        let has =
            |key| lines.iter().filter(|(_, line)| tuning::value_in(line, key).is_some()).count();
        Self(["gw", "gw6"].map(|key| guest.config.is_empty() || has(key) > 1))
    }

    /// Any `default_route` in the file settles the matter.
    pub fn unless_settled(self, spec: &VmSpec) -> Self {
        if spec.networks.iter().flatten().any(|it| it.default_route.is_some()) {
            Self::default()
        } else {
            self
        }
    }
}

pub(super) fn nics(
    vm: &Vm,
    ips: &[IpAddr],
    from_image: bool,
    gateways: AllGateways,
) -> Option<pb::Nics> {
    let mut ips = ips.iter();
    let mut list: Vec<_> = match &vm.spec.networks {
        Some(networks) => networks.iter().map(|network| nic(network, &mut ips)).collect(),
        None if from_image => {
            vec![pb::Nic { bridge: IMAGE_BRIDGE.to_owned(), ..Default::default() }]
        }
        None => return None,
    };
    let AllGateways([all4, all6]) = gateways.unless_settled(&vm.spec);
    if !all4 {
        keep_one_gateway(&vm.spec, list.iter_mut().map(|nic| &mut nic.gateway4));
    }
    if !all6 {
        keep_one_gateway(&vm.spec, list.iter_mut().map(|nic| &mut nic.gateway6));
    }
    set_macs(&mut list, vm);
    Some(pb::Nics { list, implied: vm.spec.networks.is_none() })
}

pub fn set_macs(nics: &mut [pb::Nic], vm: &Vm) {
    let mut macs = vm.macs();
    nics.iter_mut().for_each(|nic| nic.mac = macs.next().map(|mac| mac.value.clone()));
}

/// That of the network with `default_route: true`, or else of the first that does not decline it.
fn keep_one_gateway<'a>(spec: &VmSpec, gateways: impl Iterator<Item = &'a mut Option<String>>) {
    let claims = spec.networks.iter().flatten().map(|it| it.default_route.as_deref().copied());
    let mut all = Vec::from_iter(gateways.zip(claims).filter(|(gateway, _)| gateway.is_some()));
    let chosen =
        [Some(true), None].into_iter().find_map(|claim| all.iter().position(|it| it.1 == claim));
    all.iter_mut()
        .enumerate()
        .filter(|(at, _)| Some(*at) != chosen)
        .for_each(|(_, it)| *it.0 = None);
}

fn nic<'a>(network: &Network, ips: impl Iterator<Item = &'a IpAddr>) -> pb::Nic {
    let Network { bridge, vlan, mtu, firewall, .. } = network;
    let mut nic = pb::Nic {
        bridge: bridge.value.clone(),
        vlan: *vlan,
        mtu: *mtu,
        firewall: *firewall,
        options: network.options.to_string(),
        mode4: network.mode4.map(str::to_owned),
        mode6: network.mode6.map(str::to_owned),
        ..Default::default()
    };
    for (pool, ip) in network.pools.iter().zip(ips) {
        let address = Some(format!("{ip}/{}", pool.subnet.prefix_len()));
        let gateway = pool.gateway.map(|gateway| gateway.to_string());
        match ip {
            IpAddr::V4(_) => (nic.ipv4, nic.gateway4) = (address, gateway),
            IpAddr::V6(_) => (nic.ipv6, nic.gateway6) = (address, gateway),
        }
    }
    nic
}

/// The part of a NIC that cloud-init brings into the guest.
pub fn ip_config(nic: &pb::Nic) -> [Option<String>; 6] {
    [&nic.ipv4, &nic.gateway4, &nic.ipv6, &nic.gateway6, &nic.mode4, &nic.mode6].map(Option::clone)
}
