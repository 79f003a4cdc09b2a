//! New system disks for a VM: its scratch clone, and what stands in the way of one.

use std::collections::HashSet;
use std::sync::Arc;

use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as Task, Power};
use drover_proto::pb::report::State;
use drover_proto::{Size, pb};

use super::asked::{self, Asked, IMAGE_CONTENT};
use super::capacity::{self, Ledger, Need};
use super::copies::{self, Copies, Key, Lineage};
use super::erasure::{Erasure, Prospect, Refusal, Snapshots};
use super::holdings::Sight;
use super::model::{Mint, action};
use super::site::{self, Site};
use super::source::{self, KnownImage, Origin};
use super::view::{Cluster, is_marked_as, target_of};
use super::vmids::Vmids;
use super::words::{count, join};
use super::{ImageFacts, Inventories, Plan, Policy, errand, protection, recipe, version};
use crate::fleet::{
    At, CloneMode, Image, ImageOrigin, Place, Rollout, Source, TemplateRef, VmSpec,
};
use crate::store::{GuestRecord, Promise, Queued, Records, Role, VmRole};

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

/// Refuses a replace whose new disks would need the place of one that stays.
pub fn check_slots(
    record: &GuestRecord,
    guest: &pb::Guest,
    site: &Site,
    erasure: Erasure,
) -> Result<Erasure, pb::Failure> {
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

/// A `replacement` that deletes no snapshot.
pub fn replace_now(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
    policy: &Policy,
    nonce: [u8; 16],
) -> Result<(pb::Action, Vec<GuestRecord>), pb::Failure> {
    replacement(record, records, inventories, policy, nonce, Snapshots::SkipVm)
        .map_err(|(Refusal::All(failure) | Refusal::Alone(failure))| failure)
}

/// Gives a VM fresh disks from the source it has, without waiting for others.
///
/// The records are the base or replica if its node has none, the scratch VM, and last the VM.
pub fn replacement(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
    policy: &Policy,
    nonce: [u8; 16],
    snapshots: Snapshots,
) -> Result<(pb::Action, Vec<GuestRecord>), Refusal> {
    let cluster = Cluster::new(&record.cluster, records, inventories);
    let (role, guest) = replaceable(record, &cluster)?;
    let target = target_of(record);
    let node = cluster.node(&guest.node).ok_or_else(|| silent(&target, &guest.node))?;
    if !node.inventory.quorate {
        return Err(failure(super::checks::no_quorum(node.name())).into());
    }

    let mut spec = spec_of(&role.asked, &target)?;
    if spec.storage.is_none() && recipe::is_from_image(&spec) {
        // Not whichever storage has the most room today.
        let storage = version::boot_storage(Some(guest)).and_then(|id| id.parse().ok());
        spec.storage = storage.map(At::nowhere);
    }
    let facts = role.asked.get(IMAGE_CONTENT).and_then(|key| key.parse().ok());
    let facts = facts.map(|key| ImageFacts { key, virtual_size: None, on_node: None });
    let known = facts.as_ref().and_then(|facts| records.images.get(&facts.key));
    let origin = match (&spec.source.value, &facts) {
        (Source::Template(named), _) => Origin::Templates(
            source::templates(&cluster, named, &spec.place.place).map_err(failure)?,
        ),
        (Source::Image(image), Some(facts)) => Origin::Image(KnownImage {
            name: known.map_or(&image.name, |known| &known.name),
            facts,
            size: known.and_then(|known| known.virtual_size),
        }),
        _ => return Err(image_gone(&target).into()),
    };
    let site = site::survey(&cluster, &spec, Some(&origin), node).map_err(|obstacles| {
        let first = obstacles.first().map(|obstacle| obstacle.problem(&[node.name()]));
        failure(first.unwrap_or_default())
    })?;

    let mut ledger = Ledger::new(&cluster, policy, &HashSet::new());
    let mut copies = Copies::new(&cluster);
    let needs = space(&site, &ledger, &copies);
    ledger.reserve(needs).map_err(|need| no_room(&ledger, need, &record.name, node.name()))?;
    // The range that its fleet's file named is known only by the copies made from it.
    let used = record.source_uid().and_then(|uid| records.guests.get(uid)?.vmids);
    let base_vmids = used.unwrap_or(policy.base_vmids);
    let mint = Mint { nonce, base_vmids, place: Place::default() };
    let (mut vmids, mut plan) = (Vmids::new(&cluster, &HashSet::new()), Plan::default());
    let scratch =
        scratch(record, &site, &mint, (&mut copies, &mut vmids), &mut plan).map_err(failure)?;
    if facts.is_some() && known.is_none() && !plan.guests.is_empty() {
        return Err(image_gone(&target).into());
    }

    let mut version = record.version(role);
    asked::note_template(&mut version.role.asked, &site);
    version.recipe.origin.clone_from(&scratch.recipe.origin);
    version.source.clone_from(&scratch.source);
    let template = capacity::template_of(&cluster, record);
    let sight = Sight { record, guest: Some(guest), inventory: Some(node.inventory), template };
    let protection = &sight.protection();
    // A halted rollout leaves `keep` out of the recipe, and that is where an agent of release 0.2 reads it.
    for disk in version.recipe.settings.iter_mut().flat_map(|it| &mut it.data_disks) {
        disk.keep = protection.keeps(&disk.name);
    }
    let settings = version.recipe.settings.clone().unwrap_or_default();
    let runs = record.held_running.unwrap_or(record.recipe.start);
    let errand = pb::Errand {
        kind: Task::Replace.into(),
        power: if runs { Power::On } else { Power::Keep }.into(),
        may_restart: true,
        donor_uid: scratch.uid.to_string(),
        ..Default::default()
    };
    let erasure = Prospect { sight, errand: &errand, protection, snapshots }.erasure()?;
    let erasure = check_slots(record, guest, &site, erasure)?;
    let why = format!("from the same source again; {}", losses(&settings, &settings));
    let mut action =
        pb::Action { needs: vec!["replace".into()], ..action(Kind::Replace, record, why) };
    erasure.announce(&mut action);
    let (Rollout { canary, max_unavailable }, consent) = (Rollout::ALL, Some(erasure.consent));
    let queued = Some(Box::new(Queued { version, errand, canary, max_unavailable, consent }));
    plan.guests.extend([scratch, GuestRecord { queued, ..record.clone() }]);
    Ok((action, plan.guests))
}

fn replaceable<'a>(
    record: &'a GuestRecord,
    cluster: &Cluster<'a>,
) -> Result<(&'a VmRole, &'a pb::Guest), pb::Failure> {
    let target = target_of(record);
    let refuse = |reason, what: &str, hint: &str| {
        Err(pb::Failure::new(reason, format!("{target} {what}, so it cannot be replaced"), hint))
    };
    let Some(role) = record.vm() else {
        return refuse(pb::Reason::NotSupported, "is not a VM of a fleet", "name a VM");
    };
    if protection::held(record, cluster.guest_of(record)).protect {
        return Err(errand::protected(record, "be replaced"));
    }
    if matches!(record.goal, pb::Goal::Absent | pb::Goal::Released) {
        return refuse(pb::Reason::Locked, "is leaving its fleet", "apply the file to get it back");
    }
    if record.queued.is_some() || record.state() == State::Working {
        let hint = "try again when `drover watch` ends, or run `drover cancel` first";
        return refuse(pb::Reason::Locked, "has work under way", hint);
    }
    if cluster.node(record.node()).is_none() {
        return Err(silent(&target, record.node()));
    }
    match cluster.guest_of(record).filter(|guest| is_marked_as(record, guest)) {
        Some(guest) => hindrance(record, guest).map_or(Ok((role, guest)), Err),
        None => refuse(
            pb::Reason::NotOurs,
            "is missing or has lost drover's marker",
            "see `drover status`; applying the file builds a missing VM again",
        ),
    }
}

