//! What real clusters do that a tidy one does not: other storages, slow nodes, and VMs that move.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod causes;
mod guests;
mod migrations;
mod rollouts;
#[path = "../ownership/scene.rs"]
mod scene;
mod storages;
mod strain;

use std::io::Write;

use drover_e2e::Bed;

/// Adds a section to the cluster's `storage.cfg`.
fn add_storage(bed: &Bed, section: &str) {
    let file = std::fs::File::options().append(true).open(bed.on("pve1", "etc/pve/storage.cfg"));
    writeln!(file.unwrap(), "\n{section}").unwrap();
    for node in bed.nodes() {
        bed.sandbox("run", &[&node, "pvesm", "status"]).ok();
    }
}

/// Fleet `f` of VMs from `a.qcow2`, from VMID 700 on.
fn from_image(bed: &Bed, groups: &str) -> String {
    if !bed.path("a.qcow2").exists() {
        bed.image("a.qcow2", 64);
    }
    format!(
        "version: 1\nfleet: f\nvmids: 700-799\ndefaults: {{ image: ./a.qcow2 }}\ngroups:\n  {groups}\n"
    )
}
