//! What an operator reads, as snapshots.

use std::time::Duration;

use drover_client::{Update, WatchState};
use drover_proto::pb::action::Kind;
use drover_proto::pb::{Phase, Reason};
use drover_proto::{Size, pb};
use insta::assert_snapshot;

use super::progress_log::ProgressLog;
use super::*;

const NOON_MS: i64 = 1_767_268_800_000;

fn vm(index: u32, phase: Phase, detail: &str) -> pb::VmStatus {
    let (name, node) = (format!("web-{}", index + 1), format!("pve{}", index % 3 + 1));
    let failure = pb::Failure::new(
        Reason::StorageFull,
        format!("local-lvm on {node} has no room for vm-{}-disk-0", 700 + index),
        format!("free 20G there, then `drover retry lab/{name}`"),
    );
    pb::VmStatus {
        uid: format!("uid{index}"),
        fleet: "lab".into(),
        group: "web".into(),
        cluster: "main".into(),
        vmid: 700 + index,
        phase: phase.into(),
        failure: (phase == Phase::Failed).then_some(failure),
        detail: detail.into(),
        ips: vec![format!("192.0.2.{}", index % 200 + 10)],
        name,
        node,
        index,
        ..Default::default()
    }
}

fn progress(done_mib: u64, total_mib: u64) -> Option<pb::Progress> {
    Some(pb::Progress { done_bytes: done_mib << 20, total_bytes: total_mib << 20 })
}

/// A fleet part of the way through an apply, `second` seconds in.
fn midway(count: u32, second: u64) -> pb::StatusReply {
    let vms = (0..count).map(|index| match index % 10 {
        0..5 => vm(index, Phase::Ready, ""),
        5 => vm(index, Phase::Failed, ""),
        6 => pb::VmStatus {
            progress: progress(second * 100, 20_480),
            ..vm(index, Phase::Provisioning, "copying its disk")
        },
        7 => vm(index, Phase::Provisioning, &format!("started; waiting for 192.0.2.{index}:22")),
        _ => vm(index, Phase::Pending, "waiting for the ubuntu import"),
    });
    let import = pb::Transfer {
        id: "import".into(),
        name: "ubuntu".into(),
        node: "pve3".into(),
        activity: "importing to local-lvm".into(),
        progress: progress(900 + second * 48, 2252),
    };
    pb::StatusReply { vms: vms.collect(), transfers: vec![import], ..Default::default() }
}

fn frame(count: u32, size: (usize, usize)) -> String {
    let mut state = WatchState::default();
    for second in [0, 9] {
        state.merge(
            Update { status: midway(count, second), is_complete: true },
            Duration::from_secs(second),
        );
    }
    live_view::frame("Applying lab", &state, Duration::from_secs(9), size)
}

#[test]
fn live_view() {
    let frames = [frame(10, (24, 80)), frame(500, (24, 80)), frame(500, (12, 50))];
    assert_snapshot!(frames.join("-----\n"));
}

#[test]
fn the_live_view_fits_any_window() {
    for rows in [0, 1, 2, 5, 11, 24, 200] {
        for columns in [0, 1, 3, 20, 45, 80, 300] {
            let frame = frame(100, (rows, columns));
            assert!(frame.lines().count() <= rows.saturating_sub(1), "{frame}");
            let fits = |line| console::measure_text_width(line) <= columns.saturating_sub(1);
            assert!(frame.lines().all(fits), "{frame}");
        }
    }
}

#[test]
fn plain_lines() {
    let (mut state, mut lines) = (WatchState::default(), ProgressLog::new(true));
    let mut updates: Vec<_> = (0..7).map(|second| midway(8, second)).collect();
    let vms = vec![vm(6, Phase::Failed, ""), vm(7, Phase::Ready, "")];
    updates.push(pb::StatusReply { vms, removed: vec!["uid0".into()], ..Default::default() });
    let mut log = String::new();
    for (second, update) in (0..).zip(updates) {
        let now = Duration::from_secs(second);
        let changes = state.merge(Update { status: update, is_complete: false }, now);
        log += &lines.next(&state, &changes, now);
    }
    assert_snapshot!(log);
}

