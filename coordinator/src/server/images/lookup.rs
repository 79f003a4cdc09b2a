//! Finds out what each image of a fleet is, so that a wrong one is refused before anything is made.

use std::collections::BTreeMap;

use drover_proto::WebUrl;
use drover_proto::pb::bake_request::Choice;
use drover_proto::pb::{answer, query};
use futures_util::future::join_all;
use sha2::{Digest, Sha256};

use super::bakes::{BakeLookup, Chosen};
use crate::fleet::bake::Bake;
use crate::fleet::{ChecksumSpec, Fleet, Image, ImageOrigin};
use crate::images::{Probe, probe_peek, probe_url, resolve_checksum, verify_local};
use crate::plan::{self, ImageFacts, ImageLookups};
use crate::server::agents;
use crate::server::prelude::*;

const MAX_NAMES_IN_HINT: usize = 5;

#[derive(Default)]
pub struct FleetImages {
    pub lookups: ImageLookups,
    /// To be stored for those that the plan turns out to need.
    pub records: BTreeMap<ImageKey, ImageRecord>,
    /// The key of each baked image whose source was found.
    pub baked: BTreeMap<ImageOrigin, ImageKey>,
}

impl FleetImages {
    pub fn key_of(&self, bake: &Bake) -> Option<&ImageKey> {
        self.baked.get(&bake.image.origin)
    }

    fn add(&mut self, usage: (ImageOrigin, ClusterName), record: Found) {
        let facts = record.map(|record| {
            let (key, on_node) = (record.key.clone(), record.node().cloned());
            let facts = ImageFacts { key: key.clone(), virtual_size: record.virtual_size, on_node };
            self.records.insert(key, record);
            facts
        });
        self.lookups.insert(usage, facts);
    }

    /// Its source is the one on the cluster where it is `baked_on`, so that all clusters get one image.
    fn find_bake(
        &mut self,
        lookup: &BakeLookup,
        bake: &Bake,
        baked_on: &ClusterName,
        choice: Choice,
    ) -> Option<Found> {
        let from = self.lookups.get(&(bake.from.origin.value.clone(), baked_on.clone()))?;
        let chosen = match from {
            Ok(from) => lookup.choose(bake, self.records.get(&from.key)?, choice),
            Err(failure) => Err(failure.clone()),
        };
        Some(chosen.map(|Chosen { image, withdrawn }| {
            self.baked.insert(bake.image.origin.value.clone(), image.key.clone());
            self.records.extend(
                withdrawn.into_iter().chain([image.clone()]).map(|it| (it.key.clone(), it)),
            );
            image
        }))
    }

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
    let mut uses: BTreeMap<_, Vec<&Image>> = BTreeMap::new();
    let (known, baked_on) = {
        let records = &coordinator.read().records;
        let joined = plan::Joined::of(records);
        for (group, image) in fleet.images() {
            if let Ok(cluster) = joined.cluster_of(group) {
                uses.entry((image.origin.value.clone(), cluster)).or_default().push(image);
            }
        }
        let baked_on =
            Vec::from_iter(fleet.bakes.iter().map(|it| joined.cluster_of(&it.group).ok()));
        (Records { images: records.images.clone(), ..Records::default() }, baked_on)
    };
    let (baked, uses): (BTreeMap<_, _>, BTreeMap<_, _>) =
        uses.into_iter().partition(|((origin, _), _)| matches!(origin, ImageOrigin::Baked(_)));
    let lookup = Lookup { coordinator, known, source, inventories };
    let lookups = uses.iter().map(|((origin, cluster), it)| lookup.any(origin, cluster, it));
    let records = join_all(Vec::from_iter(lookups)).await;
    let mut found = FleetImages::default();
    uses.into_keys().zip(records).for_each(|(usage, record)| found.add(usage, record));

    let (store, secrets) = (&coordinator.images, &coordinator.secret_key);
    let bakes = BakeLookup { fleet: &fleet.name, known: &lookup.known, store, secrets };
    for (bake, home) in fleet.bakes.iter().zip(&baked_on) {
        let Some(home) = home else { continue };
        let request = source
            .bake
            .as_ref()
            .filter(|_| fleet.bakes.last().is_some_and(|it| std::ptr::eq(it, bake)));
        let choice = request.map_or(Choice::IfMissing, pb::BakeRequest::choice);
        let Some(record) = found.find_bake(&bakes, bake, home, choice) else { continue };
        let origin = &bake.image.origin.value;
        let used_on = baked.keys().filter(|(it, _)| it == origin).map(|(_, cluster)| cluster);
        for cluster in used_on.chain([home]) {
            found.add((origin.clone(), cluster.clone()), record.clone());
        }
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

/// The image that a URL stands for until `image update`.
pub fn pinned<'a>(records: &'a Records, address: &WebUrl) -> Option<&'a ImageRecord> {
    records.images.values().find(
        |it| matches!(&it.source, ImageSource::Url { url, pinned: true, .. } if url == address),
    )
}

type Found = Result<ImageRecord, Failure>;

struct Lookup<'a> {
    coordinator: &'a Coordinator,
    /// A copy of the image records, and no others.
    known: Records,
    source: &'a pb::FleetSource,
    inventories: &'a Inventories,
}

