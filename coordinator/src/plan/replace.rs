//! New system disks for a VM: its scratch clone, and what stands in the way of one.

use drover_proto::{Size, pb};

use super::capacity::{self, Ledger, Need};
use super::copies::{self, Copies, Key, Lineage};
use super::erasure::Erasure;
use super::model::Mint;
use super::site::Site;
use super::view::target_of;
use super::vmids::Vmids;
use super::words::{count, join};
use super::{Plan, recipe};
use crate::store::{GuestRecord, Promise, Role};

/// Why Proxmox would not let go of its disks.
pub fn hindrance(record: &GuestRecord, guest: &pb::Guest) -> Option<pb::Failure> {
    let (target, vmid, node) = (target_of(record), record.vmid, &guest.node);
    guest.protected.then(|| {
        pb::Failure::new(
            pb::Reason::Protected,
            format!("{target} has Proxmox's protection flag, so its disks cannot be taken from it"),
            format!("run `qm set {vmid} --protection 0` on {node}"),
        )
    })
}

/// Why a data disk cannot be taken from a VM that keeps its other disks.
pub fn held_by_snapshots(record: &GuestRecord, guest: &pb::Guest) -> Option<pb::Failure> {
    let (target, vmid, node) = (target_of(record), record.vmid, &guest.node);
    (guest.snapshots > 0).then(|| {
        let snapshots = count(guest.snapshots as usize, "snapshot");
        pb::Failure::new(
            pb::Reason::NotSupported,
            format!("{target} has {snapshots}, so its disks cannot be taken from it"),
            format!(
                "see `qm listsnapshot {vmid}` on {node}, and remove them with `qm delsnapshot`"
            ),
        )
    })
}

/// Refuses a replace whose new disks cannot be handed over, or would need the place of one that stays.
pub fn check_fit(
    record: &GuestRecord,
    guest: &pb::Guest,
    site: &Site,
    erasure: Erasure,
) -> Result<Erasure, pb::Failure> {
    check_handover(record, site)?;
    let is_needed = |key: &str| match site.route.template() {
        Some(template) => (template.guest.disks.iter())
            .any(|disk| disk.key == key && disk.kind() != pb::disk::Kind::CloudInit),
        // Where an import puts the image.
        None => key == "scsi0",
    };
    let stays =
        |disk: &&pb::Disk| !erasure.consent.volumes.iter().any(|it| it.volume == disk.volume);
    let Some(disk) = guest.disks.iter().filter(stays).find(|disk| is_needed(&disk.key)) else {
        return Ok(erasure);
    };
    let (target, key) = (target_of(record), &disk.key);
    Err(pb::Failure::new(
        pb::Reason::NotOurs,
        format!(
            "{target} cannot be replaced: its new source has a disk at {key}, where {} must stay",
            disk.volume
        ),
        format!(
            "move that disk to another slot, or detach it with `qm set {} --delete {key}` on {}",
            guest.vmid, guest.node
        ),
    ))
}

pub fn check_handover(record: &GuestRecord, site: &Site) -> Result<(), pb::Failure> {
    // An agent of release 0.2 does not say, and ZFS over iSCSI is the one such type of Proxmox's own.
    let is_unable = |storage: &&pb::Storage| storage.cannot_rename || storage.r#type == "zfs";
    let Some(storage) = site.route.disks.iter().map(|(storage, _)| *storage).find(is_unable) else {
        return Ok(());
    };
    let target = target_of(record);
    Err(pb::Failure::new(
        pb::Reason::NotSupported,
        format!(
            "{target} cannot be replaced: Proxmox cannot hand a disk on storage `{}` to another VM",
            storage.id
        ),
        format!("name another `storage`, or run `drover destroy {target}` and apply the file"),
    ))
}

/// What a replace erases.
pub fn losses(old: &pb::Settings, new: &pb::Settings) -> String {
    let had = |name: &String| old.data_disks.iter().any(|disk| disk.name == *name);
    let anew = new.data_disks.iter().filter(|disk| !disk.keep && had(&disk.name));
    match join(anew.map(|disk| &disk.name), ", ") {
        names if names.is_empty() => "its system disks are erased".to_owned(),
        names => format!("its system disks are erased, and data disk {names} is made anew, empty"),
    }
}

/// The space that the new disks take beside the old, and their base or replica if it is yet to be made.
pub fn space<'a>(site: &Site<'a>, ledger: &Ledger, copies: &Copies<'a>) -> Vec<Need> {
    let setup = Key::of_site(site).is_some_and(|key| !copies.is_counted(&key));
    let disks = site.route.disks.iter().chain(site.route.disks.iter().filter(|_| setup));
    let need = |(storage, bytes): &(&pb::Storage, u64)| {
        Some((ledger.storage(Some(site.node.index), &storage.id)?, *bytes))
    };
    disks.filter_map(need).collect()
}

pub fn no_room(ledger: &Ledger, (resource, amount): Need, name: &str, node: &str) -> pb::Failure {
    let resource = &ledger.resources[resource];
    let left = u64::try_from(resource.room).unwrap_or(0);
    let sizes = |what: &str| format!("{} more {what}, but {} is left", Size(amount), Size(left));
    let lack = match resource.kind {
        capacity::Kind::Memory => sizes("memory"),
        capacity::Kind::Storage(storage) => sizes(&format!("of storage {}", storage.id)),
        capacity::Kind::Cpu => format!("{amount} more vCPUs, but {left} are left"),
        capacity::Kind::Pci(mapping) => format!("a device of mapping {mapping}, but none is free"),
    };
    pb::Failure::new(
        pb::Reason::Unschedulable,
        format!("on {node}, {name} needs {lack}"),
        "ask for less, make room there, or migrate the VM in Proxmox first",
    )
}

/// The scratch VM for `vm`. Its base or replica is added to the plan if need be.
pub fn scratch<'a>(
    vm: &GuestRecord,
    site: &Site<'a>,
    mint: &Mint,
    (copies, vmids): (&mut Copies<'a>, &mut Vmids),
    plan: &mut Plan,
) -> Result<GuestRecord, pb::Problem> {
    let parent = copies.provide(mint, site, vmids, plan)?;
    let Lineage { origin, driver, source } = Lineage::new(site, parent.as_ref());
    let vmid = vmids.lowest(mint.base_vmids, None).ok_or_else(|| mint.no_vmid(&vm.cluster))?;
    Ok(GuestRecord {
        uid: mint.uid(&vm.cluster, vmid, &format!("scratch/{}/{}", vm.uid, vm.revision)),
        cluster: vm.cluster.clone(),
        vmid,
        vmids: Some(mint.base_vmids),
        name: recipe::checked(copies::name("scratch", &vm.name, "").parse())?,
        role: Role::Scratch { vm: vm.uid.clone() },
        revision: 1,
        goal: pb::Goal::Present,
        recipe: pb::Recipe {
            origin: Some(pb::recipe::Origin::FromTemplate(origin)),
            node: site.node.name().to_owned(),
            scratch: true,
            ..Default::default()
        },
        driver,
        promise: Promise { disks: recipe::by_storage(&site.route.disks)?, ..Default::default() },
        placement: format!("Its disks go to {} on {}.", vm.name, site.node.name()),
        source,
        report: None,
        verdict: None,
        collisions: 0,
        errand: pb::Errand::default(),
        queued: None,
        previous: None,
        held_running: None,
        stints: Vec::new(),
        consent: Some(pb::Consent::default()),
        applied_protection: None,
    })
}
