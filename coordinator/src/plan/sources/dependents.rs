//! What still needs a base, replica or preset, and so keeps it from being pruned.

use std::collections::BTreeSet;

use drover_proto::pb;

use crate::plan::cluster::{UnreadGuests, cluster_guests, describe_guest, volumes_in};
use crate::plan::model::{Inventories, has_ended, target_of};
use crate::store::{EndState, GuestRecord, Records, Role};

/// What needs a base or replica: VMs yet to be cloned from it, and its linked clones.
/// Whatever could not be read is listed too, since it may be either.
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
        if !has_ended(record, EndState::Gone) && (!copied || has_ended(record, EndState::Missing)) {
            users.insert(target_of(record));
            known.insert(record.vmid.get());
        }
    }
    // A queued replace will clone it, and one that can still be reverted has disks from it.
    for record in records.guests.values().filter(|record| !has_ended(record, EndState::Gone)) {
        let names_it =
            |it: &pb::FromTemplate| it.uid == *source.uid || it.preset_uid == *source.uid;
        if record.recipes().skip(1).filter_map(pb::Recipe::from_template).any(names_it) {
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
    // On LVM-thin, only the description that it has inherited gives such a clone away.
    let storages = inventories.get(&source.driver_id()).into_iter().flat_map(|it| &it.storages);
    let thin: Vec<&str> = (storages.clone())
        .filter(|storage| storage.r#type == "lvmthin")
        .filter(|storage| source.promise.disks.contains_key(storage.id.as_str()))
        .map(|storage| storage.id.as_str())
        .collect();
    let is_thin_clone = |guest: &pb::Guest| {
        guest.cloned_from == *source.uid
            && guest.node == source.node()
            && guest.disks.iter().any(|disk| thin.contains(&disk.storage.as_str()))
    };
    for guest in cluster_guests(source, inventories) {
        let is_user = volumes_in(guest).any(|volume| is_clone(volume)) || is_thin_clone(guest);
        if is_user && known.insert(guest.vmid) {
            users.insert(describe_guest(guest));
        }
    }
    for volume in storages.flat_map(|storage| &storage.volumes) {
        if is_clone(&volume.id) && known.insert(volume.vmid) {
            users.insert(format!("volume {}", volume.id));
        }
    }
    users.extend(possible_users(source, inventories));
    users.into_iter().collect()
}

/// Where linked clones of it may be without showing in the inventories.
fn possible_users(source: &GuestRecord, inventories: &Inventories) -> Vec<String> {
    let node = &source.driver;
    let inventory = match inventories.get(&source.driver_id()) {
        None => return vec![format!("perhaps guests on {node}, which is disconnected")],
        Some(it) if !it.quorate => {
            return vec![format!("perhaps guests that {node} cannot see without quorum")];
        }
        Some(it) => it,
    };
    let unread = UnreadGuests::of(&source.cluster, inventories);
    let holds_it = |storage: &&pb::Storage| {
        storage.linked_clones && source.promise.disks.contains_key(storage.id.as_str())
    };
    let possible_user = |storage: &pb::Storage| {
        if storage.trouble.is_empty() {
            let who = unread.with_access_to(storage, source.node())?;
            Some(format!("perhaps {who}, which no node could describe"))
        } else {
            Some(format!("perhaps volumes on {}, which could not be listed", storage.id))
        }
    };
    inventory.storages.iter().filter(holds_it).filter_map(possible_user).collect()
}
