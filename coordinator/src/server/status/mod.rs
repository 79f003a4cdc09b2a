//! The records as operators see them: `status`, `watch`, `logs` and `explain`.

mod activity;
mod describe;
mod hints;
mod logs;
mod quotas;
mod snapshot;

pub use activity::Activity;
pub use describe::{phase, vm_status};
pub use logs::{explain, logs};
pub use quotas::quotas;
pub use snapshot::{snapshot, watch};
