//! `--target`: the groups and VMs that an apply is limited to.

use crate::fleet::{Fleet, Span};
use crate::pattern::matches;
use crate::server::prelude::*;
use crate::server::target::list;

const MAX_TARGETS: usize = 100;
const MAX_LENGTH: usize = 512;

pub struct Targets<'a> {
    names: Vec<&'a str>,
    /// For `image bake`, which covers no group or VM of the file.
    pub is_nothing: bool,
}

impl<'a> Targets<'a> {
    /// Each may begin with `FLEET/`, as the targets of other commands do.
    pub fn new(source: &'a pb::FleetSource, fleet: &str) -> Self {
        let bare = |target: &'a String| {
            target.strip_prefix(fleet).and_then(|it| it.strip_prefix('/')).unwrap_or(target)
        };
        let is_nothing = source.bake.is_some();
        Self {
            names: source.targets.iter().filter(|_| !is_nothing).map(bare).collect(),
            is_nothing,
        }
    }

    pub fn is_everything(&self) -> bool {
        self.names.is_empty() && !self.is_nothing
    }

    pub fn covers_group(&self, group: &str) -> bool {
        self.is_everything() || self.names.iter().any(|target| matches(target, group))
    }

    pub fn covers(&self, group: &str, vm: &str) -> bool {
        self.covers_group(group) || self.names.iter().any(|target| matches(target, vm))
    }

    /// An error for each that names nothing, in the file or on record.
    pub fn check(&self, fleet: &Fleet, records: &Records) -> Vec<pb::Problem> {
        let place = Span { path: "--target".into(), ..Span::default() };
        if self.names.len() > MAX_TARGETS || self.names.iter().any(|it| it.len() > MAX_LENGTH) {
            let message = format!(
                "--target takes up to {MAX_TARGETS} names of up to {MAX_LENGTH} characters"
            );
            return vec![place.problem(message).hint("name groups, or use a pattern")];
        }
        let groups = || fleet.groups.iter().map(|group| group.name.as_str());
        let names = || {
            let vms = fleet.groups.iter().flat_map(|group| &group.vms).map(|vm| vm.name.as_str());
            let recorded = records.of_fleet(&fleet.name).filter_map(|it| Some((it, it.vm()?)));
            groups()
                .chain(vms)
                .chain(recorded.flat_map(|(it, vm)| [vm.group.as_str(), it.name.as_str()]))
        };
        let unknown = self
            .names
            .iter()
            .filter(|target| !fleet.flawed && !names().any(|name| matches(target, name)));
        let problems = unknown.map(|target| {
            let message = format!(
                "--target `{}` is no group or VM of fleet {}",
                target.escape_debug(),
                *fleet.name
            );
            place.problem(message).hint(format!("its groups are {}", list(groups())))
        });
        problems.collect()
    }
}
