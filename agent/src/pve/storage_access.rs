//! Reads this node's storages, each within the storage timeout and through the shared caches.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_proto::pb;

use super::stamps::{self, Listings, Stamps};
use super::volumes::VolumeCache;
use super::{Node, Runner, Storage, same_volume};

/// The error says why the storage is unavailable.
type Result<T> = std::result::Result<T, String>;

pub struct StorageAccess {
    node: Node,
    runner: Arc<Runner>,
    timeout: Duration,
    volumes: VolumeCache,
    listings: Listings,
}

impl StorageAccess {
    pub fn new(node: Node, runner: Arc<Runner>, timeout: Duration) -> Self {
        Self { node, runner, timeout, volumes: Default::default(), listings: Default::default() }
    }

    /// Runs file operations on a storage's folder.
    pub async fn visit<T: Send + 'static>(
        &self,
        id: &str,
        work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.volumes.visit(id, self.timeout, work).await
    }

    /// The guests' volumes, from a listing that began no earlier than `since`.
    pub async fn volumes(&self, storage: &Storage, since: Instant) -> Result<Arc<Vec<pb::Volume>>> {
        self.volumes.volumes((&self.node, &self.runner), storage, since, self.timeout).await
    }

    pub async fn files(&self, storage: &Storage) -> Result<Vec<pb::VolumeFile>> {
        self.volumes.files(&self.node, storage, self.timeout).await
    }

    /// Of volumes on the storage `id`.
    pub async fn stamps(
        &self,
        id: &str,
        volumes: BTreeSet<String>,
        since: Instant,
    ) -> Result<Stamps> {
        let storage = self.node.storage(id).map_err(|error| error.to_string())?;
        let storage = storage.ok_or_else(|| format!("{} has no storage {id}", self.node.name))?;
        if let Some(images) = storage.folder("images").filter(|_| storage.is_file_based()) {
            let images = self.node.path(images);
            return self.visit(id, move || stamps::of_files(&images, volumes)).await;
        }
        if let Some(listing) = self.listings.text(&self.runner, &storage, since, self.timeout).await
        {
            let listing = listing?;
            let stamped = |it: String| stamps::find_in(&listing, &it).map(|stamp| (it, stamp));
            return Ok(volumes.into_iter().filter_map(stamped).collect());
        }
        let listed = self.volumes(&storage, since).await?;
        let exists = |it: &String| listed.iter().any(|held| same_volume(&held.id, it));
        let stamped = |it: String| (it.clone(), stamps::by_name(&it));
        Ok(volumes.into_iter().filter(exists).map(stamped).collect())
    }
}
