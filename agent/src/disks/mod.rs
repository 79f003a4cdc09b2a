//! Who made each of a guest's disks, known by identity and never by slot, serial or name alone.
//!
//! ```text
//! config + stamps ─▶ owned ─┐
//! notes ─▶ ledger ──────────┼─▶ identify ─▶ Disks
//! or else history ──────────┘
//! ```

mod copies;
mod history;
mod identify;
mod ledger;
mod owned;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use drover_proto::pb::disk::Kind;
use drover_proto::pb::owned_volume::{Attachment, Side};
use drover_proto::{Vmid, pb};

use self::copies::Copies;
pub use self::history::History;
pub use self::identify::Disk;
use self::identify::identify;
pub use self::ledger::{Ledger, MadeDisk};
use self::owned::{Owned, owned};
use crate::context::Context;
use crate::pve::cluster::Holder;
use crate::pve::config::Config;
use crate::pve::drive::{DataSlot, Slots, file_name, same_volume};
use crate::pve::stamps::{self, Stamps};

/// A guest's own volumes, as of one look at its config.
#[derive(Clone, Debug, Default)]
pub struct Disks {
    pub all: Vec<Disk>,
    /// The boot disk and data disks that are gone, so that no other disk is taken for them.
    lost: Vec<MadeDisk>,
}

impl Disks {
    pub fn find(&self, volume: &str) -> Option<&Disk> {
        self.all.iter().find(|disk| same_volume(disk.owned.volume(), volume))
    }

    /// The config names a disk that its storage does not have.
    pub fn misses_any(&self) -> bool {
        self.all.iter().any(|disk| disk.owned.missing)
    }

    pub fn are_all_in(stamps: &Stamps, vmid: Vmid, config: &Config) -> bool {
        !owned(vmid, config, stamps).iter().any(|it| it.missing)
    }

    pub fn has(&self, id: &str) -> bool {
        self.named().any(|disk| disk.id == id)
    }

    pub fn named(&self) -> impl Iterator<Item = &pb::OwnedVolume> {
        self.all.iter().map(|disk| &disk.named)
    }

    pub fn on_side(&self, side: Side) -> impl Iterator<Item = &Disk> {
        self.all.iter().filter(move |disk| disk.named.side() == side)
    }

    pub fn holdings(&self, config: &Config) -> pb::Holdings {
        let volumes = self.named().cloned().collect();
        pb::Holdings { volumes, snapshots: config.snapshot_list(), trouble: String::new() }
    }

    /// In an order that does not depend on where they are attached.
    pub fn entries(&self) -> Vec<MadeDisk> {
        let found = self.all.iter().filter_map(|disk| disk.made.as_ref());
        let mut entries: Vec<MadeDisk> = found.chain(&self.lost).cloned().collect();
        entries.sort_by(|a, b| a.id.cmp(&b.id));
        entries
    }

    fn boot_disks(&self) -> impl Iterator<Item = &Disk> {
        self.all.iter().filter(|disk| disk.made.as_ref().is_some_and(|made| made.boot))
    }

    /// Where the disks are that drover may write to.
    pub fn slots(&self, config: &Config) -> Slots {
        let (mut data, after) = (BTreeMap::new(), config.with_pending());
        // Attached disks come first in `all`, and the first of a name counts.
        for disk in self.all.iter().filter(|it| it.named.side() != Side::Old) {
            let Some(made) = disk.made.as_ref().filter(|made| !made.name.is_empty()) else {
                continue;
            };
            let key = disk.named.key.clone();
            let slot = match disk.owned.attachment {
                Attachment::Drive if after.get(&key).is_none() => DataSlot::Leaving(key),
                Attachment::Drive => DataSlot::Attached(key),
                Attachment::Unused if !disk.owned.missing => {
                    DataSlot::Detached { volume: made.volume.clone(), was_at: made.slot.clone() }
                }
                _ => continue,
            };
            data.entry(made.name.clone()).or_insert(slot);
        }
        let boot = self.boot_disks().find(|disk| disk.owned.is_attached());
        Slots { boot: boot.map(|disk| disk.named.key.clone()), data }
    }

