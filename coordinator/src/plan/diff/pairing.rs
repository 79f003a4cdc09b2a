//! Pairs each VM of the file with its record, and plans the deletion of the records left over.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use drover_proto::pb::action::Kind;
use drover_proto::vm_settings::Key;
use drover_proto::{ClusterName, Uid, pb};

use super::adoption::{Adoption, adoptable_guest, adoption_failed};
use super::applied_config::{self, AppliedConfig};
use super::existing_vm::{ExistingVm, VmStatus};
use crate::fleet::{Group, Source, Span, Vm};
use crate::plan::cluster::{Cluster, Clusters, Joined, UnrecordedGuest, unrecorded_vms};
use crate::plan::erasure::{ObservedGuest, plan_delete};
use crate::plan::model::{Input, Plan, Problems};
use crate::plan::model::{has_ended, lost_its_marker, problem_at, stop_reason};
use crate::store::{EndState, GuestRecord, Role, VmRole};

/// A VM that should exist and does not.
pub struct NewVm<'a> {
    pub cluster: &'a ClusterName,
    pub group: &'a Group,
    pub vm: &'a Vm,
    pub desired: AppliedConfig,
    /// Its record, if it went missing or was never made.
    pub previous: Option<&'a GuestRecord>,
    pub kind: Kind,
    pub why: String,
}

/// Says by their group's name and their own which VMs a plan covers. Unset for all.
pub type Part<'a> = Option<&'a dyn Fn(&str, &str) -> bool>;

#[derive(Default)]
pub struct Diff<'a> {
    /// The clusters that the fleet has or wants VMs on.
    pub clusters: BTreeSet<&'a ClusterName>,
    /// Sorted by name. Those that bake come last, so that they take no VM's place or address.
    pub groups: Vec<(&'a Group, &'a ClusterName)>,
    /// In the order of `groups`.
    pub new_vms: Vec<NewVm<'a>>,
    pub existing: Vec<ExistingVm<'a>>,
    pub adoptions: Vec<Adoption<'a>>,
    pub deleted: Vec<&'a GuestRecord>,
    /// The `previous` record of every new VM.
    pub recreated: HashSet<&'a Uid>,
    /// How many VMs each group has on record.
    pub group_sizes: BTreeMap<&'a str, usize>,
    /// It covers only some VMs.
    pub is_partial: bool,
}

pub fn diff_fleet<'a>(
    input: &Input<'a>,
    clusters: &'a Clusters<'a>,
    part: Part,
    plan: &mut Plan,
    problems: &mut Problems,
) -> Diff<'a> {
    let mut diff = Diff { is_partial: part.is_some(), ..Diff::default() };
    let mut recorded: BTreeMap<&str, RecordedVm> = BTreeMap::new();
    for cluster in clusters.values() {
        for record in &cluster.records {
            let Some(role) = record.vm().filter(|vm| vm.fleet == *input.fleet.name) else {
                continue;
            };
            // It goes by itself, once its image is baked.
            if record.baked_image().is_some() {
                continue;
            }
            diff.clusters.insert(cluster.name);
            if !record.is_leaving() {
                *diff.group_sizes.entry(&role.group).or_default() += 1;
            }
            if !record.is_leaving() || !recorded.contains_key(record.name.as_str()) {
                recorded.insert(&record.name, RecordedVm { cluster, record, role });
            }
        }
    }
    let unrecorded = unrecorded_vms(input, clusters);

    let mut groups: Vec<_> = input.fleet.groups.iter().collect();
    groups.sort_by_key(|group| (group.spec.bakes.is_some(), &group.name.value));
    let joined = Joined::of(input.records);
    let mut differ = Differ { input, part, recorded, unrecorded, diff, plan, problems };
    for group in groups {
        match joined.cluster_of(group).map(|name| clusters.get(&name)) {
            Ok(Some(cluster)) => differ.group(cluster, group),
            Ok(None) => {}
            Err(problem) => {
                // The group's `cluster` may be the key that had an error.
                if group.cluster.is_some() || !group.flawed || input.records.nodes.is_empty() {
                    differ.problems.errors.add(problem);
                }
                for vm in &group.vms {
                    differ.recorded.remove(vm.name.as_str());
                }
            }
        }
    }

    let named: BTreeMap<_, _> = input.fleet.groups.iter().map(|it| (&*it.name, it)).collect();
    let mut removed: Vec<_> = std::mem::take(&mut differ.recorded).into_values().collect();
    removed.sort_by_key(|old| (&old.role.group, old.role.index));
    for old in removed {
        // An error in its group may be all that keeps a VM out of the file.
        let is_broken = input.fleet.broken_groups.contains(old.role.group.as_str());
        let group = named.get(&old.role.group).copied();
        if !is_broken
            && !group.is_some_and(|group| group.flawed)
            && differ.covers(&old.role.group, &old.record.name)
        {
            differ.remove(old, group);
        }
    }
    differ.diff
}

