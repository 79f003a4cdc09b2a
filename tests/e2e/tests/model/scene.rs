//! The configs and volumes on the nodes at one moment, read from their files.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use drover_e2e::{Bed, Guest, Ran};

pub const NODES: [&str; 2] = ["pve1", "pve2"];
/// From here on, VMIDs are those of drover's bases, replicas and scratch VMs.
pub const WORKSHOP: u32 = 90000;

/// The first sector is left alone, as it decides whether a guest boots.
const PRINT_AT: u64 = 512;
const HEAD: usize = 1024;
const QCOW2_CLUSTER: usize = 65536;
const MAGIC: &str = "fingerprint";

/// Stands for what a guest has written to a volume. No two volumes get the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Print(pub u32);

#[derive(Clone, Debug, Default)]
pub struct Volume {
    /// `None` on shared storage.
    pub node: Option<String>,
    /// As [`short`] gives it.
    pub id: String,
    pub owner: u32,
    pub bytes: u64,
    pub head: Vec<u8>,
    pub print: Option<Print>,
    pub path: PathBuf,
}

/// A volume id without its base and folder: `nfs:vm-700-disk-0.raw`.
pub fn short(drive: &str) -> String {
    let (storage, name) = drive.split(',').next().unwrap().split_once(':').unwrap_or_default();
    format!("{storage}:{}", name.rsplit('/').next().unwrap())
}

impl Volume {
    fn read(storage: &str, node: Option<&str>, path: PathBuf) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let (kind, rest) = name.split_once('-')?;
        let (owner, part) = rest.split_once('-')?;
        // Proxmox rewrites a cloud-init volume whenever it likes.
        if !matches!(kind, "vm" | "base") || part.starts_with("cloudinit") {
            return None;
        }
        let (bytes, head) = size_and_head(&path)?;
        let (id, node) = (format!("{storage}:{name}"), node.map(str::to_owned));
        let mut volume =
            Self { node, id, owner: owner.parse().ok()?, bytes, head, print: None, path };
        let text = String::from_utf8_lossy(&volume.head[HEAD / 2..]).into_owned();
        volume.print = text.split(' ').nth(1).and_then(|number| number.parse().ok()).map(Print);
        volume.print.take_if(|print| !text.starts_with(&label(*print, &volume.id, volume.owner)));
        Some(volume)
    }

    pub fn is_base(&self) -> bool {
        self.id.contains(":base-")
    }

    /// Whether this is the volume that a drive's value means on a node.
    pub fn is(&self, node: &str, drive: &str) -> bool {
        self.node.as_ref().is_none_or(|own| own == node) && self.id == short(drive)
    }

    pub fn stamp(&self, print: Print) {
        let text = format!("{:512}", label(print, &self.id, self.owner));
        let mode = fs::metadata(&self.path).unwrap().permissions();
        fs::set_permissions(&self.path, Permissions::from_mode(0o600)).unwrap();
        let file = File::options().read(true).write(true).open(&self.path).unwrap();
        if qcow2_size(&file).is_some() {
            let mut source = tempfile::NamedTempFile::new().unwrap();
            std::io::Write::write_all(&mut source, text.as_bytes()).unwrap();
            let write = format!("write -s {} {PRINT_AT} 512", source.path().display());
            Ran::of(Command::new("qemu-io").args(["-c", &write]).arg(&self.path)).ok();
        } else {
            file.write_all_at(text.as_bytes(), PRINT_AT).unwrap();
        }
        fs::set_permissions(&self.path, mode).unwrap();
    }
}

/// A template's label names its VMID, so that the copy in each of its clones counts for nothing.
fn label(print: Print, id: &str, owner: u32) -> String {
    format!("{MAGIC} {} {} ", print.0, if id.contains(":base-") { owner } else { 0 })
}

fn qcow2_size(file: &File) -> Option<u64> {
    let mut header = [0; 32];
    file.read_exact_at(&mut header, 0).ok()?;
    header.starts_with(b"QFI\xfb").then(|| u64::from_be_bytes(header[24..].try_into().unwrap()))
}

/// In a qcow2 file, the head is the cluster that holds a label. That spares a `qemu-img` at each step.
fn size_and_head(path: &Path) -> Option<(u64, Vec<u8>)> {
    let file = File::open(path).ok()?;
    let length = file.metadata().ok()?.len();
    let head_at = |offset| {
        let mut head = vec![0; HEAD];
        file.read_exact_at(&mut head, offset).ok().map(|()| head)
    };
    let Some(bytes) = qcow2_size(&file) else { return Some((length, head_at(0)?)) };
    let mut heads = (0..length).step_by(QCOW2_CLUSTER).filter_map(head_at);
    let labelled = heads.find(|head| head[HEAD / 2..].starts_with(MAGIC.as_bytes()));
    Some((bytes, labelled.unwrap_or_else(|| vec![0; HEAD])))
}

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub node: String,
    /// The name in drover's marker, if it has one for this VMID.
    pub marked: Option<String>,
    pub values: BTreeMap<String, String>,
    pub pending: BTreeMap<String, String>,
    pub snapshots: Vec<String>,
}

