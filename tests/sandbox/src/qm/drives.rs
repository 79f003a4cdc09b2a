//! Turning a drive option into a volume: new, imported, cloned or already there.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};

use crate::node::{Node, Vmid};
use crate::pve::config::{self, Config};
use crate::pve::copier::Image;
use crate::pve::lock::{self, Mode};
use crate::pve::mirror::Mirrors;
use crate::pve::props::Props;
use crate::pve::storage::{Family, Storage};
use crate::pve::volume::Volume;
use crate::pve::{args, cfs, copy, image};
use crate::units::{self, GIB, KIB, MIB};

pub const CLOUDINIT_BYTES: u64 = 4 * MIB;
const TPM_BYTES: u64 = 4 * MIB;

/// The storage and size in `STORAGE:GIB`.
fn new_disk(drive: &Props) -> Option<(&str, u64)> {
    let (storage, size) = drive.head.split_once(':')?;
    Some((storage, units::scaled(size, GIB)?))
}

fn efi_bytes(drive: &Props) -> u64 {
    if drive.get("efitype") == Some("4m") { 528 * KIB } else { 128 * KIB }
}

/// The checks that come before any task or lock.
pub fn check(node: &Node, key: &str, drive: &Props) -> Result<()> {
    let source = drive.get("import-from");
    match new_disk(drive) {
        Some((storage, bytes)) if bytes == 0 || source.is_none() => {
            drop(Storage::for_images(node, storage)?)
        }
        _ if source.is_some() => {
            let complaint =
                "'import-from' requires special syntax - use <storage ID>:0,import-from=<source>";
            return Err(args::invalid(key, complaint));
        }
        _ if drive.is_volume() && !drive.head.ends_with(":cloudinit") => {
            let content = Volume::parse(node, &drive.head)?.content;
            if !matches!(content, "images" | "iso") {
                return Err(args::invalid(key, "content type needs to be 'images' or 'iso'"));
            }
            if content == "iso" && !drive.is_cdrom() {
                return Err(args::invalid(
                    key,
                    "explicit 'media=cdrom' is required for iso images",
                ));
            }
        }
        _ => {}
    }
    if let Some(source) = source.filter(|source| !source.starts_with('/')) {
        let content = Volume::parse(node, source)?.content;
        if !matches!(content, "images" | "import") {
            let complaint =
                format!("{source} has wrong type '{content}' - needs to be 'images' or 'import'");
            return Err(args::invalid(key, complaint));
        }
    }
    Ok(())
}

/// Where a full copy goes.
pub struct Destination<'a, 'b> {
    pub storage: Storage<'a>,
    pub format: Option<&'b str>,
    pub limit_kib: Option<u64>,
}

/// Makes the volumes of one VM, and remembers them for a rollback.
pub struct Maker<'a> {
    node: &'a Node,
    vmid: Vmid,
    made: Vec<Volume<'a>>,
    /// Whether a guest is using the source, so that QEMU has to do the copy.
    pub mirrors: bool,
}

impl<'a> Maker<'a> {
    pub fn new(node: &'a Node, vmid: Vmid) -> Self {
        Self { node, vmid, made: Vec::new(), mirrors: false }
    }

    pub fn roll_back(&mut self) {
        self.made.drain(..).for_each(|volume| volume.free_or_warn());
    }

