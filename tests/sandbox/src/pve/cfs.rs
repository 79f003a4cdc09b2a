//! The cluster file system: configs, and the status files that follow them.
//!
//! An index remembers each file as it was last seen. A config that differs from its entry was
//! changed by hand, and the volumes it names are made to exist, unless it came from another node.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::allocate;
use super::config::Config;
use crate::faults::Switch;
use crate::files;
use crate::node::{Node, Vmid};

/// The files that have a counter in `.version`.
pub const VERSIONED: [&str; 12] = [
    "storage.cfg",
    "user.cfg",
    "datacenter.cfg",
    "ha/resources.cfg",
    "ha/groups.cfg",
    "ha/rules.cfg",
    "mapping/pci.cfg",
    "mapping/usb.cfg",
    "replication.cfg",
    "firewall/cluster.fw",
    "sdn/.running-config",
    "virtual-guest/cpu-models.conf",
];

/// Each kind of guest, and the folder of its configs.
pub const GUEST_FOLDERS: [(&str, &str); 2] = [("qemu", "qemu-server"), ("lxc", "lxc")];

pub fn is_quorate(node: &Node) -> bool {
    let members = node.members();
    let votes = members.iter().filter(|member| node.reaches(member)).count();
    !Switch::QuorumLost.is_on(node) && votes * 2 > members.len()
}

pub fn check_quorum(node: &Node) -> Result<()> {
    if !is_quorate(node) {
        bail!("cluster not ready - no quorum?");
    }
    Ok(())
}

fn config_name(node: &Node, vmid: Vmid) -> String {
    format!("nodes/{}/qemu-server/{vmid}.conf", node.spec.name)
}

/// Where a file of `/etc/pve` really is.
pub fn path(node: &Node, name: &str) -> PathBuf {
    node.common("pve").join(name)
}

pub fn config_path(node: &Node, vmid: Vmid) -> PathBuf {
    path(node, &config_name(node, vmid))
}

fn vmids_in(folder: &Path) -> Vec<Vmid> {
    let names = files::names(folder);
    let mut vmids: Vec<Vmid> =
        names.iter().filter_map(|name| name.strip_suffix(".conf")?.parse().ok()).collect();
    vmids.sort_unstable();
    vmids
}

pub fn local_vmids(node: &Node) -> Vec<Vmid> {
    vmids_in(&path(node, &format!("nodes/{}/qemu-server", node.spec.name)))
}

/// The node that holds a VMID, and whether as `qemu` or `lxc`.
pub fn locate(node: &Node, vmid: Vmid) -> Option<(String, &'static str)> {
    files::names(&path(node, "nodes")).into_iter().find_map(|name| {
        let holds =
            |folder: &str| path(node, &format!("nodes/{name}/{folder}/{vmid}.conf")).exists();
        let (kind, _) = GUEST_FOLDERS.into_iter().find(|(_, folder)| holds(folder))?;
        Some((name, kind))
    })
}

/// A config as it is on disk, for looking only.
pub fn peek(node: &Node, vmid: Vmid) -> Option<Config> {
    fs::read(config_path(node, vmid)).ok().map(|bytes| Config::parse(&bytes))
}

pub fn load(node: &Node, vmid: Vmid) -> Result<Config> {
    let Some(config) = peek(node, vmid) else {
        bail!("Configuration file '{}' does not exist", config_name(node, vmid));
    };
    let seen = format!("\n{vmid} qemu {} {} ", node.spec.name, stamp(&config_path(node, vmid)));
    if !files::text(&node.common("index")).contains(&seen) {
        rescan(node)?;
    }
    Ok(config)
}

fn check_writable(node: &Node, name: &str) -> Result<()> {
    if !is_quorate(node) {
        bail!(
            "unable to open file '/etc/pve/{name}.tmp.{}' - Permission denied",
            std::process::id()
        );
    }
    Ok(())
}

pub fn store(node: &Node, vmid: Vmid, config: &Config) -> Result<()> {
    store_text(node, vmid, &config.print())
}

pub fn store_text(node: &Node, vmid: Vmid, text: &str) -> Result<()> {
    let name = config_name(node, vmid);
    check_writable(node, &name)?;
    let mut index = Index::lock(node)?;
    let file = config_path(node, vmid);
    if !file.exists() && locate(node, vmid).is_some() {
        bail!("close (rename) atomic file '/etc/pve/{name}' failed: File exists");
    }
    let scratch = node.common("config.tmp");
    // Perl writes one byte per character unless some character needs more.
    let latin1: Option<Vec<u8>> = text.chars().map(|c| u8::try_from(c).ok()).collect();
    fs::write(&scratch, latin1.as_deref().unwrap_or(text.as_bytes()))?;
    fs::rename(scratch, &file)?;
    index.note_guest(vmid, "qemu", &node.spec.name, stamp(&file));
    index.publish(node)
}

