//! Compares the fleet with its records: what stays, what is amended, retried or deleted, and what
//! has to be built.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use drover_proto::pb::action::Kind;
use drover_proto::pb::report::State;
use drover_proto::{ClusterName, Uid, pb};

use super::asked::{self, Asked, Change, Effect};
use super::capacity::template_of;
use super::model::action;
use super::problems::Problems;
use super::view::{self, Cluster, Clusters, describe_guest, lost_its_marker, setback, target_of};
use super::words::join;
use super::{Input, Plan, checks, delete, recipe};
use crate::fleet::{Group, Place, Vm};
use crate::store::{GuestRecord, Role, VmRole};

/// A VM that does not exist and should.
pub struct Build<'a> {
    pub cluster: &'a ClusterName,
    pub group: &'a Group,
    pub vm: &'a Vm,
    pub asked: Asked,
    /// Its record, if it went missing or was never made.
    pub previous: Option<&'a GuestRecord>,
    pub kind: Kind,
    pub why: String,
}

/// A VM of the file that keeps its place.
pub struct Kept<'a> {
    pub group: &'a Group,
    pub vm: &'a Vm,
    pub record: &'a GuestRecord,
}

#[derive(Default)]
pub struct Diff<'a> {
    /// Those the fleet has or wants VMs on.
    pub clusters: BTreeSet<&'a ClusterName>,
    /// By name.
    pub groups: Vec<(&'a Group, &'a ClusterName)>,
    /// In the order of `groups`.
    pub builds: Vec<Build<'a>>,
    pub kept: Vec<Kept<'a>>,
    pub deleted: Vec<&'a GuestRecord>,
    /// The `previous` of every build.
    pub replanned: HashSet<&'a Uid>,
    /// How many VMs each group has on record.
    pub sizes: BTreeMap<&'a str, usize>,
}

pub fn diff<'a>(
    input: &Input<'a>,
    clusters: &'a Clusters<'a>,
    plan: &mut Plan,
    problems: &mut Problems,
) -> Diff<'a> {
    let mut diff = Diff::default();
    let mut held: BTreeMap<&str, Held> = BTreeMap::new();
    for cluster in clusters.values() {
        for record in &cluster.records {
            let Some(role) = record.vm().filter(|vm| vm.fleet == *input.fleet.name) else {
                continue;
            };
            diff.clusters.insert(cluster.name);
            let leaving = record.goal == pb::Goal::Absent;
            if !leaving {
                *diff.sizes.entry(&role.group).or_default() += 1;
            }
            if !leaving || !held.contains_key(record.name.as_str()) {
                held.insert(&record.name, Held { cluster, record, role });
            }
        }
    }
    let unrecorded = unrecorded(input, clusters);

    let mut groups: Vec<_> = input.fleet.groups.iter().collect();
    groups.sort_by_key(|group| &group.name.value);
    let mut differ = Differ { input, diff, plan, problems };
    for group in groups {
        match view::cluster_of(group, input.records).map(|name| clusters.get(&name)) {
            Ok(Some(cluster)) => differ.group(cluster, group, &mut held, &unrecorded),
            Ok(None) => {}
            Err(problem) => {
                differ.problems.errors.add(problem);
                for vm in &group.vms {
                    held.remove(vm.name.as_str());
                }
            }
        }
    }

    let mut removed: Vec<_> = held.into_values().collect();
    removed.retain(|held| !input.fleet.broken_groups.contains(held.role.group.as_str()));
    removed.sort_by_key(|held| (&held.role.group, held.role.index));
    for held in removed {
        differ.remove(held);
    }
    differ.diff
}

