//! The storages of `storage.cfg`, and where each keeps its files on a node.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::lock::{self, Lock, Mode};
use super::props::{Props, split_list};
use super::sections::{self, Entry};
use super::volume::{CONTENT_FOLDERS, Volume};
use super::{args, cfs};
use crate::faults::{self, Health};
use crate::files;
use crate::node::{Node, Vmid};

/// The ways a storage can behave. Other storage types act like the nearest of these.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Files,
    LvmThin,
    Lvm,
    Zfs,
}

#[derive(Clone)]
pub struct Storage<'a> {
    pub node: &'a Node,
    pub entry: Entry,
    pub family: Family,
}

impl<'a> Storage<'a> {
    pub fn all(node: &'a Node) -> Vec<Self> {
        let entries = sections::parse(&files::text(&cfs::path(node, "storage.cfg")));
        let storage = |entry: Entry| {
            let family = match entry.kind.as_str() {
                "lvmthin" => Family::LvmThin,
                "lvm" | "drbd" => Family::Lvm,
                "zfspool" | "zfs" | "rbd" => Family::Zfs,
                _ => Family::Files,
            };
            Self { node, entry, family }
        };
        entries.into_iter().map(storage).collect()
    }

    pub fn enabled(node: &'a Node) -> Vec<Self> {
        Self::all(node).into_iter().filter(|storage| storage.check_enabled().is_ok()).collect()
    }

    pub fn find(node: &'a Node, id: &str) -> Result<Self> {
        let found = Self::all(node).into_iter().find(|storage| storage.id() == id);
        found.with_context(|| format!("storage '{id}' does not exist"))
    }

    /// A storage that new disks are to go on.
    pub fn for_images(node: &'a Node, id: &str) -> Result<Self> {
        let storage = Self::find(node, id)?;
        if !storage.holds("images") {
            return Err(args::invalid(
                "storage",
                format!("storage '{id}' does not support vm images"),
            ));
        }
        Ok(storage)
    }

    pub fn id(&self) -> &str {
        &self.entry.id
    }

    pub fn holds(&self, content: &str) -> bool {
        split_list(self.entry.get("content").unwrap_or("images")).any(|held| held == content)
    }

    pub fn is_shared(&self) -> bool {
        const ALWAYS: [&str; 8] =
            ["nfs", "cifs", "cephfs", "glusterfs", "rbd", "zfs", "pbs", "drbd"];
        self.entry.flag("shared") || ALWAYS.contains(&self.entry.kind.as_str())
    }

    /// LINSTOR's plugin names a disk `pm-HEX_VMID`.
    pub fn is_linstor(&self) -> bool {
        self.entry.kind == "drbd"
    }

    pub fn can_replicate(&self) -> bool {
        self.entry.kind == "zfspool"
    }

    pub fn supports(&self, format: &str) -> bool {
        let takes_any = self.family == Family::Files && !self.is_btrfs();
        format == "raw" || takes_any && matches!(format, "qcow2" | "vmdk")
    }

    /// It lists only raw among its formats, yet makes a qcow2 file when told to.
    pub fn is_btrfs(&self) -> bool {
        self.entry.kind == "btrfs"
    }

    /// The volume group or ZFS pool.
    pub fn group(&self) -> &str {
        self.entry.get("vgname").or(self.entry.get("pool")).unwrap_or(self.id())
    }

    pub fn dir(&self) -> PathBuf {
        self.node.path(&match (self.family, self.entry.get("path")) {
            (Family::Files, Some(path)) => path.to_owned(),
            (Family::Files, None) => format!("mnt/pve/{}", self.id()),
            (Family::Zfs, _) => format!("dev/zvol/{}", self.group()),
            (Family::Lvm | Family::LvmThin, _) => format!("dev/{}", self.group()),
        })
    }

    /// The folder for one kind of content, on a file storage.
    pub fn folder(&self, content: &str) -> PathBuf {
        let moved = Props::parse(self.entry.get("content-dirs").unwrap_or_default(), &[]);
        let usual = CONTENT_FOLDERS.iter().find(|(name, _)| *name == content);
        let folder = moved.get(content).or(usual.map(|(_, folder)| *folder)).unwrap_or(content);
        self.dir().join(folder.trim_start_matches('/'))
    }

    /// Makes the storage's folders. A shared one is a link into the cluster's directory.
    pub fn mount(&self) -> Result<()> {
        let dir = self.dir();
        if !dir.exists() && self.is_shared() {
            let common = self.node.common("storage").join(self.id());
            files::make_dir(&common)?;
            files::make_dir(dir.parent().unwrap_or(&dir))?;
            files::link(common, &dir)?;
        }
        if self.family != Family::Files {
            return files::make_dir(&dir);
        }
        let mut held = CONTENT_FOLDERS.iter().filter(|(content, _)| self.holds(content));
        held.try_for_each(|(content, _)| files::make_dir(&self.folder(content)))
    }

