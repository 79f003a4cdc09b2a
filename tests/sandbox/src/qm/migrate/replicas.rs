//! A replicated VM's migration: the job to the target runs once more, and then turns round.

use anyhow::{Result, anyhow, bail};

use super::{Migration, log};
use crate::node::{Node, Vmid};
use crate::pve::config::Config;
use crate::pve::replication::{self, Job, state, sync, volumes};
use crate::pve::volume::Volume;

/// Whether the VM has jobs, and none of them to `target`.
fn leaves_replicas(node: &Node, vmid: Vmid, target: &str) -> bool {
    let jobs = replication::jobs_of(node, vmid);
    !jobs.is_empty() && jobs.iter().all(|job| job.target() != target)
}

/// The check before the task, for a running VM.
pub fn check_target(node: &Node, vmid: Vmid, target: &str, force: bool) -> Result<()> {
    if !force && leaves_replicas(node, vmid, target) {
        bail!(
            "Cannot live-migrate replicated VM to node '{target}' - not a replication target. Use 'force' to override."
        );
    }
    Ok(())
}

impl Migration<'_> {
    fn job(&self) -> Option<Job> {
        let jobs = replication::jobs_of(self.node, self.vmid);
        jobs.into_iter().find(|job| job.target() == self.target.spec.name)
    }

    pub(super) fn check_replication(&self) -> Result<()> {
        let target = &self.target.spec.name;
        if self.job().is_some_and(|job| job.removal().is_some()) {
            bail!("refusing to migrate replicated VM whose replication job is marked for removal");
        }
        if self.running && leaves_replicas(self.node, self.vmid, target) {
            log(format!(
                "WARNING: Node '{target}' is not a replication target. Existing replication jobs will fail after migration!"
            ));
        }
        Ok(())
    }

    pub(super) fn replicated_volumes(&self, config: &Config) -> Vec<String> {
        let volumes = self.job().map(|_| volumes::sendable(self.node, self.vmid, config));
        volumes.unwrap_or_default().iter().map(Volume::id).collect()
    }

    /// Runs even a job that is disabled.
    pub(super) fn replicate(&self) -> Result<()> {
        let Some(job) = self.job() else { return Ok(()) };
        log("replicating disk images");
        sync::run(self.node, &job, &|line| log(line))
    }

    pub(super) fn transfer_replication_state(&self) -> Result<()> {
        let Self { node, target, vmid, .. } = *self;
        if replication::jobs_of(node, vmid).is_empty() {
            return Ok(());
        }
        self.on_target(&format!("pvesr set-state {vmid}"), || state::transfer(node, vmid, target))
            .map_err(|error| anyhow!("transfer replication state failed - {error:#}"))
    }

    pub(super) fn turn_jobs(&self) -> Result<()> {
        let Self { node, target, vmid, .. } = *self;
        if replication::jobs_of(node, vmid).is_empty() {
            return Ok(());
        }
        replication::turn_jobs(node, vmid, &node.spec.name, &target.spec.name)
            .map_err(|error| anyhow!("switch replication job target failed - {error:#}"))
    }
}
