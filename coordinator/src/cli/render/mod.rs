//! Text for people and JSON for scripts. Everything here is pure: data in, a string or value out.

pub mod cluster;
pub mod diagnostics;
pub mod drift;
pub mod failures;
pub mod history;
pub mod json;
pub mod live_view;
pub mod plan;
pub mod progress_log;
#[cfg(test)]
mod tests;
pub mod text;
pub mod vms;
