//! Health checks and Prometheus metrics.

mod metrics;
mod probes;

pub use probes::Probes;
