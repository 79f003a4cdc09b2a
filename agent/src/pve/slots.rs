//! Which slots of a VM hold the disks that drover made.

use std::collections::BTreeMap;

use super::{Config, Drive};

/// Where the disks are that drover made. It writes to no others.
#[derive(Clone, Debug, Default)]
pub struct Slots {
    pub boot: Option<String>,
    /// By name.
    pub data: BTreeMap<String, DataSlot>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DataSlot {
    Attached(String),
    /// Its detachment is pending.
    Leaving(String),
    Detached {
        volume: String,
        was_at: String,
    },
}

impl DataSlot {
    pub fn key(&self) -> Option<&str> {
        match self {
            Self::Attached(key) | Self::Leaving(key) => Some(key),
            Self::Detached { .. } => None,
        }
    }
}

impl Slots {
    pub fn holds(&self, key: &str) -> bool {
        self.boot.as_deref() == Some(key) || self.data.values().any(|it| it.key() == Some(key))
    }

    /// drover's own, or else the one that has taken its place.
    pub fn boot_disk(&self, config: &Config) -> Option<Drive> {
        let own = self.boot.as_ref().and_then(|key| config.drive(key));
        own.or_else(|| config.boot_disk().filter(|disk| !self.holds(&disk.key)))
    }

    /// drover's own, or else one that has its name for a serial.
    pub fn data_disk(&self, config: &Config, name: &str) -> Option<Drive> {
        match self.data.get(name) {
            Some(slot) => config.drive(slot.key()?),
            None => config.data_disk(name),
        }
    }
}
