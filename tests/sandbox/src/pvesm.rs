//! The `pvesm` stand-in.

use anyhow::{Context, Result};

use crate::faults::{self, Health};
use crate::node::Node;
use crate::pve::args::{self, Args, Verb};
use crate::pve::formats::{IMAGE_FORMAT, STORAGE, VMID};
use crate::pve::schema::Kind::{Bool, List, Pattern};
use crate::pve::schema::{Field, TEXT};
use crate::pve::storage::Storage;
use crate::pve::volume::{CONTENT_FOLDERS, Volume};
use crate::pve::{cfs, lock, sections, task};
use crate::units::{self, KIB};

const ID: Field = ("storage", STORAGE);
const CONTENT: Field = ("content", List(is_content, "invalid content type '{}'"));

#[rustfmt::skip]
pub const VERBS: &[Verb] = &[
    Verb::plain(&["status"], &[], &[ID, CONTENT, ("enabled", Bool)], status),
    Verb::plain(&["list"], &[ID], &[CONTENT, ("vmid", VMID)], list),
    Verb::plain(&["path"], &[("volume", TEXT)], &[], path),
    Verb::plain(&["alloc"], &[ID, ("vmid", VMID), ("filename", TEXT),
        ("size", Pattern(|size| parse_kib(size).is_some()))], &[("format", IMAGE_FORMAT)], alloc),
    Verb::plain(&["free"], &[("volume", TEXT)], &[ID], free).in_task(),
    Verb::plain(&["set"], &[ID], &[CONTENT, ("bwlimit", TEXT), ("delete", TEXT), ("disable", Bool),
        ("nodes", TEXT)], set),
];

pub fn main(node: &Node, words: &[String]) -> Result<()> {
    args::dispatch(node, "pvesm", VERBS, words)
}

fn is_content(name: &str) -> bool {
    name == "rootdir" || CONTENT_FOLDERS.iter().any(|(content, _)| *content == name)
}

/// A bare number is KiB here.
fn parse_kib(size: &str) -> Option<u64> {
    let digits = size.strip_suffix(['M', 'G']).unwrap_or(size);
    let bytes = units::parse_size(size).filter(|_| units::is_digits(digits))?;
    if digits == size { bytes.checked_mul(KIB) } else { Some(bytes) }
}

/// Probes every enabled storage, whichever is asked for, so one that hangs blocks the call.
fn status(node: &Node, args: &Args) -> Result<()> {
    let mut storages = Storage::all(node);
    for storage in Storage::enabled(node) {
        if let Err(error) = storage.activate() {
            warn!("{error:#}");
        }
    }
    storages.retain(|storage| {
        args.get("storage").is_none_or(|id| id == storage.id())
            && args.get("content").is_none_or(|content| storage.holds(content))
            && (!args.flag("enabled") || storage.check_enabled().is_ok())
    });
    storages.sort_by(|a, b| a.id().cmp(b.id()));
    let width = storages.iter().map(|storage| storage.id().len() + 1).max().unwrap_or(0);
    let row = |[name, kind, state, total, used, free, share]: [&str; 7]| {
        say!("{name:width$} {kind:>10} {state:>10} {total:>15} {used:>15} {free:>15} {share:>8}");
    };
    let [total, used, free] = ["Total", "Used", "Available"]
        .map(|title| format!("{title}{}", if node.is_pve9() { " (KiB)" } else { "" }));
    row(["Name", "Type", "Status", &total, &used, &free, "%"]);
    for storage in &storages {
        let (state, total, used) = match faults::health(node, storage.id()) {
            _ if storage.check_enabled().is_err() => ("disabled", 0, 0),
            Health::Offline => ("inactive", 0, 0),
            _ => ("active", storage.total_bytes(), storage.used_bytes()),
        };
        let share = match state {
            "disabled" => "N/A".to_owned(),
            _ => format!("{:.2}%", used as f64 * 100.0 / total.max(1) as f64),
        };
        let [total, used, free] =
            [total, used, total - used].map(|bytes| (bytes / KIB).to_string());
        row([storage.id(), &storage.entry.kind, state, &total, &used, &free, &share]);
    }
    Ok(())
}

