//! Changing, rolling, stopping and mending a fleet that exists.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod guides;
mod in_place;
mod rollouts;

use std::path::Path;
use std::process::Command;

use drover_e2e::{Bed, Ran};

/// `kind name` for each action of a plan or an apply, bases aside.
fn actions(ran: &Ran) -> Vec<String> {
    let listed = ran.json()["actions"].as_array().cloned().unwrap();
    let of_vms =
        listed.iter().filter(|action| action["kind"] != "import" && action["kind"] != "replicate");
    of_vms
        .map(|action| {
            format!("{} {}", action["kind"].as_str().unwrap(), action["name"].as_str().unwrap())
        })
        .collect()
}

fn qemu_io(path: &Path, command: &str) -> bool {
    Ran::of(Command::new("qemu-io").args(["-c", command]).arg(path)).code == Some(0)
}

/// An image whose first sector is all `byte`.
fn image(bed: &Bed, name: &str, byte: u8) {
    assert!(qemu_io(&bed.image(name, 4), &format!("write -P {byte} 0 512")));
}

fn disk(bed: &Bed, vmid: u32, key: &str) -> std::path::PathBuf {
    let guest = bed.guest(vmid);
    bed.volume_path(&guest.node, guest.volume(key))
}

/// Writes to a VM's disk, as its guest would.
fn scribble(bed: &Bed, vmid: u32, key: &str, byte: u8) {
    assert!(qemu_io(&disk(bed, vmid, key), &format!("write -P {byte} 4096 512")));
}

fn is_scribbled(bed: &Bed, vmid: u32, key: &str, byte: u8) -> bool {
    qemu_io(&disk(bed, vmid, key), &format!("read -P {byte} 4096 512"))
}

fn boots(bed: &Bed, vmid: u32, byte: u8) -> bool {
    qemu_io(&disk(bed, vmid, "scsi0"), &format!("read -P {byte} 0 512"))
}

/// The most VMs that were down at once, and how many when the first came back, going by the task list.
fn downtime(bed: &Bed) -> (usize, usize) {
    let ticks = |upid: &str| u64::from_str_radix(upid.split(':').nth(3).unwrap(), 16).unwrap();
    let stops: Vec<u64> = bed.tasks("qmshutdown").iter().map(|(upid, _)| ticks(upid)).collect();
    let first = *stops.iter().min().unwrap();
    let starts: Vec<u64> =
        bed.tasks("qmstart").iter().map(|(upid, _)| ticks(upid)).filter(|at| *at > first).collect();
    let down = |now: u64| {
        stops.iter().filter(|at| **at <= now).count()
            - starts.iter().filter(|at| **at <= now).count()
    };
    (stops.iter().map(|at| down(*at)).max().unwrap(), down(starts.iter().min().unwrap() - 1))
}
