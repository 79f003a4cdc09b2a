//! Turns a VM of the file into its guest spec (`pb::Recipe`), which tells an agent what to build,
//! and into its reservation. A guest spec holds only what differs from the VM's source.

mod delivery;
mod nics;
mod readiness;
mod reservation;
mod settings;

pub use delivery::{check_delivery, is_for_cloudbase, is_windows, snippet_part};
pub use nics::{AllGateways, ip_config, set_macs};
pub use readiness::{Readiness, has_guest_agent, probes_unknown_address, readiness, seconds};
pub use reservation::{add_disks, reservation_of, reserve_disks};
pub use settings::*;
