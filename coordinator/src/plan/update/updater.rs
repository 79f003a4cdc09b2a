//! Takes each existing VM's change through its checks, and reserves what the VM gains.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::vm_settings::{Key, Plain};

use super::action::{CheckedChange, add_change, add_record_only_change};
use super::classify::ChangeClassifier;
use super::consent::forbidden_by_protect;
use super::first_boot::warn_of_first_boot;
use super::moves::{self, wanted_disks, wanted_node, wanted_storage};
use super::next_version::{next_reservation, next_version};
use super::operation::next_operation;
use super::protection::{actual_settings, wanted_protection};
use super::replicas;
use super::source_changes::DiskAction;
use super::vm_diff::{VmDiff, matches_queued_change};
use super::warnings::{warn_if_unreachable, warn_of_gateways};
use crate::fleet::Source;
use crate::plan::cluster::{Cluster, Node, Obstacle, boot_storage};
use crate::plan::context::{Context, Resources};
use crate::plan::diff::{ExistingVm, Field};
use crate::plan::erasure::{Consent, ObservedGuest, PlannedOperation, Refusal, Snapshots};
use crate::plan::model::{is_settled, no_quorum, problem_at, settings_of, target_of};
use crate::plan::placement::{Capacity, Load, LoadChanges, NodeFit};
use crate::plan::placement::{data_storage, fit_changes, fit_on_node, no_room};
use crate::plan::replace::{blocked_by_protection_flag, blocked_by_snapshots, check_slots};
use crate::plan::replace::{describe_losses, scratch_needs, scratch_vm};
use crate::plan::sources::CloneStrategy;
use crate::plan::sources::{
    check_node_names, check_pool, check_spec, mac_without_nic, resolve_source,
};
use crate::plan::startable::{self, Finding, NextConfig};
use crate::store::Reservation;

/// Returns what the changes do to the nodes' loads.
pub fn update_vms<'a>(
    cx: &mut Context<'a, '_>,
    resources: &mut Resources<'a>,
    snapshots: Snapshots,
) -> LoadChanges {
    let (cluster, mut loads) = (resources.capacity.cluster, LoadChanges::default());
    let all = cx.diff.existing.iter().zip(&cx.addresses.of_existing);
    for (existing, ips) in all.filter(|(it, _)| it.is_covered && it.record.cluster == *cluster.name)
    {
        warn_if_unreachable(existing, &mut cx.problems);
        if existing.group.flawed || matches_queued_change(existing, &mut cx.problems) {
            cx.plan.unchanged += 1;
            continue;
        }

        warn_of_gateways(existing, &mut cx.problems);
        replicas::warn_of_failing_jobs(existing, &mut cx.problems);
        let mut diff = VmDiff::new(existing, ips, &mut cx.problems);
        replicas::add_change(cluster, &mut diff);
        if diff.is_empty() {
            cx.plan.unchanged += 1;
            continue;
        }
        let host = cluster.host_of(existing.record);
        let node = cluster.node(host).filter(|_| !existing.is_unreachable());
        let mut updater = Updater { cx, resources, cluster, snapshots, diff, node };
        match updater.check(host, &mut loads) {
            Some(change) => add_change(updater.diff, change, &mut cx.plan),
            None => add_record_only_change(existing, &mut cx.plan),
        }
    }
    loads
}

/// Checks the change to one VM. A method returns `None` when the VM has to be left as it is; an
/// error or a warning then says why.
struct Updater<'a, 'b, 'c> {
    cx: &'c mut Context<'a, 'b>,
    resources: &'c mut Resources<'a>,
    cluster: &'a Cluster<'a>,
    snapshots: Snapshots,
    diff: VmDiff<'a, 'b>,
    /// The VM's node, unless the VM is unreachable.
    node: Option<&'a Node<'a>>,
}

