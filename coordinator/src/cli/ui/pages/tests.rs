use drover_client::Update;
use drover_proto::pb::{self, Phase};

use super::*;
use crate::cli::ui::mirror::State;

const HOSTILE: &str = "\"'><img src=x onerror=alert(1)>";

fn state(vms: impl Iterator<Item = pb::VmStatus>) -> State {
    let mut state = State::new();
    let status = pb::StatusReply { vms: vms.collect(), ..Default::default() };
    state.merge(Update { status, is_complete: true });
    state
}

fn vm(index: u32) -> pb::VmStatus {
    let phase = if index.is_multiple_of(10) { Phase::Failed } else { Phase::Ready };
    pb::VmStatus {
        uid: index.to_string(),
        fleet: "lab".into(),
        group: format!("g{:02}", index / 100),
        name: format!("web-{index}"),
        cluster: "main".into(),
        node: format!("pve{}", index % 3),
        index,
        phase: phase.into(),
        ..Default::default()
    }
}

fn no_commands() -> Commands {
    Commands { history: Ok(Vec::new()) }
}

#[test]
fn ten_thousand_vms_make_pages_no_larger_than_a_thousand_do() {
    let sizes = |count| {
        let state = state((0..count).map(vm));
        let overview = Overview::new(&state, no_commands()).to_string();
        overview.len() + Vms::new(&state, Filter::default()).to_string().len()
    };
    assert!(sizes(10_000) < sizes(1000));
    assert!(sizes(1000) < 200_000, "{}", sizes(1000));
}

#[test]
fn filters_combine_and_pages_keep_them() {
    let state = state((0..3000).map(vm));
    let list = |filter| Vms::new(&state, filter).to_string();
    let failed = |page| Filter { phase: "Failed".into(), page, ..Filter::default() };
    let second = list(failed(2));
    assert!(second.contains("101 to 200 of 300") && second.contains(">web-1000<"), "{second}");
    assert!(!second.contains(">web-990<") && !second.contains(">web-1001<"));
    assert!(second.contains("vms?phase=Failed&#38;page=3"));
    assert!(list(failed(u32::MAX)).contains("201 to 300 of 300"));
    let narrow = Filter { node: "main/pve1".into(), q: " WEB-29  g29 ".into(), ..failed(0) };
    assert!(list(narrow).contains("3 of 3000 VMs"));
    assert!(list(Filter { fleet: "gone".into(), ..failed(0) }).contains("No VM matches"));
}

#[test]
fn no_list_grows_with_what_is_wrong_or_under_way_and_no_id_is_used_twice() {
    let page = |count: u32| {
        let troubled = |index: u32| {
            // Letters, since messages that differ only in numbers count as one.
            let word = String::from_iter(index.to_string().bytes().map(|it| char::from(it + 49)));
            pb::VmStatus {
                failure: Some(pb::Failure::new(pb::Reason::TaskFailed, &word, "")),
                warnings: vec![word.clone()],
                broken_rules: vec!["spread".into()],
                moving: Some(pb::MoveStatus::default()),
                expiry: Some(pb::ExpiryStatus { suspended: word.clone(), ..Default::default() }),
                hook_refusal: word,
                awaits_hook: true,
                bakes: true,
                ..vm(index)
            }
        };
        let mut state = state((0..count).map(troubled));
        let node = |index| pb::NodeStatus { name: format!("pve{index}"), ..Default::default() };
        state.set_nodes((0..count / 10).map(node).collect());
        let halt = |index| pb::Failure::new(pb::Reason::Halted, format!("{index}"), "");
        state.watch.halts = (0..count / 10).map(halt).collect();
        Overview::new(&state, no_commands()).to_string()
    };
    let (smaller, larger) = (page(5000), page(10_000));
    assert!(larger.len() < smaller.len() + 100 && larger.len() < 80_000, "{}", larger.len());
    assert!(larger.contains("More nodes in trouble: 990"), "{larger}");
    let ids = Vec::from_iter(larger.split(" id=\"").skip(1).map(|rest| rest.split('"').next()));
    assert_eq!(std::collections::BTreeSet::from_iter(&ids).len(), ids.len());
}

/// The texts of the links whose address begins with `page`.
fn links(html: &str, page: &str) -> Vec<String> {
    let text = |rest: &str| rest.split(['>', '<']).nth(1).unwrap().to_owned();
    html.split(&format!("href=\"{page}")).skip(1).map(text).collect()
}

#[test]
fn exact_matches_come_first() {
    let addressed = |index: u32| pb::VmStatus {
        ips: vec![format!("198.51.100.{index}")],
        vmid: 1000 / index,
        // The exact match would be the last.
        index: 1000 - index,
        ..vm(index)
    };
    let state = state((1..100).map(addressed));
    for (q, first) in
        [("WEB-1", 1), ("lab/web-1", 1), ("198.51.100.1", 1), ("100", 10), ("lab web-2", 2)]
    {
        let page = Vms::new(&state, Filter { q: q.into(), ..Filter::default() }).to_string();
        let found = links(&page, "vm?");
        assert!(found.len() > 1 && found[0] == format!("web-{first}"), "{q}: {found:?}");
    }
}

