//! Notes in each guest's record where a command's time goes.
//!
//! The event log will not do for this: it does not tell a clone from the wait for one, and reading
//! it takes a query per guest. The notes cause no write of their own, but go with the record's next.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::errand::Kind;
use drover_proto::pb::report::{State as Reported, Wait};
use drover_proto::pb::stint::Outcome;
use drover_proto::pb::{Leg, Stage, Stint};

use super::counters::COUNTERS;
use crate::server::prelude::*;

/// How many timelines a guest keeps: that of its build, and the latest.
const MAX_COMMANDS: usize = 5;
const MAX_LEGS: usize = 24;
/// Shorter waits are left out: every call queues, mostly for no time at all.
const MIN_WAIT_MS: u32 = 50;
const MAX_HOOK_DELAY_MS: u32 = 600_000;

/// Opens a timeline for each guest that a command's changes give work to. The command's entries in the
/// history, one per fleet, are then under way, or done if they have no such guest.
pub fn begin(state: &State, changes: &mut [Change]) {
    let mut times = BTreeMap::new();
    for entry in entries(changes) {
        // Its time tells a command from the others of its fleet.
        while state.open_commands.get(&entry.fleet, entry.at_ms).is_some() {
            entry.at_ms += 1;
        }
        times.insert(entry.fleet.clone(), entry.at_ms);
    }
    let Some(&earliest) = times.values().min() else { return };
    let mut at_work = BTreeSet::new();
    for change in changes.iter_mut() {
        let Change::PutGuest(next) = change else { continue };
        let busy = state.records.guest(&next.uid).filter(|held| held.is_busy());
        let goes_on =
            |held: &GuestRecord| held.revision == next.revision && held.queued == next.queued;
        if next.is_busy() && !busy.is_some_and(goes_on) {
            let at_ms = times.get(next.fleet_name()).copied().unwrap_or(earliest);
            open(&mut next.stints, at_ms);
            at_work.extend(next.fleet().cloned());
        } else if busy.is_some()
            && !next.is_busy()
            && let Some(last) = next.stints.last_mut().filter(|it| it.outcome() != Outcome::Failed)
        {
            // `cancel` has dropped a queued change or a hook.
            last.set_outcome(Outcome::CalledOff);
        }
    }
    for entry in entries(changes) {
        let underway = at_work.contains(entry.fleet.as_str());
        entry.outcome = Some(pb::CommandOutcome { underway, ..Default::default() });
    }
}

fn entries(changes: &mut [Change]) -> impl Iterator<Item = &mut pb::HistoryEntry> {
    changes.iter_mut().filter_map(|change| match change {
        Change::History(entry) => Some(entry),
        _ => None,
    })
}

fn open(timelines: &mut Vec<Stint>, at_ms: i64) {
    if let Some(last) = timelines.last_mut().filter(|last| last.outcome() == Outcome::Underway) {
        last.set_outcome(Outcome::CalledOff);
    }
    if timelines.len() >= MAX_COMMANDS {
        timelines.remove(1);
    }
    timelines.push(Stint { at_ms, legs: vec![Leg::default()], ..Stint::default() });
}

