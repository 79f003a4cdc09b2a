//! Hands out static addresses, unique across all fleets, clusters and other guests' configs.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use drover_proto::{GroupName, pb};
use ipnet::IpNet;

use super::Input;
use super::diff::{Build, Diff};
use super::problems::Problems;
use super::view::{Clusters, describe_guest, target_of};
use super::words::count;
use crate::fleet::{AddressPool, Network, VmSpec};
use crate::store::GuestRecord;

pub struct Addresses {
    /// For each of `Diff::builds`, one per entry of `pools`. Fewer only after an error.
    pub of_builds: Vec<Vec<IpAddr>>,
    /// The first address of each VM of each group.
    pub of_groups: BTreeMap<GroupName, Vec<Option<IpAddr>>>,
    pub complete: bool,
}

/// Every pool a VM has an address in, by NIC.
pub fn pools(spec: &VmSpec) -> impl Iterator<Item = (&Network, &AddressPool)> {
    let networks = spec.networks.iter().flatten().map(|network| &*network.value);
    networks.flat_map(|network| network.pools.iter().map(move |pool| (network, pool)))
}

#[derive(Clone, Copy)]
enum Holder<'a> {
    Record(&'a GuestRecord),
    Guest(&'a pb::Guest),
    Planned(&'a str),
}

impl Holder<'_> {
    fn describe(self) -> String {
        match self {
            Self::Record(record) => target_of(record),
            Self::Guest(guest) => describe_guest(guest),
            Self::Planned(name) => name.to_owned(),
        }
    }

    /// A template never runs, so a VM may be given its address on purpose.
    fn is_live(&self) -> bool {
        !matches!(self, Self::Guest(guest) if guest.template)
    }
}

#[derive(Default)]
struct Book<'a> {
    ips: HashMap<IpAddr, Holder<'a>>,
    macs: HashMap<String, Holder<'a>>,
    /// Where the search of each network's pool goes on; unset once it is exhausted.
    cursors: HashMap<(&'a str, IpNet), Option<IpAddr>>,
}

pub fn assign<'a>(
    input: &Input,
    clusters: &Clusters<'a>,
    diff: &Diff<'a>,
    problems: &mut Problems,
) -> Addresses {
    let mut book = Book::new(clusters, diff);
    let mut slots: Vec<_> = diff.builds.iter().map(|build| book.pinned(build, problems)).collect();
    for (build, slots) in diff.builds.iter().zip(&mut slots) {
        book.keep_previous(build, slots);
    }

    let mut short: BTreeMap<_, (&AddressPool, usize)> = BTreeMap::new();
    for (build, slots) in diff.builds.iter().zip(&mut slots) {
        for ((network, pool), slot) in pools(&build.vm.spec).zip(slots).filter(|(_, s)| s.is_none())
        {
            *slot = book.lowest(network, pool, &build.vm.name);
            if slot.is_none() {
                short.entry((&network.name, pool.subnet.value)).or_insert((pool, 0)).1 += 1;
            }
        }
    }
    for ((network, _), (pool, vms)) in &short {
        problems.errors.add(exhausted(network, pool, *vms));
    }

    let of_builds: Vec<Vec<_>> =
        slots.into_iter().map(|s| s.into_iter().flatten().collect()).collect();
    let groups = input.fleet.groups.iter();
    let mut of_groups: BTreeMap<_, _> =
        groups.map(|group| (group.name.value.clone(), vec![None; group.vms.len()])).collect();
    let kept = diff.kept.iter().map(|kept| (kept.group, kept.vm, addresses_of(kept.record).next()));
    let built = diff.builds.iter().zip(&of_builds);
    let built =
        built.map(|(build, ips)| (build.group, build.vm, first_address(&build.vm.spec, ips)));
    for (group, vm, ip) in kept.chain(built) {
        let of_group = of_groups.get_mut(&group.name.value);
        if let Some(slot) = of_group.and_then(|ips| ips.get_mut(vm.index as usize)) {
            *slot = ip;
        }
    }
    Addresses { of_builds, of_groups, complete: short.is_empty() }
}

/// As its recipe will list them: by NIC, IPv4 first.
fn first_address(spec: &VmSpec, ips: &[IpAddr]) -> Option<IpAddr> {
    let (network, _) = pools(spec).next()?;
    ips.iter().take(network.pools.len()).min().copied()
}

fn addresses_of(record: &GuestRecord) -> impl Iterator<Item = IpAddr> {
    record.recipe.addresses().filter_map(|address| address.parse().ok())
}

fn exhausted(network: &str, pool: &AddressPool, short: usize) -> pb::Problem {
    let vms = count(short, "VM");
    match &pool.range {
        Some(range) => {
            let (first, last) = (range.start(), range.end());
            (range.place.problem(format!("network {network} has no free address for {vms} in {first}-{last}")))
                .because(pb::Reason::Unschedulable)
                .hint("widen `range`; the gateway, DNS servers, `exclude` and addresses that other guests hold are skipped")
        }
        None => (pool.subnet.place)
            .problem(format!("network {network} has no `range` to give {vms} an address from"))
            .hint("add a `range`, or give each VM an `ip` under `overrides`"),
    }
}

