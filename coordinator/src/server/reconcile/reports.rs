//! Takes in what a guest's driver reports of it, and what other nodes have seen of it.

use std::collections::BTreeMap;

use drover_proto::pb::report::State as Reported;
use drover_proto::{Condition, NodeName, logging};
use tracing::Level;

use super::rollout;
use crate::fleet::HookEvent;
use crate::server::prelude::*;
use crate::server::state::AgentLink;
use crate::server::timeline;
use crate::store::Cause;

/// True when the reconciler should look again. Progress alone is neither stored nor acted on.
pub fn take(state: &mut State, node: &NodeId, report: pb::Report) -> bool {
    let Some(held) = state.records.guests.get_mut(report.uid.as_str()) else { return false };
    if held.driver_id() != *node || report.revision < held.revision {
        return false;
    }
    timeline::note_report(held, &report);
    let has_moved = report.state() == Reported::Moved;
    if has_moved && report.node.parse::<NodeName>().is_err() {
        return false;
    }
    let lasting =
        |it: &pb::Report| pb::Report { progress: None, detail: String::new(), ..it.clone() };
    if !has_moved && held.report.as_ref().map(lasting) == Some(lasting(&report)) {
        held.report = Some(report);
        return false;
    }
    let record = held.clone();
    if has_moved && let Some(link) = state.links.get_mut(node) {
        // An older sighting would bring the guest straight back here if its new node is not connected.
        link.sightings.retain(|uid| *uid != report.uid);
    }
    let effects = effects(&state.records, record, report);
    state.groups_with_failures.extend(effects.failure_in);
    effects.changes.into_iter().for_each(|change| state.apply_unsaved(change));
    true
}

#[derive(Default)]
pub(super) struct Effects {
    pub changes: Vec<Change>,
    /// The VM's group, if the VM has just failed of itself.
    pub failure_in: Option<(FleetName, GroupName)>,
}

/// What follows from a report that holds more than progress.
pub(super) fn effects(records: &Records, mut record: GuestRecord, report: pb::Report) -> Effects {
    let mut effects = Effects::default();
    let before = record.current_report().cloned().unwrap_or_default();
    // Higher only when the store is older than the node's journal. An order to delete or release the
    // guest may have been cancelled since, so it takes an operator to give it again.
    if report.revision > record.revision {
        if record.is_leaving() {
            record.goal = Goal::Present;
            let event = "kept, because its node has had newer orders than this store knows of";
            effects.changes.push(Change::log(&record.uid, event));
        }
        record.void_consent();
        record.revision = report.revision;
    }
    let event = match report.state() {
        Reported::Gone => {
            effects.changes.push(Change::DropGuest(record.uid));
            return effects;
        }
        Reported::Moved => {
            let Ok(driver) = report.node.parse() else { return effects };
            let from = std::mem::replace(&mut record.driver, driver);
            Some(format!("moved from {from} to {}", record.driver))
        }
        Reported::Working => (report.step != before.step && !report.step.is_empty())
            .then(|| format!("{} on {}", report.step, record.driver)),
        _ if report.state == before.state => None,
        Reported::Failed => {
            let failure = record.verdict.clone().or(report.failure.clone()).unwrap_or_default();
            if record.verdict.is_none() && failure.reason() != Reason::Cancelled {
                effects.failure_in = record.vm().map(|vm| (vm.fleet.clone(), vm.group.clone()));
            }
            Some(format!("failed ({}): {failure}", failure.reason()))
        }
        Reported::Missing => Some(format!("missing: {}", report.detail)),
        Reported::Ready => Some("ready".to_owned()),
        Reported::Stopped | Reported::Unspecified => Some("stopped".to_owned()),
    };
    if matches!(report.state(), Reported::Ready | Reported::Stopped | Reported::Missing) {
        if record.is_leaving() {
            // A restored store has used this revision's number for something else.
            record.revise(record.goal);
        } else if record.goal == Goal::Cancelled {
            // The work had ended before the cancel arrived.
            (record.goal, record.verdict) = (Goal::Present, None);
        }
    }
    let has_just_ended = before.state() != report.state()
        && before.settled_revision < report.revision
        && before.failure.is_none();
    owe_hooks(&mut record, &report);
    record.report = Some(report);
    if record.has_succeeded() {
        record.shrinks_from = None;
    }
    if record.state() == Reported::Failed
        || record.current_report().is_some_and(|it| it.state() == Reported::Moved)
    {
        effects.changes.extend(rollout::give_up_recovery(records, &mut record));
    }
    if has_just_ended {
        // In the same write as the report, or a restart in between would let a halted rollout go on.
        effects.changes.extend(rollout::after_turn(records, &mut record));
    }
    if let Some(event) = event {
        log(&record, &event);
        effects.changes.push(Change::log(&record.uid, event));
    }
    effects.changes.push(record.into());
    effects
}

