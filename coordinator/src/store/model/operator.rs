//! The record of an operator, and the fleets it is limited to.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::pattern::matches;

/// Stays after a revocation, so that the list shows who once had access.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OperatorRecord {
    pub name: String,
    /// The id that all its certificates carry. Unset for the operator that `drover init` made.
    pub lineage: Option<String>,
    pub viewer: bool,
    pub scope: Scope,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quota: Option<drover_proto::pb::Quota>,
    /// When the certificate that it is last known to hold expires.
    pub expires_ms: i64,
    pub added_by: Option<String>,
    pub revoked_by: Option<String>,
}

impl OperatorRecord {
    /// Whether it may do everything, administration included.
    pub fn is_full(&self) -> bool {
        self.revoked_by.is_none()
            && !self.viewer
            && self.scope.is_unlimited()
            && self.quota.is_none()
    }
}

/// Patterns of fleet names; without any there is no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope(Vec<String>);

impl Scope {
    pub fn new(patterns: Vec<String>) -> Result<Self, String> {
        let can_match = |pattern: &&String| {
            pattern.replace(['*', '?'], "a").parse::<drover_proto::FleetName>().is_ok()
        };
        match patterns.iter().find(|pattern| !can_match(pattern)) {
            None => Ok(Self(patterns)),
            Some(bad) => Err(format!(
                "no fleet name can match `{}`; write a name, with * and ? as wildcards, as in 'ci-*'",
                bad.escape_debug()
            )),
        }
    }

    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, fleet: &str) -> bool {
        self.is_unlimited() || self.0.iter().any(|pattern| matches(pattern, fleet))
    }

    pub fn patterns(&self) -> &[String] {
        &self.0
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_covers_whole_names_and_a_bad_pattern_lifts_no_limit() {
        let scope = Scope::new(vec!["ci-*".into(), "lab".into()]).unwrap();
        assert!(["ci-", "ci-7", "lab"].iter().all(|fleet| scope.covers(fleet)));
        assert!(!["", "ci", "my-ci-7", "lab2", "LAB"].iter().any(|fleet| scope.covers(fleet)));
        for bad in ["", " ", "ci/*", "'ci-*'", "[a-z]"] {
            assert!(Scope::new(vec![bad.into()]).is_err(), "{bad}");
        }
    }
}
