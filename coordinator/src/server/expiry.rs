//! Deletes the VMs whose time is up, as far as the consent of their plans reaches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::agents;
use super::hooks::gate::Hooks;
use super::operations::{command, history};
use crate::plan;
use crate::server::prelude::*;
use crate::store::Expiry;

/// How often the clock is stored, and a VM that could not be deleted is looked at again.
const INTERVAL: Duration = Duration::from_secs(60);
/// Stands where the history has an operator's name, which cannot have brackets.
const OPERATOR: &str = "(expiry)";

/// Lets the time of VMs begin whose build has ended, and names the disks that were made for them.
pub fn begin(records: &Records) -> Vec<Change> {
    let clock = records.clock.now();
    let next = |vm: &GuestRecord| {
        let held = vm.expiry.as_ref().filter(|it| it.waiting.is_some() || it.covers_new_disks)?;
        let mut expiry = held.clone();
        if vm.was_completed() || !vm.is_underway() {
            expiry.begin(clock.elapsed_ms);
        }
        let is_done = expiry.covers_new_disks && vm.has_succeeded() && vm.queued.is_none();
        let holdings = vm.current_report().and_then(|report| report.holdings.as_ref());
        if let Some(holdings) = holdings.filter(|it| is_done && it.trouble.is_empty()) {
            expiry.cover_new_disks(&holdings.volumes);
        }
        (expiry != *held).then(|| GuestRecord { expiry: Some(expiry), ..vm.clone() }.into())
    };
    let mut changes = Vec::from_iter(records.expiring().filter_map(next));
    if !changes.is_empty() {
        changes.push(Change::SetClock(clock));
    }
    changes
}

/// The VMs that nothing but their deadline keeps from expiring. Work under way ends first.
fn expiring(state: &State) -> impl Iterator<Item = (&GuestRecord, &Expiry, i64)> {
    state.records.expiring().filter_map(|vm| {
        let expiry = vm.expiry.as_deref().filter(|it| it.voided.is_none())?;
        let is_at_rest = !vm.is_busy() && !vm.is_leaving() && state.is_connected(&vm.driver_id());
        Some((vm, expiry, expiry.deadline().filter(|_| is_at_rest)?))
    })
}

pub async fn run(coordinator: Arc<Coordinator>) {
    let (mut stored, mut tried) = (None::<Instant>, BTreeMap::<Uid, Instant>::new());
    loop {
        tried.retain(|_, at| at.elapsed() < INTERVAL);
        if stored.is_none_or(|at| at.elapsed() >= INTERVAL)
            && or_log(store_clock(&coordinator)) == Some(true)
        {
            stored = Some(Instant::now());
        }
        let (mut due, mut pause) = (BTreeMap::new(), INTERVAL);
        {
            let state = coordinator.read();
            let now = state.records.clock.now().elapsed_ms;
            for (vm, _, deadline) in
                expiring(&state).filter(|(vm, ..)| !tried.contains_key(&vm.uid))
            {
                match u64::try_from(deadline.saturating_sub(now)) {
                    Ok(left @ 1..) => pause = pause.min(Duration::from_millis(left)),
                    _ => _ = due.insert(vm.uid.clone(), vm.cluster.clone()),
                }
            }
        }
        if due.is_empty() {
            _ = tokio::time::timeout(pause, coordinator.wake.expiry.notified()).await;
            continue;
        }
        let clusters = BTreeSet::from_iter(due.values());
        let inventories =
            agents::inventories_where(&coordinator, |it| clusters.contains(it), &[]).await;
        let done = coordinator.write(|state| {
            let (mut changes, refused) = deletions(state, &due, &inventories);
            changes.push(Change::SetClock(state.records.clock.now()));
            command::commit(state, changes, Hooks::RunForExpiry).map(|()| refused)
        });
        let again = or_log(done).unwrap_or_else(|| due.into_keys().collect());
        tried.extend(again.into_iter().map(|uid| (uid, Instant::now())));
    }
}

/// False if no VM has an expiry, and so nothing was stored.
fn store_clock(coordinator: &Coordinator) -> Result<bool> {
    coordinator.write_without_waking(|state| {
        if state.records.expiring().next().is_none() {
            return Ok(false);
        }
        let clock = state.records.clock.now();
        state.commit(vec![Change::SetClock(clock)]).map(|()| true)
    })
}

/// For those of `surveyed` that are still due. Also gives the ones that have to stay.
fn deletions(
    state: &State,
    surveyed: &BTreeMap<Uid, ClusterName>,
    inventories: &Inventories,
) -> (Vec<Change>, Vec<Uid>) {
    let (mut changes, mut refused) = (Vec::new(), Vec::new());
    let (now, mut by_fleet) = (state.records.clock.now().elapsed_ms, BTreeMap::<_, Vec<_>>::new());
    for (vm, expiry, _) in
        expiring(state).filter(|(vm, _, due)| *due <= now && surveyed.contains_key(&vm.uid))
    {
        match plan::expiry::deletion(vm, expiry, inventories) {
            Ok((action, next)) => {
                changes.extend([Change::log(&vm.uid, &action.why), next.into()]);
                by_fleet.entry(vm.fleet_name()).or_default().push(action);
            }
            Err(why) => {
                refused.push(vm.uid.clone());
                if expiry.refusal.as_ref() != Some(&why) {
                    changes.push(Change::log(&vm.uid, format!("has expired, and stays: {why}")));
                    let expiry = Some(Box::new(Expiry { refusal: Some(why), ..expiry.clone() }));
                    changes.push(GuestRecord { expiry, ..vm.clone() }.into());
                }
            }
        }
    }
    for (fleet, actions) in by_fleet {
        tracing::info!("{} VMs of fleet {fleet} have expired", actions.len());
        changes.push(history::entry(fleet, OPERATOR, "expire", &actions));
    }
    (changes, refused)
}