/// Guests that carry this fleet's mark but have no record under their VMID, by VM name.
fn unrecorded<'a>(input: &Input, clusters: &Clusters<'a>) -> BTreeMap<&'a str, &'a pb::Guest> {
    let guests = clusters.values().flat_map(|cluster| cluster.guests.values());
    guests
        .filter_map(|guest| Some((guest.mark.as_ref()?, *guest)))
        .filter(|(mark, _)| mark.fleet == input.fleet.name.as_str())
        .filter(|(mark, guest)| {
            let record = input.records.guests.get(mark.uid.as_str());
            record.is_none_or(|record| record.vmid.get() != guest.vmid)
        })
        .map(|(mark, guest)| (mark.name.as_str(), guest))
        .collect()
}

#[derive(Clone, Copy)]
struct Held<'a> {
    cluster: &'a Cluster<'a>,
    record: &'a GuestRecord,
    role: &'a VmRole,
}

enum Standing {
    /// Nothing is known of it while this node is silent.
    Unknown(String),
    MarkerLost,
    Absent(Kind, String),
    Stuck(String),
    Fine,
}

impl Held<'_> {
    fn silent_node(&self) -> Option<&str> {
        let nodes = [self.record.driver.as_str(), self.record.node()];
        nodes.into_iter().find(|node| self.cluster.node(node).is_none())
    }

    fn standing(&self) -> Standing {
        let Self { cluster, record, .. } = self;
        if let Some(node) = self.silent_node() {
            return Standing::Unknown(node.to_owned());
        }
        if lost_its_marker(record) {
            return Standing::MarkerLost;
        }
        let exists = cluster.guest_of(record).is_some();
        let missing = || Standing::Absent(Kind::Create, format!("VM {} is missing", record.vmid));
        match setback(record) {
            None if record.state() == State::Missing && !exists => missing(),
            None => Standing::Fine,
            Some(why) if exists => Standing::Stuck(why),
            Some(why) if !record.was_made() => Standing::Absent(Kind::Retry, why),
            Some(_) if cluster.node_of(record.vmid.get()).is_none() => missing(),
            Some(why) => Standing::Stuck(why),
        }
    }
}

struct Differ<'a, 'b> {
    input: &'b Input<'a>,
    diff: Diff<'a>,
    plan: &'b mut Plan,
    problems: &'b mut Problems,
}

