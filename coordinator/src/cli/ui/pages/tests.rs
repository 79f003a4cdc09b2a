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
    Commands { history: Ok(Vec::new()), timelines: Vec::new() }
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
    let vm = pb::VmStatus {
        fleet: text(),
        group: text(),
        name: text(),
        cluster: text(),
        node: text(),
        ips: vec![text()],
        warnings: vec![text()],
        failure: Some(failure.clone()),
        ..vm(0)
    };
    let mut state = state([vm.clone()].into_iter());
    state.watch.halts.push(failure);
    let transfer = pb::Transfer { name: text(), activity: text(), ..Default::default() };
    state.watch.transfers.push((transfer, Default::default()));
    let storages = vec![pb::Storage { id: text(), ..Default::default() }];
    let inventory = Some(pb::Inventory { pve_version: text(), storages, ..Default::default() });
    state.nodes.push(pb::NodeStatus { name: text(), inventory, ..Default::default() });
    let entry =
        pb::HistoryEntry { fleet: text(), operator: text(), command: text(), ..Default::default() };
    let lanes = vec![pb::Lane { name: text(), node: text(), stint: None }];
    let timelines = [pb::Timeline { fleet: text(), lanes, ..Default::default() }];
    let commands = || Commands { history: Ok(vec![entry.clone()]), timelines: timelines.to_vec() };
    let tasks = vec![pb::TaskLog { node: text(), upid: text(), text: text(), error: text() }];
    let logs = Ok(pb::LogsReply { tasks, ..Default::default() });
    let events = vec![pb::Event { at_ms: i64::MAX, text: text() }];
    let explained = pb::ExplainReply { placement: text(), events, ..Default::default() };
    for page in [
        Overview::new(&state, commands()).to_string(),
        Vms::new(&state, Filter { q: text(), ..Filter::default() }).to_string(),
        Vm::new(&state, &vm, &explained, logs, &timelines).to_string(),
        Nodes::new(&state).to_string(),
        Applies::new(&state, text(), commands()).to_string(),
        Apply::new(&state, Some(&entry), &timelines[0], 0).to_string(),
        NotFound::new(&state, text()).to_string(),
    ] {
        assert!(page.contains("onerror") && !page.contains("<img src=x"), "{page}");
        assert!(!page.contains("\"'"), "{page}");
    }
}
