//! The vocabulary of the whole server: ids, messages, records and the shared state. It holds only what
//! lies below every job, so a file still names each sibling that it depends on.

pub use drover_proto::pb::{self, Failure, Goal, Reason};
pub use drover_proto::{ClusterName, FleetName, GroupName, ImageKey, NodeId, Size, Uid, now_ms};
pub use tonic::{Result, Status};

pub use super::pki::random;
pub use super::state::{Coordinator, State, WriteGuard, internal, or_log};
pub use crate::plan::Inventories;
pub use crate::store::{
    Change, EndState, FleetRecord, GroupKey, GuestRecord, ImageRecord, ImageSource, Lifecycle,
    NodeRecord, OperatorRecord, QueuedChange, Records, Role, Scope, VmRole, Work,
};
