//! Where records have changed since assignments were last sent, so that other clusters cost no work.

use std::collections::BTreeSet;

use drover_proto::{ClusterName, FleetName};

use crate::store::{Change, GuestRecord, Records};

#[derive(Default)]
pub struct Changed {
    clusters: BTreeSet<ClusterName>,
    fleets: BTreeSet<FleetName>,
}

impl Changed {
    /// Before the records take the change.
    pub fn note(&mut self, records: &Records, change: &Change) {
        let guests = match change {
            Change::PutGuest(record) => [Some(&**record), records.guest(&record.uid)],
            Change::DropGuest(uid) => [records.guest(uid), None],
            Change::PutNode(record) => {
                self.clusters.insert(record.id.cluster.clone());
                return;
            }
            _ => return,
        };
        for guest in guests.into_iter().flatten() {
            self.clusters.insert(guest.cluster.clone());
            self.fleets.extend(guest.fleet().cloned());
        }
    }

    /// The clusters whose assignments may differ now. An order depends on the other VMs of its fleet,
    /// wherever they are, and that of an import on an image that may arrive at any time.
    pub fn clusters<'a>(&'a self, records: &'a Records) -> BTreeSet<&'a ClusterName> {
        let may_differ = |it: &&GuestRecord| match it.fleet() {
            Some(fleet) => self.fleets.contains(fleet),
            None => it.is_being_built(),
        };
        let mut clusters = BTreeSet::from_iter(&self.clusters);
        clusters.extend(records.guests.values().filter(may_differ).map(|it| &it.cluster));
        clusters
    }
}
