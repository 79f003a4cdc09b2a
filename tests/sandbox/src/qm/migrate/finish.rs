//! Phase 3: the config moves, the target's guest takes over, and the source is cleared.
//!
//! Nothing is undone here. Once the config has moved, a step that fails is logged and the next runs.

use anyhow::{Result, anyhow};

use super::{INTERRUPTED, Migration, log};
use crate::faults::{self, Point};
use crate::guest;
use crate::guest::state::{self, State};
use crate::pve::cfs;
use crate::pve::config::{self, Config};
use crate::pve::props::Props;

impl Migration<'_> {
    pub(super) fn finish(&mut self, mut config: Config) -> Result<()> {
        let Self { node, target, vmid, .. } = *self;
        self.name_copies(&mut config);
        cfs::store(node, vmid, &config)?;
        self.reach(Point::Rewritten)?;
        self.tolerate(self.transfer_replication_state());
        cfs::hand_over(node, vmid, target)?;
        self.tolerate(self.turn_jobs());

        let moved = self.reach(Point::Moved);
        if self.running {
            if !self.mirrored.is_empty() {
                log("stopping NBD storage migration server on target.");
            }
            self.tolerate(moved.and_then(|()| self.resume_target()));
            let stopped = self.reach(Point::Resumed).and_then(|()| guest::end(node, vmid));
            self.tolerate(stopped.map_err(|error| anyhow!("stopping vm failed - {error:#}")));
        } else {
            self.tolerate(moved);
        }
        for (volid, local) in self.locals.iter().filter(|(_, local)| !local.replicated) {
            let failure = |error| anyhow!("removing local copy of '{volid}' failed - {error:#}");
            self.tolerate(local.volume.free().map_err(failure));
        }
        let unlock = || crate::qm::set::remove_lock(target, vmid);
        let unlocked = self
            .reach(Point::Freed)
            .and_then(|()| self.on_target(&format!("qm unlock {vmid}"), unlock));
        unlocked.map_err(|error| anyhow!("failed to clear migrate lock: {error:#}"))
    }

    /// A termination signal ends a pause, and not the migration. It also kills the tunnel through
    /// which the target's guest is resumed.
    fn reach(&self, point: Point) -> Result<()> {
        match faults::reach(self.node, point).and_then(|()| self.node.check_interrupt()) {
            Err(error) if error.to_string() == INTERRUPTED => {
                log("ERROR: received interrupt - delayed");
                self.was_signalled.set(true);
                Ok(())
            }
            other => other,
        }
    }

    fn resume_target(&self) -> Result<()> {
        let Self { node, target, vmid, .. } = *self;
        anyhow::ensure!(!self.was_signalled.get(), "writing to tunnel failed: broken pipe");
        anyhow::ensure!(node.reaches(target), "no reply to command 'resume {vmid}'");
        anyhow::ensure!(
            guest::pid(target, vmid).is_some(),
            "tunnel replied 'ERR: resume failed - VM {vmid} not running' to command 'resume {vmid}'"
        );
        state::set(target, vmid, State::Running)
    }

    fn name_copies(&self, config: &mut Config) {
        let snapshots = config.others.iter_mut().map(|(_, section)| section);
        for section in [&mut config.main, &mut config.pending].into_iter().chain(snapshots) {
            for (key, drive) in config::volumes(section) {
                if let Some(copy) = self.copies.get(&drive.head) {
                    section.insert(key, Props { head: copy.id(), ..drive }.to_string());
                }
            }
        }
        self.mirrored.iter().for_each(|(key, drive)| config.set(key, drive));
    }
}
