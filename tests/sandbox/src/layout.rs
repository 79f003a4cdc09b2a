//! A sandbox directory and the settings it was made with.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub const SETTINGS_FILE: &str = "sandbox.json";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Proxmox VE's major version.
    pub pve: u8,
    pub lock_timeout: Duration,
    pub boot_time: Duration,
    pub coordinator_on: Option<String>,
    pub agent_config: Vec<String>,
    pub nodes: Vec<NodeSpec>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeSpec {
    /// Unique in the sandbox, and the name of its root: `pve1`, `edge-pve1`.
    pub id: String,
    /// The name within its cluster: `pve1`.
    pub name: String,
    pub cluster: String,
    pub standalone: bool,
    pub cores: u32,
    pub cpu: Option<String>,
    pub memory_bytes: u64,
    pub storage_bytes: u64,
    pub bridges: Vec<String>,
    pub has_agent: bool,
}

#[derive(Clone)]
pub struct Sandbox {
    pub dir: PathBuf,
    pub settings: Settings,
}

impl Sandbox {
    pub fn open(dir: &Path) -> Result<Self> {
        let refusal = || {
            format!("{0} is not a sandbox; make one with `drover-sandbox up {0}`", dir.display())
        };
        let dir = dir.canonicalize().ok().with_context(refusal)?;
        let saved = std::fs::read(dir.join(SETTINGS_FILE)).ok().with_context(refusal)?;
        Ok(Self { settings: serde_json::from_slice(&saved).with_context(refusal)?, dir })
    }

    pub fn still_exists(&self) -> bool {
        self.dir.join(SETTINGS_FILE).exists()
    }

    pub fn operator_config(&self) -> PathBuf {
        self.dir.join("drover.toml")
    }
}
