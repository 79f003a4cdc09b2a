//! The `qm` stand-in.

mod clone;
mod create;
mod destroy;
mod disk;
mod drive_options;
mod drives;
mod hotplug;
pub mod incoming;
mod migrate;
mod move_disk;
mod needs;
mod pending;
mod power;
mod query;
mod set;
mod settings;
mod snapshot;
mod template;

use anyhow::Result;

use crate::node::Node;
use crate::pve::args::{self, Verb};
use crate::pve::formats::{
    CONFIG_ID, DNS_NAME, IMAGE_FORMAT, NODE, POOL, STORAGE, VMID, is_config_id,
};
use crate::pve::options;
use crate::pve::schema::Kind::{Bool, List, OneOf, Pattern, Text};
use crate::pve::schema::{Field, Kind, TEXT, at_least};
use crate::units::parse_size;

const VM: Field = ("vmid", VMID);
const SKIPLOCK: Field = ("skiplock", Bool);
const TIMEOUT: Field = ("timeout", at_least(0));
const MIGRATED_FROM: Field = ("migratedfrom", NODE);
const BWLIMIT: Field = ("bwlimit", at_least(0));
const DIGEST: Field = ("digest", Text(40));
const SNAPSHOT: Field = ("snapname", CONFIG_ID);
const KEYS: Kind = List(is_config_id, "invalid configuration ID '{}'");
const ANY_DRIVE: Kind = Pattern(|key| options::is_drive(key) || options::is_unused(key));
const NEW_SIZE: Kind = Pattern(|size| parse_size(size.strip_prefix('+').unwrap_or(size)).is_some());

#[rustfmt::skip]
pub const VERBS: &[Verb] = &[
    Verb::plain(&["create"], &[VM], &[BWLIMIT, ("pool", POOL), ("start", Bool)], create::run)
        .in_task().with_vm_options(),
    Verb::plain(&["clone"], &[VM, ("newid", VMID)], &[BWLIMIT, ("description", TEXT), ("format", IMAGE_FORMAT),
        ("full", Bool), ("name", DNS_NAME), ("pool", POOL), ("snapname", CONFIG_ID), ("storage", STORAGE),
        ("target", NODE)], clone::run).in_task(),
    Verb::plain(&["set"], &[VM], &[DIGEST, SKIPLOCK, ("delete", KEYS), ("force", Bool), ("revert", KEYS)], set::run)
        .with_vm_options(),
    Verb::plain(&["disk resize", "resize"], &[VM, ("disk", Pattern(options::is_drive)), ("size", NEW_SIZE)],
        &[DIGEST, SKIPLOCK], disk::resize).in_task(),
    Verb::plain(&["disk move", "move-disk", "move_disk"], &[VM, ("disk", ANY_DRIVE)], &[BWLIMIT, DIGEST,
        ("delete", Bool), ("format", IMAGE_FORMAT), ("storage", STORAGE), ("target-digest", Text(40)),
        ("target-disk", ANY_DRIVE), ("target-vmid", VMID)], move_disk::run).in_task().then_maybe("storage"),
    Verb::plain(&["disk import", "importdisk"], &[VM, ("source", TEXT), ("storage", STORAGE)],
        &[("format", IMAGE_FORMAT)], disk::import),
    Verb::plain(&["disk rescan", "rescan"], &[], &[VM], disk::rescan),
    Verb::plain(&["template"], &[VM], &[("disk", Pattern(options::is_drive))], template::run).in_task(),
    Verb::plain(&["snapshot"], &[VM, SNAPSHOT], &[("description", TEXT), ("vmstate", Bool)], snapshot::create).in_task(),
    Verb::plain(&["delsnapshot"], &[VM, SNAPSHOT], &[("force", Bool)], snapshot::delete).in_task(),
    Verb::plain(&["rollback"], &[VM, SNAPSHOT], &[("start", Bool)], snapshot::roll_back).in_task(),
    Verb::plain(&["listsnapshot"], &[VM], &[], snapshot::list),
    Verb::plain(&["start"], &[VM], &[SKIPLOCK, TIMEOUT, MIGRATED_FROM, ("stateuri", TEXT), ("targetstorage", TEXT)],
        power::start).in_task(),
    Verb::plain(&["resume"], &[VM], &[SKIPLOCK, ("nocheck", Bool)], incoming::resume).in_task(),
    Verb::plain(&["stop"], &[VM], &[SKIPLOCK, TIMEOUT, MIGRATED_FROM, ("keepActive", Bool), ("overrule-shutdown", Bool)],
        power::stop).in_task(),
    Verb::plain(&["shutdown"], &[VM], &[SKIPLOCK, TIMEOUT, ("forceStop", Bool), ("keepActive", Bool)],
        power::shutdown).in_task(),
    Verb::plain(&["reboot"], &[VM], &[TIMEOUT], power::reboot).in_task(),
    Verb::plain(&["destroy"], &[VM], &[SKIPLOCK, ("destroy-unreferenced-disks", Bool), ("purge", Bool)],
        destroy::run).in_task(),
    Verb::plain(&["migrate"], &[VM, ("target", NODE)], &[BWLIMIT, ("force", Bool), ("online", Bool),
        ("migration_type", OneOf("secure insecure")), ("targetstorage", TEXT), ("with-local-disks", Bool)],
        migrate::run).in_task(),
    Verb::plain(&["nbdstop"], &[VM], &[], incoming::stop_nbd),
    Verb::plain(&["unlock"], &[VM], &[], set::unlock),
    Verb::plain(&["cloudinit update"], &[VM], &[], pending::update_cloudinit),
    Verb::plain(&["config"], &[VM], &[("current", Bool)], query::config),
    Verb::plain(&["showcmd"], &[VM], &[], needs::show_command),
    Verb::plain(&["pending"], &[VM], &[], query::pending),
    Verb::plain(&["list"], &[], &[("full", Bool)], query::list),
    Verb::plain(&["status"], &[VM], &[("verbose", Bool)], query::status),
    Verb::plain(&["guest cmd", "agent"], &[VM, ("command",
        OneOf("get-host-name info network-get-interfaces ping"))], &[], query::guest_command),
];

pub fn main(node: &Node, words: &[String]) -> Result<()> {
    args::dispatch(node, "qm", VERBS, words)
}