pub fn delete(node: &Node, vmid: Vmid) -> Result<()> {
    if !is_quorate(node) {
        bail!("failed to remove config file: Permission denied");
    }
    let mut index = Index::lock(node)?;
    files::remove(&config_path(node, vmid))?;
    index.forget_guest(&vmid.to_string());
    index.publish(node)
}

pub fn hand_over(node: &Node, vmid: Vmid, target: &Node) -> Result<()> {
    let name = &target.spec.name;
    if !is_quorate(node) {
        bail!("Failed to move config to node '{name}' - rename failed: Permission denied");
    }
    let mut index = Index::lock(node)?;
    fs::rename(config_path(node, vmid), config_path(target, vmid))?;
    index.note_guest(vmid, "qemu", name, stamp(&config_path(target, vmid)));
    index.publish(node)
}

/// Writes one of the [`VERSIONED`] files.
pub fn write(node: &Node, name: &str, text: &str) -> Result<()> {
    check_writable(node, name)?;
    let mut index = Index::lock(node)?;
    files::replace(&path(node, name), text)?;
    index.note_file(name, stamp(&path(node, name)));
    index.publish(node)
}

/// Takes in whatever was changed by hand.
pub fn rescan(node: &Node) -> Result<()> {
    let mut index = Index::lock(node)?;
    for name in VERSIONED {
        // An editor that saves by rename replaces a node's link with a file.
        for own in node.members().iter().map(|member| member.path("etc/pve").join(name)) {
            if !name.contains('/') && own.symlink_metadata().is_ok_and(|meta| meta.is_file()) {
                fs::copy(&own, path(node, name))?;
                files::link(path(node, name), &own)?;
            }
        }
        index.note_file(name, stamp(&path(node, name)));
    }
    let mut present = std::collections::BTreeSet::new();
    for holder in files::names(&path(node, "nodes")) {
        for (kind, folder) in GUEST_FOLDERS {
            let folder = path(node, &format!("nodes/{holder}/{folder}"));
            for vmid in vmids_in(&folder) {
                let file = folder.join(format!("{vmid}.conf"));
                let seen = stamp(&file);
                if file.symlink_metadata().is_err() || !present.insert(vmid.to_string()) {
                    continue;
                }
                let moved = index.holder(vmid).is_some_and(|before| before != holder);
                if index.note_guest(vmid, kind, &holder, seen)
                    && !moved
                    && let Ok(member) = node.member(&holder)
                    && let Some(config) = peek(&member, vmid)
                {
                    allocate::provide_named_volumes(&member, &config);
                }
            }
        }
    }
    let gone = index.guests().map(|(vmid, _)| vmid.clone()).filter(|vmid| !present.contains(vmid));
    for vmid in gone.collect::<Vec<_>>() {
        // A config that was renamed during the scan must not leave `.vmlist` for a moment.
        if vmid.parse().ok().and_then(|vmid| locate(node, vmid)).is_none() {
            index.forget_guest(&vmid);
        }
    }
    index.publish(node)
}

/// Rewrites every member's `.members`, after a change of quorum or at start-up.
pub fn publish_members(node: &Node) -> Result<()> {
    let mut index = Index::lock(node)?;
    let version = if node.spec.standalone { 0 } else { index.bump("clinfo") };
    let members = node.members();
    for viewer in &members {
        let mut text =
            format!("{{\n\"nodename\": \"{}\",\n\"version\": {version}", viewer.spec.name);
        if !viewer.spec.standalone {
            let line = |(peer, id): (&Node, u32)| {
                let apart = Switch::QuorumLost.is_on(peer) || Switch::QuorumLost.is_on(viewer);
                let sees = peer.spec.id == viewer.spec.id || viewer.reaches(peer) && !apart;
                let (name, online) = (&peer.spec.name, u8::from(sees));
                format!(
                    "  \"{name}\": {{ \"id\": {id}, \"online\": {online}, \"ip\": \"127.0.0.1\"}}"
                )
            };
            let lines: Vec<String> = members.iter().zip(1..).map(line).collect();
            text += &format!(
                ",\n\"cluster\": {{ \"name\": \"{}\", \"version\": {1}, \"nodes\": {1}, \"quorate\": {2} }},\n\
                 \"nodelist\": {{\n{3}\n  }}",
                viewer.spec.cluster,
                members.len(),
                u8::from(is_quorate(viewer)),
                lines.join(",\n"),
            );
        }
        files::replace(&viewer.path("etc/pve/.members"), text + "\n}\n")?;
    }
    index.changed = true;
    index.publish(node)
}

