//! What all parts of a leading coordinator share.

mod agent_link;
mod coordinator;
mod locked;

pub use agent_link::{AgentLink, Outbox};
pub use coordinator::Coordinator;
pub use locked::{ImageFetch, State, WriteGuard, internal, or_log};
