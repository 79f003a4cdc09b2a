//! The loop that turns records into assignments. A wake-up carries no data, so start-up is just another pass.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_proto::pb::{self, Goal};
use tonic::Status;

use super::hub::{Hub, State, Turn, internal, random};
use super::rules;
use super::{assign, rollout, supply};
use crate::plan;
use crate::store::{Change, GuestRecord, MAX_COLLISIONS};

const AFTER_ERROR: Duration = Duration::from_secs(2);
/// Lets a burst of reports share one pass and one write.
const SHORTEST_REST: Duration = Duration::from_millis(5);
/// Any longer, and the write of all that was reported meanwhile would keep other writers waiting.
const LONGEST_REST: Duration = Duration::from_millis(100);

pub async fn run(hub: Arc<Hub>) {
    loop {
        let began = Instant::now();
        let passed = hub.in_turn(|turn| pass(&hub, turn));
        hub.news.send_replace(());
        if let Err(status) = passed {
            tracing::error!("{}", status.message());
            tokio::time::sleep(AFTER_ERROR).await;
        } else {
            // A pass looks at every record, so a large fleet gets fewer of them.
            tokio::time::sleep((began.elapsed() * 2).clamp(SHORTEST_REST, LONGEST_REST)).await;
            hub.work.notified().await;
        }
    }
}

fn pass(hub: &Arc<Hub>, state: &mut Turn) -> Result<(), Status> {
    // What one rule changes may give another something to do, and no report need follow to say so.
    let enact = |state: &mut Turn, changes: Vec<Change>| {
        if !changes.is_empty() {
            hub.work.notify_one();
        }
        state.commit(changes)
    };
    let handovers = handovers(state);
    enact(state, handovers)?;
    let troubled = state.edit(|state| std::mem::take(&mut state.troubled));
    let consequences = rules::consequences(&state.records, &troubled);
    enact(state, consequences)?;
    let turns = rollout::advance(&state.records, |node| state.links.contains_key(node));
    enact(state, turns)?;
    state.edit(|state| supply::acquire(hub, state));
    assign::send(hub, state);
    if state.records.guests.values().any(GuestRecord::awaits_vmid) {
        hub.collisions.notify_one();
    }
    if state.records.guests.values().any(|record| is_stranded(state, record)) {
        hub.strandings.notify_one();
    }

    let fleets: BTreeSet<_> =
        state.records.guests.values().filter_map(|record| Some(&record.vm()?.fleet)).collect();
    let emptied = state.records.fleets.keys().filter(|name| !fleets.contains(name));
    let emptied: Vec<Change> = emptied.map(|name| Change::DropFleet(name.clone())).collect();
    state.commit(emptied)?;
    let needed = state
        .records
        .guests
        .values()
        .flat_map(GuestRecord::recipes)
        .flat_map(pb::Recipe::secrets)
        .collect();
    hub.secrets.keep_only(&needed).map_err(internal)
}

/// A silent node cannot say that its guest has left, as when HA recovers it; the node that now has it can.
fn handovers(state: &State) -> Vec<Change> {
    let mut changes = Vec::new();
    for (node, link) in &state.links {
        let sighted =
            link.sightings.iter().filter_map(|uid| state.records.guests.get(uid.as_str()));
        for record in sighted.filter(|record| {
            record.cluster == node.cluster && !state.links.contains_key(&record.driver_id())
        }) {
            changes.push(Change::log(&record.uid, format!("found on {}", node.name)));
            changes.push(GuestRecord { driver: node.name.clone(), ..record.clone() }.into());
        }
    }
    changes
}

/// Gives guests whose VMID was taken another. It needs fresh inventories, which the main loop must not wait for.
pub async fn renumber(hub: Arc<Hub>) {
    loop {
        hub.collisions.notified().await;
        let inventories = hub.survey(None).await;
        let renumbered = hub.decide(|state| {
            let surveyed = |record: &&GuestRecord| inventories.contains_key(&record.driver_id());
            let waiting: Vec<GuestRecord> = state
                .records
                .guests
                .values()
                .filter(|record| record.awaits_vmid())
                .filter(surveyed)
                .cloned()
                .collect();
            let any = !waiting.is_empty();
            for mut record in waiting {
                let mut changes = Vec::new();
                if let Some(vmid) = plan::another_vmid(&record, &state.records, &inventories) {
                    changes.push(Change::log(
                        &record.uid,
                        format!("takes VMID {vmid} instead of {}", record.vmid),
                    ));
                    (record.vmid, record.collisions) = (vmid, record.collisions + 1);
                    record.revise(Goal::Present);
                } else {
                    record.collisions = MAX_COLLISIONS;
                }
                changes.push(record.into());
                state.commit(changes)?;
            }
            Ok::<_, Status>(any)
        });
        pause_unless(renumbered).await;
    }
}

fn is_stranded(state: &State, record: &GuestRecord) -> bool {
    record.needs_another_donor(&state.records) && state.links.contains_key(&record.driver_id())
}

/// Has new disks made for VMs that were migrated while they waited for a replace. It, too, needs fresh inventories.
pub async fn follow_migrations(hub: Arc<Hub>) {
    loop {
        hub.strandings.notified().await;
        let inventories = hub.survey(None).await;
        let followed = hub.decide(|state| {
            let is_in_sight = |record: &&GuestRecord| {
                let here = inventories.get(&record.driver_id()).filter(|it| it.quorate);
                let node = here.and_then(|it| it.vmids.get(&record.vmid.get()));
                is_stranded(state, record) && node.is_some_and(|node| *node == *record.driver)
            };
            let Some(record) = state.records.guests.values().find(is_in_sight) else {
                return Ok(false);
            };
            let (records, policy) = (&state.records, &hub.settings.placement);
            let nonce = random().map_err(internal)?;
            let changes = match plan::follow_vm(record, records, &inventories, policy, nonce) {
                Ok(planned) => planned.into_iter().map(Change::from).collect(),
                Err(failure) => rollout::halt_without_disks(records, record, failure),
            };
            state.commit(changes).map(|()| true)
        });
        pause_unless(followed).await;
    }
}

async fn pause_unless(progress: Result<bool, Status>) {
    if !progress.inspect_err(|status| tracing::error!("{}", status.message())).unwrap_or(false) {
        tokio::time::sleep(AFTER_ERROR).await;
    }
}
