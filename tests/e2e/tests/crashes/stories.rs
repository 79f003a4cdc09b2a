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
    /// Crash only where a point is first passed: many guests pass it, and the first is the one meant.
    pub first_only: bool,
    /// A worker is killed here first, so that there is a rollback to crash in.
    pub mishap: Option<&'static str>,
    /// A fault of the sandbox that makes the VM end `Failed`.
    pub doom: &'static [&'static str],
    /// What an administrator has `qm` do on `pve1` beforehand.
    pub by_hand: &'static [&'static str],
    /// A node that is down for the act, and then boots again.
    pub dead: Option<&'static str>,
    /// For work that no phase shows: what is so once it has ended.
    pub ends_with: Option<fn(&Site) -> bool>,
}

/// An act that only sets the scene.
const NO_CRASH: &[&str] = &["nothing"];

const FULL: &str = "image: ./a.qcow2, storage: local-lvm, disk: 2G, pool: lab, cores: 2, \
    data_disks: [{name: data, size: 1G, keep: true}], cloud_init: {user: ops, packages: [htop]}";
/// On files, where a linked clone's volume names its base.
const FILES: &str = "image: ./a.qcow2, storage: local, data_disks: [{name: data, size: 1G, \
    storage: local-lvm, keep: true}]";

const GUARDED: &str = "image: ./a.qcow2, storage: local-zfs, replicate: true, \
     firewall: {rules: [{allow: in, proto: tcp, port: 22}]}";

#[rustfmt::skip]
const SWAP: &[&str] = &[
    "clone", "shutdown", "restore", "detach", "move", "fit", "configure", "set", "start", "ready",
    "discard", "destroy",
];

const APPLY: &str = "apply fleet.yaml --allow restart,replace,delete,delete-snapshots";

#[rustfmt::skip]
const MOVE: &[&str] = &["move-vm", "migrate", "snippets", "start", "ready"];
#[rustfmt::skip]
const BAKE: &[&str] = &[
    "clone", "snippets", "configure", "set", "grow", "resize", "start", "bake", "export", "stop", "destroy",
];
const PRESET: &[&str] = &["clone", "configure", "set", "grow", "resize", "template"];

fn run(name: &'static str, command: &'static str, focus: &'static [&'static str]) -> Act {
    Act { name, command, focus, ..Act::default() }
}

fn apply(name: &'static str, group: &str, focus: &'static [&'static str]) -> Act {
    Act { group: group.into(), ..run(name, APPLY, focus) }
}

fn destroy(focus: &'static [&'static str]) -> Act {
    run("destroy", "destroy f --allow delete-data", focus)
}

