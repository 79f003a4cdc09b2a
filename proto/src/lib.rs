//! The wire protocol, and the value types that the coordinator and the agent share.

pub mod sparse;
pub mod vm_settings;

/// Certificates, the identities in them, and connecting with them.
mod auth {
    pub mod certificate;
    pub mod credentials;
    pub mod identity;
    pub mod renewal;
}

/// What both programs need of the machine they run on: files, logs, man pages and systemd.
mod process {
    pub mod commented;
    pub mod files;
    pub mod logging;
    pub mod manual;
    pub mod secret_files;
    pub mod service;
    pub mod units;
}

/// Proxmox's rules that both the planner and the agent apply.
mod proxmox {
    pub mod firewall;
    pub mod hotplug;
    pub mod options;
    pub mod tuning;
    pub mod volume_names;
}

/// Values that are checked once, on arrival.
mod types {
    pub mod names;
    pub mod size;
    pub mod version;
    pub mod vmid;
    pub mod web_url;
}

/// Types and methods that give the protobuf messages their meaning.
mod wire {
    pub mod allow_kinds;
    pub mod condition;
    mod erase_consent;
    mod messages;
    mod stable_names;
}

pub use auth::certificate::{BACKDATED_MS, Certificate, NewKey, is_near_its_end, new_key_pair};
pub use auth::credentials::{Credentials, MAX_MESSAGE_BYTES, SERVER_NAME};
pub use auth::identity::{Identity, NodeId};
pub use auth::renewal;
pub use process::secret_files::SecretFiles;
pub use process::{commented, files, logging, manual, service, units};
pub use proxmox::volume_names::is_snapshot_file;
pub use proxmox::{firewall, hotplug, options, tuning};
pub use types::names::*;
pub use types::size::{BadSize, Size};
pub use types::version::Version;
pub use types::vmid::{BadVmid, Vmid, VmidRange};
pub use types::web_url::{self, WebUrl};
pub use wire::allow_kinds::Allow;
pub use wire::condition::Condition;

/// The generated messages and services of package `drover.v1`.
#[allow(clippy::all, clippy::unwrap_used)]
pub mod pb {
    tonic::include_proto!("drover.v1");
}

/// Milliseconds since the Unix epoch, as the protocol carries times.
pub fn now_ms() -> i64 {
    unix_ms(std::time::SystemTime::now())
}

pub fn unix_ms(time: std::time::SystemTime) -> i64 {
    let since = time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    i64::try_from(since.as_millis()).unwrap_or(i64::MAX)
}
