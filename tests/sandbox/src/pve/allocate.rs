//! Making, cloning, renaming, growing and freeing volumes, by each storage type's rules.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::{Context, Result, anyhow, bail};

use super::config::{self, Config};
use super::storage::{Family, Storage};
use super::volume::{ORIGIN_PREFIX, Volume};
use super::{image, rrd};
use crate::faults::{self, Health, Point};
use crate::node::{Node, Vmid};
use crate::units::{GIB, KIB, MIB};
use crate::{files, guest};

const QCOW2_OPTIONS: &str = "fmt=qcow2 cluster_size=65536 extended_l2=off";
const OVERLAY_OPTIONS_9: &str =
    "fmt=qcow2 cluster_size=131072 extended_l2=on preallocation=metadata";
const QCOW2_REFCOUNTS: &str = "lazy_refcounts=off refcount_bits=16";

fn lvm_size(bytes: u64) -> String {
    let (unit, name) = if bytes < GIB { (MIB, "MiB") } else { (GIB, "GiB") };
    format!("{:.2} {name}", bytes as f64 / unit as f64)
}

impl<'a> Storage<'a> {
    /// The lowest `vm-VMID-disk-N` that no volume of the VM has, in any format.
    pub fn free_name(&self, vmid: Vmid, format: &str) -> String {
        if self.is_linstor() {
            return format!("pm-{}_{vmid}", hex::encode(files::random::<4>().unwrap_or_default()));
        }
        let number =
            |volume: &Volume| volume.name.split_once("-disk-")?.1.split('.').next()?.parse().ok();
        let taken: Vec<usize> = self.images(Some(vmid)).iter().filter_map(number).collect();
        let free = (0..taken.len()).find(|n| !taken.contains(n)).unwrap_or(taken.len());
        self.file_name(&format!("vm-{vmid}-disk-{free}"), format)
    }

    pub fn file_name(&self, stem: &str, format: &str) -> String {
        if self.family == Family::Files { format!("{stem}.{format}") } else { stem.to_owned() }
    }

    fn rounded(&self, bytes: u64) -> Result<u64> {
        let unit = match self.family {
            Family::Files => KIB,
            Family::Zfs => MIB,
            Family::Lvm | Family::LvmThin => 4 * MIB,
        };
        bytes.checked_next_multiple_of(unit).context("size is too large")
    }

    fn lacks_room_for(&self, bytes: u64) -> bool {
        match self.family {
            Family::Lvm => bytes > self.total_bytes() - self.used_bytes(),
            _ => faults::health(self.node, self.id()) == Health::Full,
        }
    }

    fn no_room(&self, volume: &Volume, bytes: u64) -> anyhow::Error {
        let (group, name, path) = (self.group(), &volume.name, volume.shown_path());
        match self.family {
            Family::Files => anyhow!(
                "unable to create image: qemu-img: {path}: Could not create '{path}': No space left on device"
            ),
            Family::Zfs => anyhow!("zfs error: cannot create '{group}/{name}': out of space"),
            Family::LvmThin => anyhow!(
                "lvcreate '{group}/{name}' error:   Cannot create new thin volume, free space in thin pool {group}/{} reached threshold.",
                self.thin_pool()
            ),
            Family::Lvm => {
                anyhow!("lvcreate '{group}/{name}' error:   {}", self.too_few_extents(bytes))
            }
        }
    }

    fn too_few_extents(&self, bytes: u64) -> String {
        format!(
            "Volume group \"{}\" has insufficient free space ({} extents): {} required.",
            self.group(),
            (self.total_bytes() - self.used_bytes()) / (4 * MIB),
            bytes / (4 * MIB)
        )
    }

