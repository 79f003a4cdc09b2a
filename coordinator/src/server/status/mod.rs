//! The records as operators see them: `status`, `watch`, `logs` and `explain`.

mod activity;
mod describe;
mod logs;
mod snapshot;

pub use activity::Activity;
pub use describe::{phase, vm_status};
pub use logs::{explain, logs};
pub use snapshot::{snapshot, watch};
