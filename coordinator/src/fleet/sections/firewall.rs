//! The `firewall` map of one layer. Proxmox skips a rule that it cannot read, so each is checked in full.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;

use drover_proto::firewall::OPTIONS;
use drover_proto::vm_settings::Shape;

use super::networks::address_range;
use crate::fleet::firewall::{Firewall, Peer, Rule};
use crate::fleet::read::values::{self, Checked, boolean, invalid, is_digits, made_of};
use crate::fleet::read::{Field, Fields, Layered, Reader};
use crate::fleet::text::suggest;
use crate::fleet::{Spanned, VmSpec, known_keys};

/// Per VM, counting each pair of a rule's `from` and `to`.
const MAX_RULES: usize = 1000;
/// iptables takes no more in one rule, and a range counts as two.
const MAX_PORTS: usize = 15;

const WITH_PORTS: [&str; 5] = ["tcp", "udp", "sctp", "dccp", "udplite"];
const WITHOUT_PORTS: [&str; 9] =
    ["icmp", "ipv6-icmp", "igmp", "gre", "esp", "ah", "ospf", "ipip", "vrrp"];

/// Those in Debian's /etc/protocols, by which Proxmox goes.
#[rustfmt::skip]
const NUMBERS: &[u8] = &[
    1, 2, 3, 4, 5, 6, 8, 9, 12, 17, 20, 22, 27, 29, 33, 36, 37, 38, 41, 43, 44, 45, 46, 47, 50, 51, 57, 58,
    59, 60, 73, 81, 88, 89, 93, 94, 97, 98, 103, 108, 112, 115, 124, 132, 133, 135, 136, 137, 138, 139, 140,
    141, 142, 143,
];

#[derive(Clone, Default)]
pub struct FirewallLayer {
    off: bool,
    options: BTreeMap<&'static str, Layered<String>>,
    groups: Layered<Vec<Spanned<String>>>,
    rules: Layered<Rc<[Spanned<Rule>]>>,
}

impl FirewallLayer {
    pub fn read(r: &mut Reader, field: &Field) -> Option<Spanned<Self>> {
        if field.node.text().is_some() {
            return r.value(field, |text| Ok(Self { off: !boolean(text)?, ..Self::default() }));
        }
        let f = r.map(field, known_keys::FIREWALL)?;
        let options = OPTIONS.map(|name| (name, f.read(name, |it| option(r, it, name))));
        let layer = Self {
            off: false,
            options: options.into_iter().filter(|(_, value)| !value.is_unset()).collect(),
            groups: f.read("groups", |it| r.list(it, 64, |r, it| r.value(it, proxmox_name))),
            rules: f.read("rules", |it| {
                let rules = Vec::from_iter(r.list(it, MAX_RULES, rule)?.into_iter().flatten());
                if rules.len() > MAX_RULES {
                    let hint =
                        format!("a VM takes {MAX_RULES}; put long lists of addresses in an IP set");
                    return r.refuse(
                        it,
                        format!("{} come to {} rules", it.path, rules.len()),
                        hint,
                    );
                }
                Some(rules.into())
            }),
        };
        Some(r.spanned(field, layer))
    }

    pub fn over(&self, lower: &Self) -> Self {
        Self {
            off: self.off,
            options: lower.options.clone().into_iter().chain(self.options.clone()).collect(),
            groups: self.groups.over(&lower.groups),
            rules: self.rules.over(&lower.rules),
        }
    }

    pub fn finish(layer: &Spanned<Self>) -> Option<Spanned<Arc<Firewall>>> {
        (!layer.off).then(|| {
            layer.with(Arc::new(Firewall {
                options: layer
                    .options
                    .iter()
                    .filter_map(|(name, it)| Some((*name, it.cloned()?)))
                    .collect(),
                groups: layer.groups.cloned().unwrap_or_default(),
                rules: layer.rules.get().map(|rules| rules.to_vec()).unwrap_or_default(),
            }))
        })
    }
}

/// Checks a firewall against the VM's networks.
pub fn check_networks(r: &mut Reader, spec: &VmSpec) {
    let Some(firewall) = spec.firewall.as_ref().filter(|_| !spec.is_broken(&["networks"])) else {
        return;
    };
    let networks = || spec.networks.iter().flatten();
    for Spanned { value: name, place } in firewall.rules.iter().filter_map(|it| it.network.as_ref())
    {
        if !networks().any(|network| network.name == *name) {
            let hint = suggest(name, "networks of this VM", networks().map(|it| it.name.as_str()));
            r.error(
                place,
                format!(
                    "{} is `{name}`, which {} has no NIC on",
                    place.path, spec.place.place.path
                ),
                hint,
            );
        }
    }
    for network in networks().filter(|network| network.firewall == Some(false)) {
        let message = format!(
            "{} does not hold on network {}, which has `firewall: false`",
            firewall.place.path, network.name
        );
        r.warn(&network.place, message, "remove that key there, unless this NIC is to stay open");
    }
}

