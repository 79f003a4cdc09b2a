//! Writes the records and actions of new VMs, once each has its VMID, addresses and node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use drover_proto::{Vmid, pb};

use super::context::{Context, Resources};
use super::diff::{NewVm, applied_config};
use super::guest_spec::{
    AllGateways, PlannedSettings, Readiness, is_from_image, may_be_renumbered,
};
use super::guest_spec::{
    is_windows, readiness, reserve_disks, snippet_part, vm_guest_spec, vm_role,
};
use super::model::{Plan, Problems, action, new_record, settings_of, supersede};
use super::placement::{Load, NodeFit, Placement};
use super::replication::{self, ReplicaChooser};
use super::sources::{CloneStrategy, Presets, mac_without_nic};
use super::windows_names::check_windows_names;
use crate::fleet::cloud_init::Documents;
use crate::store::{GuestRecord, Reservation, Role};

/// All that has been decided about one new VM. What is unset has an error already.
pub struct Draft<'a, 'b> {
    pub new: &'b NewVm<'a>,
    pub ips: &'b [IpAddr],
    pub vmid: Option<Vmid>,
    pub placement: Option<Placement<'a>>,
}

/// Returns the node and load of each VM that it added to the plan.
pub fn create_vms<'a>(
    cx: &mut Context<'a, '_>,
    drafts: Vec<Draft<'a, '_>>,
    resources: &mut Resources<'a>,
) -> Vec<(usize, Load)> {
    let cluster = resources.capacity.cluster;
    let foreign = cluster
        .guests
        .values()
        .filter(|guest| !guest.template && guest.mark.is_none() && !cluster.hides_name_of(guest));
    let foreign: BTreeMap<_, _> = foreign.map(|guest| (guest.name.as_str(), *guest)).collect();
    let (mut vms, mut loads, mut presets) = (Plan::default(), Vec::new(), Presets::default());
    let mut windows_vms = Vec::new();
    for draft in drafts {
        let Draft { new, vmid, ips, .. } = draft;
        let namesake = foreign.get(new.vm.name.as_str()).map(|guest| cluster.describe(guest));
        check_name_and_mac(new, namesake, &mut cx.problems);
        let own = new.vm.spec.bakes.as_ref().map(|_| resources.ids.base_vmid());
        let own = own.and_then(|vmid| vmid.map_err(|problem| cx.problems.errors.add(problem)).ok());
        let Some(vmid) = vmid.or(own) else { continue };
        let template = draft.placement.as_ref().and_then(|it| it.fit().strategy.template_guest());
        windows_vms.extend(is_windows(&new.vm.spec, template).then_some(new));
        let documents = cx.documents(new.group, new.vm, vmid, ips, template);
        let Some(placement) = draft.placement else { continue };
        match vm_record(cx, new, vmid, ips, placement.fit(), documents, resources) {
            Ok(mut record) => {
                let strategy = &placement.fit().strategy;
                loads.push((strategy.node.index, Load::reserved(&record)));
                presets.add_vm(vms.guests.len(), &record, strategy);
                let home = strategy.node.name();
                record.placement = placement.why;
                if let Some(replication) = &settings_of(&record.recipe).replication {
                    record.placement +=
                        &format!(" It is {}.", replication::describe(&replication.nodes, home));
                }
                vms.add(action(new.kind, &record, new.why.clone()), record);
            }
            Err(problem) => cx.problems.errors.add(problem),
        }
    }
    check_windows_names(cluster, &windows_vms, &mut cx.problems);
    presets.provide(&mut resources.ids, &mut vms.guests, &mut cx.plan);
    // The VMs come after the bases, replicas and presets that they wait for.
    cx.plan.actions.extend(vms.actions);
    cx.plan.guests.extend(vms.guests);
    loads
}

