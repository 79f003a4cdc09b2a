//! How many commands run at once, so that drover never causes a lock timeout by itself and guests keep their I/O.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::pve::storage::Storage;

/// A command that takes longer than this is waiting for a disk, not using a core.
const BUSY_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Weight {
    /// Holds the storage's lock for a moment at most.
    Light,
    /// Moves a disk's worth of data.
    Copy,
    /// Only waits for a guest.
    Waiting,
}

pub struct Admission {
    cores: Arc<Semaphore>,
    copies: usize,
    storages: Mutex<HashMap<(String, Weight), Arc<Semaphore>>>,
}

pub struct Permit {
    _storage: Option<OwnedSemaphorePermit>,
    core: tokio::task::JoinHandle<()>,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.core.abort();
    }
}

impl Admission {
    pub fn new(copies: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        Self {
            cores: Arc::new(Semaphore::new((cores * 2).clamp(4, 16))),
            copies,
            storages: Mutex::default(),
        }
    }

    /// Commands on a hung storage use up that storage's turns and no other's.
    pub async fn admit(&self, storage: Option<&Storage>, weight: Weight) -> Permit {
        let turns = match weight {
            Weight::Copy => self.copies,
            // A cluster lock is polled and has no queue, and other nodes want it too.
            Weight::Light if storage.is_some_and(Storage::is_shared) => 2,
            Weight::Light => 8,
            Weight::Waiting => 64,
        };
        let key = (storage.map(|storage| storage.id.clone()).unwrap_or_default(), weight);
        let queue = crate::lock(&self.storages)
            .entry(key)
            .or_insert_with(|| Arc::new(Semaphore::new(turns)))
            .clone();
        let storage = queue.acquire_owned().await.ok();
        let core = self.cores.clone().acquire_owned().await;
        let core = tokio::spawn(async move {
            tokio::time::sleep(BUSY_TIME).await;
            drop(core);
        });
        Permit { _storage: storage, core }
    }
}
