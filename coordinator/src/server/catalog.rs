//! `image list`, `prune` and `update`: the stored images, bases and replicas, and who needs each.

use std::collections::BTreeSet;

use drover_proto::pb;
use drover_proto::pb::image_entry::Kind;
use drover_proto::pb::{Failure, Goal, Phase, Reason};
use tonic::Status;

use super::hub::{Hub, State};
use super::status::phase;
use crate::plan::{self, Inventories};
use crate::store::{Change, GuestRecord, ImageRecord, ImageSource, Role};

fn origin(image: &ImageRecord) -> String {
    match &image.source {
        ImageSource::Url { url, .. } => url.to_string(),
        ImageSource::File { path } => path.clone(),
        ImageSource::Volume { file, .. } => file.volume.clone(),
    }
}

fn template_entry(
    state: &State,
    record: &GuestRecord,
    inventories: &Inventories,
) -> Option<pb::ImageEntry> {
    let (kind, name, source, storage) = match &record.role {
        Role::Vm(_) | Role::Scratch { .. } => return None,
        Role::Base { image, storage } => {
            let image = state.records.images.get(image);
            (
                Kind::Base,
                image.map_or(record.name.to_string(), |image| image.name.clone()),
                image.map(origin).unwrap_or_default(),
                Some(storage),
            )
        }
        Role::Preset { .. } => {
            let base = record.source_uid().and_then(|uid| state.records.guests.get(uid));
            let image = base.and_then(|base| match &base.role {
                Role::Base { image, .. } => state.records.images.get(image),
                _ => None,
            });
            let name = image.map_or(record.name.to_string(), |image| image.name.clone());
            (
                Kind::Base,
                name,
                format!("a preset of base {}", base.map_or(0, |base| base.vmid.get())),
                None,
            )
        }
        Role::Replica { template, storage, .. } => (
            Kind::Replica,
            record.name.to_string(),
            format!("template {template}"),
            storage.as_ref(),
        ),
    };
    Some(pb::ImageEntry {
        kind: kind.into(),
        id: record.uid.to_string(),
        name,
        source,
        cluster: record.cluster.to_string(),
        node: record.node().to_owned(),
        storage: storage
            .or(record.promise.disks.keys().next())
            .map(ToString::to_string)
            .unwrap_or_default(),
        vmid: record.vmid.get(),
        bytes: record.promise.disks.values().fold(0, |sum, size| sum.saturating_add(size.0)),
        used_by: plan::users_of(record, &state.records, inventories),
        phase: phase(state, record).into(),
        failure: record.failure().cloned(),
        erases: Vec::new(),
    })
}

/// `going` are bases about to be removed, which need their image no longer.
fn stored_entries(hub: &Hub, state: &State, going: &[pb::ImageEntry]) -> Vec<pb::ImageEntry> {
    let entry = |stored: crate::images::StoredImage| {
        let (key, image) =
            (stored.blob.key.as_str(), state.records.images.get(stored.blob.key.as_str()));
        let stays = |base: &&GuestRecord| !going.iter().any(|entry| entry.id == *base.uid);
        let bases =
            state.records.guests.values().filter(
                |record| matches!(&record.role, Role::Base { image, .. } if **image == *key),
            );
        pb::ImageEntry {
            kind: Kind::Stored.into(),
            id: key.to_owned(),
            name: image.map_or_else(|| format!("{key:.12}"), |image| image.name.clone()),
            source: image.map_or_else(|| "an upload that was never applied".to_owned(), origin),
            bytes: stored.blob.data_bytes,
            used_by: bases.filter(stays).map(|base| format!("base {}", base.vmid)).collect(),
            phase: Phase::Ready.into(),
            ..Default::default()
        }
    };
    hub.images.list().into_iter().map(entry).collect()
}

fn template_entries(state: &State, inventories: &Inventories) -> Vec<pb::ImageEntry> {
    let mut entries: Vec<_> = state
        .records
        .guests
        .values()
        .filter_map(|record| template_entry(state, record, inventories))
        .collect();
    entries.sort_by(|a, b| {
        (&a.name, &a.cluster, &a.node, a.vmid).cmp(&(&b.name, &b.cluster, &b.node, b.vmid))
    });
    entries
}

