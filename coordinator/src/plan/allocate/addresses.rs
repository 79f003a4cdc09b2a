//! Hands out static addresses, unique across all fleets, clusters and other guests' configs.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use drover_proto::{ClusterName, GroupName, pb};
use ipnet::IpNet;

use super::unverified_addresses::UnverifiedAddresses;
use crate::fleet::{AddressPool, Group, Network, Vm, VmSpec};
use crate::plan::cluster::{Cluster, Clusters, addresses_in};
use crate::plan::diff::Diff;
use crate::plan::model::{Input, Problems, count};
use crate::store::GuestRecord;

pub struct Addresses {
    /// For each of `Diff::new_vms`, one per entry of `pools_of`. Fewer only after an error.
    pub of_new_vms: Vec<Vec<IpAddr>>,
    /// The same for `Diff::existing` and `Diff::adoptions`.
    pub of_existing: Vec<Vec<IpAddr>>,
    pub of_adoptions: Vec<Vec<IpAddr>>,
    /// The first address of each VM of each group.
    pub of_groups: BTreeMap<GroupName, Vec<Option<IpAddr>>>,
    /// False when addresses ran out or the file has errors.
    pub complete: bool,
}

/// Every pool a VM has an address in, by NIC.
pub fn pools_of(spec: &VmSpec) -> impl Iterator<Item = (&Network, &AddressPool)> {
    let networks = spec.networks.iter().flatten().map(|network| &*network.value);
    networks.flat_map(|network| network.pools.iter().map(move |pool| (network, pool)))
}

#[derive(Clone, Copy)]
enum Holder<'a> {
    Record(&'a Cluster<'a>, &'a GuestRecord),
    Guest(&'a Cluster<'a>, &'a pb::Guest),
    Planned(&'a str),
}

impl Holder<'_> {
    fn describe(self) -> String {
        match self {
            Self::Record(cluster, record) => cluster.target_of(record),
            Self::Guest(cluster, guest) => cluster.describe(guest),
            Self::Planned(name) => name.to_owned(),
        }
    }

    /// A template never runs, so a VM may be given its address on purpose.
    fn is_live(&self) -> bool {
        !matches!(self, Self::Guest(_, guest) if guest.template)
    }
}

#[derive(Default)]
struct AddressBook<'a> {
    ips: HashMap<IpAddr, Holder<'a>>,
    macs: HashMap<String, Holder<'a>>,
    /// Where the search of each network's pool resumes; unset once the pool is exhausted.
    cursors: HashMap<(&'a str, IpNet), Option<IpAddr>>,
}

pub fn assign_addresses<'a>(
    input: &Input,
    clusters: &'a Clusters<'a>,
    diff: &Diff<'a>,
    problems: &mut Problems,
) -> Addresses {
    let mut book = AddressBook::new(clusters, diff);
    let existing = diff.existing.iter().map(|it| Claim {
        cluster: Some(&it.record.cluster).filter(|_| !it.is_unreachable()),
        ..Claim::new(it.group, it.vm, Some(it.record), it.guest)
    });
    let adoptions = diff.adoptions.iter().map(|it| Claim {
        cluster: Some(it.cluster),
        ..Claim::new(it.group, it.vm, None, Some(it.guest))
    });
    let new_vms = diff.new_vms.iter().map(|it| Claim {
        cluster: Some(it.cluster),
        previous: it.previous,
        ..Claim::new(it.group, it.vm, None, None)
    });
    let claims: Vec<_> = existing.chain(adoptions).chain(new_vms).collect();

    let mut slots: Vec<_> = claims.iter().map(|claim| book.take_fixed(claim, problems)).collect();
    for (claim, slots) in claims.iter().zip(&mut slots) {
        claim.keep_own(slots);
        book.keep_previous(claim, slots);
    }

    let mut unread = UnverifiedAddresses::new(input, clusters);
    for claim in &claims {
        let new = claim.vm.ips.iter().filter(|ip| !claim.own.contains(ip));
        new.for_each(|ip| unread.warn_of_fixed(claim.group, claim.vm, ip, problems));
    }

    let mut short: BTreeMap<_, (&AddressPool, usize)> = BTreeMap::new();
    for (claim, slots) in claims.iter().zip(&mut slots) {
        let open = pools_of(&claim.vm.spec).zip(slots).filter(|(_, slot)| slot.is_none());
        for ((network, pool), slot) in open {
            *slot = book.lowest(network, pool, &claim.vm.name);
            if let Some(cluster) = claim.cluster.filter(|_| slot.is_some()) {
                unread.check_pool(cluster, network, pool, problems);
            }
            // The `range` or `ip` that it lacks may be the key that had an error.
            if slot.is_none() && !(claim.group.flawed && pool.range.is_none()) {
                short.entry((&network.name, pool.subnet.value)).or_insert((pool, 0)).1 += 1;
            }
        }
    }
    for ((network, _), (pool, vms)) in &short {
        problems.errors.add(exhausted(network, pool, *vms));
    }

    let mut of_existing: Vec<Vec<_>> =
        slots.into_iter().map(|s| s.into_iter().flatten().collect()).collect();
    let groups = input.fleet.groups.iter();
    let mut of_groups: BTreeMap<_, _> =
        groups.map(|group| (group.name.value.clone(), vec![None; group.vms.len()])).collect();
    for (Claim { group, vm, own, .. }, ips) in claims.iter().zip(&of_existing) {
        let of_group = of_groups.get_mut(&group.name.value);
        // A scaled group may have gaps in its indexes.
        let position = group.vms.partition_point(|other| other.index < vm.index);
        if let Some(slot) = of_group.and_then(|ips| ips.get_mut(position)) {
            let unmanaged = || own.first().copied().filter(|_| vm.spec.networks.is_none());
            *slot = first_address(&vm.spec, ips).or_else(unmanaged);
        }
    }
    let mut of_adoptions = of_existing.split_off(diff.existing.len());
    let of_new_vms = of_adoptions.split_off(diff.adoptions.len());
    let complete = short.is_empty() && !input.fleet.flawed;
    Addresses { of_new_vms, of_existing, of_adoptions, of_groups, complete }
}