    /// Makes an empty volume, under the next free name if none is given.
    pub fn allocate(
        &self,
        vmid: Vmid,
        format: &str,
        name: Option<&str>,
        bytes: u64,
    ) -> Result<Volume<'a>> {
        self.activate()?;
        let lock = self.lock()?;
        if !self.supports(format) && !self.is_btrfs() {
            bail!("unsupported format '{format}'");
        }
        let name = name.map_or_else(|| self.free_name(vmid, format), str::to_owned);
        let is_checked = self.family != Family::Files && !self.is_linstor();
        if is_checked && !name.starts_with(&format!("vm-{vmid}-")) {
            bail!("illegal name '{name}' - should be 'vm-{vmid}-*'");
        }
        let volume = self.image(vmid, &name)?;
        let (group, path, asked) = (self.group(), volume.shown_path(), bytes);
        let bytes = self.rounded(asked)?;
        if volume.format != format {
            bail!(
                "illegal name '{name}' - wrong extension for format ('{} != '{format}')",
                volume.format
            );
        }
        if volume.path().exists() {
            match self.family {
                Family::Files => bail!("disk image '{path}' already exists"),
                Family::Zfs => {
                    bail!("zfs error: cannot create '{group}/{name}': dataset already exists")
                }
                _ => bail!(
                    "lvcreate '{group}/{name}' error:   Logical Volume \"{name}\" already exists in volume group \"{group}\""
                ),
            }
        }
        if self.lacks_room_for(bytes) {
            return Err(self.no_room(&volume, bytes));
        }
        volume.create(bytes)?;
        drop(lock);
        match (self.family, format) {
            (Family::Files, "qcow2") => say!(
                "Formatting '{path}', {QCOW2_OPTIONS} preallocation=metadata compression_type=zlib size={bytes} {QCOW2_REFCOUNTS}"
            ),
            (Family::Files, _) if self.is_btrfs() => {}
            (Family::Files, _) => {
                say!("Formatting '{path}', fmt={format} size={bytes} preallocation=off")
            }
            (Family::Zfs, _) => {}
            _ => {
                if bytes != asked {
                    say!("  Rounding up size to full physical extent {}", lvm_size(bytes));
                }
                self.say_created(&name);
            }
        }
        volume.announce()
    }

    /// VE 9 then turns the new volume's activation at boot off.
    fn say_created(&self, name: &str) {
        say!("  Logical volume \"{name}\" created.");
        if self.node.is_pve9() {
            say!("  Logical volume {}/{name} changed.", self.group());
        }
    }
}

impl<'a> Volume<'a> {
    fn make_folder(&self) -> Result<()> {
        self.path().parent().map_or(Ok(()), files::make_dir)
    }

    pub fn set_mode(&self, mode: u32) -> Result<()> {
        Ok(fs::set_permissions(self.path(), Permissions::from_mode(mode))?)
    }

    fn create(&self, bytes: u64) -> Result<()> {
        self.make_folder()?;
        if let Err(error) = image::create(&self.path(), self.file_format(), bytes) {
            files::remove(&self.path())?;
            return Err(error.context("unable to create image"));
        }
        self.set_mode(if self.is_base() { 0o444 } else { 0o640 })
    }

    /// The last step of an allocation. No caller knows the volume yet, so a failure frees it.
    fn announce(self) -> Result<Self> {
        rrd::request_refresh(self.storage.node);
        faults::reach(self.storage.node, Point::Allocated).inspect_err(|_| self.free_or_warn())?;
        Ok(self)
    }

    pub fn can_link(&self) -> bool {
        self.is_base() && self.storage.family != Family::Lvm
    }

    /// Makes `clone` read as this base does, without copying.
    fn back(&self, clone: &Self, bytes: u64) -> Result<()> {
        clone.make_folder()?;
        if self.storage.family == Family::Files {
            image::create_overlay(
                &clone.path(),
                &format!("../{}", self.own_volname()),
                &self.format,
                bytes,
            )?;
            return clone.set_mode(0o644);
        }
        if self.origin().is_some() {
            // A chain would break when its middle is freed.
            let mut flatten = image::qemu_img("convert");
            return image::run(
                flatten.args(["-f", "qcow2", "-O", "raw"]).arg(self.path()).arg(clone.path()),
            )
            .map(drop);
        }
        if self.storage.family == Family::LvmThin && self.path().metadata()?.blocks() == 0 {
            return clone.create(bytes);
        }
        let origin = format!("{ORIGIN_PREFIX}{}.{}", hex::encode(files::random::<6>()?), self.name);
        fs::hard_link(self.path(), self.storage.dir().join(&origin))?;
        image::create_overlay(&clone.path(), &origin, "raw", bytes)
    }

