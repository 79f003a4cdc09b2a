//! `coordinator.toml`, in the coordinator's folder.

use std::net::{Ipv4Addr, SocketAddr};

use serde::Deserialize;

use crate::{images, plan};

pub const FILE: &str = "coordinator.toml";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: SocketAddr,
    /// Where others reach it; join tokens carry these.
    pub addresses: Vec<String>,
    pub placement: plan::Policy,
    pub images: images::Settings,
}

impl Default for Settings {
    fn default() -> Self {
        let (addresses, placement, images) = Default::default();
        Self { listen: (Ipv4Addr::UNSPECIFIED, 7443).into(), addresses, placement, images }
    }
}
