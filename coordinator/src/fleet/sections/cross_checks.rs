//! Checks between groups. What fails one is taken out, so the planner sees a consistent fleet.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use drover_proto::GroupName;

use crate::fleet::firewall::Peer;
use crate::fleet::read::Reader;
use crate::fleet::text::suggest;
use crate::fleet::{Fleet, Group, Span, Spanned, Vm};

pub fn check(r: &mut Reader, fleet: &mut Fleet) {
    unique_names(r, fleet);
    unique_vmids(r, &mut fleet.groups);
    unique_addresses(r, &mut fleet.groups);
    references(r, fleet);
    firewall_peers(r, fleet);
    cycles(r, &mut fleet.groups);
}

/// Who first asked for each thing that only one VM can have.
struct Claims<K>(HashMap<K, String>);

impl<K: Hash + Eq> Claims<K> {
    /// The earlier holder, if there is one.
    fn claim(&mut self, r: &Reader, key: K, vm: &str, place: &Span) -> Option<&str> {
        match self.0.entry(key) {
            Entry::Occupied(holder) => Some(holder.into_mut()),
            Entry::Vacant(free) => {
                free.insert(format!("{vm} ({}, {})", place.path, r.sources.describe(place)));
                None
            }
        }
    }
}

/// Host names ignore case.
fn unique_names(r: &mut Reader, fleet: &mut Fleet) {
    let mut claims = Claims(HashMap::new());
    fleet.groups.retain(|group| {
        let owner = format!("group {}", group.name.value);
        for Spanned { value: name, place } in group.vms.iter().map(|vm| &vm.name) {
            if let Some(holder) = claims.claim(r, name.to_ascii_lowercase(), &owner, place) {
                let message = format!("{owner} names a VM `{name}`, and so does {holder}");
                r.error(place, message, "names are unique in a fleet; put {group} in the pattern");
                fleet.broken_groups.insert(group.name.to_string());
                return false;
            }
        }
        true
    });
}

fn unique_vmids(r: &mut Reader, groups: &mut [Group]) {
    let mut claims = Claims(HashMap::new());
    for group in groups {
        let cluster = group.cluster.as_ref().map(|cluster| cluster.value.clone());
        let mut reported = BTreeSet::new();
        for vm in &mut group.vms {
            let Some(Spanned { value: vmid, place }) = &vm.vmid else { continue };
            let Some(holder) = claims.claim(r, (cluster.clone(), *vmid), &vm.name, place) else {
                continue;
            };
            if reported.insert(place.path.clone()) {
                let message = format!("VMID {vmid} goes to both {} and {holder}", vm.name.value);
                r.error(place, message, "a group's VMIDs count up from its `vmid`; move one clear");
            }
            vm.vmid = None;
        }
    }
}

fn unique_addresses(r: &mut Reader, groups: &mut [Group]) {
    let (mut macs, mut ips) = (Claims(HashMap::new()), Claims(HashMap::new()));
    for group in groups {
        let cluster = group.cluster.as_ref().map(|cluster| cluster.value.clone());
        for vm in &mut group.vms {
            let name = &vm.name.value;
            let is_taken = |r: &mut Reader, what: String, place: &Span, holder: Option<&str>| {
                if let Some(holder) = holder {
                    let message = format!("{what} goes to both {name} and {holder}");
                    r.error(place, message, "change one");
                }
                holder.is_some()
            };
            let mut has_twin = |Spanned { value, place }: &Spanned<String>| {
                let holder = macs.claim(r, value.clone(), name, place);
                is_taken(r, format!("MAC {value}"), place, holder)
            };
            if vm.macs().filter(|mac| has_twin(mac)).count() > 0 {
                vm.mac = None;
            }
            vm.ips.retain(|Spanned { value: ip, place }| {
                // Separate segments may use the same addresses.
                let mut networks = vm.spec.networks.iter().flatten();
                let network =
                    networks.find(|it| it.pools.iter().any(|pool| pool.subnet.contains(ip)));
                let segment = network.map(|it| (cluster.clone(), it.bridge.value.clone(), it.vlan));
                let holder = ips.claim(r, (segment, *ip), name, place);
                !is_taken(r, format!("address {ip}"), place, holder)
            });
        }
    }
}

