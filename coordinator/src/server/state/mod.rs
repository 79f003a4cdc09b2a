//! What all parts of a leading coordinator share.

mod agent_link;
mod changed;
mod coordinator;
mod hook_task;
mod locked;
mod open_commands;

pub use agent_link::{AgentLink, Outbox};
pub use coordinator::Coordinator;
pub use hook_task::HookTask;
pub use locked::{ImageFetch, State, WriteGuard, internal, or_log};
pub use open_commands::{count, ended};
