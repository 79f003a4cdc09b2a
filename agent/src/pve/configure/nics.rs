//! The part of the `qm set` that concerns NICs and their addresses.

use drover_proto::{pb, tuning};

use super::{Diff, tune};
use crate::pve::config::mac_of;
use crate::pve::props::Props;

impl Diff<'_> {
    /// The listed NICs replace the source's in order, each keeping its model, MAC and other options.
    pub(super) fn nics(&mut self, settings: &pb::Settings) {
        // Proxmox filters only the NICs that have their own switch on.
        let filtered = settings.firewall.is_some().then_some(true);
        let held = self.config.numbered("net");
        let Some(wanted) = &settings.nics else {
            for (index, mut props) in held.into_iter().filter(|_| filtered.is_some()) {
                props.set("firewall", 1);
                self.want(&format!("net{index}"), props);
            }
            return;
        };
        let model =
            held.first().and_then(|(_, nic)| mac_of(nic)).map_or("virtio", |(model, _)| model);
        let unused = (0..).filter(|index| !held.iter().any(|(held, _)| held == index));
        let all = held.iter().cloned().chain(unused.map(|index| (index, Props::parse(model))));
        let mut slots = Vec::from_iter(all.take(wanted.list.len()));
        // In the order of their keys, which is how they will be read back.
        slots.sort_by_key(|(index, _)| *index);
        for ((index, mut props), nic) in slots.into_iter().zip(&wanted.list) {
            props.set("bridge", &nic.bridge);
            props.remove("tag");
            let firewall = nic.firewall.or(filtered).map(u32::from);
            for (key, value) in [("tag", nic.vlan), ("mtu", nic.mtu), ("firewall", firewall)] {
                value.into_iter().for_each(|value| props.set(key, value));
            }
            set_card(&mut props, tuning::value_in(&nic.options, "model"), nic.mac.as_deref());
            let options = tuning::read(tuning::NIC, &nic.options);
            tune(&mut props, options.filter(|(option, _)| option.name != "model"));
            self.want(&format!("net{index}"), props);
            if settings.cloud_init.is_some() || self.cloud_init_drive().is_some() {
                match ip_config(nic) {
                    none if none == Props::default() => self.unset(format!("ipconfig{index}")),
                    some => self.want(&format!("ipconfig{index}"), some),
                }
            }
        }
        for (index, _) in held.iter().skip(wanted.list.len()) {
            self.unset(format!("net{index}"));
            self.unset(format!("ipconfig{index}"));
        }
    }

    fn unset(&mut self, key: String) {
        if self.config.get(&key).is_some() {
            self.changes.delete.insert(key);
        }
    }
}

/// A NIC's model is the key of its MAC, or stands alone until Proxmox has made one up.
fn set_card(props: &mut Props, model: Option<&str>, mac: Option<&str>) {
    let (key, held_mac) = mac_of(props).map(|(key, mac)| (key.to_owned(), mac.to_owned())).unzip();
    let held_model = props.main("model").map(str::to_owned).or(key.clone());
    if mac.is_none_or(|mac| held_mac.as_ref().is_some_and(|held| held.eq_ignore_ascii_case(mac)))
        && model.is_none_or(|model| held_model.as_deref() == Some(model))
    {
        return;
    }
    key.iter().map(String::as_str).chain(["model"]).for_each(|key| _ = props.remove(key));
    let model = model.or(held_model.as_deref()).unwrap_or("virtio");
    props.head = None;
    match mac.or(held_mac.as_deref()) {
        Some(mac) => props.set(model, mac),
        None => props.head = Some(model.to_owned()),
    }
}

fn ip_config(nic: &pb::Nic) -> Props {
    let mut props = Props::default();
    for (keys, address, gateway) in
        [(["ip", "gw"], &nic.ipv4, &nic.gateway4), (["ip6", "gw6"], &nic.ipv6, &nic.gateway6)]
    {
        // A gateway without an address is accepted, and leaves the guest without a network.
        if let Some(address) = address {
            props.set(keys[0], address);
            gateway.iter().for_each(|gateway| props.set(keys[1], gateway));
        }
    }
    let uses_dhcp = nic.mode4.as_ref().map_or(nic.ipv6.is_none(), |mode| mode == "dhcp");
    if nic.ipv4.is_none() && uses_dhcp {
        props.set("ip", "dhcp");
    }
    nic.mode6.iter().for_each(|mode| props.set("ip6", mode));
    props
}
