//! `coordinator.toml`, in the coordinator's folder.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;

use serde::Deserialize;

use super::pki::Lifetimes;
use crate::{images, plan};

pub const FILE: &str = "coordinator.toml";

#[derive(Clone, Deserialize)]
#[cfg_attr(test, derive(Debug))]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: SocketAddr,
    /// Where others reach it; join tokens carry these.
    pub addresses: Vec<String>,
    /// How long an agent may take to answer. The default outlasts its wait for a hung storage.
    pub answer_seconds: NonZeroU16,
    /// `sqlite` or a URL, which may hold a password.
    pub store: Option<String>,
    /// Events and history older than this are dropped.
    pub retention_days: Option<NonZeroU16>,
    pub placement: plan::Policy,
    pub images: images::Settings,
    pub certificates: Lifetimes,
    pub metrics: super::monitor::Settings,
}

impl Default for Settings {
    fn default() -> Self {
        let (addresses, placement, images, certificates) = Default::default();
        Self {
            listen: (Ipv4Addr::UNSPECIFIED, 7443).into(),
            addresses,
            answer_seconds: NonZeroU16::MIN.saturating_add(89),
            store: None,
            retention_days: None,
            placement,
            images,
            certificates,
            metrics: Default::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_commented_file_has_every_setting_at_its_default() {
        let text = include_str!("../../../packaging/config/coordinator.toml");
        let faults = drover_proto::commented::faults::<super::Settings>(text).unwrap();
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
}
