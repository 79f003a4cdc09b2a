//! Reads from the node what is needed to identify a guest's disks.

use std::collections::BTreeSet;
use std::time::Instant;

use drover_proto::Vmid;
use drover_proto::pb::owned_volume::Attachment;

use super::copies::CopyEvidence;
use super::history::History;
use super::identify::identify;
use super::ledger::Ledger;
use super::list::Disks;
use super::volume::{Volume, volumes_in};
use crate::pve::storage::Storage;
use crate::pve::{Config, Holder, Node, Stamps, StorageAccess};

/// The stamps of a guest's own volumes, from reads of the storages that began no earlier than `since`.
pub async fn read_stamps(
    storages: &StorageAccess,
    vmid: Vmid,
    config: &Config,
    since: Instant,
) -> Result<Stamps, String> {
    let (mut volumes, mut all) = (volumes_in(vmid, config, &Stamps::new()), Stamps::new());
    volumes.retain(|it| it.attachment != Attachment::CloudInit);
    for id in BTreeSet::from_iter(volumes.iter().filter_map(|it| it.drive.storage())) {
        let here = || volumes.iter().filter(|it| it.drive.storage() == Some(id));
        match storages.stamps(id, here().map(|it| it.id().to_owned()).collect(), since).await {
            Ok(stamps) => all.extend(stamps),
            Err(error) if here().any(Volume::is_attached) => return Err(error),
            // A detached disk on an unavailable storage holds nothing up; it is known by its name meanwhile.
            Err(_) => all.extend(here().map(|it| (it.id().to_owned(), Default::default()))),
        }
    }
    Ok(all)
}

pub fn are_all_stamped(stamps: &Stamps, vmid: Vmid, config: &Config) -> bool {
    !volumes_in(vmid, config, stamps).iter().any(|it| it.missing)
}

/// `config` is that of the guest with this uid, on this node, which has these `storages`.
pub fn read(
    node: &Node,
    storages: &[Storage],
    (uid, vmid, config): (&str, Vmid, &Config),
    stamps: &Stamps,
    history: &History,
) -> std::io::Result<Disks> {
    let ledger = Ledger::find(&config.description, uid);
    let source = history.source.filter(|_| ledger.is_none() && !history.unfinished);
    let source = match source.map(|vmid| node.holder(vmid)).transpose()? {
        Some(Holder::Here(config) | Holder::Elsewhere(_, config)) => Some(config),
        _ => None,
    };
    let migrated = ledger.as_ref().is_some_and(|ledger| ledger.node != *node.name);
    let evidence = CopyEvidence { node, storages, vmid, migrated };
    let mut volumes = volumes_in(vmid, config, stamps);
    for Volume { drive, .. } in &mut volumes {
        let is_boot = || config.boot_disk().is_some_and(|boot| boot.key == drive.key);
        if let Some(name) = history.adopted_slots.get(&drive.key).filter(|_| !is_boot()) {
            drive.props.set("serial", name);
        }
    }
    let entries = match ledger {
        Some(ledger) => ledger.disks,
        None => history.made_disks(config, &volumes, source.filter(Config::is_template).as_ref()),
    };
    Ok(identify(&entries, volumes, history, |it, copy, state| evidence.shows_copy(it, copy, state)))
}
