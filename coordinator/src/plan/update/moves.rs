//! The move that a file asks of an existing VM: to a changed `node`, or with `on_storage_change: move` to a changed `storage`.

use std::collections::BTreeMap;

use drover_proto::pb;
use drover_proto::pb::owned_volume::Role;
use drover_proto::vm_settings::Key;

use crate::fleet::OnStorageChange;
use crate::plan::diff::{ExistingVm, value_of};
use crate::plan::model::{settings_of, target_of};
use crate::plan::moves::{Blocked, Mover, Route, StorageChange, working_node};
use crate::plan::placement::{Capacity, Load, no_room};

/// The move that the last apply asked for, if it has failed or was cancelled.
fn unfinished<'a>(existing: &'a ExistingVm) -> Option<&'a pb::Destination> {
    existing.unfinished_operation().filter(|it| it.kind() == pb::errand::Kind::Update)?.moving()
}

fn has_changed(existing: &ExistingVm, key: Key) -> bool {
    value_of(&existing.role.asked, key) != value_of(&existing.desired, key)
}

/// The node that it is to go to. A VM that someone has moved off its unchanged `node` stays, with a warning.
pub fn wanted_node<'a>(existing: &ExistingVm<'a>, host: &str) -> Option<&'a str> {
    let pin = existing.vm.node.as_ref().filter(|pin| pin.as_str() != host)?.as_str();
    (has_changed(existing, Key::Node) || unfinished(existing).is_some_and(|to| to.node == pin))
        .then_some(pin)
}

/// The storage that a data disk is to move to, or else the system disks.
pub fn wanted_storage<'a>(existing: &ExistingVm<'a>, data_disk: Option<&str>) -> Option<&'a str> {
    let spec =
        Some(&*existing.vm.spec).filter(|it| it.on_storage_change == OnStorageChange::Move)?;
    let (storage, is_new) =
        match data_disk.map(|name| spec.data_disks.iter().find(|disk| disk.name == name)) {
            Some(None) => return None,
            Some(Some(disk)) if let Some(own) = &disk.value.storage => {
                let mut held = settings_of(&existing.record.recipe).data_disks.iter();
                (own, held.any(|it| it.name == disk.name && it.storage != own.as_str()))
            }
            _ => (spec.storage.as_ref()?, has_changed(existing, Key::Storage)),
        };
    (is_new || unfinished(existing).is_some_and(|to| to.storage == storage.as_str()))
        .then_some(storage.as_str())
}

/// The config keys of the disks that are to move, by storage. A disk that drover did not make stays.
pub fn wanted_disks<'a>(existing: &ExistingVm<'a>) -> BTreeMap<&'a str, Vec<String>> {
    let mut moves: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let Some(guest) = existing.guest else { return moves };
    for disk in &guest.disks {
        let mut known = guest.holdings.iter().flat_map(|it| &it.volumes);
        let storage = match known.find(|it| it.volume == disk.volume) {
            Some(it) if it.role() == Role::System => wanted_storage(existing, None),
            Some(it) if it.role() != Role::Added && !it.stand_in => {
                wanted_storage(existing, Some(&it.name))
            }
            _ => None,
        };
        if let Some(storage) = storage.filter(|id| *id != disk.storage) {
            moves.entry(storage).or_default().push(disk.key.clone());
        }
    }
    moves
}

/// How it gets there, with the room for that reserved, and the load that goes with it.
pub fn route<'a>(
    capacity: &mut Capacity<'a>,
    existing: &ExistingVm<'a>,
    node: Option<&str>,
    mut disks: BTreeMap<&str, Vec<String>>,
    keeps_disks: bool,
) -> Result<(Route, Load), pb::Failure> {
    let (cluster, record) = (capacity.cluster, existing.record);
    let change = disks
        .pop_first()
        .map(|(storage, keys)| StorageChange { storage: storage.to_owned(), keys })
        .unwrap_or_default();
    let cannot = format!("cannot move to {}", node.unwrap_or(&change.storage));
    let mut plan = || {
        let (mover, name) = (Mover::seen(cluster, record)?, target_of(record));
        let target = working_node(cluster, node.unwrap_or(&mover.guest.node))?;
        if let Some(other) = disks.keys().next() {
            return Blocked::err(
                format!("another of its disks is to move to {other}"),
                "apply one of these changes at a time",
            );
        }
        if !keeps_disks
            || record.is_mid_swap()
            || record.open_swap().is_some()
            || !record.was_completed()
        {
            let hint = format!(
                "apply the file without this change first, or run `drover move {name}` before it"
            );
            return Blocked::err("it has yet to get its disks", hint);
        }
        if target.cordoned && node.is_some() {
            return Blocked::err(
                "that node is cordoned",
                format!("run `drover node uncordon {}`", target.name()),
            );
        }
        let route = Route::plan(capacity, &mover, target, &change)?;
        capacity.reserve(route.needs.clone()).map_err(|need| {
            Blocked::new(no_room(capacity, need, "it", target.name()).message, "make room there")
        })?;
        Ok((route, mover.load()))
    };
    plan().map_err(|blocked: Blocked| blocked.refusal(record, &cannot))
}