/// Before the record takes the report. Reports may be merged, so a restart may show only as a new time of `Ready`.
fn owe_hooks(record: &mut GuestRecord, report: &pb::Report) {
    record.hooks.drained &= matches!(report.state(), Reported::Working | Reported::Moved);
    if !record.is_being_built() {
        return;
    }
    let ready_since = |it: &pb::Report| {
        it.condition(Condition::Ready).filter(|it| it.status).map(|it| it.since_ms)
    };
    let was_ready_since = record.report.as_ref().and_then(ready_since);
    let cause = if record.was_completed() { Cause::of(&record.errand) } else { Cause::Create };
    if !record.was_completed() {
        record.owe_hooks(HookEvent::AfterCreate, cause);
    }
    // A live move has the VM probed again, although it never went down.
    let moves_live = record.errand.moving().is_some_and(|to| !to.stop && !to.lost)
        && !record.errand.may_restart
        && record.report.as_ref().is_some_and(|it| it.state() != Reported::Stopped);
    if !moves_live && (was_ready_since.is_none() || was_ready_since != ready_since(report)) {
        record.owe_hooks(HookEvent::AfterReady, cause);
    }
}

fn log(record: &GuestRecord, event: &str) {
    let level = match record.report.as_ref().map(pb::Report::state) {
        Some(Reported::Working) => Level::DEBUG,
        Some(Reported::Failed | Reported::Missing) => Level::WARN,
        _ => Level::INFO,
    };
    let fleet = record.fleet().map(FleetName::as_str);
    logging::Guest { fleet, vm: &record.name, vmid: record.vmid, node: &record.driver }
        .log(level, event);
}

/// A disconnected node cannot report that a guest has left it, as when HA recovers the guest.
/// So the node that now has the guest becomes its driver.
pub fn handovers(records: &Records, links: &BTreeMap<NodeId, AgentLink>) -> Vec<Change> {
    let mut changes = Vec::new();
    for (node, link) in links {
        for record in link.sightings.iter().filter_map(|uid| records.guest(uid)) {
            if record.cluster == node.cluster && !links.contains_key(&record.driver_id()) {
                changes.push(Change::log(&record.uid, format!("found on {}", node.name)));
                changes.push(GuestRecord { driver: node.name.clone(), ..record.clone() }.into());
            }
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Sqlite;
    use crate::store::tests::vm;

    #[test]
    fn a_move_to_an_invalid_node_name_changes_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let store = Sqlite::open(&dir.path().join("drover.db")).unwrap();
        let mut state = State::load(Box::new(store)).unwrap();
        let record = vm("web", 1);
        let (node, uid) = (record.driver_id(), record.uid.to_string());
        let (mut link, _outbox) = AgentLink::new(String::new());
        link.sightings.push(uid.clone());
        state.links.insert(node.clone(), link);
        state.records.apply(record.clone().into());
        let mut report =
            pb::Report { uid: uid.clone(), revision: record.revision, ..Default::default() };
        report.set_state(Reported::Moved);

        assert!(!take(&mut state, &node, report));
        assert_eq!(state.links[&node].sightings, [uid]);
        assert_eq!(state.records.guest(&record.uid), Some(&record));
    }
}