/// As much of its spec as decides where its disks come from.
fn spec_of(asked: &Asked, target: &str) -> Result<VmSpec, pb::Failure> {
    let source = match (asked.get("image"), asked.get("template")) {
        (Some(name), _) => {
            let origin = At::nowhere(ImageOrigin::File(name.clone()));
            Source::Image(Arc::new(Image { name: name.clone(), origin, checksum: None }))
        }
        (_, Some(name)) => Source::Template(
            name.parse().map_or_else(|_| TemplateRef::Name(name.clone()), TemplateRef::Vmid),
        ),
        (None, None) => {
            return Err(pb::Failure::new(
                pb::Reason::NotSupported,
                format!("{target} was adopted, and has no source to be made anew from"),
                "give its group an `image` or `template` and apply the file",
            ));
        }
    };
    let mut spec = VmSpec::of_source(source);
    spec.storage = asked.get("storage").and_then(|id| id.parse().ok()).map(At::nowhere);
    spec.clone.value = match asked.get("clone").map(String::as_str) {
        Some("full") => CloneMode::Full,
        Some("linked") => CloneMode::Linked,
        _ => CloneMode::Auto,
    };
    // The VM keeps its own NICs and CPUs, so the source's need not suit the node.
    (spec.networks, spec.cores) = (Some(Vec::new()), Some(At::nowhere(1)));
    Ok(spec)
}

fn failure(problem: pb::Problem) -> pb::Failure {
    pb::Failure::new(problem.reason(), problem.message, problem.hint)
}

fn silent(target: &str, node: &str) -> pb::Failure {
    let message = format!("{target} cannot be replaced while {node} is silent");
    pb::Failure::new(pb::Reason::Unschedulable, message, "see `drover nodes`")
}

fn image_gone(target: &str) -> pb::Failure {
    pb::Failure::new(
        pb::Reason::ImageUnavailable,
        format!("the image that {target} was built from is no longer kept"),
        format!("run `drover destroy {target}` and apply the file again"),
    )
}
