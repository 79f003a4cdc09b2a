//! A VM's firewall, as its fleet file describes it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use drover_proto::firewall::set_name;
use drover_proto::{GroupName, pb};

use super::Spanned;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Firewall {
    /// As in Proxmox's file.
    pub options: BTreeMap<&'static str, String>,
    /// The cluster's security groups, in lower case. They come before the rules.
    pub groups: Vec<Spanned<String>>,
    pub rules: Vec<Spanned<Rule>>,
}

/// A rule of the file gives one of these for each pair of its `from` and `to`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub incoming: bool,
    /// `ACCEPT`, `DROP` or `REJECT`.
    pub action: &'static str,
    pub network: Option<Spanned<String>>,
    pub from: Option<Spanned<Peer>>,
    pub to: Option<Spanned<Peer>>,
    pub proto: Option<String>,
    pub ports: Vec<RangeInclusive<u16>>,
    pub source_ports: Vec<RangeInclusive<u16>>,
    pub log: Option<&'static str>,
    pub comment: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Peer {
    /// With the text that Proxmox takes for them.
    Addresses(RangeInclusive<IpAddr>, String),
    Group(GroupName),
    /// The datacenter's, in lower case.
    IpSet(String),
    Alias(String),
}

impl Firewall {
    pub fn peers(&self) -> impl Iterator<Item = &Spanned<Peer>> {
        self.rules.iter().flat_map(|rule| rule.from.iter().chain(&rule.to))
    }

    pub fn peer_groups(&self) -> BTreeSet<&GroupName> {
        self.peers()
            .filter_map(|peer| if let Peer::Group(name) = &peer.value { Some(name) } else { None })
            .collect()
    }

    /// `networks` are the names of the VM's, by NIC.
    pub fn for_agent(&self, networks: &[&str]) -> pb::Firewall {
        let groups = self.groups.iter().map(|name| pb::FirewallRule {
            r#type: "GROUP".into(),
            action: name.value.clone(),
            ..Default::default()
        });
        let rules = self.rules.iter().flat_map(|rule| {
            let is_named = |nic: &u32| {
                rule.network.as_deref().map(String::as_str) == networks.get(*nic as usize).copied()
            };
            let nics: Vec<_> = match rule.network {
                None => vec![None],
                Some(_) => (0..).take(networks.len()).filter(is_named).map(Some).collect(),
            };
            nics.into_iter().map(|nic| rule.for_agent(nic))
        });
        pb::Firewall {
            options: self
                .options
                .iter()
                .map(|(key, value)| ((*key).into(), value.clone()))
                .collect(),
            rules: groups.chain(rules).collect(),
            peer_groups: self.peer_groups().into_iter().map(ToString::to_string).collect(),
        }
    }
}

impl Rule {
    fn for_agent(&self, nic: Option<u32>) -> pb::FirewallRule {
        let peer = |peer: &Option<Spanned<Peer>>| match peer.as_deref() {
            None => String::new(),
            Some(Peer::Addresses(_, text)) => text.clone(),
            Some(Peer::Group(name)) => format!("+guest/{}", set_name(name)),
            Some(Peer::IpSet(name)) => format!("+dc/{name}"),
            Some(Peer::Alias(name)) => format!("dc/{name}"),
        };
        let ports = |ports: &[RangeInclusive<u16>]| {
            let range = |it: &RangeInclusive<u16>| match (it.start(), it.end()) {
                (first, last) if first == last => first.to_string(),
                (first, last) => format!("{first}:{last}"),
            };
            Vec::from_iter(ports.iter().map(range)).join(",")
        };
        pb::FirewallRule {
            r#type: if self.incoming { "IN" } else { "OUT" }.into(),
            action: self.action.into(),
            nic,
            source: peer(&self.from),
            dest: peer(&self.to),
            proto: self.proto.clone().unwrap_or_default(),
            dport: ports(&self.ports),
            sport: ports(&self.source_ports),
            log: self.log.unwrap_or_default().into(),
            comment: self.comment.clone(),
        }
    }
}
