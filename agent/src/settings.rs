//! The agent's own settings: its folders, and `/etc/drover/agent.toml`.

use std::path::{Path, PathBuf, absolute};
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

pub struct Paths {
    pub root: PathBuf,
    pub state: PathBuf,
}

impl Paths {
    pub fn new(root: &Path, state: Option<&Path>) -> anyhow::Result<Self> {
        let root = absolute(root)?;
        let state = state.map_or_else(|| Ok(root.join("var/lib/drover-agent")), absolute)?;
        if state.to_str().is_none_or(|state| state.contains(',')) {
            let hint = "pass --state with a plain path without a comma";
            anyhow::bail!("qm cannot import from {}; {hint}", state.display());
        }
        Ok(Self { root, state })
    }

    pub fn credentials(&self) -> PathBuf {
        self.state.join("credentials.toml")
    }

    pub fn settings(&self) -> PathBuf {
        self.root.join("etc/drover/agent.toml")
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Load `qm` once and fork it per command.
    pub preload: bool,
    /// How long the loaded `qm` is kept after its last use.
    #[serde(deserialize_with = "duration")]
    pub preload_idle: Duration,
    /// Take `options` that run code on this node or hand over its devices and files.
    pub allow_host_options: bool,
    /// How long a task may make no progress.
    #[serde(deserialize_with = "duration")]
    pub stall_timeout: Duration,
    /// How long to wait for someone else's lock, or for quorum.
    #[serde(deserialize_with = "duration")]
    pub lock_timeout: Duration,
    /// How long a storage may take to list its volumes.
    #[serde(deserialize_with = "duration")]
    pub storage_timeout: Duration,
    /// The default outlasts the two minutes for which a dead holder blocks a cluster lock.
    pub retries: usize,
    pub copies_per_storage: std::num::NonZeroU8,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            preload: true,
            preload_idle: Duration::from_secs(600),
            allow_host_options: false,
            stall_timeout: Duration::from_secs(600),
            lock_timeout: Duration::from_secs(600),
            storage_timeout: Duration::from_secs(15),
            retries: 12,
            copies_per_storage: std::num::NonZeroU8::MIN.saturating_add(1),
        }
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)?;
    let duration =
        text.parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok());
    let sensible = Duration::from_millis(100)..=Duration::from_secs(7 * 86_400);
    duration.filter(|duration| sensible.contains(duration)).ok_or_else(|| {
        de::Error::custom(format!(
            "`{text}` is not a time from 100ms to 168h, such as \"90s\" or \"10m\""
        ))
    })
}

/// `1m 30s`.
pub fn format_duration(duration: Duration) -> String {
    format!("{:#}", jiff::SignedDuration::try_from(duration).unwrap_or(jiff::SignedDuration::MAX))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_commented_file_has_every_setting_at_its_default() {
        let text = include_str!("../../packaging/config/agent.toml");
        let faults = drover_proto::commented::faults::<super::Settings>(text).unwrap();
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
}