pub fn all() -> Vec<Story> {
    let roll_back = |mishap, act| Act { mishap: Some(mishap), ..act };
    let larger = FULL
        .replace("cores: 2", "cores: 4")
        .replace("keep: true}", "keep: true}, {name: logs, size: 1G}")
        .replace("size: 1G, keep", "size: 2G, keep");
    let smaller = larger.replace(", {name: logs, size: 1G}", "");
    let renewed = |group: &str| group.replace("a.qcow2", "b.qcow2");
    let alike = |count: u32| {
        format!("image: ./a.qcow2, storage: local, disk: 2G, start: false, count: {count}")
    };
    let scaled = |expires: &str| {
        format!(
            "template: golden, count: {{min: 1, max: 2}}, expires: {expires}, hooks: {{before_stop: pass, after_ready: pass}}"
        )
    };
    let on_shared = |system: &str| {
        format!(
            "template: golden, clone: full, storage: {system}, cloud_init: {{user: ops}}, nodes: [pve2, pve3], data_disks: [{{name: data, size: 1G, storage: nfs, keep: true}}]"
        )
    };
    vec![
        Story {
            name: "image",
            nodes: 1,
            prepare: |_| {},
            acts: vec![
                apply("build", FULL, &[]),
                apply("update", &larger, &[]),
                apply("replace", &renewed(&larger), SWAP),
                destroy(&[]),
            ],
        },
        Story {
            name: "files",
            nodes: 1,
            prepare: |_| {},
            acts: vec![
                apply("build", FILES, NO_CRASH),
                Act {
                    doom: &["fail", "start", "start failed: QEMU exited with code 1"],
                    ..apply("fail", &renewed(FILES), NO_CRASH)
                },
                apply("revert", FILES, &["restore", "set", "start"]),
                apply("replace", &renewed(FILES), &["move"]),
            ],
        },
        Story {
            name: "erase",
            nodes: 1,
            prepare: |_| {},
            acts: vec![
                apply("build", &larger, NO_CRASH),
                apply("remove", &smaller, &["configure", "set", "discard", "record"]),
                Act {
                    by_hand: &["snapshot", "701", "before"],
                    ..apply("replace", &renewed(&smaller), &["delete-snapshots", "delsnapshot"])
                },
            ],
        },
        Story {
            name: "replica",
            nodes: 2,
            prepare: |site| site.template(9000, "local-lvm", &[]),
            acts: vec![apply(
                "build",
                "template: golden, nodes: [pve2]",
                &["clone", "migrate", "template"],
            )],
        },
        Story {
            name: "shared",
            nodes: 2,
            prepare: |site| site.template(9000, "nfs", &[]),
            acts: vec![
                apply(
                    "build",
                    "template: golden, nodes: [pve2], ha: true",
                    &["clone", "ha", "add"],
                ),
                run("stop", "stop f", &["shutdown"]),
                run("start", "start f", NO_CRASH),
                destroy(&["leave-ha", "remove", "destroy"]),
            ],
        },
        Story {
            name: "moves",
            nodes: 2,
            prepare: |_| {},
            acts: vec![
                apply("build", FULL, NO_CRASH),
                run("drain", "node drain pve2", MOVE),
                run("return", "node uncordon pve2 --return", NO_CRASH),
                run("storage", "move f --storage thick", &["move-disk", "move"]),
                run("stop", "stop f", NO_CRASH),
                run("stopped", "move f --node pve1 --storage local-lvm", &["migrate"]),
            ],
        },
        Story {
            name: "rules",
            nodes: 2,
            prepare: |site| site.template(9000, "nfs", &[]),
            acts: vec![
                apply("build", "template: golden, nodes: [pve2], ha: {rules: true}", &["ha-rules"]),
                apply(
                    "widen",
                    "template: golden, nodes: [pve1, pve2], ha: {rules: true}",
                    &["ha-rules"],
                ),
                destroy(&["ha-rules"]),
            ],
        },
        Story {
            name: "guarded",
            nodes: 2,
            prepare: |site| {
                std::fs::write(
                    site.on("pve1", "etc/pve/firewall/cluster.fw"),
                    "[OPTIONS]\nenable: 1\n",
                )
                .unwrap();
            },
            acts: vec![
                apply("build", GUARDED, &["firewall", "replicate", "create-local-job"]),
                destroy(&["replicate", "delete", "run"]),
            ],
        },
        Story {
            name: "running",
            nodes: 1,
            prepare: |site| {
                site.template(9000, "nfs", &[]);
                site.without_coordinator(|| {
                    site.add_settings("[hooks.pass]\ncommand = ['/bin/true']\nfleets = ['f']")
                });
            },
            acts: vec![
                apply("build", &scaled("1h"), NO_CRASH),
                Act {
                    ends_with: Some(|site| site.guest(701).text.contains("serial\"%3A1")),
                    ..run("extend", "extend f 1h", &["set"])
                },
                run("restart", "restart f", &["shutdown", "start", "ready"]),
                run("grow", "scale f/vm 2", &["clone"]),
                run("shrink", "scale f/vm 1 --remove vm-1 --allow delete", &["destroy"]),
                run("replace", "replace f --rolling", &["shutdown"]),
                Act {
                    ends_with: Some(|site| site.status().is_empty()),
                    ..apply("expire", &scaled("1s"), &["stop", "destroy"])
                },
            ],
        },
        Story {
            name: "lost",
            nodes: 3,
            prepare: |site| site.template(9000, "nfs", &[]),
            acts: vec![
                apply("build", &on_shared("nfs"), NO_CRASH),
                Act {
                    dead: Some("pve2"),
                    ..run("move", "node lost pve2 --powered-off", &["claim", "start"])
                },
            ],
        },
        Story {
            name: "lost-disks",
            nodes: 3,
            prepare: |site| site.template(9000, "nfs", &[]),
            acts: vec![
                apply("build", &on_shared("local-lvm"), NO_CRASH),
                Act {
                    dead: Some("pve2"),
                    ..run(
                        "rebuild",
                        "node lost pve2 --powered-off --allow replace",
                        &["claim", "move", "cloud-init"],
                    )
                },
            ],
        },
        Story {
            name: "foreign",
            nodes: 1,
            prepare: |site| {
                _ = site
                    .qm("pve1", &["create", "750", "--name", "old", "--scsi0", "local-lvm:1"])
                    .ok()
            },
            acts: vec![
                run("adopt", "adopt --fleet f --vmid 750", &[]),
                run("release", "release f", &[]),
            ],
        },
        Story {
            name: "preset",
            nodes: 1,
            prepare: |_| {},
            acts: vec![
                apply("base", &alike(1), NO_CRASH),
                // Sixteen new VMs earn a preset, and wait for it.
                Act { first_only: true, ..apply("make", &alike(17), PRESET) },
                apply("clone", &alike(18), &[]),
            ],
        },
        Story {
            name: "bake",
            nodes: 1,
            prepare: |_| {},
            // The baking VM is the first to pass each point.
            acts: vec![Act {
                first_only: true,
                ..apply("build", "image: baked, storage: local-lvm", BAKE)
            }],
        },
        Story {
            name: "undo-import",
            nodes: 1,
            prepare: |_| {},
            acts: vec![roll_back(
                "create:copying#1",
                apply("build", "image: ./a.qcow2, storage: local-zfs", &["free", "destroy"]),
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
                apply("build", "template: golden, clone: full", &["set", "free", "destroy"]),
            )],
        },
    ]
}
