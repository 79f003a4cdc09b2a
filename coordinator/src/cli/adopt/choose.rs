//! Which guests the selectors mean, and why some of those cannot be adopted.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::{VmName, pb};

use crate::cli::args::Selectors;
use crate::cli::outcome::{Error, Exit};
use crate::cli::render::text::{joined, printable};
use crate::pattern::matches;

pub struct Choice<'a> {
    pub cluster: &'a str,
    /// By VMID.
    pub vms: Vec<&'a pb::Guest>,
    pub skipped: Vec<Skipped>,
    /// Nodes with guests that no agent describes.
    unseen: BTreeSet<&'a str>,
}

pub struct Skipped {
    pub vmid: u32,
    pub name: Option<String>,
    pub why: String,
}

pub fn choose<'a>(
    nodes: &'a [pb::NodeStatus],
    cluster: Option<&str>,
    selectors: &Selectors,
) -> Result<Choice<'a>, Error> {
    let cluster = cluster_of(nodes, cluster)?;
    let nodes = || nodes.iter().filter(|node| node.cluster == cluster);
    let seen = || nodes().filter_map(|node| node.inventory.as_ref());
    let guests = BTreeMap::from_iter(seen().flat_map(|it| &it.guests).map(|it| (it.vmid, it)));
    let mut elsewhere = BTreeMap::from_iter(seen().flat_map(|it| &it.vmids));
    elsewhere.retain(|vmid, _| !guests.contains_key(*vmid));
    let silent = nodes().filter(|node| node.inventory.is_none()).map(|node| node.name.as_str());
    let unseen = silent.chain(elsewhere.values().map(|node| node.as_str())).collect();

    let mut choice = Choice { cluster, vms: Vec::new(), skipped: Vec::new(), unseen };
    let mut names = BTreeMap::new();
    for &guest in guests.values().filter(|guest| selectors.take(guest)) {
        let why = obstacle(guest).or_else(|| {
            let first = *names.entry(guest.name.to_lowercase()).or_insert(guest.vmid);
            (first != guest.vmid).then(|| {
                format!("VM {first} has the same name; rename one, or adopt it into another fleet")
            })
        });
        let name = Some(guest.name.clone()).filter(|name| !name.is_empty());
        match why {
            Some(why) => choice.skipped.push(Skipped { vmid: guest.vmid, name, why }),
            None => choice.vms.push(guest),
        }
    }
    let mut skip = |vmid, why| choice.skipped.push(Skipped { vmid, name: None, why });
    for (&&vmid, node) in elsewhere.iter().filter(|(vmid, _)| selectors.lists(***vmid)) {
        skip(vmid, format!("it is on {node}, where no agent answers"));
    }
    // A gap in a range is no surprise.
    let alone = selectors.vmids.iter().filter(|it| it.start() == it.end()).map(|it| *it.start());
    for vmid in alone.filter(|vmid| !guests.contains_key(vmid) && !elsewhere.contains_key(vmid)) {
        skip(vmid, format!("no such VM is seen in cluster {cluster}"));
    }
    Ok(choice)
}

fn cluster_of<'a>(nodes: &'a [pb::NodeStatus], asked: Option<&str>) -> Result<&'a str, Error> {
    let all = BTreeSet::from_iter(nodes.iter().map(|node| node.cluster.as_str()));
    let fitting = all.iter().filter(|cluster| asked.is_none_or(|asked| asked == **cluster));
    let choices = format!("pass --cluster with one of {}", joined(&all));
    let (message, hint) = match (Vec::from_iter(fitting).as_slice(), asked) {
        ([cluster], _) => return Ok(cluster),
        _ if all.is_empty() => ("no node has joined".into(), "`drover token` lets one".into()),
        (_, Some(asked)) => (format!("no cluster `{asked}` has joined"), choices),
        (_, None) => ("several clusters have joined".into(), choices),
    };
    Err(Error::new(Exit::Usage, "Usage", message, hint))
}

fn obstacle(guest: &pb::Guest) -> Option<String> {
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

impl Selectors {
    fn lists(&self, vmid: u32) -> bool {
        self.vmids.iter().any(|range| range.contains(&vmid))
    }

    fn take(&self, guest: &pb::Guest) -> bool {
        let any = |given: &[String], test: &dyn Fn(&str) -> bool| {
            given.is_empty() || given.iter().any(|it| test(it))
        };
        (self.vmids.is_empty() || self.lists(guest.vmid))
            && any(&self.names, &|pattern| matches(pattern, &guest.name))
            && any(&self.tags, &|tag| guest.tags.iter().any(|it| it.eq_ignore_ascii_case(tag)))
            && any(&self.pools, &|pool| guest.pool == pool)
    }
}

impl Choice<'_> {
    pub fn warnings(&self) -> String {
        let skipped = self.skipped.iter().map(|Skipped { vmid, name, why }| match name {
            Some(name) => format!("skipped {vmid} ({name}): {why}"),
            None => format!("skipped {vmid}: {why}"),
        });
        let unseen = (self.unseen.iter())
            .map(|node| format!("no agent answers on {node}, so its VMs were not looked at"));
        skipped.chain(unseen).map(|line| format!("warning: {}\n", printable(&line))).collect()
    }

    pub fn nothing(&self) -> Error {
        let message = match self.skipped.first() {
            None => format!("no VM of cluster {} matches", self.cluster),
            Some(it) => format!("nothing that matches can be adopted ({}: {})", it.vmid, it.why),
        };
        let hint =
            "a VM must match each kind of selector given; `drover nodes --json` lists all guests";
        Error::new(Exit::Usage, "NotFound", message, hint)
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
        assert!(choose(&nodes, None, &selectors).is_err());
        let choice = choose(&nodes, Some("main"), &selectors).unwrap();
        assert_eq!(Vec::from_iter(choice.vms.iter().map(|vm| vm.vmid)), [100]);
        assert_eq!(
            choice.warnings(),
            "warning: skipped 101 (A): VM 100 has the same name; rename one, or adopt it into another fleet\n\
             warning: skipped 102: it needs a DNS name first: qm set 102 --name NAME\n\
             warning: skipped 103 (ct): it is a container\n\
             warning: skipped 104: it is on pve9, where no agent answers\n\
             warning: skipped 200: no such VM is seen in cluster main\n\
             warning: no agent answers on pve9, so its VMs were not looked at\n"
        );
    }
}