    fn allocate(
        &mut self,
        storage: &Storage<'a>,
        format: &str,
        name: Option<&str>,
        bytes: u64,
    ) -> Result<Volume<'a>> {
        let volume = storage.allocate(self.vmid, format, name, bytes)?;
        self.made.push(volume.clone());
        Ok(volume)
    }

    fn allocate_cloudinit(&mut self, storage: &Storage<'a>, format: &str) -> Result<Volume<'a>> {
        let name = storage.file_name(&format!("vm-{}-cloudinit", self.vmid), format);
        self.allocate(storage, format, Some(&name), CLOUDINIT_BYTES)
    }

    /// The value to store for drive `key`, given the option as typed.
    pub fn realise(&mut self, config: &Config, key: &str, value: &str) -> Result<String> {
        let mut drive = Props::drive(value);
        if drive.is_cloudinit() {
            let mut attached = [&config.main, &config.pending].into_iter().flat_map(config::drives);
            if let Some((other, _)) =
                attached.find(|(other, drive)| other != key && drive.is_cloudinit())
            {
                bail!("{key} - cloud-init drive is already attached at '{other}'");
            }
        }
        let asked = drive.clone();
        let format = asked.get("format");
        let volume = if let Some(storage) = asked.head.strip_suffix(":cloudinit") {
            let storage = Storage::find(self.node, storage)?;
            drive.set("media", "cdrom");
            let usual = if storage.family == Family::Files { "qcow2" } else { "raw" };
            self.allocate_cloudinit(&storage, format.unwrap_or(usual))?
        } else if let Some((storage, bytes)) = new_disk(&asked) {
            let storage = Storage::find(self.node, storage)?;
            let (volume, bytes) = match drive.rest.remove("import-from") {
                Some(path) if path.starts_with('/') => self.import_file(&path, &storage, format)?,
                Some(volid) => self
                    .import_volume(&volid, key, Destination { storage, format, limit_kib: None })
                    .map_err(|error| anyhow!("cannot import from '{volid}' - {error:#}"))?,
                None => self.blank(key, &asked, &storage, bytes)?,
            };
            drive.set_size(bytes);
            if config.flag("template") { volume.into_base()? } else { volume }
        } else {
            if drive.is_volume() {
                drive.set_size(Volume::parse(self.node, &drive.head)?.existing_size()?);
            }
            return Ok(drive.to_string());
        };
        drive.head = volume.id();
        drive.rest.remove("format");
        say!("{key}: successfully created disk '{drive}'");
        Ok(drive.to_string())
    }

    fn blank(
        &mut self,
        key: &str,
        drive: &Props,
        storage: &Storage<'a>,
        bytes: u64,
    ) -> Result<(Volume<'a>, u64)> {
        let format = drive.get("format").unwrap_or("raw");
        match key {
            "tpmstate0" => Ok((self.allocate(storage, "raw", None, TPM_BYTES)?, TPM_BYTES)),
            "efidisk0" => {
                let volume = self.allocate(storage, format, None, efi_bytes(drive))?;
                copy::report_instant(efi_bytes(drive));
                if drive.get("pre-enrolled-keys") == Some("1") && drive.get("efitype") == Some("4m")
                {
                    say!(
                        "INFO: reading raw edk2 varstore from /usr/share/pve-edk2-firmware//OVMF_VARS_4M.ms.fd"
                    );
                    say!("INFO: var store range: 0x64 -> 0x40000");
                }
                let bytes = volume.existing_size()?;
                Ok((volume, bytes))
            }
            _ => Ok((self.allocate(storage, format, None, bytes)?, bytes)),
        }
    }

    fn import_file(
        &mut self,
        path: &str,
        storage: &Storage<'a>,
        format: Option<&str>,
    ) -> Result<(Volume<'a>, u64)> {
        if !Path::new(path).is_file() {
            bail!("can't find file '{path}'");
        }
        let info = inspect_untrusted(Path::new(path), None)?;
        if info.virtual_size == 0 {
            bail!("could not get file size of {path}");
        }
        Ok((self.copy_file(path, &info, storage, format)?, info.virtual_size))
    }

    pub fn copy_file(
        &mut self,
        path: &str,
        info: &image::Info,
        storage: &Storage<'a>,
        format: Option<&str>,
    ) -> Result<Volume<'a>> {
        let format = supported_format(storage, format, "raw");
        let volume = self.allocate(storage, format, None, info.virtual_size)?;
        // The size is probed, but a known extension decides how the content is read.
        let path = Path::new(path).canonicalize()?;
        let named = ["raw", "qcow", "qcow2", "qed", "vmdk", "cloop"]
            .into_iter()
            .find(|format| path.extension().is_some_and(|extension| extension == *format));
        let source =
            Image { format: named.unwrap_or(&info.format).to_owned(), path, storage: None };
        copy::convert(source, &volume, info.virtual_size, None)?;
        Ok(volume)
    }

    fn import_volume(
        &mut self,
        volid: &str,
        key: &str,
        to: Destination<'a, '_>,
    ) -> Result<(Volume<'a>, u64)> {
        let source = Volume::parse(self.node, volid)?;
        source.existing_size()?;
        if source.content == "import" {
            inspect_untrusted(&source.path(), Some(&source.format))?;
        }
        let owner = source.owner.filter(|owner| *owner != self.vmid);
        let _lock =
            owner.map(|owner| lock::vm_within(self.node, owner, Mode::Shared, 1)).transpose()?;
        let attached = source
            .owner
            .and_then(|owner| cfs::peek(self.node, owner))
            .map(|config| config::drives(&config.main));
        let source_key = attached.into_iter().flatten().find(|(_, drive)| drive.head == volid);
        say!(
            "create full clone of drive {}({volid})",
            source_key.map_or(String::new(), |(key, _)| key + " ")
        );
        let volume = self.copy_volume(&source, key, &Props::drive(volid), to)?;
        let bytes = volume.existing_size()?;
        Ok((volume, bytes))
    }

    /// Clones drive `key` of another VM: in full to a destination, else linked.
    pub fn clone_drive(
        &mut self,
        key: &str,
        drive: &Props,
        to: Option<Destination<'a, '_>>,
    ) -> Result<Props> {
        let source = Volume::parse(self.node, &drive.head)?;
        say!(
            "create {} clone of drive {key} ({})",
            if to.is_some() { "full" } else { "linked" },
            drive.head
        );
        let volume = match to {
            Some(to) => self.copy_volume(&source, key, drive, to)?,
            None => {
                source.linked_clone(self.vmid).inspect(|volume| self.made.push(volume.clone()))?
            }
        };
        let mut cloned = Props { head: volume.id(), ..drive.clone() };
        cloned.rest.remove("format");
        cloned.set_size(volume.size().context("the new volume is gone")?);
        Ok(cloned)
    }

    fn copy_volume(
        &mut self,
        source: &Volume,
        key: &str,
        drive: &Props,
        to: Destination<'a, '_>,
    ) -> Result<Volume<'a>> {
        let format = if key == "tpmstate0" {
            "raw"
        } else {
            supported_format(&to.storage, to.format, &source.format)
        };
        if drive.is_cloudinit() {
            return self.allocate_cloudinit(&to.storage, format).inspect(say_allocated);
        }
        let bytes = source.existing_size()?;
        let volume = self.allocate(&to.storage, format, None, bytes).inspect(say_allocated)?;
        let storage_limit =
            [&source.storage, &to.storage].iter().filter_map(|s| s.bandwidth_limit("clone")).min();
        let limit = to.limit_kib.or(storage_limit).filter(|limit| *limit > 0);
        match key {
            _ if self.mirrors => {
                let mut mirrors = Mirrors::new(self.node, self.vmid);
                mirrors.run(key, source, &volume, limit)?;
                mirrors.complete();
            }
            "efidisk0" => copy::run(self.node, Image::of(source), &volume, None, |_| {})?,
            _ => copy::convert(Image::of(source), &volume, bytes, limit)?,
        }
        Ok(volume)
    }
}

fn say_allocated(volume: &Volume) {
    if volume.storage.node.is_pve9() {
        say!("allocated target volume '{}'", volume.id());
    }
}

/// The format asked for, else the source's; raw if the storage cannot hold that.
fn supported_format<'f>(storage: &Storage, asked: Option<&'f str>, source: &'f str) -> &'f str {
    let format = asked.unwrap_or(source);
    if storage.supports(format) {
        return format;
    }
    if asked.is_some() {
        warn!("format '{format}' is not supported by the target storage - using 'raw' instead");
    }
    "raw"
}

fn inspect_untrusted(path: &Path, format: Option<&str>) -> Result<image::Info> {
    let info = image::probe(path, format)?;
    if info.format_specific["data"]["data-file"].is_string() {
        bail!("{}: 'data-file' references are not allowed!", path.display());
    }
    if info.backing_filename.is_some() {
        bail!("backing file not allowed for untrusted image '{}'!", path.display());
    }
    Ok(info)
}
