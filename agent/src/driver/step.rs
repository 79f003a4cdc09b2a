//! The steps, and the road each kind of guest takes through them.
//!
//! ```text
//! base     Fetch ─ Import ─────────── Template
//! replica  Clone ─ Migrate ┄┄┄┄┄┄┄┄┄┄ Template                      ┄ another node may take over
//! VM       Clone ┄ Snippets ─ Configure ─ Grow ─ Start ─ Ready ─ Pool ─ Ha
//! delete   LeaveHa ─ Stop ─ Destroy
//! ```

use drover_proto::pb;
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
    LeaveHa,
    Stop,
    Destroy,
}

impl Step {
    pub(super) const DELETE: [Self; 3] = [Self::LeaveHa, Self::Stop, Self::Destroy];

    pub(super) fn road(recipe: &pb::Recipe) -> Vec<Self> {
        let settings = recipe.settings.clone().unwrap_or_default();
        let (imports, vm) = (recipe.from_image().is_some(), !recipe.template);
        let steps = [
            (Self::Fetch, imports),
            (Self::Import, imports),
            (Self::Clone, !imports),
            (Self::Migrate, recipe.from_template().is_some_and(|origin| origin.migrate)),
            (Self::Template, !vm),
            (Self::Snippets, vm && recipe.snippets().next().is_some()),
            (Self::Configure, vm),
            (Self::Grow, vm && settings.disk_bytes.is_some()),
            (Self::Start, vm && recipe.start),
            (Self::Ready, vm && recipe.start),
            (Self::Pool, vm && settings.pool.is_some()),
            (Self::Ha, vm && settings.ha),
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
