//! What still needs a base, replica or preset, and so keeps it from being pruned.

use std::collections::BTreeSet;

use drover_proto::pb;
use drover_proto::pb::report::State;

use super::Inventories;
use super::unseen::Unseen;
use super::view::{describe_guest, of_cluster, target_of};
use crate::store::{GuestRecord, Records, Role};

/// What needs a base or replica: VMs yet to be cloned from it, and its linked clones.
/// What could not be seen is listed too, since it may be either.
pub fn users_of(source: &GuestRecord, records: &Records, inventories: &Inventories) -> Vec<String> {
    let mut users = BTreeSet::new();
    let mut known = BTreeSet::from([source.vmid.get()]);
    // LVM-thin records no parent, so lineage comes from the records first.
    let descends =
        |r: &&GuestRecord| [r.source_uid(), r.preset_uid()].contains(&Some(source.uid.as_str()));
    for record in records.guests.values().filter(descends) {
        // A preset goes with its base, unless something needs it in turn.
        if matches!(record.role, Role::Preset { .. }) {
            users.extend(users_of(record, records, inventories));
            known.insert(record.vmid.get());
            continue;
        }
        let copied = record.was_made() && record.recipe.from_template().is_some_and(|o| o.full);
        if record.state() != State::Gone && (!copied || record.state() == State::Missing) {
            users.insert(target_of(record));
            known.insert(record.vmid.get());
        }
    }
    // A replace that waits will clone it, and one that may be undone still has disks from it.
    for record in records.guests.values().filter(|record| record.state() != State::Gone) {
        let mut origins = record.recipes().skip(1).filter_map(pb::Recipe::from_template);
        if origins
            .any(|origin| [&origin.uid, &origin.preset_uid].iter().any(|uid| **uid == *source.uid))
        {
            users.insert(target_of(record));
            known.insert(record.vmid.get());
        }
    }
    // Clones made by hand name their base in the volume id.
    let base = format!("base-{}-", source.vmid);
    let is_clone = |volume: &str| {
        let parents = volume.rsplit_once('/').map_or("", |(parents, _)| parents);
        parents.split([':', '/']).any(|part| part.starts_with(&base))
    };
    // On LVM-thin, all that tells one is the description it has inherited.
    let held = inventories.get(&source.driver_id()).into_iter().flat_map(|i| &i.storages);
    let thin: Vec<&str> = held
        .filter(|storage| storage.r#type == "lvmthin")
        .filter(|storage| source.promise.disks.contains_key(storage.id.as_str()))
        .map(|storage| storage.id.as_str())
        .collect();
    let is_thin_clone = |guest: &pb::Guest| {
        guest.cloned_from == *source.uid
            && guest.node == source.node()
            && guest.disks.iter().any(|disk| thin.contains(&disk.storage.as_str()))
    };
    let guests = of_cluster(source, inventories).flat_map(|inventory| &inventory.guests);
    for guest in guests {
        let mut volumes = guest.volumes.iter().chain(guest.disks.iter().map(|disk| &disk.volume));
        if (volumes.any(|volume| is_clone(volume)) || is_thin_clone(guest))
            && known.insert(guest.vmid)
        {
            users.insert(describe_guest(guest));
        }
    }
    let storages = inventories.get(&source.driver_id()).into_iter().flat_map(|i| &i.storages);
    for volume in storages.flat_map(|storage| &storage.volumes) {
        if is_clone(&volume.id) && known.insert(volume.vmid) {
            users.insert(format!("volume {}", volume.id));
        }
    }
    users.extend(doubts(source, inventories));
    users.into_iter().collect()
}

/// Where linked clones of it may be without showing in the inventories.
fn doubts(source: &GuestRecord, inventories: &Inventories) -> Vec<String> {
    let node = &source.driver;
    let inventory = match inventories.get(&source.driver_id()) {
        None => return vec![format!("perhaps guests on {node}, which is silent")],
        Some(it) if !it.quorate => {
            return vec![format!("perhaps guests that {node} cannot see without quorum")];
        }
        Some(it) => it,
    };
    let unseen = Unseen::of(&source.cluster, inventories);
    let holds_it = |storage: &&pb::Storage| {
        storage.linked_clones && source.promise.disks.contains_key(storage.id.as_str())
    };
    let doubt = |storage: &pb::Storage| {
        if storage.trouble.is_empty() {
            let who = unseen.with_access_to(storage, source.node())?;
            Some(format!("perhaps {who}, which no node could describe"))
        } else {
            Some(format!("perhaps volumes on {}, which could not be listed", storage.id))
        }
    };
    inventory.storages.iter().filter(holds_it).filter_map(doubt).collect()
}
