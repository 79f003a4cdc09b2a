//! Whether the drivers hold the coordinator's current orders.
//!
//! A consent may have been taken back while the agent was down or disconnected, so erasing waits for this.

use drover_proto::pb;
use parking_lot::Mutex;

/// An assignment's epoch and generation.
type Version = (u64, u64);

#[derive(Default)]
pub struct OrderSync {
    /// The first assignment on the present connection.
    received: Mutex<Option<Version>>,
    /// The last assignment that was handed to the drivers.
    dispatched: Mutex<Version>,
}

impl OrderSync {
    pub fn received(&self, assignment: &pb::Assignment) {
        self.received.lock().get_or_insert((assignment.epoch, assignment.generation));
    }

    pub fn dispatched(&self, assignment: &pb::Assignment) {
        *self.dispatched.lock() = (assignment.epoch, assignment.generation);
    }

    pub fn disconnected(&self) {
        *self.received.lock() = None;
    }

    pub fn is_current(&self) -> bool {
        self.received.lock().is_some_and(|received| received <= *self.dispatched.lock())
    }
}
