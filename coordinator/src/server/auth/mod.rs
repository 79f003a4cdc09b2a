//! Who is calling, and what they may do and see.

mod connection;
pub mod join_tokens;
pub mod listener;
mod roles;
pub mod scope_filter;

pub use roles::*;
