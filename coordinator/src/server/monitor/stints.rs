//! Notes in each guest's record where a command's time goes.
//!
//! The event log will not do for this: it does not tell a clone from the wait for one, and reading
//! it takes a query per guest. The notes cause no write of their own, but go with the record's next.

use drover_proto::pb::report::State as Said;
use drover_proto::pb::stint::Outcome;
use drover_proto::pb::{Leg, Stage, Stint};
use drover_proto::{now_ms, pb};

use super::meters::METERS;
use crate::store::{Change, GuestRecord};

/// Per guest: the one that built it, and the latest.
const MOST_STINTS: usize = 5;
const MOST_LEGS: usize = 24;
/// Every call queues, mostly for no time at all.
const SHORTEST_WAIT_MS: u32 = 50;

/// Opens a stint for each guest that a command's changes give work to.
pub fn begin(changes: &mut [Change]) {
    let at_ms = changes.iter().find_map(|change| match change {
        Change::History(entry) => Some(entry.at_ms),
        _ => None,
    });
    let Some(at_ms) = at_ms else { return };
    for change in changes {
        if let Change::PutGuest(record) = change
            && has_work(record)
        {
            open(&mut record.stints, at_ms);
        }
    }
}

pub fn has_work(record: &GuestRecord) -> bool {
    record.is_underway() || record.queued.is_some()
}

fn open(stints: &mut Vec<Stint>, at_ms: i64) {
    if let Some(last) = stints.last_mut().filter(|last| last.outcome() == Outcome::Underway) {
        last.set_outcome(Outcome::CalledOff);
    }
    if stints.len() >= MOST_STINTS {
        stints.remove(1);
    }
    stints.push(Stint { at_ms, legs: vec![Leg::default()], ..Stint::default() });
}

/// To be called with each report of the current revision, before the record takes it.
pub fn follow(record: &mut GuestRecord, report: &pb::Report) {
    if report.state() == Said::Failed && record.state() != Said::Failed && record.vm().is_some() {
        let failure = record.verdict.as_ref().or(report.failure.as_ref());
        METERS.count_failure(failure.map(pb::Failure::reason).unwrap_or_default());
    }
    // Until its turn comes, its reports are about what it was before.
    if record.queued.is_some() {
        return;
    }
    let (is_vm, is_template) = (record.vm().is_some(), record.recipe.template);
    if let Some(stint) = record.stints.last_mut()
        && advance(stint, report, now_ms())
    {
        if is_vm {
            METERS.time_vm(stint);
        } else if is_template {
            METERS.time_import(stint);
        }
    }
}

/// True when this report ends it well.
fn advance(stint: &mut Stint, report: &pb::Report, now_ms: i64) -> bool {
    let outcome = match report.state() {
        Said::Working | Said::Moved | Said::Unspecified => Outcome::Underway,
        Said::Ready | Said::Stopped | Said::Gone => Outcome::Done,
        Said::Failed | Said::Missing => Outcome::Failed,
    };
    // After a collision of VMIDs, work goes on with no new command.
    let resumes = stint.outcome() == Outcome::Failed && report.state() == Said::Working;
    if stint.outcome() != Outcome::Underway && !resumes {
        return false;
    }
    stint.took_ms = elapsed(stint, now_ms);
    stint.set_outcome(outcome);
    if report.state() == Said::Working {
        enter(&mut stint.legs, stage(report), stint.took_ms);
    }
    outcome == Outcome::Done
}

/// Never less than it was, though the clock be set back.
pub fn elapsed(stint: &Stint, now_ms: i64) -> u32 {
    let since = now_ms.saturating_sub(stint.at_ms).max(stint.took_ms.into());
    since.try_into().unwrap_or(u32::MAX)
}

fn enter(legs: &mut Vec<Leg>, stage: Stage, now_ms: u32) {
    let mut from_ms = now_ms;
    if let Some(last) = legs.last().filter(|last| last.stage() != stage) {
        let brief = now_ms.saturating_sub(last.from_ms) < SHORTEST_WAIT_MS;
        if legs.len() >= MOST_LEGS || (brief && last.stage() == Stage::Waiting) {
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
    match report.step.as_str() {
        "ready" => Stage::Ready,
        _ if says("waiting for its template") => Stage::Image,
        _ if says("waiting") || says("retry") => Stage::Waiting,
        "" => Stage::Waiting,
        "fetch" | "import" | "template" => Stage::Image,
        "clone" | "migrate" => Stage::Clone,
        "shutdown" | "stop" | "destroy" => Stage::Stop,
        "start" => Stage::Start,
        _ => Stage::Configure,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(state: Said, step: &str, detail: &str) -> pb::Report {
        let (step, detail) = (step.into(), detail.into());
        pb::Report { state: state.into(), step, detail, ..Default::default() }
    }

    fn opened() -> Stint {
        let mut stints = Vec::new();
        open(&mut stints, 1000);
        stints.remove(0)
    }

    #[test]
    fn a_build_is_split_into_its_stages_and_long_waits() {
        let mut stint = opened();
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
            assert!(!advance(&mut stint, &report(Said::Working, step, detail), now_ms));
        }
        assert!(advance(&mut stint, &report(Said::Ready, "", ""), 11_000));
        // What is observed later is no part of it.
        assert!(!advance(&mut stint, &report(Said::Stopped, "", ""), 99_000));
        let wanted = [
            (Stage::Image, 4000),
            (Stage::Waiting, 2000),
            (Stage::Clone, 1000),
            (Stage::Configure, 1000),
            (Stage::Start, 500),
            (Stage::Ready, 1500),
        ];
        assert_eq!(Vec::from_iter(stint.spans().map(|(leg, ms)| (leg.stage(), ms))), wanted);
    }

    #[test]
    fn endless_retries_and_a_clock_set_back_leave_it_small_and_whole() {
        let mut stint = opened();
        for second in (2..500).chain(0..10) {
            let detail = if second % 2 == 0 { "cloning" } else { "retry 1 of 12" };
            advance(&mut stint, &report(Said::Working, "clone", detail), second * 1000);
        }
        assert!(stint.legs.len() <= MOST_LEGS);
        assert_eq!(stint.spans().map(|(_, ms)| ms).sum::<u32>(), 498_000);
    }

    #[test]
    fn the_build_and_the_latest_commands_are_kept() {
        let mut stints = Vec::new();
        (1..=9).for_each(|at_ms| open(&mut stints, at_ms));
        assert_eq!(Vec::from_iter(stints.iter().map(|stint| stint.at_ms)), [1, 6, 7, 8, 9]);
        let underway = stints.iter().filter(|stint| stint.outcome() == Outcome::Underway);
        assert_eq!(underway.count(), 1);
    }
}