/// To be called with each report of the current revision, before the record takes it.
pub fn note_report(record: &mut GuestRecord, report: &pb::Report) {
    // By report and not by lifecycle: a taken VMID counts as a failure too, once.
    let has_just_failed = report.state() == Reported::Failed && record.state() != Reported::Failed;
    if has_just_failed && record.vm().is_some() {
        let failure = record.verdict.as_ref().or(report.failure.as_ref());
        COUNTERS.count_failure(failure.map(pb::Failure::reason).unwrap_or_default());
    }
    // While its change is queued, its reports are about the earlier revision.
    if record.queued.is_some() {
        return;
    }
    // After a collision of VMIDs, the work goes on with no new command. Deleting a failed baking VM,
    // or starting a VM again where a move has left it, is other work.
    let resumes =
        record.is_underway() && record.goal == Goal::Present && record.errand.kind() != Kind::Power;
    let is_cancel = record.goal == Goal::Cancelled
        && record.verdict.is_none()
        && report.failure.as_ref().is_some_and(|it| it.reason() == Reason::Cancelled);
    let is_busy = record.is_busy();
    let Some(timeline) = record.stints.last_mut() else { return };
    match timeline.outcome() {
        Outcome::Failed if resumes => timeline.set_outcome(Outcome::Underway),
        // A halted rollout has left it as it was, and this only says so.
        Outcome::Underway if !is_busy => timeline.set_outcome(Outcome::CalledOff),
        _ => {}
    }
    let was_underway = timeline.outcome() == Outcome::Underway;
    if advance(timeline, report, now_ms()) {
        COUNTERS.time(record);
    } else if was_underway && is_cancel && timeline.outcome() == Outcome::Failed {
        // The VM has failed, but that is what `cancel` was for.
        timeline.set_outcome(Outcome::Done);
    }
}

/// To be called when a hook that the guest waited for has ended.
pub fn note_hook(record: &mut GuestRecord, run: &pb::HookRun) {
    let has_work = record.queued.is_some() || record.is_underway();
    let Some(timeline) = record.stints.last_mut() else { return };
    let began = elapsed(timeline, run.at_ms);
    let goes_on = timeline.outcome() == Outcome::Underway && has_work;
    // A hook that a start by hand has made due belongs to no command.
    if !goes_on && began - timeline.took_ms > MAX_HOOK_DELAY_MS {
        return;
    }
    enter(&mut timeline.legs, Stage::Hook, began);
    timeline.took_ms = elapsed(timeline, now_ms());
    if !run.error.is_empty() {
        timeline.set_outcome(Outcome::Failed);
    } else if goes_on {
        enter(&mut timeline.legs, Stage::Waiting, timeline.took_ms);
    } else if timeline.outcome() == Outcome::Underway {
        timeline.set_outcome(Outcome::Done);
    }
}

/// True when this report ends the timeline with success.
fn advance(timeline: &mut Stint, report: &pb::Report, now_ms: i64) -> bool {
    let outcome = match report.state() {
        Reported::Working | Reported::Moved | Reported::Unspecified => Outcome::Underway,
        Reported::Ready | Reported::Stopped | Reported::Gone => Outcome::Done,
        Reported::Failed | Reported::Missing => Outcome::Failed,
    };
    if timeline.outcome() != Outcome::Underway {
        return false;
    }
    timeline.took_ms = elapsed(timeline, now_ms);
    timeline.set_outcome(outcome);
    if report.state() == Reported::Working {
        enter(&mut timeline.legs, stage(report), timeline.took_ms);
    }
    outcome == Outcome::Done
}

/// Never less than it was, even if the clock is set back.
pub fn elapsed(timeline: &Stint, now_ms: i64) -> u32 {
    let since = now_ms.saturating_sub(timeline.at_ms).max(timeline.took_ms.into());
    since.try_into().unwrap_or(u32::MAX)
}

fn enter(legs: &mut Vec<Leg>, stage: Stage, now_ms: u32) {
    let mut from_ms = now_ms;
    if let Some(last) = legs.last().filter(|last| last.stage() != stage) {
        let brief = now_ms.saturating_sub(last.from_ms) < MIN_WAIT_MS;
        if legs.len() >= MAX_LEGS || (brief && last.stage() == Stage::Waiting) {
            from_ms = last.from_ms;
            legs.pop();
        }
    }
    if legs.last().is_none_or(|last| last.stage() != stage) {
        legs.push(Leg { stage: stage.into(), from_ms });
    }
}

