//! The `networks` section.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use drover_proto::vm_settings::Shape;
use ipnet::IpNet;

use crate::fleet::read::values::{self, Checked, invalid};
use crate::fleet::read::{Field, Fields, Layered, Reader};
use crate::fleet::text::{excerpt, suggest};
use crate::fleet::{AddressPool, Network, Spanned, known_keys};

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
    let fields = r.map(field, known_keys::NETWORK)?;
    let bridge =
        r.required(field, &fields, "bridge", "vmbr0").and_then(|it| r.value(it, values::bridge));
    let vlan = fields.read("vlan", |it| Some(r.number(it)?.value)).into_option();
    let mtu = fields.read("mtu", |it| r.unspanned(it, |text| mtu(text, it.shape))).into_option();
    let firewall = fields.read("firewall", |it| r.unspanned(it, values::boolean)).into_option();
    let dns = fields.read("dns", |it| r.list(it, 16, |r, it| r.unspanned(it, values::address)));
    let search =
        fields.read("search", |it| r.list(it, 16, |r, it| r.unspanned(it, values::domain)));
    let pools = pools(r, &fields);
    Some(Arc::new(Network {
        name: excerpt(name),
        bridge: bridge?,
        vlan,
        mtu,
        firewall,
        pools: pools?,
        dns: dns.into_option().unwrap_or_default(),
        search: search.into_option().unwrap_or_default(),
    }))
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
    let is_v6 = |pool: &AddressPool| pool.subnet.addr().is_ipv6();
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
    let subnet = fields.read(subnet_key, |it| r.value(it, subnet));
    let net = subnet.get().map(|subnet| subnet.value);
    let gateway = fields.read(gateway_key, |it| r.unspanned(it, |text| gateway(text, net)));
    let range = fields.read(range_key, |it| r.value(it, |text| range(text, net)));
    match subnet {
        Layered::Set(subnet) if !range.is_invalid() => Layered::Set(AddressPool {
            subnet,
            gateway: gateway.into_option(),
            range: range.into_option(),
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

fn gateway(text: &str, net: Option<IpNet>) -> Checked<IpAddr> {
    let address = values::address(text)?;
    let Some(net) = net else { return Ok(address) };
    // IPv6 routers are commonly reached by their link-local address.
    let on_link = matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
    if is_host_of(&net, address) || on_link && net.addr().is_ipv6() {
        return Ok(address);
    }
    Err(invalid(format!("is not a host of the subnet {net}"), "correct the gateway or the subnet"))
}

fn range(text: &str, net: Option<IpNet>) -> Checked<RangeInclusive<IpAddr>> {
    let range = address_range(text)?;
    let too_small = |net: &IpNet| !(net.contains(range.start()) && net.contains(range.end()));
    let Some(net) = net.filter(too_small) else { return Ok(range) };
    Err(invalid(format!("reaches outside the subnet {net}"), "correct the range or the subnet"))
}

/// One address, `FIRST-LAST`, or a subnet.
fn address_range(text: &str) -> Checked<RangeInclusive<IpAddr>> {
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