fn references(r: &mut Reader, fleet: &mut Fleet) {
    let starts = |group: &Group| group.vms.iter().filter(|vm| vm.spec.start).count();
    let all_start: BTreeMap<GroupName, bool> =
        fleet.groups.iter().map(|it| (it.name.value.clone(), starts(it) == it.vms.len())).collect();
    let exists = |r: &mut Reader, Spanned { value: name, place }: &Spanned<GroupName>| {
        let known = all_start.contains_key(name);
        if !known && !fleet.broken_groups.contains(name.as_str()) && !r.errors.is_full() {
            let hint = suggest(name, "groups", all_start.keys().map(GroupName::as_str));
            r.error(place, format!("{} is `{name}`, which is no group", place.path), hint);
        }
        known
    };
    for group in &mut fleet.groups {
        let waits = starts(group) > 0;
        group.apart_from.retain(|other| {
            if *other == group.name {
                let message = format!("{} names its own group", other.place.path);
                let hint = "to keep its VMs on separate nodes, use `spread: node`";
                r.error(&other.place, message, hint);
            }
            *other != group.name && exists(r, other)
        });
        group.after.retain(|other| {
            let never_ready = waits && all_start.get(&other.value) == Some(&false);
            if never_ready {
                let Spanned { value: name, place } = other;
                let message = format!("{} is `{name}`, which has `start: false`", place.path);
                let hint = "a VM that is not started is never ready; start it, or do not wait";
                r.error(place, message, hint);
            }
            !never_ready && exists(r, other)
        });
    }
}

/// Each VM's firewall file lists the addresses of the groups it names, and Proxmox keeps all such files in memory.
const MAX_PEER_ADDRESSES: usize = 250_000;

fn firewall_peers(r: &mut Reader, fleet: &Fleet) {
    let is_static = |vm: &Vm| {
        vm.spec.is_broken(&["networks"])
            || vm.spec.networks.iter().flatten().any(|it| !it.pools.is_empty())
    };
    let groups: BTreeMap<_, _> = (fleet.groups.iter())
        .map(|it| (&it.name.value, (it.vms.len(), it.vms.iter().find(|vm| !is_static(vm)))))
        .collect();
    let mut addresses = 0;
    for group in &fleet.groups {
        for peer in
            group.specs().filter_map(|spec| spec.firewall.as_ref()).flat_map(|it| it.peers())
        {
            let (Peer::Group(name), place) = (&peer.value, &peer.place) else { continue };
            match groups.get(name) {
                _ if r.errors.is_full() => return,
                Some((_, Some(vm))) => {
                    let message = format!(
                        "{} is `{name}`, but {} has no static address",
                        place.path, vm.name.value
                    );
                    r.error(
                        place,
                        message,
                        "give that group a network with a `subnet`, or name a subnet here",
                    );
                }
                None if !fleet.broken_groups.contains(name.as_str()) => {
                    let hint = suggest(name, "groups", groups.keys().map(|it| it.as_str()));
                    r.error(place, format!("{} is `{name}`, which is no group", place.path), hint);
                }
                _ => {}
            }
        }
        for firewall in group.vms.iter().filter_map(|vm| vm.spec.firewall.as_ref()) {
            addresses += firewall
                .peer_groups()
                .iter()
                .filter_map(|it| groups.get(it))
                .map(|it| it.0)
                .sum::<usize>();
            if addresses > MAX_PEER_ADDRESSES {
                let message = format!(
                    "the fleet's firewalls would list more than {MAX_PEER_ADDRESSES} VMs in all"
                );
                return r.error(&firewall.place, message, "name a subnet instead of a large group");
            }
        }
    }
}

/// Walks `after` depth first, and drops each edge that leads back into the walk.
fn cycles(r: &mut Reader, groups: &mut [Group]) {
    let index: BTreeMap<GroupName, usize> =
        groups.iter().enumerate().map(|(index, group)| (group.name.value.clone(), index)).collect();
    let mut entered = vec![false; groups.len()];
    let mut finished = entered.clone();
    for root in 0..groups.len() {
        // Each group on the walk, and the next of its edges to follow.
        let mut walk = if entered[root] { Vec::new() } else { vec![(root, 0)] };
        while let Some((group, edge)) = walk.pop() {
            entered[group] = true;
            let Some(&next) = groups[group].after.get(edge).and_then(|name| index.get(&name.value))
            else {
                finished[group] = true;
                continue;
            };
            if entered[next] && !finished[next] {
                let place = groups[group].after.remove(edge).place;
                walk.push((group, edge));
                if !r.errors.is_full() {
                    let around = walk.iter().map(|step| step.0).skip_while(|step| *step != next);
                    let names: Vec<_> =
                        around.chain([next]).map(|it| groups[it].name.as_str()).collect();
                    let message = format!("`after` forms a cycle: {}", names.join(" after "));
                    r.error(&place, message, "none of these could start first; remove one link");
                }
            } else {
                walk.push((group, edge + 1));
                walk.extend((!entered[next]).then_some((next, 0)));
            }
        }
    }
}
