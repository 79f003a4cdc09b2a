//! A template, fleets cloned from it, and other people's VMs.

#![allow(dead_code, reason = "two test binaries share this, and each uses a part")]

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, Stdio};

use drover_e2e::{Bed, Ran, Vm, eventually};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

pub const TEMPLATE: u32 = 9000;
pub const NOTHING: [&str; 0] = [];

/// One node, with these lines in its `agent.toml`, and the template on `local-lvm`.
pub fn one_node(settings: &[&str]) -> Bed {
    let mut options = vec!["--nodes", "1"];
    options.extend(settings.iter().flat_map(|line| ["--agent-config", line]));
    with_template(&options, "local-lvm:base-9000-disk-0")
}

/// The template is on shared storage.
pub fn cluster(nodes: &str) -> Bed {
    with_template(&["--nodes", nodes], "nfs:9000/base-9000-disk-0.raw")
}

pub fn with_template(options: &[&str], volume: &str) -> Bed {
    let bed = Bed::up(options);
    let config = format!(
        "boot: order=scsi0\nmemory: 512\nname: tpl\nscsi0: {volume},size=4M\n\
         smbios1: uuid=00000000-0000-4000-8000-000000009000\ntemplate: 1\n"
    );
    bed.place("pve1", TEMPLATE, config);
    fill(&bed, volume);
    bed
}

/// Gives a volume on `pve1` 2 MiB of data.
pub fn fill(bed: &Bed, volume: &str) {
    let path = bed.volume_path("pve1", volume);
    let mut file = eventually("the volume", || File::options().write(true).open(&path).ok());
    file.write_all(&volume.bytes().cycle().take(2 << 20).collect::<Vec<u8>>()).unwrap();
}

/// Fleet `f` with one group, `web`, of clones of the template from VMID 700 on.
pub fn fleet(keys: &str) -> String {
    format!("version: 1\nfleet: f\nvmids: 700-799\ngroups:\n  web: {{ template: tpl, {keys} }}\n")
}

/// The same, made from an image.
pub fn image_fleet(bed: &Bed) -> String {
    bed.image("a.qcow2", 2048);
    fleet("storage: local-lvm").replace("template: tpl", "image: ./a.qcow2")
}

/// One node with `web-1` running as VM 700.
pub fn built(settings: &[&str]) -> Bed {
    let bed = one_node(settings);
    assert_eq!(bed.apply(&fleet("count: 1"), &[]).ok().vms()[0].vmid, 700);
    bed
}

/// Runs a command line on `pve1`, as its administrator.
#[track_caller]
pub fn admin(bed: &Bed, line: &str) -> Ran {
    bed.sandbox("run", &["pve1", "sh", "-c", line]).ok()
}

#[track_caller]
pub fn fault(bed: &Bed, line: &str) -> Ran {
    bed.fault(&line.split(' ').collect::<Vec<_>>())
}

pub fn drover(bed: &Bed, line: &str) -> Ran {
    bed.drover(&line.split(' ').collect::<Vec<_>>())
}

/// A command that runs while the test goes on. It prints to files, so that nothing need read it.
pub struct Background<'a> {
    bed: &'a Bed,
    name: String,
    pub child: Child,
}

impl<'a> Background<'a> {
    pub fn of(bed: &'a Bed, name: &str, command: &mut Command) -> Self {
        let file = |stream| File::create(bed.path(&format!("{name}.{stream}"))).unwrap();
        let command = command.stdin(Stdio::piped()).stdout(file("out")).stderr(file("err"));
        Self { bed, name: name.to_owned(), child: command.spawn().unwrap() }
    }

    pub fn apply(bed: &'a Bed, name: &str, fleet: &str) -> Self {
        let file = format!("{name}.yaml");
        bed.write(&file, fleet);
        Self::of(bed, name, &mut bed.drover_command(&["apply", &file, "--yes", "--json"]))
    }

    pub fn destroy(bed: &'a Bed) -> Self {
        Self::of(bed, "destroy", &mut bed.drover_command(&["destroy", "f", "--yes", "--json"]))
    }

    fn read(&self, stream: &str) -> String {
        fs::read_to_string(self.bed.path(&format!("{}.{stream}", self.name))).unwrap()
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) {
        eventually(text, || (self.read("out") + &self.read("err")).contains(text).then_some(()));
    }

