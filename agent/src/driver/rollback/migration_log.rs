//! What the log of a VM's migration says of how far it came. Proxmox prints nothing as it rewrites the config.

use std::collections::BTreeMap;

use crate::pve::{Config, is_among, same_volume};

pub struct MigrationLog(pub String);

impl MigrationLog {
    /// The target has been told to start a process for the VM.
    pub fn is_live(&self) -> bool {
        self.0.contains("on remote node")
    }

    pub fn goes_to(&self, node: &str) -> bool {
        self.0.contains(&format!(" to node '{node}'"))
    }

    /// Whether the target has all of the VM, with a copy of each of `originals`. That the config has left
    /// proves nothing: it may have been taken while this node was down, and the originals be all there is.
    pub fn has_sent_everything(&self, originals: &[String]) -> bool {
        let is_sent = |volume: &String| self.0.contains(&format!("volume '{volume}' is '"));
        self.0.contains("migration status: completed")
            || (!self.is_live() && originals.iter().all(is_sent))
    }

    /// Each original whose copy has another name, with that name.
    fn renamed(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.0.lines().filter_map(|line| {
            line.split_once("volume '")?.1.strip_suffix("' on the target")?.split_once("' is '")
        });
        pairs.filter(|(original, copy)| !same_volume(original, copy))
    }

    /// Whether the config names the copies, where they have other names; `None` if nothing tells.
    /// The target numbers disks in the order of their slots, so two may only have changed names.
    /// Then it takes `slots`, which has the volume that each held before.
    pub fn is_rewritten(&self, config: &Config, slots: &BTreeMap<String, String>) -> Option<bool> {
        let named = config.volumes();
        let by_name = self.renamed().find_map(|(original, copy)| {
            let has_copy = is_among(&named, copy);
            (has_copy != is_among(&named, original)).then_some(has_copy)
        });
        let by_slot = self.renamed().find_map(|(original, copy)| {
            let (slot, _) = slots.iter().find(|(_, volume)| same_volume(volume, original))?;
            Some(same_volume(config.drive(slot)?.file(), copy))
        });
        by_name.or(by_slot).or(self.renamed().next().is_none().then_some(false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Disks are given by their numbers: the copies of disks 0 and 1, and what `scsi0` and `scsi1` hold.
    fn is_rewritten(copies: [u8; 2], held: [u8; 2], knows_slots: bool) -> Option<bool> {
        let disk = |number| format!("lvm:vm-700-disk-{number}");
        let slots = |disks: [u8; 2]| (0..).zip(disks).map(|(n, it)| (format!("scsi{n}"), disk(it)));
        let log = (0..).zip(copies).map(|(original, copy)| {
            let (original, copy) = (disk(original), disk(copy));
            format!("2026-01-02 03:04:05 volume '{original}' is '{copy}' on the target\n")
        });
        let config = Config { values: slots(held).collect(), ..Config::default() };
        let before = slots([0, 1]).filter(|_| knows_slots).collect();
        MigrationLog(log.collect()).is_rewritten(&config, &before)
    }

    #[test]
    fn a_name_on_one_side_only_tells_whether_the_config_is_rewritten() {
        for copies in [[1, 2], [2, 3], [0, 2]] {
            assert_eq!(is_rewritten(copies, [0, 1], false), Some(false));
            assert_eq!(is_rewritten(copies, copies, false), Some(true));
        }
        assert_eq!(is_rewritten([0, 1], [0, 1], false), Some(false));
    }

    #[test]
    fn disks_that_change_names_with_each_other_are_told_by_their_slots() {
        assert_eq!(is_rewritten([1, 0], [0, 1], true), Some(false));
        assert_eq!(is_rewritten([1, 0], [1, 0], true), Some(true));
        assert_eq!(is_rewritten([1, 0], [1, 0], false), None);
    }
}
