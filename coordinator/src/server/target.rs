//! What a command is about: everything, a fleet, a group or a VM.

use std::collections::BTreeSet;

use crate::pattern::matches;
use crate::server::prelude::*;

const MAX_NAMES_IN_HINT: usize = 8;
/// Bounds the work of matching a pattern.
const MAX_PATH: usize = 512;

pub enum Target {
    /// Every fleet of the scope.
    All(Scope),
    Fleet(String),
    /// A group or a VM of the fleet; a name that is both means the group, which holds the VM.
    Part(String, String),
    /// The same two with wildcards, among the fleets of the scope.
    Pattern {
        scope: Scope,
        fleet: String,
        part: Option<String>,
    },
}

impl Target {
    /// Takes only a path that names its fleet, as commands that change something require. A fleet outside
    /// the scope is not found, whether or not it exists.
    pub fn exact(records: &Records, scope: &Scope, path: &str) -> Result<Self> {
        let target = match path.trim_end_matches('/').split_once('/') {
            None if path.is_empty() => return Ok(Self::All(scope.clone())),
            _ if path.len() > MAX_PATH => {
                return Err(Status::invalid_argument("that target is longer than any name"));
            }
            parts if path.contains(['*', '?']) => Self::Pattern {
                scope: scope.clone(),
                fleet: parts.map_or(path.trim_end_matches('/'), |(fleet, _)| fleet).to_owned(),
                part: parts.map(|(_, part)| part.to_owned()),
            },
            None => Self::Fleet(path.trim_end_matches('/').to_owned()),
            Some((fleet, part)) => Self::Part(fleet.to_owned(), part.to_owned()),
        };
        let stands_alone = |fleet: &FleetRecord| {
            let has_failed = !fleet.failed_bakes.is_empty() && target.has_fleet(&fleet.name);
            let is_scaled = fleet.scaled.keys().any(|group| target.has_group(&fleet.name, group));
            scope.covers(&fleet.name) && (has_failed || is_scaled)
        };
        let exists = records.fleets.values().any(stands_alone)
            || visible(records, scope).any(|record| target.contains(record));
        if exists { Ok(target) } else { Err(target.not_found(records, scope)) }
    }

    /// Also takes a VM's bare name or VMID.
    pub fn loose(records: &Records, scope: &Scope, path: &str) -> Result<Self> {
        Self::exact(records, scope, path).or_else(|status| match one_vm(records, scope, path) {
            Ok(vm) => Ok(Self::Part(vm.fleet_name().to_owned(), vm.name.to_string())),
            Err(error) if error.code() == tonic::Code::NotFound => Err(status),
            Err(error) => Err(error),
        })
    }

    pub fn contains(&self, record: &GuestRecord) -> bool {
        record.vm().is_some_and(|vm| {
            self.has_group(&vm.fleet, &vm.group) || self.has_group(&vm.fleet, &record.name)
        })
    }

    fn has_group(&self, fleet: &str, group: &str) -> bool {
        match self {
            Self::Part(own, part) => own == fleet && part == group,
            Self::Pattern { scope, fleet: pattern, part: Some(part) } => {
                matches(pattern, fleet) && scope.covers(fleet) && matches(part, group)
            }
            _ => self.has_fleet(fleet),
        }
    }

    /// Whether it names the fleet as a whole.
    pub fn has_fleet(&self, fleet: &str) -> bool {
        match self {
            Self::All(scope) => scope.covers(fleet),
            Self::Fleet(own) => own == fleet,
            Self::Pattern { scope, fleet: pattern, part: None } => {
                matches(pattern, fleet) && scope.covers(fleet)
            }
            Self::Part(..) | Self::Pattern { .. } => false,
        }
    }

