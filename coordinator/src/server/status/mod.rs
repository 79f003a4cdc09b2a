//! The records as operators see them: `status`, `watch`, `logs` and `explain`.

mod activity;
mod describe;
mod logs;
mod phase;
mod snapshot;
mod watch;

pub use activity::Activity;
pub use logs::{explain, logs};
pub use phase::phase;
pub use snapshot::snapshot;
pub use watch::watch;
