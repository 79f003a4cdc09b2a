//! Closes an open step: whatever its command left half made is undone, and nothing else.
//!
//! Intent is not ownership. A stub carries no marker, so it is ours only if our own command was started,
//! met no collision, was alive when the stub was written, and no other task could have written it.

use std::time::Instant;

use drover_proto::Vmid;
use drover_proto::pb::{Failure, Reason};

use super::follow::{Ending, Outcome};
use super::gate::Cleared;
use super::ownership::Presence;
use super::{Driver, Halt, Step};
use crate::journal::{CallRecord, Footprint, OpenStep};
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::drive::{file_name, owner, same_volume, storage_of};
use crate::pve::failures::{Remedy, no_quorum};
use crate::pve::runner::read_tail;
use crate::pve::task::Upid;

/// How long after its last sign of life a command may have written its stub: Perl's loading, and a lock's wait.
pub(super) const SILENT_START_MS: i64 = 15_000;
/// pmxcfs keeps whole seconds.
const CLOCK_SLACK_MS: i64 = 1000;
/// On VE 9.2 a clone prints this and then `with ID N` before it writes its stub.
const CLONE_GREETING: &str = "creating a clone of VM ";

pub(super) fn among(list: &[String], volume: &str) -> bool {
    list.iter().any(|listed| same_volume(listed, volume))
}

impl OpenStep {
    /// It is named as Proxmox names new disks, lies where the command makes them, and was not there before.
    pub(super) fn has_made(&self, volume: &str) -> bool {
        self.is_new(volume, &self.footprint.storages, &self.footprint.volumes_before)
    }

    /// The same, on the node that the command sends volumes to.
    pub(super) fn has_sent(&self, volume: &str) -> bool {
        let target = self.footprint.target.as_ref();
        target.is_some_and(|it| self.is_new(volume, &it.storages, &it.volumes_before))
    }

    fn is_new(&self, volume: &str, storages: &[String], volumes_before: &[String]) -> bool {
        let usual = ["vm-{}-disk-", "vm-{}-cloudinit", "base-{}-disk-"]
            .map(|start| start.replace("{}", &self.vmid.to_string()));
        // A plugin may have names of its own, such as LINSTOR's `pm-1a2b3c4d_100`.
        let is_a_plugin_s = owner(volume).is_none() && volume.contains(&self.vmid.to_string());
        storages.iter().any(|storage| Some(storage.as_str()) == storage_of(volume))
            && (is_a_plugin_s || usual.iter().any(|start| file_name(volume).starts_with(start)))
            && !among(volumes_before, volume)
    }
}

impl Driver {
    /// Closes the step that an earlier agent or attempt left open. The steps then find what is still to do.
    pub(super) async fn recover(&mut self) -> Result<(), Halt> {
        if self.entry.open.is_none() {
            self.entry.open = self.untidy_arrival()?;
        }
        let Some(open) = &self.entry.open else { return Ok(()) };
        self.entry.report.step = open.step.to_string();
        if open.undo.is_some() {
            self.reattach().await;
            self.drop_undo();
        }
        let ending = self.reattach().await;
        self.close(&ending).await
    }

    /// With the journal lost, a clone that was cut short still carries our marker; that is proof enough.
    pub(super) fn reopen_if_abandoned(&mut self, config: &Config) -> Result<(), Halt> {
        let (node, vmid) = (&self.context.node, self.order.vmid);
        let half_made = config.lock() == Some("clone") && self.entry.report.smbios_uuid.is_empty();
        let Some(origin) = self
            .order
            .recipe
            .from_template()
            .filter(|_| half_made && node.vm_flock(vmid).is_none())
        else {
            return Ok(());
        };
        let source = self.context.board.get(&origin.uid).map_or(origin.vmid, |(vmid, _)| vmid);
        let source = source
            .try_into()
            .ok()
            .map(|source| node.config(source))
            .transpose()?
            .flatten()
            .unwrap_or_default();
        let storages = source
            .drives()
            .iter()
            .filter_map(|drive| drive.storage())
            .chain([origin.storage.as_str()])
            .map(str::to_owned)
            .collect();
        let call = CallRecord {
            id: self.context.runner.new_call_id(),
            since_ms: drover_proto::now_ms(),
            ..CallRecord::default()
        };
        let footprint = Footprint { storages, ..Footprint::default() };
        self.entry.open = Some(OpenStep {
            step: Step::Clone,
            vmid,
            footprint,
            call,
            undo: None,
            scrapping: true,
        });
        Err(Halt::Setback(Failure::new(
            Reason::TaskFailed,
            "its clone was cut short",
            "`drover retry` makes it again",
        )))
    }

