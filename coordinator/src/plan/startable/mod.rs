//! What Proxmox would store and then fail to start, or refuse only after the clone.
//!
//! Each check mirrors one in Proxmox's start path or in QEMU. `memory` and `devices` hold on any
//! node, `host` needs the node's facts, and `schema` leaves the verdict to the node's own `qm`.

mod devices;
mod host;
mod memory;
mod next_config;
mod schema;

pub use host::{missing_media, on_node};
pub use next_config::{Finding, NextConfig};
pub use schema::{options_to_try, refused_on};

use super::model::Problems;

/// Reports what `counts` of all that keeps a VM from starting on any node.
pub fn check(config: &NextConfig, counts: impl Fn(&Finding) -> bool, problems: &mut Problems) {
    if !config.is_known() {
        return;
    }
    let errors = memory::check(config).into_iter().chain(devices::check(config));
    errors.filter(&counts).for_each(|it| problems.errors.add(it.problem()));
    devices::unseen_display(config)
        .filter(&counts)
        .into_iter()
        .for_each(|it| problems.warnings.add(it.problem()));
}
