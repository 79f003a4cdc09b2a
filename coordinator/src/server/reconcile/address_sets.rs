//! The addresses of each group that a firewall names.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::firewall::set_key;

use crate::server::prelude::*;

/// The keys of the sets that a record's firewall names.
pub fn named_by(record: &GuestRecord) -> impl Iterator<Item = String> {
    let firewall = record.recipe.settings.iter().flat_map(|settings| &settings.firewall);
    firewall.flat_map(|it| &it.peer_groups).map(|group| set_key(record.fleet_name(), group))
}

/// The sets that `guests` name. A VM is in its group's set for as long as it holds its addresses, so that no
/// other VM has one that is in it.
pub fn by_key(records: &Records, guests: &[&GuestRecord]) -> BTreeMap<String, pb::AddressSet> {
    let (mut sets, mut fleets) = (BTreeMap::new(), BTreeSet::new());
    for guest in guests {
        for key in named_by(guest) {
            sets.insert(key, BTreeSet::new());
            fleets.insert(guest.fleet_name());
        }
    }
    let members = fleets.into_iter().flat_map(|fleet| records.of_fleet(fleet));
    for record in members.filter(|it| it.state() != pb::report::State::Gone) {
        if let Some(set) = record.vm().and_then(|vm| sets.get_mut(&set_key(&vm.fleet, &vm.group))) {
            set.extend(record.addresses());
        }
    }
    let listed = |set: BTreeSet<std::net::IpAddr>| pb::AddressSet {
        addresses: set.iter().map(ToString::to_string).collect(),
    };
    sets.into_iter().map(|(key, set)| (key, listed(set))).collect()
}
