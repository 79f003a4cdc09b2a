//! Finds out what each image of a fleet is, so that a wrong one is refused before anything is made.

use std::collections::BTreeMap;

use drover_proto::pb::{Failure, Reason, answer, query};
use drover_proto::{ClusterName, ImageKey, NodeId, Size, WebUrl, pb};
use futures_util::future::join_all;
use sha2::{Digest, Sha256};

use crate::fleet::{ChecksumSpec, Fleet, Image, ImageOrigin};
use crate::images::{Probe, probe_peek, probe_url, resolve_checksum, verify_local};
use crate::plan::{self, ImageFacts, ImageLookups, Inventories};
use crate::server::agents;
use crate::server::state::Coordinator;
use crate::store::{ImageRecord, ImageSource, Records};

const MAX_NAMES_IN_HINT: usize = 5;

#[derive(Default)]
pub struct FleetImages {
    pub lookups: ImageLookups,
    /// To be stored for those that the plan turns out to need.
    pub records: BTreeMap<ImageKey, ImageRecord>,
}

impl FleetImages {
    /// Why a base cannot be made from an image that the store lacks.
    pub fn unobtainable(&self, key: &ImageKey, fleet: &Fleet) -> Option<pb::Problem> {
        let ImageSource::Volume { node, file, gone: true, .. } = &self.records.get(key)?.source
        else {
            return None;
        };
        let origin = ImageOrigin::Volume(file.volume.clone());
        let (_, image) = fleet.images().find(|(_, image)| image.origin.value == origin)?;
        let message = format!(
            "no connected node of cluster {} has {} any more, and it is yet to be imported where some of these VMs go",
            node.cluster, file.volume
        );
        let hint =
            "put it back, or keep to the nodes and storages that `drover image list` shows for it";
        Some(image.origin.place.problem(message).because(Reason::ImageUnavailable).hint(hint))
    }
}

pub async fn images(
    coordinator: &Coordinator,
    fleet: &Fleet,
    source: &pb::FleetSource,
    inventories: &Inventories,
) -> FleetImages {
    let (known, uses) = {
        let state = coordinator.read();
        let joined = plan::Joined::of(&state.records);
        let mut uses: BTreeMap<_, Vec<&Image>> = BTreeMap::new();
        for (group, image) in fleet.images() {
            if let Ok(cluster) = joined.cluster_of(group) {
                uses.entry((image.origin.value.clone(), cluster)).or_default().push(image);
            }
        }
        (Records { images: state.records.images.clone(), ..Records::default() }, uses)
    };
    let known = &known;
    let lookups = uses.into_iter().map(|((origin, cluster), entries)| async move {
        let record = async {
            let image = with_checksum(&entries)?;
            match &origin {
                ImageOrigin::File(path) => from_file(coordinator, image, path, source).await,
                ImageOrigin::Url(url) => from_url(coordinator, known, image, url).await,
                ImageOrigin::Volume(id) => {
                    from_volume(coordinator, known, image, id, &cluster, inventories).await
                }
            }
        };
        let record = record.await;
        ((origin, cluster), record)
    });
    let mut found = FleetImages::default();
    for (usage, record) in join_all(lookups.collect::<Vec<_>>()).await {
        let facts = record.map(|record| {
            let (key, virtual_size, on_node) =
                (record.key.clone(), record.virtual_size, record.node().cloned());
            found.records.insert(key.clone(), record);
            ImageFacts { key, virtual_size, on_node }
        });
        found.lookups.insert(usage, facts);
    }
    found
}

/// The entry to go by. One source may stand under several names, and a checksum under any of them counts for all.
fn with_checksum<'a>(entries: &[&'a Image]) -> Result<&'a Image, Failure> {
    let mut checked = entries.iter().filter(|image| image.checksum.is_some());
    let first = checked.next().or(entries.first());
    let agrees = |image: &&&Image| {
        checked.all(|other| other.checksum.as_deref() == image.checksum.as_deref())
    };
    first.filter(agrees).copied().ok_or_else(|| {
        let message = "this source is given two different checksums";
        Failure::new(Reason::InvalidConfiguration, message, "keep one entry for it in `images`")
    })
}

