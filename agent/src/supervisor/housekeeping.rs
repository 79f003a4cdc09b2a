//! Periodic work that belongs to no one guest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use drover_proto::{Vmid, pb};
use tokio::sync::watch;

use crate::cloud_init::snippets;
use crate::context::Context;
use crate::pve::Listed;
use crate::vm_config::Marker;

const JOURNAL_SWEEP_INTERVAL: Duration = Duration::from_secs(6 * 3600);
const SNIPPET_RETRY_PAUSE: Duration = Duration::from_secs(30);

/// Removes the journals of guests that are long gone, on a node whose agent runs for months.
pub async fn expire_journal(context: &Context) {
    loop {
        // Sleeping first lets every driver make its report.
        tokio::time::sleep(JOURNAL_SWEEP_INTERVAL).await;
        if let Err(error) = context.journal.expire(|uid| context.reports.get(uid).is_some()) {
            tracing::warn!("cannot clean up the journal: {error}");
        }
    }
}

/// Runs as a task of its own, so that a hung storage holds up nothing else.
pub async fn sync_snippets(
    context: Arc<Context>,
    mut wanted: watch::Receiver<Option<Vec<pb::Snippet>>>,
) {
    while wanted.changed().await.is_ok() {
        let snippets = wanted.borrow_and_update().clone().unwrap_or_default();
        match snippets::sync(&context, &snippets).await {
            Ok(users) if users.is_empty() => continue,
            Ok(users) => tokio::select! {
                _ = wanted.changed() => {}
                () = any_config_changes(&context, &users) => {}
            },
            Err(error) => {
                tracing::warn!("cannot bring the cloud-init snippets up to date yet: {error}");
                _ = tokio::time::timeout(SNIPPET_RETRY_PAUSE, wanted.changed()).await;
            }
        }
        wanted.mark_changed();
    }
}

async fn any_config_changes(context: &Context, versions: &BTreeMap<Vmid, u64>) {
    let mut guests = context.watcher.cluster.subscribe();
    // The watcher's list may lag behind the versions, so its next one is the first to count.
    _ = guests.changed().await;
    let version = |list: &BTreeMap<Vmid, Listed>, vmid| list.get(vmid).map(|it| it.version);
    _ = guests
        .wait_for(|list| versions.iter().any(|(id, it)| version(list, id) != Some(*it)))
        .await;
}

/// An image is needed only until its base is made.
pub fn prune_images(context: &Context, assignment: &pb::Assignment) {
    let is_unsettled = |order: &&pb::Order| {
        context.reports.get(&order.uid).is_none_or(|(_, it)| it.settled_revision < order.revision)
    };
    let specs = assignment.orders.iter().filter(is_unsettled).filter_map(|it| it.recipe.as_ref());
    let keys = specs.filter_map(|spec| Some(spec.from_image()?.image.clone())).collect();
    if let Err(error) = context.images.keep_only(&keys) {
        tracing::warn!("cannot clean up the image cache: {error}");
    }
}

/// Finds the guests on this node that carry our marker but have no order, as after a migration.
#[derive(Default)]
pub struct UnassignedGuests {
    /// For each VM, a version of its config and the uid in its marker then.
    markers: BTreeMap<Vmid, (u64, Option<String>)>,
}

impl UnassignedGuests {
    pub fn report(&mut self, context: &Context, has_order: impl Fn(&str) -> bool) {
        let (list, node) = (context.watcher.cluster.borrow().clone(), &context.node);
        let (mut before, mut uids, mut any_changed) =
            (std::mem::take(&mut self.markers), Vec::new(), false);
        let here = list.iter().filter(|(_, it)| it.node == node.name && !it.is_container());
        for (&vmid, listed) in here {
            let known = before.remove(&vmid).filter(|(version, _)| *version == listed.version);
            let read = || {
                let notes = node.config(vmid).ok()??.description;
                Some((listed.version, Marker::find(&notes, &context.ca, vmid).map(|it| it.uid)))
            };
            // A config that cannot be read is not noted, and so is tried again.
            let Some((version, uid)) = known.clone().or_else(read) else { continue };
            if let Some(uid) = uid.clone().filter(|uid| !has_order(uid)) {
                uids.push(uid);
                // The coordinator forgets the sighting of a guest that has left, so one that is back is sent again.
                any_changed |= known.is_none();
            }
            self.markers.insert(vmid, (version, uid));
        }
        context.sightings.send_if_modified(|sent| {
            std::mem::replace(&mut sent.uids, uids.clone()) != uids || any_changed
        });
    }
}
