//! Hunts for a sequence of commands, faults and changes by hand that loses a disk. See docs/reliability.md.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod admin;
mod draw;
mod expiries;
mod file;
mod furnish;
mod menus;
mod operator;
mod oracle;
mod plan;
mod rest;
mod scene;
mod shrink;
mod step;
mod trouble;
mod world;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Instant;

use oracle::{Breach, Rule};
use world::{Counts, World};

const ERASED: &str = "fingerprints erased with consent";

struct Failure {
    breach: Breach,
    /// Up to the step that failed.
    lines: Vec<String>,
    evidence: String,
}

impl Failure {
    fn kind(&self) -> (Rule, String) {
        (self.breach.rule, self.breach.subject.clone())
    }

    fn summary(&self) -> String {
        let (Breach { rule, message, .. }, lines) = (&self.breach, self.lines.join("; "));
        format!("{rule:?}: {message}\n  DROVER_MODEL_STEPS='{lines}'")
    }
}

/// Takes the steps, and then lets all work end.
fn play(lines: &[String]) -> (Counts, Option<Failure>) {
    let (mut world, mut taken) = (None, Vec::new());
    let run = AssertUnwindSafe(|| {
        let world = world.insert(World::new());
        for line in lines {
            taken.push(line.clone());
            world.take(line)?;
        }
        if world.is_at_rest() { Ok(()) } else { world.take("resume") }
    });
    let outcome = catch_unwind(run).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().cloned().unwrap_or_default();
        Err(Breach { rule: Rule::Harness, subject: String::new(), message })
    });
    let failure = outcome.err().map(|breach| Failure {
        breach,
        lines: taken,
        evidence: world.as_ref().map(World::evidence).unwrap_or_default(),
    });
    let counts = world.map(|mut world| {
        world.counts.insert(ERASED.to_owned(), world.oracle.erased);
        world.counts
    });
    (counts.unwrap_or_default(), failure)
}

fn setting(name: &str, default: usize) -> usize {
    let number =
        |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is `{text}`, not a number"));
    std::env::var(name).map_or(default, number)
}

/// Much of a sequence is waiting, so there are more lanes than cores.
fn lanes() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    setting("DROVER_MODEL_LANES", (3 * cores).min(24)).max(1)
}

fn in_lanes<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let queue = Mutex::new(items.iter().enumerate());
    let next = || queue.lock().unwrap().next();
    let lane = || Vec::from_iter(std::iter::from_fn(next).map(|(index, item)| (index, work(item))));
    let mut results = std::thread::scope(|scope| {
        let lanes = Vec::from_iter((0..lanes()).map(|_| scope.spawn(lane)));
        Vec::from_iter(lanes.into_iter().flat_map(|lane| lane.join().unwrap()))
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// A shorter sequence that breaks the same rule for the same kind of volume.
fn shrunk(failure: Failure) -> Failure {
    let (kind, lines) = (failure.kind(), failure.lines.clone());
    let best = Mutex::new(failure);
    shrink::shrink(lines, |candidates| {
        let batches = candidates.chunks(lanes());
        let outcomes = batches.flat_map(|batch| in_lanes(batch, |lines| play(lines).1));
        let (index, found) = outcomes
            .enumerate()
            .find_map(|(index, it)| Some((index, it.filter(|it| it.kind() == kind)?)))?;
        let lines = found.lines.clone();
        *best.lock().unwrap() = found;
        Some((index, lines))
    });
    best.into_inner().unwrap()
}

/// `DROVER_MODEL` lists seeds and ranges of them: `1-1000` or `7,31`. `DROVER_MODEL_STEPS` gives one sequence instead.
fn sequences() -> Vec<(String, Vec<String>)> {
    if let Ok(steps) = std::env::var("DROVER_MODEL_STEPS") {
        let lines = steps.split(';').map(str::trim).filter(|line| !line.is_empty());
        return vec![("the given steps".to_owned(), lines.map(str::to_owned).collect())];
    }
    let wanted = std::env::var("DROVER_MODEL").unwrap_or_else(|_| "1-12".into());
    let seed = |text: &str| {
        text.parse::<u64>()
            .unwrap_or_else(|_| panic!("DROVER_MODEL has `{text}`; write 1-1000 or 7,31"))
    };
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        seed(first)..=seed(last)
    };
    wanted
        .split(',')
        .flat_map(range)
        .map(|seed| (format!("seed {seed}"), draw::sequence(seed)))
        .collect()
}

#[test]
fn no_disk_goes_unannounced() {
    let (began, sequences) = (Instant::now(), sequences());
    assert!(!sequences.is_empty(), "DROVER_MODEL names no seed");
    let outcomes = in_lanes(&sequences, |(name, lines)| {
        let (counts, failure) = play(lines);
        match &failure {
            None => eprintln!("ok {name}"),
            Some(failure) => eprintln!("FAILED {name}: {}", failure.summary()),
        }
        (counts, failure)
    });
    let took = began.elapsed().as_secs();

    let (mut totals, mut failed, mut kinds) = (Counts::new(), Vec::new(), BTreeSet::new());
    for ((name, _), (counts, failure)) in sequences.iter().zip(outcomes) {
        counts.into_iter().for_each(|(what, count)| *totals.entry(what).or_default() += count);
        let Some(failure) = failure else { continue };
        failed.push(name.as_str());
        // Shrinking takes dozens of runs, so only the first failure of each kind gets it.
        if kinds.insert(failure.kind()) {
            let shrinks = kinds.len() <= setting("DROVER_MODEL_SHRINK", 3)
                && failure.breach.rule != Rule::Harness;
            let failure = if shrinks { shrunk(failure) } else { failure };
            eprintln!("\n=== {name}\n{}\n=== {name}: {}", failure.evidence, failure.summary());
        }
    }
    eprintln!(
        "\n{} of {} sequences passed in {took} s",
        sequences.len() - failed.len(),
        sequences.len()
    );
    totals.iter().for_each(|(what, count)| eprintln!("{count:>8}  {what}"));
    assert_eq!(failed, [""; 0], "these failed");
    assert!(
        sequences.len() < 10 || totals[ERASED] > 0,
        "nothing was erased, so nothing was tested"
    );
}