fn option(r: &mut Reader, field: &Field, name: &str) -> Option<String> {
    match field.shape {
        Shape::Flag => r.unspanned(field, boolean).map(|on| u8::from(on).to_string()),
        _ if name.starts_with("policy") => Some(r.word(field)?.to_ascii_uppercase()),
        _ => Some(r.word(field)?.value.to_owned()),
    }
}

/// Of a security group, an IP set or an alias.
fn proxmox_name(text: &str) -> Checked<String> {
    let is_valid = made_of(text, "_-")
        && (2..=60).contains(&text.len())
        && text.starts_with(char::is_alphabetic);
    let hint = "use the name that Datacenter > Firewall shows";
    is_valid
        .then(|| text.to_ascii_lowercase())
        .ok_or_else(|| invalid("is not a name in Proxmox's firewall", hint))
}

fn rule(r: &mut Reader, field: &Field) -> Option<Vec<Spanned<Rule>>> {
    let f = r.map(field, known_keys::RULE)?;
    let verdict = verdict(r, field, &f);
    let proto = optional(r, &f, "proto", |r, it| r.unspanned(it, protocol));
    let [ports, source_ports] = ["port", "source_port"].map(|key| optional(r, &f, key, ports));
    let [from, to] = ["from", "to"].map(|key| optional(r, &f, key, peers));
    let network = optional(r, &f, "network", |r, it| r.value(it, |name| Ok(name.to_owned())));
    let log = optional(r, &f, "log", |r, it| Some(r.word(it)?.value));
    let comment = optional(r, &f, "comment", |r, it| r.unspanned(it, comment));
    let ((action, incoming), proto) = (verdict?, proto?);
    if let Some((_, port)) = f.any_of(&["port", "source_port"]).first()
        && !proto.as_deref().is_some_and(|proto| WITH_PORTS.contains(&proto))
    {
        return r.refuse(
            port,
            format!("{} needs a protocol that has ports", port.path),
            "write `proto: tcp` or `proto: udp`",
        );
    }
    let (ports, source_ports) = (ports?.unwrap_or_default(), source_ports?.unwrap_or_default());
    let (network, log, comment) = (network?, log?, comment?.unwrap_or_default());
    let rule = Rule {
        incoming,
        action,
        network,
        from: None,
        to: None,
        proto,
        ports,
        source_ports,
        log,
        comment,
    };
    let [from, to] = [from?, to?]
        .map(|list| list.map_or(vec![None], |list| list.into_iter().map(Some).collect()));
    r.charge(&r.span(field), from.len() * to.len() * 1000)?;
    let pairs = from.iter().flat_map(|from| to.iter().map(move |to| (from.clone(), to.clone())));
    let rules = pairs.map(|(from, to)| Rule { from, to, ..rule.clone() }).filter(has_one_family);
    let rules = Vec::from_iter(rules.map(|rule| r.spanned(field, rule)));
    if rules.is_empty() {
        let hint = "a rule is for IPv4 or for IPv6, whose ICMP is `icmpv6`";
        return r.refuse(
            field,
            format!("{} mixes IPv4 and IPv6, and so matches nothing", field.path),
            hint,
        );
    }
    Some(rules)
}

/// The outer `None` is an error. `null` is one too: a rule that lost a part would match more than it says.
fn optional<T>(
    r: &mut Reader,
    f: &Fields,
    key: &str,
    read: impl FnOnce(&mut Reader, &Field) -> Option<T>,
) -> Option<Option<T>> {
    match f.get(key) {
        None => (!f.is_misspelt(key)).then_some(None),
        Some(field) if field.node.is_null() => r.refuse(
            field,
            format!("{} has no value", field.path),
            "give it one, or remove it to match everything",
        ),
        Some(field) => read(r, field).map(Some),
    }
}