#[test]
fn nodes_in_trouble_come_first_and_then_the_fullest() {
    let node = |index: u64| {
        let storage = |shared, used_bytes| pb::Storage {
            shared,
            used_bytes,
            total_bytes: 100,
            ..Default::default()
        };
        let storages = vec![storage(true, 99), storage(false, if index == 3 { 80 } else { 0 })];
        pb::NodeStatus {
            name: format!("pve{index}"),
            connected: index != 2,
            promised_memory_bytes: index,
            inventory: Some(pb::Inventory {
                quorate: true,
                memory_bytes: 100,
                storages,
                ..Default::default()
            }),
            ..Default::default()
        }
    };
    let mut state = state(std::iter::empty());
    state.set_nodes((1..=9).map(node).collect());
    let order = [2, 3, 9, 8, 7, 6, 5, 4, 1].map(|index| format!("pve{index}"));
    assert_eq!(links(&Nodes::new(&state).to_string(), "vms?node"), order);
    // After the link under "Needs attention".
    assert_eq!(
        links(&Overview::new(&state, no_commands()).to_string(), "vms?node")[1..],
        order[..8]
    );
}

#[test]
fn only_paired_backticks_mark_a_command() {
    let html = |text| widgets::Prose(text).to_string();
    assert_eq!(html("run `drover nodes`"), "run <code>drover nodes</code>");
    assert_eq!(html("no `such thing"), "no `such thing");
}

#[test]
fn the_style_sheet_has_a_class_for_every_phase_and_stage() {
    let phases = widgets::PHASES.map(|phase| widgets::Badge::of(phase).class);
    let stages = pb::Stage::ALL.map(|stage| format!("stage-{stage}"));
    for class in phases.iter().chain(&stages) {
        assert!(include_str!("../assets/page.css").contains(&format!(".{class}")), "{class}");
    }
}

#[test]
fn an_empty_coordinator_says_what_to_do_next() {
    let page = Overview::new(&state(std::iter::empty()), no_commands()).to_string();
    assert!(page.contains("drover apply") && page.contains("drover token"), "{page}");
}

#[test]
fn whatever_the_coordinator_says_stays_text() {
    let text = || HOSTILE.to_owned();
    let failure =
        pb::Failure::new(pb::Reason::TaskFailed, HOSTILE, format!("{HOSTILE} `{HOSTILE}`"));
    let failure = pb::Failure { output: vec![text()], ..failure };
    let vm = pb::VmStatus {
        fleet: text(),
        group: text(),
        name: text(),
        cluster: text(),
        node: text(),
        ips: vec![text()],
        warnings: vec![text()],
        failure: Some(failure.clone()),
        detail: text(),
        broken_rules: vec![text()],
        hook_refusal: text(),
        home: format!("{HOSTILE}2"),
        moving: Some(pb::MoveStatus { from: text(), storage: text(), ..Default::default() }),
        expiry: Some(pb::ExpiryStatus { due_ms: i64::MIN, seconds: u32::MAX, suspended: text() }),
        awaits_hook: true,
        bakes: true,
        ..vm(0)
    };
    let mut state = state([vm.clone()].into_iter());
    state.watch.halts.push(failure);
    let transfer = pb::Transfer { name: text(), activity: text(), ..Default::default() };
    state.watch.transfers.push((transfer, Default::default()));
    let storages = [String::new(), text()]
        .map(|trouble| pb::Storage { id: text(), trouble, ..Default::default() })
        .into();
    let inventory = Some(pb::Inventory { pve_version: text(), storages, ..Default::default() });
    let node = pb::NodeStatus { cluster: text(), name: text(), ..Default::default() };
    state.set_nodes(vec![
        pb::NodeStatus { connected: true, inventory, ..node.clone() },
        pb::NodeStatus { cluster: "b".into(), ..node },
    ]);
    let quota = Some(pb::Quota { vms: Some(0), bridges: vec![text()], ..Default::default() });
    state.quotas.push(pb::QuotaStatus {
        operator: text(),
        fleets: vec![text()],
        quota,
        used: None,
    });
    let outcome = Some(pb::CommandOutcome { failed_names: vec![text()], ..Default::default() });
    let entry = pb::HistoryEntry {
        fleet: text(),
        operator: text(),
        command: text(),
        outcome,
        ..Default::default()
    };
    let lanes = vec![pb::Lane { name: text(), node: text(), stint: None }];
    let timelines = [pb::Timeline { fleet: text(), lanes, ..Default::default() }];
    let commands = || Commands { history: Ok(vec![entry.clone()]) };
    let tasks = vec![pb::TaskLog { node: text(), upid: text(), text: text(), error: text() }];
    let run = pb::HookRun { hook: text(), output: text(), error: text(), ..Default::default() };
    let logs = Ok(pb::LogsReply {
        tasks,
        hooks: vec![pb::HookRun { took_ms: Some(1), ..run }],
        ..Default::default()
    });
    let events = vec![pb::Event { at_ms: i64::MAX, text: text() }];
    let explained = pb::ExplainReply { placement: text(), events, ..Default::default() };
    for page in [
        Overview::new(&state, commands()).to_string(),
        Vms::new(&state, Filter { q: text(), ..Filter::default() }).to_string(),
        Vm::new(&state, &vm, &explained, logs, &timelines).to_string(),
        Nodes::new(&state).to_string(),
        Applies::new(&state, text(), commands()).to_string(),
        Apply::new(&state, &entry, &timelines[0], 0).to_string(),
        Notice::new(&state, "Not found", text()).to_string(),
    ] {
        assert!(page.contains("onerror") && !page.contains("<img src=x"), "{page}");
        assert!(!page.contains("\"'"), "{page}");
    }
}
