//! Each node's whole assignment, from the records.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::{ClusterName, NodeId, pb};

use super::hub::{Hub, State};
use super::rules::Unready;
use super::supply;
use crate::store::Role;

/// Sends it to every connected node whose work has changed.
pub fn send(hub: &Hub, state: &mut State) {
    let unready = Unready::of(&state.records);
    let mut orders: BTreeMap<NodeId, Vec<pb::Order>> = BTreeMap::new();
    let mut snippets: BTreeMap<&ClusterName, BTreeSet<(&str, &str)>> = BTreeMap::new();
    for record in state.records.guests.values() {
        // A VM may migrate to any node of its cluster, and reads its snippets there at every start.
        let named = record
            .recipe
            .snippets()
            .map(|snippet| (snippet.storage.as_str(), snippet.content.as_str()));
        snippets.entry(&record.cluster).or_default().extend(named);
        let image = match &record.role {
            Role::Base { image, .. } if record.is_being_built() => {
                match supply::for_base(hub, &state.records, record, image) {
                    None if !record.was_made() => continue,
                    supply => supply,
                }
            }
            _ => None,
        };
        orders.entry(record.driver_id()).or_default().push(pb::Order {
            uid: record.uid.to_string(),
            revision: record.revision,
            vmid: record.vmid.get(),
            name: record.name.to_string(),
            fleet: record.vm().map(|vm| vm.fleet.to_string()).unwrap_or_default(),
            goal: record.goal.into(),
            recipe: Some(record.recipe.clone()),
            image,
            start_after: unready.before(record).map(|(group, _)| group.to_string()).collect(),
            known: record.report.clone(),
            errand: Some(record.errand.clone()),
        });
    }

    for (node, link) in &state.links {
        let orders = orders.remove(node).unwrap_or_default();
        let snippet = |(storage, content): &(&str, &str)| pb::Snippet {
            storage: (*storage).into(),
            content: (*content).into(),
        };
        let snippets: Vec<pb::Snippet> =
            snippets.get(&node.cluster).into_iter().flatten().map(snippet).collect();
        if link
            .assignment
            .borrow()
            .as_ref()
            .is_some_and(|sent| sent.snippets == snippets && same_work(&sent.orders, &orders))
        {
            continue;
        }
        let recipes = orders.iter().filter_map(|order| order.recipe.as_ref());
        let digests: BTreeSet<&str> = recipes
            .flat_map(pb::Recipe::secrets)
            .chain(snippets.iter().map(|snippet| snippet.content.as_str()))
            .collect();
        // One that cannot be read fails the VMs that need it, on their node, and no others.
        let read = |digest: &str| {
            hub.secrets.get(digest).inspect_err(|error| tracing::error!("{error}")).ok()
        };
        let secrets = digests
            .into_iter()
            .filter_map(|digest| Some((digest.to_owned(), read(digest)?)))
            .collect();
        state.generation += 1;
        link.assignment.send_replace(Some(pb::Assignment {
            epoch: state.records.epoch,
            generation: state.generation,
            orders,
            snippets,
            secrets,
        }));
    }
}

/// A node need not be told again what it has itself reported.
fn same_work(sent: &[pb::Order], now: &[pb::Order]) -> bool {
    let same = |(a, b): (&pb::Order, &pb::Order)| {
        (&a.uid, a.revision, a.vmid, a.goal, &a.recipe, &a.image, &a.start_after)
            == (&b.uid, b.revision, b.vmid, b.goal, &b.recipe, &b.image, &b.start_after)
    };
    sent.len() == now.len() && sent.iter().zip(now).all(same)
}
