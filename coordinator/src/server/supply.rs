//! Gets each image that a base waits for into the image store: once, however many nodes need it.

use std::collections::BTreeSet;
use std::sync::Arc;

use drover_proto::pb::image_supply::Source;
use drover_proto::pb::{Failure, Reason, query};
use drover_proto::{ImageKey, NodeId, Size, pb};
use futures_util::future::{join, join_all};
use futures_util::stream::{self, StreamExt};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tonic::{Status, Streaming};

use super::hub::{Hub, State};
use super::links::Unanswered;
use crate::images::{Checksum, StoredImage};
use crate::store::{Change, GuestRecord, ImageRecord, ImageSource, Records, Role};

/// A download or upload under way. Dropping it ends that.
pub struct Acquisition {
    pub progress: watch::Sender<pb::Progress>,
    /// The node that was asked to send it.
    pub from: Option<NodeId>,
    /// What was wrong with the bytes that node sent.
    refusal: Option<Failure>,
    task: AbortHandle,
}

impl Drop for Acquisition {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The bases that are being made from an image.
pub fn awaiting<'a>(
    records: &'a Records,
    key: &'a ImageKey,
) -> impl Iterator<Item = &'a GuestRecord> {
    records.guests.values().filter(move |record| {
        matches!(&record.role, Role::Base { image, .. } if image == key) && record.is_being_built()
    })
}

/// Where a base's node can read its image now, if anywhere.
pub fn for_base(
    hub: &Hub,
    records: &Records,
    base: &GuestRecord,
    key: &ImageKey,
) -> Option<pb::ImageSupply> {
    match records.images.get(key) {
        Some(ImageRecord {
            source:
                ImageSource::Volume { node, file, shared, packed: false, checksum: None, gone: false },
            virtual_size,
            ..
        }) if *shared || *node == base.driver_id() => Some(pb::ImageSupply {
            source: Some(Source::Volume(file.clone())),
            virtual_bytes: virtual_size.unwrap_or_default().0,
        }),
        image => {
            // To withdraw an order that its node has taken would undo an import that is under way.
            let told = || {
                let image = image.filter(|_| base.current_report().is_some())?;
                image.blob.clone().zip(image.virtual_size)
            };
            let held = hub.images.get(key).map(|stored| (stored.blob, stored.virtual_size));
            let (blob, size) = held.or_else(told)?;
            Some(pb::ImageSupply { source: Some(Source::Blob(blob)), virtual_bytes: size.0 })
        }
    }
}

/// A node asks for an image. If only an earlier leader had it, this one now has to get it too.
pub fn expect_held(hub: &Hub, key: &ImageKey) -> Result<(), Status> {
    if hub.images.get(key).is_some() {
        return Ok(());
    }
    hub.change(|state| {
        let told = state.records.images.get(key).filter(|image| image.blob.is_some());
        let untold =
            told.map(|image| Change::PutImage(ImageRecord { blob: None, ..image.clone() }));
        state.commit(Vec::from_iter(untold))
    })?;
    Err(Status::unavailable("it is getting the image again"))
}

fn lacking<'a>(
    hub: &'a Hub,
    records: &'a Records,
) -> impl Iterator<Item = (&'a ImageKey, &'a GuestRecord)> {
    records.guests.values().filter_map(move |record| match &record.role {
        Role::Base { image, .. }
            if record.is_being_built()
                && !record.was_made()
                && for_base(hub, records, record, image).is_none() =>
        {
            Some((image, record))
        }
        _ => None,
    })
}

/// Begins what is needed, and ends what no longer is.
pub fn acquire(hub: &Arc<Hub>, state: &mut State) {
    let needed: BTreeSet<ImageKey> =
        lacking(hub, &state.records).map(|(key, _)| key.clone()).collect();
    state.acquisitions.retain(|key, _| awaiting(&state.records, key).next().is_some());
    for key in needed {
        let image = state.records.images.get(&key).cloned();
        let from = match &image {
            Some(ImageRecord { source: ImageSource::Volume { node, .. }, .. }) => {
                Some(node.clone())
            }
            _ => None,
        };
        if !state.acquisitions.contains_key(&key)
            && from.as_ref().is_none_or(|node| state.links.contains_key(node))
        {
            let progress = watch::Sender::default();
            let invited = invite_importers(hub.clone(), key.clone(), progress.subscribe());
            let fetched = fetch(hub.clone(), key.clone(), image, progress.clone());
            let task = tokio::spawn(join(fetched, invited)).abort_handle();
            state.acquisitions.insert(key, Acquisition { progress, from, refusal: None, task });
        }
    }
}