/// The summary log of one update a second.
fn summaries(seconds: u64, update: impl Fn(u64) -> pb::StatusReply) -> String {
    let (mut state, mut log) = (WatchState::default(), ProgressLog::default());
    let next = |second| {
        let now = Duration::from_secs(second);
        let changes = state.merge(Update { status: update(second), is_complete: true }, now);
        log.next(&state, &changes, now)
    };
    (0..seconds).map(next).collect()
}

fn status(vms: impl IntoIterator<Item = pb::VmStatus>) -> pb::StatusReply {
    pb::StatusReply { vms: vms.into_iter().collect(), ..Default::default() }
}

#[test]
fn a_busy_apply_gets_a_summary_every_five_seconds() {
    assert_eq!(
        summaries(8, |second| midway(8, second)),
        "[0s] web-6 on pve3: Failed (StorageFull): local-lvm on pve3 has no room for vm-705-disk-0\n\
         [0s] 5 of 8 ready, 1 failed, 2 provisioning; \
         ubuntu on pve3: importing to local-lvm  39%  900M/2.2G; \
         web-7 on pve1: copying its disk  0%  0B/20G\n\
         [5s] 5 of 8 ready, 1 failed, 2 provisioning; \
         ubuntu on pve3: importing to local-lvm  50%  1.1G/2.2G  48M/s  24s left; \
         web-7 on pve1: copying its disk  2%  500M/20G  100M/s  3m20s left\n"
    );
}

#[test]
fn a_long_wait_is_named_now_and_then_and_a_change_at_once() {
    let log = summaries(70, |second| {
        let detail = if second < 67 { "waiting for the ubuntu import" } else { "cloning" };
        status([vm(0, Phase::Pending, "queued"), vm(1, Phase::Provisioning, detail)])
    });
    assert_eq!(
        log,
        "[0s] 1 pending, 1 provisioning; web-2 on pve2: waiting for the ubuntu import\n\
         [30s] 1 pending, 1 provisioning; web-2 on pve2: waiting for the ubuntu import (30s)\n\
         [1m00s] 1 pending, 1 provisioning; web-2 on pve2: waiting for the ubuntu import (1m00s)\n\
         [1m07s] 1 pending, 1 provisioning; web-2 on pve2: cloning (1m07s)\n"
    );
}

#[test]
fn failures_and_warnings_do_not_wait_for_a_summary() {
    let log = summaries(4, |second| {
        let warnings = Vec::from_iter((second >= 2).then(|| "no guest agent answered".to_owned()));
        let first = vm(0, if second < 1 { Phase::Pending } else { Phase::Failed }, "queued");
        let other = vm(1, if second < 3 { Phase::Pending } else { Phase::Ready }, "queued");
        status([first, pb::VmStatus { warnings, ..other }])
    });
    assert_eq!(
        log,
        "[0s] 2 pending; web-1 and 1 more: queued\n\
         [1s] web-1 on pve1: Failed (StorageFull): local-lvm on pve1 has no room for vm-700-disk-0\n\
         [2s] web-2 on pve2: warning: no guest agent answered\n"
    );
}

#[test]
fn status_tables() {
    let mut few = midway(8, 9).vms;
    few[0].warnings.push("no guest agent answered".into());
    let tables = [vms::status(&few, false), vms::next_step(&few) + "\n"];
    assert_snapshot!(tables.concat() + "-----\n" + &vms::status(&midway(500, 9).vms, false));
}

#[test]
fn all_lists_every_vm() {
    let table = vms::status(&midway(500, 0).vms, true);
    assert_eq!(table.lines().filter(|line| line.starts_with("lab ")).count(), 500);
}

#[test]
fn failures_with_different_causes_stay_apart() {
    let mut vms = [0, 1, 2].map(|index| vm(index, Phase::Failed, ""));
    vms[2].failure.as_mut().unwrap().message = "nfs is read-only".into();
    let kinds = vms.each_ref().map(failures::group_key);
    assert!(kinds[0] == kinds[1] && kinds[1] != kinds[2], "{kinds:?}");
}

