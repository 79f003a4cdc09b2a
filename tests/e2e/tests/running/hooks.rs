//! Hooks fire on every road to their event, and nothing goes on before they have passed.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use drover_e2e::eventually;
use serde_json::Value;

use crate::*;

#[test]
fn every_road_to_an_event_runs_its_hook_once() {
    let bed = with_recorder(&["--nodes", "2"], "");
    let group = |more: &str| fleet(&format!("web: {{{ALL_HOOKS}, {more}}}"));
    let pair =
        |cause: &str| [format!("before_stop web-1 {cause}"), format!("after_ready web-1 {cause}")];
    bed.apply(&group("cores: 1"), &[]).ok();
    let input = calls(&bed).remove(0);
    assert_eq!(input["vm"], drover(&bed, "status --json").json()["vms"][0]);
    assert_eq!(take_calls(&bed), ["after_create web-1 create", "after_ready web-1 create"]);

    bed.apply(&group("cores: 1, tags: [live]"), &[]).ok();
    drover(&bed, "move lab --yes").ok();
    assert_eq!(take_calls(&bed), [""; 0], "neither stops it");

    bed.apply(&group("cores: 2"), &["--allow", "restart"]).ok().says("after hook note");
    assert_eq!(take_calls(&bed), pair("restart"));
    for (command, cause) in [
        ("restart lab", "restart"),
        ("replace lab", "replace"),
        ("replace lab --rolling", "replace"),
    ] {
        drover(&bed, &format!("{command} --yes")).ok();
        assert_eq!(take_calls(&bed), pair(cause), "{command}");
    }
    drover(&bed, "stop lab --yes").ok();
    drover(&bed, "plan fleet.yaml --check").ok();
    assert_eq!(take_calls(&bed), ["before_stop web-1 stop"]);
    drover(&bed, "start lab --yes").ok();
    assert_eq!(take_calls(&bed), ["after_ready web-1 start"]);

    // A VNC clipboard rules out a live migration.
    bed.apply(&group("cores: 2, vga: 'std,clipboard=vnc'"), &["--allow", "restart"]).ok();
    take_calls(&bed);
    drover(&bed, &format!("node drain {} --yes --allow restart", bed.status()[0].node)).ok();
    assert_eq!(take_calls(&bed), pair("move"));

    let gone = |cause: &str| {
        [format!("before_stop web-1 {cause}"), format!("before_delete web-1 {cause}")]
    };
    for (road, cause) in [
        (&(|| drover(&bed, "destroy lab --yes")) as &dyn Fn() -> Ran, "delete"),
        (&|| bed.apply(&fleet("{}"), &["--allow", "delete"]), "delete"),
        (&|| drover(&bed, "scale lab/web 0 --yes --allow delete"), "delete"),
        (
            &|| {
                bed.let_hours_pass(2);
                drover(&bed, "watch")
            },
            "expire",
        ),
    ] {
        bed.apply(
            &group("count: {min: 0, max: 1}, expires: 1h"),
            &["--count", "web=1", "--allow", "delete,restart"],
        )
        .ok();
        take_calls(&bed);
        road().ok();
        assert_eq!((take_calls(&bed), names(&bed)), (gone(cause).to_vec(), String::new()));
    }
}

#[test]
fn a_failed_before_hook_leaves_its_vm_untouched_and_halts_the_rollout() {
    let bed = with_recorder(&["--nodes", "1"], "");
    let group =
        |cores| fleet(&format!("web: {{count: 3, vmid: 200, cores: {cores}, {ALL_HOOKS}}}"));
    bed.apply(&group(1), &[]).ok();
    let state = || [201, 202].map(|vmid| (bed.guest(vmid), bed.process_of(vmid)));
    let (before, _) = (state(), take_calls(&bed));

    bed.write("fail", "before_.* web-2");
    let halted =
        bed.apply(&group(2), &["--allow", "restart"]).exits(1).says("the budget forbids it");
    assert_eq!(halted.json()["halts"][0]["reason"], "HookFailed");
    assert_eq!(
        take_calls(&bed),
        ["before_stop web-1 restart", "after_ready web-1 restart", "before_stop web-2 restart"]
    );
    for command in ["destroy lab/web-2", "stop lab/web-2", "replace lab/web-2"] {
        drover(&bed, &format!("{command} --yes"))
            .exits(1)
            .says("web-2 is untouched")
            .says("skip-hooks");
    }
    assert_eq!(state(), before);
    assert!(bed.status().iter().all(|vm| vm.phase == "Ready"));
    drover(&bed, "logs web-2").ok().says("failed with exit code 3").says("seen before_stop web-2");
    drover(&bed, "explain web-2").ok().says("hook note (before_stop) failed").says("left as it is");

    take_calls(&bed);
    bed.apply(&group(2), &["--allow", "restart,skip-hooks"]).ok();
    assert_eq!((take_calls(&bed).len(), bed.guest(202).get("cores")), (0, Some("2")));
    drover(&bed, "destroy lab/web-2 --yes").exits(1);
    drover(&bed, "destroy lab --yes --allow skip-hooks").ok();
    assert_eq!((bed.guests().len(), bed.leftovers()), (1, Vec::new()));
}

