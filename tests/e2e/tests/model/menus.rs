//! What sequences are drawn from, with the weight of each entry.

use crate::step::Verb;

/// Weights, and lines in which each `{…}` is drawn in turn.
pub type Menu = &'static [(usize, &'static str)];

pub const OPENINGS: Menu = &[
    (3, "add-disk logs {switch}"),
    (4, "count 2"),
    (4, "source {bootable}"),
    (4, "hotplug off"),
    (1, "spread on"),
    (1, "storage nfs"),
    (1, "linked on"),
    (4, "hooks on"),
];

pub const EDITS: Menu = &[
    (12, "add-disk {name} {switch}"),
    (14, "drop-disk {name}"),
    (4, "grow-disk {name}"),
    (24, "keep {name} on"),
    (4, "keep {name} off"),
    (1, "grow-system"),
    (3, "protect on"),
    (30, "protect off"),
    (6, "source {bootable}"),
    (1, "storage {storage}"),
    (1, "linked {switch}"),
    (2, "cores {number}"),
    (6, "start {switch}"),
    (3, "count {number}"),
    (2, "tag {number}"),
    (2, "hotplug {switch}"),
    (10, "bad-probe off"),
    (1, "hooks {switch}"),
    (1, "expires {switch}"),
    (1, "scaled {switch}"),
    (2, "undo"),
];

/// Edits whose canary fails.
pub const DOOMED: Menu = &[
    (3, "edit source broken"),
    (1, "edit source broken-image"),
    (2, "edit bad-probe on; edit source {bootable}"),
    (2, "edit bad-probe on; edit cores {number}"),
];

pub const CHORES: Menu = &[
    (8, "add {slot}"),
    (2, "add {slot} {name}"),
    (3, "detach {disk}"),
    (2, "attach {slot}"),
    (3, "reslot {disk} {slot}"),
    (2, "erase {disk}"),
    (4, "remake {disk}"),
    (3, "restorage {disk} {switch}"),
    (2, "give {disk} 0"),
    (2, "give {disk} {number}"),
    (3, "lend {disk}"),
    (1, "reclaim"),
    (2, "borrow {slot} {storage}"),
    (3, "substitute {disk} {storage}"),
    (3, "migrate"),
    (3, "snapshot"),
    (1, "rollback"),
    (1, "unsnapshot"),
    (1, "stop"),
    (1, "start"),
    (1, "destroy"),
];

pub const DISKS: Menu =
    &[(4, "boot"), (7, "{held}"), (2, "other"), (1, "efi"), (1, "tpm"), (2, "unused")];

pub const SLOTS: Menu = &[
    (1, "scsi0"),
    (2, "scsi1"),
    (2, "scsi2"),
    (2, "scsi3"),
    (1, "virtio0"),
    (2, "efidisk0"),
    (3, "tpmstate0"),
];

pub const VERBS: &[(usize, Verb)] = &[
    (2, Verb::Apply),
    (5, Verb::Destroy),
    (7, Verb::Replace),
    (1, Verb::Retry),
    (1, Verb::Start),
    (2, Verb::Stop),
    (3, Verb::Restart),
    (3, Verb::Roll),
    (1, Verb::Release),
    (1, Verb::Prune),
    (1, Verb::Doctor),
];

/// What an operator does next, when work has failed or been cut short.
pub const SEQUELS: Menu = &[
    (5, "drover retry {allow}"),
    (2, "drover apply {allow}"),
    (1, "{edit}; drover apply {allow} --vm {vm}"),
    (5, "edit undo; drover apply {allow}"),
    (5, "{edit}; drover apply {allow}"),
    (3, "drover destroy {allow} {target}; drover apply {allow}"),
    (3, "drover replace {allow} {target}"),
    (3, "drover stop yes; drover start yes"),
    (3, "drover restart yes {target}"),
    (1, "drover release yes {target}; drover apply {allow}"),
    (1, "drover doctor yes"),
    (1, "drover prune yes"),
];

/// Commands that erase disks or write to them.
pub const STRAINS: Menu = &[
    (4, "drover replace {enough} {target}"),
    (2, "drover restart yes {target}"),
    (3, "edit source {bootable}; drover apply {enough}"),
    (3, "drover destroy {allow} {target}; drover apply {allow}"),
    (2, "edit drop-disk {held}; drover apply {enough}"),
    (2, "edit grow-disk {held}; drover apply yes"),
    (1, "edit grow-system; drover apply yes"),
];