/// A VM of the file, with what it holds already.
struct Claim<'a> {
    /// Unset when the plan leaves the VM alone.
    cluster: Option<&'a ClusterName>,
    group: &'a Group,
    vm: &'a Vm,
    own: Vec<IpAddr>,
    /// In upper case.
    macs: Vec<String>,
    /// The record of a VM that is built again, whose addresses it gets if they are still free.
    previous: Option<&'a GuestRecord>,
}

impl<'a> Claim<'a> {
    fn new(
        group: &'a Group,
        vm: &'a Vm,
        record: Option<&GuestRecord>,
        guest: Option<&pb::Guest>,
    ) -> Self {
        let configured = guest.into_iter().flat_map(addresses_in);
        let own = record.into_iter().flat_map(GuestRecord::addresses).chain(configured).collect();
        let macs = record.into_iter().flat_map(macs_of).chain(guest.iter().flat_map(|g| &g.macs));
        let macs = macs.map(|mac| mac.to_uppercase()).collect();
        Self { cluster: None, group, vm, own, macs, previous: None }
    }

    /// A VM keeps an address for as long as it lies in the subnet, whatever becomes of `range`.
    fn keep_own(&self, slots: &mut [Option<IpAddr>]) {
        for (index, (_, pool)) in pools_of(&self.vm.spec).enumerate() {
            let fits = |ip: &IpAddr| {
                pool.subnet.contains(ip) && pool.gateway != Some(*ip) && !slots.contains(&Some(*ip))
            };
            let own = self.own.iter().copied().find(fits);
            if let Some(slot) = slots.get_mut(index) {
                *slot = slot.or(own);
            }
        }
    }
}

/// In the order of the guest spec: by NIC, IPv4 first.
fn first_address(spec: &VmSpec, ips: &[IpAddr]) -> Option<IpAddr> {
    let (network, _) = pools_of(spec).next()?;
    ips.iter().take(network.pools.len()).min().copied()
}

