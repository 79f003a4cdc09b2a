//! What the operator does while things crash.

use drover_e2e::Site;

pub struct Story {
    pub name: &'static str,
    pub nodes: u8,
    pub prepare: fn(&mut Site),
    pub acts: Vec<Act>,
}

/// One command, and the work that follows from it.
#[derive(Default)]
pub struct Act {
    pub name: &'static str,
    /// The one group of `fleet.yaml`.
    pub group: String,
    pub command: &'static str,
    /// The steps and verbs to crash in; all if empty. Others are left to another story.
    pub focus: &'static [&'static str],
    /// A worker is killed here first, so that there is a rollback to crash in.
    pub mishap: Option<&'static str>,
    /// A fault of the sandbox that makes the VM end `Failed`.
    pub doom: &'static [&'static str],
}

const APPLY: &str = "apply fleet.yaml";

fn build(group: &str, focus: &'static [&'static str]) -> Act {
    Act { name: "build", group: group.into(), command: APPLY, focus, ..Act::default() }
}

fn destroy(focus: &'static [&'static str]) -> Act {
    Act { name: "destroy", command: "destroy f --allow delete-data", focus, ..Act::default() }
}

const FULL: &str = "image: ./a.qcow2, storage: local-lvm, disk: 2G, pool: lab, \
    data_disks: [{name: data, size: 1G, keep: true}], cloud_init: {user: ops, packages: [htop]}";

pub fn all() -> Vec<Story> {
    let roll_back = |mishap, act| Act { mishap: Some(mishap), ..act };
    vec![
        Story {
            name: "image",
            nodes: 1,
            prepare: |_| {},
            acts: vec![build(FULL, &[]), destroy(&[])],
        },
        Story {
            name: "replica",
            nodes: 2,
            prepare: |site| site.template(9000, "local-lvm", &[]),
            acts: vec![build("template: golden, nodes: [pve2]", &["clone", "migrate", "template"])],
        },
        Story {
            name: "shared",
            nodes: 2,
            prepare: |site| site.template(9000, "nfs", &[]),
            acts: vec![
                build("template: golden, nodes: [pve2], ha: true", &["clone", "ha", "add"]),
                destroy(&["leave-ha", "remove", "destroy"]),
            ],
        },
        Story {
            name: "undo-import",
            nodes: 1,
            prepare: |_| {},
            acts: vec![roll_back(
                "create:copying#1",
                build("image: ./a.qcow2, storage: local-zfs", &["free", "destroy"]),
            )],
        },
        Story {
            name: "undo-clone",
            nodes: 1,
            prepare: |site| {
                site.template(9000, "local", &["--scsi1", "local:1", "--protection", "1"])
            },
            acts: vec![roll_back(
                "clone:allocated#2",
                build("template: golden, clone: full", &["set", "free", "destroy"]),
            )],
        },
    ]
}
