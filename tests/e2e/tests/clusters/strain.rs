//! A node that is starved, full or hung.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use drover_e2e::eventually;
use nix::sys::stat::Mode;

use crate::scene::*;

#[test]
fn the_stub_of_a_worker_that_its_command_left_behind_is_removed_however_late_it_comes() {
    let bed = one_node(&[]);
    let task_list = File::create(bed.on("pve1", "var/log/pve/tasks/.active.lock")).unwrap();
    task_list.lock().unwrap();
    fault(&bed, "pause clone begin");
    let apply = Background::apply(&bed, "apply", &fleet("count: 1"));
    let (arrival, began) = (fault(&bed, "wait clone begin").json(), Instant::now());
    let command = format!("/proc/{}/cmdline", arrival["qm"]);
    eventually("qm give up", || fs::read(&command).unwrap_or_default().is_empty().then_some(()));
    drop(task_list);
    // Longer than a command may be silent for its stub to be known by the time alone.
    std::thread::sleep(Duration::from_secs(17).saturating_sub(began.elapsed()));
    assert_eq!(calls(&bed, "clone").len(), 1);
    fault(&bed, "resume clone begin");
    assert_eq!(apply.end().ok().vms()[0].vmid, 700);
    assert_eq!(vmids(&bed), [700, TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn an_agent_that_cannot_save_its_orders_fails_them_and_names_its_folder() {
    let bed = built(&[]);
    let orders = bed.on("pve1", "var/lib/drover-agent/journal/assignment.json");
    fs::remove_file(&orders).unwrap();
    fs::create_dir(&orders).unwrap();
    let vms = bed.apply(&fleet("count: 2"), &[]).exits(1).vms();
    assert_eq!(vms[0].phase, "Ready");
    assert_failed(&vms[1], "AgentError", "var/lib/drover-agent/journal");
    drover(&bed, "doctor").exits(1).says("cannot save its orders");
    fs::remove_dir(&orders).unwrap();
    drover(&bed, "retry f --yes").ok();
    drover(&bed, "doctor").ok();
}

#[test]
fn a_hung_etc_pve_is_named_and_the_agent_goes_on_when_it_answers_again() {
    let bed = built(&[]);
    let [version, pipe, kept] =
        [".version", ".pipe", ".kept"].map(|name| bed.on("pve1", "etc/pve").join(name));
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    let writer = File::options().read(true).write(true).open(&pipe).unwrap();
    fs::rename(&version, &kept).unwrap();
    fs::rename(&pipe, &version).unwrap();
    let cause = "/etc/pve on pve1 has not answered";
    eventually("the cause", || drover(&bed, "doctor").stdout.contains(cause).then_some(()));
    bed.plan(&fleet("count: 2"), &[]).exits(2).says(cause);
    drover(&bed, "logs f/web-1").ok().says("TASK OK");
    fs::rename(&kept, &version).unwrap();
    drop(writer);
    eventually("a clean doctor", || (drover(&bed, "doctor").code == Some(0)).then_some(()));
    bed.apply(&fleet("count: 2"), &[]).ok();
}
