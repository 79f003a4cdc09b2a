//! Proxmox's guest numbers.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Vmid(u32);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadVmid {
    #[error("`{0}` is not a VMID; use a whole number from 100 to 999999999")]
    Number(String),
    #[error("`{0}` is not a range of VMIDs; write the lower end first, as in 700-799")]
    Range(String),
}

impl Vmid {
    pub const MIN: Self = Self(100);
    pub const MAX: Self = Self(999_999_999);

    pub fn get(self) -> u32 {
        self.0
    }

    pub fn checked_add(self, offset: u32) -> Option<Self> {
        self.0.checked_add(offset)?.try_into().ok()
    }
}

impl TryFrom<u32> for Vmid {
    type Error = BadVmid;

    fn try_from(number: u32) -> Result<Self, BadVmid> {
        let valid = (Self::MIN.0..=Self::MAX.0).contains(&number);
        valid.then_some(Self(number)).ok_or_else(|| BadVmid::Number(number.to_string()))
    }
}

impl From<Vmid> for u32 {
    fn from(vmid: Vmid) -> Self {
        vmid.0
    }
}

impl FromStr for Vmid {
    type Err = BadVmid;

    fn from_str(text: &str) -> Result<Self, BadVmid> {
        text.parse::<u32>().map_err(|_| BadVmid::Number(text.to_owned()))?.try_into()
    }
}

impl fmt::Display for Vmid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct VmidRange {
    first: Vmid,
    last: Vmid,
}

impl VmidRange {
    /// Where bases and replicas go unless the coordinator is told otherwise.
    pub const BASES: Self = Self { first: Vmid(90_000), last: Vmid(99_999) };

    pub fn new(first: Vmid, last: Vmid) -> Option<Self> {
        (first <= last).then_some(Self { first, last })
    }

    pub fn first(self) -> Vmid {
        self.first
    }

    pub fn last(self) -> Vmid {
        self.last
    }

    pub fn contains(self, vmid: Vmid) -> bool {
        (self.first..=self.last).contains(&vmid)
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = Vmid> + Clone + use<> {
        (self.first.0..=self.last.0).map(Vmid)
    }
}

impl FromStr for VmidRange {
    type Err = BadVmid;

    fn from_str(text: &str) -> Result<Self, BadVmid> {
        let bad = || BadVmid::Range(text.to_owned());
        let (first, last) = text.split_once('-').ok_or_else(bad)?;
        Self::new(first.trim().parse()?, last.trim().parse()?).ok_or_else(bad)
    }
}

impl TryFrom<String> for VmidRange {
    type Error = BadVmid;

    fn try_from(text: String) -> Result<Self, BadVmid> {
        text.parse()
    }
}

impl From<VmidRange> for String {
    fn from(range: VmidRange) -> Self {
        range.to_string()
    }
}

impl fmt::Display for VmidRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_proxmox_s_numbers_are_vmids() {
        assert_eq!("100".parse(), Ok(Vmid::MIN));
        assert_eq!("999999999".parse(), Ok(Vmid::MAX));
        for bad in ["99", "1000000000", "-1", "1e3", ""] {
            assert_eq!(bad.parse::<Vmid>(), Err(BadVmid::Number(bad.into())));
        }
        assert_eq!(Vmid::MAX.checked_add(1), None);
    }

    #[test]
    fn a_range_includes_both_ends() {
        let range: VmidRange = "700 - 702".parse().unwrap();
        assert_eq!(range.iter().map(Vmid::get).collect::<Vec<_>>(), [700, 701, 702]);
        assert_eq!("702-700".parse::<VmidRange>(), Err(BadVmid::Range("702-700".into())));
    }
}