#[derive(Clone, Copy)]
struct RecordedVm<'a> {
    cluster: &'a Cluster<'a>,
    record: &'a GuestRecord,
    role: &'a VmRole,
}

impl RecordedVm<'_> {
    /// Its deletion or release is ordered, and has not failed.
    fn is_being_removed(&self) -> bool {
        let awaits_hooks = self.record.is_to_leave() && self.record.queued.is_some();
        awaits_hooks || (self.record.is_leaving() && stop_reason(self.record).is_none())
    }

    fn disconnected_node(&self) -> Option<&str> {
        let nodes = [self.record.driver.as_str(), self.record.node()];
        nodes.into_iter().find(|node| self.cluster.node(node).is_none())
    }

    fn status(&self) -> VmStatus {
        let Self { cluster, record, .. } = self;
        if let Some(node) = self.disconnected_node() {
            return VmStatus::Disconnected(node.to_owned());
        }
        if lost_its_marker(record) {
            return VmStatus::MarkerLost;
        }
        let exists = cluster.guest_of(record).is_some();
        let missing = || VmStatus::Absent(Kind::Create, format!("VM {} is missing", record.vmid));
        match stop_reason(record) {
            None if has_ended(record, EndState::Missing) && !exists => missing(),
            None => VmStatus::Normal,
            Some(why) if exists => VmStatus::Stuck(why),
            Some(why) if !record.was_made() => VmStatus::Absent(Kind::Retry, why),
            Some(_) if cluster.node_of(record.vmid.get()).is_none() => missing(),
            Some(why) => VmStatus::Stuck(why),
        }
    }
}

struct Differ<'a, 'b> {
    input: &'b Input<'a>,
    part: Part<'b>,
    /// The fleet's VMs on record that no VM of the file has been paired with yet, by name.
    recorded: BTreeMap<&'a str, RecordedVm<'a>>,
    unrecorded: BTreeMap<&'a str, UnrecordedGuest<'a>>,
    diff: Diff<'a>,
    plan: &'b mut Plan,
    problems: &'b mut Problems,
}

