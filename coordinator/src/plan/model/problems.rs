//! Collects errors and warnings, one per cause however many VMs it hits.

use std::collections::BTreeMap;
use std::fmt::Display;

use drover_proto::pb;
use drover_proto::pb::Problem;

use super::text::list;
use crate::fleet::{Group, Span, Vm};

#[derive(Default)]
pub struct Problems {
    pub errors: ProblemList,
    pub warnings: ProblemList,
}

impl Problems {
    /// The warnings, unless there are errors.
    pub fn finish(self) -> Result<Vec<Problem>, Vec<Problem>> {
        let errors = self.errors.finish();
        if errors.is_empty() { Ok(self.warnings.finish()) } else { Err(errors) }
    }
}

#[derive(Default)]
pub struct ProblemList {
    single: Vec<Problem>,
    /// By group and cause: the problem of the first VM, and the names of the others.
    repeated: BTreeMap<(String, String), (Problem, Vec<String>)>,
}

impl ProblemList {
    pub fn add(&mut self, problem: Problem) {
        self.single.push(problem);
    }

    /// Adds a problem of one VM. Others of its group with the same `cause` are only named.
    pub fn of_vm(&mut self, group: &Group, vm: &Vm, cause: &str, make: impl FnOnce() -> Problem) {
        self.of_guest(&group.name, &vm.name, cause, make);
    }

    /// Like `of_vm`, for a guest that the file does not name.
    pub fn of_guest(
        &mut self,
        group: &str,
        name: &str,
        cause: &str,
        make: impl FnOnce() -> Problem,
    ) {
        self.repeated
            .entry((group.to_owned(), cause.to_owned()))
            .and_modify(|(_, others)| others.push(name.to_owned()))
            .or_insert_with(|| (make(), Vec::new()));
    }

    fn finish(self) -> Vec<Problem> {
        let mut all = self.single;
        for (mut problem, others) in self.repeated.into_values() {
            if !others.is_empty() {
                problem.notes.push(format!("likewise {}", list(others)));
            }
            all.push(problem);
        }
        all.sort_by(|a, b| {
            (a.input, a.line, &a.path, &a.message).cmp(&(b.input, b.line, &b.path, &b.message))
        });
        // Groups that inherit one bad value from `defaults` each find it.
        all.dedup_by(|a, b| (&a.path, &a.message) == (&b.path, &b.message));
        all
    }
}

pub fn problem_at(place: &Span, failure: &pb::Failure) -> Problem {
    place.problem(&failure.message).because(failure.reason()).hint(&failure.hint)
}

/// Reports a name or number from an inventory that does not parse.
pub fn from_inventory<T>(parsed: Result<T, impl Display>) -> Result<T, Problem> {
    parsed.map_err(|error| {
        Span::default().problem(format!("a node reported something unusable: {error}"))
    })
}

pub fn no_quorum(who: &str) -> Problem {
    Span::default()
        .problem(format!("{who} has no quorum, so Proxmox would refuse every change"))
        .because(pb::Reason::NoQuorum)
        .hint("see `pvecm status`, and apply again once enough nodes are back")
}
