//! The agent's parsers, beside a node that has no files.

use std::path::{Path, PathBuf};

#[path = "../../agent/src/pve/call.rs"]
pub mod call;
#[path = "../../agent/src/pve/config.rs"]
pub mod config;
#[path = "../../agent/src/pve/drive.rs"]
pub mod drive;
#[path = "../../agent/src/pve/facts.rs"]
pub mod facts;
#[path = "../../agent/src/pve/props.rs"]
pub mod props;
#[path = "../../agent/src/pve/storage.rs"]
pub mod storage;
#[path = "../../agent/src/pve/task.rs"]
pub mod task;
#[path = "../../agent/src/pve/configure.rs"]
pub mod configure;

pub struct Node {
    pub name: String,
}

impl Node {
    fn path(&self, absolute: impl AsRef<Path>) -> PathBuf {
        absolute.as_ref().to_owned()
    }

    fn read(&self, _: impl AsRef<Path>) -> std::io::Result<Option<String>> {
        Ok(None)
    }

    fn abilities_of(&self, _: &storage::Storage) -> Option<storage::Abilities> {
        None
    }
}

mod process {
    pub struct ProcessId;

    impl ProcessId {
        pub fn of_this_boot(_: i32, _: u64) -> Self {
            Self
        }
    }
}
