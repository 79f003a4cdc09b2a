//! Guests that carry a drover marker but have no record.

use std::collections::BTreeMap;

use drover_proto::pb;

use super::guests::describe_guest;
use super::view::{Cluster, Clusters};
use crate::fleet::Group;
use crate::plan::model::Input;
use crate::store::Records;

#[derive(Clone, Copy)]
pub struct UnrecordedGuest<'a> {
    pub guest: &'a pb::Guest,
    pub mark: &'a pb::Mark,
    /// Set when the marker is not this coordinator's.
    pub other_ca: Option<&'a str>,
}

impl<'a> UnrecordedGuest<'a> {
    /// An agent shows a marker only on the VMID that it names, so a hand-made clone has none.
    pub fn of(guest: &'a pb::Guest) -> Option<Self> {
        let own = guest.mark.as_ref().map(|mark| (mark, None));
        let other = guest.other_mark.as_ref().map(|mark| (mark, Some(guest.other_ca.as_str())));
        own.or(other).map(|(mark, other_ca)| Self { guest, mark, other_ca })
    }

    /// Its marker belongs to another coordinator, which is still running.
    pub fn has_live_owner(&self, cluster: &Cluster) -> bool {
        self.other_ca.is_some_and(|ca| is_ca_live(cluster, ca))
    }

    /// An operator has removed its node with `--force`, and that node has not joined again.
    pub fn was_forgotten(&self, cluster: &Cluster, records: &Records) -> bool {
        let is_listed = records
            .fleets
            .get(self.mark.fleet.as_str())
            .is_some_and(|it| it.forgotten.contains(self.mark.uid.as_str()));
        is_listed
            && !records
                .nodes
                .keys()
                .any(|id| id.cluster == *cluster.name && *id.name == *self.guest.node)
    }

    pub fn describe(&self) -> String {
        let pb::Mark { fleet, name, .. } = self.mark;
        let slash = if fleet.is_empty() { "" } else { "/" };
        format!("{} is marked as {fleet}{slash}{name}", describe_guest(self.guest))
    }

    /// The error that keeps a duplicate from being built, and the guest from being taken unasked.
    pub fn refusal(&self, group: &Group) -> pb::Problem {
        let (what, place) = (self.describe(), &group.name.place);
        let Some(ca) = self.other_ca else {
            let hint = format!(
                "`drover recover FILE` recovers it unchanged; \
                 to have it built again, run `qm destroy {}` there",
                self.guest.vmid
            );
            return place.problem(what + ", but the coordinator has no record of it").hint(hint);
        };
        let hint = format!(
            "if that one is lost, `drover recover FILE --from {}` recovers its VMs unchanged; \
             if not, start it and its agents, or give this fleet another name",
            shlex::try_quote(ca).unwrap_or_default()
        );
        place
            .problem(format!("{what} by another coordinator (CA {})", ca.escape_debug()))
            .hint(hint)
    }
}

pub fn is_ca_live(cluster: &Cluster, ca: &str) -> bool {
    cluster.nodes.iter().any(|node| node.inventory.live_cas.iter().any(|live| live == ca))
}

pub fn unrecorded_guests<'a>(cluster: &Cluster<'a>, records: &Records) -> Vec<UnrecordedGuest<'a>> {
    let is_recorded = |marked: &UnrecordedGuest| {
        let record = records.guests.get(marked.mark.uid.as_str());
        marked.other_ca.is_none() && record.is_some_and(|it| it.vmid.get() == marked.guest.vmid)
    };
    let marked = cluster.guests.values().filter_map(|guest| UnrecordedGuest::of(guest));
    marked.filter(|marked| !is_recorded(marked)).collect()
}

/// The guests that a new VM of this fleet would duplicate, by VM name. Another coordinator may have
/// a fleet of the same name if it is still running, or is on a cluster that the file does not use.
pub fn unrecorded_vms<'a>(
    input: &Input,
    clusters: &Clusters<'a>,
) -> BTreeMap<&'a str, UnrecordedGuest<'a>> {
    let mut found = Vec::new();
    for cluster in clusters.values() {
        let mut named = input.fleet.groups.iter().map(|group| group.cluster.as_ref());
        let used = named.any(|named| named.is_none_or(|name| name.value == *cluster.name));
        found.extend(unrecorded_guests(cluster, input.records).into_iter().filter(|marked| {
            marked.mark.fleet == input.fleet.name.as_str()
                && (marked.other_ca.is_none() || (used && !marked.has_live_owner(cluster)))
        }));
    }
    // Of two with one name the last wins, and that should be this coordinator's.
    found.sort_by_key(|marked| marked.other_ca.is_none());
    found.into_iter().map(|marked| (marked.mark.name.as_str(), marked)).collect()
}