#[test]
fn a_failed_after_hook_fails_its_vm_holds_up_the_rest_and_is_repeated_under_its_id() {
    let bed = with_recorder(&["--nodes", "1"], "");
    bed.write("fail", "after_create db-1");
    let file = fleet(&format!(
        "db: {{count: 2, vmid: 200, {ALL_HOOKS}}}\n  web: {{after: [db], vmid: 210}}"
    ));
    let vms = bed.apply(&file, &[]).exits(1).vms();
    assert_eq!(
        Vec::from_iter(vms.iter().map(|vm| vm.reason.as_deref())),
        [Some("HookFailed"), None, Some("DependencyFailed")]
    );
    drover(&bed, "retry lab/db --yes").exits(1);
    bed.write("fail", "after_ready db-1");
    bed.apply(&file, &[]).exits(1);
    let repeats = calls(&bed)
        .into_iter()
        .filter(|it| it["event"] == "after_create" && it["vm"]["name"] == "db-1");
    let ids = Vec::from_iter(repeats.map(|it| it["id"].clone()));
    assert!(ids.len() == 3 && ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    drover(&bed, "retry lab --yes --allow skip-hooks").ok();

    drover(&bed, "restart lab/db --yes").exits(1).says("halted at db-1, and 1 VM is untouched");
    assert_eq!([200, 201].map(|vmid| bed.boots(vmid)), [2, 1]);
}

#[test]
fn a_hook_ends_with_its_coordinator_is_run_again_and_no_vm_stops_before_it_has_passed() {
    let bed = with_recorder(&["--nodes", "1"], "");
    bed.apply(&fleet(&format!("web: {{count: 2, vmid: 200, {ALL_HOOKS}}}")), &[]).ok();
    let (processes, _) = ([200, 201].map(|vmid| bed.process_of(vmid)), take_calls(&bed));
    let first = hold(&bed, "before_stop web-1", "replace lab --rolling");
    bed.await_vm("web-1", |vm| vm.more["detail"] == "running hook note (before_stop)");
    drover(&bed, "logs web-1").says("is running").says("seen before_stop web-1");
    bed.without_coordinator(|| await_end_of(first));
    assert_ne!(waiting_hook(&bed), first);
    let ids = Vec::from_iter(calls(&bed).iter().map(|it| it["id"].clone()));
    assert_eq!((ids.len(), &ids[0]), (2, &ids[1]));
    assert_eq!([200, 201].map(|vmid| bed.process_of(vmid)), processes);

    // The next VM waits for `after_ready` too.
    bed.write("hold", "after_ready web-1");
    bed.await_vm("web-1", |vm| vm.more["detail"] == "running hook note (after_ready)");
    assert_eq!(
        (bed.boots(200), bed.process_of(201), calls(&bed).len() <= 3),
        (2, processes[1], true)
    );
    bed.write("hold", "");
    drover(&bed, "watch lab").ok();
    assert_eq!(
        take_calls(&bed)[2..],
        ["after_ready web-1 replace", "before_stop web-2 replace", "after_ready web-2 replace"]
    );
}

#[test]
fn a_cancel_ends_the_hook_takes_back_the_deletion_and_announces_the_vm_again() {
    let bed = with_recorder(&["--nodes", "1"], "at_once = 2");
    let file = fleet(&format!("web: {{count: 3, vmid: 200, {ALL_HOOKS}}}"));
    bed.apply(&file, &[]).ok();
    let (before, _) = (bed.guests(), take_calls(&bed));
    let pid = hold(&bed, "before_stop", "destroy lab");
    bed.await_vm("web-3", |vm| {
        vm.phase == "Deleting" && vm.more["detail"] == "queued for hook note (before_stop)"
    });
    bed.apply(&file, &[]).exits(2).says("still being deleted");
    drover(&bed, "restart lab --yes").exits(1).says("still being worked on");
    drover(&bed, "cancel lab --yes").ok();
    await_end_of(pid);
    assert_eq!(bed.guests(), before);
    let calls = take_calls(&bed);
    let count = |event| calls.iter().filter(|it| it.starts_with(event)).count();
    assert_eq!([count("before_stop"), count("after_ready"), count("before_delete")], [2, 3, 0]);
    drover(&bed, "plan fleet.yaml --check").ok();
}

#[test]
fn a_hook_is_bounded_in_time_and_output_and_only_its_fleets_may_name_it() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    let flood = script(
        &bed,
        "flood",
        "#!/bin/sh\nsleep 600 & echo $! >\"$1\"\nyes \"$2\" | head -n 100000\nwait\n",
    );
    let (child, text) = (bed.path("child"), "$(touch x); `id` \u{1b}[2J");
    let command = serde_json::json!([flood, child, text]);
    bed.without_coordinator(|| bed.add_settings(&format!(
        "[hooks.flood]\ncommand = {command}\ntimeout = '1s'\nfleets = ['la?']\n[hooks.secret]\ncommand = ['/bin/true']\nfleets = ['prod']"
    )));
    let refused = bed.plan(&fleet("web: {hooks: {before_stop: secret}}"), &[]).exits(2).json();
    assert_eq!(refused["errors"][0]["path"], "groups.web.hooks.before_stop");
    assert!(refused["errors"][0]["hint"].as_str().unwrap().starts_with("it may name flood;"));
    bed.plan(&fleet("web: {hooks: {before_stop: 'rm -rf /'}}"), &[])
        .exits(2)
        .says("holds no command");

    bed.apply(&fleet("web: {hooks: {after_create: flood}}"), &[])
        .exits(1)
        .says("timed out after 1s");
    await_end_of(std::fs::read_to_string(child).unwrap().trim().parse().unwrap());
    let logs = drover(&bed, "logs web-1 --json").json();
    let output = logs["hooks"][0]["output"].as_str().unwrap();
    assert!(output.len() == 4096 && output.contains(text));
    assert!(!drover(&bed, "logs web-1").stdout.contains('\u{1b}'));
    bed.apply(&fleet("web: {}"), &[]).ok();
}

