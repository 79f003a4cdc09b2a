//! What the storage plugins have answered so far.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use drover_proto::Vmid;
use parking_lot::Mutex;

use super::timeout_thread::TimeoutThread;
use crate::pve::storage::{Abilities, Storage};

/// Loading Proxmox's storage library takes about a second on a node that has a core to spare.
pub const LOADING_LIMIT: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub struct Plugins {
    /// Each storage as it was set up when its plugin answered.
    pub(super) abilities: Mutex<Vec<(Storage, Abilities)>>,
    /// The setup whose abilities were last asked for, and when that failed if it did.
    pub(super) asked: tokio::sync::Mutex<Option<(Setup, Option<Instant>)>>,
    /// Of the volumes whose names follow a plugin's own rule. A name never changes its owner.
    pub(super) owners: Mutex<BTreeMap<String, Option<Vmid>>>,
    pub(super) thread: TimeoutThread,
}

/// The storages, and when the node's packages last changed.
pub type Setup = (Vec<Storage>, Option<i64>);

impl Plugins {
    pub fn new() -> io::Result<Self> {
        let (abilities, asked, owners) = Default::default();
        Ok(Self { abilities, asked, owners, thread: TimeoutThread::start(LOADING_LIMIT)? })
    }
}
