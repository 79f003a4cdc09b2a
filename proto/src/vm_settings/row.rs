//! The columns of the table of settings.

use super::value::Shape;
use crate::Version;

#[derive(Clone, Copy)]
pub struct Setting {
    pub name: &'static str,
    pub effect: Effect,
    pub shape: Shape,
    /// For the JSON Schema.
    pub help: &'static str,
    pub level: Level,
    /// What Proxmox assumes when a config lacks the option, so that its absence is no drift.
    pub qm_default: Option<&'static str>,
    /// The first release whose agent knows it. An older one would skip it without a word.
    pub since: Version,
}

/// What a new value does to a VM that exists. The planner may find that a change takes less, as when
/// the VM is stopped or can hot-plug it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It only guides the plan, and is not recorded with the VM.
    None,
    /// Only drover's record of the VM changes.
    Amend,
    Live,
    Restart,
    /// It goes into the system disks, so only new ones can have it.
    Replace,
    /// A VM cannot change it.
    Refused,
}

/// Where a key may be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Anywhere,
    /// In a group or `defaults`.
    Group,
    /// In an entry of `overrides`.
    Override,
}

pub(super) const fn row(
    name: &'static str,
    effect: Effect,
    shape: Shape,
    help: &'static str,
) -> Setting {
    Setting {
        name,
        effect,
        shape,
        help,
        level: Level::Anywhere,
        qm_default: None,
        since: Version::FIRST,
    }
}

impl Setting {
    pub const fn only_in(self, level: Level) -> Self {
        Self { level, ..self }
    }

    pub const fn qm_default(self, value: &'static str) -> Self {
        Self { qm_default: Some(value), ..self }
    }

    pub const fn since(self, major: u32, minor: u32) -> Self {
        Self { since: Version::new(major, minor, 0), ..self }
    }
}