fn action(kind: Kind, index: u32, why: &str) -> pb::Action {
    let pb::VmStatus { name, group, cluster, node, vmid, ips, .. } = vm(index, Phase::Pending, "");
    let why = why.into();
    pb::Action {
        kind: kind.into(),
        name,
        group,
        cluster,
        node,
        vmid,
        ips,
        why,
        ..Default::default()
    }
}

#[test]
fn plans() {
    let load = pb::NodeLoad {
        node: "pve1".into(),
        memory_bytes: Size::from_gib(256).0,
        memory_before: Size::from_gib(8).0,
        memory_after: Size::from_gib(12).0,
        cores: 32,
        vcpus_before: 4,
        vcpus_after: 6,
        guests_before: 2,
        guests_after: 3,
        ..Default::default()
    };
    let plan = |actions| pb::PlanReply {
        fleet: "lab".into(),
        actions,
        unchanged: 4,
        loads: vec![load.clone()],
        ..Default::default()
    };
    let delete = action(Kind::Delete, 600, "count 2 -> 1; its 20G disk is erased");
    let short = plan(vec![action(Kind::Create, 4, "count 4 -> 5"), delete.clone()]);
    let creates = (4..500).map(|index| action(Kind::Create, index, "count 4 -> 500"));
    let long = plan(creates.chain([delete]).collect());
    let busy = Some(pb::Holder { operator: "ci".into(), since_ms: NOON_MS, unfinished: 3 });
    let empty = pb::PlanReply { busy, ..plan(vec![]) };
    assert_snapshot!([short, long, empty].map(|it| plan::plan(&it, false)).join("-----\n"));
}

fn changing(kind: Kind, index: u32, fields: &[(&str, &str, &str, Kind)]) -> pb::Action {
    let changes = fields.iter().map(|&(field, old, new, takes)| pb::FieldChange {
        field: field.into(),
        old: old.into(),
        new: new.into(),
        takes: takes.into(),
        drift: field == "net0",
    });
    pb::Action { changes: changes.collect(), ..action(kind, index, "") }
}

#[test]
fn plans_that_change_vms() {
    let (cores, tags) = (("cores", "2", "4", Kind::Restart), ("tags", "", "a,b", Kind::Change));
    let nic = ("net0", "bridge=vmbr1,tag=5", "bridge=vmbr0", Kind::Change);
    let image = ("image", "jammy", "noble", Kind::Replace);
    let gone = |index: u32| pb::Action {
        group: "db".into(),
        name: format!("db-{index}"),
        needs: vec!["delete".into(), "delete-data".into()],
        ..action(Kind::Delete, 600 + index, "group db is no longer in the file")
    };
    let base = pb::Action {
        name: "drover-base-ubuntu-24-04-cloud-img-7ffb4770".into(),
        ..action(Kind::Import, 900, "image noble to local-lvm")
    };
    let few = vec![
        base,
        changing(Kind::Change, 0, &[("disk", "40G", "80G", Kind::Change)]),
        pb::Action {
            why: "cores 2 -> 4; CPU hotplug is off".into(),
            ..changing(Kind::Restart, 1, &[cores])
        },
        changing(Kind::Restart, 2, &[cores, tags, nic]),
        changing(Kind::Replace, 3, &[image, cores]),
        pb::Action {
            needs: vec!["delete".into()],
            ..changing(Kind::Change, 4, &[("data_disks.logs", "10G", "", Kind::Delete)])
        },
        gone(1),
    ];
    let many = (0..500).map(|index| match index {
        250 => changing(Kind::Restart, index, &[cores, tags]),
        400.. => changing(Kind::Change, index, &[("net0", &index.to_string(), "1", Kind::Change)]),
        _ => changing(Kind::Change, index, &[tags]),
    });
    let plans = [few, many.chain((1..6).map(gone)).collect()].map(|actions| {
        let (fleet, removed_groups) = ("lab".into(), vec!["db".into()]);
        plan::plan(&pb::PlanReply { fleet, actions, removed_groups, ..Default::default() }, false)
    });
    assert_snapshot!(plans.join("-----\n"));
}

