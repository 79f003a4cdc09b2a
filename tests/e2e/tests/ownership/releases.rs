//! Today's binaries take over what each release stored. See `releases/README.md`.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use drover_e2e::{Bed, Ran, repository};
use drover_proto::Credentials;
use serde_json::Value;

use crate::scene::*;

const AGENT: &str = "pve1/var/lib/drover-agent";
/// These are made younger, or change as the VMs start again.
const TIMES: [&str; 2] = ["at", "since"];

/// Held while a release's guests run, since they listen on the loopback addresses they were recorded with.
pub static ADDRESSES: Mutex<()> = Mutex::new(());

/// Puts the release's files in the place of the sandbox's own.
pub fn install(bed: &Bed, release: &Path) {
    let address = Credentials::load(&bed.dir().join("drover.toml")).unwrap().addresses.remove(0);
    for who in ["pve1", "coordinator"] {
        bed.sandbox("kill", &[who]).ok();
    }
    for folder in ["coordinator", AGENT] {
        fs::remove_dir_all(bed.dir().join(folder)).unwrap();
    }
    let copy = |from: &str, to: &Path| {
        Ran::of(Command::new("cp").arg("-r").arg(release.join(from)).arg(to)).ok();
    };
    ["coordinator", "drover.toml"].iter().for_each(|name| copy(name, &bed.dir()));
    for file in fs::read_dir(release).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        if name.ends_with(".yaml") || name == "disk.qcow2.xz" {
            copy(&name, &bed.path(""));
        }
    }
    copy(AGENT, &bed.dir().join(AGENT));
    for config in fs::read_dir(release.join("pve1/etc/pve/nodes/pve1/qemu-server")).unwrap() {
        let path = config.unwrap().path();
        let vmid = path.file_stem().unwrap().to_str().unwrap().parse().unwrap();
        bed.place("pve1", vmid, fs::read(path).unwrap());
    }
    if release.join("images.tar.xz").exists() {
        let mut tar = Command::new("tar");
        tar.current_dir(bed.dir().join("coordinator")).args(["--no-same-owner", "-xf"]);
        Ran::of(tar.arg(release.join("images.tar.xz"))).ok();
    }
    if let Ok(listing) = fs::read_to_string(release.join("pve1/lvs")) {
        restore_identities(bed, &listing);
    }
    let credentials = format!("{AGENT}/credentials.toml");
    for file in ["drover.toml", "coordinator/coordinator.toml", &credentials] {
        let path = bed.dir().join(file);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("ADDRESS", &address)).unwrap();
    }

    let folder = bed.dir().join("coordinator");
    let store = rusqlite::Connection::open(folder.join("drover.db")).unwrap();
    store.execute_batch(&fs::read_to_string(folder.join("drover.sql")).unwrap()).unwrap();
    // Or they would be past their retention one day.
    let now = drover_proto::now_ms();
    store.execute("UPDATE events SET at_ms = ?1", [now]).unwrap();
    store.execute("UPDATE history SET body = json_set(body, '$.at_ms', ?1)", [now]).unwrap();
    // Or `doctor` would warn of the operators' certificates one day.
    let prolong =
        "UPDATE records SET body = json_set(body, '$.expires_ms', ?1) WHERE kind = 'operator'";
    store.execute(prolong, [now + 365 * 86_400_000]).unwrap();
    // The stores of later releases have it as a column too.
    _ = store.execute("UPDATE history SET at_ms = ?1", [now]);
}

/// The volumes are made anew from the configs, and from 0.3.0 on drover knows them by their UUIDs.
fn restore_identities(bed: &Bed, recorded: &str) {
    let format = r#"report/time_format="%s""#;
    let lvs =
        ["--noheadings", "--separator", ",", "--config", format, "-o", "lv_name,lv_uuid,lv_time"];
    let now = bed.sandbox("run", &[&["pve1", "lvs"], &lvs[..], &["pve"]].concat()).ok().stdout;
    let folder = bed.on("pve1", "var/lib/lvm-recorded");
    fs::create_dir(&folder).unwrap();
    for (name, identity) in recorded.lines().filter_map(|line| line.split_once(',')) {
        let made = now.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(','));
        let uuid = made.unwrap_or_else(|| panic!("no config names {name}")).split(',').next();
        fs::write(folder.join(uuid.unwrap()), identity).unwrap();
    }
}

