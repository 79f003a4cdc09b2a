//! A fleet through a run of generated edits and failures, checked by what its records ask of agents.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as OpKind, Power};
use drover_proto::pb::report::State;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use super::testbed::*;
use crate::store::GuestRecord;

const KEYS: [[&str; 3]; 14] = [
    ["image: local:iso/a.img", "image: local:iso/b.img", "template: gold"],
    ["count: 2", "count: 1", "count: 3"],
    ["", "memory: 4G", "memory: 1G"],
    ["", "cores: 4", "sockets: 2"],
    ["", "disk: 40G", "disk: 50G"],
    ["", "tags: [a]", "tags: [b, A]"],
    ["networks: [lan]", "networks: [far, lan]", ""],
    ["data_disks: [{ name: d, size: 1G, keep: true }]", "data_disks: [{ name: d, size: 2G }]", ""],
    ["", "protect: true", "protect: false"],
    ["", "start: false", "ready: agent"],
    ["", "cloud_init: { user: a }", "cloud_init: { user: b, packages: [git] }"],
    ["", "replace_on: [image, template, cloud_init]", "replace_on: []"],
    ["storage: local-lvm", "storage: nfs", ""],
    ["", "clone: full", "options: { vga: std }"],
];

fn file(choices: &[usize; KEYS.len()]) -> String {
    let keys = KEYS.iter().zip(choices).map(|(key, choice)| key[*choice]);
    let keys: Vec<_> = keys.filter(|key| !key.is_empty()).collect();
    let networks = "networks:
  lan: { bridge: vmbr0, subnet: 10.0.0.0/24, range: 10.0.0.5-10.0.0.99 }
  far: { bridge: vmbr1, subnet: 10.1.0.0/24, range: 10.1.0.5-10.1.0.99 }\n";
    format!("{networks}{}", web(&keys.join(", ")))
}

/// `asks_protection` is the file's `protect`.
fn check_consents(
    action: &pb::Action,
    old: &GuestRecord,
    new: &GuestRecord,
    asks_protection: bool,
) {
    let needs = |consent: &str| action.needs.iter().any(|need| need == consent);
    let protected = old.vm().unwrap().protect || asks_protection;
    if new.goal == pb::Goal::Absent {
        assert!(needs("delete") && !old.vm().unwrap().protect);
        return;
    }
    assert_eq!((new.vmid, new.node(), &new.name), (old.vmid, old.node(), &old.name));
    let (errand, recipe) = match &new.queued {
        Some(queued) => (queued.errand.clone(), &queued.version.recipe),
        None if new.revision > old.revision => (new.errand.clone(), &new.recipe),
        None => (pb::Errand::default(), &new.recipe),
    };
    // What a failed operation was allowed, its retry is.
    let granted =
        if old.state() == State::Failed { old.errand.clone() } else { Default::default() };
    let erased = |errand: &pb::Errand| errand.remove.clone().unwrap_or_default().disks;
    match errand.kind() {
        OpKind::Replace => {
            assert!(!protected && (needs("replace") || errand.donor_uid == granted.donor_uid))
        }
        OpKind::Revert => assert!(needs("replace") || granted.kind() == OpKind::Revert),
        _ if errand.may_restart => assert!(!protected && (needs("restart") || granted.may_restart)),
        _ => assert!(errand.power() != Power::Off || granted.power() == Power::Off),
    }
    if !erased(&errand).is_empty() {
        assert!(!protected && (needs("delete") || erased(&errand) == erased(&granted)));
    }
    let keeps = |recipe: &pb::Recipe| {
        recipe.settings.iter().flat_map(|it| &it.data_disks).any(|it| it.keep)
    };
    if keeps(&old.recipe) && !keeps(recipe) {
        assert!(!protected && needs("delete-data"));
    }
    if recipe.origin != old.recipe.origin {
        assert!(needs("replace"));
    }
}

#[test]
fn every_plan_has_its_consents_spares_the_protected_and_leaves_nothing_to_do() {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() };
    let mut runner = TestRunner::new(config);
    // The source is edited more often than any other key, so that replaces fail and are undone.
    let key = prop_oneof![1 => Just(0), 4 => 0..KEYS.len()];
    let lives = vec((vec((key, 0..3_usize), 0..3), 0..8_u8), 12);
    let mut seen = std::collections::BTreeSet::new();
    for _ in 0..150 {
        let mut bed = Testbed::new(2).with("pve1", template("local-lvm"));
        let mut choices = [0; KEYS.len()];
        bed.apply(&file(&choices));
        for (edits, luck) in lives.new_tree(&mut runner).unwrap().current() {
            let mut edited = choices;
            edits.into_iter().for_each(|(key, choice)| edited[key] = choice);
            let text = file(&edited);
            if bed.try_plan(&text).is_err() {
                continue;
            }
            choices = edited;
            let before = bed.records.guests.clone();
            let plan = bed.store(&text);
            for new in plan.vms() {
                let action = plan.actions.iter().find(|it| it.name == new.name.as_str()).unwrap();
                seen.insert(action.kind());
                if let Some(old) = before.get(&new.uid) {
                    check_consents(action, old, new, text.contains("protect: true"));
                }
            }
            assert_eq!(bed.plan(&text).actions, [], "while queued: {text}");
            bed.begin();
            assert_eq!(bed.plan(&text).actions, [], "under way: {text}");

            let begun = bed.record("web-1").clone();
            bed.settle();
            assert_eq!(bed.plan(&text).actions, [], "when done: {text}");
            match luck {
                0..3 if begun.state() == State::Working => {
                    *bed.record("web-1") = begun;
                    bed.report("web-1", State::Failed, Some(pb::Reason::GuestTimeout));
                }
                3 => bed.guest(100).running = false,
                4 => bed.image_version += 1,
                _ => {}
            }
        }
    }
    use Kind::*;
    for kind in [Change, Restart, Replace, Revert, Retry, Start, Stop, Amend, Create, Delete] {
        assert!(seen.contains(&kind), "no life had a {kind:?}");
    }
}