fn stage(report: &pb::Report) -> Stage {
    let says = |words| report.detail.starts_with(words);
    let wait = match report.wait() {
        // An agent of release 0.2 tells of a wait only in words.
        Wait::Unspecified if says("waiting for its template") => Wait::Template,
        Wait::Unspecified if says("waiting") || says("retry") => Wait::Other,
        wait => wait,
    };
    match report.step.as_str() {
        "ready" => Stage::Ready,
        _ if wait == Wait::Template => Stage::Image,
        _ if wait == Wait::Other => Stage::Waiting,
        "" => Stage::Waiting,
        "fetch" | "import" | "template" | "bake" | "export" => Stage::Image,
        "clone" | "migrate" | "move-vm" | "move-disk" => Stage::Clone,
        "shutdown" | "stop" | "destroy" => Stage::Stop,
        "start" => Stage::Start,
        _ => Stage::Configure,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(state: Reported, step: &str, detail: &str) -> pb::Report {
        let (step, detail) = (step.into(), detail.into());
        pb::Report { state: state.into(), step, detail, ..Default::default() }
    }

    fn opened() -> Stint {
        let mut timelines = Vec::new();
        open(&mut timelines, 1000);
        timelines.remove(0)
    }

    #[test]
    fn a_build_is_split_into_its_stages_and_long_waits() {
        let mut timeline = opened();
        for (now_ms, step, detail) in [
            (1010, "clone", "waiting for its template"),
            (5000, "clone", "waiting its turn on local before cloning"),
            (7000, "clone", "cloning"),
            (8000, "configure", "waiting its turn before configuring"),
            (8001, "configure", "configuring"),
            (8500, "grow", "waiting its turn before growing"),
            (8502, "grow", "growing"),
            (9000, "start", "starting"),
            (9500, "ready", "started; waiting for port 22"),
        ] {
            assert!(!advance(&mut timeline, &report(Reported::Working, step, detail), now_ms));
        }
        assert!(advance(&mut timeline, &report(Reported::Ready, "", ""), 11_000));
        // What is observed later is no part of it.
        assert!(!advance(&mut timeline, &report(Reported::Stopped, "", ""), 99_000));
        let wanted = [
            (Stage::Image, 4000),
            (Stage::Waiting, 2000),
            (Stage::Clone, 1000),
            (Stage::Configure, 1000),
            (Stage::Start, 500),
            (Stage::Ready, 1500),
        ];
        assert_eq!(Vec::from_iter(timeline.spans().map(|(leg, ms)| (leg.stage(), ms))), wanted);
    }

    #[test]
    fn a_report_that_names_its_wait_is_not_judged_by_its_words() {
        for (wait, detail, wanted) in [
            (Wait::Template, "", Stage::Image),
            (Wait::Other, "queued behind other disk copies", Stage::Waiting),
            (Wait::None, "waiting for its template", Stage::Clone),
        ] {
            let report =
                pb::Report { wait: wait.into(), ..report(Reported::Working, "clone", detail) };
            assert_eq!(stage(&report), wanted);
        }
    }

    #[test]
    fn endless_retries_and_a_clock_set_back_leave_it_small_and_whole() {
        let mut timeline = opened();
        for second in (2..500).chain(0..10) {
            let detail = if second % 2 == 0 { "cloning" } else { "retry 1 of 12" };
            advance(&mut timeline, &report(Reported::Working, "clone", detail), second * 1000);
        }
        assert!(timeline.legs.len() <= MAX_LEGS);
        assert_eq!(timeline.spans().map(|(_, ms)| ms).sum::<u32>(), 498_000);
    }

    #[test]
    fn the_build_and_the_latest_commands_are_kept() {
        let mut timelines = Vec::new();
        (1..=9).for_each(|at_ms| open(&mut timelines, at_ms));
        assert_eq!(
            Vec::from_iter(timelines.iter().map(|timeline| timeline.at_ms)),
            [1, 6, 7, 8, 9]
        );
        let underway = timelines.iter().filter(|timeline| timeline.outcome() == Outcome::Underway);
        assert_eq!(underway.count(), 1);
    }
}