#[test]
fn a_url_is_posted_to_and_only_a_success_of_that_very_request_counts() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (seen, requests)) = (listener.local_addr().unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        for (stream, status) in
            listener.incoming().zip(["302 Found\r\nLocation: /login", "503 Busy", "200 OK"])
        {
            let mut reader = BufReader::new(stream.unwrap());
            let head = Vec::from_iter(
                reader.by_ref().lines().map(Result::unwrap).take_while(|it| !it.is_empty()),
            );
            let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")).unwrap();
            let mut body = vec![0; length.parse().unwrap()];
            reader.read_exact(&mut body).unwrap();
            seen.send((head, serde_json::from_slice::<Value>(&body).unwrap())).unwrap();
            write!(
                reader.get_mut(),
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 5\r\n\r\nnoted"
            )
            .unwrap();
        }
    });
    let bed = Bed::with_template(&["--nodes", "1"]);
    bed.without_coordinator(|| {
        bed.add_settings(&format!(
            "[hooks.dns]\nurl = 'http://me:hunter2@{address}/in?key=hunter2'\nfleets = ['*']"
        ))
    });
    bed.apply(&fleet("web: {start: false, hooks: {after_create: dns, before_delete: dns}}"), &[])
        .exits(1)
        .says("HTTP status 302");
    drover(&bed, "retry lab --yes").exits(1).says("503 Service Unavailable: noted");
    drover(&bed, "retry lab --yes").ok();
    let (head, body) = requests.try_iter().last().unwrap();
    assert!(
        head[0].starts_with("POST /in?key=")
            && head.iter().any(|it| it.starts_with("authorization: Basic"))
    );
    assert_eq!([&body["event"], &body["vm"]["phase"]], ["after_create", "Stopped"]);

    eventually("the server's end", || std::net::TcpStream::connect(address).err());
    let refused = drover(&bed, "destroy lab --yes").exits(1).says("could not be called");
    let log = std::fs::read_to_string(bed.dir().join("logs/coordinator.log")).unwrap();
    assert!(![refused.stdout, refused.stderr, log].concat().contains("hunter2"));
}

