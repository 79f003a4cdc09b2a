//! How many commands run at once, so that drover never causes a lock timeout by itself and guests keep their I/O.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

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

/// A storage's id, and a kind of work on it.
type Lane = (String, Weight);

fn lane(storage: Option<&Storage>, weight: Weight) -> Lane {
    (storage.map(|storage| storage.id.clone()).unwrap_or_default(), weight)
}

pub struct Admission {
    cores: Arc<Semaphore>,
    copies: usize,
    storages: Mutex<HashMap<Lane, Arc<Semaphore>>>,
}

pub struct Permit {
    lane: Lane,
    _storage: Option<OwnedSemaphorePermit>,
    /// The core is held while this is sent to in time.
    busy: watch::Sender<()>,
}

impl Permit {
    /// Lets a guest's next light command follow at once, so that guests are finished one after
    /// another and each starts as soon as it can.
    pub fn renewed(self, storage: Option<&Storage>, weight: Weight) -> Option<Self> {
        let fits = weight == Weight::Light && self.lane == lane(storage, weight);
        (fits && self.busy.send(()).is_ok()).then_some(self)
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
        let lane = lane(storage, weight);
        let queue = crate::lock(&self.storages)
            .entry(lane.clone())
            .or_insert_with(|| Arc::new(Semaphore::new(turns)))
            .clone();
        let storage = queue.acquire_owned().await.ok();
        let core = self.cores.clone().acquire_owned().await;
        let (busy, mut renewals) = watch::channel(());
        tokio::spawn(async move {
            while let Ok(Ok(())) = tokio::time::timeout(BUSY_TIME, renewals.changed()).await {}
            drop(core);
        });
        Permit { lane, _storage: storage, busy }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_turn_is_kept_only_from_one_light_command_to_the_next() {
        let admission = Admission::new(1);
        for (first, second, kept) in [
            (Weight::Light, Weight::Light, true),
            (Weight::Light, Weight::Copy, false),
            (Weight::Copy, Weight::Light, false),
            (Weight::Copy, Weight::Copy, false),
        ] {
            let permit = admission.admit(None, first).await;
            assert_eq!(permit.renewed(None, second).is_some(), kept, "{first:?} {second:?}");
        }
    }
}
