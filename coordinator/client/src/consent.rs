//! What an operator must allow before a disruptive action is taken.

use std::collections::BTreeSet;

use drover_proto::{Allow, pb};

/// A set of consents, mildest first.
pub type Consents = BTreeSet<Consent>;

/// A consent that an action needs, or that a caller gives.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Consent {
    /// One that `--allow` takes.
    Known(Allow),
    /// One that only a newer coordinator knows. It is needed like any other.
    Unknown(String),
}

impl Consent {
    /// Every consent that one of these actions needs.
    pub fn needed_by(actions: &[pb::Action]) -> Consents {
        let parse = |name: &String| name.parse().map_or(Self::Unknown(name.clone()), Self::Known);
        actions.iter().flat_map(|action| &action.needs).map(parse).collect()
    }

    /// Their names in `--allow` and in the protocol, mildest first.
    pub fn names(consents: &Consents) -> Vec<String> {
        let names = consents.iter().map(|consent| match consent {
            Self::Known(allow) => allow.to_string(),
            Self::Unknown(name) => name.clone(),
        });
        names.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consent_of_a_newer_coordinator_is_still_needed() {
        let needs = ["migrate", "delete", "restart"].map(String::from).into();
        let needs = Consent::needed_by(&[pb::Action { needs, ..Default::default() }]);
        assert!(needs.contains(&Consent::Known(Allow::Delete)));
        assert_eq!(Consent::names(&needs), ["restart", "delete", "migrate"]);
    }
}
