//! The guest spec and reservation that an existing VM has after a change.

use drover_proto::vm_settings::Key;
use drover_proto::{Size, pb};

use super::source_changes::{DiskAction, keep_built_source};
use super::vm_diff::VmDiff;
use crate::fleet::VmSpec;
use crate::plan::context::Context;
use crate::plan::diff::ExistingVm;
use crate::plan::guest_spec::{
    AllGateways, PlannedSettings, Readiness, add_disks, is_from_image, set_macs,
};
use crate::plan::guest_spec::{readiness, reservation_of, seconds, vm_role, vm_settings};
use crate::plan::model::{is_settled, settings_of};
use crate::plan::placement::NodeFit;
use crate::store::{Reservation, VmVersion};

/// All of the next version but its reservation and, for a replace, its source.
///
/// `data_storages` has one per data disk, and `fit` is set for a replace.
pub fn next_version(
    cx: &mut Context,
    diff: &VmDiff,
    data_storages: Vec<&str>,
    fit: Option<&NodeFit>,
    template: Option<&pb::Guest>,
    replicas: Vec<String>,
) -> VmVersion {
    let VmDiff { existing, ips, ref built, .. } = *diff;
    let (ExistingVm { group, vm, record, .. }, spec) = (existing, &*existing.vm.spec);
    let Readiness { probe, guest_agent } = match fit {
        Some(fit) => readiness(spec, fit.strategy.template_guest()),
        None => carried_readiness(diff, template),
    };
    let snippets = fit.and_then(|it| {
        cx.documents(group, vm, record.vmid, ips, it.strategy.template_guest())
            .zip(it.snippet_storage)
    });
    let from_image = fit.is_some() && is_from_image(spec);
    let gateways = AllGateways::of_nics(record.recipe.nics());
    let planned = PlannedSettings {
        data_storages,
        snippets,
        ips,
        from_image,
        guest_agent,
        gateways,
        replicas,
    };
    let mut settings = match fit {
        Some(_) => cx.settings(vm, planned),
        // Its secrets stay those that it was built with.
        None => vm_settings(vm, planned, |_| String::new()),
    };
    carry_nics(diff, &mut settings);
    let mut config = existing.desired.clone();
    if fit.is_none() {
        carry_cloud_init(built.recipe.cloud_init(), spec, &mut settings);
        keep_built_source(&mut config, &built.role.asked, &diff.sources);
    }
    VmVersion {
        role: vm_role(&existing.role.fleet, group, vm, config),
        recipe: pb::Recipe {
            origin: built.recipe.origin.clone(),
            settings: Some(settings),
            start: spec.start,
            ready: Some(probe),
            stop_timeout_seconds: seconds(spec.stop_timeout),
            ..record.recipe.clone()
        },
        promise: record.promise.clone(),
        source: built.source.clone(),
    }
}

/// The NICs are the VM's own, so a file that names none leaves them as they are.
fn carry_nics(diff: &VmDiff, new: &mut pb::Settings) {
    let ExistingVm { vm, record, .. } = diff.existing;
    if diff.changed(Key::Networks) || (diff.changed(Key::Ip) && vm.spec.networks.is_some()) {
        new.nics.take_if(|_| vm.spec.networks.is_none());
        return;
    }
    new.nics.clone_from(&settings_of(&record.recipe).nics);
    new.nics.iter_mut().for_each(|nics| set_macs(&mut nics.list, vm));
}

/// What cloud-init did at first boot stays as it was; only name servers follow the file.
fn carry_cloud_init(built: Option<&pb::CloudInit>, spec: &VmSpec, new: &mut pb::Settings) {
    let fresh = new.cloud_init.take().unwrap_or_default();
    let mut nics = new.nics.iter().flat_map(|nics| &nics.list);
    let has_address =
        nics.any(|nic| nic.ipv4.is_some() || nic.ipv6.is_some() || nic.mode6.is_some());
    if built.is_none() && !has_address && fresh.nameservers.is_empty() && fresh.search.is_empty() {
        return;
    }
    let mut init = built.cloned().unwrap_or_default();
    (init.nameservers, init.search) = (fresh.nameservers, fresh.search);
    if spec.cloud_init.is_none() {
        // The snippets stay, since the VM does not start without them.
        (init.user, init.password, init.ssh_keys) = (None, None, Vec::new());
    }
    new.cloud_init = Some(init);
}

/// For a VM that gets no new disks. A default that was chosen at build time stands.
fn carried_readiness(diff: &VmDiff, template: Option<&pb::Guest>) -> Readiness {
    let (spec, old) = (&*diff.existing.vm.spec, &diff.existing.record.recipe);
    // Not `diff.changed`, which would count `ready.timeout` too.
    let probe_changed = diff.keys.iter().any(|change| change.field == Key::Ready.into());
    let Readiness { mut probe, guest_agent } = readiness(spec, template);
    if let Some(old) = old.ready.as_ref().filter(|_| spec.ready.is_none() && !probe_changed) {
        probe.kind = old.kind;
    }
    if diff.disk_action == DiskAction::Revert {
        let built = &diff.built.recipe;
        probe.kind = built.ready.as_ref().filter(|_| spec.ready.is_none()).unwrap_or(&probe).kind;
        return Readiness { probe, guest_agent: settings_of(built).guest_agent };
    }
    let asks_again = spec.ready.is_some() && (probe_changed || diff.changed(Key::Networks));
    Readiness { probe, guest_agent: settings_of(old).guest_agent || (guest_agent && asks_again) }
}

/// What the VM will hold with `settings`, once its disks have grown.
pub fn next_reservation(diff: &VmDiff, settings: &pb::Settings) -> Reservation {
    let (existing, growth) = (diff.existing, &diff.changes.growth);
    let guest = existing.guest.filter(|_| is_settled(existing.record));
    let held = guest.map_or_else(|| existing.record.promise.clone(), reservation_of);
    let cores = settings.cores.or(existing.guest.map(|guest| guest.cores));
    let sockets = settings.sockets.or(existing.guest.map(|guest| guest.sockets)).unwrap_or(1);
    Reservation {
        memory: settings.memory_mib.map_or(held.memory, Size::from_mib),
        vcpus: cores.map_or(held.vcpus, |cores| cores.saturating_mul(sockets.max(1))),
        ..add_disks(held, growth.iter().map(|(id, bytes)| (id.as_str(), *bytes)))
    }
}
