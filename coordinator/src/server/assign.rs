//! Each node's whole assignment, from the records.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use drover_proto::{ClusterName, NodeName, pb};

use super::hub::{Hub, Turn};
use super::rules::Unready;
use super::supply;
use crate::store::{GuestRecord, Role};

/// An order that only borrows its record, since most turn out to have been sent already.
struct Draft<'a> {
    record: &'a GuestRecord,
    image: Option<pb::ImageSupply>,
    start_after: Vec<&'a str>,
}

impl Draft<'_> {
    /// `known` is left out: a node need not be told again what it has itself reported.
    fn is(&self, sent: &pb::Order) -> bool {
        let record = self.record;
        (sent.uid.as_str(), sent.revision, sent.vmid, sent.goal())
            == (record.uid.as_str(), record.revision, record.vmid.get(), record.goal)
            && sent.image == self.image
            && sent.start_after == self.start_after
            && sent.recipe.as_ref() == Some(&record.recipe)
            && sent.consent == record.consent
            && sent.protection == Some(record.protection())
    }

    fn into_order(self) -> pb::Order {
        let Self { record, image, start_after } = self;
        pb::Order {
            uid: record.uid.to_string(),
            revision: record.revision,
            vmid: record.vmid.get(),
            name: record.name.to_string(),
            fleet: record.vm().map(|vm| vm.fleet.to_string()).unwrap_or_default(),
            goal: record.goal.into(),
            recipe: Some(record.recipe.clone()),
            image,
            start_after: start_after.into_iter().map(str::to_owned).collect(),
            known: record.report.clone(),
            errand: Some(record.errand.clone()),
            consent: record.consent.clone(),
            protection: Some(record.protection()),
        }
    }
}

/// Sends it to every connected node whose work has changed.
pub fn send(hub: &Hub, state: &mut Turn) {
    let unready = Unready::of(&state.records);
    let mut drafts: HashMap<(&ClusterName, &NodeName), Vec<Draft>> = HashMap::new();
    let mut snippets: BTreeMap<&ClusterName, BTreeSet<(&str, &str)>> = BTreeMap::new();
    for record in state.records.guests.values() {
        // A VM may migrate to any node of its cluster, and reads its snippets there at every start.
        for snippet in record.recipe.snippets() {
            snippets.entry(&record.cluster).or_default().insert(snippet_key(snippet));
        }
        let image = match &record.role {
            Role::Base { image, .. } if record.is_being_built() => {
                match supply::for_base(hub, &state.records, record, image) {
                    None if !record.was_made() => continue,
                    supply => supply,
                }
            }
            _ => None,
        };
        let start_after = unready.before(record).map(|(group, _)| group.as_str()).collect();
        let of_node = drafts.entry((&record.cluster, &record.driver)).or_default();
        of_node.push(Draft { record, image, start_after });
    }

    let mut generation = state.generation;
    let mut read: HashMap<String, Option<Vec<u8>>> = HashMap::new();
    for (node, link) in &state.links {
        let drafts = drafts.remove(&(&node.cluster, &node.name)).unwrap_or_default();
        let snippets = || snippets.get(&node.cluster).into_iter().flatten().copied();
        let is_current = |sent: &pb::Assignment| {
            sent.orders.len() == drafts.len()
                && drafts.iter().zip(&sent.orders).all(|(draft, order)| draft.is(order))
                && sent.snippets.len() == snippets().count()
                && sent.snippets.iter().zip(snippets()).all(|(sent, due)| snippet_key(sent) == due)
        };
        if link.assignment.borrow().as_ref().is_some_and(is_current) {
            continue;
        }
        let digests: BTreeSet<&str> = drafts
            .iter()
            .flat_map(|draft| draft.record.recipe.secrets())
            .chain(snippets().map(|(_, content)| content))
            .collect();
        // One that cannot be read fails the VMs that need it, on their node, and no others.
        let secret = |digest: &str| {
            let value = read.entry(digest.to_owned()).or_insert_with(|| {
                hub.secrets.get(digest).inspect_err(|error| tracing::error!("{error}")).ok()
            });
            Some((digest.to_owned(), value.clone()?))
        };
        let secrets = digests.into_iter().filter_map(secret).collect();
        let snippet = |(storage, content): (&str, &str)| pb::Snippet {
            storage: storage.into(),
            content: content.into(),
        };
        generation += 1;
        link.assignment.send_replace(Some(pb::Assignment {
            epoch: state.records.epoch,
            generation,
            orders: drafts.into_iter().map(Draft::into_order).collect(),
            snippets: snippets().map(snippet).collect(),
            secrets,
        }));
    }
    if generation > state.generation {
        state.edit(|state| state.generation = generation);
    }
}

fn snippet_key(snippet: &pb::Snippet) -> (&str, &str) {
    (&snippet.storage, &snippet.content)
}
