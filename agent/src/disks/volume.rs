//! The volumes that a config names for its own VMID, each with its stamp.

use drover_proto::pb::disk::Kind;
use drover_proto::pb::owned_volume::Attachment;
use drover_proto::{Vmid, pb};
use sha2::{Digest, Sha256};

use crate::pve::{Config, Drive, Stamps, disk_swap, same_volume};

#[derive(Clone, Debug)]
pub struct Volume {
    pub drive: Drive,
    pub attachment: Attachment,
    /// Unset when it is missing, or its storage could not be asked.
    pub stamp: Option<pb::Stamp>,
    /// Its storage does not have it.
    pub missing: bool,
}

impl Volume {
    /// The id that plans and consents know it by. `salt` keeps a copy that has inherited an id
    /// apart from the original that it has left behind.
    pub fn identity(&self, salt: &str) -> String {
        let stamp = self.stamp.as_ref().map(|stamp| format!("{} {}", stamp.token, stamp.born_ms));
        let (storage, mark) = (self.drive.storage().unwrap_or_default(), stamp.as_deref());
        hex::encode(&Sha256::digest(format!("{salt} {storage} {}", mark.unwrap_or(self.id())))[..6])
    }

    pub fn id(&self) -> &str {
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

/// Each volume once, with the strongest attachment that it has in the config.
pub fn volumes_in(vmid: Vmid, config: &Config, stamps: &Stamps) -> Vec<Volume> {
    let section = |values| Config { values: Clone::clone(values), ..Config::default() };
    let drives = [config.drives(), config.with_pending().drives()].into_iter().flatten();
    let in_snapshots = config.sections.values().flat_map(|values| section(values).drives());
    let saved_memory = Vec::from_iter(config.all_sections().filter_map(|it| it.get("vmstate")));
    let others = config.volumes().into_iter().map(|volume| {
        let is_memory = saved_memory.contains(&&volume);
        let attachment = if is_memory { Attachment::SavedMemory } else { Attachment::Snapshot };
        let mut drive = Drive { key: String::new(), props: Default::default() };
        drive.props.head = Some(volume);
        (drive, attachment)
    });
    let named = (drives.map(|drive| (drive, Attachment::Drive)))
        .chain(disk_swap::unused(config).map(|drive| (drive, Attachment::Unused)))
        .chain(in_snapshots.map(|drive| (drive, Attachment::Snapshot)))
        .chain(others);
    let mut found: Vec<Volume> = Vec::new();
    for (drive, attachment) in named.filter(|(it, _)| config.owner_of(it.file()) == Some(vmid)) {
        if !found.iter().any(|it| same_volume(it.id(), drive.file())) {
            let is_cloud_init = drive.kind() == Some(Kind::CloudInit);
            let attachment = if is_cloud_init { Attachment::CloudInit } else { attachment };
            let stamp = stamps.get(drive.file());
            let missing = stamp.is_none() && !is_cloud_init;
            let stamp = stamp.filter(|stamp| !stamp.token.is_empty()).cloned();
            found.push(Volume { drive, attachment, stamp, missing });
        }
    }
    found
}