fn key_of(parts: &[&str]) -> ImageKey {
    ImageKey::from(<[u8; 32]>::from(Sha256::digest(parts.join("\n"))))
}

async fn from_file(
    coordinator: &Coordinator,
    image: &Image,
    path: &str,
    source: &pb::FleetSource,
) -> Result<ImageRecord, Failure> {
    let unread = || {
        let message = format!("{path} was not read");
        Failure::new(Reason::ImageUnavailable, message, "run `drover` where the file is")
    };
    let local = source.images.get(path).ok_or_else(unread)?;
    local.failure.clone().map_or(Ok(()), Err)?;
    let key: ImageKey = local.sha256.parse().map_err(|_| unread())?;
    if let Some(spec) = image.checksum.as_deref() {
        verify_local(local, &resolve_checksum(&coordinator.http, spec, path).await?, path)?;
    }
    let virtual_size =
        local.virtual_bytes.map(Size).or_else(|| Some(coordinator.images.get(&key)?.virtual_size));
    let source = ImageSource::File { path: path.to_owned() };
    Ok(ImageRecord { key, name: image.name.clone(), source, virtual_size, blob: None })
}

async fn checksum_of(
    coordinator: &Coordinator,
    image: &Image,
    at: &str,
) -> Result<Option<String>, Failure> {
    let Some(spec) = image.checksum.as_deref() else { return Ok(None) };
    Ok(Some(resolve_checksum(&coordinator.http, spec, at).await?.to_string()))
}

/// Each record of a URL, with its checksum and whether the URL is pinned to it.
fn of_url<'a>(
    records: &'a Records,
    address: &WebUrl,
) -> impl Iterator<Item = (&'a ImageRecord, &'a Option<String>, bool)> {
    records.images.values().filter_map(move |image| match &image.source {
        ImageSource::Url { url, checksum, pinned } if url == address => {
            Some((image, checksum, *pinned))
        }
        _ => None,
    })
}

pub fn pinned<'a>(records: &'a Records, address: &WebUrl) -> Option<&'a ImageRecord> {
    of_url(records, address).find_map(|(image, _, pinned)| pinned.then_some(image))
}

async fn from_url(
    coordinator: &Coordinator,
    known: &Records,
    image: &Image,
    address: &WebUrl,
) -> Result<ImageRecord, Failure> {
    let spec = image.checksum.as_deref();
    let stated = matches!(spec, Some(ChecksumSpec::Sha256(_) | ChecksumSpec::Sha512(_)));
    if let Some(pinned) = pinned(known, address).filter(|_| !stated) {
        return Ok(pinned.clone());
    }
    let checksum = checksum_of(coordinator, image, address.expose()).await?;
    let earlier = || of_url(known, address).filter(|(_, checksum, _)| checksum.is_some());
    // Without a checksum, only the downloads before it tell this one from them.
    let version =
        checksum.clone().unwrap_or_else(|| earlier().map(|(it, ..)| it.key.as_str()).collect());
    // Writing down the checksum of bytes already downloaded makes no other image of them.
    let same = earlier().find(|(_, held, _)| **held == checksum).map(|(it, ..)| it.key.clone());
    let key = same.unwrap_or_else(|| key_of(&["url", address.expose(), &version]));
    let virtual_size = match known.images.get(&key) {
        Some(record) if coordinator.images.get(&key).is_some() => return Ok(record.clone()),
        _ => probe_url(&coordinator.http, address.expose()).await?.virtual_size,
    };
    let pinned = pinned(known, address).is_some_and(|pinned| pinned.key == key);
    let source = ImageSource::Url { url: address.clone(), checksum, pinned };
    Ok(ImageRecord { key, name: image.name.clone(), source, virtual_size, blob: None })
}

