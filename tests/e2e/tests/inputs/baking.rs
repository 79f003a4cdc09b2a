//! Images that drover bakes.

use std::fs;

use drover_e2e::eventually;
use serde_json::{Value, json};

use crate::*;

const HOLD: &str = "run: [echo working, sleep 600]";

fn with_image(options: &[&str]) -> Bed {
    let bed = Bed::up(options);
    bed.image("stock.qcow2", 4);
    bed
}

fn file(fleet: &str, bake: &str, group: &str) -> String {
    format!(
        "version: 1\nfleet: {fleet}\nvmids: 700-799\n\
         images:\n  golden: {{from: ./stock.qcow2, bake: {{{bake}}}}}\n\
         networks:\n  lan: {{bridge: vmbr1, subnet: 192.0.2.0/24, range: 192.0.2.10-192.0.2.30}}\n\
         groups:\n  web: {{image: golden, networks: [lan], {group}}}\n"
    )
}

fn lab(bake: &str) -> String {
    file("lab", bake, "")
}

fn drover(bed: &Bed, line: &str) -> Ran {
    bed.drover(&Vec::from_iter(line.split(' ')))
}

fn kinds(ran: &Ran) -> String {
    let document = ran.json();
    let actions = document["actions"].as_array().unwrap().iter();
    Vec::from_iter(actions.map(|it| it["kind"].as_str().unwrap())).join(" ")
}

fn bakes(bed: &Bed) -> usize {
    let log = fs::read_to_string(bed.dir().join("logs/guests.log")).unwrap_or_default();
    log.lines().filter(|line| line.starts_with("bake ")).count()
}

/// The sandbox's guests leave the number of their bake on the disk.
#[track_caller]
fn assert_from_bake(bed: &Bed, vm: &Vm, number: u8) {
    let disk = bed.volume_path(&vm.node, bed.guest(vm.vmid).volume("scsi0"));
    let read = format!("read -P {number} {} 512", 200 * 512);
    let ran = Ran::of(Command::new("qemu-io").args(["-r", "-U", "-c", &read]).arg(disk));
    assert_eq!(ran.code, Some(0), "{} is not from bake {number}", vm.name);
}

/// No baking VM remains, on a node or on record, and no volume of one.
#[track_caller]
fn assert_nothing_left(bed: &Bed) {
    let guests = bed.guests().into_values();
    let names = Vec::from_iter(guests.filter_map(|it| it.get("name").map(str::to_owned)));
    assert!(names.iter().all(|name| !name.starts_with("drover-bake")), "{names:?}");
    assert_eq!(bed.leftovers(), [""; 0]);
    assert!(bed.status().iter().all(|vm| vm.more["bakes"] == false));
}

fn await_baking(bed: &Bed) -> Vm {
    let is_baking = |vm: &Vm| vm.more["bakes"] == true && vm.more["step"] == "bake";
    eventually("a VM that bakes", || bed.status().into_iter().find(is_baking))
}

#[test]
fn one_vm_bakes_for_every_node_and_an_earlier_recipe_needs_no_bake() {
    let bed = with_image(&["--nodes", "2"]);
    let first = file("lab", "packages: [qemu-guest-agent]", "count: 2, spread: node");
    let applied = bed.apply(&first, &[]).ok();
    assert_eq!(kinds(&applied), "import import import create create bake");
    let vms = applied.vms();
    // The baking VM took neither's VMID or address, and its guest agent came along.
    let seen = Vec::from_iter(vms.iter().map(|vm| (vm.vmid, vm.ips[0].as_str())));
    assert_eq!(seen, [(700, "192.0.2.10"), (701, "192.0.2.11")]);
    assert_eq!(bed.guest(700).get("agent"), Some("1"));
    vms.iter().for_each(|vm| assert_from_bake(&bed, vm, 1));
    assert_nothing_left(&bed);
    assert_eq!(kinds(&bed.plan(&first, &[]).ok()), "");

    let second = first.replace("agent]", "agent], run: [echo more]");
    bed.apply(&second, &[]).exits(5).says("replace");
    assert_eq!(bakes(&bed), 1);
    assert_from_bake(&bed, &bed.apply(&second, &["--allow", "replace"]).ok().vms()[1], 2);
    let back = bed.apply(&first, &["--allow", "replace"]).ok();
    assert_eq!((kinds(&back).as_str(), bakes(&bed)), ("replace replace", 2));
    assert_from_bake(&bed, &back.vms()[0], 1);

    drover(&bed, "image list").says("bake 1 of stock.qcow2 with qemu-guest-agent, 1 command");
    drover(&bed, "image prune --yes").ok();
    assert!(kinds(&bed.plan(&second, &[]).ok()).contains("bake"));
    assert_eq!(kinds(&bed.plan(&first, &[]).ok()), "");
}

