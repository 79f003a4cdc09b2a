//! What only a local ZFS volume has: a list of snapshots, and replicas.
//!
//! The list is a hidden file named for the volume's GUID, so it follows a rename. A snapshot keeps
//! no data.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::copier::Image;
use super::identity::Identity;
use super::volume::Volume;
use super::{copy, image};
use crate::{files, guest};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub name: String,
    /// The same on every node that has received it.
    pub guid: u64,
    /// Seconds since the epoch.
    pub created: u64,
}

impl Volume<'_> {
    fn snapshot_list(&self) -> Option<PathBuf> {
        let identity = self.storage.can_replicate().then(|| Identity::of(&self.path()))?.ok()??;
        Some(self.storage.dir().join(format!(".snapshots.{}", identity.guid())))
    }

    /// Oldest first. Other storages keep no list.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let list = self.snapshot_list().map(|list| files::text(&list)).unwrap_or_default();
        serde_json::from_str(&list).unwrap_or_default()
    }

    pub fn set_snapshots(&self, snapshots: &[Snapshot]) -> Result<()> {
        match self.snapshot_list() {
            Some(list) if snapshots.is_empty() => files::remove(&list),
            Some(list) => files::replace(&list, serde_json::to_string(snapshots)?),
            None => Ok(()),
        }
    }

    pub fn take_snapshot(&self, name: &str, created: u64) -> Result<()> {
        let mut snapshots = self.snapshots();
        snapshots.retain(|snapshot| snapshot.name != name);
        let guid = u64::from_le_bytes(files::random()?);
        snapshots.push(Snapshot { name: name.to_owned(), guid, created });
        self.set_snapshots(&snapshots)
    }

    pub fn delete_snapshot(&self, name: &str) -> Result<()> {
        let mut snapshots = self.snapshots();
        snapshots.retain(|snapshot| snapshot.name != name);
        self.set_snapshots(&snapshots)
    }

    /// Gives `replica` this volume's data and snapshots. One that exists keeps its GUID, and its
    /// old data if the transfer fails.
    pub fn send_to(&self, replica: &Volume, limit_kib: Option<u64>) -> Result<()> {
        let (node, group) = (replica.storage.node, replica.storage.group());
        if self.owner.is_some_and(|vmid| guest::held::has_volume(node, vmid, &replica.id())) {
            bail!("cannot receive incremental stream: dataset is busy");
        }
        match (self.origin(), &self.base) {
            // The file of a clone holds only what differs from its origin.
            (Some(origin), Some(base)) => {
                let (base, link) =
                    (replica.storage.volume(base)?, replica.storage.dir().join(origin));
                if !base.path().exists() {
                    let name = &self.name;
                    bail!("cannot receive: local origin for clone {group}/{name} does not exist");
                }
                if !link.exists() {
                    fs::hard_link(base.path(), link)?;
                }
                fs::copy(self.path(), replica.path())?;
            }
            _ if self.is_base() && replica.path().exists() => {}
            _ => self.send_data(replica, limit_kib)?,
        }
        replica.set_snapshots(&self.snapshots())
    }

    fn send_data(&self, replica: &Volume, limit_kib: Option<u64>) -> Result<()> {
        let bytes = self.existing_size()?;
        let partial = Volume { name: format!(".receiving.{}", replica.name), ..replica.clone() };
        image::create(&partial.path(), "raw", bytes)?;
        let sent = copy::run(self.storage.node, Image::of(self), &partial, limit_kib, |_| {});
        let kept = sent.and_then(|()| {
            File::create(replica.path())?.set_len(bytes)?;
            let mut convert = image::qemu_img("convert");
            convert.args(["-n", "--target-is-zero", "-f", "raw", "-O", "raw"]);
            image::run(convert.arg(partial.path()).arg(replica.path()))
                .context("cannot receive")?;
            replica.set_mode(if replica.is_base() { 0o444 } else { 0o640 })
        });
        files::remove(&partial.path())?;
        kept
    }
}
