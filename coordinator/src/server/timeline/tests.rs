//! The outcomes of commands, through the state and a real store.

use drover_proto::pb::report::State as Reported;
use tempfile::TempDir;

use super::{begin, conclude, fill_in};
use crate::server::prelude::*;
use crate::server::reconcile::reports;
use crate::store::Sqlite;
use crate::store::tests::{report, vm};

struct Story {
    dir: TempDir,
    state: State,
}

fn load(dir: &TempDir) -> State {
    State::load(Box::new(Sqlite::open(&dir.path().join("drover.db")).unwrap())).unwrap()
}

impl Story {
    /// Begins with a command that makes this many VMs.
    fn with_vms(count: u32) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut story = Self { state: load(&dir), dir };
        story.command((0..count).map(|index| vm("web", index)).collect());
        story
    }

    fn vm(&self, index: u32) -> GuestRecord {
        self.state.records.guest(&vm("web", index).uid).unwrap().clone()
    }

    fn command(&mut self, vms: Vec<GuestRecord>) {
        let at_ms = 1000 + 10 * self.outcomes().len() as i64;
        let fleets = std::collections::BTreeSet::from_iter(vms.iter().map(|it| it.fleet_name()));
        let entry = |(later, fleet): (i64, &str)| {
            let (fleet, at_ms) = (fleet.to_owned(), at_ms + later);
            Change::History(pb::HistoryEntry { fleet, at_ms, ..Default::default() })
        };
        let mut changes = Vec::from_iter((0..).zip(fleets).map(entry));
        changes.extend(vms.into_iter().map(Change::from));
        begin(&self.state, &mut changes);
        self.state.commit(changes).unwrap();
    }

    fn order(&mut self, index: u32, goal: Goal) {
        let mut next = self.vm(index);
        next.revise(goal);
        self.command(vec![next]);
    }

    fn hear(&mut self, index: u32, state: Reported) {
        let vm = self.vm(index);
        let mut report = report(&vm, state);
        if state == Reported::Failed {
            let reason =
                if vm.goal == Goal::Cancelled { Reason::Cancelled } else { Reason::Locked };
            report.failure = Some(Failure::new(reason, "", ""));
        }
        reports::take(&mut self.state, &vm.driver_id(), report);
        self.state.commit(conclude(&self.state)).unwrap();
    }

    fn restart(&mut self) {
        self.state = load(&self.dir);
    }

    fn outcomes(&self) -> Vec<pb::CommandOutcome> {
        let mut entries = self.state.read_store(|store| store.history(None, 100)).unwrap();
        fill_in(&self.state, &mut entries);
        entries.into_iter().map(|entry| entry.outcome.unwrap()).collect()
    }

    /// Of each command: whether it is under way, and its VMs in all, unfinished, failed and called off.
    fn counts(&self) -> Vec<(bool, [u32; 4])> {
        let counts = |it: pb::CommandOutcome| {
            (it.underway, [it.vms, it.unfinished, it.failed, it.called_off])
        };
        self.outcomes().into_iter().map(counts).collect()
    }
}

#[test]
fn an_outcome_outlasts_its_vms_and_restarts_at_any_point() {
    let mut story = Story::with_vms(3);
    story.hear(0, Reported::Failed);
    story.hear(1, Reported::Ready);
    story.order(0, Goal::Absent);
    story.hear(0, Reported::Gone);
    story.restart();
    assert_eq!(story.counts(), [(true, [3, 1, 1, 0]), (false, [1, 0, 0, 0])]);

    story.hear(2, Reported::Ready);
    let first = story.outcomes().remove(0);
    assert_eq!(
        (first.underway, &first.failed_names[..]),
        (false, &[vm("web", 0).name.to_string()][..])
    );
    for index in [1, 2] {
        story.order(index, Goal::Absent);
        story.restart();
        story.hear(index, Reported::Gone);
    }
    story.restart();
    assert_eq!(story.outcomes()[0], first);
    assert_eq!(story.counts()[1..], [(false, [1, 0, 0, 0]); 3]);
    assert_eq!(story.state.open_commands.all().count(), 0);
}

#[test]
fn a_vm_counts_in_an_open_command_after_its_record_has_dropped_that_timeline() {
    let mut story = Story::with_vms(2);
    (0..2).for_each(|index| story.hear(index, Reported::Ready));
    let mut both = vec![story.vm(0), story.vm(1)];
    both.iter_mut().for_each(|it| it.revise(Goal::Present));
    story.command(both);
    story.hear(0, Reported::Failed);
    for _ in 0..6 {
        story.order(0, Goal::Present);
        story.hear(0, Reported::Ready);
    }
    story.hear(1, Reported::Ready);
    assert_eq!(story.counts()[1], (false, [2, 0, 1, 0]));
}

#[test]
fn a_cancel_is_done_and_what_it_ended_is_called_off() {
    let mut story = Story::with_vms(1);
    story.order(0, Goal::Cancelled);
    story.hear(0, Reported::Failed);
    assert_eq!(story.counts(), [(false, [1, 0, 0, 1]), (false, [1, 0, 0, 0])]);
}

#[test]
fn a_command_without_work_is_done_at_once_and_leaves_earlier_work_alone() {
    let mut story = Story::with_vms(1);
    story.command(vec![story.vm(0)]);
    assert_eq!(story.counts(), [(true, [1, 1, 0, 0]), (false, [0; 4])]);
}

#[test]
fn clearing_up_after_a_failure_does_not_make_it_a_success() {
    let mut story = Story::with_vms(2);
    story.hear(0, Reported::Failed);
    // As the reconciler deletes a baking VM.
    story.state.commit(vec![story.vm(0).revised(Goal::Absent)]).unwrap();
    story.hear(0, Reported::Working);
    story.hear(0, Reported::Gone);
    story.hear(1, Reported::Ready);
    assert_eq!(story.counts(), [(false, [2, 0, 1, 0])]);
}

#[test]
fn a_command_on_two_fleets_has_an_outcome_in_each() {
    let mut story = Story::with_vms(0);
    let mut other = vm("web", 1);
    if let Role::Vm(role) = &mut other.role {
        role.fleet = "zoo".parse().unwrap();
    }
    story.command(vec![vm("web", 0), other]);
    story.hear(1, Reported::Failed);
    assert_eq!(story.counts(), [(true, [1, 1, 0, 0]), (false, [1, 0, 1, 0])]);
}
