//! `image list`, `update` and `prune`: the stored images, bases and replicas, and who needs each.

use std::collections::BTreeSet;

use drover_proto::pb::image_entry::Kind;
use drover_proto::pb::{ImageEntry, Phase, PruneRequest};

use crate::images::{ImageStore, StoredImage};
use crate::plan;
use crate::server::agents;
use crate::server::prelude::*;
use crate::server::status::phase;
use crate::store::{BakeRecord, BakeState};

fn origin(image: &ImageRecord) -> String {
    match &image.source {
        ImageSource::Url { url, .. } => url.to_string(),
        ImageSource::File { path } => path.clone(),
        ImageSource::Volume { file, .. } => file.volume.clone(),
        ImageSource::Baked(BakeRecord { fleet, serial, summary, .. }) => {
            format!("bake {} of {summary}, for fleet {fleet}", u64::from(*serial) + 1)
        }
    }
}

fn template_entry(state: &State, record: &GuestRecord, seen: &Inventories) -> Option<ImageEntry> {
    let records = &state.records;
    let (kind, image, source, storage) = match &record.role {
        Role::Vm(_) | Role::Scratch { .. } => return None,
        Role::Base { storage, .. } => {
            let image = records.image_of(record);
            (Kind::Base, image, image.map(origin).unwrap_or_default(), Some(storage))
        }
        Role::Preset { .. } => {
            let base = records.source_of(record);
            let source = format!("a preset of base {}", base.map_or(0, |base| base.vmid.get()));
            (Kind::Base, base.and_then(|base| records.image_of(base)), source, None)
        }
        Role::Replica { template, storage, .. } => {
            (Kind::Replica, None, format!("template {template}"), storage.as_ref())
        }
    };
    let storage = storage.or(record.promise.disks.keys().next());
    Some(ImageEntry {
        kind: kind.into(),
        id: record.uid.to_string(),
        name: image.map_or(record.name.to_string(), |image| image.name.clone()),
        source,
        cluster: record.cluster.to_string(),
        node: record.node().to_owned(),
        storage: storage.map(ToString::to_string).unwrap_or_default(),
        vmid: record.vmid.get(),
        bytes: record.promise.disks.values().fold(0, |sum, size| sum.saturating_add(size.0)),
        used_by: plan::users_of(record, records, seen),
        phase: phase(state, record).into(),
        failure: record.failure().cloned(),
        erases: Vec::new(),
    })
}

fn template_entries(state: &State, inventories: &Inventories) -> Vec<ImageEntry> {
    let entry = |record| template_entry(state, record, inventories);
    let mut entries = Vec::from_iter(state.records.guests.values().filter_map(entry));
    entries.sort_by(|a, b| {
        (&a.name, &a.cluster, &a.node, a.vmid).cmp(&(&b.name, &b.cluster, &b.node, b.vmid))
    });
    entries
}

/// `going` are bases about to be removed, which no longer need their image.
fn stored_entries(images: &ImageStore, records: &Records, going: &[ImageEntry]) -> Vec<ImageEntry> {
    let entry = |stored: StoredImage| {
        let key = stored.blob.key.as_str();
        let image = records.images.get(key);
        let stays = |base: &&GuestRecord| !going.iter().any(|entry| entry.id == *base.uid);
        let bases =
            records.guests.values().filter(|it| it.base_image().is_some_and(|it| **it == *key));
        let groups =
            records.images_for_scaling().filter(|(it, _)| ***it == *key).map(|(_, group)| group);
        ImageEntry {
            kind: Kind::Stored.into(),
            id: key.to_owned(),
            name: image.map_or_else(|| format!("{key:.12}"), |image| image.name.clone()),
            source: image.map_or_else(|| "an upload that was never applied".to_owned(), origin),
            bytes: stored.blob.data_bytes,
            used_by: bases
                .filter(stays)
                .map(|base| format!("base {}", base.vmid))
                .chain(groups)
                .collect(),
            phase: Phase::Ready.into(),
            ..Default::default()
        }
    };
    images.list().into_iter().map(entry).collect()
}

pub async fn list(coordinator: &Coordinator) -> pb::ImagesReply {
    let inventories = agents::inventories(coordinator).await;
    let state = coordinator.lock();
    let mut entries = stored_entries(&coordinator.images, &state.records, &[]);
    entries.extend(template_entries(&state, &inventories));
    pb::ImagesReply { entries }
}

/// Unpins URLs, so that the next apply downloads what they hold now.
pub fn update(
    coordinator: &Coordinator,
    request: &pb::UpdateImagesRequest,
) -> Result<pb::UpdateImagesReply> {
    coordinator.edit(|state| {
        let (mut changes, mut urls, mut unknown) = (Vec::new(), Vec::new(), request.only.clone());
        for mut image in state.records.images.values().cloned() {
            let ImageSource::Url { url, pinned, .. } = &mut image.source else { continue };
            let named = |only: &String| {
                [&image.name, url.expose(), &url.to_string()].contains(&only.as_str())
            };
            unknown.retain(|only| !named(only));
            let is_chosen = request.only.is_empty() || request.only.iter().any(named);
            if is_chosen && std::mem::take(pinned) {
                urls.push(url.to_string());
                changes.push(Change::PutImage(image));
            }
        }
        if let Some(name) = unknown.first() {
            let name = drover_proto::web_url::without_credentials(name);
            return Err(Status::not_found(format!(
                "no image `{name}` has come from a URL; `drover image list` shows those that have"
            )));
        }
        state.commit(changes).map(|()| pb::UpdateImagesReply { urls })
    })
}

/// Removes the templates and stored images that nothing uses.
pub async fn prune(coordinator: &Coordinator, request: &PruneRequest) -> Result<pb::ImagesReply> {
    let images = &coordinator.images;
    let chosen = |entry: &ImageEntry| {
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
            let record = |entry: &ImageEntry| state.records.guest(&entry.id);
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
        // So does a bake's, while its fleet has VMs that another bake would replace.
        let counts = |it: &BakeRecord| {
            it.state != BakeState::Planned && records.fleets.contains_key(&it.fleet)
        };
        let in_use = |image: &ImageRecord| {
            records.guests.values().any(|record| record.base_image() == Some(&image.key))
                || images.get(&image.key).is_some()
                || records.baker_of(&image.key).is_some()
                || image.bake().is_some_and(counts)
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
    chosen: impl Fn(&ImageEntry) -> bool,
) -> Vec<ImageEntry> {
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
fn removal(record: &GuestRecord, entry: &ImageEntry, request: &PruneRequest) -> Change {
    let was_shown = request.shown.as_ref().is_some_and(|shown| shown.covers(&entry.erases));
    let volumes = if was_shown { entry.erases.clone() } else { Vec::new() };
    let mut record = record.clone();
    record.revise_with(Goal::Absent, pb::Consent { volumes, ..Default::default() });
    record.into()
}
