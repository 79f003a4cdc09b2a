//! `coordinator.toml`, in the coordinator's folder.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::Path;

use anyhow::{anyhow, ensure};
use drover_proto::files::read_settings;
use serde::Deserialize;
use toml::de::DeTable;

use super::hook_settings::Hooks;
use crate::server::pki::Lifetimes;
use crate::{images, plan};

pub const FILE: &str = "coordinator.toml";

#[derive(Clone, Deserialize)]
#[cfg_attr(test, derive(Debug))]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub listen: SocketAddr,
    /// Where nodes and operators reach the coordinator; join tokens carry these.
    pub addresses: Vec<String>,
    /// How long an agent may take to answer. The default outlasts its wait for a hung storage.
    pub answer_seconds: NonZeroU16,
    /// `sqlite` or a URL, which may hold a password.
    pub store: Option<String>,
    /// Events and history older than this are dropped.
    pub retention_days: Option<NonZeroU16>,
    pub placement: plan::Policy,
    pub images: images::Settings,
    pub certificates: Lifetimes,
    pub metrics: MetricsSettings,
    pub hooks: Hooks,
}

/// `[metrics]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsSettings {
    /// Without it, nothing is served over HTTP.
    pub listen: Option<SocketAddr>,
}

impl Default for Settings {
    fn default() -> Self {
        let (addresses, placement, images, certificates, metrics, hooks) = Default::default();
        Self {
            listen: (Ipv4Addr::UNSPECIFIED, 7443).into(),
            addresses,
            answer_seconds: NonZeroU16::MIN.saturating_add(89),
            store: None,
            retention_days: None,
            placement,
            images,
            certificates,
            metrics,
            hooks,
        }
    }
}

pub fn read(dir: &Path) -> anyhow::Result<Settings> {
    ensure!(
        dir.join(FILE).exists(),
        "{} holds no coordinator; run `drover init` first, or pass --dir",
        dir.display()
    );
    let settings: Settings = read_settings(&dir.join(FILE)).map_err(|error| {
        // The parser quotes the line that it stumbled on, which may hold the database's password.
        let text = error.to_string();
        anyhow!(Vec::from_iter(text.lines().filter(|line| !line.contains("://"))).join("\n"))
    })?;
    settings.hooks.check().map_err(|why| anyhow!("{}: {why}", dir.join(FILE).display()))?;
    Ok(settings)
}

/// The settings with one top-level key set, and every other line as it was.
pub fn with_setting(text: &str, key: &str, value: toml::Value) -> anyhow::Result<String> {
    let table = DeTable::parse(text).map_err(|error| anyhow!("{}", error.message()))?;
    let held = table.get_ref().iter().find(|(name, _)| *name.get_ref() == key);
    let mut text = text.to_owned();
    match held {
        Some((_, old)) => text.replace_range(old.span(), &value.to_string()),
        None => text.insert_str(0, &format!("{key} = {value}\n")),
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_replaced_or_put_above_every_table() {
        let set = |text| with_setting(text, "store", "new".into()).unwrap();
        let others = "# store = \"a\"\r\n[images]\r\nstore = \"b\"\r\n";
        assert_eq!(set(others), format!("store = \"new\"\n{others}"));
        assert_eq!(
            set(&format!("'store'='old' # why\r\n{others}")),
            format!("'store'=\"new\" # why\r\n{others}")
        );
    }

    #[test]
    fn the_commented_file_has_every_setting_at_its_default() {
        let text = include_str!("../../../../packaging/config/coordinator.toml");
        let faults = drover_proto::commented::faults::<Settings>(text).unwrap();
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
}
