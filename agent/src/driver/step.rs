//! The steps, and the road each kind of guest takes through them.
//!
//! ```text
//! base     Fetch ─ Import ─────────── Template
//! replica  Clone ─ Migrate ┄┄┄┄┄┄┄┄┄┄ Template                      ┄ another node may take over
//! preset   Clone ─ Configure ─ Grow ─ Template
//! VM       Clone ┄ Snippets ─ Configure ─ Record ─ Grow ─ Start ─ Ready ─ Pool ─ Ha
//! scratch  Clone ┄ Configure
//!
//! update   Snippets ─ Configure ─ Record ─ Grow ─ Shutdown ─ Start ─ Ready ─ Discard ─ Record ─ Pool ─ Ha
//! replace  Shutdown ─ DeleteSnapshots ─ Restore ─ Detach ─ Move ─ Fit ─ as update
//! revert   Shutdown ─ DeleteSnapshots ─ Restore ─ as update
//! power    Shutdown ─ Start ─ Ready ─ Discard ─ Record
//! adopt    Mark ─ Record
//! release  Unmark
//! delete   LeaveHa ─ Stop ─ Destroy
//! ```

use drover_proto::pb::errand::Kind;
use serde::{Deserialize, Serialize};

use super::Order;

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
}

impl Step {
    pub(super) const DELETE: [Self; 3] = [Self::LeaveHa, Self::Stop, Self::Destroy];

    pub(super) fn road(order: &Order) -> Vec<Self> {
        let Order { recipe, settings, errand, .. } = order;
        let (kind, imports) = (errand.kind(), recipe.from_image().is_some());
        let (builds, replaces) = (kind == Kind::Build, kind == Kind::Replace);
        let swaps = replaces || kind == Kind::Revert;
        let configures = (!recipe.template || recipe.settings.is_some())
            && (builds || swaps || kind == Kind::Update);
        let runs =
            if builds { recipe.start && !order.is_disposable() } else { kind != Kind::Adopt };
        let steps = [
            (Self::Mark, kind == Kind::Adopt),
            (Self::Fetch, builds && imports),
            (Self::Import, builds && imports),
            (Self::Clone, builds && !imports),
            (Self::Migrate, builds && recipe.from_template().is_some_and(|origin| origin.migrate)),
            (Self::Shutdown, swaps),
            (Self::DeleteSnapshots, swaps),
            (Self::Restore, swaps),
            (Self::Detach, replaces),
            (Self::Move, replaces),
            (Self::Fit, replaces),
            (Self::Snippets, configures && recipe.snippets().next().is_some()),
            (Self::Configure, configures),
            (Self::Record, configures),
            (
                Self::Grow,
                configures && (settings.disk_bytes.is_some() || !settings.data_disks.is_empty()),
            ),
            (Self::Template, recipe.template),
            // Settings go in first, so that one which Proxmox refuses costs no downtime.
            (Self::Shutdown, runs && !builds),
            (Self::Start, runs),
            (Self::Ready, runs),
            (Self::Discard, runs && !builds),
            (Self::Record, !builds),
            (Self::Pool, configures && settings.pool.is_some()),
            (Self::LeaveHa, configures && errand.remove.as_ref().is_some_and(|remove| remove.ha)),
            (Self::Ha, configures && settings.ha),
        ];
        steps.into_iter().filter_map(|(step, taken)| taken.then_some(step)).collect()
    }

    /// It brings a guest into being, and passes through a state in which nothing says whose that is.
    pub(super) fn makes_guest(self) -> bool {
        matches!(self, Self::Import | Self::Clone)
    }

    /// It may take long, and Proxmox undoes it when interrupted.
    pub(super) fn can_be_cancelled(self) -> bool {
        self.makes_guest() || self == Self::Migrate
    }

    /// Debug builds stop dead here when `DROVER_CRASH_AT` says `STEP:before` or `STEP:after`, for a test to kill.
    /// `STEP:before#2` means the second time. Whatever it says, each boundary passed is logged.
    pub(super) fn boundary(self, side: &str) {
        static PASSED: std::sync::Mutex<Vec<String>> = std::sync::Mutex::new(Vec::new());
        let wanted = std::env::var("DROVER_CRASH_AT").ok().filter(|_| cfg!(debug_assertions));
        let Some(wanted) = wanted else { return };
        let (here, mut passed) = (format!("{self}:{side}"), crate::lock(&PASSED));
        tracing::info!("boundary {here}");
        passed.push(here.clone());
        let times = passed.iter().filter(|point| **point == here).count();
        if wanted == here || wanted == format!("{here}#{times}") {
            _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGSTOP);
        }
    }
}