fn macs_of(record: &GuestRecord) -> impl Iterator<Item = &String> {
    record.recipes().flat_map(pb::Recipe::nics).flat_map(|nic| &nic.mac)
}

fn exhausted(network: &str, pool: &AddressPool, short: usize) -> pb::Problem {
    let vms = count(short, "VM");
    match &pool.range {
        Some(range) => {
            let (first, last) = (range.start(), range.end());
            let message =
                format!("network {network} has no free address for {vms} in {first}-{last}");
            let hint = "widen `range`; the gateway, DNS servers, `exclude` and addresses that other \
                        guests hold are skipped";
            range.place.problem(message).because(pb::Reason::Unschedulable).hint(hint)
        }
        None => (pool.subnet.place)
            .problem(format!("network {network} has no `range` to give {vms} an address from"))
            .hint("add a `range`, or give each VM an `ip` under `overrides`"),
    }
}

impl<'a> AddressBook<'a> {
    fn new(clusters: &'a Clusters<'a>, diff: &Diff<'a>) -> Self {
        let mut book = Self::default();
        for cluster in clusters.values() {
            for guest in cluster.guests.values() {
                let holder = Holder::Guest(cluster, guest);
                for ip in addresses_in(guest) {
                    if holder.is_live() || !book.ips.contains_key(&ip) {
                        book.ips.insert(ip, holder);
                    }
                }
                let macs = guest.macs.iter().filter(|_| holder.is_live());
                book.macs.extend(macs.map(|mac| (mac.to_uppercase(), holder)));
            }
            for record in cluster.records.iter().filter(|r| !diff.recreated.contains(&r.uid)) {
                let holder = Holder::Record(cluster, record);
                book.ips.extend(record.addresses().map(|ip| (ip, holder)));
                book.macs.extend(macs_of(record).map(|mac| (mac.to_uppercase(), holder)));
            }
        }
        book
    }

    /// Takes the addresses that the file fixes for a VM, leaving a gap for each other pool.
    fn take_fixed(&mut self, claim: &Claim<'a>, problems: &mut Problems) -> Vec<Option<IpAddr>> {
        let (group, vm) = (claim.group, claim.vm);
        let planned = Holder::Planned(&vm.name);
        let mut refuse = |cause: &str, problem| problems.errors.of_vm(group, vm, cause, || problem);
        let mut slots: Vec<_> = pools_of(&vm.spec).map(|_| None).collect();
        for ip in &vm.ips {
            if !claim.own.contains(ip)
                && let Some(holder) = self.ips.insert(ip.value, planned).filter(Holder::is_live)
            {
                let message = format!("{} is already the address of {}", **ip, holder.describe());
                let hint = "choose another, or leave `ip` out to get a free one";
                refuse("ip", ip.place.problem(message).hint(hint));
            }
            let mut open = pools_of(&vm.spec).zip(&mut slots).filter(|(_, slot)| slot.is_none());
            if let Some((_, slot)) = open.find(|((_, pool), _)| pool.subnet.contains(&ip.value)) {
                *slot = Some(ip.value);
            }
        }
        for mac in vm.macs().filter(|mac| !claim.macs.contains(mac)) {
            let Some(holder) = self.macs.insert(mac.value.clone(), planned) else { continue };
            let message =
                format!("{} is already the MAC address of {}", mac.value, holder.describe());
            refuse("mac", mac.place.problem(message).hint("choose another, or leave `mac` out"));
        }
        slots
    }

    fn keep_previous(&mut self, claim: &Claim<'a>, slots: &mut [Option<IpAddr>]) {
        let Some(previous) = claim.previous else { return };
        let open = pools_of(&claim.vm.spec).zip(slots).filter(|(_, slot)| slot.is_none());
        for ((network, pool), slot) in open {
            *slot = previous.addresses().find(|ip| {
                let in_range = pool.range.as_ref().is_some_and(|range| range.contains(ip));
                in_range && self.blocked_until(network, pool, *ip).is_none()
            });
            self.ips.extend(slot.map(|ip| (ip, Holder::Planned(&claim.vm.name))));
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

    /// The end of the blocked run that `ip` is in, if any, so that a vast `exclude` is one step.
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