impl Config {
    pub fn read(vmid: u32, Guest { node, text }: Guest) -> Self {
        let (mut config, mut section) = (Self { node, ..Self::default() }, "");
        for line in text.lines() {
            if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                section = name;
                let is_snapshot = name != "PENDING" && !name.contains(':');
                config.snapshots.extend(is_snapshot.then(|| name.to_owned()));
            } else if let Some(marker) = line.strip_prefix("#drover%3Av1 ") {
                let field = |key| marker.split(' ').find_map(|field| field.strip_prefix(key));
                if section.is_empty() && field("vmid=") == Some(&vmid.to_string()) {
                    config.marked = config.marked.or(field("name=").map(str::to_owned));
                }
            } else if let Some((key, value)) =
                line.split_once(": ").filter(|_| !line.starts_with('#'))
            {
                match section {
                    "" => config.values.insert(key.to_owned(), value.to_owned()),
                    "PENDING" => config.pending.insert(key.to_owned(), value.to_owned()),
                    _ => None,
                };
            }
        }
        config
    }

    /// The keys and values of its disks, unused ones included.
    pub fn disks(&self) -> impl Iterator<Item = (&str, &str)> {
        let values = self.values.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        values.filter(|(_, value)| short(value).contains("-disk-"))
    }

    pub fn boot_key(&self) -> Option<&str> {
        let orders = [&self.pending, &self.values].into_iter().filter_map(|it| it.get("boot"));
        let mut devices =
            orders.filter_map(|it| it.strip_prefix("order=")).flat_map(|it| it.split(';'));
        devices.find(|device| self.disks().any(|(key, _)| key == *device))
    }

    /// A locked config may be one that drover is making or destroying, which has no marker.
    fn is_foreign(&self) -> bool {
        self.marked.is_none() && !self.values.contains_key("lock")
    }
}

pub fn serial(drive: &str) -> Option<&str> {
    drive.split(',').find_map(|option| option.strip_prefix("serial="))
}

#[derive(Clone, Debug, Default)]
pub struct Scene {
    pub configs: BTreeMap<u32, Config>,
    pub volumes: Vec<Volume>,
}

fn paths_in(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Scene {
    pub fn of(bed: &Bed) -> Self {
        let configs =
            bed.guests().into_iter().map(|(vmid, guest)| (vmid, Config::read(vmid, guest)));
        let mut scene = Self { configs: configs.collect(), volumes: Vec::new() };
        for node in NODES {
            let paths = paths_in(bed.on(node, "dev/pve"));
            scene
                .volumes
                .extend(paths.filter_map(|path| Volume::read("local-lvm", Some(node), path)));
        }
        let shared = paths_in(bed.on(NODES[0], "mnt/pve/nfs/images")).flat_map(paths_in);
        scene.volumes.extend(shared.filter_map(|path| Volume::read("nfs", None, path)));
        scene.volumes.sort_by(|a, b| a.path.cmp(&b.path));
        scene
    }

    pub fn holding(&self, print: Print) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.print == Some(print))
    }

    pub fn named(&self, node: &str, drive: &str) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.is(node, drive))
    }

    /// The key and value under which its owner has it.
    pub fn drive_of(&self, volume: &Volume) -> Option<(&str, &str)> {
        let config = self.configs.get(&volume.owner)?;
        config.disks().find(|(_, drive)| volume.is(&config.node, drive))
    }

    /// The guest that is not drover's and owns the volume.
    pub fn foreign_owner(&self, volume: &Volume) -> Option<u32> {
        self.configs.get(&volume.owner).filter(|it| it.is_foreign()).map(|_| volume.owner)
    }

    /// A guest that uses the volume and does not own it.
    pub fn borrower(&self, volume: &Volume) -> Option<u32> {
        let uses =
            |config: &Config| config.disks().any(|(_, drive)| volume.is(&config.node, drive));
        let others = self
            .configs
            .iter()
            .filter(|(vmid, config)| **vmid != volume.owner && config.is_foreign());
        others.filter(|(_, config)| uses(config)).map(|(vmid, _)| *vmid).next()
    }

    /// The fleet's VMs whose boot order names no disk that exists.
    pub fn unbootable(&self) -> Vec<u32> {
        let boots = |config: &Config| {
            config
                .boot_key()
                .and_then(|key| self.named(&config.node, &config.values[key]))
                .is_some()
        };
        self.fleet().filter(|(_, config)| !boots(config)).map(|(vmid, _)| vmid).collect()
    }

    pub fn fleet(&self) -> impl Iterator<Item = (u32, &Config)> {
        let configs = self.configs.range(..WORKSHOP).map(|(vmid, config)| (*vmid, config));
        configs.filter(|(_, config)| config.marked.is_some())
    }

    /// VM 1, 2 or 3 of the fleet.
    pub fn vmid_of(&self, vm: u8) -> Option<u32> {
        let name = Some(format!("g-{vm}"));
        self.fleet().find(|(_, config)| config.marked == name).map(|(vmid, _)| vmid)
    }
}

#[test]
fn a_fingerprint_follows_a_rename_but_not_a_clone() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let read = |name| Volume::read("nfs", None, path(name)).unwrap();
    fs::write(path("base-9000-disk-0.raw"), [0; 4096]).unwrap();
    read("base-9000-disk-0.raw").stamp(Print(1));
    assert_eq!(read("base-9000-disk-0.raw").print, Some(Print(1)));

    let mut convert = Command::new("qemu-img");
    convert.args(["convert", "-O", "qcow2"]).arg(path("base-9000-disk-0.raw"));
    Ran::of(convert.arg(path("vm-700-disk-0.qcow2"))).ok();
    assert_eq!(read("vm-700-disk-0.qcow2").print, None);
    read("vm-700-disk-0.qcow2").stamp(Print(2));
    fs::rename(path("vm-700-disk-0.qcow2"), path("vm-701-disk-3.qcow2")).unwrap();
    let moved = read("vm-701-disk-3.qcow2");
    assert_eq!((moved.print, moved.owner, moved.bytes), (Some(Print(2)), 701, 4096));
}
