//! Takes a VM that drover did not make under management. Only the marker is added to it.

use std::net::IpAddr;

use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::Kind as OpKind;
use drover_proto::vm_settings::Key;
use drover_proto::{Uid, pb};

use super::allocate::IdAllocator;
use super::cluster::{boot_storage, describe_guest};
use super::context::Context;
use super::diff::{Adoption, applied_config};
use super::guest_spec::{
    AllGateways, PlannedSettings, check_delivery, reservation_of, seconds, vm_guest_spec, vm_role,
};
use super::model::{action, new_record, supersede};
use super::placement::{data_storage, fit_changes};
use crate::fleet::{DataDisk, Spanned};
use crate::store::{GuestRecord, Role};

pub fn adopt_vms(cx: &mut Context, ids: &IdAllocator) {
    for (adoption, ips) in cx.diff.adoptions.iter().zip(&cx.addresses.of_adoptions) {
        if adoption.cluster == ids.vmids.cluster.name {
            let uid = ids.vm_uid(adoption.vmid, cx.input.fleet, adoption.vm);
            let record = adoption_record(cx, adoption, uid, ips);
            let guest = describe_guest(adoption.guest);
            let why = format!("{guest} gets drover's marker, and is otherwise left as it is");
            cx.plan.add(action(Kind::Adopt, &record, why), record);
        }
    }
}

pub fn adoption_record<'d>(
    cx: &mut Context,
    adoption: &Adoption<'d>,
    uid: Uid,
    ips: &[IpAddr],
) -> GuestRecord {
    let Adoption { group, vm, vmid, guest, node, previous, .. } = *adoption;
    let spec = &*vm.spec;
    let storages = guest.disks.iter().map(|disk| disk.storage.as_str());
    // Only what drover has to choose is checked; the rest describes a VM that works as it is.
    let mut fit =
        fit_changes(spec, node, Some(guest), storages, |field| field == Key::CloudInit.into());
    let storage_of = |disk: &'d Spanned<DataDisk>| match disk.storage.as_ref() {
        Some(id) if guest.disks.iter().any(|held| held.storage == id.as_str()) => Ok(id.as_str()),
        _ => Ok(data_storage(spec, node, disk, boot_storage(guest))?.id.as_str()),
    };
    let data_storages: Result<_, _> = spec.data_disks.iter().map(storage_of).collect();
    let data_storages = data_storages.map_err(|it| fit.obstacles.push(it)).unwrap_or_default();
    for obstacle in &fit.obstacles {
        cx.problems.errors.of_vm(group, vm, obstacle.cause, || obstacle.problem(&[node.name()]));
    }

    check_delivery(group, spec, (Some(guest), &format!("VM {vmid}")), &mut cx.problems);
    let snippets = cx.documents(group, vm, vmid, ips, Some(guest)).zip(fit.snippet_storage);
    // The next plan adds or takes away replicas if the file wants others.
    let replicas =
        guest.mobility.iter().flat_map(|it| &it.replicas).chain([&guest.node]).cloned().collect();
    let gateways = AllGateways::of_guest(guest);
    let planned = PlannedSettings {
        data_storages,
        snippets,
        ips,
        from_image: false,
        guest_agent: false,
        gateways,
        replicas,
    };
    let settings = cx.settings(vm, planned);
    let mut config = adoption.desired.clone();
    // Nothing says which version of the template it came from.
    applied_config::set_template(&mut config, None);
    let role = Role::Vm(vm_role(&cx.input.fleet.name, group, vm, config));
    let timeout_seconds = seconds(spec.ready_timeout);
    let guest_spec =
        vm_guest_spec(spec, settings, pb::Readiness { timeout_seconds, ..Default::default() });
    let mut record = GuestRecord {
        recipe: pb::Recipe { adopted: true, node: node.name().to_owned(), ..guest_spec },
        promise: reservation_of(guest),
        placement: format!("It was on {} when it was adopted.", node.name()),
        source: "Adopted; drover did not make it.".to_owned(),
        ..new_record(uid, node.id, vmid, vm.name.value.clone(), role)
    };
    record.errand.set_kind(OpKind::Adopt);
    record.errand.digest.clone_from(&guest.digest);
    if let Some(previous) = previous {
        supersede(&mut record, previous);
    }
    record
}
