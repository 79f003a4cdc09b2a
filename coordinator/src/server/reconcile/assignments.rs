//! Each node's whole assignment, from the records.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use drover_proto::NodeName;
use drover_proto::pb::{Assignment, ImageSupply, Order, Snippet};

use super::dependencies::UnreadyGroups;
use super::{address_sets, ha_rules};
use crate::server::images::supply;
use crate::server::prelude::*;

/// An order that only borrows its record, since most turn out to have been sent already.
struct DraftOrder<'a> {
    record: &'a GuestRecord,
    image: Option<ImageSupply>,
    start_after: Vec<&'a str>,
    ha_rules: Vec<pb::HaRule>,
}

impl DraftOrder<'_> {
    /// `known` is left out: a node need not be told again what it has itself reported.
    fn matches(&self, sent: &Order) -> bool {
        let record = self.record;
        (sent.uid.as_str(), sent.revision, sent.vmid, sent.goal())
            == (record.uid.as_str(), record.revision, record.vmid.get(), record.goal)
            && sent.image == self.image
            && sent.start_after == self.start_after
            && sent.ha_rules == self.ha_rules
            && sent.recipe.as_ref() == Some(&record.recipe)
            && sent.consent == record.consent
            && sent.protection == Some(record.protection())
    }

    fn to_order(&self) -> Order {
        let record = self.record;
        Order {
            uid: record.uid.to_string(),
            revision: record.revision,
            vmid: record.vmid.get(),
            name: record.name.to_string(),
            fleet: record.fleet_name().to_owned(),
            goal: record.goal.into(),
            recipe: Some(record.recipe.clone()),
            image: self.image.clone(),
            start_after: self.start_after.iter().map(ToString::to_string).collect(),
            known: record.report.clone(),
            errand: Some(record.errand.clone()),
            consent: record.consent.clone(),
            protection: Some(record.protection()),
            ha_rules: self.ha_rules.clone(),
        }
    }
}

/// A snippet's storage and the digest of its content.
type SnippetKey<'a> = (&'a str, &'a str);

/// What all nodes should hold.
#[derive(Default)]
pub(super) struct Desired<'a> {
    orders: HashMap<(&'a ClusterName, &'a NodeName), Vec<DraftOrder<'a>>>,
    /// By cluster: a VM may migrate to any of its nodes, and reads its snippets there at every start.
    snippets: BTreeMap<&'a ClusterName, BTreeSet<SnippetKey<'a>>>,
    evictions: HashMap<&'a NodeId, Vec<pb::Eviction>>,
    address_sets: BTreeMap<String, pb::AddressSet>,
}