fn list(node: &Node, args: &Args) -> Result<()> {
    let storage = Storage::find(node, args.required("storage")?)?;
    storage.activate()?;
    cfs::rescan(node)?;
    let wanted = |content: &str| {
        storage.holds(content) && args.get("content").is_none_or(|only| only == content)
    };
    let vmid = args.number("vmid");
    let mut volumes = if wanted("images") { storage.images(vmid) } else { Vec::new() };
    let contents =
        CONTENT_FOLDERS.iter().filter(|(content, _)| *content != "images" && wanted(content));
    let mut others: Vec<Volume> =
        contents.flat_map(|(content, _)| storage.files(content)).collect();
    others.sort_by(|a, b| a.format.cmp(&b.format));
    volumes.extend(others.into_iter().filter(|_| vmid.is_none()));

    let size = |volume: &Volume| match volume.content {
        "images" => volume.size(),
        _ => volume.path().metadata().ok().map(|meta| meta.len()),
    };
    let rows: Vec<_> = volumes
        .iter()
        .filter_map(|volume| Some((volume, volume.id(), size(volume)?.to_string())))
        .collect();
    let ids = rows.iter().map(|(_, id, _)| id.len()).fold("Volid".len(), usize::max);
    let sizes = rows.iter().map(|(.., size)| size.len()).fold("Size".len(), usize::max);
    say!("{:ids$} {:7} {:9} {:>sizes$} VMID", "Volid", "Format", "Type", "Size");
    for (volume, id, size) in rows {
        let owner = volume.owner.map_or(String::new(), |vmid| format!(" {vmid}"));
        say!("{id:ids$} {:7} {:9} {size:>sizes$}{owner}", volume.format, volume.content);
    }
    Ok(())
}

/// Prints the path on the host, so that it can be opened.
fn path(node: &Node, args: &Args) -> Result<()> {
    cfs::rescan(node)?;
    say!("{}", Volume::parse(node, args.required("volume")?)?.path().display());
    Ok(())
}

fn alloc(node: &Node, args: &Args) -> Result<()> {
    let storage = Storage::for_images(node, args.required("storage")?)?;
    let name = args.get("filename").filter(|name| !name.is_empty());
    let extension = name.and_then(|name| name.rsplit_once('.')).map(|(_, extension)| extension);
    let bytes = parse_kib(args.required("size")?).context("invalid size")?;
    let volume = storage.allocate(
        args.vmid()?,
        args.get("format").or(extension).unwrap_or("raw"),
        name,
        bytes,
    )?;
    say!("successfully created '{}'", volume.id());
    Ok(())
}

/// Exits 0 even if the task fails.
fn free(node: &Node, args: &Args) -> Result<()> {
    let name = args.required("volume")?;
    let volume = match args.get("storage").filter(|_| !name.contains(':')) {
        Some(storage) => Storage::find(node, storage)?.volume(name)?,
        None => Volume::parse(node, name)?,
    };
    let owner = volume.owner.map_or(String::new(), |vmid| format!("{vmid}@"));
    node.call.set(("free", volume.owner));
    task::run_unchecked(node, "imgdel", format!("{owner}{}", volume.storage.id()), || {
        volume.free()?;
        say!("Removed volume '{}'", volume.id());
        Ok(())
    })
}

fn set(node: &Node, args: &Args) -> Result<()> {
    let id = args.required("storage")?;
    let _lock = lock::cluster(node, "file-storage_cfg")?;
    Storage::find(node, id).context("update storage failed")?;
    let mut entries: Vec<_> = Storage::all(node).into_iter().map(|storage| storage.entry).collect();
    for entry in entries.iter_mut().filter(|entry| entry.id == id) {
        entry.values.extend(args.0.clone());
        let deleted =
            args.get("delete").unwrap_or_default().split(',').chain(["storage", "delete"]);
        deleted.for_each(|key| drop(entry.values.remove(key)));
    }
    cfs::write(node, "storage.cfg", &sections::print(&entries))
}