pub async fn list(hub: &Hub) -> pb::ImagesReply {
    let inventories = hub.survey(None).await;
    let state = hub.state();
    pb::ImagesReply {
        entries: [stored_entries(hub, &state, &[]), template_entries(&state, &inventories)]
            .concat(),
    }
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
    let ids: BTreeSet<String> =
        entries.iter().filter(|entry| chosen(entry)).map(|entry| entry.id.clone()).collect();
    entries.retain(|entry| {
        state.records.guests.get(entry.id.as_str()).is_some_and(|record| {
            let with_base =
                is_preset(record) && record.source_uid().is_some_and(|base| ids.contains(base));
            // Without its node's inventory, nobody can say that nothing there depends on it.
            (with_base || ids.contains(&entry.id)) && inventories.contains_key(&record.driver_id())
        })
    });
    for entry in &mut entries {
        let record = state.records.guests.get(entry.id.as_str());
        match record.map(|record| plan::volumes_of(record, inventories)) {
            Some(Ok(volumes)) => entry.erases = volumes,
            Some(Err(failure)) => entry.failure = Some(failure),
            None => {}
        }
    }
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

pub async fn prune(hub: &Hub, request: &pb::PruneRequest) -> Result<pb::ImagesReply, Status> {
    let chosen = |entry: &pb::ImageEntry| {
        entry.used_by.is_empty()
            && (request.only.is_empty()
                || request.only.iter().any(|only| [&entry.name, &entry.id].contains(&only)))
    };
    let mut inventories = hub.survey(None).await;
    if request.dry_run {
        let mut entries = unused_templates(&hub.state(), &inventories, chosen);
        let stored = stored_entries(hub, &hub.state(), &entries);
        entries.extend(stored.into_iter().filter(chosen));
        return Ok(pb::ImagesReply { entries });
    }

    let going =
        |state: &State, entry: &pb::ImageEntry| {
            state.records.guests.get(entry.id.as_str()).is_some_and(|record| {
                record.is_underway() && state.is_expected(&record.driver_id())
            })
        };
    // Proxmox keeps a base while a preset is linked to it.
    let mut entries = Vec::new();
    for presets in [true, false] {
        let round = hub.change(|state| {
            let mut round = unused_templates(state, &inventories, chosen);
            let record = |entry: &pb::ImageEntry| state.records.guests.get(entry.id.as_str());
            round.retain(|entry| record(entry).is_some_and(|it| is_preset(it) == presets));
            let changes =
                round.iter().filter_map(|it| Some(removal(record(it)?, it, request))).collect();
            state.commit(changes).map(|()| round)
        })?;
        hub.until(|state| !round.iter().any(|entry| going(state, entry))).await;
        entries.extend(round);
        if presets && !entries.is_empty() {
            inventories = hub.survey(None).await;
        }
    }
    hub.change(|state| {
        let away = Failure::new(
            Reason::TaskFailed,
            "its node's agent is not connected",
            "it goes when the agent is back",
        );
        for entry in &mut entries {
            entry.failure = state
                .records
                .guests
                .get(entry.id.as_str())
                .map(|record| record.failure().unwrap_or(&away).clone());
        }
        for mut entry in stored_entries(hub, state, &[]).into_iter().filter(chosen) {
            entry.failure = entry.id.parse().ok().and_then(|key| hub.images.remove(&key).err());
            entries.push(entry);
        }
        // A URL's record stays: it holds the pin, and tells the next download from the earlier ones.
        let in_use = |image: &ImageRecord| {
            let has_base = state.records.guests.values().any(
                |record| matches!(&record.role, Role::Base { image: key, .. } if *key == image.key),
            );
            has_base
                || hub.images.get(&image.key).is_some()
                || matches!(image.source, ImageSource::Url { checksum: Some(_), .. })
        };
        let changes = state
            .records
            .images
            .values()
            .filter(|image| !in_use(image))
            .map(|image| Change::DropImage(image.key.clone()))
            .collect();
        state.commit(changes)
    })?;
    Ok(pb::ImagesReply { entries })
}

pub fn update(
    hub: &Hub,
    request: &pb::UpdateImagesRequest,
) -> Result<pb::UpdateImagesReply, Status> {
    hub.change(|state| {
        let (mut changes, mut urls, mut unknown) = (Vec::new(), Vec::new(), request.only.clone());
        for mut image in state.records.images.values().cloned() {
            let ImageSource::Url { url, pinned, .. } = &mut image.source else { continue };
            let named = |only: &String| {
                [&image.name, url.expose(), &url.to_string()].contains(&only.as_str())
            };
            unknown.retain(|only| !named(only));
            if (request.only.is_empty() || request.only.iter().any(named)) && std::mem::take(pinned)
            {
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
