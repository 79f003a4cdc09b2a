//! Finds the guests of one fleet, cluster or subnet, and those with work, without looking at all the others.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use drover_proto::{ClusterName, Uid};
use ipnet::IpNet;

use super::{EndState, GuestRecord, Lifecycle, Records, Role};

/// Looking a guest up costs about as much as looking at this many in a row.
const LOOKUP_COST: usize = 8;

/// Kept only where every change goes through [`Records::apply`]. Without it, all guests are looked at.
#[derive(Clone, Debug, Default)]
pub struct Index(Option<BTreeMap<Key, BTreeSet<Uid>>>);

/// It says nothing that the records do not.
impl PartialEq for Index {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Fleet(String),
    Cluster(ClusterName),
    Address(IpAddr),
    Restless,
    Expiring,
}

impl Key {
    fn all_of(guest: &GuestRecord) -> impl Iterator<Item = Self> {
        let fleet = Self::Fleet(guest.fleet_name().to_owned());
        let keys = [fleet, Self::Cluster(guest.cluster.clone()), Self::Restless, Self::Expiring];
        keys.into_iter().filter(|key| key.fits(guest)).chain(guest.addresses().map(Self::Address))
    }

    fn fits(&self, guest: &GuestRecord) -> bool {
        match self {
            Self::Fleet(name) => guest.fleet().is_some_and(|it| **it == **name),
            Self::Cluster(name) => guest.cluster == *name,
            Self::Address(ip) => guest.addresses().any(|it| it == *ip),
            Self::Restless => !is_at_rest(guest),
            Self::Expiring => guest.expiry.is_some(),
        }
    }
}

fn is_at_rest(guest: &GuestRecord) -> bool {
    matches!(guest.lifecycle(), Lifecycle::Idle(EndState::Ready | EndState::Stopped))
        && !matches!(guest.role, Role::Scratch { .. })
        && !guest.is_baking()
        && !guest.settling
        && !guest.still_needs_donor()
        && guest.hooks.failure.is_none()
        && guest.next_hook().is_none()
}

impl Index {
    pub(super) fn add(&mut self, guest: &GuestRecord) {
        let Some(sets) = &mut self.0 else { return };
        for key in Key::all_of(guest) {
            sets.entry(key).or_default().insert(guest.uid.clone());
        }
    }

    pub(super) fn remove(&mut self, guest: &GuestRecord) {
        let Some(sets) = &mut self.0 else { return };
        for key in Key::all_of(guest) {
            if sets.get_mut(&key).is_some_and(|set| set.remove(&guest.uid) && set.is_empty()) {
                sets.remove(&key);
            }
        }
    }
}

/// Each of these gives its guests in the order of their uids.
impl Records {
    pub(crate) fn keep_index(&mut self) {
        self.index = Index(Some(BTreeMap::new()));
        self.guests.values().for_each(|guest| self.index.add(guest));
    }

    pub(crate) fn of_fleet(&self, fleet: &str) -> impl Iterator<Item = &GuestRecord> + use<'_> {
        self.with_key(Key::Fleet(fleet.to_owned()))
    }

    pub(crate) fn of_cluster(
        &self,
        name: &ClusterName,
    ) -> impl Iterator<Item = &GuestRecord> + use<'_> {
        self.with_key(Key::Cluster(name.clone()))
    }

    /// Those with a static address there.
    pub(crate) fn in_subnet(&self, subnet: IpNet) -> Vec<&GuestRecord> {
        let Some(sets) = &self.index.0 else {
            return self
                .guests
                .values()
                .filter(|it| it.addresses().any(|ip| subnet.contains(&ip)))
                .collect();
        };
        let held = sets.range(Key::Address(subnet.network())..=Key::Address(subnet.broadcast()));
        let uids = BTreeSet::from_iter(held.flat_map(|(_, uids)| uids));
        uids.into_iter().filter_map(|uid| self.guests.get(uid)).collect()
    }

    /// All but those that have succeeded and have nothing queued, owed or to clear up.
    pub(crate) fn restless(&self) -> impl Iterator<Item = &GuestRecord> {
        self.with_key(Key::Restless)
    }

    /// Those that have an expiry.
    pub(crate) fn expiring(&self) -> impl Iterator<Item = &GuestRecord> {
        self.with_key(Key::Expiring)
    }

    fn with_key(&self, key: Key) -> impl Iterator<Item = &GuestRecord> {
        static NONE: BTreeSet<Uid> = BTreeSet::new();
        let listed = self.index.0.as_ref().map(|sets| sets.get(&key).unwrap_or(&NONE));
        let fitting = || self.guests.values().filter(|it| key.fits(it)).map(|it| &it.uid);
        debug_assert!(listed.is_none_or(|it| fitting().eq(it)), "the index of {key:?} is stale");
        let few = listed.filter(|uids| uids.len() * LOOKUP_COST <= self.guests.len());
        let all = few.is_none().then(|| self.guests.values().filter(move |it| key.fits(it)));
        few.into_iter()
            .flatten()
            .filter_map(|uid| self.guests.get(uid))
            .chain(all.into_iter().flatten())
    }
}

#[cfg(test)]
mod tests {
    use drover_proto::pb;

    use super::*;
    use crate::store::Change;
    use crate::store::tests::vm;

    #[test]
    fn a_guest_is_found_where_it_is_now_and_nowhere_once_it_is_gone() {
        let mut records = Records::default();
        (1..=20).for_each(|n| records.apply(vm("web", n).into()));
        records.keep_index();
        let (mut moved, other) = (vm("web", 7), "other".parse::<ClusterName>().unwrap());
        let home = std::mem::replace(&mut moved.cluster, other.clone());
        records.apply(moved.clone().into());
        assert_eq!(Vec::from_iter(records.of_cluster(&other)), [&moved]);
        assert_eq!(records.of_cluster(&home).count(), 19);
        records.apply(Change::DropGuest(moved.uid.clone()));
        assert_eq!(records.of_cluster(&other).count(), 0);
        assert_eq!(
            (records.of_fleet(moved.fleet_name()).count(), records.restless().count()),
            (19, 19)
        );
    }

    #[test]
    fn a_subnet_has_the_guests_up_to_both_of_its_ends() {
        let mut records = Records::default();
        for (n, address) in
            (1..).zip(["192.0.1.255/16", "192.0.2.0/16", "192.0.2.255/16", "192.0.3.0/16"])
        {
            let mut record = vm("web", n);
            let nic = pb::Nic { ipv4: Some(address.into()), ..Default::default() };
            record.recipe.settings = Some(pb::Settings {
                nics: Some(pb::Nics { list: vec![nic], ..Default::default() }),
                ..Default::default()
            });
            records.apply(record.into());
        }
        let names = |records: &Records| {
            Vec::from_iter(
                records
                    .in_subnet("192.0.2.0/24".parse().unwrap())
                    .iter()
                    .map(|it| it.name.to_string()),
            )
        };
        let scanned = names(&records);
        records.keep_index();
        assert_eq!((scanned.len(), names(&records)), (2, scanned));
    }
}
