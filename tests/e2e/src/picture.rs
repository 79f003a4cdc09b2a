//! What a run has left on the nodes, without what differs between two good runs.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use regex::Regex;

use crate::{Bed, Guest, Ran, Site};

/// VMIDs, the numbers in volume names, and whatever is drawn at random or from the clock.
static CHANCE: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"([0-9A-Fa-f]{2}:){5}[0-9A-Fa-f]{2}",
        r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
        r"([0-9]+/)?(?<kind>vm|base)-[0-9]+-(disk-[0-9]+)?",
        r"ctime=[0-9]+",
        r"drover-[0-9a-z-]+\.yaml",
        r"-[0-9a-f]{8}$",
    ];
    Regex::new(&patterns.join("|")).unwrap()
});

/// Sorted lines, each beginning with the guest it is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Picture(pub Vec<String>);

impl Picture {
    /// Of every guest but the bystanders, and of all locks and orphans.
    pub fn of(site: &Site) -> Self {
        let mut lines = site.leftovers();
        let guests = site.guests();
        for (vmid, guest) in guests.iter().filter(|(vmid, _)| !site.is_bystander(**vmid)) {
            let name = CHANCE.replace_all(guest.get("name").unwrap_or("a stub"), "*");
            let name = format!("{name} on {}", guest.node);
            lines.extend(facts(site, *vmid, guest).iter().map(|fact| format!("{name}: {fact}")));
        }
        let name = |vmid: u32| guests.get(&vmid).and_then(|guest| guest.get("name"));
        let cluster_file = |path| fs::read_to_string(site.on("pve1", path)).unwrap();
        for line in cluster_file("etc/pve/user.cfg").lines() {
            if let ["pool", pool, _, members, ..] = line.split(':').collect::<Vec<_>>()[..] {
                let members = members.split(',').filter_map(|vmid| vmid.parse().ok());
                lines.extend(members.map(|vmid| format!("{:?} is in pool {pool}", name(vmid))));
            }
        }
        for line in cluster_file("etc/pve/ha/resources.cfg").lines() {
            let vmid = line.strip_prefix("vm:").and_then(|vmid| vmid.trim().parse().ok());
            lines.extend(vmid.map(|vmid| format!("{:?} is under HA", name(vmid))));
        }
        let rules =
            fs::read_to_string(site.on("pve1", "etc/pve/ha/groups.cfg")).unwrap_or_default();
        lines.extend(
            rules
                .lines()
                .filter(|it| it.contains("nodes "))
                .map(|it| format!("an HA group has {}", it.trim())),
        );
        for vmid in guests.keys() {
            let firewall =
                fs::read_to_string(site.on("pve1", format!("etc/pve/firewall/{vmid}.fw")));
            lines.extend(
                firewall.map(|text| format!("{:?} has the firewall {text:?}", name(*vmid))),
            );
        }
        let jobs =
            fs::read_to_string(site.on("pve1", "etc/pve/replication.cfg")).unwrap_or_default();
        lines.extend(
            jobs.lines()
                .filter(|it| it.starts_with('\t'))
                .map(|it| format!("a replication job has {}", it.trim())),
        );
        lines.extend(
            site.strays().into_iter().map(|(node, vmid)| format!("VM {vmid} runs on {node} too")),
        );
        lines.sort();
        Self(lines)
    }

    /// Empty when they are the same.
    pub fn differences(&self, wanted: &Self) -> Vec<String> {
        let count = |picture: &Self, line| picture.0.iter().filter(|held| *held == line).count();
        let lines: BTreeSet<&String> = self.0.iter().chain(&wanted.0).collect();
        let counted = lines.into_iter().map(|line| (count(self, line), count(wanted, line), line));
        counted
            .filter(|(held, wanted, _)| held != wanted)
            .map(|(held, wanted, line)| format!("{held} instead of {wanted} x {line}"))
            .collect()
    }
}

fn facts(site: &Site, vmid: u32, guest: &Guest) -> Vec<String> {
    // What drover notes beside its marker differs between two good runs, so it is only counted.
    let current = guest.text.lines().take_while(|line| !line.starts_with('['));
    let notes = current.filter(|line| line.starts_with("#drover%3Av1 ") && !line.contains(" id="));
    let mut facts = vec![
        format!("running: {}", site.process_of(vmid).is_some()),
        format!("paused: {}", site.is_paused(&guest.node, vmid)),
        format!("marked: {}", guest.text.contains(&format!(" vmid={vmid} id="))),
        format!("lines beside its marker: {}", notes.count()),
        format!("has pending changes: {}", guest.text.contains("[PENDING]")),
    ];
    for (key, value) in guest.values() {
        // A live migration spells these out, and one that finds the VM stopped does not.
        let value = value.replace(",format=raw", "").replace("cdrom,size=4M", "cdrom");
        facts.push(format!("{key}: {}", CHANCE.replace_all(&value, "$kind*")));
        if value.contains("-disk-") {
            let head = site.disk_head(&guest.node, guest.volume(key));
            let sum = head.map(|bytes| {
                bytes
                    .iter()
                    .fold(0_u64, |sum, byte| sum.wrapping_mul(31).wrapping_add((*byte).into()))
            });
            facts.push(format!("{key} holds {sum:x?}"));
        }
    }
    facts
}

impl Bed {
    /// At its start, as its guest would.
    pub fn write_to_volume(&self, node: &str, volume: &str, bytes: &[u8]) {
        let write = format!("write -s {} 0 {}", self.write("bytes", bytes).display(), bytes.len());
        Ran::of(Command::new("qemu-io").args(["-c", &write]).arg(self.volume_path(node, volume)))
            .ok();
    }

    /// The first 64 KiB of a disk as its guest would see them, if the disk is there.
    pub fn disk_head(&self, node: &str, volume: &str) -> Option<Vec<u8>> {
        let (disk, head) = (self.volume_path(node, volume), self.path("head.raw"));
        let mut copy = Command::new("qemu-img");
        copy.args(["dd", "-U", "-O", "raw", "bs=64k", "count=1"]);
        copy.args([format!("if={}", disk.display()), format!("of={}", head.display())]);
        (Ran::of(&mut copy).code == Some(0)).then(|| fs::read(head).unwrap())
    }
}