#[test]
fn drift_and_owed_restarts() {
    let differing = |index, key: &str, held: &str, pending| {
        let (key, held, wanted) = (key.into(), held.into(), "4".into());
        let drift = vec![pb::Difference { key, held, wanted, pending, needs_restart: true }];
        pb::VmStatus { drift, ..vm(index, Phase::Ready, "") }
    };
    let few = vec![
        differing(0, "cores", "2", true),
        differing(1, "sockets", "1", false),
        differing(2, "sockets", "2", false),
        vm(3, Phase::Updating, "shutting down"),
    ];
    let many = Vec::from_iter((0..500).map(|index| differing(index, "cores", "2", true)));
    assert_snapshot!(
        [vms::status(&few, false), vms::status(&many, false) + &vms::next_step(&many)]
            .join("-----\n")
    );
}

#[test]
fn many_vms_waiting_alike_make_one_line_and_brief_steps_none() {
    let (mut state, mut lines) = (WatchState::default(), ProgressLog::new(true));
    let mut log = String::new();
    for second in 0..20 {
        let vms = (0..500).map(|index| match second {
            ..3 => vm(index, Phase::Updating, &format!("step {second}")),
            _ => pb::VmStatus {
                step: "ready".into(),
                warnings: vec![format!("web-{} has no guest agent", index + 1)],
                ..vm(index, Phase::Updating, &format!("waiting for 192.0.2.{index}:22"))
            },
        });
        let now = Duration::from_secs(second);
        let update = pb::StatusReply { vms: vms.collect(), ..Default::default() };
        let changes = state.merge(Update { status: update, is_complete: false }, now);
        log += &lines.next(&state, &changes, now);
    }
    assert_eq!(
        log,
        "[0s] web-1 and 499 more: Updating\n\
         [3s] web-1 on pve1: warning: web-1 has no guest agent\n\
         [8s] web-1 and 499 more: waiting for 192.0.2.0:22 (5s)\n"
    );
}

fn source(text: &str) -> pb::FleetSource {
    pb::FleetSource { file_name: "fleet.yaml".into(), text: text.into(), ..Default::default() }
}

fn problem(text: &str, at: &str, message: &str) -> pb::Problem {
    let start = text.find(at).unwrap();
    pb::Problem {
        line: u32::try_from(text[..start].matches('\n').count() + 1).unwrap(),
        start: u32::try_from(start).unwrap(),
        end: u32::try_from(start + at.len()).unwrap(),
        message: message.into(),
        ..Default::default()
    }
}

#[test]
fn a_refused_file() {
    let text = "groups:\r\n  web:\r\n    memroy: 4G\r\n    count: 3\r\n";
    let typo = problem(text, "memroy", "unknown key `memroy` in groups.web");
    let unplaced = pb::Problem {
        end: 0,
        start: 0,
        notes: vec!["2 nodes ruled out:".into(), "2  memory  pve1 has 48G unreserved".into()],
        ..problem(text, "3", "no node can take web-3")
    };
    let nowhere = pb::Problem { message: "no node has joined".into(), ..Default::default() };
    let errors = [typo.hint("did you mean `memory`?"), unplaced.hint("lower memory"), nowhere];
    let warning = problem(text, "web:\r\n    memroy", "web would not survive losing a node");
    assert_snapshot!(diagnostics::refusal(&source(text), &errors, &[warning]));
}

#[test]
fn a_line_that_may_hold_a_secret_is_not_quoted() {
    for text in [
        "cloud_init: { usr: ops, password: hunter2 }",
        "cloud_init:\n  pasword: hunter2",
        "cloud_init:\n  password:\n    hunter2",
        "cloud_init:\n  user_data: |\n    chpasswd:\n\n      list: hunter2",
        "ssh_keys:\n- hunter2",
        "vars:\n# shared\n  join: hunter2",
        "x: -----BEGIN OPENSSH PRIVATE KEY-----\nhunter2",
        "url: https://ops:hunter2@images.example/x.img",
    ] {
        let shown = diagnostics::refusal(&source(text), &[problem(text, "hunter2", "wrong")], &[]);
        assert!(!shown.contains("hunter2") && shown.contains("fleet.yaml:"), "{shown}");
    }
}