    /// Why a VM that had a disk to boot from has none, unless its owner has given it another.
    pub fn lacks_boot_disk(&self, config: &Config) -> Option<String> {
        let made = self.boot_disks().filter_map(|disk| disk.made.as_ref());
        let slots = Vec::from_iter(made.chain(self.lost.iter().filter(|it| it.boot)));
        let order = config.props("boot");
        let order = Vec::from_iter(order.get("order").unwrap_or_default().split(';'));
        let boots = config.drives().into_iter().any(|drive| {
            let in_place = slots.iter().any(|made| made.slot == drive.key);
            let usable = self.find(drive.file()).is_none_or(|disk| {
                !disk.owned.missing && disk.made.as_ref().is_none_or(|it| it.name.is_empty())
            });
            drive.kind() == Some(Kind::Data) && usable && (in_place || order.contains(&&*drive.key))
        });
        let slot = &slots.first().filter(|_| !boots)?.slot;
        let whereabouts = self.boot_disks().map(|disk| {
            let pb::OwnedVolume { volume, key, .. } = &disk.named;
            match (disk.owned.missing, disk.owned.attachment) {
                (true, _) => format!("{volume} is no longer on its storage"),
                (_, Attachment::Unused) => format!("{volume} is detached, as {key}"),
                _ => format!("{volume} is not attached"),
            }
        });
        Some(match whereabouts.collect::<Vec<_>>().join("; ") {
            none if none.is_empty() => format!("it has no boot disk: the one at {slot} is gone"),
            some => format!("it has no boot disk: {some}"),
        })
    }
}

impl Context {
    /// Of a guest's own volumes, from looks at the storages that began no earlier than `since`.
    pub async fn stamps_of(
        &self,
        vmid: Vmid,
        config: &Config,
        since: Instant,
    ) -> Result<Stamps, String> {
        let mut owned = owned(vmid, config, &Stamps::new());
        owned.retain(|it| it.attachment != Attachment::CloudInit);
        let mut all = Stamps::new();
        for id in BTreeSet::from_iter(owned.iter().filter_map(|it| it.drive.storage())) {
            let here = || owned.iter().filter(|it| it.drive.storage() == Some(id));
            match self.stamps(id, here().map(|it| it.volume().to_owned()).collect(), since).await {
                Ok(stamps) => all.extend(stamps),
                Err(error) if here().any(Owned::is_attached) => return Err(error),
                // A spare disk on a storage that is away holds nothing up; it is known by its name meanwhile.
                Err(_) => all.extend(here().map(|it| (it.volume().to_owned(), Default::default()))),
            }
        }
        Ok(all)
    }

    /// Of volumes on the storage `id`.
    pub async fn stamps(
        &self,
        id: &str,
        volumes: BTreeSet<String>,
        since: Instant,
    ) -> Result<Stamps, String> {
        let (node, limit) = (&self.node, self.settings.storage_timeout);
        let storage = node.storage(id).map_err(|error| error.to_string())?;
        let storage = storage.ok_or_else(|| format!("{} has no storage {id}", node.name))?;
        if let Some(images) = storage.folder("images").filter(|_| storage.is_file_based()) {
            let images = node.path(images);
            return self.census.visit(id, limit, move || stamps::of_files(&images, volumes)).await;
        }
        if let Some(listing) = self.listings.of(&self.runner, &storage, since, limit).await {
            let listing = listing?;
            let stamped = |it: String| listing.get(file_name(&it)).map(|stamp| (it, stamp.clone()));
            return Ok(volumes.into_iter().filter_map(stamped).collect());
        }
        let listed = self.volumes(&storage, since).await?;
        let exists = |it: &String| listed.iter().any(|held| same_volume(&held.id, it));
        let stamped = |it: String| (it.clone(), stamps::by_name(&it));
        Ok(volumes.into_iter().filter(exists).map(stamped).collect())
    }

    /// `config` is that of the guest with this uid, on this node.
    pub fn disks(
        &self,
        (uid, vmid, config): (&str, Vmid, &Config),
        stamps: &Stamps,
        history: &History,
    ) -> std::io::Result<Disks> {
        let (node, ledger) = (&self.node, Ledger::find(&config.description, uid));
        let source = history.source.filter(|_| ledger.is_none() && !history.unfinished);
        let source = match source.map(|vmid| node.holder(vmid)).transpose()? {
            Some(Holder::Here(config) | Holder::Elsewhere(_, config)) => Some(config),
            _ => None,
        };
        let migrated = ledger.as_ref().is_some_and(|ledger| ledger.node != *node.name);
        let copies = Copies { node, storages: &node.storages()?, vmid, migrated };
        let was_copied =
            |original: &MadeDisk, copy: &Owned, fate| copies.explain(original, copy, fate);
        let owned = owned(vmid, config, stamps);
        let entries = match ledger {
            Some(ledger) => ledger.disks,
            None => history.made_disks(config, &owned, source.filter(Config::is_template).as_ref()),
        };
        Ok(identify(&entries, owned, history, was_copied))
    }
}
