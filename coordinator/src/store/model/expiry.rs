//! A VM's standing consent to be deleted when its time is up.

use std::collections::BTreeSet;

use drover_proto::pb;
use drover_proto::pb::owned_volume::{Attachment, Role};
use serde::{Deserialize, Serialize};

use crate::period::Period;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Expiry {
    /// The file's `expires`.
    pub seconds: u32,
    /// A reading of the store's [`Clock`](super::clock::Clock).
    pub due_ms: Option<i64>,
    /// Seconds that have yet to begin, which they do once the VM's build has ended.
    pub waiting: Option<u32>,
    /// The ids of the volumes that it may erase.
    pub volumes: BTreeSet<String>,
    /// It also covers the disks that drover makes for the VM, until the work that came with it has succeeded.
    pub covers_new_disks: bool,
    /// `Protection.serial` as of its last change. A higher one on the node shows that the store has missed a change.
    pub serial: u64,
    /// Why only a new consent lets it go on.
    pub voided: Option<String>,
    /// What stood in the way of its last attempt.
    pub refusal: Option<String>,
}

impl Expiry {
    pub const RESTORED: &str = "the store is from a backup, which may lack an extension";

    /// Unset while its time has yet to begin.
    pub fn deadline(&self) -> Option<i64> {
        self.due_ms.filter(|_| self.waiting.is_none())
    }

    /// Lets the waiting seconds begin. An earlier extension is not cut short.
    pub fn begin(&mut self, now_ms: i64) {
        if let Some(seconds) = self.waiting.take() {
            self.due_ms = self.due_ms.max(Some(now_ms.saturating_add(Period(seconds).ms())));
        }
    }

    /// From its deadline, or from now if that has passed.
    pub fn extend(&mut self, by: Period, now_ms: i64) {
        if let Some(seconds) = &mut self.waiting {
            *seconds = seconds.saturating_add(by.0);
        }
        self.due_ms = self.due_ms.map(|due| due.max(now_ms).saturating_add(by.ms()));
    }

    pub fn cover_new_disks(&mut self, volumes: &[pb::OwnedVolume]) {
        self.volumes.extend(volumes.iter().filter(|it| is_made(it)).map(|it| it.id.clone()));
        self.covers_new_disks = false;
    }

    /// Why it may not delete a VM that has these volumes and this protection.
    pub fn obstacle(
        &self,
        volumes: &[pb::OwnedVolume],
        protection: &pb::Protection,
    ) -> Option<String> {
        // Proxmox makes a cloud-init drive anew from the config.
        let is_covered = |it: &&pb::OwnedVolume| {
            self.volumes.contains(&it.id)
                || it.attachment() == Attachment::CloudInit
                || (self.covers_new_disks && is_made(it))
        };
        let kept = volumes.iter().filter(|it| it.role() == Role::Kept).map(|it| &it.name);
        if let Some(why) = &self.voided {
            Some(why.clone())
        } else if protection.protect {
            Some("it has `protect: true`".to_owned())
        } else if let Some(name) = kept.chain(&protection.keep).next() {
            Some(format!("its data disk {name} is marked `keep`"))
        } else if protection.serial > self.serial {
            Some("its node has had newer orders than this store knows of".to_owned())
        } else {
            let other = volumes.iter().find(|it| !is_covered(it))?;
            Some(format!("no plan with `expires` has named {}", other.volume))
        }
    }
}

fn is_made(volume: &pb::OwnedVolume) -> bool {
    matches!(volume.role(), Role::System | Role::Data)
}