#[test]
fn baking_again_replaces_nothing_unasked_and_can_be_taken_back() {
    let bed = with_image(&["--nodes", "1"]);
    bed.write("fleet.yaml", lab("packages: [nginx]"));
    let bake = |more: &str| drover(&bed, &format!("image bake fleet.yaml golden --yes{more}"));
    bake(" --previous").exits(2).says("no earlier bake");
    drover(&bed, "image bake fleet.yaml golde").exits(2).says("did you mean `golden`");
    bake("").ok().says("Baked golden.");
    bake("").ok().says("baked already");
    assert!(bed.status().is_empty());
    let vm = drover(&bed, "apply fleet.yaml --yes --json").ok().vms().remove(0);
    assert_from_bake(&bed, &vm, 1);

    let process = bed.process_of(vm.vmid);
    assert_eq!(bake(" --again --json").ok().json()["changed"], true);
    assert_eq!((bakes(&bed), bed.process_of(vm.vmid)), (2, process));
    drover(&bed, "apply fleet.yaml --yes").exits(5).says("replace");
    bake(" --previous").ok();
    drover(&bed, "plan fleet.yaml --check").ok();
    bake(" --again").ok();
    drover(&bed, "apply fleet.yaml --yes --allow replace").ok();
    assert_from_bake(&bed, &vm, 3);
    drover(&bed, "history lab").says("image bake");
}

#[test]
fn a_failed_bake_shows_what_the_guest_printed_and_leaves_nothing() {
    let bed = with_image(&["--nodes", "1"]);
    let failing = lab("run: [echo fine, 'echo no such unit; exit 5']");
    let vm = bed.apply(&failing, &[]).exits(1).vms().remove(0);
    assert_failed(
        &vm,
        "GuestFailed",
        "baking golden on pve1 failed: command 2 of `run` exited with 5",
    );
    assert_eq!(vm.more["output"], json!(["fine", "no such unit"]));
    drover(&bed, "status lab").says("  | no such unit\n");
    assert_nothing_left(&bed);
    drover(&bed, "retry lab --yes").exits(1).says("apply the file again, which bakes it");
    assert_from_bake(&bed, &bed.apply(&lab("run: echo fine"), &[]).ok().vms()[0], 2);

    // With no VM to show it, the failure stays with the fleet until its next command.
    let broken = bed.image("broken.qcow2", 4);
    Ran::of(Command::new("qemu-io").args(["-c", "write -P 0xdd 0 512"]).arg(broken)).ok();
    for (bake, words) in [
        ("packages: [no-such]", "| E: Unable to locate package no-such"),
        ("run: 'sleep 1; poweroff'", "the VM stopped while it was"),
        (&format!("{HOLD}, timeout: 1s"), "after 1s the VM was still installing packages"),
    ] {
        bed.write("other.yaml", file("other", bake, ""));
        drover(&bed, "image bake other.yaml golden --yes").exits(1).says(words);
        drover(&bed, "status other").says(words);
        assert_nothing_left(&bed);
    }
    bed.write("other.yaml", file("other", "run: a, timeout: 1s", "").replace("stock", "broken"));
    drover(&bed, "image bake other.yaml golden --yes").exits(1).says("| Kernel panic");
    drover(&bed, "destroy other --yes").ok();
    eventually("the fleet's end", || {
        drover(&bed, "status other").stderr.contains("no fleet").then_some(())
    });
}

#[test]
fn every_command_on_top_of_a_bake_leaves_it_alone_or_ends_it() {
    let bed = with_image(&["--nodes", "1"]);
    bed.apply(&lab(HOLD), &["--detach"]).ok();
    let baker = await_baking(&bed);
    drover(&bed, "status lab").says("waiting for golden to be baked");
    for verb in ["stop", "start", "restart", "replace", "release"] {
        drover(&bed, &format!("{verb} lab/{} --yes", baker.name)).exits(1).says("worked on");
    }
    drover(&bed, "image prune --yes").ok();
    drover(&bed, "node drain pve1 --dry-run").exits(1);
    bed.apply(&lab("run: other"), &[]).exits(2).says("drover watch");
    assert_eq!(kinds(&bed.plan(&lab(HOLD), &[]).ok()), "");
    assert!(!drover(&bed, "inventory lab").stdout.contains("bake"));
    assert_eq!((bed.boots(baker.vmid), await_baking(&bed).vmid), (1, baker.vmid));

    drover(&bed, "cancel lab --yes").ok();
    assert_nothing_left(&bed);
    bed.apply(&lab(HOLD), &["--detach"]).ok();
    await_baking(&bed);
    drover(&bed, "destroy lab --yes").ok();
    assert_nothing_left(&bed);
    assert!(bed.status().is_empty());
}

