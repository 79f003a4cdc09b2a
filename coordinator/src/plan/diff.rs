//! Pairs the fleet with its records: what stays, what is deleted, and what has to be built or adopted.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use drover_proto::pb::action::Kind;
use drover_proto::pb::report::State;
use drover_proto::{ClusterName, Uid, pb};

use super::adopt::{self, Adoption};
use super::asked::{self, Asked};
use super::holdings::Sight;
use super::problems::Problems;
use super::recover::strays::{self, Stray};
use super::view::{self, Cluster, Clusters, lost_its_marker, setback};
use super::{Input, Plan, checks, delete};
use crate::fleet::{Group, Place, Source, Vm};
use crate::store::{GuestRecord, VmRole};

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
    pub role: &'a VmRole,
    /// Unset while it is being built, or no agent describes it.
    pub guest: Option<&'a pb::Guest>,
    pub asked: Asked,
    pub standing: Standing,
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
    pub adoptions: Vec<Adoption<'a>>,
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
            let leaving = is_leaving(record);
            if !leaving {
                *diff.sizes.entry(&role.group).or_default() += 1;
            }
            if !leaving || !held.contains_key(record.name.as_str()) {
                held.insert(&record.name, Held { cluster, record, role });
            }
        }
    }
    let unrecorded = strays::in_the_way(input, clusters);

    let mut groups: Vec<_> = input.fleet.groups.iter().collect();
    groups.sort_by_key(|group| &group.name.value);
    let joined = view::Joined::of(input.records);
    let mut differ = Differ { input, diff, plan, problems };
    for group in groups {
        match joined.cluster_of(group).map(|name| clusters.get(&name)) {
            Ok(Some(cluster)) => differ.group(cluster, group, &mut held, &unrecorded),
            Ok(None) => {}
            Err(problem) => {
                // Its `cluster` may be the key that had an error.
                if group.cluster.is_some() || !group.flawed || input.records.nodes.is_empty() {
                    differ.problems.errors.add(problem);
                }
                for vm in &group.vms {
                    held.remove(vm.name.as_str());
                }
            }
        }
    }

    let mut removed: Vec<_> = held.into_values().collect();
    removed.retain(|held| !input.fleet.broken_groups.contains(held.role.group.as_str()));
    let flawed: BTreeSet<_> =
        input.fleet.groups.iter().filter(|group| group.flawed).map(|group| &*group.name).collect();
    removed.retain(|held| !flawed.contains(&held.role.group));
    removed.sort_by_key(|held| (&held.role.group, held.role.index));
    let named: BTreeMap<_, _> = input.fleet.groups.iter().map(|it| (&*it.name, it)).collect();
    for held in removed {
        differ.remove(held, named.get(&held.role.group).copied());
    }
    differ.diff
}

fn is_leaving(record: &GuestRecord) -> bool {
    matches!(record.goal, pb::Goal::Absent | pb::Goal::Released)
}

#[derive(Clone, Copy)]
struct Held<'a> {
    cluster: &'a Cluster<'a>,
    record: &'a GuestRecord,
    role: &'a VmRole,
}

