//! What the coordinator tells those who watch it: health, metrics and timelines.

mod meters;
mod metrics;
mod probes;
mod service;
pub mod stints;
mod timelines;

pub use probes::{Probes, Settings};