impl<'a> Updater<'a, '_, '_> {
    fn check(&mut self, host: &str, loads: &mut LoadChanges) -> Option<CheckedChange> {
        let VmDiff { existing, disk_action, .. } = self.diff;
        if self.diff.changed(Key::Nodes) {
            check_node_names(
                self.cluster,
                existing.vm.spec.nodes.iter().flat_map(|it| it.iter()),
                &mut self.cx.problems,
            );
        }
        let replacing = disk_action == DiskAction::Replace;
        let fit = if replacing { Some(self.fit_replacement()?) } else { None };
        let strategy = fit.as_ref().map(|fit| &fit.strategy);
        let data_storages = self.data_storages(strategy)?;
        let template = self.cluster.template_of(existing.record);
        self.check_start(strategy);
        let replicas =
            replicas::next_nodes(&mut self.diff, self.node, &mut self.resources.capacity);
        let replicas = replicas.map_err(|problem| self.cx.problems.errors.add(problem)).ok()?;
        let mut version =
            next_version(self.cx, &self.diff, data_storages, fit.as_ref(), template, replicas);

        let (old, new) = (&*actual_settings(existing), settings_of(&version.recipe));
        let classifier = ChangeClassifier { existing, host, old, new, disk_action };
        classifier.classify(&self.diff.keys, &mut self.diff.changes);
        let destination = self.plan_move(host, loads)?;
        self.permit()?;
        if replacing {
            self.diff.changes.notes.push(describe_losses(old, new));
        } else {
            warn_of_first_boot(&mut self.diff, new, &mut self.cx.problems);
        }
        let mut operation = next_operation(&self.diff);
        let consent = match operation.as_ref().zip(self.node) {
            Some((operation, node)) => self.consent_to_erase(operation, node, strategy)?,
            None => Consent::default(),
        };

        if self.diff.needs_agent() {
            // The rest of the change is made after the move.
            self.node = destination.or(self.node);
            self.check_node(new, strategy)?;
            version.promise = next_reservation(&self.diff, new);
            loads.gained.push((self.node?.index, self.reserve(&version.promise, strategy)?));
        }
        if let Some((strategy, operation)) = strategy.zip(operation.as_mut()) {
            let Context { plan, problems, .. } = self.cx;
            let scratch = scratch_vm(existing.record, &mut version, strategy, self.resources, plan);
            let scratch = scratch.map_err(|problem| problems.errors.add(problem)).ok()?;
            operation.donor_uid = scratch.uid.to_string();
            plan.guests.push(scratch);
        }
        Some(CheckedChange { operation, consent, version })
    }

    /// What a VM has lived with is not held against a change that leaves it alone.
    fn check_start(&mut self, strategy: Option<&CloneStrategy>) {
        let (ExistingVm { vm, guest, .. }, diff) = (self.diff.existing, &self.diff);
        let config = match (strategy, guest) {
            (Some(strategy), _) => {
                NextConfig::of_source(&vm.spec, strategy.template_guest(), *guest)
            }
            (None, Some(guest)) => NextConfig::of_vm(&vm.spec, guest),
            (None, None) => return,
        };
        let counts = |it: &Finding| {
            strategy.is_some() || it.follows_from(&vm.spec, |field| diff.changed(field))
        };
        startable::check(&config, counts, &mut self.cx.problems);
    }