    /// A stub that turns up after such a step was closed may be that worker's, so the step is judged once more.
    pub(super) fn reopen_if_cut_short(&mut self) -> Result<(), Halt> {
        let vmid = self.order.vmid;
        let Some(step) = self
            .entry
            .cut_short
            .clone()
            .filter(|step| step.vmid == vmid && step.call.id != self.reopened)
        else {
            return Ok(());
        };
        if !self.context.node.config(vmid)?.is_some_and(|config| config.is_stub()) {
            return Ok(());
        }
        let message = format!("`{}` was cut short", step.call.command);
        self.reopened.clone_from(&step.call.id);
        self.entry.open = Some(step);
        Err(Halt::Setback(Failure::new(
            Reason::TaskFailed,
            message,
            "`drover retry` clears up after it",
        )))
    }

    pub(super) async fn close(&mut self, ending: &Ending) -> Result<(), Halt> {
        let Some(open) = self.entry.open.clone() else { return Ok(()) };
        // A migration, too, may succeed without having freed the originals.
        let disks_left = ending.complaints.contains("Could not remove disk")
            || open.step == Step::Migrate
            || open.footprint.leaves_some;
        if !ending.succeeded() || disks_left || open.scrapping {
            self.entry.report.progress = None;
            let cleared = self.clear_up(&open, ending).await;
            self.unsettled_at = Instant::now();
            cleared?;
        }
        self.entry.open = None;
        let leaves_stubs = open.step.makes_guest() || open.step == Step::Destroy;
        self.entry.cut_short =
            (leaves_stubs && !ending.orderly && ending.task.is_none()).then(|| open.clone());
        // If this is lost, the step is closed a second time, to the same effect.
        self.record(!ending.succeeded()).await?;
        self.context.runner.output(&open.call.id).remove();
        Ok(())
    }

    async fn clear_up(&mut self, open: &OpenStep, ending: &Ending) -> Result<(), Halt> {
        let started =
            open.call.process.is_some() || self.context.runner.output(&open.call.id).exists();
        // After a collision, whatever is there is the winner's.
        let beaten = matches!(ending.outcome, Outcome::Error(Remedy::AnotherVmid, _))
            || (open.step.makes_guest()
                && ending.complaints.contains(&format!("lock-{}.conf", open.vmid)));
        let deletes = open.step == Step::Destroy;
        if beaten || !(started || deletes || open.scrapping || self.has_arrived(open)) {
            return Ok(());
        }
        let node = &self.context.node;
        if !node.members()?.quorate() {
            return Err(Halt::Setback(no_quorum()));
        }
        match (self.presence_at(open.vmid)?, open.step) {
            (Presence::Ours(config), Step::Configure) => self.undo_settings(open, &config).await,
            (Presence::Ours(config), Step::Migrate) if self.has_arrived(open) => {
                self.finish_arrival(open, &config).await
            }
            // The originals are freed only after the config has moved.
            (Presence::Moved(_), Step::Migrate) => {
                let originals = self.strays(open, &Config::default()).await?;
                self.free(originals).await
            }
            (Presence::Ours(config), Step::DeleteSnapshots) => {
                self.unlock_snapshots(open, &config).await
            }
            (Presence::Ours(config), Step::Move) => self.finish_move(open, &config).await,
            (Presence::Ours(config), step) => {
                // A migration that still runs holds the flock, and may yet make its copies the only ones.
                if step == Step::Migrate && !open.scrapping {
                    self.expect_unchanged(open.vmid, &config)?;
                    self.clear_target(open).await?;
                }
                let half_made = match step {
                    Step::Import | Step::Clone => matches!(config.lock(), Some("create" | "clone")),
                    Step::Migrate => config.lock() == Some("migrate") && self.order.recipe.template,
                    Step::Template => config.is_template() && !self.is_whole_template(&config)?,
                    _ => false,
                };
                if half_made || open.scrapping { self.scrap(open, &config).await } else { Ok(()) }
            }
            (Presence::Foreign(_), _) => match node.config(open.vmid)?.filter(Config::is_stub) {
                Some(stub) if self.left_stub(open, ending, &stub) => self.scrap(open, &stub).await,
                Some(stub) if !ending.orderly => {
                    let (vmid, lock) = (open.vmid, stub.lock().unwrap_or_default());
                    self.warn(format!("VMID {vmid} has `lock: {lock}` that may be someone else's, and was left; see `drover doctor`"));
                    Ok(())
                }
                _ => Ok(()),
            },
            (Presence::Absent, step) if !self.has_rival(open, ending) => {
                let ran = ending.task.is_some() || !ending.orderly;
                if open.scrapping {
                    self.finish_scrap(open).await
                } else if deletes || step == Step::Migrate || (step.makes_guest() && ran) {
                    self.free_unclaimed(open).await
                } else {
                    Ok(())
                }
            }
            _ => Ok(()),
        }
    }

