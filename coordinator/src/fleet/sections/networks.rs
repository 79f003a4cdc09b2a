//! The `networks` section.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use drover_proto::vm_settings::Shape;
use ipnet::IpNet;

use super::tuning;
use crate::fleet::read::values::{self, Checked, ValueError, invalid};
use crate::fleet::read::{Field, Fields, Layered, Reader};
use crate::fleet::text::{excerpt, suggest};
use crate::fleet::{AddressPool, Network, Spanned, VmSpec, known_keys};

/// By key; `None` for one whose error has been reported.
pub type Networks = BTreeMap<String, Option<Arc<Network>>>;

pub fn section(r: &mut Reader, field: &Field) -> Option<Networks> {
    let entries = r.entries(field)?.into_iter();
    Some(entries.map(|(name, entry)| (name.to_owned(), network(r, name, &entry))).collect())
}

/// A group's `networks`. `networks` is `None` when that whole section was refused.
pub fn used(
    r: &mut Reader,
    field: &Field,
    networks: Option<&Networks>,
) -> Option<Vec<Spanned<Arc<Network>>>> {
    let networks = networks?;
    r.list(field, 32, |r, item| {
        let found = r.unspanned(item, |name| {
            let hint = || suggest(name, "networks", networks.keys().map(String::as_str));
            networks
                .get(name)
                .ok_or_else(|| invalid("is no key of the top-level `networks`", hint()))
        })?;
        Some(r.spanned(item, found.clone()?))
    })
}

fn network(r: &mut Reader, name: &str, field: &Field) -> Option<Arc<Network>> {
    let fields = r.map(field, &known_keys::NETWORK)?;
    let bridge =
        r.required(field, &fields, "bridge", "vmbr0").and_then(|it| r.value(it, values::bridge));
    let vlan = fields.read("vlan", |it| Some(r.number(it)?.value)).into_option();
    let mtu = fields.read("mtu", |it| r.unspanned(it, |text| mtu(text, it.shape))).into_option();
    let firewall = fields.read("firewall", |it| r.unspanned(it, values::boolean)).into_option();
    let dns = fields.read("dns", |it| r.list(it, 16, |r, it| r.unspanned(it, values::address)));
    let search =
        fields.read("search", |it| r.list(it, 16, |r, it| r.unspanned(it, values::domain)));
    let default_route =
        fields.read("default_route", |it| r.value(it, values::boolean)).into_option();
    let options = tuning::finish(&tuning::read(r, &fields, drover_proto::tuning::NIC));
    let pools = pools(r, &fields)?;
    let (mode4, mode6) = (mode(&fields, "subnet"), mode(&fields, "subnet6"));
    if let Some(second) =
        fields.get("subnet6").filter(|_| mode6.is_some() && pools.iter().any(is_v6))
    {
        let hint = "write IPv4 as `subnet`, and IPv6 beside it as `subnet6`";
        return r.refuse(
            second,
            format!("{} is a second way to an IPv6 address", second.path),
            hint,
        );
    }
    // Only what differs from the default is kept, so that saying the default changes nothing.
    let mode4 = mode4.filter(|mode| (*mode == "dhcp") == pools.iter().any(is_v6));
    Some(Arc::new(Network {
        name: excerpt(name),
        bridge: bridge?,
        vlan,
        mtu,
        firewall,
        options,
        pools,
        mode4,
        mode6,
        default_route,
        dns: dns.into_option().unwrap_or_default(),
        search: search.into_option().unwrap_or_default(),
    }))
}

/// The word that stands in place of a subnet, if one does.
fn mode(fields: &Fields, key: &str) -> Option<&'static str> {
    let (text, words) = (
        fields.get(key)?.node.text()?,
        if key == "subnet" { ["dhcp", "none"] } else { ["auto", "dhcp"] },
    );
    words.into_iter().find(|word| word.eq_ignore_ascii_case(text.trim()))
}

