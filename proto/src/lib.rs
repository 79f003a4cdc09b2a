//! The wire protocol, and the value types that the coordinator and the agent share.

mod allow;
mod certificate;
pub mod commented;
mod condition;
mod credentials;
pub mod files;
mod identity;
pub mod logging;
pub mod manual;
mod messages;
mod names;
pub mod options;
pub mod renewal;
mod secrets;
pub mod service;
mod size;
pub mod sparse;
mod stable_names;
pub mod units;
mod version;
mod vmid;
mod volume_names;
mod volumes;
pub mod web_url;

pub use allow::Allow;
pub use certificate::{BACKDATED_MS, Certificate, NewKey, is_near_its_end, new_key_pair};
pub use condition::Condition;
pub use credentials::{Credentials, MAX_MESSAGE_BYTES, SERVER_NAME};
pub use identity::{Identity, NodeId};
pub use names::{
    BadName, ClusterName, FleetName, GroupName, ImageKey, NodeName, StorageId, Uid, VmName,
};
pub use secrets::SecretFiles;
pub use size::{BadSize, Size};
pub use version::Version;
pub use vmid::{BadVmid, Vmid, VmidRange};
pub use volume_names::is_snapshot_file;
pub use web_url::WebUrl;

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
