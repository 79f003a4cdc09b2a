//! Logging for the two daemons.

use std::fmt::Display;
use std::io::{IsTerminal, stderr};

use tracing::Level;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, fmt};

/// Logs at the level in `DROVER_LOG` or else `info`: to the journal if stderr leads there, else to stderr.
pub fn init() {
    let filter = EnvFilter::try_from_env("DROVER_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    // At `debug`, the HTTP client names where a redirect leads, with any credentials.
    let quiet = ["reqwest=off", "hyper_util=off"].into_iter().filter_map(|it| it.parse().ok());
    let filter = quiet.fold(filter, EnvFilter::add_directive);
    let journal = crate::service::stderr_is_journal().then(journal).flatten();
    let text = journal.is_none().then(|| {
        fmt::layer().with_writer(stderr).with_ansi(stderr().is_terminal()).with_target(false)
    });
    tracing_subscriber::registry().with(filter).with(journal).with(text).init();
}

fn journal() -> Option<tracing_journald::Layer> {
    let priorities = PriorityMappings {
        info: Priority::Informational,
        debug: Priority::Debug,
        ..PriorityMappings::new()
    };
    let layer = tracing_journald::layer().ok()?;
    Some(layer.with_field_prefix(Some("DROVER".into())).with_priority_mappings(priorities))
}

/// Whom a message is about. The journal has these as `DROVER_FLEET`, `DROVER_VM` and so on.
#[derive(Clone, Copy)]
pub struct Guest<'a> {
    /// Bases and replicas have none.
    pub fleet: Option<&'a str>,
    pub vm: &'a str,
    pub vmid: crate::Vmid,
    pub node: &'a str,
}

impl Guest<'_> {
    /// The text names the guest too, because `journalctl` shows no other field.
    pub fn log(self, level: Level, message: impl Display) {
        let Self { fleet, vm, vmid, node } = self;
        let vmid = vmid.get();
        let (prefix, slash) = fleet.map_or(("", ""), |fleet| (fleet, "/"));
        // tracing needs each event's level at compile time.
        macro_rules! at {
            ($level:expr) => {
                tracing::event!($level, fleet, vm, vmid, node, "{prefix}{slash}{vm}: {message}")
            };
        }
        match level {
            Level::ERROR => at!(Level::ERROR),
            Level::WARN => at!(Level::WARN),
            Level::INFO => at!(Level::INFO),
            _ => at!(Level::DEBUG),
        }
    }
}
