//! What users really bring: images, templates, cloud-init and guests of every kind, and their mistakes.
#![cfg(test)]

mod baking;
mod cloud_init;
mod firewall;
mod hardware;
mod images;
mod mistakes;
mod ready;
mod sources;
mod templates;
mod web;

use std::process::Command;

use drover_e2e::{Bed, Ran, Vm};

const HEAD: &str = "version: 1\nfleet: lab\n";

fn one_node() -> Bed {
    Bed::up(&["--nodes", "0"])
}

/// Runs a script in the folder of the test's files; `$ISO` is pve1's `local:iso`.
#[track_caller]
fn sh(bed: &Bed, script: &str) {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(bed.path(""));
    Ran::of(command.env("ISO", bed.on("pve1", "var/lib/vz/template/iso"))).ok();
}

/// A raw disk of 4 MiB with data at two places, which differ by `seed`.
fn raw_disk(bed: &Bed, name: &str, seed: &str) {
    let data = format!("{seed}\0\u{1}").repeat(500);
    let mut disk = vec![0; 4 << 20];
    for at in [0, 3 << 20] {
        disk[at..at + data.len()].copy_from_slice(data.as_bytes());
    }
    bed.write(name, disk);
}

#[track_caller]
fn assert_holds(bed: &Bed, vm: &Vm, raw: &str) {
    let disk = bed.volume_path(&vm.node, bed.guest(vm.vmid).volume("scsi0"));
    let mut compare = Command::new("qemu-img");
    let ran = Ran::of(compare.args(["compare", "-U", "-f", "raw"]).arg(bed.path(raw)).arg(disk));
    assert_eq!(ran.code, Some(0), "{} is not {raw}: {ran:?}", vm.name);
}

/// A Linux template on local-lvm. Each of `lines` adds a key or replaces it; `-KEY` drops one.
fn template(bed: &Bed, vmid: u32, lines: &[&str]) {
    let usual = [
        "cores: 1".to_owned(),
        "memory: 512".into(),
        format!("name: t{vmid}"),
        "net0: virtio=BC:24:11:00:00:01,bridge=vmbr0".into(),
        "ostype: l26".into(),
        format!("scsi0: local-lvm:base-{vmid}-disk-0,size=1G"),
        "scsihw: virtio-scsi-single".into(),
        format!("smbios1: uuid=00000000-0000-4000-8000-{vmid:012}"),
        "template: 1".into(),
    ];
    let key = |line: &str| line.trim_start_matches('-').split(':').next().map(str::to_owned);
    let kept = usual.iter().filter(|line| lines.iter().all(|other| key(other) != key(line)));
    let all =
        kept.map(String::as_str).chain(lines.iter().copied().filter(|it| !it.starts_with('-')));
    bed.place("pve1", vmid, all.map(|line| format!("{line}\n")).collect::<String>());
}

#[track_caller]
fn named<'a>(vms: &'a [Vm], name: &str) -> &'a Vm {
    vms.iter().find(|vm| vm.name == name).unwrap_or_else(|| panic!("no {name} in {vms:#?}"))
}

#[track_caller]
fn assert_failed(vm: &Vm, reason: &str, words: &str) {
    assert_eq!((vm.phase.as_str(), vm.reason.as_deref()), ("Failed", Some(reason)), "{vm:#?}");
    assert!(vm.message.as_ref().is_some_and(|it| it.contains(words)), "no `{words}` in {vm:#?}");
}

/// The path and message of each error of a refused file.
#[track_caller]
fn errors(ran: Ran) -> Vec<(String, String)> {
    let document = ran.exits(2).json();
    let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let errors = document["errors"].as_array().unwrap().iter();
    errors.map(|error| (text(&error["path"]), text(&error["message"]))).collect()
}

#[track_caller]
fn assert_errors(ran: Ran, expected: &[(&str, &str)]) {
    let found = errors(ran);
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for ((path, message), (at, words)) in found.iter().zip(expected) {
        assert!(path == at && message.contains(words), "no `{words}` at {at} in {found:#?}");
    }
}