#[test]
fn a_disk_added_to_a_baking_vm_outlasts_a_power_cut_and_a_cancel() {
    let bed = with_image(&["--nodes", "1"]);
    bed.apply(&lab(HOLD), &["--detach"]).ok();
    let vmid = await_baking(&bed).vmid;
    bed.qm("pve1", &["set", &vmid.to_string(), "--scsi5", "local-lvm:1"]).ok();
    let added = bed.guest(vmid).volume("scsi5").to_owned();
    bed.label("pve1", &added, "mine");
    bed.fault(&["power-cut", "--node", "pve1"]);
    bed.fault(&["clear"]);
    bed.sandbox("start", &["pve1"]).ok();
    eventually("the bake to go on or fail", || {
        (bed.boots(vmid) > 1 || bed.status().iter().any(|vm| vm.phase == "Failed")).then_some(())
    });
    drover(&bed, "cancel lab --yes");
    drover(&bed, "status lab").says(&format!("{added} (1G), not made by drover, was not erased"));
    assert_eq!(bed.label_of("pve1", &added), "mine");
}

#[test]
fn a_bake_goes_on_without_the_coordinator_and_may_be_another_s_source() {
    let bed = with_image(&["--nodes", "1"]);
    let chain = lab("run: sleep 1")
        .replace("image: golden", "image: top")
        .replace("images:\n", "images:\n  top: {from: golden, bake: {upgrade: true, disk: 2G}}\n");
    bed.apply(&chain, &["--detach"]).ok();
    let baker = await_baking(&bed);
    bed.without_coordinator(|| {
        eventually("its power-off", || bed.process_of(baker.vmid).is_none().then_some(()));
    });
    drover(&bed, "watch lab").ok();
    let vm = bed.status().remove(0);
    assert_from_bake(&bed, &vm, 2);
    assert!(bed.guest(vm.vmid).get("scsi0").unwrap().contains("size=2G"));
    assert_nothing_left(&bed);
}

#[test]
fn a_fleet_gets_no_other_s_bake_and_its_baking_vm_counts_against_the_quota() {
    const AS_CI: &[&str] = &["--config", "ci.toml"];
    let bed = with_image(&["--nodes", "1"]);
    bed.apply(&lab("packages: [jq]"), &[]).ok();
    drover(&bed, "operator add ci --fleets ci --max-vms 1 --bridges vmbr1").ok();
    let own = file("ci", "packages: [jq]", "");
    bed.plan(&own, AS_CI).exits(2).says("quota of VMs is 1, with 0 in use, and this needs 2 more");
    let outside = file("ci", "packages: [jq], network: wan", "count: 0")
        .replace("networks:\n", "networks:\n  wan: {bridge: vmbr0}\n");
    bed.write("outside.yaml", outside);
    drover(&bed, "image bake outside.yaml golden --yes --config ci.toml")
        .exits(2)
        .says("uses vmbr0");
    drover(&bed, "image bake fleet.yaml golden --yes --config ci.toml").ok();
    assert_from_bake(&bed, &bed.apply(&own, AS_CI).ok().vms()[0], 2);

    // Nor by passing its key off as a file's checksum.
    let listed = drover(&bed, "image list --json").json();
    let is_labs = |it: &&Value| {
        it["source"].as_str().unwrap().ends_with("fleet lab") && it["kind"] == "stored"
    };
    let key =
        listed["images"].as_array().unwrap().iter().find(is_labs).unwrap()["id"].as_str().unwrap();
    let image = drover_client::pb::LocalImage { sha256: key.into(), ..Default::default() };
    let source = drover_client::pb::FleetSource {
        text: "version: 1\nfleet: thief\ngroups: {web: {image: ./a.qcow2}}".into(),
        images: [("./a.qcow2".into(), image)].into(),
        ..Default::default()
    };
    let planned = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = drover_client::Client::connect(&bed.dir().join("drover.toml")).await.unwrap();
        drover_client::Plan::new(&client, source).await.map(|plan| plan.reply.actions)
    });
    assert!(matches!(planned, Err(drover_client::Error::FleetRefused { .. })), "{planned:?}");
}

#[test]
fn a_group_that_can_be_scaled_has_its_image_baked_beforehand() {
    let bed = with_image(&["--nodes", "1"]);
    bed.apply(&file("lab", "packages: [jq]", "count: {min: 0, max: 2}"), &[]).ok();
    drover(&bed, "image prune --yes").ok();
    assert_from_bake(&bed, &drover(&bed, "scale lab/web 1 --yes --json").ok().vms()[0], 1);
}

#[test]
fn a_plan_suggests_a_bake_and_gives_a_bake_s_errors_with_the_others() {
    let bed = with_image(&["--nodes", "1"]);
    let many = |count| {
        format!(
            "{HEAD}groups:\n  web: {{image: ./stock.qcow2, count: {count}, memory: 64M, cores: 1, cloud_init: {{packages: [jq]}}}}"
        )
    };
    bed.plan(&many(10), &[]).ok().says("each of 10 new VMs installs jq at its first boot");
    assert_eq!(bed.plan(&many(9), &[]).ok().json()["warnings"], json!([]));
    assert_errors(
        bed.plan(&file("lab", "run: a, storage: nowhere", "pool: none"), &[]),
        &[("images.golden.bake.storage", "nowhere"), ("groups.web.pool", "no pool")],
    );
    assert_errors(
        bed.plan(&file("lab", "run: a, disk: 4G", "disk: 2G"), &[]),
        &[("groups.web.disk", "image golden needs 4G")],
    );
}
