//! Gets images into the image store, from a URL, a node's volume or an operator's file: each once,
//! however many nodes need it.

use std::collections::BTreeSet;
use std::sync::Arc;

use drover_proto::pb::query;
use futures_util::future::{join, join_all};
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use tokio::sync::watch;
use tonic::{Code, Streaming};

use super::{lookup, supply};
use crate::images::{Checksum, ImageStore, StoredImage};
use crate::server::agents::{QueryError, ask_untimed};
use crate::server::prelude::*;
use crate::server::state::ImageFetch;
use crate::store::{BakeRecord, BakeState};

/// The bases that cannot begin their import before their image is fetched.
pub fn waiting_bases<'a>(images: &ImageStore, records: &'a Records) -> Vec<&'a GuestRecord> {
    let bases = records.restless().filter(|it| it.base_image().is_some());
    let unmade = bases.filter(|base| base.is_being_built() && !base.was_made());
    unmade.filter(|base| supply::for_base(images, records, base).is_none()).collect()
}

/// Starts the fetches that are needed, and stops those that no longer are.
pub fn start_and_stop(coordinator: &Arc<Coordinator>, state: &mut State) {
    let records = &state.records;
    state.image_fetches.retain(|key, _| supply::importing_bases(records, key).next().is_some());
    let waiting = waiting_bases(&coordinator.images, records).into_iter();
    for key in BTreeSet::from_iter(waiting.filter_map(GuestRecord::base_image)) {
        let image = records.images.get(key);
        let from = image.and_then(ImageRecord::node).cloned();
        let is_coming = state.image_fetches.contains_key(key) || records.baker_of(key).is_some();
        if !is_coming && from.iter().all(|it| state.is_connected(it)) {
            let (source, progress) = (image.map(|it| it.source.clone()), watch::Sender::default());
            let invited = invite_importers(coordinator.clone(), key.clone(), progress.subscribe());
            let fetched = fetch(coordinator.clone(), key.clone(), source, progress.clone());
            let task = tokio::spawn(join(fetched, invited)).abort_handle();
            let fetch = ImageFetch { progress, from, refusal: None, task };
            state.image_fetches.insert(key.clone(), fetch);
        }
    }
}

/// Lets the nodes copy the image while it arrives. One that misses this, or is too old, pulls it afterwards.
async fn invite_importers(
    coordinator: Arc<Coordinator>,
    key: ImageKey,
    mut progress: watch::Receiver<pb::Progress>,
) {
    if progress.wait_for(|progress| progress.done_bytes > 0).await.is_err() {
        return;
    }
    let driver = |base: &GuestRecord| (base.base_image() == Some(&key)).then(|| base.driver_id());
    let nodes = BTreeSet::from_iter(
        waiting_bases(&coordinator.images, &coordinator.lock().records)
            .into_iter()
            .filter_map(driver),
    );
    let arriving_at =
        coordinator.images.arriving_at(&key).and_then(|it| it.to_str().map(str::to_owned));
    let follow =
        pb::FollowImage { key: key.to_string(), arriving_at: arriving_at.unwrap_or_default() };
    let follow = query::Body::Follow(follow);
    join_all(nodes.iter().map(|node| ask_untimed(&coordinator, node, follow.clone()))).await;
}

/// Transfers the image, and stores what came of that.
async fn fetch(
    coordinator: Arc<Coordinator>,
    key: ImageKey,
    source: Option<ImageSource>,
    progress: watch::Sender<pb::Progress>,
) {
    let outcome = transfer(&coordinator, &key, source, &progress).await;
    or_log(coordinator.edit(|state| {
        let refusal = state.image_fetches.remove(&key).and_then(|mut it| it.refusal.take());
        let (images, records) = (&coordinator.images, &state.records);
        let changes = match (outcome, images.get(&key)) {
            (_, Some(stored)) => arrived(records, &key, &stored),
            (Ok(()), None) => Vec::new(),
            (Err(failure), None) => {
                let (failure, bases) = (refusal.unwrap_or(failure), waiting_bases(images, records));
                let its = bases.iter().filter(|base| base.base_image() == Some(&key));
                its.map(|base| base.given_up(failure.clone())).collect()
            }
        };
        state.commit(changes)
    }));
}