    fn left_stub(&self, open: &OpenStep, ending: &Ending, stub: &Config) -> bool {
        let node = &self.context.node;
        let modified = |path: std::path::PathBuf| node.modified_ms(&path).ok();
        // On a starved node, a command may be silent for far longer before it writes anything.
        let silent_until = |began: i64| {
            (began + SILENT_START_MS).max(ending.ended_ms.unwrap_or_default() + CLOCK_SLACK_MS)
        };
        let Some(written) = modified(node.config_path(&node.name, open.vmid)) else { return false };
        let latest = match (open.step, stub.lock(), &ending.task) {
            // Freeing disks may take any time in silence; but only a destroy writes this one.
            (_, Some("destroyed"), _) if open.scrapping || open.step == Step::Destroy => i64::MAX,
            // `create` writes its stub before it starts its task, `clone` before its task names a disk.
            (Step::Import, Some("create"), Some(task)) => task.started * 1000 + CLOCK_SLACK_MS,
            (Step::Clone, Some("clone"), Some(task)) => {
                let log = read_tail(&node.task_log(task), 1 << 20).unwrap_or_default();
                let last_line = modified(node.task_log(task)).unwrap_or_default();
                match log.lines().all(|line| line.starts_with(CLONE_GREETING)) {
                    true => silent_until(last_line.max(task.started * 1000)),
                    false => last_line,
                }
            }
            (Step::Import, Some("create"), None) | (Step::Clone, Some("clone"), None) => {
                silent_until(open.call.since_ms)
            }
            _ => return false,
        };
        (open.call.since_ms - CLOCK_SLACK_MS..=latest).contains(&written)
            && !self.has_rival(open, ending)
    }

    /// Someone else has made, or tried to make, a guest under this VMID since our command began.
    fn has_rival(&self, open: &OpenStep, ending: &Ending) -> bool {
        let node = &self.context.node;
        let ours = |task: &Upid| {
            Some(task) == ending.task.as_ref()
                || self.entry.report.tasks.iter().any(|own| own.upid == task.to_string())
        };
        let makes = |task: &Upid| match task.kind.as_str() {
            "qmcreate" | "qmrestore" | "vzcreate" | "vzrestore" => task.id == open.vmid.to_string(),
            // A clone's id is its source's, so only its log can tell.
            "qmclone" | "vzclone" => read_tail(&node.task_log(task), 1 << 20).map_or_else(
                |error| error.kind() != std::io::ErrorKind::NotFound,
                |log| {
                    ["vm-{}-", "with ID {}\n"]
                        .iter()
                        .any(|it| log.contains(&it.replace("{}", &open.vmid.to_string())))
                },
            ),
            _ => false,
        };
        node.tasks_since(open.call.since_ms / 1000).iter().any(|task| !ours(task) && makes(task))
    }

    /// Removes a guest that was never finished. Its volumes go first, while its config still holds the VMID.
    async fn scrap(&mut self, open: &OpenStep, config: &Config) -> Result<(), Halt> {
        let vmid = open.vmid;
        self.expect_unchanged(vmid, config)?;
        self.say("rolling back what was half made");
        self.entry.open.iter_mut().for_each(|open| open.scrapping = true);
        // A clone inherits its template's protection, which would block its own rollback.
        if config.flag("protection") {
            self.undo(
                &Call::set(vmid, &config.digest).option("protection", 0).option("skiplock", 1),
            )
            .await?;
            return Box::pin(self.recover()).await;
        }
        let strays = self.strays(open, config).await?;
        self.free(strays).await?;
        self.expect_unchanged(vmid, config)?;
        let mut destroy = Call::destroy(vmid);
        if config.lock().is_some() {
            destroy = destroy.option("skiplock", 1);
        }
        if open.step == Step::Destroy {
            destroy = destroy.option("purge", 1);
        }
        let destroy = self.clear_undo(&destroy)?;
        // `destroy` only warns of a disk that it cannot free.
        let mut open = OpenStep { scrapping: true, ..open.clone() };
        let own =
            config.volumes().into_iter().filter(|volume| config.owner_of(volume) == Some(vmid));
        open.footprint.erases.extend(own);
        self.entry.open = Some(open.clone());
        self.run_undo(&destroy).await?;
        self.finish_scrap(&open).await
    }

