//! The ledger: the line in a VM's notes that says which disks drover made, and what protects them.
//!
//! It lives with the VM, so it outlasts a lost journal and an old backup of the coordinator.

use drover_proto::pb;
use drover_proto::pb::owned_volume::Attachment;
use serde::{Deserialize, Serialize};

use super::volume::Volume;
use crate::pve::config::LEDGER_PREFIX;
use crate::pve::drive::{file_name, same_volume, storage_of};
use crate::vm_config::MAX_DESCRIPTION;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// The VM's uid; a hand-made clone inherits the line.
    pub of: String,
    /// Where its disks on local storage were.
    pub node: String,
    #[serde(skip_serializing_if = "is_default")]
    pub protection: pb::Protection,
    pub disks: Vec<LedgerEntry>,
    /// A replace that has not ended.
    #[serde(skip_serializing_if = "is_default")]
    pub swap: Option<pb::Swap>,
}

/// A disk that drover made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LedgerEntry {
    pub id: String,
    /// Where it is, or was last, attached.
    pub slot: String,
    pub volume: String,
    /// As it was first seen; disks only grow.
    pub bytes: u64,
    /// Unset while the call that writes this is making the disk.
    pub stamp: Option<pb::Stamp>,
    /// Of a data disk; the others are system disks.
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub boot: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Ledger {
    /// A line that was mangled by hand counts as none, which leaves every disk's history unknown.
    pub fn find(description: &str, uid: &str) -> Option<Self> {
        let lines = description.lines().filter_map(|line| line.trim().strip_prefix(LEDGER_PREFIX));
        lines.filter_map(|json| serde_json::from_str::<Self>(json).ok()).find(|it| it.of == uid)
    }

    /// The notes with this as their last line and no other ledger; `None` if they have no room for it.
    pub fn added_to(&self, description: &str) -> Option<String> {
        let line = format!("{LEDGER_PREFIX}{}", serde_json::to_string(self).ok()?);
        let others = description.lines().filter(|line| !line.trim().starts_with(LEDGER_PREFIX));
        let text = others.chain([line.as_str()]).collect::<Vec<_>>().join("\n");
        (text.chars().count() <= MAX_DESCRIPTION).then_some(text)
    }
}

impl LedgerEntry {
    pub(super) fn of(volume: &Volume, name: &str) -> Self {
        Self {
            id: volume.identity("made"),
            slot: volume.drive.key.clone(),
            volume: volume.id().to_owned(),
            bytes: volume.bytes(),
            stamp: Some(volume.stamp.clone().unwrap_or_default()),
            name: name.to_owned(),
            boot: false,
        }
    }

    pub(super) fn is_of(&self, volume: &Volume) -> bool {
        match (&self.stamp, &volume.stamp) {
            (None, _) => false,
            (Some(_), None) => same_volume(&self.volume, volume.id()),
            (Some(ours), Some(its)) => {
                storage_of(&self.volume) == storage_of(volume.id()) && ours.matches(its)
            }
        }
    }

    /// Proxmox leaves a copy where the original was, with its options and at least its size.
    pub(super) fn could_be_copied_to(&self, volume: &Volume) -> bool {
        let same_serial =
            self.name.is_empty() || volume.drive.serial().as_ref() == Some(&self.name);
        // A move gives EFI and TPM disks the size of their content, whatever their storage had rounded that to.
        let is_resized = matches!(volume.drive.bus(), "efidisk" | "tpmstate");
        let in_its_slot =
            volume.is_at(&self.slot) && (volume.bytes() >= self.bytes || is_resized) && same_serial;
        let under_its_name = volume.attachment == Attachment::Unused
            && file_name(volume.id()) == file_name(&self.volume);
        self.stamp.is_some() && volume.stamp.is_some() && (in_its_slot || under_its_name)
    }

    pub(super) fn found_as(&self, volume: &Volume) -> Self {
        let attached = volume.is_attached();
        Self {
            id: if self.stamp.is_some() { self.id.clone() } else { volume.identity("made") },
            slot: if attached { volume.drive.key.clone() } else { self.slot.clone() },
            volume: volume.id().to_owned(),
            stamp: volume.stamp.clone().or(self.stamp.clone()),
            ..self.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vm_config::Marker;

    const LINE: &str = r#"drover:v1 disks {"of":"ab","node":"pve1","protection":{"protect":true,"keep":["db"],"serial":2},"disks":[{"id":"1f","slot":"scsi1","volume":"s:vm-100-disk-1","bytes":1024,"stamp":{"token":"12","born_ms":5},"name":"db"}]}"#;

    #[test]
    fn the_line_is_a_stored_format() {
        let ledger = Ledger::find(&format!("notes\n{LINE} \nmore"), "ab").unwrap();
        assert!(ledger.protection.protect && ledger.disks[0].name == "db");
        assert_eq!(ledger.added_to(&format!("{LINE}\nnotes")).unwrap(), format!("notes\n{LINE}"));
    }

    #[test]
    fn it_is_no_marker_goes_with_the_marker_and_speaks_for_one_vm() {
        assert!(!Marker::claims(LINE, drover_proto::Vmid::MIN));
        assert_eq!(Marker::strip(&format!("notes\n{LINE}")), "notes");
        assert_eq!(Ledger::find(LINE, "cd"), None);
        assert_eq!(Ledger::find(&LINE[..LINE.len() - 9], "ab"), None);
    }

    #[test]
    fn the_owner_s_notes_never_give_way_to_it() {
        assert_eq!(Ledger::default().added_to(&"é".repeat(MAX_DESCRIPTION - 9)), None);
    }
}