fn is_v6(pool: &AddressPool) -> bool {
    pool.subnet.addr().is_ipv6()
}

/// At most one of a VM's networks may claim the default route of an address family.
pub fn check_default_routes(r: &mut Reader, spec: &VmSpec) {
    for v6 in [false, true] {
        let claims = spec.networks.iter().flatten().filter(|network| {
            network.default_route.as_deref() == Some(&true)
                && network.pools.iter().any(|pool| is_v6(pool) == v6 && pool.gateway.is_some())
        });
        if let [first, second, ..] = Vec::from_iter(claims)[..]
            && first.name != second.name
        {
            let message = format!(
                "networks {} and {} both have `default_route: true`",
                first.name, second.name
            );
            r.error(&second.place, message, "a VM has one; leave the key out of the other");
        }
    }
}

fn mtu(text: &str, shape: Shape) -> Checked<u32> {
    let mtu = values::number(text, shape).ok().filter(|mtu| *mtu == 1 || *mtu >= 576);
    mtu.ok_or_else(|| invalid("is not an MTU", "use 576 to 65520, or 1 for the bridge's own"))
}

fn pools(r: &mut Reader, fields: &Fields) -> Option<Vec<AddressPool>> {
    let first = pool(r, fields, ["subnet", "gateway", "range"]);
    let second = pool(r, fields, ["subnet6", "gateway6", "range6"]);
    let exclude =
        fields.read("exclude", |it| r.items(it, 4096, |r, it| r.value(it, address_range)));
    if first.is_invalid() || second.is_invalid() {
        return None;
    }

    if let Some(second) = second.get() {
        let Spanned { place, value } = &second.subnet;
        if !is_v6(second) || first.get().is_some_and(is_v6) {
            let why = if is_v6(second) { "is a second IPv6 subnet" } else { "is IPv4" };
            let message = format!("{} is `{value}`, which {why}", place.path);
            r.error(place, message, "write IPv4 as `subnet`, and IPv6 beside it as `subnet6`");
            return None;
        }
    }
    let mut pools: Vec<_> = first.into_option().into_iter().chain(second.into_option()).collect();
    for addresses in exclude.into_option().into_iter().flatten().flatten() {
        let overlaps = |pool: &&mut AddressPool| {
            *addresses.start() <= pool.subnet.broadcast()
                && pool.subnet.network() <= *addresses.end()
        };
        match pools.iter_mut().find(overlaps) {
            Some(pool) => pool.exclude.push(addresses.value),
            None => {
                let (path, first) = (&addresses.place.path, addresses.start());
                let message =
                    format!("{path} excludes `{first}`, which is in no subnet of this network");
                r.error(&addresses.place, message, "correct it, or remove it");
            }
        }
    }
    Some(pools)
}

fn pool(r: &mut Reader, fields: &Fields, keys: [&str; 3]) -> Layered<AddressPool> {
    let [subnet_key, gateway_key, range_key] = keys;
    let subnet = match mode(fields, subnet_key) {
        Some(_) => Layered::Unset,
        None => fields.read(subnet_key, |it| {
            r.value(it, |text| subnet(text).map_err(|it| with_words(it, text, subnet_key)))
        }),
    };
    let net = subnet.get().map(|subnet| subnet.value);
    let on_link =
        fields.read("on_link", |it| r.unspanned(it, values::boolean)).get() == Some(&true);
    let gateway =
        fields.read(gateway_key, |it| r.unspanned(it, |text| gateway(text, net, on_link)));
    let range = fields.read(range_key, |it| r.value(it, |text| range(text, net)));
    match subnet {
        Layered::Set(subnet) if !range.is_invalid() => Layered::Set(AddressPool {
            gateway: gateway.into_option(),
            range: range.into_option().or_else(|| {
                is_one_address(&subnet).then(|| subnet.with(subnet.addr()..=subnet.addr()))
            }),
            subnet,
            exclude: Vec::new(),
        }),
        Layered::Set(_) | Layered::Invalid => Layered::Invalid,
        Layered::Unset | Layered::Cleared => {
            let orphans = fields.any_of(&[gateway_key, range_key]);
            let Some((_, orphan)) = orphans.first() else { return Layered::Unset };
            let hint = format!("add `{subnet_key}`; without one the network uses DHCP");
            r.error(&r.span(orphan), format!("{} needs a `{subnet_key}`", orphan.path), hint);
            Layered::Invalid
        }
    }
}