impl Lookup<'_> {
    async fn any(&self, origin: &ImageOrigin, cluster: &ClusterName, entries: &[&Image]) -> Found {
        let image = with_checksum(entries)?;
        match origin {
            ImageOrigin::File(path) => self.file(image, path).await,
            ImageOrigin::Url(url) => self.url(image, url).await,
            ImageOrigin::Volume(id) => self.volume(image, id, cluster).await,
            ImageOrigin::Baked(_) => Err(Failure::new(
                Reason::ImageUnavailable,
                "it is baked, and has no source of its own",
                "",
            )),
        }
    }

    async fn file(&self, image: &Image, path: &str) -> Found {
        let Self { coordinator, source, .. } = self;
        let unread = || {
            let message = format!("{path} was not read");
            Failure::new(Reason::ImageUnavailable, message, "run `drover` where the file is")
        };
        let local = source.images.get(path).ok_or_else(unread)?;
        local.failure.clone().map_or(Ok(()), Err)?;
        let key: ImageKey = local.sha256.parse().map_err(|_| unread())?;
        // No file has the key of a baked image for its checksum, and claiming so must not give one away.
        if self.known.images.get(&key).is_some_and(|it| it.bake().is_some()) {
            return Err(unread());
        }
        if let Some(spec) = image.checksum.as_deref() {
            verify_local(local, &resolve_checksum(&coordinator.http, spec, path).await?, path)?;
        }
        let stored_size = || Some(coordinator.images.get(&key)?.virtual_size);
        let virtual_size = local.virtual_bytes.map(Size).or_else(stored_size);
        let source = ImageSource::File { path: path.to_owned() };
        Ok(ImageRecord { key, name: image.name.clone(), source, virtual_size, blob: None })
    }

    async fn checksum(&self, image: &Image, at: &str) -> Result<Option<String>, Failure> {
        let Some(spec) = image.checksum.as_deref() else { return Ok(None) };
        Ok(Some(resolve_checksum(&self.coordinator.http, spec, at).await?.to_string()))
    }

    async fn url(&self, image: &Image, address: &WebUrl) -> Found {
        let Self { coordinator, known, .. } = self;
        let spec = image.checksum.as_deref();
        let stated = matches!(spec, Some(ChecksumSpec::Sha256(_) | ChecksumSpec::Sha512(_)));
        if let Some(pinned) = pinned(known, address).filter(|_| !stated) {
            return Ok(pinned.clone());
        }
        let checksum = self.checksum(image, address.expose()).await?;
        let mut earlier = known.images.values().filter_map(|image| match &image.source {
            ImageSource::Url { url, checksum: Some(sum), .. } if url == address => {
                Some((&image.key, sum))
            }
            _ => None,
        });
        let new_key = |version: &str| key_of(&["url", address.expose(), version]);
        let key = match &checksum {
            // Writing down the checksum of bytes already downloaded makes no other image of them.
            Some(sum) => {
                earlier.find(|it| it.1 == sum).map_or_else(|| new_key(sum), |it| it.0.clone())
            }
            // Without a checksum, only the downloads before it tell this one from them.
            None => new_key(&String::from_iter(earlier.map(|(key, _)| key.as_str()))),
        };
        let virtual_size = match known.images.get(&key) {
            Some(record) if coordinator.images.get(&key).is_some() => return Ok(record.clone()),
            _ => probe_url(&coordinator.http, address.expose()).await?.virtual_size,
        };
        let pinned = pinned(known, address).is_some_and(|pinned| pinned.key == key);
        let source = ImageSource::Url { url: address.clone(), checksum, pinned };
        Ok(ImageRecord { key, name: image.name.clone(), source, virtual_size, blob: None })
    }

    async fn volume(&self, image: &Image, id: &str, cluster: &ClusterName) -> Found {
        let Self { coordinator, known, inventories, .. } = self;
        let mut files: Vec<(&NodeId, &pb::Storage, &pb::VolumeFile)> = Vec::new();
        for (node, inventory) in inventories.iter().filter(|(node, _)| node.cluster == *cluster) {
            for storage in &inventory.storages {
                files.extend(storage.files.iter().map(|file| (node, storage, file)));
            }
        }
        let mut copies = Vec::from_iter(files.iter().copied().filter(|it| it.2.volume == id));
        let checksum = self.checksum(image, id).await?;
        let sum = checksum.as_deref().unwrap_or_default();
        let key = |file: &pb::VolumeFile| {
            let (bytes, modified) = (file.bytes.to_string(), file.modified_ms.to_string());
            key_of(&["volume", cluster, id, &bytes, &modified, sum])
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
            let latest = earlier.max_by_key(|(modified, _)| *modified);
            let mut record = latest.ok_or_else(|| volume_not_found(id, cluster, others))?.1.clone();
            if let ImageSource::Volume { gone, .. } = &mut record.source {
                *gone = true;
            }
            return Ok(record);
        };
        if let Some((other, _, differs)) = copies.iter().find(|it| it.2.bytes != file.bytes) {
            let message = format!(
                "{id} is not one file: it has {} bytes on {} and {} on {}",
                file.bytes, node.name, differs.bytes, other.name
            );
            let hint = "remove or rename the wrong one; one node is enough";
            return Err(Failure::new(Reason::InvalidConfiguration, message, hint));
        }
        let key = key(file);
        let (virtual_size, packed) = match known.images.get(&key) {
            Some(ImageRecord {
                source: ImageSource::Volume { packed, .. }, virtual_size, ..
            }) => (*virtual_size, *packed),
            _ => peek(coordinator, node, id).await.map(|it| (it.virtual_size, it.packed))?,
        };
        let source = ImageSource::Volume {
            node: node.clone(),
            file: file.clone(),
            shared: storage.shared,
            packed,
            checksum,
            gone: false,
        };
        Ok(ImageRecord { key, name: image.name.clone(), source, virtual_size, blob: None })
    }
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
