//! What an action erases, and which consents (`--allow`) that takes.
//!
//! `volumes` names a guest's volumes. `by_delete`, `by_operation` and `by_retry` choose those that go,
//! and return a `Consent`. `update/consent.rs` adds what a restart or a replace itself needs.

mod by_delete;
mod by_operation;
mod by_retry;
mod consent;
mod old_agent;
mod protection;
mod volumes;

pub use by_delete::{delete_action, delete_now, plan_delete, volumes_of};
pub use by_operation::PlannedOperation;
pub use by_retry::{retry_erasure, retry_may_erase};
pub use consent::{Consent, Erasure, Refusal, Snapshots};
pub use old_agent::owner_of;
pub use protection::{protected, protection_of};
pub use volumes::{ObservedGuest, check_old_agent_power};
