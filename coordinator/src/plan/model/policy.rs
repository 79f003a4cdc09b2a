//! How full a node may get: the `[placement]` table of the coordinator's settings.

use std::collections::BTreeMap;

use drover_proto::{NodeId, Size, VmidRange};
use serde::{Deserialize, Deserializer, de};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Memory left to the host itself.
    #[serde(deserialize_with = "size")]
    pub memory_reserve: Size,
    pub memory_overcommit: Ratio,
    /// vCPUs per core.
    pub cpu_overcommit: Ratio,
    pub thin_overcommit: Ratio,
    /// How many guests may share one device through mediated devices.
    pub mdevs_per_device: u32,
    pub base_vmids: VmidRange,
    /// How many VMs may move at once from or to one node.
    pub moves_per_node: std::num::NonZeroU16,
    /// By `NODE` or `CLUSTER/NODE`.
    pub nodes: BTreeMap<String, NodePolicy>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            memory_reserve: Size::from_gib(2),
            memory_overcommit: Ratio::percent(100),
            cpu_overcommit: Ratio::percent(800),
            thin_overcommit: Ratio::percent(200),
            mdevs_per_device: 1,
            base_vmids: VmidRange::BASES,
            moves_per_node: std::num::NonZeroU16::MIN.saturating_add(1),
            nodes: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodePolicy {
    #[serde(deserialize_with = "some_size")]
    pub memory_reserve: Option<Size>,
    pub memory_overcommit: Option<Ratio>,
    pub cpu_overcommit: Option<Ratio>,
    pub thin_overcommit: Option<Ratio>,
    pub mdevs_per_device: Option<u32>,
}

/// The settings in force on one node.
pub struct Limits {
    pub memory_reserve: Size,
    pub memory: Ratio,
    pub cpu: Ratio,
    pub thin: Ratio,
    pub mdevs: u32,
}

impl Policy {
    pub(crate) fn limits_on(&self, node: &NodeId) -> Limits {
        let own = [self.nodes.get(&node.to_string()), self.nodes.get(node.name.as_str())];
        let own = || own.into_iter().flatten();
        Limits {
            memory_reserve: own().find_map(|n| n.memory_reserve).unwrap_or(self.memory_reserve),
            memory: own().find_map(|n| n.memory_overcommit).unwrap_or(self.memory_overcommit),
            cpu: own().find_map(|n| n.cpu_overcommit).unwrap_or(self.cpu_overcommit),
            thin: own().find_map(|n| n.thin_overcommit).unwrap_or(self.thin_overcommit),
            mdevs: own().find_map(|n| n.mdevs_per_device).unwrap_or(self.mdevs_per_device).max(1),
        }
    }
}

/// A factor, kept in hundredths so that capacities are whole numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Ratio(u32);

impl Ratio {
    pub const fn percent(percent: u32) -> Self {
        Self(percent)
    }

    pub(crate) fn of(self, amount: u64) -> u64 {
        u64::try_from(u128::from(amount) * u128::from(self.0) / 100).unwrap_or(u64::MAX)
    }
}

impl TryFrom<f64> for Ratio {
    type Error = String;

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "range is checked")]
    fn try_from(factor: f64) -> Result<Self, String> {
        if (0.01..=1000.0).contains(&factor) {
            Ok(Self((factor * 100.0).round() as u32))
        } else {
            Err(format!("`{factor}` is not a ratio; use 0.01 to 1000, where 1 is no overcommit"))
        }
    }
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Size, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a size such as \"4G\", or a number of MiB")]
    enum Written {
        Mib(u64),
        Text(String),
    }
    match Written::deserialize(deserializer)? {
        Written::Mib(mib) => Ok(Size::from_mib(mib)),
        Written::Text(text) => Size::parse(&text, Size::MIB).map_err(de::Error::custom),
    }
}

fn some_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Size>, D::Error> {
    size(deserializer).map(Some)
}