impl<'a> Book<'a> {
    fn new(clusters: &Clusters<'a>, diff: &Diff<'a>) -> Self {
        let mut book = Self::default();
        for cluster in clusters.values() {
            for guest in cluster.guests.values() {
                let ips = guest.addresses.iter().filter_map(|address| address.parse().ok());
                book.hold(Holder::Guest(guest), ips, guest.macs.iter());
            }
            for record in cluster.records.iter().filter(|r| !diff.replanned.contains(&r.uid)) {
                let macs = record.recipe.nics().iter().flat_map(|nic| &nic.mac);
                book.hold(Holder::Record(record), addresses_of(record), macs);
            }
        }
        book
    }

    fn hold<'m>(
        &mut self,
        holder: Holder<'a>,
        ips: impl Iterator<Item = IpAddr>,
        macs: impl Iterator<Item = &'m String>,
    ) {
        if holder.is_live() {
            self.ips.extend(ips.map(|ip| (ip, holder)));
            self.macs.extend(macs.map(|mac| (mac.to_uppercase(), holder)));
        } else {
            for ip in ips {
                self.ips.entry(ip).or_insert(holder);
            }
        }
    }

    /// Takes the addresses the file gives a VM, leaving a gap for each pool it gives none in.
    fn pinned(&mut self, build: &Build<'a>, problems: &mut Problems) -> Vec<Option<IpAddr>> {
        let (group, vm) = (build.group, build.vm);
        let me = Holder::Planned(&vm.name);
        let mut refuse =
            |cause: &str, problem| problems.errors.of_vm(&group.name, &vm.name, cause, || problem);
        let mut slots: Vec<_> = pools(&vm.spec).map(|_| None).collect();
        for ip in &vm.ips {
            if let Some(holder) = self.ips.insert(ip.value, me).filter(Holder::is_live) {
                let message =
                    format!("{} is already the address of {}", ip.value, holder.describe());
                refuse(
                    "ip",
                    ip.place
                        .problem(message)
                        .hint("choose another, or leave `ip` out to get a free one"),
                );
            }
            let mut open = pools(&vm.spec).zip(&mut slots).filter(|(_, slot)| slot.is_none());
            if let Some((_, slot)) = open.find(|((_, pool), _)| pool.subnet.contains(&ip.value)) {
                *slot = Some(ip.value);
            }
        }
        if let Some(mac) = &vm.mac
            && let Some(holder) = self.macs.insert(mac.value.clone(), me)
        {
            let message =
                format!("{} is already the MAC address of {}", mac.value, holder.describe());
            refuse("mac", mac.place.problem(message).hint("choose another, or leave `mac` out"));
        }
        slots
    }

    fn keep_previous(&mut self, build: &Build<'a>, slots: &mut [Option<IpAddr>]) {
        let Some(previous) = build.previous else { return };
        for ((network, pool), slot) in pools(&build.vm.spec).zip(slots).filter(|(_, s)| s.is_none())
        {
            *slot = addresses_of(previous).find(|ip| {
                let in_range = pool.range.as_ref().is_some_and(|range| range.contains(ip));
                in_range && self.blocked_until(network, pool, *ip).is_none()
            });
            self.ips.extend(slot.map(|ip| (ip, Holder::Planned(&build.vm.name))));
        }
    }

    fn lowest(&mut self, network: &'a Network, pool: &AddressPool, vm: &'a str) -> Option<IpAddr> {
        let range = pool.range.as_ref()?;
        let key = (network.name.as_str(), pool.subnet.value);
        let mut next = self.cursors.get(&key).copied().unwrap_or(Some(*range.start()));
        while let Some(last) = next.and_then(|ip| self.blocked_until(network, pool, ip)) {
            next = successor(last).filter(|ip| range.contains(ip));
        }
        self.cursors.insert(key, next);
        self.ips.extend(next.map(|ip| (ip, Holder::Planned(vm))));
        next
    }

    /// The last address of the run that cannot be given out, so a vast `exclude` is one step.
    fn blocked_until(&self, network: &Network, pool: &AddressPool, ip: IpAddr) -> Option<IpAddr> {
        if let Some(excluded) = pool.exclude.iter().find(|excluded| excluded.contains(&ip)) {
            return Some(*excluded.end());
        }
        let subnet = pool.subnet.value;
        let point_to_point = subnet.max_prefix_len() - subnet.prefix_len() <= 1;
        let edge = ip == subnet.network() || (ip.is_ipv4() && ip == subnet.broadcast());
        let serves = pool.gateway == Some(ip) || network.dns.contains(&ip);
        (serves || (edge && !point_to_point) || self.ips.contains_key(&ip)).then_some(ip)
    }
}

fn successor(ip: IpAddr) -> Option<IpAddr> {
    Some(match ip {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits().checked_add(1)?).into(),
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits().checked_add(1)?).into(),
    })
}
