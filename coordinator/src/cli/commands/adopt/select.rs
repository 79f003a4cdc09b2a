//! Which guests the selectors mean, and why some of those cannot be adopted.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::{VmName, pb};

use crate::cli::args::Selectors;
use crate::cli::render::text::{joined, printable};
use crate::cli::{Error, Reason, Result};
use crate::pattern::matches;

pub struct Selection<'a> {
    pub cluster: &'a str,
    /// By VMID.
    pub vms: Vec<&'a pb::Guest>,
    pub skipped: Vec<Skipped>,
    /// Nodes whose guests are unknown, because no agent answers there.
    unreported_nodes: BTreeSet<&'a str>,
}

/// An entry of `skipped` in the JSON.
#[derive(serde::Serialize)]
pub struct Skipped {
    pub vmid: u32,
    pub name: Option<String>,
    pub why: String,
}

pub fn select<'a>(
    nodes: &'a [pb::NodeStatus],
    cluster: Option<&str>,
    selectors: &Selectors,
) -> Result<Selection<'a>> {
    let cluster = cluster_of(nodes, cluster)?;
    let nodes = || nodes.iter().filter(|node| node.cluster == cluster);
    let seen = || nodes().filter_map(|node| node.inventory.as_ref());
    let guests = BTreeMap::from_iter(seen().flat_map(|it| &it.guests).map(|it| (it.vmid, it)));
    let mut elsewhere = BTreeMap::from_iter(seen().flat_map(|it| &it.vmids));
    elsewhere.retain(|vmid, _| !guests.contains_key(*vmid));
    let unanswered = nodes().filter(|node| node.inventory.is_none()).map(|node| node.name.as_str());
    let unreported_nodes = unanswered.chain(elsewhere.values().map(|node| node.as_str())).collect();

    let mut selection =
        Selection { cluster, vms: Vec::new(), skipped: Vec::new(), unreported_nodes };
    let mut names = BTreeMap::new();
    for &guest in guests.values().filter(|guest| is_selected(selectors, guest)) {
        let why = why_not_adoptable(guest).or_else(|| {
            let first = *names.entry(guest.name.to_lowercase()).or_insert(guest.vmid);
            (first != guest.vmid).then(|| {
                format!("VM {first} has the same name; rename one, or adopt it into another fleet")
            })
        });
        let name = Some(guest.name.clone()).filter(|name| !name.is_empty());
        match why {
            Some(why) => selection.skipped.push(Skipped { vmid: guest.vmid, name, why }),
            None => selection.vms.push(guest),
        }
    }
    let mut skip = |vmid, why| selection.skipped.push(Skipped { vmid, name: None, why });
    for (&&vmid, node) in elsewhere.iter().filter(|(vmid, _)| lists_vmid(selectors, ***vmid)) {
        skip(vmid, format!("it is on {node}, where no agent answers"));
    }
    // A missing VMID is reported only if it was named alone, not in a range.
    let single = selectors.vmids.iter().filter(|it| it.start() == it.end()).map(|it| *it.start());
    for vmid in single.filter(|vmid| !guests.contains_key(vmid) && !elsewhere.contains_key(vmid)) {
        skip(vmid, format!("no such VM is seen in cluster {cluster}"));
    }
    Ok(selection)
}

fn cluster_of<'a>(nodes: &'a [pb::NodeStatus], wanted: Option<&str>) -> Result<&'a str> {
    let all = BTreeSet::from_iter(nodes.iter().map(|node| node.cluster.as_str()));
    let fitting = all.iter().filter(|cluster| wanted.is_none_or(|wanted| wanted == **cluster));
    let choices = format!("pass --cluster with one of {}", joined(&all));
    let (message, hint) = match (Vec::from_iter(fitting).as_slice(), wanted) {
        ([cluster], _) => return Ok(cluster),
        _ if all.is_empty() => ("no node has joined".into(), "`drover token` lets one join".into()),
        (_, Some(wanted)) => (format!("no cluster `{wanted}` has joined"), choices),
        (_, None) => ("several clusters have joined".into(), choices),
    };
    Err(Error::usage(message, hint))
}

