//! Whether the orders that the drivers hold are the coordinator's word of now.
//!
//! A consent may have been taken back while the agent was down or cut off, so erasing waits for this.

use std::sync::Mutex;

use drover_proto::pb;

use crate::lock;

/// An assignment's epoch and generation.
type Edition = (u64, u64);

#[derive(Default)]
pub struct Freshness {
    /// The first assignment on the present connection.
    offered: Mutex<Option<Edition>>,
    dealt: Mutex<Edition>,
}

impl Freshness {
    pub fn offered(&self, assignment: &pb::Assignment) {
        lock(&self.offered).get_or_insert((assignment.epoch, assignment.generation));
    }

    pub fn dealt(&self, assignment: &pb::Assignment) {
        *lock(&self.dealt) = (assignment.epoch, assignment.generation);
    }

    pub fn disconnected(&self) {
        *lock(&self.offered) = None;
    }

    pub fn is_fresh(&self) -> bool {
        lock(&self.offered).is_some_and(|offered| offered <= *lock(&self.dealt))
    }
}