/// Its base or replica is added to the plan if need be.
fn vm_record<'a>(
    cx: &mut Context,
    new: &NewVm,
    vmid: Vmid,
    ips: &[IpAddr],
    fit: &NodeFit<'a>,
    documents: Option<Documents>,
    resources: &mut Resources<'a>,
) -> Result<GuestRecord, pb::Problem> {
    let (NewVm { group, vm, .. }, NodeFit { strategy, .. }) = (new, fit);
    let (input, spec, ids) = (cx.input, &*vm.spec, &mut resources.ids);
    let clone = resources.copies.provide(strategy, ids, &mut cx.plan)?;
    check_inherited_snippets(new, strategy, &mut cx.problems);
    let Readiness { probe, guest_agent } = readiness(spec, strategy.template_guest());
    let data_storages = fit.data_storages.iter().map(|it| it.id.as_str()).collect();
    let (snippets, from_image) = (documents.zip(fit.snippet_storage), is_from_image(spec));
    let replicas = spec.replicate.as_ref().map(|wanted| {
        let disks =
            fit.disks.iter().map(|(storage, bytes)| (storage.id.as_str(), *bytes)).collect();
        ReplicaChooser { spec, wanted, home: strategy.node, disks, earlier: &[] }
            .choose(&mut resources.capacity)
    });
    let (gateways, replicas) = (AllGateways::default(), replicas.transpose()?.unwrap_or_default());
    let planned = PlannedSettings {
        data_storages,
        snippets,
        ips,
        from_image,
        guest_agent,
        gateways,
        replicas,
    };
    let mut config = new.desired.clone();
    applied_config::set_template(&mut config, strategy.template_guest());
    let role = Role::Vm(vm_role(&input.fleet.name, group, vm, config));
    let uid = ids.vm_uid(vmid, input.fleet, vm);
    let mut record = GuestRecord {
        vmids: match spec.bakes {
            Some(_) => Some(ids.base_vmids),
            None => may_be_renumbered(vm).then(|| ids.vmids.range(input)),
        },
        recipe: pb::Recipe {
            origin: Some(clone.origin),
            node: strategy.node.name().to_owned(),
            ..vm_guest_spec(spec, cx.settings(vm, planned), probe)
        },
        promise: Reservation { memory: fit.memory, vcpus: fit.vcpus, ..reserve_disks(&fit.disks)? },
        source: clone.description,
        ..new_record(uid, &clone.driver, vmid, vm.name.value.clone(), role)
    };
    if let Some(previous) = new.previous {
        supersede(&mut record, previous);
    }
    Ok(record)
}

/// `namesake` describes a guest that has no marker and has the new VM's name.
fn check_name_and_mac(new: &NewVm, namesake: Option<String>, problems: &mut Problems) {
    let NewVm { group, vm, .. } = new;
    if let Some(other) = namesake {
        problems.warnings.of_vm(group, vm, "namesake", || {
            let message =
                format!("{other} has the same name as the new {}; it is not touched", *vm.name);
            vm.name.place.problem(message).hint("set `name` to tell them apart")
        });
    }
    let spec = &*vm.spec;
    let has_nic = spec.networks.as_ref().map_or(is_from_image(spec), |list| !list.is_empty());
    if let Some(mac) = vm.mac.as_ref().filter(|_| !has_nic && !spec.is_broken(&["networks"])) {
        problems.errors.of_vm(group, vm, "mac without NIC", || mac_without_nic(mac));
    }
}

/// Nothing copies a template's own snippets, and a VM does not start without them.
fn check_inherited_snippets(new: &NewVm, strategy: &CloneStrategy, problems: &mut Problems) {
    let (NewVm { group, vm, .. }, node) = (new, strategy.node);
    let Some(template) = strategy.template().filter(|it| it.home.index != node.index) else {
        return;
    };
    let replaced = snippet_part(&vm.spec, Some(template.guest));
    for (part, volume) in &template.guest.snippets {
        let storage = volume.split_once(':').and_then(|(id, _)| node.storage(id));
        if Some(part.as_str()) != replaced && !storage.is_some_and(|storage| storage.shared) {
            problems.warnings.of_vm(group, vm, volume, || {
                let (name, node, label) = (&vm.name.value, node.name(), template.label());
                let message = format!(
                    "{name} starts only if {node} has its own {volume}, which {label} names"
                );
                let hint = "copy that file to each node, or to shared storage";
                vm.spec.source.place.problem(message).hint(hint)
            });
        }
    }
}
