//! The reconciler's tasks. A wake-up carries no data, so start-up is just another pass.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::{assignments, bakes, give_up, reports, rollout, vmid_collisions};
use crate::plan;
use crate::server::prelude::*;
use crate::server::{agents, expiry, hooks, images, timeline};

const RETRY_DELAY: Duration = Duration::from_secs(2);
/// Lets a burst of reports share one pass and one write.
const MIN_PAUSE: Duration = Duration::from_millis(5);
/// Any longer, and the write of all that was reported meanwhile would keep other writers waiting.
const MAX_PAUSE: Duration = Duration::from_millis(100);
const GATHERING_PER_GUEST: Duration = Duration::from_millis(2);
const MAX_GATHERING: Duration = Duration::from_secs(1);

pub async fn run(coordinator: Arc<Coordinator>) {
    loop {
        let began = Instant::now();
        let passed = coordinator.write_without_waking(|state| pass(&coordinator, state));
        coordinator.wake.watchers.send_replace(());
        if or_log(passed).is_none() {
            tokio::time::sleep(RETRY_DELAY).await;
        } else {
            tokio::time::sleep((began.elapsed() * 2).clamp(MIN_PAUSE, MAX_PAUSE)).await;
            gather_reports(&coordinator, began).await;
            let (woken, pause_ends) = (
                coordinator.wake.reconciler.notified(),
                coordinator.read().pauses.values().min().copied(),
            );
            match pause_ends {
                Some(ends) => _ = tokio::time::timeout_at(ends.into(), woken).await,
                None => woken.await,
            }
        }
    }
}

/// A pass, and each assignment that it sends, costs in proportion to the guests with work. So does this
/// wait, which keeps the cost of a command in proportion to its VMs. Reports are saved meanwhile.
async fn gather_reports(coordinator: &Coordinator, last_pass: Instant) {
    let guests = coordinator.read().records.restless().count();
    let ends = last_pass + GATHERING_PER_GUEST.mul_f64(guests as f64).min(MAX_GATHERING);
    while let Some(left) = ends.checked_duration_since(Instant::now()) {
        let commanded = coordinator.wake.commanded.notified();
        if tokio::time::timeout(left.min(MAX_PAUSE), commanded).await.is_ok()
            || coordinator.write_without_waking(|state| state.commit(Vec::new())).is_err()
        {
            return;
        }
    }
}

fn pass(coordinator: &Arc<Coordinator>, state: &mut WriteGuard) -> Result<()> {
    // What one rule changes may give another something to do, and no report need follow to say so.
    let commit = |changes: Vec<Change>, state: &mut WriteGuard| {
        if !changes.is_empty() {
            coordinator.wake.reconciler.notify_one();
        }
        state.commit(changes)
    };
    commit(reports::handovers(&state.records, &state.links), state)?;
    let groups = state.edit(|state| std::mem::take(&mut state.groups_with_failures));
    commit(give_up::changes(&state.records, &groups), state)?;
    commit(bakes::changes(&coordinator.images, &state.records), state)?;
    let rollout::Settled { changes, pauses } =
        rollout::settle(&state.records, &state.pauses, Instant::now());
    commit(changes, state)?;
    if pauses != state.pauses {
        state.edit(|state| state.pauses = pauses);
    }
    commit(rollout::advance(&state.records, |node| state.is_connected(node)), state)?;
    let limit = coordinator.settings.placement.moves_per_node.get().into();
    commit(rollout::advance_moves(&state.records, |node| state.is_connected(node), limit), state)?;
    commit(rollout::end_evictions(&state.records, |node| state.is_connected(node)), state)?;
    state.edit(|state| images::fetch::start_and_stop(coordinator, state));
    assignments::send(coordinator, state);
    hooks::runner::start_and_stop(coordinator, state)?;
    if state.records.expiring().next().is_some() {
        state.commit(expiry::begin(&state.records))?;
        coordinator.wake.expiry.notify_one();
    }

    state.commit(timeline::conclude(state))?;

    let guests = || state.records.restless();
    if guests().any(GuestRecord::awaits_vmid) {
        coordinator.wake.vmid_collisions.notify_one();
    }
    if guests().any(|record| is_stranded(state, record)) {
        coordinator.wake.stranded_replaces.notify_one();
    }

    let emptied = state.records.fleets.values().filter(|it| {
        it.forgotten.is_empty()
            && it.scaled.is_empty()
            && it.failed_bakes.is_empty()
            && state.records.of_fleet(&it.name).next().is_none()
    });
    let emptied = emptied.map(|it| Change::DropFleet(it.name.clone())).collect();
    state.commit(emptied)?;
    if state.secrets_are_tidy {
        return Ok(());
    }
    let specs = state.records.guests.values().flat_map(GuestRecord::recipes);
    let definitions = state.records.fleets.values().flat_map(FleetRecord::secrets);
    coordinator
        .secrets
        .keep_only(&specs.flat_map(pb::Recipe::secrets).chain(definitions).collect())
        .map_err(internal)?;
    state.edit(|state| state.secrets_are_tidy = true);
    Ok(())
}

/// Gives another VMID to each guest whose own was taken.
pub async fn resolve_collisions(coordinator: Arc<Coordinator>) {
    let resolve = |state: &mut WriteGuard, inventories: &Inventories| {
        let waiting = vmid_collisions::waiting(&state.records, inventories);
        let any = !waiting.is_empty();
        // One commit each, so that the next sees which VMID this one took.
        for record in waiting {
            let vmid = plan::another_vmid(&record, &state.records, inventories);
            state.commit(vmid_collisions::renumber(record, vmid))?;
        }
        Ok(any)
    };
    run_with_inventories(&coordinator, &coordinator.wake.vmid_collisions, resolve).await;
}

/// Whether a VM was migrated away from its new disks while its replace was queued.
fn is_stranded(state: &State, record: &GuestRecord) -> bool {
    record.needs_another_donor(&state.records) && state.is_connected(&record.driver_id())
}

/// Plans new disks for stranded VMs, on the nodes that they are on now.
pub async fn replan_stranded(coordinator: Arc<Coordinator>) {
    let replan = |state: &mut WriteGuard, inventories: &Inventories| {
        let is_seen_on_driver = |record: &&GuestRecord| {
            let here = inventories.get(&record.driver_id()).filter(|it| it.quorate);
            let node = here.and_then(|it| it.vmids.get(&record.vmid.get()));
            node.is_some_and(|node| *node == *record.driver)
        };
        let (records, policy) = (&state.records, &coordinator.settings.placement);
        let mut stranded = records.guests.values().filter(|record| is_stranded(state, record));
        let Some(record) = stranded.find(is_seen_on_driver) else { return Ok(false) };
        let nonce = random().map_err(internal)?;
        let changes = match plan::follow_vm(record, records, inventories, policy, nonce) {
            Ok(planned) => planned.into_iter().map(Change::from).collect(),
            Err(failure) => rollout::halt_without_disks(records, record, failure),
        };
        state.commit(changes).map(|()| true)
    };
    run_with_inventories(&coordinator, &coordinator.wake.stranded_replaces, replan).await;
}

/// For work that needs fresh inventories, which a pass must not wait for. `step` tells whether it made progress.
async fn run_with_inventories(
    coordinator: &Coordinator,
    wake: &Notify,
    step: impl Fn(&mut WriteGuard, &Inventories) -> Result<bool>,
) {
    loop {
        wake.notified().await;
        let inventories = agents::inventories(coordinator).await;
        if or_log(coordinator.write(|state| step(state, &inventories))) != Some(true) {
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}