    #[track_caller]
    pub fn end(mut self) -> Ran {
        let status = eventually("the command's end", || self.child.try_wait().unwrap());
        Ran { code: status.code(), stdout: self.read("out"), stderr: self.read("err") }
    }
}

impl Drop for Background<'_> {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// All that a VM on `pve1` is, to be compared later.
#[derive(PartialEq)]
pub struct Likeness {
    vmid: u32,
    config: String,
    process: Option<u32>,
    disks: Vec<Vec<u8>>,
}

impl Likeness {
    #[track_caller]
    pub fn of(bed: &Bed, vmid: u32) -> Self {
        let guest = bed.guest(vmid);
        let drives = ["scsi0", "scsi1"].into_iter().filter(|key| guest.get(key).is_some());
        let disks = drives.map(|key| bytes_of(bed, guest.volume(key))).collect();
        Self { vmid, process: bed.process_of(vmid), disks, config: guest.text }
    }

    #[track_caller]
    pub fn assert_untouched(&self, bed: &Bed) {
        let now = Self::of(bed, self.vmid);
        assert_eq!((&now.config, now.process), (&self.config, self.process));
        assert!(now == *self, "the disks of VM {} have changed", self.vmid);
    }
}

#[track_caller]
pub fn bytes_of(bed: &Bed, volume: &str) -> Vec<u8> {
    fs::read(bed.volume_path("pve1", volume)).unwrap_or_else(|error| panic!("{volume}: {error}"))
}

/// A running VM that someone else has made.
pub fn stranger(bed: &Bed, vmid: u32) -> Likeness {
    admin(bed, &format!("qm clone {TEMPLATE} {vmid} --full 1 --name theirs && qm start {vmid}"));
    Likeness::of(bed, vmid)
}

/// A volume with data in it that no config names.
pub fn loose_volume(bed: &Bed, vmid: u32, name: &str) -> (String, Vec<u8>) {
    admin(bed, &format!("pvesm alloc local-lvm {vmid} vm-{vmid}-{name} 4M"));
    let volume = format!("local-lvm:vm-{vmid}-{name}");
    fill(bed, &volume);
    let bytes = bytes_of(bed, &volume);
    (volume, bytes)
}

pub fn vmids(bed: &Bed) -> Vec<u32> {
    bed.guests().into_keys().collect()
}

/// The command lines run on `pve1` that have this verb.
pub fn calls(bed: &Bed, verb: &str) -> Vec<Value> {
    let mut calls = bed.calls("pve1");
    calls.retain(|call| call["argv"].as_array().unwrap().iter().take(3).any(|word| word == verb));
    calls
}

pub fn detail(vm: &Vm) -> &str {
    vm.more["detail"].as_str().unwrap_or_default()
}

#[track_caller]
pub fn assert_failed(vm: &Vm, reason: &str, words: &str) {
    assert_eq!((vm.phase.as_str(), vm.reason.as_deref()), ("Failed", Some(reason)), "{vm:#?}");
    assert!(vm.message.as_deref().unwrap().contains(words), "no `{words}` in {vm:#?}");
}

/// Kills `qm`, its worker and the paused process, as `fault wait` printed them.
pub fn kill_call(arrival: &Value) {
    for pid in ["worker", "pid", "qm"].iter().filter_map(|key| arrival[key].as_i64()) {
        if pid > 1 {
            _ = kill(Pid::from_raw(pid.try_into().unwrap()), Signal::SIGKILL);
        }
    }
}

pub fn agent_pid(bed: &Bed) -> Pid {
    let text = fs::read_to_string(bed.dir().join("run/pve1.pid")).unwrap();
    Pid::from_raw(text.trim().parse().unwrap())
}

/// Applies, and returns when the agent of `pve1` has stopped itself at a boundary such as `clone:before`.
pub fn apply_until<'a>(bed: &'a Bed, fleet: &str, boundary: &str) -> Background<'a> {
    bed.sandbox("kill", &["pve1"]).ok();
    Ran::of(bed.sandbox_command("start", &["pve1"]).env("DROVER_CRASH_AT", boundary)).ok();
    bed.await_agents();
    let apply = Background::apply(bed, "apply", fleet);
    await_stopped(bed);
    apply
}

pub fn await_stopped(bed: &Bed) {
    let stat = format!("/proc/{}/stat", agent_pid(bed));
    eventually("the agent stop", || fs::read_to_string(&stat).ok()?.contains(") T ").then_some(()));
}