fn why_not_adoptable(guest: &pb::Guest) -> Option<String> {
    Some(match &guest.mark {
        _ if guest.container => "it is a container".into(),
        _ if guest.template => "it is a template".into(),
        Some(mark) if mark.fleet.is_empty() => "drover manages it already".into(),
        Some(mark) => format!("drover manages it already, as {}/{}", mark.fleet, mark.name),
        None if !guest.lock.is_empty() => format!("it is locked ({})", guest.lock),
        None if !guest.running && !guest.pending.is_empty() => {
            format!("marking it would apply its pending changes; see `qm pending {}`", guest.vmid)
        }
        None if guest.name.parse::<VmName>().is_err() => {
            format!("it needs a DNS name first: qm set {} --name NAME", guest.vmid)
        }
        None => return None,
    })
}

fn lists_vmid(selectors: &Selectors, vmid: u32) -> bool {
    selectors.vmids.iter().any(|range| range.contains(&vmid))
}

fn is_selected(selectors: &Selectors, guest: &pb::Guest) -> bool {
    let any = |given: &[String], test: &dyn Fn(&str) -> bool| {
        given.is_empty() || given.iter().any(|it| test(it))
    };
    (selectors.vmids.is_empty() || lists_vmid(selectors, guest.vmid))
        && any(&selectors.names, &|pattern| matches(pattern, &guest.name))
        && any(&selectors.tags, &|tag| guest.tags.iter().any(|it| it.eq_ignore_ascii_case(tag)))
        && any(&selectors.pools, &|pool| guest.pool == pool)
}

impl Selection<'_> {
    pub fn warnings(&self) -> String {
        let skipped = self.skipped.iter().map(|Skipped { vmid, name, why }| match name {
            Some(name) => format!("skipped {vmid} ({name}): {why}"),
            None => format!("skipped {vmid}: {why}"),
        });
        let unreported = (self.unreported_nodes.iter())
            .map(|node| format!("no agent answers on {node}, so its VMs were not looked at"));
        skipped.chain(unreported).map(|line| format!("warning: {}\n", printable(&line))).collect()
    }

    pub fn empty_error(&self) -> Error {
        let message = match self.skipped.first() {
            None => format!("no VM of cluster {} matches", self.cluster),
            Some(it) => format!("nothing that matches can be adopted ({}: {})", it.vmid, it.why),
        };
        let hint =
            "a VM must match each kind of selector given; `drover nodes --json` lists all guests";
        Error::new(Reason::NOT_FOUND, message, hint)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cannot_be_seen_or_named_is_skipped_with_the_reason() {
        let guest = |vmid, name: &str| pb::Guest { vmid, name: name.into(), ..Default::default() };
        let container = pb::Guest { container: true, ..guest(103, "ct") };
        let inventory = pb::Inventory {
            guests: vec![guest(100, "a"), guest(101, "A"), guest(102, ""), container],
            vmids: [(104, "pve9".to_owned())].into(),
            ..Default::default()
        };
        let node = |cluster: &str, inventory| pb::NodeStatus {
            cluster: cluster.into(),
            inventory,
            ..Default::default()
        };
        let nodes = [node("main", Some(inventory)), node("other", None)];
        let selectors = Selectors { vmids: vec![100..=110, 200..=200], ..Default::default() };
        assert!(select(&nodes, None, &selectors).is_err());
        let selection = select(&nodes, Some("main"), &selectors).unwrap();
        assert_eq!(Vec::from_iter(selection.vms.iter().map(|vm| vm.vmid)), [100]);
        assert_eq!(
            selection.warnings(),
            "warning: skipped 101 (A): VM 100 has the same name; rename one, or adopt it into another fleet\n\
             warning: skipped 102: it needs a DNS name first: qm set 102 --name NAME\n\
             warning: skipped 103 (ct): it is a container\n\
             warning: skipped 104: it is on pve9, where no agent answers\n\
             warning: skipped 200: no such VM is seen in cluster main\n\
             warning: no agent answers on pve9, so its VMs were not looked at\n"
        );
    }
}