async fn transfer(
    coordinator: &Coordinator,
    key: &ImageKey,
    source: Option<ImageSource>,
    progress: &watch::Sender<pb::Progress>,
) -> Result<(), Failure> {
    let fail = |message: &str, hint| Err(Failure::new(Reason::ImageUnavailable, message, hint));
    match source {
        Some(ImageSource::Url { url, checksum, pinned }) => {
            let checksum = checksum.and_then(|checksum| checksum.parse::<Checksum>().ok());
            let Coordinator { images, http, .. } = coordinator;
            let download = images.download(http, key, url.expose(), checksum.as_ref(), progress);
            let Err(mut failure) = download.await else { return Ok(()) };
            if pinned && failure.reason() == Reason::InvalidConfiguration {
                let hint =
                    "the URL is pinned to the bytes first seen; `drover image update` unpins it";
                failure.hint = hint.into();
            }
            Err(failure)
        }
        Some(ImageSource::Volume { node, file, .. }) => {
            let send = pb::SendVolume { key: key.to_string(), file: Some(file.clone()) };
            match ask_untimed(coordinator, &node, query::Body::Send(send)).await {
                // A disconnected node is asked again when it is back.
                Ok(_) | Err(QueryError::Disconnected) => Ok(()),
                Err(QueryError::Failed(error)) => {
                    let message = format!("{} cannot send {}: {error}", node.name, file.volume);
                    fail(&message, "apply again")
                }
            }
        }
        Some(ImageSource::File { path }) => {
            let message = format!("this coordinator does not have the image {path}");
            fail(&message, "run `drover apply` again, which uploads it")
        }
        Some(ImageSource::Baked(_)) => {
            fail("its image is not baked", "run `drover apply` again, which bakes it")
        }
        None => fail("the coordinator no longer has the image's file", "apply again"),
    }
}

/// Notes what only the whole image could tell, and fails the VMs whose disk it would not fit.
pub fn arrived(records: &Records, key: &ImageKey, stored: &StoredImage) -> Vec<Change> {
    let Some(image) = records.images.get(key) else { return Vec::new() };
    let mut changes = vec![Change::PutImage(completed(records, image.clone(), stored))];
    let imports_it = |base: &GuestRecord| base.base_image() == Some(key) && base.is_being_built();
    let clones = records.guests.values().filter(|it| records.source_of(it).is_some_and(imports_it));
    for vm in clones.filter(|vm| vm.is_being_built()) {
        let wanted = vm.recipe.settings.as_ref().and_then(|settings| settings.disk_bytes).map(Size);
        if let Some(wanted) = wanted.filter(|wanted| *wanted < stored.virtual_size) {
            let message =
                format!("disk is {wanted}, but image {} needs {}", image.name, stored.virtual_size);
            let hint = "disks cannot shrink; raise `disk` and apply again";
            changes.push(vm.given_up(Failure::new(Reason::InvalidConfiguration, message, hint)));
        }
    }
    changes
}

/// The record of an image whose bytes have arrived. The first bytes seen behind a URL pin it.
pub fn completed(records: &Records, mut image: ImageRecord, stored: &StoredImage) -> ImageRecord {
    (image.virtual_size, image.blob) = (Some(stored.virtual_size), Some(stored.blob.clone()));
    if let ImageSource::Url { url, checksum, pinned } = &mut image.source {
        checksum.get_or_insert_with(|| format!("sha256:{}", stored.sha256));
        *pinned |= lookup::pinned(records, url).is_none();
    }
    if let ImageSource::Baked(BakeRecord { state: state @ BakeState::Planned, .. }) =
        &mut image.source
    {
        *state = BakeState::Done;
    }
    image
}

