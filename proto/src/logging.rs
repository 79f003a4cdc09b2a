//! Logging for the two daemons.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

/// Logs to stderr, at the level in `DROVER_LOG` or else `info`.
pub fn init() {
    let filter = EnvFilter::try_from_env("DROVER_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .with_target(false)
        .init();
}