/// Changes whenever the file does.
fn stamp(file: &Path) -> String {
    fs::metadata(file).map_or("absent".to_owned(), |meta| {
        format!("{}-{}.{}-{}", meta.ino(), meta.mtime(), meta.mtime_nsec(), meta.len())
    })
}

/// Lines of `KEY WHAT-WAS-SEEN VERSION`. A key is a VMID, a file or a counter.
struct Index {
    entries: BTreeMap<String, (String, u64)>,
    changed: bool,
    _lock: File,
}

impl Index {
    fn lock(node: &Node) -> Result<Self> {
        let lock = files::append(&node.common("index.lock"))?;
        while let Err(error) = lock.lock() {
            if error.kind() != std::io::ErrorKind::Interrupted {
                return Err(error.into());
            }
        }
        let entry = |line: &str| {
            let (key, rest) = line.split_once(' ')?;
            let (seen, version) = rest.rsplit_once(' ')?;
            Some((key.to_owned(), (seen.to_owned(), version.parse().ok()?)))
        };
        let mut entries: BTreeMap<_, _> =
            files::text(&node.common("index")).lines().filter_map(entry).collect();
        entries.entry("starttime".to_owned()).or_insert((String::new(), files::now()));
        entries.entry("vmlist".to_owned()).or_insert((String::new(), 1));
        Ok(Self { entries, changed: false, _lock: lock })
    }

    fn guests(&self) -> impl Iterator<Item = (&String, &(String, u64))> {
        self.entries.iter().filter(|(key, _)| key.starts_with(|c: char| c.is_ascii_digit()))
    }

    fn holder(&self, vmid: Vmid) -> Option<&str> {
        self.entries.get(&vmid.to_string())?.0.split(' ').nth(1)
    }

    fn version(&self, key: &str) -> u64 {
        self.entries.get(key).map_or(0, |(_, version)| *version)
    }

    fn bump(&mut self, key: &str) -> u64 {
        self.changed = true;
        let (_, version) = self.entries.entry(key.to_owned()).or_default();
        *version += 1;
        *version
    }

    fn differs(&self, key: &str, seen: &str) -> bool {
        self.entries.get(key).is_none_or(|(before, _)| before != seen)
    }

    fn note_file(&mut self, name: &str, stamp: String) {
        if self.differs(name, &stamp) {
            let version = self.bump(name);
            self.entries.insert(name.to_owned(), (stamp, version));
        }
    }

    fn note_guest(&mut self, vmid: Vmid, kind: &str, holder: &str, stamp: String) -> bool {
        let (key, seen) = (vmid.to_string(), format!("{kind} {holder} {stamp}"));
        let differs = self.differs(&key, &seen);
        if differs {
            let version = self.bump("vmlist");
            self.entries.insert(key, (seen, version));
        }
        differs
    }

    fn forget_guest(&mut self, vmid: &str) {
        self.entries.remove(vmid);
        self.bump("vmlist");
    }

    /// The index goes last: if this process is killed first, the next rescan publishes again.
    fn publish(self, node: &Node) -> Result<()> {
        if !self.changed {
            return Ok(());
        }
        let guest = |(vmid, (seen, version)): (&String, &(String, u64))| {
            let mut words = seen.split(' ');
            let (kind, holder) = (words.next()?, words.next()?);
            Some(format!(
                "\"{vmid}\": {{ \"node\": \"{holder}\", \"type\": \"{kind}\", \"version\": {version} }}"
            ))
        };
        let guests: Vec<String> = self.guests().filter_map(guest).collect();
        let ids = match guests.is_empty() {
            true => String::new(),
            false => format!(",\n\"ids\": {{\n{}}}", guests.join(",\n")),
        };
        let vmlist = format!("{{\n\"version\": {}{ids}\n\n}}\n", self.version("vmlist"));
        files::replace(&path(node, ".vmlist"), vmlist)?;

        let counters = ["starttime", "clinfo", "vmlist"].into_iter().chain(VERSIONED);
        let counters: String =
            counters.map(|key| format!("\"{key}\": {},\n", self.version(key))).collect();
        files::replace(
            &path(node, ".version"),
            format!("{{\n{counters}\"kvstore\": {{\n}}\n}}\n"),
        )?;

        let lines =
            self.entries.iter().map(|(key, (seen, version))| format!("\n{key} {seen} {version}"));
        files::replace(&node.common("index"), lines.collect::<String>())
    }
}
