//! A replace that is planned from a VM's record, with no file at hand.

use std::collections::HashSet;
use std::sync::Arc;

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as Task, Power};
use drover_proto::pb::report::State;

use super::asked::{self, Asked, IMAGE_CONTENT};
use super::capacity::{self, Ledger};
use super::copies::Copies;
use super::erasure::{Prospect, Refusal, Snapshots};
use super::holdings::Sight;
use super::model::{Mint, action};
use super::replace::{check_fit, check_handover, hindrance, losses, no_room, scratch, space};
use super::site::{self, Site};
use super::source::{self, KnownImage, Origin};
use super::view::{Cluster, is_marked_as, target_of};
use super::vmids::Vmids;
use super::{ImageFacts, Inventories, Plan, Policy, errand, protection};
use crate::fleet::{
    At, CloneMode, Image, ImageOrigin, Place, Rollout, Source, TemplateRef, VmSpec,
};
use crate::store::{GuestRecord, Queued, Records, Version, VmRole};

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
    let mut version = record.version(role);
    let inventory = cluster.node(&guest.node).map(|node| node.inventory);
    let template = capacity::template_of(&cluster, record);
    let sight = Sight { record, guest: Some(guest), inventory, template };
    let protection = &sight.protection();
    // A halted rollout leaves `keep` out of the recipe, and that is where an agent of release 0.2 reads it.
    for disk in version.recipe.settings.iter_mut().flat_map(|it| &mut it.data_disks) {
        disk.keep = protection.keeps(&disk.name);
    }
    let settings = version.recipe.settings.clone().unwrap_or_default();
    let runs = record.held_running.unwrap_or(record.recipe.start);
    let mut errand = pb::Errand {
        kind: Task::Replace.into(),
        power: if runs { Power::On } else { Power::Keep }.into(),
        may_restart: true,
        ..Default::default()
    };
    let site = (records, &cluster, policy);
    let check = |site: &Site, scratch: &GuestRecord| {
        errand.donor_uid = scratch.uid.to_string();
        let erasure = Prospect { sight, errand: &errand, protection, snapshots }.erasure()?;
        Ok(check_fit(record, guest, site, erasure)?)
    };
    let (mut guests, erasure) = fresh_disks((record, guest), &mut version, site, nonce, check)?;
    let why = format!("from the same source again; {}", losses(&settings, &settings));
    let mut action =
        pb::Action { needs: vec!["replace".into()], ..action(Kind::Replace, record, why) };
    erasure.announce(&mut action);
    let (Rollout { canary, max_unavailable }, consent) = (Rollout::ALL, Some(erasure.consent));
    let queued = Some(Box::new(Queued { version, errand, canary, max_unavailable, consent }));
    guests.push(GuestRecord { queued, ..record.clone() });
    Ok((action, guests))
}

/// Plans the scratch VM that gives `version` its disks on the node where the VM is, and notes that in `version`.
///
/// The records are the base or replica if that node has none, and last the scratch VM.
fn fresh_disks<'a, T>(
    (record, guest): (&GuestRecord, &pb::Guest),
    version: &mut Version,
    (records, cluster, policy): (&Records, &'a Cluster<'a>, &Policy),
    nonce: [u8; 16],
    check: impl FnOnce(&Site, &GuestRecord) -> Result<T, Refusal>,
) -> Result<(Vec<GuestRecord>, T), Refusal> {
    let target = target_of(record);
    let node = cluster.node(&guest.node).ok_or_else(|| silent(&target, &guest.node))?;
    if !node.inventory.quorate {
        return Err(failure(super::checks::no_quorum(node.name())).into());
    }

    let asked = &version.role.asked;
    let spec = spec_of(asked, &target)?;
    let facts = asked.get(IMAGE_CONTENT).and_then(|key| key.parse().ok());
    let facts = facts.map(|key| ImageFacts { key, virtual_size: None, on_node: None });
    let known = facts.as_ref().and_then(|facts| records.images.get(&facts.key));
    let origin = match (&spec.source.value, &facts) {
        (Source::Template(named), _) => Origin::Templates(
            source::templates(cluster, named, &spec.place.place).map_err(failure)?,
        ),
        (Source::Image(image), Some(facts)) => Origin::Image(KnownImage {
            name: known.map_or(&image.name, |known| &known.name),
            facts,
            size: known.and_then(|known| known.virtual_size),
        }),
        _ => return Err(image_gone(&target).into()),
    };
    let site = site::survey_for(Some(guest), cluster, &spec, Some(&origin), node).map_err(
        |obstacles| {
            let first = obstacles.first().map(|obstacle| obstacle.problem(&[node.name()]));
            failure(first.unwrap_or_default())
        },
    )?;

    let mut ledger = Ledger::new(cluster, policy, &HashSet::new());
    let mut copies = Copies::new(cluster);
    let needs = space(&site, &ledger, &copies);
    ledger.reserve(needs).map_err(|need| no_room(&ledger, need, &record.name, node.name()))?;
    // The range that its fleet's file named is known only by the copies made from it.
    let used = record.source_uid().and_then(|uid| records.guests.get(uid)?.vmids);
    let base_vmids = used.unwrap_or(policy.base_vmids);
    let mint = Mint { nonce, base_vmids, place: Place::default() };
    let (mut vmids, mut plan) = (Vmids::new(cluster, &HashSet::new()), Plan::default());
    let scratch =
        scratch(record, &site, &mint, (&mut copies, &mut vmids), &mut plan).map_err(failure)?;
    if facts.is_some() && known.is_none() && !plan.guests.is_empty() {
        return Err(image_gone(&target).into());
    }

    asked::note_template(&mut version.role.asked, &site);
    version.recipe.origin.clone_from(&scratch.recipe.origin);
    version.source.clone_from(&scratch.source);
    let checked = check(&site, &scratch)?;
    plan.guests.push(scratch);
    Ok((plan.guests, checked))
}

/// Another scratch VM for a replace that waits its turn, since the VM has left the node of the first.
///
/// The records are as for a `replacement`. What it may erase stays as it was agreed.
pub fn follow_vm(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
    policy: &Policy,
    nonce: [u8; 16],
) -> Result<Vec<GuestRecord>, pb::Failure> {
    let cluster = Cluster::new(&record.cluster, records, inventories);
    let guest = cluster.guest_of(record).filter(|guest| is_marked_as(record, guest));
    let Some((guest, mut queued)) = guest.zip(record.queued.clone()) else {
        return Err(pb::Failure::new(pb::Reason::NotOurs, "it is no longer there", "apply again"));
    };
    let site = (records, &cluster, policy);
    let check = |site: &Site, scratch: &GuestRecord| {
        queued.errand.donor_uid = scratch.uid.to_string();
        Ok(check_handover(record, site)?)
    };
    let (mut guests, ()) = fresh_disks((record, guest), &mut queued.version, site, nonce, check)
        .map_err(|(Refusal::All(failure) | Refusal::Alone(failure))| failure)?;
    guests.push(GuestRecord { queued: Some(queued), ..record.clone() });
    Ok(guests)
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