/// All that the release printed is still there, whatever has been added.
#[track_caller]
fn assert_kept(then: &Value, now: &Value, path: &str) {
    match then {
        // The outcome of a command whose work goes on.
        Value::Object(fields) if fields.get("underway") == Some(&Value::Bool(true)) => {}
        Value::Object(fields) => {
            for (key, value) in fields.iter().filter(|(key, _)| !TIMES.contains(&key.as_str())) {
                let path = format!("{path}.{key}");
                assert_kept(value, now.get(key).unwrap_or_else(|| panic!("no {path}")), &path);
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                assert_kept(item, &now[index], &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(then, now, "{path}"),
    }
}

/// A config, less the line of its notes in which today's agent says what protects the VM.
fn config(bed: &Bed, vmid: u32) -> Vec<String> {
    let is_added = |line: &str| line.starts_with("#drover%3Av1 ") && !line.contains(" id=");
    bed.guest(vmid).text.lines().filter(|line| !is_added(line)).map(str::to_owned).collect()
}

/// The `keep` disks of `roll`, whose canary is half replaced while the other VM waits its turn.
const KEPT: [(u32, &str); 2] = [(850, "local-lvm:vm-850-disk-1"), (851, "local-lvm:vm-851-disk-1")];
/// The system disks that `roll` is leaving behind, and the data disks that it makes anew.
const REPLACED: [&str; 4] = ["vm-850-disk-0", "vm-850-disk-2", "vm-851-disk-0", "vm-851-disk-2"];
/// The new system disks, still with their scratch VMs.
const INCOMING: [&str; 2] = ["vm-90004-disk-0", "vm-90005-disk-0"];

fn label_disks(bed: &Bed) {
    KEPT.iter().for_each(|(_, volume)| bed.label("pve1", volume, volume));
    REPLACED.iter().for_each(|name| bed.label("pve1", &format!("local-lvm:{name}"), "old"));
    INCOMING.iter().for_each(|name| bed.label("pve1", &format!("local-lvm:{name}"), "new"));
}

/// What the releases since 0.2.0 stored besides: a rollout, a preset, a failure and a backup.
fn take_over_the_rest(bed: &Bed, release: &Path) {
    drover(bed, "watch roll").ok();
    for (vmid, volume) in KEPT {
        let guest = bed.guest(vmid);
        assert_eq!(guest.volume("scsi1"), volume);
        let labels = ["scsi0", "scsi1", "scsi2"].map(|key| bed.label_of("pve1", guest.volume(key)));
        assert_eq!(labels, ["new", volume, ""], "{}", guest.text);
        assert!(!guest.text.contains("unused"), "{}", guest.text);
    }
    assert_eq!(bed.leftovers(), [""; 0]);
    drover(bed, "plan roll.yaml --check").ok();
    drover(bed, "plan many.yaml --check").ok();
    drover(bed, "destroy roll --yes").exits(5).says("delete-data");
    drover(bed, "destroy roll --yes --allow delete-data").ok();

    drover(bed, "apply many.yaml --yes --count spare=32").ok();
    let clones = calls(bed, "clone");
    assert_eq!(clones.len(), 16);
    assert!(clones.iter().all(|call| call["argv"][2] == "90001"), "not the preset: {clones:?}");
    drover(bed, "destroy many --yes").ok();

    assert_failed(&bed.await_vm("mute-1", |_| true), "GuestTimeout", "127.0.20.20:8081/health");
    drover(bed, "destroy deaf --yes").ok();

    fs::copy(release.join("backup.tar.gz"), bed.path("backup.tar.gz")).unwrap();
    drover(bed, "restore backup.tar.gz --dir restored").ok();
    let saved = drover(bed, "backup again --json --dir restored").ok();
    assert_eq!(saved.json()["counts"]["vms"], 22);
}

/// What the releases since 0.3.0 stored besides: a bake, a scaled group, expiries, hooks, `protect` and a quota.
fn take_over_ci(bed: &Bed) {
    let scaler = drover(bed, "operator list --json").ok().json()["operators"][1].take();
    let quota = &scaler["quota"];
    assert!(scaler["fleets"][0] == "ci" && quota["vms"] == 3 && quota["max_vms"] == 5, "{scaler}");

    drover(bed, "start ci --yes").ok();
    drover(bed, "plan ci.yaml --check").ok();
    let grown = drover(bed, "scale ci/runner 3 --yes --json").ok();
    assert_eq!(
        grown.json()["actions"].as_array().unwrap().len(),
        1,
        "the image is not baked again"
    );
    let expiry = bed.await_vm("runner-1", |_| true).more["expires"].clone();
    assert!(
        expiry["suspended"].is_null() && expiry["seconds_left"].as_u64() > Some(300_000_000),
        "{expiry}"
    );

    drover(bed, "destroy ci --yes").exits(1).says("protect");
    let unprotected = fs::read_to_string(bed.path("ci.yaml")).unwrap().replace("true", "false");
    bed.apply(&unprotected, &[]).ok();
    drover(bed, "destroy ci --yes").ok().says("note");
    drover(bed, "image prune golden --yes").ok();
}

fn take_over(release: &Path) {
    let _addresses = ADDRESSES.lock();
    let is_first = release.ends_with("0.1.0");
    let has_ci = release.join("ci.yaml").exists();
    let bed = Bed::up(&["--nodes", "1"]);
    install(&bed, release);
    let store = || fs::read(bed.dir().join("coordinator/drover.db")).unwrap();
    let before = store();
    let saved = drover(&bed, "backup saved --json --dir sandbox/coordinator").ok();
    assert_eq!(
        saved.json()["counts"]["vms"],
        if is_first { 4 } else { 23 + 3 * u64::from(has_ci) }
    );
    assert!(store() == before, "a backup must leave the store to the release that runs it");

    let configs = [700, 701, 702].map(|vmid| config(&bed, vmid));
    if !is_first {
        label_disks(&bed);
    }
    bed.sandbox("up", &[]).ok();
    // The step that the power cut left open is finished, and nothing is cloned again.
    drover(&bed, "watch late").ok();
    assert_eq!(bed.guest(750).get("cores"), Some("3"));
    assert!(calls(&bed, "clone").is_empty());
    assert_eq!([700, 701, 702].map(|vmid| config(&bed, vmid)), configs);

    let snippet = bed.guest(702).get("cicustom").unwrap().replace("vendor=", "");
    drover_e2e::eventually("its snippet", || {
        bed.volume_path("pve1", &snippet).exists().then_some(())
    });
    drover(&bed, "start shop/web --yes").ok();
    for (name, line) in
        [("status", "status shop"), ("history", "history"), ("explain", "explain shop/web-1")]
    {
        let then = fs::read(release.join(format!("printed/{name}.json"))).unwrap();
        let now = drover(&bed, &format!("{line} --json")).ok().json();
        assert_kept(&serde_json::from_slice(&then).unwrap(), &now, name);
    }
    drover(&bed, "plan shop.yaml --check").ok();
    drover(&bed, "plan late.yaml --check").ok();
    if !is_first {
        take_over_the_rest(&bed, release);
    }
    if has_ci {
        take_over_ci(&bed);
    }
    drover(&bed, "doctor").ok().says("0 errors, 0 warnings");
    drover(&bed, "destroy shop --yes").exits(5).says("delete-data");
    drover(&bed, "destroy shop/web --yes").ok();
    let templates = if is_first { 90000..90001 } else { 90000..90004 };
    assert_eq!(vmids(&bed), Vec::from_iter([700, 750].into_iter().chain(templates)));
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn what_every_release_stored_opens_whole() {
    let listed = fs::read_dir(repository().join("tests/e2e/releases")).unwrap();
    let releases: Vec<_> = listed.map(|it| it.unwrap().path()).filter(|it| it.is_dir()).collect();
    for known in ["0.1.0", "0.2.0", "0.3.0"] {
        assert!(releases.iter().any(|release| release.ends_with(known)), "no {known}");
    }
    releases.iter().for_each(|release| take_over(release));
}