/// The action, and whether the rule is for incoming traffic.
fn verdict(r: &mut Reader, field: &Field, f: &Fields) -> Option<(&'static str, bool)> {
    let verbs = ["allow", "drop", "reject"];
    let (action, direction) = match f.any_of(&verbs)[..] {
        [("allow", direction)] => ("ACCEPT", direction),
        [("drop", direction)] => ("DROP", direction),
        [(_, direction)] => ("REJECT", direction),
        [] if verbs.iter().any(|verb| f.is_misspelt(verb)) => return None,
        _ => {
            let message =
                format!("{} needs exactly one of `allow`, `drop` and `reject`", field.path);
            return r.refuse(field, message, "begin it as in `{allow: in, proto: tcp, port: 22}`");
        }
    };
    Some((action, r.word(direction)?.value == "in"))
}

fn has_one_family(rule: &Rule) -> bool {
    let of_peer = |peer: &Spanned<Peer>| match &peer.value {
        Peer::Addresses(range, _) => Some(range.start().is_ipv4()),
        _ => None,
    };
    let of_proto = rule.proto.as_deref().filter(|it| it.ends_with("icmp")).map(|it| it == "icmp");
    let are_v4 =
        Vec::from_iter(rule.from.iter().chain(&rule.to).filter_map(of_peer).chain(of_proto));
    are_v4.windows(2).all(|pair| pair[0] == pair[1])
}

fn protocol(text: &str) -> Checked<String> {
    let name = text.to_ascii_lowercase().replace("icmpv6", "ipv6-icmp");
    let known = || WITH_PORTS.into_iter().chain(WITHOUT_PORTS);
    match name.parse::<u8>() {
        Ok(number) if NUMBERS.contains(&number) => Ok(number.to_string()),
        Ok(_) => Err(invalid(
            "is not a protocol that Proxmox knows",
            "it takes only those in /etc/protocols",
        )),
        _ if known().any(|it| it == name) => Ok(name),
        _ => Err(invalid(
            "is not a protocol that drover knows",
            suggest(text, "protocols", known()) + " (or give its number)",
        )),
    }
}

fn ports(r: &mut Reader, field: &Field) -> Option<Vec<RangeInclusive<u16>>> {
    let range = |text: &str| {
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        let port = |it: &str| it.parse::<u16>().ok().filter(|port| is_digits(it) && *port > 0);
        let hint = "write a number from 1 to 65535, a range such as 8000-8099, or a list such as [80, 443]";
        let range = port(first).zip(port(last)).filter(|(first, last)| first <= last);
        range.map(|(first, last)| first..=last).ok_or_else(|| invalid("is not a port", hint))
    };
    let ports = r.list(field, MAX_PORTS, |r, it| r.unspanned(it, range))?;
    match ports.iter().map(|it| it.len().min(2)).sum() {
        0 => {
            r.refuse(field, format!("{} names no port", field.path), "name one, or remove the rule")
        }
        1..=MAX_PORTS => Some(ports),
        _ => r.refuse(
            field,
            format!("{} has more than {MAX_PORTS} ports, a range counting as two", field.path),
            "split the rule",
        ),
    }
}

fn peers(r: &mut Reader, field: &Field) -> Option<Vec<Spanned<Peer>>> {
    let peers = r.list(field, 256, peer)?;
    if peers.is_empty() {
        return r.refuse(
            field,
            format!("{} names nobody", field.path),
            "name an address, or remove the rule",
        );
    }
    Some(peers)
}

fn peer(r: &mut Reader, field: &Field) -> Option<Spanned<Peer>> {
    if field.node.text().is_some() {
        return r.value(field, |text| {
            let range = address_range(text).map_err(|it| match text.contains(['.', ':']) {
                true => it,
                false => invalid(it.why, "for a group's VMs, write `{group: NAME}`"),
            })?;
            let text = match (range.start(), range.end(), text.split_once('/')) {
                (first, _, Some((_, length))) => format!("{first}/{length}"),
                (first, last, None) if first == last => first.to_string(),
                (first, last, None) => format!("{first}-{last}"),
            };
            Ok(Peer::Addresses(range, text))
        });
    }
    let f = r.map(field, known_keys::PEER)?;
    match f.any_of(&["group", "ipset", "alias"])[..] {
        [("group", it)] => r.value(it, |name| values::name(name).map(Peer::Group)),
        [("ipset", it)] => r.value(it, |name| proxmox_name(name).map(Peer::IpSet)),
        [(_, it)] => r.value(it, |name| proxmox_name(name).map(Peer::Alias)),
        _ => r.refuse(
            field,
            format!("{} needs exactly one of `group`, `ipset` and `alias`", field.path),
            "write several as a list",
        ),
    }
}

fn comment(text: &str) -> Checked<String> {
    match text.len() > 200 || text.contains(char::is_control) {
        true => Err(invalid("does not fit in a rule", "write one line of up to 200 bytes")),
        false => Ok(text.to_owned()),
    }
}
