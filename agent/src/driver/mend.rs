//! Puts right a guest that is whole, but whose last command was cut short.

use std::io;

use drover_proto::{Vmid, now_ms, pb};

use super::clear_up::among;
use super::ownership::Presence;
use super::{Driver, Halt, Step};
use crate::journal::{CallRecord, Footprint, OpenStep, Target};
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::drive::{Drive, same_volume, storage_of};
use crate::pve::remote;

impl Driver {
    /// A failed `set` leaves its values pending, for anyone's next `set` to apply.
    pub(super) async fn undo_settings(
        &mut self,
        open: &OpenStep,
        config: &Config,
    ) -> Result<(), Halt> {
        let mut open = open.clone();
        let mut pending = config.pending();
        pending.retain(|key| open.footprint.keys.iter().any(|ours| ours == key));
        if !pending.is_empty() && config.lock().is_none() {
            // Reverting turns a disk that was made for them into an unused one.
            let values = config.sections.get("PENDING").into_iter().flatten();
            let ours = values.filter(|(key, _)| pending.contains(key.as_str()));
            let staged = ours.map(|(key, value)| (key.clone(), value.clone())).collect();
            let mut blank = Config { values: staged, ..Config::default() }.volumes();
            blank.retain(|volume| open.has_made(volume));
            open.footprint.erases.extend(blank);
            self.entry.open.iter_mut().for_each(|held| held.footprint = open.footprint.clone());
            let keys = Vec::from_iter(pending).join(",");
            self.undo(&Call::set(open.vmid, &config.digest).option("revert", keys)).await?;
        }
        let Presence::Ours(config) = self.presence_at(open.vmid)? else { return Ok(()) };
        let is_blank =
            |volume: &str| open.has_made(volume) && among(&open.footprint.erases, volume);
        let unused = config.values.iter().filter(|(key, _)| key.starts_with("unused"));
        let blank: Vec<&str> =
            unused.filter(|(_, volume)| is_blank(volume)).map(|(key, _)| key.as_str()).collect();
        // Protection forbids it, and an empty disk is no reason to lift that.
        if !blank.is_empty() && config.lock().is_none() && !config.flag("protection") {
            self.undo(&Call::set(open.vmid, &config.digest).option("delete", blank.join(",")))
                .await?;
        }
        let strays = self.strays(&open, &config).await?;
        self.free(strays).await
    }

    /// A `delsnapshot` that was cut short leaves its lock, and can be run again once that is lifted.
    pub(super) async fn unlock_snapshots(
        &mut self,
        open: &OpenStep,
        config: &Config,
    ) -> Result<(), Halt> {
        if config.lock() != Some("snapshot-delete")
            || self.context.node.lock_holder(open.vmid).is_some()
        {
            return Ok(());
        }
        self.unlock(open, config).await
    }

    async fn unlock(&mut self, open: &OpenStep, config: &Config) -> Result<(), Halt> {
        let unlock = Call::set(open.vmid, &config.digest).option("delete", "lock");
        self.undo(&unlock.option("skiplock", 1)).await
    }

    pub(super) async fn volumes_on(
        &self,
        target: &Target,
        vmid: Vmid,
    ) -> Result<Vec<String>, Halt> {
        let (runner, limit) = (&self.context.runner, self.context.settings.storage_timeout);
        let listed = remote::volumes(runner, (&target.node, &target.storages), vmid, limit).await;
        listed.map_err(Halt::storage_away)
    }

    /// A migration that is cut short leaves its copies, and a cloud-init volume among them blocks the next.
    pub(super) async fn clear_target(&mut self, open: &OpenStep) -> Result<(), Halt> {
        let Some(target) = &open.footprint.target else { return Ok(()) };
        let mut freed = Vec::new();
        loop {
            let mut copies = self.volumes_on(target, open.vmid).await?;
            copies.retain(|volume| open.has_sent(volume) && remote::is_safe_to_name(volume));
            let (borrowers, node) = (&self.context.borrowers, &self.context.node);
            while let Some((lent, _)) = borrowers.on(node, &target.node, open.vmid, &copies)? {
                copies.retain(|volume| !same_volume(volume, &lent));
            }
            if let Some(volume) = copies.iter().find(|volume| freed.contains(*volume)) {
                return Err(Halt::Setback(pb::Failure::new(
                    pb::Reason::TaskFailed,
                    format!(
                        "{volume} was left behind on {}, and could not be removed",
                        target.node
                    ),
                    "its `imgdel` task in Proxmox says why; then `drover retry`",
                )));
            }
            if copies.is_empty() {
                return Ok(());
            }
            for volume in copies {
                self.say(format!("removing {volume}, which was left behind on {}", target.node));
                let storage = storage_of(&volume).unwrap_or_default();
                self.undo(&Call::free_on(&target.node, storage, &volume)).await?;
                freed.push(volume);
            }
        }
    }

    /// The step is that of a migration to this node, which another node ran.
    pub(super) fn has_arrived(&self, open: &OpenStep) -> bool {
        open.step == Step::Migrate && self.order.recipe.node == *self.context.node.name
    }

    /// A replica's sender cannot lift its lock here, nor does one of release 0.2 free its half copies.
    pub(super) fn untidy_arrival(&self) -> io::Result<Option<OpenStep>> {
        let (recipe, node) = (&self.order.recipe, &self.context.node);
        let sent = recipe.template && recipe.from_template().is_some_and(|origin| origin.migrate);
        if !sent || recipe.node != *node.name {
            return Ok(None);
        }
        let Presence::Ours(config) = self.presence()? else { return Ok(None) };
        let elsewhere = |task: &&pb::TaskRef| task.node != *node.name;
        // One clone and one migration, if all went well.
        let resent = self.entry.report.tasks.iter().filter(elsewhere).count() > 2;
        if config.is_template() || !(resent || config.lock() == Some("migrate")) {
            return Ok(None);
        }
        let drives = config.drives();
        let storages = drives.iter().filter(|_| resent).filter_map(Drive::storage);
        Ok(Some(OpenStep {
            step: Step::Migrate,
            vmid: self.order.vmid,
            footprint: Footprint {
                storages: storages.map(str::to_owned).collect(),
                ..Footprint::default()
            },
            call: CallRecord {
                id: self.context.runner.new_call_id(),
                since_ms: now_ms(),
                ..CallRecord::default()
            },
            undo: None,
            scrapping: false,
        }))
    }

    /// The config moves only after every disk has, so all that is missing is the migration's last act.
    pub(super) async fn finish_arrival(
        &mut self,
        open: &OpenStep,
        config: &Config,
    ) -> Result<(), Halt> {
        // A migration away from here would hold the flock.
        self.expect_unchanged(open.vmid, config)?;
        let halves = self.strays(open, config).await?;
        if self.context.borrowers.of(&self.context.node, open.vmid, &halves)?.is_none() {
            self.free(halves).await?;
        }
        if config.lock() == Some("migrate") {
            self.unlock(open, config).await?;
        }
        Ok(())
    }
}
