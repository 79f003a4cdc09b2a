//! Whatever is killed, and whenever, the fleet ends as it would have. See docs/reliability.md.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod compound;
mod control_plane;
mod play;
mod stories;
mod sweep;

use drover_agent::Step;
use strum::IntoEnumIterator;
use sweep::{Case, SCRIPTS};

/// Without `DROVER_SWEEP`, every so many cases. A prime, so that the kinds of blow take turns.
const SAMPLE: usize = 131;

#[test]
fn every_step_is_swept_on_both_sides() {
    let acts = SCRIPTS.iter().flat_map(|script| script.rehearsals());
    let points: Vec<_> = acts.flat_map(|act| &act.points).filter(|at| at.node.is_some()).collect();
    let sides =
        Step::iter().flat_map(|step| ["before", "after"].map(|side| (step.to_string(), side)));
    let missed: Vec<_> = sides
        .filter(|(step, side)| !points.iter().any(|at| at.what == *step && at.place == *side))
        .collect();
    assert_eq!(missed, [], "add a story that takes these steps");
}

#[test]
fn the_preset_story_makes_a_preset_and_then_clones_it() {
    let script = SCRIPTS.iter().find(|script| script.story.name == "preset").unwrap();
    let passes =
        |act: usize, verb| script.rehearsals()[act].points.iter().any(|at| at.what == verb);
    assert!(passes(1, "resize") && passes(1, "template"), "its group no longer earns a preset");
    assert!(passes(2, "clone") && !passes(2, "resize"), "its last VM is no clone of the preset");
}

/// `DROVER_SWEEP` is `all`, or parts of case names separated by commas.
#[test]
fn the_sweep() {
    let [first, second] = sweep::halves();
    let total = first.len() + second.len();
    let rounds = match std::env::var("DROVER_SWEEP") {
        Err(_) => vec![first.into_iter().step_by(SAMPLE).collect()],
        Ok(wanted) => {
            let is_wanted = |case: &Case| {
                wanted == "all" || wanted.split(',').any(|part| case.to_string().contains(part))
            };
            [first, second].map(|half| Vec::from_iter(half.into_iter().filter(is_wanted))).to_vec()
        }
    };
    let chosen: usize = rounds.iter().map(Vec::len).sum();
    assert!(chosen > 0, "DROVER_SWEEP names no case");
    eprintln!("running {chosen} of {total} cases");
    let failed: Vec<String> = rounds.into_iter().flat_map(sweep::run).collect();
    assert!(failed.is_empty(), "{} of {chosen} failed:\n{}", failed.len(), failed.join("\n"));
}

/// Cases that need more than the common recovery, and so always run.
macro_rules! cases {
    ($($test:ident: $case:literal,)*) => {$(
        #[test]
        fn $test() {
            assert_eq!(sweep::run(vec![Case::parse($case)]), [""; 0]);
        }
    )*};
}

cases! {
    an_import_outlives_its_agent: "image/build/create:copying#1/agent/preloaded",
    a_killed_worker_is_tried_again: "image/build/create:copying#1/worker/plain",
    a_disk_that_grew_without_its_config_is_measured_again: "image/build/resize:stub#1/power/plain",
    a_disk_is_measured_again_while_other_changes_are_pending: "image/update/resize:stub#1/worker/plain",
    a_disk_left_pending_does_not_stay_as_unused: "image/build/set:allocated#2/qm/preloaded",
    half_a_copy_is_removed_from_the_target_of_a_migration: "replica/build/migrate:copying#1/power/plain",
    a_replica_that_is_half_a_template_is_sent_again: "replica/build/template:stub#1/qm/plain",
    a_stop_holds_although_ha_was_about_to_start_the_vm: "shared/stop/shutdown:before#1@pve2/power/plain",
    a_replica_that_arrived_locked_is_finished: "replica/build/migrate:freed#1/worker/preloaded",
}