    /// What the VM would be if it were built on its node today.
    fn fit_replacement(&mut self) -> Option<NodeFit<'a>> {
        let ExistingVm { group, vm, record, guest, .. } = *self.diff.existing;
        let (cluster, node, spec) = (self.cluster, self.node?, &*vm.spec);
        if spec.source.value == Source::None {
            let message = format!(
                "`storage` of {} is not where its boot disk is, and it has no source to be rebuilt from",
                record.name
            );
            let hint =
                "set `on_storage_change: move` to have its disks moved, or leave `storage` out";
            let failure = pb::Failure::new(pb::Reason::NotSupported, message, hint);
            return self.refuse(Key::Storage, failure);
        }
        let source = resolve_source(self.cx.input, cluster, spec);
        let source = source.map_err(|problem| self.cx.problems.errors.add(problem)).ok()?;
        check_spec(cluster, group, spec, Some(&source), &mut self.cx.problems);
        let fit = fit_on_node(cluster, node, spec, Some(&source), guest);
        fit.map_err(|obstacles| self.report(node, &obstacles)).ok()
    }

    /// One storage per data disk. A disk that stays keeps its own; without the node, all must stay.
    fn data_storages(&mut self, strategy: Option<&CloneStrategy<'a>>) -> Option<Vec<&'a str>> {
        let existing = self.diff.existing;
        let ExistingVm { vm, record, guest, .. } = *existing;
        let old = &settings_of(&record.recipe).data_disks;
        let Some(node) = self.node else {
            let storages = old.iter().map(|disk| disk.storage.as_str());
            return (!self.diff.changed(Key::DataDisks)).then(|| storages.collect());
        };
        let boot = strategy.and_then(CloneStrategy::boot_storage).or(guest.and_then(boot_storage));
        let storages = vm.spec.data_disks.iter().map(|disk| {
            match old.iter().find(|it| it.name == disk.name && (disk.keep || strategy.is_none())) {
                Some(_)
                    if let Some(id) = wanted_storage(existing, Some(&disk.name))
                        .filter(|_| strategy.is_none()) =>
                {
                    Ok(id)
                }
                Some(held) => Ok(held.storage.as_str()),
                None => Ok(data_storage(&vm.spec, node, disk, boot)?.id.as_str()),
            }
        });
        storages.collect::<Result<_, _>>().map_err(|obstacle| self.report(node, &[obstacle])).ok()
    }

    /// Plans the move that the file asks for, and reserves its room. Gives the node that the VM ends up on, if it moves.
    fn plan_move(&mut self, host: &str, loads: &mut LoadChanges) -> Option<Option<&'a Node<'a>>> {
        let (existing, keeps_disks) =
            (self.diff.existing, self.diff.disk_action == DiskAction::Keep);
        let (node, disks) = (
            wanted_node(existing, host),
            if keeps_disks { wanted_disks(existing) } else { Default::default() },
        );
        if node.is_none() && disks.is_empty() {
            return Some(None);
        }
        self.node?;
        if !check_node_names(self.cluster, &existing.vm.node, &mut self.cx.problems) {
            return None;
        }
        let key = if node.is_some() { Key::Node } else { Key::Storage };
        match moves::route(&mut self.resources.capacity, existing, node, disks, keeps_disks) {
            Ok((route, load)) => {
                let target = self.cluster.node(&route.to.node);
                loads.left.push((self.node?.index, load));
                loads.gained.push((target?.index, load));
                let changes = &mut self.diff.changes;
                if !changes.fields.iter().any(|field| field.takes() == Kind::Move) {
                    changes
                        .fields
                        .extend(existing.guest.into_iter().flat_map(|guest| route.changes(guest)));
                }
                changes.restart |= route.to.stop;
                changes.notes.extend(route.how);
                // `check_rules` has judged the end, and two VMs that trade places must meet on the way.
                changes.destination = Some(pb::Destination { relaxed: true, ..route.to });
                Some(target)
            }
            Err(failure) => self.refuse(key, failure),
        }
    }

    /// Refuses what cannot be done to this VM, on whatever node.
    fn permit(&mut self) -> Option<()> {
        let mut refusals: Vec<(Field, _)> = std::mem::take(&mut self.diff.changes.refusals);
        let VmDiff { existing, changes, .. } = &self.diff;
        let worst = [Kind::Replace, Kind::Delete, Kind::Restart].into_iter().find_map(|kind| {
            changes.fields.iter().find(|field| field.takes() == kind && !field.drift)
        });
        let worst = worst.map(|field| field.field.clone()).unwrap_or_default();
        let forbidden = forbidden_by_protect(&self.diff).or_else(|| blocked_by_proxmox(&self.diff));
        if !existing.is_unreachable() {
            let failure = forbidden.or_else(|| not_yet_visible(&self.diff));
            refusals.extend(failure.map(|failure| (Field::parse(&worst), failure)));
        } else if forbidden.is_some() {
            return None;
        }
        let permitted = refusals.is_empty();
        for (field, failure) in refusals {
            let _: Option<()> = self.refuse(field, failure);
        }
        permitted.then_some(())
    }

    fn consent_to_erase(
        &mut self,
        operation: &pb::Errand,
        node: &Node,
        strategy: Option<&CloneStrategy>,
    ) -> Option<Consent> {
        let ExistingVm { group, record, guest, .. } = *self.diff.existing;
        let template = self.cluster.template_of(record);
        let observed = ObservedGuest { record, guest, inventory: Some(node.inventory), template };
        let (protection, snapshots) = (&wanted_protection(self.diff.existing), self.snapshots);
        let consent = PlannedOperation { observed, operation, protection, snapshots }.consent();
        let consent = consent.and_then(|consent| match guest.zip(strategy) {
            Some((guest, strategy)) => Ok(check_slots(record, guest, strategy, consent)?),
            None => Ok(consent),
        });
        match consent {
            Ok(consent) => Some(consent),
            Err(Refusal::All(failure)) => {
                self.refuse(if strategy.is_some() { Key::Image } else { Key::DataDisks }, failure)
            }
            Err(Refusal::Alone(failure)) => {
                self.cx.problems.warnings.add(problem_at(&group.name.place, &failure));
                self.cx.plan.skipped.push(failure);
                None
            }
        }
    }

    fn check_node(&mut self, new: &pb::Settings, strategy: Option<&CloneStrategy>) -> Option<()> {
        let ExistingVm { vm, guest, .. } = *self.diff.existing;
        let (node, spec, diff) = (self.node?, &*vm.spec, &mut self.diff);
        if self.cluster.is_cut_off(node) {
            self.cx.problems.errors.add(no_quorum(node.name()));
        }
        if let Some(strategy) = strategy {
            // The source's own disks are the scratch VM's until they are handed over.
            if let (Some((storage, bytes)), Some(size)) = (strategy.disks.first(), &spec.disk) {
                diff.changes.growth.push((storage.id.clone(), size.0.saturating_sub(*bytes)));
            }
            return Some(());
        }
        if diff.changed(Key::Pool) {
            check_pool(self.cluster, spec, &mut self.cx.problems);
        }
        if let (Some(mac), None, true) = (&vm.mac, &spec.networks, diff.changed(Key::Mac)) {
            self.cx.problems.errors.add(mac_without_nic(mac));
        }
        let held = guest.into_iter().flat_map(|guest| &guest.disks).map(|it| &*it.storage);
        let storages = held.chain(new.data_disks.iter().map(|disk| &*disk.storage));
        let fit = fit_changes(spec, node, guest, storages, |field| diff.changed(field));
        diff.changes.growth.extend(fit.new_disks.iter().map(|(it, bytes)| (it.id.clone(), *bytes)));
        self.report(node, &fit.obstacles);
        fit.obstacles.is_empty().then_some(())
    }

    /// Reserves what the VM gains, and returns that.
    fn reserve(
        &mut self,
        next: &Reservation,
        strategy: Option<&CloneStrategy<'a>>,
    ) -> Option<Load> {
        let ExistingVm { vm, record, guest, .. } = *self.diff.existing;
        let (node, diff, capacity) = (self.node?, &self.diff, &self.resources.capacity);
        let mut gain = Load { memory: next.memory.0, vcpus: next.vcpus, guests: 0 };
        gain.subtract(Load::of_record(record, guest).unwrap_or_default());
        let [memory, cpu] = Capacity::compute_needs(node.index, gain.memory, gain.vcpus);
        let mut needs = Vec::new();
        // A revert, or a repair of drift, asks for nothing that was not granted before.
        if diff.disk_action != DiskAction::Revert {
            needs.extend(diff.changed(Key::Memory).then_some(memory));
            let cpu_keys = [Plain::Cores, Plain::Sockets].map(Key::Plain);
            needs.extend(cpu_keys.into_iter().any(|key| diff.changed(key)).then_some(cpu));
            let growth = diff.changes.growth.iter();
            needs.extend(growth.filter_map(|(id, bytes)| capacity.space(node.index, id, *bytes)));
        }
        if diff.changed(Key::Pci) {
            let mut held = guest.map(|guest| guest.pci_mappings.clone()).unwrap_or_default();
            for pb::PciDevice { mapping, mdev, .. } in
                vm.spec.pci.iter().map(|device| &device.value)
            {
                match held.iter().position(|it| it == mapping) {
                    Some(position) => drop(held.swap_remove(position)),
                    None => needs.extend(capacity.pci(node.index, mapping, mdev.is_some())),
                }
            }
        }
        needs.extend(strategy.into_iter().flat_map(|it| scratch_needs(it, self.resources)));
        let Err(need) = self.resources.capacity.reserve(needs) else { return Some(gain) };
        let key = match need.resource {
            resource if resource == memory.resource => Key::Memory.into(),
            resource if resource == cpu.resource => Key::Plain(Plain::Cores).into(),
            _ => Field::Other(""),
        };
        self.refuse(key, no_room(&self.resources.capacity, need, &record.name, node.name()))
    }

    fn refuse<'f, T>(&mut self, field: impl Into<Field<'f>>, failure: pb::Failure) -> Option<T> {
        let (ExistingVm { group, vm, .. }, field) = (self.diff.existing, field.into());
        let problem = || problem_at(field.span(group, vm), &failure);
        self.cx.problems.errors.of_vm(group, vm, &format!("{field} {}", failure.reason()), problem);
        None
    }

    fn report(&mut self, node: &Node, obstacles: &[Obstacle]) {
        let ExistingVm { group, vm, .. } = self.diff.existing;
        for it in obstacles {
            self.cx.problems.errors.of_vm(group, vm, &it.what, || it.problem(&[node.name()]));
        }
    }
}

/// Why Proxmox would not give up the disks that the change takes.
fn blocked_by_proxmox(diff: &VmDiff) -> Option<pb::Failure> {
    let VmDiff { existing, disk_action, changes, .. } = diff;
    let takes_disks = *disk_action == DiskAction::Replace || !changes.remove.disks.is_empty();
    let (record, guest) = (existing.record, existing.guest.filter(|_| takes_disks)?);
    let snapshots =
        || blocked_by_snapshots(record, guest).filter(|_| *disk_action == DiskAction::Keep);
    blocked_by_protection_flag(record, guest).or_else(snapshots)
}

/// What a change takes depends on the guest, so its node has to show it, as drover's.
fn not_yet_visible(diff: &VmDiff) -> Option<pb::Failure> {
    let ExistingVm { record, guest, .. } = diff.existing;
    let needs_guest =
        diff.disk_action != DiskAction::Keep || is_settled(record) || record.recipe.adopted;
    (guest.is_none() && needs_guest && diff.changes.touches_vm()).then(|| {
        let message = format!("{} cannot be changed before its node shows it", target_of(record));
        pb::Failure::new(pb::Reason::Locked, message, "apply again when `drover watch` ends")
    })
}