/// Lets the nodes copy the image while it arrives. One that misses this, or is too old, pulls it afterwards.
async fn invite_importers(
    hub: Arc<Hub>,
    key: ImageKey,
    mut progress: watch::Receiver<pb::Progress>,
) {
    if progress.wait_for(|progress| progress.done_bytes > 0).await.is_err() {
        return;
    }
    let nodes: BTreeSet<NodeId> = lacking(&hub, &hub.state().records)
        .filter(|(lacks, _)| **lacks == key)
        .map(|(_, base)| base.driver_id())
        .collect();
    let follow = query::Body::Follow(pb::FollowImage { key: key.to_string() });
    join_all(nodes.iter().map(|node| hub.ask_patiently(node, follow.clone()))).await;
}

async fn fetch(
    hub: Arc<Hub>,
    key: ImageKey,
    image: Option<ImageRecord>,
    progress: watch::Sender<pb::Progress>,
) {
    let unavailable =
        |message: String| Failure::new(Reason::ImageUnavailable, message, "apply again");
    let outcome = match image.map(|image| image.source) {
        Some(ImageSource::Url { url, checksum, pinned }) => {
            let checksum = checksum.and_then(|checksum| checksum.parse::<Checksum>().ok());
            hub.images.download(&hub.http, &key, url.expose(), checksum.as_ref(), &progress).await.map(drop).map_err(|mut failure| {
                if pinned && failure.reason() == Reason::InvalidConfiguration {
                    failure.hint = "the URL is pinned to the bytes first seen; `drover image update` lets it move on".into();
                }
                failure
            })
        }
        Some(ImageSource::Volume { node, file, .. }) => {
            let request = query::Body::Send(pb::SendVolume {
                key: key.to_string(),
                file: Some(file.clone()),
            });
            match hub.ask_patiently(&node, request).await {
                // It is asked again when it is back.
                Ok(_) | Err(Unanswered::Away) => Ok(()),
                Err(Unanswered::Refused(error)) => {
                    Err(unavailable(format!("{} cannot send {}: {error}", node.name, file.volume)))
                }
            }
        }
        Some(ImageSource::File { path }) => Err(Failure::new(
            Reason::ImageUnavailable,
            format!("this coordinator does not have the image {path}"),
            "run `drover apply` again, which uploads it",
        )),
        None => Err(unavailable("the coordinator no longer has the image's file".into())),
    };
    let noted = hub.change(|state| {
        let refusal =
            state.acquisitions.remove(&key).and_then(|mut acquisition| acquisition.refusal.take());
        let changes = match (outcome, hub.images.get(&key)) {
            (_, Some(stored)) => arrived(&state.records, &key, &stored),
            (Ok(()), None) => Vec::new(),
            (Err(failure), None) => {
                let (failure, waiting) =
                    (refusal.unwrap_or(failure), lacking(&hub, &state.records));
                waiting
                    .filter(|(lacks, _)| **lacks == key)
                    .map(|(_, base)| base.given_up(failure.clone()))
                    .collect()
            }
        };
        state.commit(changes)
    });
    if let Err(status) = noted {
        tracing::error!("{}", status.message());
    }
}