type Chunks = Streaming<pb::UploadChunk>;

pub async fn receive_from_node(
    coordinator: &Coordinator,
    node: &NodeId,
    chunks: Chunks,
) -> Result<pb::UploadReply> {
    let (first, rest) = first_chunk(chunks).await?;
    let (key, total, bytes) = (parse_key(&first.key)?, first.total_bytes, data_of(first, rest));
    let (progress, image) = {
        let state = coordinator.lock();
        let fetch = state.image_fetches.get(&key).filter(|it| it.from.as_ref() == Some(node));
        let baker = state.records.baker_of(&key).filter(|it| it.driver_id() == *node);
        let progress = fetch.map(|it| it.progress.clone()).or(baker.map(|_| Default::default()));
        let asked = progress.zip(state.records.images.get(&key).cloned());
        let unasked = || Status::permission_denied(format!("{node} was not asked for that image"));
        asked.ok_or_else(unasked)?
    };
    let (name, checksum) = match image.source {
        ImageSource::Volume { file, checksum, .. } => (file.volume, checksum),
        _ => (image.name, None),
    };
    let checksum = checksum.and_then(|checksum| checksum.parse::<Checksum>().ok());
    let received =
        coordinator.images.receive(&key, &name, total, bytes, checksum.as_ref(), &progress);
    let Err(failure) = received.await else { return Ok(pb::UploadReply {}) };
    let status = Status::failed_precondition(failure.message.clone());
    coordinator.lock().image_fetches.entry(key).and_modify(|it| it.refusal = Some(failure));
    Err(status)
}

/// An operator's file is stored under its SHA-256, which is checked here.
pub async fn receive_from_operator(
    coordinator: &Coordinator,
    chunks: Chunks,
) -> Result<pb::UploadReply> {
    let (first, mut rest) = first_chunk(chunks).await?;
    let (images, name, total) = (&coordinator.images, "the uploaded image", first.total_bytes);
    let received = if !first.key.is_empty() {
        let key = parse_key(&first.key)?;
        let (checksum, progress) = (Checksum::Sha256(key.to_string()), watch::Sender::default());
        images.receive(&key, name, total, data_of(first, rest), Some(&checksum), &progress).await
    } else if images.may_have_upload_of(total) {
        return Err(Status::already_exists("name the image first, as it may be here already"));
    } else {
        let mut named = String::new();
        let unnamed = (&mut rest).try_take_while(|chunk| {
            named.clone_from(&chunk.key);
            std::future::ready(Ok(named.is_empty()))
        });
        match images.stage(name, total, data_of(first, unnamed)).await {
            Ok(staged) => images.keep(staged, &parse_key(&named)?).await,
            Err(failure) => Err(failure),
        }
    };
    let Err(failure) = received else { return Ok(pb::UploadReply {}) };
    let is_invalid = failure.reason() == pb::Reason::InvalidConfiguration;
    let code = if is_invalid { Code::InvalidArgument } else { Code::FailedPrecondition };
    Err(Status::new(code, format!("{failure}; {}", failure.hint)))
}

async fn first_chunk(mut chunks: Chunks) -> Result<(pb::UploadChunk, Chunks)> {
    let first = chunks.message().await?;
    Ok((first.ok_or_else(|| Status::invalid_argument("the upload is empty"))?, chunks))
}

fn data_of(
    first: pb::UploadChunk,
    rest: impl Stream<Item = Result<pb::UploadChunk>>,
) -> impl Stream<Item = Result<Vec<u8>>> {
    stream::iter([Ok(first.data)]).chain(rest.map_ok(|chunk| chunk.data))
}

pub fn parse_key(key: &str) -> Result<ImageKey> {
    key.parse().map_err(|_| Status::invalid_argument("that is not an image key"))
}