    /// Sorted by fleet, group and index.
    pub fn vms<'a>(&self, records: &'a Records) -> Vec<&'a GuestRecord> {
        let mut vms = match self {
            Self::Fleet(fleet) | Self::Part(fleet, _) => Vec::from_iter(records.of_fleet(fleet)),
            Self::All(_) | Self::Pattern { .. } => Vec::from_iter(records.guests.values()),
        };
        vms.retain(|it| self.contains(it));
        vms.sort_by_key(|record| record.vm().map(|vm| (&vm.fleet, &vm.group, vm.index)));
        vms
    }

    fn not_found(&self, records: &Records, scope: &Scope) -> Status {
        let vms = || visible(records, scope).filter_map(GuestRecord::vm);
        Status::not_found(match self {
            Self::Part(fleet, part) if vms().any(|vm| *vm.fleet == **fleet) => {
                let groups = list(vms().filter(|vm| *vm.fleet == **fleet).map(|vm| &vm.group));
                format!("fleet {fleet} has no group or VM `{part}`; its groups are {groups}")
            }
            Self::Part(fleet, _) | Self::Fleet(fleet) if vms().next().is_some() => {
                format!("there is no fleet `{fleet}`; there is {}", list(vms().map(|vm| &vm.fleet)))
            }
            Self::Part(fleet, _) | Self::Fleet(fleet) if !scope.is_unlimited() => {
                format!("there is no fleet `{fleet}` among those you are limited to: {scope}")
            }
            Self::Part(fleet, _) | Self::Fleet(fleet) => {
                format!("there is no fleet `{fleet}`, nor any other; `drover apply FILE` makes one")
            }
            Self::Pattern { fleet, part: None, .. } => {
                format!(
                    "no fleet matches `{fleet}`; for VMs or groups of that name, write `*/{fleet}`"
                )
            }
            Self::Pattern { fleet, part: Some(part), .. } => {
                format!("no VM matches `{fleet}/{part}`; `drover status` lists them")
            }
            Self::All(_) => "there are no VMs".to_owned(),
        })
    }
}

/// The VMs of the scope's fleets.
pub fn visible<'a>(records: &'a Records, scope: &Scope) -> impl Iterator<Item = &'a GuestRecord> {
    records.guests.values().filter(|record| record.vm().is_some_and(|vm| scope.covers(&vm.fleet)))
}

pub fn one_vm<'a>(records: &'a Records, scope: &Scope, path: &str) -> Result<&'a GuestRecord> {
    let (fleet, name) =
        path.split_once('/').map_or((None, path), |(fleet, name)| (Some(fleet), name));
    let is_in_fleet = |vm: &&GuestRecord| fleet.is_none_or(|fleet| vm.fleet_name() == fleet);
    let in_fleet = || visible(records, scope).filter(is_in_fleet);
    let is_named = |vm: &&GuestRecord| *vm.name == *name || vm.vmid.to_string() == name;
    let named = Vec::from_iter(in_fleet().filter(is_named));
    match named[..] {
        [record] => Ok(record),
        [] => {
            let nearest = in_fleet().min_by_key(|record| strsim::levenshtein(name, &record.name));
            let hint = nearest.map_or("`drover status` lists them".to_owned(), |record| {
                format!("did you mean {}?", full_name(record))
            });
            Err(Status::not_found(format!("there is no VM `{path}`; {hint}")))
        }
        _ => Err(ambiguous(path, named.into_iter().map(full_name))),
    }
}

/// By `NODE` or `CLUSTER/NODE`.
pub fn one_node(records: &Records, name: &str) -> Result<NodeRecord> {
    let is_named = |node: &&NodeRecord| *node.id.name == *name || node.id.to_string() == name;
    let named = Vec::from_iter(records.nodes.values().filter(is_named));
    match named[..] {
        [node] => Ok(node.clone()),
        [] => Err(Status::not_found(format!(
            "no node `{name}` has joined; `drover nodes` lists those that have"
        ))),
        _ => Err(ambiguous(name, named.iter().map(|node| &node.id))),
    }
}

pub fn full_name(vm: &GuestRecord) -> String {
    format!("{}/{}", vm.fleet_name(), vm.name)
}

pub fn ambiguous(name: &str, meanings: impl Iterator<Item = impl ToString>) -> Status {
    Status::invalid_argument(format!("`{name}` could be {}; name one of those", list(meanings)))
}

/// The first few names in order, for a message.
pub fn list(names: impl Iterator<Item = impl ToString>) -> String {
    let names: BTreeSet<String> = names.map(|name| name.to_string()).collect();
    let shown = Vec::from_iter(names.iter().take(MAX_NAMES_IN_HINT).cloned()).join(", ");
    let more = names.len().saturating_sub(MAX_NAMES_IN_HINT);
    if more > 0 { format!("{shown} and {more} more") } else { shown }
}
