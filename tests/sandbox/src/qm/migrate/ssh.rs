//! What a migration has the target do over SSH.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};

use anyhow::{Result, bail};

use super::Migration;
use crate::node::{Node, UNLOGGED_VARIABLE};

pub const NO_ROUTE: &str = "ssh: connect to host 127.0.0.1 port 22: No route to host";

pub fn command_line(target: &Node, command: &str) -> String {
    format!(
        "/usr/bin/ssh -e none -o 'BatchMode=yes' -o 'HostKeyAlias={0}' -o 'UserKnownHostsFile=/etc/pve/nodes/{0}/ssh_known_hosts' -o 'GlobalKnownHostsFile=none' root@127.0.0.1 {command}",
        target.spec.name
    )
}

impl Migration<'_> {
    fn ssh_failure(&self, command: &str) -> String {
        format!("command '{}' failed: exit code 255", command_line(self.target, command))
    }

    /// Does the `work` of a command, if the target can be reached.
    pub(super) fn on_target(&self, command: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.node.reaches(self.target) || work().is_err() {
            bail!(self.ssh_failure(command));
        }
        Ok(())
    }

    /// Runs the target's own `qm`, out of reach of signals to this worker's group.
    pub(super) fn target_qm(&self, line: &str, input: &str) -> Result<Output> {
        if !self.node.reaches(self.target) {
            bail!(self.ssh_failure(&format!("qm {line}")));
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
            bail!(self.ssh_failure(&format!("qm {line}")));
        }
        Ok(())
    }
}
