//! The addresses of each group that a firewall names.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::firewall::set_key;

use crate::plan::addresses_of;
use crate::server::prelude::*;

/// The keys of the sets that a record's firewall names.
pub fn named_by(record: &GuestRecord) -> impl Iterator<Item = String> {
    let firewall = record.recipe.settings.iter().flat_map(|settings| &settings.firewall);
    firewall.flat_map(|it| &it.peer_groups).map(|group| set_key(record.fleet_name(), group))
}

/// A VM is in its group's set for as long as it holds its addresses, so that no other VM has one that is in it.
pub fn by_key(records: &Records) -> BTreeMap<String, pb::AddressSet> {
    let mut sets = BTreeMap::from_iter(
        records.guests.values().flat_map(named_by).map(|key| (key, BTreeSet::new())),
    );
    if !sets.is_empty() {
        for (record, vm) in records.vms().filter(|(it, _)| it.state() != pb::report::State::Gone) {
            if let Some(set) = sets.get_mut(&set_key(&vm.fleet, &vm.group)) {
                set.extend(addresses_of(record));
            }
        }
    }
    let listed = |set: BTreeSet<std::net::IpAddr>| pb::AddressSet {
        addresses: set.iter().map(ToString::to_string).collect(),
    };
    sets.into_iter().map(|(key, set)| (key, listed(set))).collect()
}
