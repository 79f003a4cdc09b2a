//! `Migrate` and `Template`: sending a clone to its node, and converting a guest into a template.

use drover_proto::pb::disk::Kind;

use super::moves::migration_footprint;
use super::{Action, Decision, Need, Seen};
use crate::driver::Guest;
use crate::pve::drive::{Drive, total_bytes};
use crate::pve::storage::{Storage, find};
use crate::pve::{Call, Config};
use crate::queue::Weight;

pub fn migrate(guest: &Guest, seen: &Seen) -> Decision {
    let (spec, vmid, config) = (&guest.order.spec, guest.vmid(), seen.config);
    if spec.node == *guest.node {
        return Ok(Need::Done);
    }
    let to = spec.from_template().map(|it| it.migrate_storage.as_str()).filter(|id| !id.is_empty());
    let footprint = migration_footprint(guest, config, &seen.storages()?, &spec.node, to);
    let total_bytes = total_bytes(config.drives().iter().filter(|drive| drive.kind().is_some()));
    let call = Call::migrate(vmid, &spec.node, to);
    let action = Action::on(config, call, format!("sending it to {}", spec.node));
    Action { weight: Weight::Copy, total_bytes, footprint, ..action }.needed()
}

pub fn convert(guest: &Guest, seen: &Seen) -> Decision {
    let config = seen.config;
    if config.is_template() && has_renamed_disks(config, &seen.storages()?) {
        return Ok(Need::Done);
    }
    // A disk that was renamed but not yet written to the config would be left behind.
    let action = Action::on(config, Call::template(guest.vmid()), "making it a template");
    action.allocating(config.drives().iter().filter_map(Drive::storage)).needed()
}

/// `qm template` sets the flag first, and exits 0 even if it then fails to rename a disk to `base-…`.
pub fn has_renamed_disks(config: &Config, storages: &[Storage]) -> bool {
    let renames = |id| find(storages, id).is_some_and(Storage::has_linked_clones);
    let drives = config.drives();
    let mut disks = drives.iter().filter(|it| matches!(it.kind(), Some(Kind::Data | Kind::Efi)));
    disks.all(|disk| disk.is_base() || !renames(disk.storage()))
}
