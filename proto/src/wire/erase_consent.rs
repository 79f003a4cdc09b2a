//! The rules for consent and protection, which the planner and the agent must read alike.

use std::collections::BTreeSet;
use std::fmt;

use crate::pb::owned_volume::{Attachment, Role, Side};
use crate::{Size, pb};

impl Role {
    /// The stable name in `erases`.
    pub fn word(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::System => "system",
            Self::Data => "data",
            Self::Kept => "kept",
        }
    }
}

impl pb::OwnedVolume {
    /// Whether a replace that begins now would erase this volume.
    pub fn goes_in_a_replace(&self) -> bool {
        self.attachment() == Attachment::Drive && matches!(self.role(), Role::System | Role::Data)
    }

    /// An old disk that a replace keeps for a revert, until the VM is ready on its new disks.
    pub fn is_way_back(&self) -> bool {
        self.side() == Side::Old && matches!(self.role(), Role::System | Role::Data)
    }
}

/// Such as `local-lvm:vm-700-disk-1 (20G), data disk logs`.
impl fmt::Display for pb::OwnedVolume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.volume)?;
        if self.bytes > 0 {
            write!(f, " ({})", Size(self.bytes))?;
        }
        let side = match self.side() {
            Side::None => "",
            Side::Old => "old ",
            Side::New => "new ",
        };
        match (self.attachment(), self.role()) {
            (Attachment::CloudInit, _) => f.write_str(", its cloud-init drive"),
            (Attachment::SavedMemory, _) => f.write_str(", saved memory"),
            (_, Role::Added) => f.write_str(", not made by drover"),
            (_, Role::System) => write!(f, ", {side}system disk"),
            (_, Role::Data) => write!(f, ", {side}data disk {}", self.name),
            (_, Role::Kept) => write!(f, ", {side}data disk {}, marked `keep`", self.name),
        }
    }
}

impl pb::Consent {
    /// Consent to erase a plain disk does not reach one that has since been marked `keep`.
    pub fn names(&self, volume: &pb::OwnedVolume) -> bool {
        self.volumes.iter().any(|named| {
            named.id == volume.id && (volume.role() != Role::Kept || named.role() == Role::Kept)
        })
    }
}

impl pb::Shown {
    pub fn covers<'a>(&self, erases: impl IntoIterator<Item = &'a pb::OwnedVolume>) -> bool {
        let shown: BTreeSet<_> = self.erases.iter().map(|it| (&it.id, &it.volume)).collect();
        erases.into_iter().all(|it| shown.contains(&(&it.id, &it.volume)))
    }
}

impl pb::Protection {
    pub fn new(protect: bool, keep: impl IntoIterator<Item = String>, serial: u64) -> Self {
        Self { protect, keep: Vec::from_iter(BTreeSet::from_iter(keep)), serial }
    }

    pub fn keeps(&self, name: &str) -> bool {
        self.keep.iter().any(|kept| kept == name)
    }

    /// A node's protection after an order. An order from an old backup can add protection, but not remove it.
    #[must_use]
    pub fn updated_by(&self, order: &Self) -> Self {
        if order.serial > self.serial {
            return order.clone();
        }
        let keep = self.keep.iter().chain(&order.keep).cloned();
        Self::new(self.protect || order.protect, keep, self.serial)
    }

    /// The later of two copies that nodes have written down.
    #[must_use]
    pub fn latest(&self, other: &Self) -> Self {
        if self.serial > other.serial { self.clone() } else { self.updated_by(other) }
    }
}

impl pb::Stamp {
    /// A kernel upgrade may begin to tell the age of files on NFS, so an unknown one matches any.
    pub fn matches(&self, other: &Self) -> bool {
        let ages = [self.born_ms, other.born_ms];
        self.token == other.token && (ages.contains(&0) || ages[0] == ages[1])
    }
}

impl pb::Settings {
    pub fn kept_disks(&self) -> impl Iterator<Item = String> {
        self.data_disks.iter().filter(|disk| disk.keep).map(|disk| disk.name.clone())
    }

    pub fn has_data_disk(&self, name: &str) -> bool {
        self.data_disks.iter().any(|disk| disk.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn protection(protect: bool, keep: &[&str], serial: u64) -> pb::Protection {
        pb::Protection::new(protect, keep.iter().map(ToString::to_string), serial)
    }

    #[test]
    fn only_a_higher_serial_lifts_anything() {
        let node = protection(true, &["db"], 2);
        for serial in [1, 2] {
            let after = node.updated_by(&protection(false, &["logs"], serial));
            assert_eq!(after, protection(true, &["db", "logs"], 2));
        }
        assert_eq!(node.updated_by(&protection(false, &[], 3)), protection(false, &[], 3));
    }

    #[test]
    fn a_stale_copy_does_not_bring_back_what_was_lifted() {
        let (stale, lifted) = (protection(true, &["db"], 1), protection(false, &[], 2));
        assert_eq!([stale.latest(&lifted), lifted.latest(&stale)], [lifted.clone(), lifted]);
    }

    #[test]
    fn consent_follows_the_identity_and_stops_at_a_later_keep() {
        let disk = |id: &str, volume: &str, role: Role| pb::OwnedVolume {
            id: id.into(),
            volume: volume.into(),
            role: role.into(),
            ..Default::default()
        };
        let volumes = vec![disk("1", "s:vm-100-disk-1", Role::Data)];
        let consent = pb::Consent { volumes, ..Default::default() };
        assert!(consent.names(&disk("1", "t:vm-100-disk-7", Role::Data)));
        assert!(!consent.names(&disk("2", "s:vm-100-disk-1", Role::Data)));
        assert!(!consent.names(&disk("1", "s:vm-100-disk-1", Role::Kept)));
    }
}