    pub fn linked_clone(&self, vmid: Vmid) -> Result<Self> {
        let (storage, bytes) = (&self.storage, self.existing_size()?);
        let lock = storage.lock()?;
        let mut clone = storage.image(vmid, &storage.free_name(vmid, "qcow2"))?;
        if storage.lacks_room_for(bytes) {
            return Err(storage.no_room(&clone, bytes));
        }
        self.back(&clone, bytes)?;
        drop(lock);
        let (base, name) = (self.own_volname(), &clone.name);
        match storage.family {
            Family::Files => {
                say!("clone {base}: images, {name}, {vmid} to {name} (base=../{base})");
                let options =
                    if storage.node.is_pve9() { OVERLAY_OPTIONS_9 } else { QCOW2_OPTIONS };
                say!(
                    "Formatting '{}', {options} compression_type=zlib size={bytes} backing_file=../{base} backing_fmt={} {QCOW2_REFCOUNTS}",
                    clone.shown_path(),
                    self.format
                );
            }
            Family::LvmThin => storage.say_created(name),
            _ => {}
        }
        clone.base = (storage.family != Family::LvmThin).then_some(base);
        clone.announce()
    }

    /// Turns a template's disk into a read-only base. Thick LVM has none, and keeps the name.
    pub fn into_base(self) -> Result<Self> {
        let storage = &self.storage;
        if self.is_base() || storage.family == Family::Lvm {
            return Ok(self);
        }
        self.existing_size()?;
        let _lock = storage.lock()?;
        let base = Self { name: self.name.replacen("vm-", "base-", 1), ..self.clone() };
        if base.path().exists() {
            bail!("file '{}' already exists", base.shown_path());
        }
        fs::rename(self.path(), base.path())?;
        base.set_mode(0o444)?;
        if storage.family == Family::LvmThin {
            say!(
                "  Renamed \"{}\" to \"{}\" in volume group \"{}\"",
                self.name,
                base.name,
                storage.group()
            );
            say!("  Logical volume {}/{} changed.", storage.group(), base.name);
        }
        Ok(base)
    }

    /// Renames the volume so that it belongs to another VM.
    pub fn give_to(&self, vmid: Vmid) -> Result<Self> {
        self.existing_size()?;
        let _lock = self.storage.lock()?;
        let name = self.storage.free_name(vmid, &self.format);
        let renamed = Self { name, owner: Some(vmid), ..self.clone() };
        renamed.make_folder()?;
        fs::rename(self.path(), renamed.path())?;
        if matches!(self.storage.family, Family::Lvm | Family::LvmThin) {
            say!(
                "  Renamed \"{}\" to \"{}\" in volume group \"{}\"",
                self.name,
                renamed.name,
                self.storage.group()
            );
        }
        Ok(renamed)
    }

    pub fn grow(&self, bytes: u64, running: bool) -> Result<()> {
        let (storage, path, old) = (&self.storage, self.shown_path(), self.existing_size()?);
        let is_lvm = matches!(storage.family, Family::Lvm | Family::LvmThin);
        let _lock = is_lvm.then(|| storage.lock()).transpose()?;
        if storage.family == Family::Files && self.is_base() {
            say!(
                "qemu-img: Could not open '{path}': Could not open '{path}': Operation not permitted"
            );
            bail!(
                "command '/usr/bin/qemu-img resize -f {} {path} {bytes}' failed: exit code 1",
                self.format
            );
        }
        let (asked, bytes) = (bytes, storage.rounded(bytes)?);
        if is_lvm && bytes != asked {
            say!("  Rounding size to boundary between physical extents: {}.", lvm_size(bytes));
        }
        if storage.family == Family::Lvm && storage.lacks_room_for(bytes.saturating_sub(old)) {
            bail!(
                "error resizing volume '{path}':   Insufficient free space: {} extents needed, but only {} available",
                bytes.saturating_sub(old) / (4 * MIB),
                (storage.total_bytes() - storage.used_bytes()) / (4 * MIB)
            );
        }
        let mode = self.path().metadata()?.mode();
        self.set_mode(0o640)?;
        let resized = image::resize(&self.path(), self.file_format(), bytes);
        self.set_mode(mode)?;
        resized?;
        if is_lvm {
            let name = format!("{}/{}", storage.group(), self.name);
            let [from, to] = [old, bytes]
                .map(|size| format!("{} ({} extents)", lvm_size(size), size / (4 * MIB)));
            say!("  Size of logical volume {name} changed from {from} to {to}.");
            say!("  Logical volume {name} successfully resized.");
        } else if storage.family == Family::Files && !running {
            say!("Image resized.");
        }
        rrd::request_refresh(storage.node);
        Ok(())
    }