pub enum Standing {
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
        unrecorded: &BTreeMap<&str, Stray>,
    ) {
        self.diff.clusters.insert(cluster.name);
        self.diff.groups.push((group, cluster.name));
        let common = asked::of_spec(self.input, cluster, group, &group.spec);
        let last = group.vms.iter().rfind(|vm| held.contains_key(vm.name.as_str()));
        let last = last.map(|vm| vm.index);
        for vm in &group.vms {
            let asked = if Arc::ptr_eq(&vm.spec, &group.spec) {
                asked::of_vm(&common, vm)
            } else {
                asked::of_vm(&asked::of_spec(self.input, cluster, group, &vm.spec), vm)
            };
            let (kind, why, previous) = match held.remove(vm.name.as_str()) {
                None if vm.spec.is_broken(&["adopted"]) => continue,
                None if vm.spec.adopted && !unrecorded.contains_key(vm.name.as_str()) => {
                    self.adopt(cluster, (group, vm), asked, None);
                    continue;
                }
                None if last.is_some_and(|last| vm.index < last) => {
                    (Kind::Create, "the file has it, and it is gone".to_owned(), None)
                }
                None => (Kind::Create, self.why_it_comes(group), None),
                Some(held) if is_leaving(held.record) && setback(held.record).is_none() => {
                    self.await_leaving(group, vm, held);
                    continue;
                }
                Some(Held { record, .. })
                    if vm.spec.adopted && adopt::has_failed(cluster, record) =>
                {
                    self.adopt(cluster, (group, vm), asked, Some(record));
                    continue;
                }
                Some(held) => match held.standing() {
                    Standing::Absent(..) if vm.spec.source.value == Source::None => {
                        self.warn_of_loss(group, vm, held.record);
                        continue;
                    }
                    Standing::Absent(kind, why) => (kind, why, Some(held.record)),
                    standing => {
                        let Held { cluster, record, role } = held;
                        let guest = cluster.guest_of(record);
                        self.diff.kept.push(Kept {
                            group,
                            vm,
                            record,
                            role,
                            guest,
                            asked,
                            standing,
                        });
                        continue;
                    }
                },
            };
            if let Some(stray) = unrecorded.get(vm.name.as_str()) {
                self.problems
                    .errors
                    .of_vm(&group.name, &vm.name, "unrecorded", || stray.refusal(group));
                continue;
            }
            self.diff.replanned.extend(previous.map(|record| &record.uid));
            let cluster = cluster.name;
            self.diff.builds.push(Build { cluster, group, vm, asked, previous, kind, why });
        }
    }

    fn adopt(
        &mut self,
        cluster: &'a Cluster<'a>,
        (group, vm): (&'a Group, &'a Vm),
        asked: Asked,
        previous: Option<&'a GuestRecord>,
    ) {
        // The parser has said why it has none.
        let Some(vmid) = &vm.vmid else { return };
        match adopt::candidate(cluster, vm, vmid, previous) {
            Ok((guest, node)) => {
                let (cluster, vmid) = (cluster.name, vmid.value);
                let adoption = Adoption { cluster, group, vm, vmid, guest, node, asked, previous };
                self.diff.adoptions.push(adoption);
            }
            Err(problem) => self.problems.errors.add(problem),
        }
    }

    fn warn_of_loss(&mut self, group: &Group, vm: &Vm, record: &GuestRecord) {
        self.plan.unchanged += 1;
        self.problems.warnings.of_vm(&group.name, &vm.name, "no source", || {
            let message = format!(
                "{} (VM {}) is missing, and has no `image` or `template` to be made again from",
                record.name, record.vmid
            );
            let hint = "restore it from a backup, give it a source, or take it out of the file";
            group.name.place.problem(message).hint(hint)
        });
    }

    /// A `count` that was raised and a last VM that was destroyed leave the same records.
    fn why_it_comes(&self, group: &Group) -> String {
        match self.diff.sizes.get(group.name.as_str()) {
            Some(&held) if held < group.vms.len() => {
                format!("count is {}, and the group has {held}", group.vms.len())
            }
            _ => "new".to_owned(),
        }
    }

    fn why_it_goes(&self, name: &str, group: Option<&Group>) -> String {
        match (self.diff.sizes.get(name), group) {
            (_, None) => format!("group {name} is no longer in the file"),
            (Some(&before), Some(group)) if before != group.vms.len() => {
                format!("count {before} -> {}", group.vms.len())
            }
            _ => "no longer in the file".to_owned(),
        }
    }

    fn await_leaving(&mut self, group: &Group, vm: &Vm, held: Held) {
        let fate = if held.record.goal == pb::Goal::Released { "released" } else { "deleted" };
        // Nobody can say when that node is back, so the rest of the fleet does not wait for it.
        if let Some(node) = held.silent_node() {
            return self.problems.warnings.of_vm(&group.name, &vm.name, "silent leaver", || {
                let name = &vm.name.value;
                let message = format!("{name} is left out until {node} is back and has {fate} it");
                group.name.place.problem(message).hint("apply again then")
            });
        }
        self.problems.errors.of_vm(&group.name, &vm.name, fate, || {
            (group.name.place.problem(format!("{} is still being {fate}", vm.name.value)))
                .because(pb::Reason::Locked)
                .hint(format!(
                    "apply again when `drover watch {}` ends",
                    self.input.fleet.name.value
                ))
        });
    }

    /// `group` is unset when the file no longer has it.
    fn remove(&mut self, held: Held<'a>, group: Option<&Group>) {
        let Held { cluster, record, role } = held;
        // Whoever asked for a release wants the VM to live, even if the release has failed.
        if record.goal == pb::Goal::Released || (is_leaving(record) && setback(record).is_none()) {
            return;
        }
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
        let why = self.why_it_goes(&role.group, group);
        let guest = cluster.guest_of(record).filter(|guest| view::is_marked_as(record, guest));
        let inventory = cluster.node(&record.driver).map(|node| node.inventory);
        match delete::ordered(Sight { record, guest, inventory, template: None }, &why) {
            Ok((action, ordered)) => {
                self.diff.deleted.push(record);
                self.plan.add(action, ordered);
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