async fn from_volume(
    coordinator: &Coordinator,
    known: &Records,
    image: &Image,
    id: &str,
    cluster: &ClusterName,
    inventories: &Inventories,
) -> Result<ImageRecord, Failure> {
    let storages = inventories
        .iter()
        .filter(|(node, _)| node.cluster == *cluster)
        .flat_map(|(node, seen)| seen.storages.iter().map(move |storage| (node, storage)));
    let files: Vec<(&NodeId, &pb::Storage, &pb::VolumeFile)> = storages
        .flat_map(|(node, storage)| storage.files.iter().map(move |file| (node, storage, file)))
        .collect();
    let mut copies: Vec<_> =
        files.iter().copied().filter(|(_, _, file)| file.volume == id).collect();
    let checksum = checksum_of(coordinator, image, id).await?;
    let key = |file: &pb::VolumeFile| {
        let (bytes, modified) = (file.bytes.to_string(), file.modified_ms.to_string());
        key_of(&["volume", cluster, id, &bytes, &modified, checksum.as_deref().unwrap_or_default()])
    };
    // The copy that was used before has bases already.
    copies.sort_by_key(|(_, _, file)| !known.images.contains_key(&key(file)));
    let Some(&(node, storage, file)) = copies.first() else {
        let others = files.iter().map(|(_, _, file)| file.volume.as_str()).collect();
        // Its bases, or its bytes in the store, outlive the volume.
        let earlier = known.images.values().filter_map(|image| match &image.source {
            ImageSource::Volume { file, .. } if file.volume == id && image.key == key(file) => {
                Some((file.modified_ms, image))
            }
            _ => None,
        });
        let (_, latest) = earlier
            .max_by_key(|(modified, _)| *modified)
            .ok_or_else(|| volume_not_found(id, cluster, others))?;
        let mut record = latest.clone();
        if let ImageSource::Volume { gone, .. } = &mut record.source {
            *gone = true;
        }
        return Ok(record);
    };
    if let Some((other, _, differs)) = copies.iter().find(|(_, _, copy)| copy.bytes != file.bytes) {
        let message = format!(
            "{id} is not one file: it has {} bytes on {} and {} on {}",
            file.bytes, node.name, differs.bytes, other.name
        );
        let hint = "remove or rename the wrong one; one node is enough";
        return Err(Failure::new(Reason::InvalidConfiguration, message, hint));
    }
    let (virtual_size, packed) = match known.images.get(&key(file)) {
        Some(ImageRecord { source: ImageSource::Volume { packed, .. }, virtual_size, .. }) => {
            (*virtual_size, *packed)
        }
        _ => peek(coordinator, node, id).await.map(|probe| (probe.virtual_size, probe.packed))?,
    };
    let source = ImageSource::Volume {
        node: node.clone(),
        file: file.clone(),
        shared: storage.shared,
        packed,
        checksum: checksum.clone(),
        gone: false,
    };
    Ok(ImageRecord { key: key(file), name: image.name.clone(), source, virtual_size, blob: None })
}

async fn peek(coordinator: &Coordinator, node: &NodeId, id: &str) -> Result<Probe, Failure> {
    let request = query::Body::Peek(pb::PeekVolume { volume: id.to_owned() });
    let error = match agents::ask(coordinator, node, request).await {
        Ok(answer::Body::Peek(peek)) => return probe_peek(&peek),
        other => other.err().map(|error| error.to_string()).unwrap_or_default(),
    };
    let message = format!("{} cannot read {id}: {error}", node.name);
    Err(Failure::new(Reason::ImageUnavailable, message, "check the file and its storage"))
}

fn volume_not_found(id: &str, cluster: &ClusterName, mut others: Vec<&str>) -> Failure {
    // Uploading a container template would not help.
    if id.contains(":vztmpl/") {
        return Failure::new(
            Reason::InvalidConfiguration,
            format!("{id} names a container template, not a disk image, and no node has it"),
            "drover makes VMs; use the distribution's cloud image (qcow2 or raw)",
        );
    }
    others.sort_by_key(|other| (strsim::levenshtein(id, other), *other));
    others.dedup();
    others.truncate(MAX_NAMES_IN_HINT);
    let hint = match &others[..] {
        [] => "upload it to one node's ISO or import storage, or give a `url` or `file`".to_owned(),
        others => format!("the nearest there are {}", others.join(", ")),
    };
    let message = format!("no connected node of cluster {cluster} has {id}");
    Failure::new(Reason::ImageUnavailable, message, hint)
}