/// What comes between a VM's expiry being set and its time being up.
pub const MEANWHILE: Menu = &[
    (2, ""),
    (4, "admin {vm} {chore}"),
    (2, "drover extend yes {target}"),
    (2, "backup; drover extend yes; restore"),
    (2, "drover replace {enough} {target}"),
    (3, "{edit}; drover apply {allow}"),
    (1, "edit protect on; drover apply {allow}"),
    (1, "edit expires off; drover apply yes"),
    (1, "lose-journal {loss}; resume"),
    (1, "drover move {allow} --storage {storage}"),
];

pub const SCALES: Menu = &[
    (3, "drover scale {allow} --size {number}"),
    (3, "drover scale yes --size 3; drover scale {allow} --size 2 --vm {number}"),
    (
        2,
        "drover scale yes --size 2; drover scale {enough} --until destroy:{edge}; drover cancel yes; resume",
    ),
];

pub const POINTS_OF_A_RESTART: Menu = &[(1, "shutdown:{edge}"), (1, "start:{edge}")];

pub const INTERRUPTIONS: Menu = &[
    (12, "drover cancel yes"),
    (2, "kill agent"),
    (2, "kill qm"),
    (1, "kill worker"),
    (4, "kill power"),
    (1, "kill node; drover lost {enough}"),
    (1, "kill coordinator"),
    (4, "lose-journal {loss}"),
    (2, "backup"),
    (2, "restore"),
    (4, "admin {vm} {chore}"),
    (1, "drover destroy {allow}"),
];

pub const POINTS_OF_A_CHANGE: Menu = &[
    (4, "set:begin"),
    (1, "set:allocated"),
    (4, "set:end"),
    (3, "set:{edge} --nth {later}"),
    (1, "resize:stub"),
    (2, "shutdown:{edge}"),
    (1, "start:{edge}"),
];

pub const POINTS_OF_A_REPLACE: Menu = &[
    (1, "clone:{edge}"),
    (1, "clone:allocated"),
    (2, "shutdown:{edge}"),
    (2, "set:{edge}"),
    (4, "set:{edge} --nth {later}"),
    (2, "move:{edge}"),
    (2, "move:stub"),
    (2, "move:freed"),
    (3, "start:{edge}"),
    (1, "destroy:begin"),
];

pub const POINTS_OF_A_DESTROY: Menu =
    &[(2, "stop:{edge}"), (2, "destroy:begin"), (3, "destroy:freed"), (1, "destroy:emptied")];

pub const MOVES: Menu = &[
    (3, "move {allow} {target}"),
    (3, "move {allow} {target} --storage {storage}"),
    (3, "drain {allow}"),
    (1, "rebalance {allow}"),
];

pub const POINTS_OF_A_MIGRATION: Menu = &[
    (1, "migrate:{edge}"),
    (1, "migrate:stub"),
    (1, "migrate:started"),
    (1, "migrate:memory"),
    (1, "migrate:switched"),
    (2, "migrate:rewritten"),
    (2, "migrate:moved"),
    (1, "migrate:resumed"),
    (1, "migrate:freed"),
];

pub const POINTS_OF_A_DISK_MOVE: Menu =
    &[(1, "move:{edge}"), (1, "move:allocated"), (2, "move:stub"), (2, "move:freed")];

pub const FAILURES: Menu =
    &[(3, "start:begin"), (3, "set:begin"), (1, "set:end"), (1, "move:stub"), (1, "destroy:freed")];

#[derive(Clone, Copy)]
pub enum Episode {
    Change,
    FailedCanary,
    Command,
    Chores,
    OldBackup,
    LostJournal,
    Move,
    LostNode,
    Expiry,
    Scaling,
}

pub const EPISODES: &[(usize, Episode)] = &[
    (7, Episode::Change),
    (3, Episode::FailedCanary),
    (4, Episode::Command),
    (5, Episode::Chores),
    (3, Episode::OldBackup),
    (1, Episode::LostJournal),
    (5, Episode::Move),
    (2, Episode::LostNode),
    (4, Episode::Expiry),
    (3, Episode::Scaling),
];
