//! Finds the crashes to try by watching a clean run, and tries them.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex, OnceLock};

use drover_e2e::Picture;

use crate::play::{Blow, Point, Stage};
use crate::stories::{self, Story};

/// Calls that only look. The tests make them too.
const READERS: [&str; 6] = ["", "list", "path", "status", "config", "pveversion"];
/// Calls that have no worker.
const DIRECT: [&str; 8] =
    ["set", "free", "add", "remove", "unlock", "create-local-job", "delete", "run"];

/// An act as it goes with no crash.
pub struct Rehearsal {
    pub points: Vec<Point>,
    pub picture: Picture,
}

pub struct Script {
    pub story: Story,
    rehearsals: OnceLock<Vec<Rehearsal>>,
}

pub static SCRIPTS: LazyLock<Vec<Script>> = LazyLock::new(|| {
    stories::all().into_iter().map(|story| Script { story, rehearsals: OnceLock::new() }).collect()
});

impl Script {
    pub fn rehearsals(&self) -> &[Rehearsal] {
        self.rehearsals.get_or_init(|| {
            let mut stage = Stage::set(&self.story, true);
            let rehearse = |act: &stories::Act| {
                let mut points = stage.rehearse(act);
                points.retain(|point| {
                    let what = point.what.as_str();
                    !READERS.contains(&what) && (act.focus.is_empty() || act.focus.contains(&what))
                });
                points.retain(|point| !act.first_only || point.nth == 1);
                let picture = stage.site.picture_at_rest();
                stage.site.assert_looks_like(&picture);
                Rehearsal { points, picture }
            };
            self.story.acts.iter().map(rehearse).collect()
        })
    }
}

#[derive(Clone)]
pub struct Case {
    script: usize,
    act: usize,
    crash: (Point, Blow),
    pub preloaded: bool,
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (story, (point, blow)) = (&SCRIPTS[self.script].story, &self.crash);
        let qm = if self.preloaded { "preloaded" } else { "plain" };
        write!(f, "{}/{}/{point}/{blow}/{qm}", story.name, story.acts[self.act].name)
    }
}

impl Case {
    pub fn parse(name: &str) -> Self {
        let parts: Vec<&str> = name.split('/').collect();
        let script = SCRIPTS.iter().position(|script| script.story.name == parts[0]).unwrap();
        let act = SCRIPTS[script].story.acts.iter().position(|act| act.name == parts[1]).unwrap();
        let crash = (Point::parse(parts[2]), parts[3].parse().unwrap());
        Self { script, act, crash, preloaded: parts[4] == "preloaded" }
    }
}

fn blows(point: &Point) -> Vec<Blow> {
    let mut blows = vec![Blow::Agent, Blow::Power];
    if point.node.is_none() {
        let before_worker = (point.what.as_str(), point.place.as_str()) == ("create", "stub");
        blows.push(Blow::Qm);
        blows.extend(
            (!DIRECT.contains(&point.what.as_str()) && !before_worker).then_some(Blow::Worker),
        );
        blows.extend((point.place == "begin" || before_worker).then_some(Blow::Away));
    }
    blows
}

/// Every crash once, preloaded and plain by turns; then every crash the other way.
pub fn halves() -> [Vec<Case>; 2] {
    let mut cases = Vec::new();
    for (script, held) in SCRIPTS.iter().enumerate() {
        for (act, rehearsal) in held.rehearsals().iter().enumerate() {
            for (index, point) in rehearsal.points.iter().enumerate() {
                cases.extend(blows(point).into_iter().zip(index..).map(|(blow, turn)| Case {
                    script,
                    act,
                    crash: (point.clone(), blow),
                    preloaded: turn % 2 == 0,
                }));
            }
        }
    }
    let others = cases.iter().map(|case| Case { preloaded: !case.preloaded, ..case.clone() });
    [cases.clone(), others.collect()]
}

/// Two sandboxes at a time. One takes a crash in each act of its story, which spares most of the set-up.
/// Gives the names of the cases that failed.
pub fn run(cases: Vec<Case>) -> Vec<String> {
    let lanes = cases.len().min(2);
    let (queue, failed) = (Mutex::new(VecDeque::from(cases)), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().pop_front();
    let lane = || {
        while let Some(first) = next() {
            let mut current = first.clone();
            if catch_unwind(AssertUnwindSafe(|| tell(&first, &queue, &mut current))).is_err() {
                eprintln!("FAILED {current}");
                failed.lock().unwrap().push(current.to_string());
            }
        }
    };
    std::thread::scope(|scope| (0..lanes).for_each(|_| _ = scope.spawn(lane)));
    failed.into_inner().unwrap()
}

fn tell(first: &Case, queue: &Mutex<VecDeque<Case>>, current: &mut Case) {
    let script = &SCRIPTS[first.script];
    let rehearsals = script.rehearsals();
    let mut stage = Stage::set(&script.story, first.preloaded);
    let (mut played, mut case) = (0, Some(first.clone()));
    while let Some(now) = case {
        current.clone_from(&now);
        script.story.acts[played..now.act].iter().for_each(|act| stage.play(act, None));
        stage.play(&script.story.acts[now.act], Some(&now.crash));
        stage.site.assert_looks_like(&rehearsals[now.act].picture);
        let calls = stage.site.calls("pve1");
        assert_eq!(calls.iter().any(|call| call["preloaded"] == true), now.preloaded);
        eprintln!("ok {now}");
        played = now.act + 1;
        let mut queue = queue.lock().unwrap();
        let follows = |next: &Case| {
            (next.script, next.preloaded) == (now.script, now.preloaded) && next.act >= played
        };
        case = queue.iter().position(follows).and_then(|index| queue.remove(index));
    }
}
