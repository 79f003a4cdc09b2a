//! Guests that carry a marker of which the store knows nothing.

use std::collections::BTreeMap;

use drover_proto::pb;

use crate::fleet::Group;
use crate::plan::Input;
use crate::plan::view::{Cluster, Clusters, describe_guest};
use crate::store::Records;

#[derive(Clone, Copy)]
pub struct Stray<'a> {
    pub guest: &'a pb::Guest,
    pub mark: &'a pb::Mark,
    /// Set when the marker is not this coordinator's.
    pub other_ca: Option<&'a str>,
}

impl<'a> Stray<'a> {
    /// An agent shows a marker only on the VMID that it names, so a hand-made clone has none.
    pub fn of(guest: &'a pb::Guest) -> Option<Self> {
        let own = guest.mark.as_ref().map(|mark| (mark, None));
        let other = guest.other_mark.as_ref().map(|mark| (mark, Some(guest.other_ca.as_str())));
        own.or(other).map(|(mark, other_ca)| Self { guest, mark, other_ca })
    }

    /// Its marker is that of another coordinator, which is running.
    pub fn is_tended(&self, cluster: &Cluster) -> bool {
        self.other_ca.is_some_and(|ca| is_live(cluster, ca))
    }

    pub fn describe(&self) -> String {
        let pb::Mark { fleet, name, .. } = self.mark;
        let slash = if fleet.is_empty() { "" } else { "/" };
        format!("{} is marked as {fleet}{slash}{name}", describe_guest(self.guest))
    }

    /// Why no VM of its name is built, nor this one taken without more ado.
    pub fn refusal(&self, group: &Group) -> pb::Problem {
        let (what, place) = (self.describe(), &group.name.place);
        let problem = match self.other_ca {
            None => place.problem(format!("{what}, but the coordinator has no record of it")).hint(
                format!(
                    "`drover recover FILE` takes it up as it is; \
                     to have it built again, run `qm destroy {}` there",
                    self.guest.vmid
                ),
            ),
            Some(ca) => place
                .problem(format!("{what} by another coordinator (CA {})", ca.escape_debug()))
                .hint(format!(
                    "if that one is lost, `drover recover FILE --from {}` takes its VMs up as they are; \
                     if not, start it and its agents, or give this fleet another name",
                    shlex::try_quote(ca).unwrap_or_default()
                )),
        };
        problem.because(pb::Reason::InvalidConfiguration)
    }
}

pub fn is_live(cluster: &Cluster, ca: &str) -> bool {
    cluster.nodes.iter().any(|node| node.inventory.live_cas.iter().any(|live| live == ca))
}

pub fn on<'a>(cluster: &Cluster<'a>, records: &Records) -> Vec<Stray<'a>> {
    let is_recorded = |stray: &Stray| {
        let record = records.guests.get(stray.mark.uid.as_str());
        stray.other_ca.is_none() && record.is_some_and(|it| it.vmid.get() == stray.guest.vmid)
    };
    let marked = cluster.guests.values().filter_map(|guest| Stray::of(guest));
    marked.filter(|stray| !is_recorded(stray)).collect()
}

/// By VM name, those that a new VM of this fleet would duplicate. A coordinator that is running,
/// or that marked VMs on a cluster which the file does not use, may have a fleet of the same name.
pub fn in_the_way<'a>(input: &Input, clusters: &Clusters<'a>) -> BTreeMap<&'a str, Stray<'a>> {
    let mut found = Vec::new();
    for cluster in clusters.values() {
        let mut named = input.fleet.groups.iter().map(|group| group.cluster.as_ref());
        let used = named.any(|named| named.is_none_or(|name| name.value == *cluster.name));
        found.extend(on(cluster, input.records).into_iter().filter(|stray| {
            stray.mark.fleet == input.fleet.name.as_str()
                && (stray.other_ca.is_none() || (used && !stray.is_tended(cluster)))
        }));
    }
    // Of two with one name the last counts, and that should be our own.
    found.sort_by_key(|stray| stray.other_ca.is_none());
    found.into_iter().map(|stray| (stray.mark.name.as_str(), stray)).collect()
}
