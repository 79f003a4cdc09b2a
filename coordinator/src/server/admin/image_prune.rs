//! `image prune`: removes the templates and stored images that nothing uses.

use std::collections::BTreeSet;

use super::image_list::{stored_entries, template_entries};
use crate::plan;
use crate::server::agents;
use crate::server::prelude::*;

pub async fn run(coordinator: &Coordinator, request: &pb::PruneRequest) -> Result<pb::ImagesReply> {
    let images = &coordinator.images;
    let chosen = |entry: &pb::ImageEntry| {
        let is_named = request.only.iter().any(|only| [&entry.name, &entry.id].contains(&only));
        entry.used_by.is_empty() && (request.only.is_empty() || is_named)
    };
    let mut inventories = agents::inventories(coordinator).await;
    if request.dry_run {
        let mut entries = unused_templates(&coordinator.lock(), &inventories, chosen);
        let stored = stored_entries(images, &coordinator.lock().records, &entries);
        entries.extend(stored.into_iter().filter(chosen));
        return Ok(pb::ImagesReply { entries });
    }

    // Presets go first: Proxmox keeps a base while a preset is linked to it.
    let mut entries = Vec::new();
    for presets in [true, false] {
        let round = coordinator.edit(|state| {
            let mut round = unused_templates(state, &inventories, chosen);
            let record = |entry: &pb::ImageEntry| state.records.guest(&entry.id);
            round.retain(|entry| record(entry).is_some_and(|it| is_preset(it) == presets));
            let changes = round.iter().filter_map(|it| Some(removal(record(it)?, it, request)));
            state.commit(changes.collect()).map(|()| round)
        })?;
        coordinator.wait_until(|state| !round.iter().any(|it| state.is_worked_on(&it.id))).await;
        entries.extend(round);
        if presets && !entries.is_empty() {
            inventories = agents::inventories(coordinator).await;
        }
    }
    coordinator.edit(|state| {
        let (records, hint) = (&state.records, "it is removed when the agent is back");
        let away = Failure::new(Reason::TaskFailed, "its node's agent is not connected", hint);
        for entry in &mut entries {
            entry.failure =
                records.guest(&entry.id).map(|it| it.failure().unwrap_or(&away).clone());
        }
        for mut entry in stored_entries(images, records, &[]).into_iter().filter(chosen) {
            entry.failure = entry.id.parse().ok().and_then(|key| images.remove(&key).err());
            entries.push(entry);
        }
        // A URL's record stays: it holds the pin, and tells the next download from the earlier ones.
        let in_use = |image: &ImageRecord| {
            records.guests.values().any(|record| record.base_image() == Some(&image.key))
                || images.get(&image.key).is_some()
                || matches!(image.source, ImageSource::Url { checksum: Some(_), .. })
        };
        let unused = records.images.values().filter(|image| !in_use(image));
        state.commit(unused.map(|image| Change::DropImage(image.key.clone())).collect())
    })?;
    Ok(pb::ImagesReply { entries })
}

fn is_preset(record: &GuestRecord) -> bool {
    matches!(record.role, Role::Preset { .. })
}

/// Those that are `chosen`, each base with its presets.
fn unused_templates(
    state: &State,
    inventories: &Inventories,
    chosen: impl Fn(&pb::ImageEntry) -> bool,
) -> Vec<pb::ImageEntry> {
    let mut entries = template_entries(state, inventories);
    let ids = BTreeSet::from_iter(entries.iter().filter(|it| chosen(it)).map(|it| it.id.clone()));
    entries.retain_mut(|entry| {
        let Some(record) = state.records.guest(&entry.id) else { return false };
        let with_base = is_preset(record) && record.source_uid().is_some_and(|it| ids.contains(it));
        // Without its node's inventory, nobody can say that nothing there depends on it.
        let is_seen = inventories.contains_key(&record.driver_id());
        if !is_seen || !(with_base || ids.contains(&entry.id)) {
            return false;
        }
        match plan::volumes_of(record, inventories) {
            Ok(volumes) => entry.erases = volumes,
            Err(failure) => entry.failure = Some(failure),
        }
        true
    });
    entries
}

/// The order to remove a template. A disk that someone added goes only if the operator has seen it listed.
fn removal(record: &GuestRecord, entry: &pb::ImageEntry, request: &pb::PruneRequest) -> Change {
    let was_shown = request.shown.as_ref().is_some_and(|shown| shown.covers(&entry.erases));
    let volumes = if was_shown { entry.erases.clone() } else { Vec::new() };
    let mut record = record.clone();
    record.revise_with(Goal::Absent, pb::Consent { volumes, ..Default::default() });
    record.into()
}