    async fn finish_scrap(&mut self, open: &OpenStep) -> Result<(), Halt> {
        if open.step != Step::Destroy {
            self.forget_machine();
            self.entry.may_build = true;
        }
        self.free_unclaimed(open).await
    }

    /// With no config under the VMID, anyone may take it, and their first disk has the name that ours had.
    async fn free_unclaimed(&mut self, open: &OpenStep) -> Result<(), Halt> {
        for volume in self.strays(open, &Config::default()).await? {
            if matches!(self.presence_at(open.vmid)?, Presence::Absent) {
                self.free(vec![volume]).await?;
            }
        }
        Ok(())
    }

    /// Whoever holds the flock is alive, and may be about to finish what looks abandoned.
    pub(super) fn expect_unchanged(&self, vmid: Vmid, config: &Config) -> Result<(), Halt> {
        let node = &self.context.node;
        let message = match node.vm_flock(vmid) {
            Some(flock) => format!("VM {vmid} is locked by {}", flock.holder()),
            None if node.config(vmid)?.as_ref() != Some(config) => {
                format!("VM {vmid} changed while it was being rolled back")
            }
            None => return Ok(()),
        };
        Err(Halt::Setback(Failure::new(
            Reason::Locked,
            message,
            "`drover retry` when that is done",
        )))
    }

    /// Volumes that the step made or was to erase, and that the config does not name.
    pub(super) async fn strays(
        &self,
        open: &OpenStep,
        config: &Config,
    ) -> Result<Vec<String>, Halt> {
        let footprint = &open.footprint;
        let mut storages = footprint.storages.clone();
        storages.extend(
            footprint.erases.iter().filter_map(|volume| storage_of(volume)).map(str::to_owned),
        );
        let (mut volumes, named) =
            (self.volumes(open.vmid, &storages, Instant::now()).await?, config.volumes());
        volumes.retain(|volume| {
            (open.has_made(volume) || among(&footprint.erases, volume)) && !among(&named, volume)
        });
        for (volume, stamp) in &footprint.stamps {
            let Some(storage) = storage_of(volume).filter(|_| among(&volumes, volume)) else {
                continue;
            };
            let now = self.context.stamps(storage, [volume.clone()].into(), Instant::now()).await;
            if !now.map_err(Halt::storage_away)?.get(volume).is_some_and(|now| now.matches(stamp)) {
                volumes.retain(|stray| !same_volume(stray, volume));
            }
        }
        // Whatever its name, a volume that another guest has attached is that guest's.
        while let Some((lent, _)) =
            self.context.borrowers.of(&self.context.node, open.vmid, &volumes)?
        {
            volumes.retain(|volume| !same_volume(volume, &lent));
        }
        Ok(volumes)
    }

    pub(super) async fn free(&mut self, volumes: Vec<String>) -> Result<(), Halt> {
        for volume in volumes {
            self.say(format!("removing {volume}, which was left behind"));
            self.undo(&Call::free(&volume)).await?;
            // `pvesm free` exits 0 even when its task fails.
            let vmid = self.entry.open.as_ref().map_or(self.order.vmid, |open| open.vmid);
            let Some(storage) = storage_of(&volume) else { continue };
            let left = self.volumes(vmid, &[storage.to_owned()], Instant::now()).await?;
            if left.contains(&volume) {
                return Err(Halt::Setback(Failure::new(
                    Reason::TaskFailed,
                    format!("{volume} was left behind, and `pvesm free` did not remove it"),
                    "its `imgdel` task in Proxmox says why; then `drover retry`",
                )));
            }
        }
        Ok(())
    }

    /// Journalled like the step itself, since it can be cut short too.
    pub(super) async fn undo(&mut self, call: &Call) -> Result<(), Halt> {
        let call = self.clear_undo(call)?;
        self.run_undo(&call).await
    }

    async fn run_undo(&mut self, call: &Cleared) -> Result<(), Halt> {
        let record = self.new_call(call.call());
        self.entry.open.iter_mut().for_each(|open| open.undo = Some(record.clone()));
        self.record(true).await?;
        let ending = self.launch(call, None, 0).await;
        self.drop_undo();
        ending.into_result()
    }

    fn drop_undo(&mut self) {
        if let Some(undo) = self.entry.open.as_mut().and_then(|open| open.undo.take()) {
            self.context.runner.output(&undo.id).remove();
        }
    }
}
