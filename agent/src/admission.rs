//! How many commands run at once, so that drover never causes a lock timeout by itself and guests keep their I/O.

mod window;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Semaphore, watch};

use self::window::{Place, Window};
use crate::pve::storage::Storage;

/// A command that takes longer than this is waiting for a disk, not using a core.
const BUSY_TIME: Duration = Duration::from_secs(3);
/// Half of the time for which Proxmox waits for a lock.
const SLOW: Duration = Duration::from_secs(5);
/// Light commands begin with so many at once, and earn more by being quick.
const FIRST_TURNS: usize = 4;
/// Slowness alone narrows no further, since some storages are slow however few use them.
const FEWEST_WHEN_SLOW: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Weight {
    /// Holds the storage's lock for a moment at most.
    Light,
    /// Moves a disk's worth of data.
    Copy,
    /// Only waits for a guest.
    Waiting,
}

/// How a command fared.
#[derive(Clone, Copy, Default)]
pub struct Experience {
    /// Unset where that says nothing of the node.
    pub took: Option<Duration>,
    /// For one of Proxmox's locks.
    pub waited: bool,
    pub timed_out: bool,
}

/// A storage's id, and a kind of work on it.
type Lane = (String, Weight);

fn lane(storage: Option<&Storage>, weight: Weight) -> Lane {
    (storage.map(|storage| storage.id.clone()).unwrap_or_default(), weight)
}

pub struct Admission {
    cores: Arc<Semaphore>,
    copies: usize,
    lanes: Mutex<HashMap<Lane, Arc<Window>>>,
}

pub struct Permit {
    lane: Lane,
    place: Place,
    /// The core is held while this is sent to in time.
    busy: watch::Sender<()>,
}

impl Permit {
    /// Lets a guest's next light command follow at once, so that guests are finished one after
    /// another and each starts as soon as it can.
    pub fn renewed(mut self, storage: Option<&Storage>, weight: Weight) -> Option<Self> {
        let fits = weight == Weight::Light && self.lane == lane(storage, weight);
        (fits && self.place.renew() && self.busy.send(()).is_ok()).then_some(self)
    }

    /// Narrows or widens the lane by how its command fared.
    pub fn note(&self, Experience { took, waited, timed_out }: Experience) {
        let took = took.filter(|_| self.lane.1 == Weight::Light).unwrap_or_default();
        match () {
            () if timed_out || (waited && took > SLOW) => self.place.narrow(|width| width / 2),
            () if took > SLOW && self.place.width() < FEWEST_WHEN_SLOW => self.place.widen(),
            () if took > SLOW => self.place.narrow(|width| (width - 1).max(FEWEST_WHEN_SLOW)),
            () if took < SLOW / 2 || self.place.width() < FEWEST_WHEN_SLOW => self.place.widen(),
            () => {}
        }
    }
}

impl Admission {
    pub fn new(copies: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        Self {
            cores: Arc::new(Semaphore::new((cores * 2).clamp(4, 16))),
            copies,
            lanes: Mutex::default(),
        }
    }

    /// Commands on a hung storage use up that storage's turns and no other's.
    pub async fn admit(&self, storage: Option<&Storage>, weight: Weight) -> Permit {
        let (first, most) = match weight {
            Weight::Copy => (self.copies, self.copies),
            // A cluster lock is polled and has no queue, and other nodes want it too.
            Weight::Light if storage.is_some_and(Storage::is_shared) => (2, 2),
            Weight::Light => (FIRST_TURNS, 8),
            Weight::Waiting => (64, 64),
        };
        let lane = lane(storage, weight);
        let window = crate::lock(&self.lanes)
            .entry(lane.clone())
            .or_insert_with(|| Window::new(first, most))
            .clone();
        let place = window.enter().await;
        let core = self.cores.clone().acquire_owned().await;
        let (busy, mut renewals) = watch::channel(());
        tokio::spawn(async move {
            while let Ok(Ok(())) = tokio::time::timeout(BUSY_TIME, renewals.changed()).await {}
            drop(core);
        });
        Permit { lane, place, busy }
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

    /// Admits as many as may run at once, lets them all fare alike, and gives their number.
    async fn round(admission: &Admission, experience: Experience) -> usize {
        let mut permits = Vec::new();
        while let Ok(permit) =
            tokio::time::timeout(Duration::from_millis(50), admission.admit(None, Weight::Light))
                .await
        {
            permits.push(permit);
        }
        permits.iter().for_each(|permit| permit.note(experience));
        permits.len()
    }

    #[tokio::test]
    async fn it_narrows_once_per_round_of_timeouts_or_slow_calls_and_widens_again() {
        let admission = Admission { cores: Arc::new(Semaphore::new(99)), ..Admission::new(1) };
        let taking = |seconds| Experience {
            took: Some(Duration::from_secs(seconds)),
            ..Experience::default()
        };
        let (quick, slow) = (taking(1), taking(9));
        let timeout = Experience { timed_out: true, waited: true, ..taking(11) };
        let rounds =
            [quick, timeout, slow, slow, slow, timeout, timeout, slow, quick, quick, quick];
        let mut widths = Vec::new();
        for experience in rounds {
            widths.push(round(&admission, experience).await);
        }
        assert_eq!(widths, [4, 8, 4, 3, 2, 2, 1, 1, 2, 4, 8]);
    }
}
