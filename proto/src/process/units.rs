//! Enables and starts drover's systemd units once there is something for them to run.

use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

pub const COORDINATOR: &str = "drover.service";
pub const AGENT: &str = "drover-agent.service";

fn systemctl(args: &[&str]) -> std::io::Result<std::process::Output> {
    Command::new("systemctl").args(args).stdin(Stdio::null()).output()
}

/// Whether systemd runs and has this unit, unmasked.
pub fn is_installed(unit: &str) -> bool {
    systemctl(&["show", "--property=LoadState", "--value", unit])
        .is_ok_and(|shown| shown.status.success() && shown.stdout.trim_ascii() == b"loaded")
}

/// Returns once the unit is ready. Does nothing to one that is enabled and runs.
pub fn enable(unit: &str) -> anyhow::Result<()> {
    let ran = systemctl(&["enable", "--now", unit]).context("cannot run systemctl")?;
    ensure!(
        ran.status.success(),
        "`systemctl enable --now {unit}` failed: {}; `journalctl -u {unit}` says more",
        String::from_utf8_lossy(ran.stderr.trim_ascii())
    );
    Ok(())
}
