//! The volumes that a config names for its own VMID, each with its stamp.

use drover_proto::pb::disk::Kind;
use drover_proto::pb::owned_volume::Attachment;
use drover_proto::{Vmid, pb};

use crate::pve::config::Config;
use crate::pve::drive::{Drive, same_volume};
use crate::pve::stamps::Stamps;
use crate::pve::swap;

#[derive(Clone, Debug)]
pub struct Owned {
    pub drive: Drive,
    pub attachment: Attachment,
    /// Unset when it is missing, or its storage could not be asked.
    pub stamp: Option<pb::Stamp>,
    /// Its storage does not have it.
    pub missing: bool,
}

impl Owned {
    pub fn volume(&self) -> &str {
        self.drive.file()
    }

    pub fn bytes(&self) -> u64 {
        self.drive.size().unwrap_or_default().0
    }

    pub fn is_attached(&self) -> bool {
        self.attachment == Attachment::Drive
    }

    pub fn is_at(&self, slot: &str) -> bool {
        self.is_attached() && self.drive.key == slot
    }

    pub fn born_ms(&self) -> Option<i64> {
        self.stamp.as_ref().map(|stamp| stamp.born_ms).filter(|born| *born > 0)
    }
}

/// Each once, by the strongest hold that the config has on it.
pub fn owned(vmid: Vmid, config: &Config, stamps: &Stamps) -> Vec<Owned> {
    let section = |values| Config { values: Clone::clone(values), ..Config::default() };
    let drives = [config.drives(), config.with_pending().drives()].into_iter().flatten();
    let in_snapshots = config.sections.values().flat_map(|values| section(values).drives());
    let is_saved_memory = |volume: &str| {
        let mut all = std::iter::once(&config.values).chain(config.sections.values());
        all.any(|values| values.get("vmstate").is_some_and(|state| state == volume))
    };
    let others = config.volumes().into_iter().map(|volume| {
        let hold =
            if is_saved_memory(&volume) { Attachment::SavedMemory } else { Attachment::Snapshot };
        let mut drive = Drive { key: String::new(), props: Default::default() };
        drive.props.head = Some(volume);
        (drive, hold)
    });
    let holds = (drives.map(|drive| (drive, Attachment::Drive)))
        .chain(swap::unused(config).map(|drive| (drive, Attachment::Unused)))
        .chain(in_snapshots.map(|drive| (drive, Attachment::Snapshot)))
        .chain(others);
    let mut found: Vec<Owned> = Vec::new();
    for (drive, hold) in holds.filter(|(drive, _)| config.owner_of(drive.file()) == Some(vmid)) {
        if !found.iter().any(|it| same_volume(it.volume(), drive.file())) {
            let is_cloud_init = drive.kind() == Some(Kind::CloudInit);
            let attachment = if is_cloud_init { Attachment::CloudInit } else { hold };
            let stamp = stamps.get(drive.file());
            let missing = stamp.is_none() && !is_cloud_init;
            let stamp = stamp.filter(|stamp| !stamp.token.is_empty()).cloned();
            found.push(Owned { drive, attachment, stamp, missing });
        }
    }
    found
}