impl<'a> Differ<'a, '_> {
    fn group(
        &mut self,
        cluster: &'a Cluster<'a>,
        group: &'a Group,
        held: &mut BTreeMap<&str, Held<'a>>,
        unrecorded: &BTreeMap<&str, &pb::Guest>,
    ) {
        self.diff.clusters.insert(cluster.name);
        self.diff.groups.push((group, cluster.name));
        let common = asked::of_spec(self.input, cluster.name, group, &group.spec);
        for vm in &group.vms {
            let asked = if Arc::ptr_eq(&vm.spec, &group.spec) {
                asked::of_vm(&common, vm)
            } else {
                asked::of_vm(&asked::of_spec(self.input, cluster.name, group, &vm.spec), vm)
            };
            let (kind, why, previous) = match held.remove(vm.name.as_str()) {
                None => (Kind::Create, self.resize(&group.name, Some(group), "new"), None),
                Some(held) => match held.standing() {
                    _ if held.record.goal == pb::Goal::Absent && setback(held.record).is_none() => {
                        self.refuse_while_deleting(group, vm);
                        continue;
                    }
                    Standing::Absent(kind, why) => (kind, why, Some(held.record)),
                    standing => {
                        self.keep(group, vm, held, &asked, standing);
                        continue;
                    }
                },
            };
            if let Some(guest) = unrecorded.get(vm.name.as_str()) {
                self.refuse_duplicate(group, vm, guest);
                continue;
            }
            self.diff.replanned.extend(previous.map(|record| &record.uid));
            let cluster = cluster.name;
            self.diff.builds.push(Build { cluster, group, vm, asked, previous, kind, why });
        }
    }

    /// Why a VM comes or goes.
    fn resize(&self, name: &str, group: Option<&Group>, otherwise: &str) -> String {
        match (self.diff.sizes.get(name), group) {
            (_, None) => format!("group {name} is no longer in the file"),
            (Some(&before), Some(group)) if before != group.vms.len() => {
                format!("count {before} -> {}", group.vms.len())
            }
            _ => otherwise.to_owned(),
        }
    }

    fn refuse_while_deleting(&mut self, group: &Group, vm: &Vm) {
        self.problems.errors.of_vm(&group.name, &vm.name, "deleting", || {
            (group.name.place.problem(format!("{} is still being deleted", vm.name.value)))
                .because(pb::Reason::Locked)
                .hint(format!(
                    "apply again when `drover watch {}` ends",
                    self.input.fleet.name.value
                ))
        });
    }

    fn refuse_duplicate(&mut self, group: &Group, vm: &Vm, guest: &pb::Guest) {
        self.problems.errors.of_vm(&group.name, &vm.name, "unrecorded", || {
            let message = format!(
                "{} is marked as {}/{}, but the coordinator has no record of it",
                describe_guest(guest),
                self.input.fleet.name.value,
                vm.name.value
            );
            group.name.place.problem(message).hint(format!(
                "restore a newer copy of the coordinator's store, or run `qm destroy {}` there to have it built again",
                guest.vmid
            ))
        });
    }

    fn keep(
        &mut self,
        group: &'a Group,
        vm: &'a Vm,
        held: Held<'a>,
        asked: &Asked,
        standing: Standing,
    ) {
        let Held { cluster, record, role } = held;
        self.diff.kept.push(Kept { group, vm, record });
        let changes = asked::changes(record, cluster.home_of(record), &role.asked, asked);
        for change in &changes {
            self.report(group, vm, held, change);
        }
        let amendments: Vec<_> = changes.iter().filter(|c| c.effect == Effect::Amend).collect();
        let mut why: Vec<_> =
            amendments.iter().map(|c| format!("{} {}", c.key, c.values())).collect();

        let mut warn = |cause: &str, problem: pb::Problem| {
            self.problems.warnings.of_vm(&group.name, &vm.name, cause, || problem);
        };
        let mut kind = Kind::Amend;
        match standing {
            Standing::Unknown(node) => {
                let message = format!("{} is left alone while {node} is silent", record.name);
                warn("silent", group.name.place.problem(message).hint("see `drover nodes`"));
            }
            Standing::MarkerLost => {
                let message = format!(
                    "{} (VM {}) has lost drover's marker, so it is neither changed nor built again",
                    record.name, record.vmid
                );
                let hint =
                    record.failure().map(|failure| failure.hint.as_str()).unwrap_or_default();
                let problem = group.name.place.problem(message);
                warn("marker", problem.because(pb::Reason::MarkerLost).hint(hint));
            }
            Standing::Stuck(setback) => {
                kind = Kind::Retry;
                why.insert(0, setback);
                if let Some(node) = cluster.node(&record.driver).filter(|n| cluster.is_cut_off(n)) {
                    self.problems.errors.add(checks::no_quorum(node.name()));
                }
            }
            Standing::Absent(..) | Standing::Fine => {}
        }
        if why.is_empty() {
            self.plan.unchanged += 1;
            return;
        }

        let mut record = record.clone();
        amend(&mut record, cluster, group, vm, &amendments);
        if kind == Kind::Retry {
            record.revise(pb::Goal::Present);
        }
        self.plan.add(action(kind, &record, join(why, "; ")), record);
    }

    /// Says what a change will not do to a VM that exists.
    fn report(&mut self, group: &Group, vm: &Vm, held: Held<'a>, change: &Change) {
        let (name, key) = (&vm.name.value, change.key);
        let place = asked::place(key, group, vm);
        let destroy = || format!("`drover destroy {}`", target_of(held.record));
        match change.effect {
            Effect::Rebuild => self.problems.errors.of_vm(&group.name, name, key, || {
                let values = change.values();
                place
                    .problem(format!("`{key}` of {name} changed ({values}), but drover cannot change an existing VM"))
                    .because(pb::Reason::NotSupported)
                    .hint(format!("restore the old value, or run {} and apply again, which erases its disks", destroy()))
            }),
            Effect::NewVmsOnly => self.problems.warnings.of_vm(&group.name, name, key, || {
                let what = if key == asked::IMAGE_CONTENT { "the image's content" } else { "`cloud_init`" };
                place
                    .problem(format!("{what} has changed since {name} was built; that reaches new VMs only"))
                    .hint(format!("to build it afresh, run {} and apply again", destroy()))
            }),
            Effect::Amend if key == "nodes" => {
                let Some(nodes) = &vm.spec.nodes else { return };
                checks::node_names(held.cluster, nodes.iter(), self.problems);
                let home = held.cluster.home_of(held.record);
                if !nodes.iter().any(|node| node.as_str() == home) {
                    self.problems.warnings.of_vm(&group.name, name, key, || {
                        (nodes.place.problem(format!("{name} stays on {home}, which `nodes` leaves out")))
                            .hint("drover moves no VM; migrate it in Proxmox and drover follows")
                    });
                }
            }
            Effect::Amend => {}
        }
    }

    fn remove(&mut self, held: Held<'a>) {
        let Held { cluster, record, role } = held;
        if record.goal == pb::Goal::Absent && setback(record).is_none() {
            return;
        }
        let group = self.input.fleet.groups.iter().find(|group| *group.name == role.group);
        let place: &Place = group.map_or(&self.input.fleet.name.place, |group| &group.count.place);
        if let Some(node) = held.silent_node() {
            self.problems.warnings.of_vm(&role.group, &record.name, "silent removal", || {
                let name = &record.name;
                place
                    .problem(format!(
                        "{name} is no longer in the file, but is left alone while {node} is silent"
                    ))
                    .hint("apply again when the node is back")
            });
            return;
        }
        let why = self.resize(&role.group, group, "no longer in the file");
        let guest = cluster.guest_of(record).filter(|guest| view::is_marked_as(record, guest));
        let driver = cluster.node(&record.driver).map(|node| node.inventory);
        match delete::deletion(record, &why, guest, driver) {
            Ok(action) => {
                self.diff.deleted.push(record);
                let mut record = record.clone();
                record.revise(pb::Goal::Absent);
                self.plan.add(action, record);
            }
            Err(failure) if failure.reason() == pb::Reason::NoQuorum && !cluster.quorate => {
                self.problems.errors.add(checks::no_quorum(&format!("cluster {}", cluster.name)));
            }
            Err(failure) => {
                let reason = failure.reason();
                self.problems.errors.of_vm(&role.group, &record.name, reason.as_str_name(), || {
                    place.problem(failure.message).because(reason).hint(failure.hint)
                });
            }
        }
    }
}

fn amend(record: &mut GuestRecord, cluster: &Cluster, group: &Group, vm: &Vm, changes: &[&Change]) {
    if changes.iter().any(|change| change.key.starts_with("ready")) {
        let (ready, needs_agent) = recipe::readiness(&vm.spec, template_of(cluster, record));
        record.recipe.ready = Some(ready);
        record.recipe.settings.get_or_insert_default().guest_agent |= needs_agent;
    }
    record.recipe.stop_timeout_seconds = recipe::seconds(vm.spec.stop_timeout);
    if vm.vmid.is_some() {
        record.vmids = None;
    }
    let Role::Vm(role) = &mut record.role else { return };
    let mut asked = std::mem::take(&mut role.asked);
    for change in changes {
        match change.new {
            Some(value) => asked.insert(change.key.to_owned(), value.to_owned()),
            None => asked.remove(change.key),
        };
    }
    *role = recipe::role(&role.fleet, group, vm, asked);
}
