//! What an operator must agree to. The action names it, and the order carries the list of volumes.

use std::collections::BTreeSet;

use drover_proto::{Allow, pb};

use crate::fleet::Rollout;
use crate::plan::model::join;
use crate::store::{QueuedChange, VmVersion};

/// What happens to a VM whose snapshots block a replace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Snapshots {
    SkipVm,
    Delete,
}

impl Snapshots {
    pub fn deleted_if(allowed: bool) -> Self {
        if allowed { Self::Delete } else { Self::SkipVm }
    }
}

pub enum Refusal {
    /// The whole command is refused.
    All(pb::Failure),
    /// Only this VM is refused; the others go ahead.
    Alone(pb::Failure),
}

impl From<pb::Failure> for Refusal {
    fn from(failure: pb::Failure) -> Self {
        Self::All(failure)
    }
}

impl Refusal {
    pub(crate) fn into_failure(self) -> pb::Failure {
        let (Self::All(failure) | Self::Alone(failure)) = self;
        failure
    }
}

#[derive(Default)]
pub struct Consent {
    /// The volumes and snapshots that the agent may erase.
    pub erases: pb::Consent,
    pub needs: BTreeSet<Allow>,
}

impl Consent {
    pub fn require_if(&mut self, needed: bool, allow: Allow) {
        self.needs.extend(needed.then_some(allow));
    }

    /// Writes it into the action, and into `why` too, which is all that a CLI of release 0.2 prints.
    /// A delete's `why` is part of a saved plan's digest, so the wording is fixed.
    pub fn announce(&self, action: &mut pb::Action) {
        let pb::Consent { volumes, snapshots, .. } = &self.erases;
        let snapshots = snapshots.iter().map(|it| format!("deletes snapshot {}", it.name));
        let clauses = snapshots.chain(volumes.iter().map(|volume| format!("erases {volume}")));
        let said = Some(std::mem::take(&mut action.why)).filter(|why| !why.is_empty());
        action.why = join(said.into_iter().chain(clauses), "; ");
        action.erases.clone_from(volumes);
        action.needs = Allow::names(self.needs.iter().copied());
    }

    /// The change that carries this consent while it waits for its turn in a rollout.
    pub fn queue(
        &self,
        version: VmVersion,
        errand: pb::Errand,
        rollout: Rollout,
    ) -> Box<QueuedChange> {
        Box::new(QueuedChange::new(version, errand, Some(self.erases.clone()), rollout))
    }
}

/// A `Consent` as the library exports it.
#[derive(Default)]
pub struct Erasure {
    pub consent: pb::Consent,
    /// As `--allow` takes them.
    pub needs: Vec<&'static str>,
}

impl Erasure {
    /// Adds it to what the action already needs.
    pub fn announce(&self, action: &mut pb::Action) {
        let mut needs = Allow::granted(&action.needs);
        needs.extend(self.needs.iter().filter_map(|name| name.parse::<Allow>().ok()));
        Consent { erases: self.consent.clone(), needs }.announce(action);
    }
}