impl<'a> Desired<'a> {
    /// For whole clusters, of which these are the `guests`. `supply` says where a base's node can read its image.
    pub fn of(
        records: &'a Records,
        guests: &[&'a GuestRecord],
        supply: impl Fn(&GuestRecord) -> Option<ImageSupply>,
    ) -> Self {
        let (mut desired, unready) = (Self::default(), UnreadyGroups::of(records));
        let mut ha_rules = ha_rules::by_vm(records, guests);
        desired.address_sets = address_sets::by_key(records, guests);
        for &record in guests {
            for snippet in record.recipe.snippets() {
                desired.snippets.entry(&record.cluster).or_default().insert(snippet_key(snippet));
            }
            let imports = record.base_image().is_some() && record.is_being_built();
            let image = if imports { supply(record) } else { None };
            // An import is ordered only once there is something to read.
            if imports && image.is_none() && !record.was_made() {
                continue;
            }
            let start_after = unready.blocking(record).map(|(group, _)| group.as_str()).collect();
            let of_node = desired.orders.entry((&record.cluster, &record.driver)).or_default();
            let ha_rules = ha_rules.remove(&record.uid).unwrap_or_default();
            of_node.push(DraftOrder { record, image, start_after, ha_rules });
        }
        for NodeRecord { id, evictions, .. } in
            records.nodes.values().filter(|it| !it.evictions.is_empty())
        {
            // A VM whose recovery has not begun, or was given up, is still the node's own.
            let orders = desired.orders.get(&(&id.cluster, &id.name)).into_iter().flatten();
            let own = BTreeSet::from_iter(orders.map(|order| order.record.vmid.get()));
            desired.evictions.insert(
                id,
                evictions.iter().filter(|it| !own.contains(&it.vmid)).copied().collect(),
            );
        }
        desired
    }

    /// A node's orders and snippets, unless they are those last `sent`.
    pub fn if_changed(&self, node: &'a NodeId, sent: Option<&Assignment>) -> Option<Assignment> {
        let orders = self.orders.get(&(&node.cluster, &node.name)).map_or(&[][..], Vec::as_slice);
        let snippets = || self.snippets.get(&node.cluster).into_iter().flatten().copied();
        let evictions = self.evictions.get(node).map_or(&[][..], Vec::as_slice);
        let named = BTreeSet::from_iter(
            orders.iter().flat_map(|order| address_sets::named_by(order.record)),
        );
        let sets = || named.iter().filter_map(|key| self.address_sets.get_key_value(key));
        let is_current = |sent: &Assignment| {
            sent.evictions == evictions
                && sent.address_sets.len() == named.len()
                && sets().all(|(key, set)| sent.address_sets.get(key) == Some(set))
                && sent.orders.len() == orders.len()
                && orders.iter().zip(&sent.orders).all(|(draft, order)| draft.matches(order))
                && sent.snippets.len() == snippets().count()
                && sent.snippets.iter().zip(snippets()).all(|(sent, due)| snippet_key(sent) == due)
        };
        let snippet = |key: SnippetKey| Snippet { storage: key.0.into(), content: key.1.into() };
        (!sent.is_some_and(is_current)).then(|| Assignment {
            orders: orders.iter().map(DraftOrder::to_order).collect(),
            snippets: snippets().map(snippet).collect(),
            evictions: evictions.to_vec(),
            address_sets: sets().map(|(key, set)| (key.clone(), set.clone())).collect(),
            ..Default::default()
        })
    }
}

/// Sends its assignment to every connected node whose work has changed.
pub fn send(coordinator: &Coordinator, state: &mut WriteGuard) {
    let records = &state.records;
    let mut clusters = state.changed.clusters(records);
    let new_links = state.links.iter().filter(|(_, link)| link.assignment.borrow().is_none());
    clusters.extend(new_links.map(|(node, _)| &node.cluster));
    if clusters.is_empty() {
        return;
    }
    let guests = Vec::from_iter(clusters.iter().flat_map(|name| records.of_cluster(name)));
    let desired =
        Desired::of(records, &guests, |base| supply::for_base(&coordinator.images, records, base));
    let mut generation = state.generation;
    let mut read: HashMap<String, Option<Vec<u8>>> = HashMap::new();
    for (node, link) in state.links.iter().filter(|(node, _)| clusters.contains(&node.cluster)) {
        let changed = desired.if_changed(node, link.assignment.borrow().as_ref());
        let Some(assignment) = changed else { continue };
        let specs = assignment.orders.iter().flat_map(|order| &order.recipe);
        let snippets = assignment.snippets.iter().map(|snippet| snippet.content.as_str());
        let digests: BTreeSet<&str> = specs.flat_map(pb::Recipe::secrets).chain(snippets).collect();
        // A secret that cannot be read fails the VMs that need it, on their node, and no others.
        let secret = |digest: &str| {
            let value = read.entry(digest.to_owned()).or_insert_with(|| {
                coordinator.secrets.get(digest).inspect_err(|error| tracing::error!("{error}")).ok()
            });
            Some((digest.to_owned(), value.clone()?))
        };
        let (epoch, secrets) = (records.epoch, digests.into_iter().filter_map(secret).collect());
        generation += 1;
        let assignment = Assignment { epoch, generation, secrets, ..assignment };
        link.assignment.send_replace(Some(assignment));
    }
    state.edit(|state| (state.generation, state.changed) = (generation, Default::default()));
}

fn snippet_key(snippet: &Snippet) -> SnippetKey<'_> {
    (&snippet.storage, &snippet.content)
}
