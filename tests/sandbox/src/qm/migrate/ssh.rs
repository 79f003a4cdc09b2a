//! What a migration has the target do over SSH.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};

use anyhow::{Result, bail};

use super::Migration;
use crate::node::UNLOGGED_VARIABLE;
use crate::pve::ssh;

impl Migration<'_> {
    /// Does the `work` of a command, if the target can be reached.
    pub(super) fn on_target(&self, command: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.node.reaches(self.target) || work().is_err() {
            bail!(ssh::failure(self.target, command));
        }
        Ok(())
    }

    /// Runs the target's own `qm`, out of reach of signals to this worker's group.
    pub(super) fn target_qm(&self, line: &str, input: &str) -> Result<Output> {
        if !self.node.reaches(self.target) {
            bail!(ssh::failure(self.target, &format!("qm {line}")));
        }
        let mut qm = Command::new(self.target.path("usr/sbin/qm"));
        qm.args(line.split_whitespace()).env(UNLOGGED_VARIABLE, "1").process_group(0);
        let mut child =
            qm.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        Ok(child.wait_with_output()?)
    }

    /// As [`Self::target_qm`], where only success counts.
    pub(super) fn target_qm_quietly(&self, line: &str) -> Result<()> {
        if !self.target_qm(line, "")?.status.success() {
            bail!(ssh::failure(self.target, &format!("qm {line}")));
        }
        Ok(())
    }
}