fn with_words(error: ValueError, text: &str, key: &str) -> ValueError {
    let words = if key == "subnet" { "`dhcp` or `none`" } else { "`auto` for SLAAC, or `dhcp`" };
    if text.contains(['.', ':']) {
        error
    } else {
        invalid(error.why, format!("{}; or {words}", error.hint))
    }
}

fn is_one_address(net: &IpNet) -> bool {
    net.prefix_len() == net.max_prefix_len()
}

fn subnet(text: &str) -> Checked<IpNet> {
    // `IpNet` alone would read 010 as ten, which other tools read as eight.
    let strict = text.split_once('/').is_some_and(|(address, _)| address.parse::<IpAddr>().is_ok());
    let net = text.parse::<IpNet>().ok().filter(|_| strict).ok_or_else(|| {
        invalid("is not a subnet", "write an address and a prefix length, as in 192.0.2.0/24")
    })?;
    if net != net.trunc() {
        return Err(invalid("is an address inside a subnet", format!("write {}", net.trunc())));
    }
    Ok(net)
}

/// Whether a host may have it. An IPv4 subnet's first and last addresses are the subnet's own.
pub fn is_host_of(net: &IpNet, address: IpAddr) -> bool {
    let point_to_point = net.max_prefix_len() - net.prefix_len() < 2;
    let reserved = address == net.network() || address.is_ipv4() && address == net.broadcast();
    net.contains(&address) && (point_to_point || !reserved)
}

fn gateway(text: &str, net: Option<IpNet>, on_link: bool) -> Checked<IpAddr> {
    let address = values::address(text)?;
    let Some(net) = net else { return Ok(address) };
    let is_outside = address.is_ipv4() == net.addr().is_ipv4() && !net.contains(&address);
    // IPv6 routers are commonly reached by their link-local address.
    let is_link_local = matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
    let may_be_outside = on_link || is_link_local || is_one_address(&net);
    if (is_outside && may_be_outside) || (is_host_of(&net, address) && !is_one_address(&net)) {
        return Ok(address);
    }
    let otherwise = if is_outside { ", or add `on_link: true`" } else { "" };
    Err(invalid(
        format!("is not a host of the subnet {net}"),
        format!("correct the gateway or the subnet{otherwise}"),
    ))
}

fn range(text: &str, net: Option<IpNet>) -> Checked<RangeInclusive<IpAddr>> {
    let range = address_range(text)?;
    let too_small = |net: &IpNet| !(net.contains(range.start()) && net.contains(range.end()));
    let Some(net) = net.filter(too_small) else { return Ok(range) };
    Err(invalid(format!("reaches outside the subnet {net}"), "correct the range or the subnet"))
}

/// One address, `FIRST-LAST`, or a subnet.
pub fn address_range(text: &str) -> Checked<RangeInclusive<IpAddr>> {
    if text.contains('/') && !text.contains('-') {
        return subnet(text).map(|net| net.network()..=net.broadcast());
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse::<IpAddr>(), last.trim().parse::<IpAddr>()) {
        (Ok(first), Ok(last)) if first <= last && first.is_ipv4() == last.is_ipv4() => {
            Ok(first..=last)
        }
        _ => Err(invalid(
            "is not an address, a range or a subnet",
            "write both ends in full, the lower first, as in 192.0.2.50-192.0.2.99",
        )),
    }
}