impl<'a> Differ<'a, '_> {
    fn covers(&self, group: &str, vm: &str) -> bool {
        self.part.is_none_or(|covers| covers(group, vm))
    }

    fn group(&mut self, cluster: &'a Cluster<'a>, group: &'a Group) {
        self.diff.clusters.insert(cluster.name);
        self.diff.groups.push((group, cluster.name));
        let common = applied_config::of_spec(self.input, cluster, group, &group.spec);
        let last = group.vms.iter().rfind(|vm| self.recorded.contains_key(vm.name.as_str()));
        let last = last.map(|vm| vm.index);
        for vm in &group.vms {
            let of_spec = || applied_config::of_spec(self.input, cluster, group, &vm.spec);
            let overridden = (!Arc::ptr_eq(&vm.spec, &group.spec)).then(of_spec);
            let desired = applied_config::of_vm(overridden.as_ref().unwrap_or(&common), vm);
            let is_covered = self.covers(&group.name, &vm.name);
            let existing =
                |RecordedVm { cluster, record, role }: RecordedVm<'a>, desired, status| {
                    let guest = cluster.guest_of(record);
                    ExistingVm { group, vm, record, role, guest, desired, status, is_covered }
                };
            let (kind, why, previous) = match self.recorded.remove(vm.name.as_str()) {
                Some(old) if !is_covered => {
                    self.diff.existing.push(existing(old, desired, VmStatus::Normal));
                    continue;
                }
                None if !is_covered => continue,
                None if vm.spec.is_broken(&["adopted"]) => continue,
                None if vm.spec.adopted && !self.unrecorded.contains_key(vm.name.as_str()) => {
                    self.adopt(cluster, group, vm, desired, None);
                    continue;
                }
                None if last.is_some_and(|last| vm.index < last) => {
                    (Kind::Create, "the file has it, and it is gone".to_owned(), None)
                }
                None => (Kind::Create, self.why_created(group), None),
                Some(old) if old.is_being_removed() => {
                    self.report_leaving(group, vm, old);
                    continue;
                }
                Some(old) if vm.spec.adopted && adoption_failed(cluster, old.record) => {
                    self.adopt(cluster, group, vm, desired, Some(old.record));
                    continue;
                }
                Some(old) => match old.status() {
                    VmStatus::Absent(..) if vm.spec.source.value == Source::None => {
                        self.warn_of_missing(group, vm, old.record);
                        continue;
                    }
                    VmStatus::Absent(kind, why) => (kind, why, Some(old.record)),
                    status => {
                        self.diff.existing.push(existing(old, desired, status));
                        continue;
                    }
                },
            };
            if !self.may_make(cluster, group, vm) {
                continue;
            }
            self.diff.recreated.extend(previous.map(|record| &record.uid));
            let cluster = cluster.name;
            self.diff.new_vms.push(NewVm { cluster, group, vm, desired, previous, kind, why });
        }
    }

    /// False if the new VM would duplicate a marked guest that has no record. An error or warning then says so.
    fn may_make(&mut self, cluster: &Cluster, group: &Group, vm: &Vm) -> bool {
        let Some(marked) = self.unrecorded.get(vm.name.as_str()) else { return true };
        if !marked.was_forgotten(cluster, self.input.records) {
            self.problems.errors.of_vm(group, vm, "unrecorded", || marked.refusal(group));
            return false;
        }
        let old = marked.guest;
        let shares_identity = vm.vmid.is_some() || vm.mac.is_some() || !vm.ips.is_empty();
        self.problems.warnings.of_vm(group, vm, if shares_identity { "left out" } else { "forgotten" }, || {
            let (name, vmid, node) = (&vm.name.value, old.vmid, &old.node);
            let outcome = if shares_identity { "is left out: its VMID, address or MAC is still that of" } else { "is made again, beside" };
            let message = format!("{name} {outcome} VM {vmid} on the removed node {node}");
            let hint = format!("if {node} is gone for good, run `rm /etc/pve/nodes/{node}/qemu-server/{vmid}.conf` on any other node");
            group.name.place.problem(message).hint(hint)
        });
        !shares_identity
    }

    fn adopt(
        &mut self,
        cluster: &'a Cluster<'a>,
        group: &'a Group,
        vm: &'a Vm,
        desired: AppliedConfig,
        previous: Option<&'a GuestRecord>,
    ) {
        // The parser has already reported a missing `vmid`.
        let Some(vmid) = &vm.vmid else { return };
        match adoptable_guest(cluster, vm, vmid, previous) {
            Ok((guest, node)) => {
                let (cluster, vmid) = (cluster.name, vmid.value);
                let it = Adoption { cluster, group, vm, vmid, guest, node, desired, previous };
                self.diff.adoptions.push(it);
            }
            Err(problem) => self.problems.errors.add(problem),
        }
    }

    fn warn_of_missing(&mut self, group: &Group, vm: &Vm, record: &GuestRecord) {
        self.plan.unchanged += 1;
        self.problems.warnings.of_vm(group, vm, "no source", || {
            let message = format!(
                "{} (VM {}) is missing, and has no `image` or `template` to be made again from",
                record.name, record.vmid
            );
            let hint = "restore it from a backup, give it a source, or take it out of the file";
            group.name.place.problem(message).hint(hint)
        });
    }

    /// Names no cause: a raised `count` and a destroyed last VM leave the same records.
    fn why_created(&self, group: &Group) -> String {
        match self.diff.group_sizes.get(group.name.as_str()) {
            Some(&recorded) if recorded < group.vms.len() => {
                format!("count is {}, and the group has {recorded}", group.vms.len())
            }
            _ => "new".to_owned(),
        }
    }

    /// Part of a saved plan's digest, so the wording is fixed.
    fn why_deleted(&self, name: &str, group: Option<&Group>) -> String {
        match (self.diff.group_sizes.get(name), group) {
            (_, None) => format!("group {name} is no longer in the file"),
            (Some(&before), Some(group)) if before != group.vms.len() => {
                format!("count {before} -> {}", group.vms.len())
            }
            _ => "no longer in the file".to_owned(),
        }
    }

    fn report_leaving(&mut self, group: &Group, vm: &Vm, old: RecordedVm) {
        let fate = if old.record.goal == pb::Goal::Released { "released" } else { "deleted" };
        // The node may stay away for long, so the rest of the fleet does not wait for it.
        if let Some(node) = old.disconnected_node() {
            return self.problems.warnings.of_vm(group, vm, "still leaving", || {
                let name = &vm.name.value;
                let message = format!("{name} is left out until {node} is back and has {fate} it");
                group.name.place.problem(message).hint("apply again then")
            });
        }
        self.problems.errors.of_vm(group, vm, fate, || {
            let hint = format!("apply again when `drover watch {}` ends", *self.input.fleet.name);
            let problem = group.name.place.problem(format!("{} is still being {fate}", *vm.name));
            problem.because(pb::Reason::Locked).hint(hint)
        });
    }

    /// `group` is unset when the file no longer has it.
    fn remove(&mut self, old: RecordedVm<'a>, group: Option<&Group>) {
        let RecordedVm { cluster, record, role } = old;
        // Whoever asked for a release wants the VM to live, even if the release has failed.
        if record.goal == pb::Goal::Released || old.is_being_removed() {
            return;
        }
        let place: &Span = group.map_or(&self.input.fleet.name.place, |group| &group.count.place);
        if let Some(node) = old.disconnected_node() {
            self.problems.warnings.of_guest(&role.group, &record.name, "not removed", || {
                let message = format!(
                    "{} is no longer in the file, but is left alone while {node} is disconnected",
                    record.name
                );
                place.problem(message).hint("apply again when the node is back")
            });
            return;
        }
        let why = self.why_deleted(&role.group, group);
        let guest = cluster.marked_guest(record);
        let inventory = cluster.node(&record.driver).map(|node| node.inventory);
        match plan_delete(ObservedGuest { record, guest, inventory, template: None }, &why) {
            Ok((action, mut ordered)) => {
                if let Some(group) = group {
                    take_hooks_of(group, &mut ordered);
                }
                self.diff.deleted.push(record);
                self.plan.add(action, ordered);
            }
            Err(failure) if failure.reason() == pb::Reason::NoQuorum && !cluster.quorate => {
                self.problems.errors.add(cluster.no_quorum());
            }
            Err(failure) => {
                let problem = || problem_at(place, &failure);
                let cause = failure.reason().as_str_name();
                self.problems.errors.of_guest(&role.group, &record.name, cause, problem);
            }
        }
    }
}

/// A VM that its group loses leaves by the hooks that the file gives that group now.
fn take_hooks_of(group: &Group, record: &mut GuestRecord) {
    let own = group.possible_vms().find(|vm| vm.name.value == record.name);
    let hooks = own.map_or(&group.spec, |vm| &vm.spec).hook_names();
    if let Role::Vm(role) = &mut record.role
        && role.hooks != hooks
    {
        // Should the VM stay after all, the next plan sets them anew.
        role.asked.retain(|key, _| !key.starts_with(Key::Hooks.name()));
        role.hooks = hooks;
    }
}