    pub fn can_snapshot(&self) -> bool {
        let kept = matches!(self.storage.family, Family::LvmThin | Family::Zfs);
        !self.is_base() && (kept || self.format == "qcow2")
    }

    /// Goes back to a snapshot's size. LVM-thin makes a new volume under the same name for it.
    pub fn roll_back(&self, bytes: Option<u64>) -> Result<()> {
        let (path, now) = (self.path(), self.existing_size()?);
        if self.storage.family == Family::LvmThin {
            let new = path.with_file_name(format!(".rollback.{}", self.name));
            let mut copy = image::qemu_img("convert");
            image::run(copy.args(["-f", "raw", "-O", "raw"]).arg(&path).arg(&new))?;
            fs::rename(new, &path)?;
            say!("  Logical volume \"{}\" successfully removed.", self.name);
            say!("  Logical volume \"{}\" created.", self.name);
        }
        let then = self.storage.rounded(bytes.unwrap_or(now))?;
        if then < now { image::resize(&path, self.file_format(), then) } else { Ok(()) }
    }

    pub fn free(&self) -> Result<()> {
        let storage = &self.storage;
        storage.activate()?;
        let lock = storage.lock()?;
        if self.has_linked_clones() {
            bail!("base volume '{}' is still in use by linked clones", self.own_volname());
        }
        let (path, origin) = (self.path(), self.origin());
        let name = format!("{}/{}", storage.group(), self.name);
        if !path.exists() {
            match storage.family {
                Family::Files => warn!("disk image '{}' does not exist", self.shown_path()),
                Family::LvmThin | Family::Zfs => {}
                Family::Lvm => {
                    bail!("lvremove '{name}' error:   Failed to find logical volume \"{name}\"")
                }
            }
            return Ok(());
        }
        if self.owner.is_some_and(|vmid| guest::held::has_volume(storage.node, vmid, &self.id())) {
            match storage.family {
                Family::Files => {}
                Family::Zfs => bail!("zfs error: cannot destroy '{name}': dataset is busy"),
                _ => bail!("lvremove '{name}' error:   Logical volume {name} in use."),
            }
        }
        self.set_snapshots(&[])?;
        files::remove(&path)?;
        origin.map_or(Ok(()), |origin| files::remove(&storage.dir().join(origin)))?;
        if let (Family::Files, Some(_), Some(folder)) = (storage.family, self.owner, path.parent())
        {
            let _ = fs::remove_dir(folder);
        }
        drop(lock);
        if matches!(storage.family, Family::Lvm | Family::LvmThin) {
            say!("  Logical volume \"{}\" successfully removed.", self.name);
        }
        rrd::request_refresh(storage.node);
        Ok(())
    }

    /// Frees during a rollback, which goes on whatever happens.
    pub fn free_or_warn(&self) {
        if let Err(error) = self.free() {
            warn!("{error:#}");
        }
    }

    fn provide(&self, bytes: u64) -> Result<()> {
        if self.path().exists() {
            return Ok(());
        }
        self.storage.mount()?;
        let Some(base) = &self.base else { return self.create(bytes) };
        let base = self.storage.volume(base)?;
        base.provide(bytes)?;
        base.back(self, bytes)
    }
}

/// Makes the disks and ISOs that a hand-written config names. What cannot be made stays missing,
/// and is reported by the command that needs it.
pub fn provide_named_volumes(node: &Node, config: &Config) {
    let snapshots = config.snapshots().map(|(_, section)| section);
    for (_, drive) in [&config.main].into_iter().chain(snapshots).flat_map(config::volumes) {
        let bytes = drive.size().unwrap_or(if drive.is_cdrom() { 4 * MIB } else { GIB });
        let _ = Volume::parse(node, &drive.head).and_then(|volume| volume.provide(bytes));
    }
}