/// Notes what only the whole image could tell, and fails the VMs whose disk it would not fit.
fn arrived(records: &Records, key: &ImageKey, stored: &StoredImage) -> Vec<Change> {
    let Some(image) = records.images.get(key) else { return Vec::new() };
    let mut changes = vec![Change::PutImage(completed(records, image.clone(), stored))];
    let bases: BTreeSet<&str> = awaiting(records, key).map(|base| base.uid.as_str()).collect();
    for vm in records
        .guests
        .values()
        .filter(|vm| vm.is_being_built() && vm.source_uid().is_some_and(|uid| bases.contains(uid)))
    {
        let wanted = vm.recipe.settings.as_ref().and_then(|settings| settings.disk_bytes).map(Size);
        if let Some(wanted) = wanted.filter(|wanted| *wanted < stored.virtual_size) {
            let message =
                format!("disk is {wanted}, but image {} needs {}", image.name, stored.virtual_size);
            changes.push(vm.given_up(Failure::new(
                Reason::InvalidConfiguration,
                message,
                "disks cannot shrink; raise `disk` and apply again",
            )));
        }
    }
    changes
}

/// The record of an image whose bytes are in. The first bytes seen behind a URL pin it.
pub fn completed(records: &Records, mut image: ImageRecord, stored: &StoredImage) -> ImageRecord {
    (image.virtual_size, image.blob) = (Some(stored.virtual_size), Some(stored.blob.clone()));
    if let ImageSource::Url { url, checksum, pinned } = &mut image.source {
        checksum.get_or_insert_with(|| format!("sha256:{}", stored.sha256));
        *pinned |= super::lookup::pinned(records, url).is_none();
    }
    image
}

pub async fn take_volume(
    hub: &Hub,
    node: &NodeId,
    chunks: Streaming<pb::UploadChunk>,
) -> Result<pb::UploadReply, Status> {
    let (key, total, bytes) = open_upload(chunks).await?;
    let asked = {
        let state = hub.state();
        let acquisition = state
            .acquisitions
            .get(&key)
            .filter(|acquisition| acquisition.from.as_ref() == Some(node));
        acquisition
            .zip(state.records.images.get(&key))
            .map(|(acquisition, image)| (acquisition.progress.clone(), image.clone()))
    };
    let (progress, image) = asked
        .ok_or_else(|| Status::permission_denied(format!("{node} was not asked for that image")))?;
    let (name, checksum) = match image.source {
        ImageSource::Volume { file, checksum, .. } => (file.volume, checksum),
        _ => (image.name, None),
    };
    let checksum = checksum.and_then(|checksum| checksum.parse::<Checksum>().ok());
    let received =
        hub.images.receive(&key, &name, total, bytes, checksum.as_ref(), &progress).await;
    received.map(|_| pb::UploadReply {}).map_err(|failure| {
        let status = Status::failed_precondition(failure.message.clone());
        hub.state()
            .acquisitions
            .entry(key)
            .and_modify(|acquisition| acquisition.refusal = Some(failure));
        status
    })
}

/// An operator's file is stored under its SHA-256, which is checked here.
pub async fn take_file(
    hub: &Hub,
    chunks: Streaming<pb::UploadChunk>,
) -> Result<pb::UploadReply, Status> {
    let (key, total, bytes) = open_upload(chunks).await?;
    let checksum = Checksum::Sha256(key.to_string());
    let received = hub
        .images
        .receive(
            &key,
            "the uploaded image",
            total,
            bytes,
            Some(&checksum),
            &watch::Sender::default(),
        )
        .await;
    received.map(|_| pb::UploadReply {}).map_err(|failure| {
        let code = if failure.reason() == Reason::InvalidConfiguration {
            tonic::Code::InvalidArgument
        } else {
            tonic::Code::FailedPrecondition
        };
        Status::new(code, format!("{failure}; {}", failure.hint))
    })
}

async fn open_upload(
    mut chunks: Streaming<pb::UploadChunk>,
) -> Result<(ImageKey, u64, impl stream::Stream<Item = Result<Vec<u8>, Status>>), Status> {
    let first =
        chunks.message().await?.ok_or_else(|| Status::invalid_argument("the upload is empty"))?;
    let key = first.key.parse().map_err(|_| Status::invalid_argument("that is no image key"))?;
    Ok((
        key,
        first.total_bytes,
        stream::iter([Ok(first.data)]).chain(chunks.map(|chunk| Ok(chunk?.data))),
    ))
}
