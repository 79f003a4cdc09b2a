//! Limits how many commands run at once, so that drover never causes a lock timeout by itself and guests keep their I/O.

mod window;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use self::window::{Slot, Window};
use crate::pve::Storage;

/// A command that takes longer than this is waiting for a disk, not using a core.
const BUSY_TIME: Duration = Duration::from_secs(3);
/// Half of the time for which Proxmox waits for a lock.
const SLOW: Duration = Duration::from_secs(5);
/// Light commands begin with so many at once, and earn more by being quick.
const INITIAL_WIDTH: usize = 4;
/// Slowness alone narrows no further, since some storages are slow however few use them.
const MIN_WIDTH_WHEN_SLOW: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Default)]
pub enum Weight {
    /// Holds the storage's lock for a moment at most.
    #[default]
    Light,
    /// Moves a disk's worth of data.
    Copy,
    /// Only waits for a guest.
    Waiting,
}

/// How a command went.
#[derive(Clone, Copy, Default)]
pub struct Feedback {
    /// Unset where that says nothing of the node.
    pub took: Option<Duration>,
    /// It had to wait for one of Proxmox's locks.
    pub waited: bool,
    pub timed_out: bool,
}

/// A storage's id, and a kind of work on it.
type Lane = (String, Weight);

fn lane(storage: Option<&Storage>, weight: Weight) -> Lane {
    (storage.map(|storage| storage.id.clone()).unwrap_or_default(), weight)
}

pub struct CommandQueue {
    cores: Arc<Semaphore>,
    copies: usize,
    lanes: Mutex<HashMap<Lane, Arc<Window>>>,
}

pub struct Permit {
    lane: Lane,
    slot: Slot,
    /// The core is held while this is sent to in time.
    busy: watch::Sender<()>,
}

impl Permit {
    /// Lets a guest's next light command follow at once, so that guests are finished one after
    /// another and each starts as soon as it can.
    pub fn renewed(mut self, storage: Option<&Storage>, weight: Weight) -> Option<Self> {
        let fits = weight == Weight::Light && self.lane == lane(storage, weight);
        (fits && self.slot.renew() && self.busy.send(()).is_ok()).then_some(self)
    }

    /// Narrows or widens the lane by how its command went.
    pub fn adjust(&self, Feedback { took, waited, timed_out }: Feedback) {
        let took = took.filter(|_| self.lane.1 == Weight::Light).unwrap_or_default();
        match () {
            () if timed_out || (waited && took > SLOW) => self.slot.narrow(|width| width / 2),
            () if took > SLOW && self.slot.width() < MIN_WIDTH_WHEN_SLOW => self.slot.widen(),
            () if took > SLOW => self.slot.narrow(|width| (width - 1).max(MIN_WIDTH_WHEN_SLOW)),
            () if took < SLOW / 2 || self.slot.width() < MIN_WIDTH_WHEN_SLOW => self.slot.widen(),
            () => {}
        }
    }
}

impl CommandQueue {
    pub fn new(copies: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        let cores = Arc::new(Semaphore::new((cores * 2).clamp(6, 16)));
        Self { cores, copies, lanes: Mutex::default() }
    }

    /// Commands on a hung storage use up that storage's permits and no other's.
    pub async fn admit(&self, storage: Option<&Storage>, weight: Weight) -> Permit {
        let (initial, max) = match weight {
            Weight::Copy => (self.copies, self.copies),
            // A cluster lock is polled and has no queue, and other nodes want it too.
            Weight::Light if storage.is_some_and(Storage::is_shared) => (2, 2),
            Weight::Light => (INITIAL_WIDTH, 8),
            Weight::Waiting => (64, 64),
        };
        let lane = lane(storage, weight);
        let new = || Window::new(initial, max);
        let window = self.lanes.lock().entry(lane.clone()).or_insert_with(new).clone();
        let slot = window.enter().await;
        let core = self.cores.clone().acquire_owned().await;
        let (busy, mut renewals) = watch::channel(());
        tokio::spawn(async move {
            while let Ok(Ok(())) = tokio::time::timeout(BUSY_TIME, renewals.changed()).await {}
            drop(core);
        });
        Permit { lane, slot, busy }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_permit_is_kept_only_from_one_light_command_to_the_next() {
        let queue = CommandQueue::new(1);
        for (first, second, kept) in [
            (Weight::Light, Weight::Light, true),
            (Weight::Light, Weight::Copy, false),
            (Weight::Copy, Weight::Light, false),
            (Weight::Copy, Weight::Copy, false),
        ] {
            let permit = queue.admit(None, first).await;
            assert_eq!(permit.renewed(None, second).is_some(), kept, "{first:?} {second:?}");
        }
    }

    /// Admits as many as may run at once, gives them all the same feedback, and gives their number.
    async fn round(queue: &CommandQueue, feedback: Feedback) -> usize {
        let mut permits = Vec::new();
        while let Ok(permit) =
            tokio::time::timeout(Duration::from_millis(50), queue.admit(None, Weight::Light)).await
        {
            permits.push(permit);
        }
        permits.iter().for_each(|permit| permit.adjust(feedback));
        permits.len()
    }

    #[tokio::test]
    async fn it_narrows_once_per_round_of_timeouts_or_slow_calls_and_widens_again() {
        let queue = CommandQueue { cores: Arc::new(Semaphore::new(99)), ..CommandQueue::new(1) };
        let taking =
            |seconds| Feedback { took: Some(Duration::from_secs(seconds)), ..Feedback::default() };
        let (quick, slow) = (taking(1), taking(9));
        let timeout = Feedback { timed_out: true, waited: true, ..taking(11) };
        let rounds =
            [quick, timeout, slow, slow, slow, timeout, timeout, slow, quick, quick, quick];
        let mut widths = Vec::new();
        for feedback in rounds {
            widths.push(round(&queue, feedback).await);
        }
        assert_eq!(widths, [4, 8, 4, 3, 2, 2, 1, 1, 2, 4, 8]);
    }
}
