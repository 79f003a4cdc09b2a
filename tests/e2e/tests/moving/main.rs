//! Moves, drains, lost nodes, and the rules that hold through them.
#![cfg(test)]

mod drains;
mod ha;
mod killed;
mod lost;
mod moves;
mod replicas;

use drover_e2e::{Bed, Ran, eventually};

fn fleet(groups: &str) -> String {
    format!(
        "version: 1\nfleet: lab\ndefaults: {{template: 900, clone: full}}\ngroups:\n  {groups}\n"
    )
}

fn drover(bed: &Bed, line: &str) -> Ran {
    bed.drover(&Vec::from_iter(line.split(' ')))
}

/// The node and the label of one of a VM's disks.
fn found(bed: &Bed, vmid: u32, key: &str) -> String {
    let guest = bed.guest(vmid);
    let (storage, head) = (
        guest.volume(key).split(':').next().unwrap(),
        bed.disk_head(&guest.node, guest.volume(key)).unwrap(),
    );
    let label = String::from_utf8_lossy(head.split(|byte| *byte == 0).next().unwrap()).into_owned();
    format!("{} {storage} {label}", guest.node)
}

fn label(bed: &Bed, vmid: u32, key: &str, text: &str) {
    let guest = bed.guest(vmid);
    bed.write_to_volume(&guest.node, guest.volume(key), text.as_bytes());
}

#[track_caller]
fn assert_tidy(bed: &Bed) {
    assert_eq!((bed.leftovers(), bed.strays()), (Vec::new(), Vec::new()));
}

/// Gives the command, and returns the pid of the worker that has then reached the point.
fn pause(bed: &Bed, verb: &str, point: &str, command: &str) -> u32 {
    let arrival = bed.fault(&["pause", verb, point]).stdout;
    drover(bed, &format!("{command} --yes --detach")).ok();
    let read =
        || serde_json::from_slice::<serde_json::Value>(&std::fs::read(arrival.trim()).ok()?).ok();
    eventually(point, read)["worker"].as_u64().unwrap_or_default().try_into().unwrap()
}
