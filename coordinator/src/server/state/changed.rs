//! What changes to the records concern, so that the reconciler spends nothing on the rest.

use std::collections::BTreeSet;

use drover_proto::{ClusterName, FleetName, pb};

use crate::store::{Change, GuestRecord, Records};

/// Since assignments were last sent.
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
        let members = self.fleets.iter().flat_map(|fleet| records.of_fleet(fleet));
        let others = records.restless().filter(|it| it.fleet().is_none() && it.is_being_built());
        let mut clusters = BTreeSet::from_iter(&self.clusters);
        clusters.extend(members.chain(others).map(|it| &it.cluster));
        clusters
    }
}

/// Before the records take the change. A command may have written secrets that it then had no use for.
pub fn may_free_secrets(records: &Records, change: &Change) -> bool {
    fn secrets(guest: Option<&GuestRecord>) -> impl Iterator<Item = &str> {
        guest.into_iter().flat_map(GuestRecord::recipes).flat_map(pb::Recipe::secrets)
    }
    match change {
        Change::PutGuest(record) => !secrets(records.guest(&record.uid)).eq(secrets(Some(record))),
        Change::DropGuest(uid) => secrets(records.guest(uid)).next().is_some(),
        Change::PutFleet(_) | Change::DropFleet(_) | Change::History(_) => true,
        _ => false,
    }
}
