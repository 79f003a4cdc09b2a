//! Takes in what a guest's driver says of it.

use drover_proto::pb::report::State as Said;
use drover_proto::pb::{Goal, Reason};
use drover_proto::{NodeId, logging, pb};
use tracing::Level;

use super::hub::State;
use super::rollout;
use crate::store::{Change, GuestRecord};

/// True when the reconciler should look again; progress alone is neither stored nor acted on.
pub fn take(state: &mut State, node: &NodeId, report: pb::Report) -> bool {
    let held = state.records.guests.get_mut(report.uid.as_str());
    let Some(held) =
        held.filter(|held| held.driver_id() == *node && report.revision >= held.revision)
    else {
        return false;
    };
    super::monitor::stints::follow(held, &report);
    let lasting = |report: &pb::Report| pb::Report {
        progress: None,
        detail: String::new(),
        ..report.clone()
    };
    if held.report.as_ref().map(lasting) == Some(lasting(&report)) && report.state() != Said::Moved
    {
        held.report = Some(report);
        return false;
    }

    let (mut record, before) = (held.clone(), held.current_report().cloned().unwrap_or_default());
    // Higher only when the store is older than the node's journal. An order to let go of the guest
    // may have been called off since, so it takes an operator to give it again.
    if report.revision > record.revision && matches!(record.goal, Goal::Absent | Goal::Released) {
        record.goal = Goal::Present;
        let event = "kept, because its node has had newer orders than this store knows of";
        state.note(Change::log(&record.uid, event.to_owned()));
    }
    if report.revision > record.revision {
        record.void_consent();
    }
    record.revision = report.revision;
    let event = match report.state() {
        Said::Gone => {
            state.note(Change::DropGuest(record.uid));
            return true;
        }
        Said::Moved => {
            let Ok(driver) = report.node.parse() else { return false };
            record.driver = driver;
            // An older sighting would bring it straight back here if its new node is not connected.
            let link = state.links.get_mut(node).into_iter();
            link.for_each(|link| link.sightings.retain(|uid| *uid != report.uid));
            Some(format!("moved from {} to {}", node.name, record.driver))
        }
        Said::Working => (report.step != before.step && !report.step.is_empty())
            .then(|| format!("{} on {}", report.step, node.name)),
        _ if report.state == before.state => None,
        Said::Failed => {
            let failure = record.verdict.clone().or(report.failure.clone()).unwrap_or_default();
            if let Some(vm) = record
                .vm()
                .filter(|_| record.verdict.is_none() && failure.reason() != Reason::Cancelled)
            {
                state.troubled.insert((vm.fleet.clone(), vm.group.clone()));
            }
            Some(format!("failed ({}): {failure}", failure.reason()))
        }
        Said::Missing => Some(format!("missing: {}", report.detail)),
        Said::Ready => Some("ready".to_owned()),
        Said::Stopped | Said::Unspecified => Some("stopped".to_owned()),
    };
    let at_rest = matches!(report.state(), Said::Ready | Said::Stopped | Said::Missing);
    match record.goal {
        // A restored store has used this revision's number for something else.
        goal @ (Goal::Absent | Goal::Released) if at_rest => record.revise(goal),
        // The work had ended before the cancel arrived.
        Goal::Cancelled if at_rest => (record.goal, record.verdict) = (Goal::Present, None),
        _ => {}
    }
    // In the same write as the report, or a restart in between would let a halted rollout go on.
    let ended = before.state() != report.state()
        && before.settled_revision < report.revision
        && before.failure.is_none();
    record.report = Some(report);
    if ended {
        rollout::after_turn(&state.records, &mut record)
            .into_iter()
            .for_each(|change| state.note(change));
    }
    if let Some(event) = event {
        log(&record, &event);
        state.note(Change::log(&record.uid, event));
    }
    state.note(record.into());
    true
}

fn log(record: &GuestRecord, event: &str) {
    let level = match record.report.as_ref().map(pb::Report::state) {
        Some(Said::Working) => Level::DEBUG,
        Some(Said::Failed | Said::Missing) => Level::WARN,
        _ => Level::INFO,
    };
    let fleet = record.vm().map(|vm| vm.fleet.as_str());
    logging::Guest { fleet, vm: &record.name, vmid: record.vmid, node: &record.driver }
        .log(level, event);
}
