//! The kinds of disruption that an action needs and `--allow` grants.

use std::collections::BTreeSet;

use strum::{Display, EnumString, IntoStaticStr};

use crate::pb;

/// Ordered from the mildest, as plans list them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString, IntoStaticStr,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Allow {
    Restart,
    Replace,
    Delete,
    /// Erasing a `keep` disk, or taking its `keep` away.
    DeleteData,
    DeleteSnapshots,
    /// No action needs it. The work of a command that grants it runs no hook.
    SkipHooks,
}

impl Allow {
    /// Every consent that an action may need. A caller that grants them all still has its hooks run.
    pub const ALL: &[Self] =
        &[Self::Restart, Self::Replace, Self::Delete, Self::DeleteData, Self::DeleteSnapshots];

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// What a request's `allow` grants. A name that this release does not know grants nothing.
    pub fn granted(names: &[String]) -> BTreeSet<Self> {
        names.iter().filter_map(|name| name.parse().ok()).collect()
    }

    /// For `allow` and `needs` on the wire: mildest first, each once.
    pub fn names(set: impl IntoIterator<Item = Self>) -> Vec<String> {
        BTreeSet::from_iter(set).iter().map(Self::to_string).collect()
    }
}

impl pb::Action {
    pub fn requires(&self, consent: Allow) -> bool {
        self.needs.iter().any(|need| need == consent.name())
    }

    /// False also if it needs a consent that this release does not know.
    pub fn is_covered_by(&self, granted: &BTreeSet<Allow>) -> bool {
        self.needs.iter().all(|need| need.parse().is_ok_and(|need| granted.contains(&need)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_listed_mildest_first() {
        let names = Allow::names(Allow::ALL.iter().rev().chain(Allow::ALL).copied());
        assert_eq!(names, ["restart", "replace", "delete", "delete-data", "delete-snapshots"]);
    }

    #[test]
    fn an_unknown_need_is_never_covered() {
        let action = |need: &str| pb::Action { needs: vec![need.into()], ..Default::default() };
        let granted = Allow::granted(&["delete".into(), "explode".into()]);
        assert!(action("delete").is_covered_by(&granted));
        assert!(!action("delete-data").is_covered_by(&granted));
        assert!(!action("explode").is_covered_by(&granted));
    }
}