#[test]
fn a_vm_whose_after_ready_has_failed_keeps_its_turn_when_the_command_is_given_again() {
    let bed = with_recorder(&["--nodes", "1"], "");
    let group =
        |cores| fleet(&format!("web: {{count: 2, vmid: 200, cores: {cores}, {ALL_HOOKS}}}"));
    bed.apply(&group(1), &[]).ok();
    bed.write("fail", "after_ready web-1");
    for _ in 0..2 {
        bed.apply(&group(2), &["--allow", "restart"]).exits(1).says("halted at web-1");
    }
    drover(&bed, "restart lab --yes").exits(1).says("halted at web-1");
    assert_eq!(bed.boots(201), 1);
    bed.write("fail", "");
    bed.apply(&group(2), &["--allow", "restart"]).ok();
    assert_eq!(bed.boots(201), 2);
}

#[test]
fn a_vm_that_runs_on_after_failed_work_gets_its_hook_before_the_next_stop() {
    let bed = with_recorder(&["--nodes", "1"], "");
    bed.apply(&fleet(&format!("web: {{{ALL_HOOKS}}}")), &[]).ok();
    for command in ["shutdown", "stop"] {
        bed.fault(&["fail", command, "boom", "--count", "9"]);
    }
    drover(&bed, "restart lab --yes").exits(1);
    bed.fault(&["clear"]);
    take_calls(&bed);
    drover(&bed, "destroy lab --yes").ok();
    assert_eq!(take_calls(&bed), ["before_stop web-1 delete", "before_delete web-1 delete"]);
}

#[test]
fn a_vm_that_its_group_loses_leaves_by_the_hooks_that_the_group_has_now() {
    let bed = with_recorder(&["--nodes", "1"], "");
    bed.apply(&fleet("web: {count: 3}"), &[]).ok();
    bed.apply(&fleet(&format!("web: {{count: 2, {ALL_HOOKS}}}")), &["--allow", "delete"]).ok();
    assert_eq!(take_calls(&bed), ["before_stop web-3 delete", "before_delete web-3 delete"]);
    bed.apply(&fleet("web: {count: 1}"), &["--allow", "delete"]).ok();
    assert_eq!((take_calls(&bed).len(), names(&bed).as_str()), (0, "web-1"));
}

#[test]
fn no_other_vm_goes_for_one_that_a_hook_has_kept_from_a_shrink() {
    let bed = with_recorder(&["--nodes", "1"], "");
    let file = fleet(&format!("web: {{count: {{min: 1, max: 3}}, {ALL_HOOKS}}}"));
    bed.apply(&file, &["--count", "web=2"]).ok();
    bed.write("fail", "before_stop web-1");
    drover(&bed, "scale lab/web 1 --remove web-1 --yes --allow delete").exits(1);
    drover(&bed, "scale lab/web").ok().says("has 2 VMs; its size is 2");
    bed.apply(&file, &["--allow", "delete"]).ok();
    assert_eq!(names(&bed), "web-1 web-2");
}

#[test]
fn an_extension_has_no_say_in_the_hooks_of_a_rollout() {
    let bed = with_recorder(&["--nodes", "1"], "");
    bed.apply(
        &fleet(&format!("web: {{count: 2, expires: 1h, {ALL_HOOKS}}}")),
        &["--allow", "delete"],
    )
    .ok();
    hold(&bed, "before_stop web-1", "restart lab");
    drover(&bed, "extend lab 1h --yes --allow skip-hooks").ok();
    bed.write("hold", "");
    drover(&bed, "watch lab").ok();
    assert!(take_calls(&bed).contains(&"before_stop web-2 restart".to_owned()));
}

#[test]
fn a_disk_that_is_added_during_the_hooks_of_an_expiry_suspends_it() {
    let bed = with_recorder(&["--nodes", "1"], "");
    bed.write("hold", "before_delete");
    bed.apply(
        &fleet(&format!("web: {{vmid: 200, tags: [own], expires: 1s, {ALL_HOOKS}}}")),
        &["--allow", "delete", "--detach"],
    )
    .ok();
    waiting_hook(&bed);
    bed.qm("pve1", &["set", "200", "--scsi3", "nfs:1", "--tags", "other"]).ok();
    bed.await_vm("web-1", |vm| vm.more["drifted"] == true);
    bed.write("hold", "");
    let vm = bed.await_vm("web-1", |vm| vm.phase == "Ready");
    assert!(vm.more["expires"]["suspended"].as_str().unwrap().contains("vm-200-disk"));
    assert_eq!(take_calls(&bed).last().unwrap(), "after_ready web-1 expire");
}
