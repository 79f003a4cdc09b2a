//! Collects errors and warnings, one per cause however many VMs it hits.

use std::collections::BTreeMap;

use drover_proto::pb;

use super::words::list;

#[derive(Default)]
pub struct Problems {
    pub errors: Findings,
    pub warnings: Findings,
}

impl Problems {
    /// The warnings, unless there are errors.
    pub fn finish(self) -> Result<Vec<pb::Problem>, Vec<pb::Problem>> {
        let errors = self.errors.finish();
        if errors.is_empty() { Ok(self.warnings.finish()) } else { Err(errors) }
    }
}

#[derive(Default)]
pub struct Findings {
    single: Vec<pb::Problem>,
    /// By group and cause: the problem of the first VM, and the names of the others.
    repeated: BTreeMap<(String, String), (pb::Problem, Vec<String>)>,
}

impl Findings {
    pub fn add(&mut self, problem: pb::Problem) {
        self.single.push(problem);
    }

    /// A problem of one VM, which others of its group may have too.
    pub fn of_vm(
        &mut self,
        group: &str,
        vm: &str,
        cause: &str,
        problem: impl FnOnce() -> pb::Problem,
    ) {
        self.repeated
            .entry((group.to_owned(), cause.to_owned()))
            .and_modify(|(_, others)| others.push(vm.to_owned()))
            .or_insert_with(|| (problem(), Vec::new()));
    }

    fn finish(self) -> Vec<pb::Problem> {
        let mut all = self.single;
        for (mut problem, others) in self.repeated.into_values() {
            if !others.is_empty() {
                problem.notes.push(format!("likewise {}", list(others)));
            }
            all.push(problem);
        }
        all.sort_by(|a, b| (a.line, &a.path, &a.message).cmp(&(b.line, &b.path, &b.message)));
        // Groups that inherit one bad value from `defaults` each find it.
        all.dedup_by(|a, b| (&a.path, &a.message) == (&b.path, &b.message));
        all
    }
}