    pub fn check_enabled(&self) -> Result<()> {
        let (id, name) = (self.id(), &self.node.spec.name);
        if self.entry.flag("disable") {
            bail!("storage '{id}' is disabled");
        }
        if self.entry.get("nodes").is_some_and(|nodes| split_list(nodes).all(|node| node != name)) {
            bail!("storage '{id}' is not available on node '{name}'");
        }
        Ok(())
    }

    /// Comes before any use. Blocks while the storage hangs.
    pub fn activate(&self) -> Result<()> {
        self.check_enabled()?;
        let (id, group) = (self.id(), self.group());
        if faults::health_when_responsive(self.node, id)? != Health::Offline {
            return self.mount();
        }
        match self.family {
            _ if self.is_shared() => bail!("storage '{id}' is not online"),
            Family::Files => bail!(
                "unable to activate storage '{id}' - directory '{}' does not exist or is unreachable",
                self.node.shown(&self.dir())
            ),
            Family::Lvm => bail!("no such volume group '{group}'"),
            Family::LvmThin => bail!("no such logical volume {group}/{}", self.thin_pool()),
            Family::Zfs => bail!(
                "could not activate storage '{id}', zfs error: cannot import '{}': no such pool available",
                group.split('/').next().unwrap_or(group)
            ),
        }
    }

    pub fn thin_pool(&self) -> &str {
        self.entry.get("thinpool").unwrap_or("data")
    }

    pub fn lock(&self) -> Result<Lock> {
        if self.is_shared() {
            return lock::cluster(self.node, &format!("storage-{}", self.id()));
        }
        let path = format!("/var/lock/pve-manager/pve-storage-{}", self.id());
        lock::file(self.node, &path, Mode::Exclusive, self.node.patience(10))
    }

    /// The disk images, of one VM or of all, sorted by volume id.
    pub fn images(&self, owner: Option<Vmid>) -> Vec<Volume<'a>> {
        let names = if self.family == Family::Files {
            let images = self.folder("images");
            let owners = owner.map_or_else(|| files::names(&images), |vmid| vec![vmid.to_string()]);
            let of_owner = |vmid: &String| {
                files::names(&images.join(vmid))
                    .iter()
                    .map(|name| format!("{vmid}/{name}"))
                    .collect::<Vec<_>>()
            };
            owners.iter().flat_map(of_owner).collect()
        } else {
            let infix = owner.map_or(String::new(), |vmid| vmid.to_string());
            files::names(&self.dir())
                .into_iter()
                .filter(|name| name.contains(&infix))
                .collect::<Vec<_>>()
        };
        let mut volumes: Vec<Volume> = names
            .iter()
            .filter_map(|name| self.volume(name).ok())
            .filter(|volume| owner.is_none() || volume.owner == owner)
            .map(Volume::with_recorded_base)
            .collect();
        volumes.sort_by_cached_key(Volume::id);
        volumes
    }

    /// The ISOs, snippets or other files of one kind.
    pub fn files(&self, content: &str) -> Vec<Volume<'a>> {
        let names = if self.family == Family::Files {
            files::names(&self.folder(content))
        } else {
            Vec::new()
        };
        names.iter().filter_map(|name| self.volume(&format!("{content}/{name}")).ok()).collect()
    }

    /// Every node sees the same size of a shared storage: that of the cluster's first.
    pub fn total_bytes(&self) -> u64 {
        let first = self.node.members().into_iter().next().filter(|_| self.is_shared());
        first.map_or(self.node.spec.storage_bytes, |first| first.spec.storage_bytes)
    }

    pub fn used_bytes(&self) -> u64 {
        match faults::health(self.node, self.id()) {
            Health::Full => self.total_bytes(),
            _ => occupied(&self.dir(), self.family == Family::Lvm).min(self.total_bytes()),
        }
    }

    /// The storage's `bwlimit` for an operation, in KiB per second.
    pub fn bandwidth_limit(&self, operation: &str) -> Option<u64> {
        let limits = Props::parse(self.entry.get("bwlimit")?, &[]);
        limits.get(operation).or(limits.get("default"))?.parse().ok()
    }
}

/// Thick volumes take their whole size, others the blocks they hold.
fn occupied(dir: &Path, thick: bool) -> u64 {
    let size = |name: String| {
        let path = dir.join(name);
        let meta = path.symlink_metadata().ok()?;
        Some(match (meta.is_dir(), thick) {
            (true, _) => occupied(&path, thick),
            (false, true) => meta.len(),
            (false, false) => meta.blocks().saturating_mul(512),
        })
    };
    files::names(dir).into_iter().filter_map(size).fold(0, u64::saturating_add)
}
