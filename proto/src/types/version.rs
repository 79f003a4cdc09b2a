//! Which releases work together.

use std::fmt;

use tonic::metadata::{MetadataMap, MetadataValue};

use crate::pb;

/// Carries the coordinator's version in its answer to `Attach`.
const HEADER: &str = "drover-version";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    major: u32,
    minor: u32,
    patch: u32,
}

impl Version {
    /// The only release that does not always send its version.
    pub const FIRST: Self = Self::new(0, 1, 0);
    /// The first release that works with every later one.
    const FIRST_STABLE: Self = Self::new(0, 2, 0);
    /// The first whose agent moves and restarts VMs, and writes HA rules. An earlier one would take either for a build.
    pub const FIRST_TO_MOVE: Self = Self::new(0, 3, 0);
    const LAST_ACCEPTED_BY_0_2: Self = Self::new(0, 3, 0);

    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    pub fn own() -> Self {
        Self::of_peer(env!("CARGO_PKG_VERSION"))
    }

    /// A peer that names no version is taken for the first release, and so trusted with the least.
    pub fn of_peer(text: &str) -> Self {
        let parse = || {
            let mut numbers = text.split(['-', '+']).next()?.split('.').map(str::parse);
            let mut next = || numbers.next()?.ok();
            Some(Self::new(next()?, next()?, next()?))
        };
        parse().unwrap_or(Self::FIRST)
    }

    pub fn of_header(headers: &MetadataMap) -> Self {
        Self::of_peer(headers.get(HEADER).and_then(|value| value.to_str().ok()).unwrap_or_default())
    }

    /// What a coordinator of this version calls itself before `peer`. Release 0.2 hangs up on one
    /// that is more than a release ahead, so it is told the latest that it accepts.
    pub fn told_to(self, peer: Self) -> Self {
        let too_far =
            self > Self::LAST_ACCEPTED_BY_0_2 && !self.is_same_release(Self::LAST_ACCEPTED_BY_0_2);
        if too_far && peer.is_same_release(Self::FIRST_STABLE) {
            Self::LAST_ACCEPTED_BY_0_2
        } else {
            self
        }
    }

    pub fn announce(headers: &mut MetadataMap) {
        Self::own().announce_to(Self::own(), headers);
    }

    pub fn announce_to(self, peer: Self, headers: &mut MetadataMap) {
        if let Ok(version) = MetadataValue::try_from(self.told_to(peer).to_string()) {
            headers.insert(HEADER, version);
        }
    }

    /// Ignores the patch number.
    pub fn is_same_release(self, other: Self) -> bool {
        (self.major, self.minor) == (other.major, other.minor)
    }

    /// All from 0.2 on do, however far apart. Release 0.1 works only with itself and 0.2.
    pub fn works_with(self, other: Self) -> bool {
        self.min(other) >= Self::FIRST_STABLE || self.max(other) < Self::LAST_ACCEPTED_BY_0_2
    }

    /// Compares `peer`, which runs this version, with the coordinator, in the same words on both ends.
    /// Unset when they are of one release.
    pub fn remark(self, peer: &str, coordinator: Self) -> Option<String> {
        let older = if self < coordinator { peer } else { "the coordinator" };
        let verdict = if self.works_with(coordinator) {
            format!("they work together; upgrade {older} to use all that is new")
        } else {
            format!("release 0.1 works with none after 0.2; upgrade {older}")
        };
        (!self.is_same_release(coordinator))
            .then(|| format!("{peer} is {self} and the coordinator is {coordinator}: {verdict}"))
    }

    /// The error says why `peer` cannot work with the coordinator.
    pub fn check(self, peer: &str, coordinator: Self) -> Result<(), String> {
        self.remark(peer, coordinator).filter(|_| !self.works_with(coordinator)).map_or(Ok(()), Err)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl pb::Inventory {
    /// An agent skips the fields it does not know, so ask before planning an order that needs a new one.
    pub fn agent_is_at_least(&self, version: Version) -> bool {
        Version::of_peer(&self.agent_version) >= version
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_work_together_from_the_second_on_whichever_is_newer() {
        for (a, b, works) in [
            ("0.1.0", "0.2.9", true),
            ("0.1.9", "0.3.0", false),
            ("0.1.0", "1.0.0", false),
            ("0.2.0", "0.2.7", true),
            ("0.2.0", "0.4.0", true),
            ("0.2.0", "7.1.0", true),
            ("0.3.0", "0.10.0-rc.1", true),
            ("1.0.0", "3.0.0", true),
        ] {
            let (a, b) = (Version::of_peer(a), Version::of_peer(b));
            assert_eq!((a.works_with(b), b.works_with(a)), (works, works), "{a} {b}");
        }
    }

    /// The check that the binaries of 0.2 make on their own side.
    fn one_release_apart(a: Version, b: Version) -> bool {
        let (old, new) = (a.min(b), a.max(b));
        match new.major - old.major {
            0 => new.minor - old.minor <= 1,
            1 => new.minor == 0,
            _ => false,
        }
    }

    #[test]
    fn every_later_coordinator_tells_release_0_2_a_version_that_it_accepts() {
        for (coordinator, told) in [
            ("0.3.0", "0.3.0"),
            ("0.3.7", "0.3.7"),
            ("0.4.0", "0.3.0"),
            ("0.19.2", "0.3.0"),
            ("1.1.0", "0.3.0"),
            ("12.0.0", "0.3.0"),
        ] {
            let coordinator = Version::of_peer(coordinator);
            let heard_by = |peer| {
                let mut headers = MetadataMap::new();
                coordinator.announce_to(peer, &mut headers);
                Version::of_header(&headers)
            };
            for old in [Version::new(0, 2, 0), Version::new(0, 2, 5)] {
                assert_eq!(old.check("the agent", coordinator), Ok(()));
                assert!(one_release_apart(old, heard_by(old)), "{coordinator}");
                assert_eq!(heard_by(old).to_string(), told);
            }
            assert_eq!(heard_by(Version::new(0, 3, 0)), coordinator);
        }
    }

    #[test]
    fn silence_or_nonsense_counts_as_the_first_release() {
        for text in ["", "soon", "1.2", "1.2.x", "99999999999.0.0"] {
            assert_eq!(Version::of_peer(text), Version::FIRST, "{text}");
        }
        let mut headers = MetadataMap::new();
        assert_eq!(Version::of_header(&headers), Version::FIRST);
        Version::announce(&mut headers);
        assert_eq!(Version::of_header(&headers).to_string(), env!("CARGO_PKG_VERSION"));
    }

    #[test]
    fn a_refusal_names_the_end_to_upgrade() {
        let (old, new) = (Version::FIRST, Version::new(0, 3, 0));
        assert!(old.check("the agent", new).unwrap_err().ends_with("upgrade the agent"));
        assert!(new.check("the agent", old).unwrap_err().ends_with("upgrade the coordinator"));
        assert_eq!(old.check("the agent", Version::new(0, 2, 0)), Ok(()));
        assert_eq!(new.remark("the agent", Version::new(0, 3, 4)), None);
    }
}
