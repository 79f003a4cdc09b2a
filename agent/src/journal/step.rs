//! The steps that a driver takes. Their names are stored in the journal, reported, and printed in JSON.

use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Step {
    Fetch,
    Import,
    Clone,
    Migrate,
    Template,
    Snippets,
    Configure,
    Grow,
    Start,
    Ready,
    Pool,
    Ha,
    Shutdown,
    Restore,
    Detach,
    Move,
    Fit,
    Discard,
    Mark,
    Unmark,
    LeaveHa,
    Stop,
    Destroy,
    Record,
    DeleteSnapshots,
    Claim,
    MoveDisk,
    MoveVm,
    HaRules,
    CloudInit,
    Firewall,
    Replicate,
    Bake,
    Export,
}

impl Step {
    pub(crate) fn creates_guest(self) -> bool {
        matches!(self, Self::Import | Self::Clone)
    }

    /// The others are the agent's own work.
    pub(crate) fn is_done_by_commands(self) -> bool {
        use Step::{Bake, Claim, Export, Fetch, Firewall, Ready, Snippets};
        !matches!(self, Fetch | Snippets | Ready | Claim | Firewall | Bake | Export)
    }

    /// For a while its guest's config is only a lock, with nothing that says who owns it.
    pub(crate) fn writes_stub(self) -> bool {
        self.creates_guest() || self == Self::Destroy
    }

    /// It may take long, and Proxmox undoes it when interrupted.
    pub(crate) fn can_be_cancelled(self) -> bool {
        self.creates_guest()
            || matches!(self, Self::Migrate | Self::MoveVm | Self::MoveDisk | Self::Replicate)
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_names_are_a_stored_format() {
        let names = "fetch import clone migrate template snippets configure grow start ready pool ha \
                     shutdown restore detach move fit discard mark unmark leave-ha stop destroy record \
                     delete-snapshots claim move-disk move-vm ha-rules cloud-init firewall replicate bake export";
        assert_eq!(Vec::from_iter(Step::iter().map(|step| step.to_string())).join(" "), names);
        for (step, name) in Step::iter().zip(names.split(' ')) {
            assert_eq!(serde_json::to_value(step).unwrap(), name);
            assert_eq!(serde_json::from_value::<Step>(name.into()).unwrap(), step);
        }
    }
}
