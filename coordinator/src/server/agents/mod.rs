//! Asking the connected agents for something, and which of their releases are accepted.

mod inventory;
mod query;
pub mod versions;

pub use inventory::inventories;
pub use query::{QueryError, ask, ask_untimed};
