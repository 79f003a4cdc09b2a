//! Adds to an adoption's record what drover would know of a VM that it had built.

use drover_proto::pb;
use drover_proto::pb::disk::Kind;

use super::copy_records::{is_beside, linked_base};
use crate::fleet::{CloneMode, Source};
use crate::plan::cluster::{Cluster, boot_disk, is_inherited};
use crate::plan::context::Context;
use crate::plan::diff::{Adoption, IMAGE_CONTENT, TEMPLATE_CONTENT};
use crate::plan::guest_spec::{Readiness, is_from_image, readiness};
use crate::plan::model::join;
use crate::plan::sources::{ResolvedSource, resolve_source};
use crate::store::{GuestRecord, Role};

/// Returns what the operator should know of the VM before agreeing.
pub fn complete_vm(
    cx: &mut Context,
    record: &mut GuestRecord,
    cluster: &Cluster,
    adoption: &Adoption,
    copies: &[GuestRecord],
) -> Vec<String> {
    let Adoption { group, vm, guest, .. } = *adoption;
    let (spec, mut notes) = (&*vm.spec, Vec::new());
    record.recipe.adopted = spec.adopted;
    // It may have been stopped on purpose, and the next apply must not undo that.
    if spec.start && !guest.running {
        record.held_running = Some(false);
        notes.push("stays off until `drover start`".to_owned());
    }
    if let Some(settings) = &mut record.recipe.settings {
        settings.cloud_init.iter_mut().for_each(|init| keep_snippets(init, guest));
        if !spec.adopted {
            let cloned = Some(guest).filter(|_| !is_from_image(spec));
            let Readiness { probe, guest_agent } = readiness(spec, cloned);
            (record.recipe.ready, settings.guest_agent) = (Some(probe), guest_agent);
        }
    }
    if spec.source.value == Source::None {
        return notes;
    }

    let source = resolve_source(cx.input, cluster, spec).map_err(|problem| {
        cx.problems.warnings.of_vm(group, vm, "source", || problem);
    });
    let template = match &source {
        Ok(ResolvedSource::Templates(all)) => {
            all.iter().find(|it| it.guest.node == guest.node).or(all.first()).map(|it| it.guest)
        }
        _ => None,
    };
    let holds_source = |copy: &&GuestRecord| match &copy.role {
        Role::Base { image, .. } => {
            adoption.desired.get(IMAGE_CONTENT).is_some_and(|key| key == image.as_str())
        }
        Role::Replica { template: vmid, digest, .. } => {
            template.is_some_and(|it| it.vmid == vmid.get() && it.digest == *digest)
        }
        Role::Vm(_) | Role::Scratch { .. } | Role::Preset { .. } => false,
    };
    let storage = boot_disk(guest).and_then(|disk| adoption.node.storage(&disk.storage));
    let linked_base = linked_base(guest);
    let copies = || copies.iter().filter(|copy| copy.cluster == *cluster.name);
    let direct = match linked_base {
        Some(vmid) => copies().find(|copy| copy.vmid.get() == vmid),
        None => copies().find(|copy| holds_source(copy) && is_beside(copy, guest, adoption.node)),
    };
    let preset = direct.filter(|copy| matches!(copy.role, Role::Preset { .. }));
    let base = preset.and_then(|it| copies().find(|copy| Some(&*copy.uid) == it.source_uid()));
    let parent = base.or(direct);
    if let Some(other) = parent.filter(|parent| source.is_ok() && !holds_source(parent)) {
        cx.problems.warnings.of_vm(group, vm, "parent", || {
            let message = format!(
                "{} is a clone of template {}, which may not hold what the file names now",
                vm.name.value, other.vmid
            );
            let hint = "it is recorded as up to date; `drover replace` gives it the file's source";
            spec.source.place.problem(message).hint(hint)
        });
    }
    // LVM-thin does not say whether a disk is a linked clone.
    let thin = storage.is_some_and(|storage| storage.r#type == "lvmthin");
    record.recipe.origin = Some(pb::recipe::Origin::FromTemplate(pb::FromTemplate {
        vmid: template.filter(|_| parent.is_none()).map_or(0, |it| it.vmid),
        uid: parent.map(|parent| parent.uid.to_string()).unwrap_or_default(),
        preset_uid: preset.map(|preset| preset.uid.to_string()).unwrap_or_default(),
        full: linked_base.is_none() && (!thin || *spec.clone == CloneMode::Full),
        ..Default::default()
    }));
    record.source = "Recovered from its marker; its source is taken to be the file's.".to_owned();

    let version =
        adoption.desired.get(TEMPLATE_CONTENT).zip(template).and_then(|(all, template)| {
            all.split(", ").find(|it| it.starts_with(&format!("{}@", template.vmid)))
        });
    if let (Role::Vm(role), Some(version)) = (&mut record.role, version) {
        role.asked.insert(TEMPLATE_CONTENT.to_owned(), version.to_owned());
    }
    let further =
        guest.disks.iter().filter(|it| it.kind() == Kind::Data && it.key != guest.boot_disk);
    let inherited = further.filter(|disk| is_inherited(disk, template));
    let inherited: Vec<_> = inherited.map(|disk| disk.key.clone()).collect();
    if !inherited.is_empty() {
        notes.push(format!("a replace will erase {} with its boot disk", join(&inherited, ", ")));
        let keys = inherited.into_iter().chain([guest.boot_disk.clone()]);
        record.report.get_or_insert_default().system_disks = keys.collect();
    }
    notes
}

/// A snippet with other content, or named by a lost coordinator, stays as it is: pointing the VM at
/// another could make cloud-init run again at its next boot.
fn keep_snippets(init: &mut pb::CloudInit, guest: &pb::Guest) {
    for (part, slot) in [("vendor", &mut init.vendor_data), ("user", &mut init.user_data)] {
        if let Some((storage, file)) = guest.snippets.get(part).and_then(|it| it.split_once(':')) {
            let same = |it: &pb::Snippet| guest.mark.is_some() && file.contains(&it.content);
            let kept = slot.take().filter(same);
            *slot = kept.map(|it| pb::Snippet { storage: storage.to_owned(), ..it });
        }
    }
}