#[test]
fn any_span_is_rendered_with_its_message() {
    let source = source("a: é\u{1b}[2J\r\n\tb: 字\n");
    for (start, end) in (0..22).flat_map(|start| (0..22).map(move |end| (start, end))) {
        let problem =
            pb::Problem { line: 1, start, end, message: "bad".into(), ..Default::default() };
        let shown = diagnostics::warnings(&source, &[problem]);
        assert!(shown.starts_with("warning: bad\n") && !shown.contains('\u{1b}'), "{shown}");
    }
}

#[test]
fn logs_and_explanations() {
    let vm = Some(vm(5, Phase::Failed, ""));
    let task = |text: &str, error: &str| pb::TaskLog {
        node: "pve3".into(),
        upid: "UPID:pve3:1:2:3:qmclone:705:root@pam:".into(),
        text: text.into(),
        error: error.into(),
    };
    let tasks = vec![task("1%\r2%\r\n\u{1b}]0;title\u{7}TASK OK\n", ""), task("", "it is silent")];
    let logs = vms::logs(&pb::LogsReply { hooks: Vec::new(), vm: vm.clone(), tasks });
    let explained = vms::explain(&pb::ExplainReply {
        vm,
        placement: "fewest VMs of its group".into(),
        source: "linked clone of ubuntu".into(),
        events: vec![pb::Event { at_ms: NOON_MS, text: "planned\nby ci".into() }],
    });
    assert_snapshot!(format!("{logs}-----\n{explained}"));
}

#[test]
fn nodes_images_and_findings() {
    let storage = |id: &str, kind: &str, shared| pb::Storage {
        id: id.into(),
        r#type: kind.into(),
        shared,
        content: vec!["images".into()],
        total_bytes: Size::TIB.0,
        used_bytes: Size::from_gib(100).0,
        ..Default::default()
    };
    let node = |name: &str, connected: bool| pb::NodeStatus {
        cluster: "main".into(),
        name: name.into(),
        connected,
        cordoned: !connected,
        inventory: connected.then(|| pb::Inventory {
            pve_version: "8.4.1".into(),
            cores: 32,
            memory_bytes: Size::from_gib(256).0,
            quorate: true,
            bridges: vec!["vmbr0".into()],
            storages: vec![storage("local-lvm", "lvmthin", false), storage("nfs", "nfs", true)],
            ..Default::default()
        }),
        ..Default::default()
    };
    let base = pb::ImageEntry {
        kind: pb::image_entry::Kind::Base.into(),
        name: "ubuntu".into(),
        source: "./ubuntu.img".into(),
        cluster: "main".into(),
        node: "pve1".into(),
        storage: "local-lvm".into(),
        vmid: 90_000,
        bytes: Size::from_mib(2252).0,
        used_by: (1..7).map(|n| format!("lab/web-{n}")).collect(),
        ..Default::default()
    };
    let finding =
        |level: pb::finding::Level, check: &str, message: &str, command: &str| pb::Finding {
            level: level.into(),
            check: check.into(),
            node: "pve1".into(),
            message: message.into(),
            command: command.into(),
            ..Default::default()
        };
    let ok = finding(pb::finding::Level::Ok, "clock", "in step", "");
    let lock =
        finding(pb::finding::Level::Error, "lock", "VM 120 has a stale lock", "qm unlock 120");
    let texts = [
        cluster::nodes(&[node("pve1", true), node("pve2", true), node("pve3", false)]),
        cluster::images(&[base]),
        cluster::findings(&[lock, ok.clone(), ok]),
    ];
    assert_snapshot!(texts.join("-----\n"));
}
