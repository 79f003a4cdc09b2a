//! `Executor`: one guest, with access to its node, its journal file and its latest order.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use drover_proto::{Vmid, logging, now_ms};
use tokio::sync::watch;
use tonic::transport::Channel;

use crate::context::Context;
use crate::disks::History;
use crate::driver::steps::checks::WHEN_DONE_HINT;
use crate::driver::{Goal, Guest, Halt, Order, Presence, Reason, Result, Wait, marker_lost, retry};
use crate::journal::{CallRecord, Target};
use crate::pve::{Config, Holder, remote};
use crate::queue::Permit;

/// A guest's latest order; `None` once it is withdrawn.
pub type Orders = watch::Receiver<Option<Order>>;

pub struct Executor {
    pub context: Arc<Context>,
    pub orders: Orders,
    pub guest: Guest,
    /// The last command's permit, kept for the next unless something must be waited for first.
    pub permit: Option<Permit>,
    /// A listing of volumes from before this may still show what a rollback has since freed.
    pub stale_before: Instant,
    /// A command has worked since the last retry.
    pub made_progress: bool,
    /// The id of the command whose step has already been reopened once.
    pub reopened: String,
    /// The guests whose state the last decision rested on, by uid.
    pub sources: BTreeMap<String, watch::Receiver<()>>,
}

impl Executor {
    pub fn new(context: Arc<Context>, orders: Orders, guest: Guest, stale_before: Instant) -> Self {
        let (permit, made_progress, reopened, sources) = Default::default();
        Self { context, orders, guest, permit, stale_before, made_progress, reopened, sources }
    }

    /// Takes in what may change without a new revision.
    pub fn refresh_order(&mut self) -> Result {
        let (latest, order) = (self.orders.borrow(), &mut self.guest.order);
        let latest = latest.as_ref().filter(|it| it.revision <= order.revision);
        let latest = latest.ok_or(Halt::Superseded)?;
        (order.start_after, order.preset) = (latest.start_after.clone(), latest.preset.clone());
        (order.consent, order.protection) = (latest.consent.clone(), latest.protection.clone());
        order.ha_rules.clone_from(&latest.ha_rules);
        order.peers.clone_from(&latest.peers);
        self.guest.merge_protection();
        Ok(())
    }

    /// Every wait goes through here, so that none outlasts a `cancel`.
    pub async fn unless_superseded<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let (mut orders, revision) = (self.orders.clone(), self.guest.order.revision);
        tokio::select! {
            biased;
            _ = orders.wait_for(|order| order.as_ref().is_none_or(|order| order.revision > revision)) => Err(Halt::Superseded),
            done = work => Ok(done),
        }
    }

    /// Waits for a connection to the coordinator. `purpose` says what for.
    pub async fn channel(&mut self, purpose: &str) -> Result<Channel> {
        self.show_wait(Wait::Other, format!("waiting for the coordinator, {purpose}"));
        let mut channels = self.context.channel.subscribe();
        let connected = async { channels.wait_for(Option::is_some).await.ok()?.clone() };
        self.unless_superseded(connected).await?.ok_or(Halt::Superseded)
    }

    /// The guest's config, for a step that waits on a guest which has been started.
    pub fn own_config(&self) -> Result<Config> {
        match self.presence()? {
            Presence::Ours(config) => Ok(config),
            Presence::MarkerLost => Err(Halt::Failed(marker_lost(&self.guest))),
            _ => Err(Halt::Lost),
        }
    }

    /// Appends the guest's entry to the journal.
    pub async fn save(&self, synced: bool) -> io::Result<()> {
        let saved = self.context.journal.append(&self.guest.order.uid, &self.guest.entry, synced);
        let unsaved = |why| io::Error::other(format!("the agent cannot write its journal: {why}"));
        saved.await.map_err(unsaved)
    }

    /// The journal's record of a command that begins now.
    pub fn new_record(&self) -> CallRecord {
        let id = self.context.runner.new_call_id();
        CallRecord { id, since_ms: now_ms(), ..Default::default() }
    }

    pub fn log(&self, level: tracing::Level, message: impl std::fmt::Display) {
        let Order { fleet, name, vmid, .. } = &self.guest.order;
        let fleet = Some(fleet.as_str()).filter(|fleet| !fleet.is_empty());
        logging::Guest { fleet, vm: name, vmid: *vmid, node: &self.guest.node }.log(level, message);
    }

    /// Reports what the driver does or waits for.
    pub fn show(&mut self, detail: impl Into<String>) {
        self.show_wait(Wait::None, detail);
    }

    pub fn show_wait(&mut self, wait: Wait, detail: impl Into<String>) {
        self.guest.entry.report.set_wait(wait);
        self.guest.entry.report.detail = detail.into();
        self.publish();
    }

    pub fn publish(&self) {
        self.share_disk_history();
        self.context.reports.put(self.guest.vmid().get(), &self.guest.entry.report);
    }

    pub fn share_disk_history(&self) {
        self.context.disk_histories.set(&self.guest.order.uid, Some(self.disk_history()));
    }

    pub fn disk_history(&self) -> History {
        self.guest.disk_history(self.source_vmid())
    }

    /// Of the template that the guest is cloned from.
    pub fn source_vmid(&self) -> Option<Vmid> {
        let origin = self.guest.order.spec.from_template()?;
        self.context
            .reports
            .state_of(&origin.uid)
            .map_or(origin.vmid, |(vmid, _)| vmid)
            .try_into()
            .ok()
    }

    /// Of whatever is under the guest's VMID on this node; empty if nothing is.
    pub fn config(&self) -> io::Result<Config> {
        Ok(self.context.node.config(self.guest.vmid())?.unwrap_or_default())
    }

    pub fn is_running(&self) -> bool {
        self.context.node.is_running(self.guest.vmid())
    }

    pub fn presence_at(&self, vmid: Vmid) -> io::Result<Presence> {
        Ok(Presence::of(&self.guest, vmid, self.context.node.holder(vmid)?))
    }

    pub fn presence(&self) -> io::Result<Presence> {
        let Guest { order, entry, .. } = &self.guest;
        let presence = self.presence_at(order.vmid)?;
        // A replica that was rolled back after it had arrived can be made again only by the node that sent it.
        let is_unmade =
            order.goal == Goal::Present && !self.guest.was_created() && entry.open.is_none();
        if presence == Presence::Absent
            && let Some(origin) = order.spec.from_template().filter(|it| it.migrate && is_unmade)
            && let Ok(source) = Vmid::try_from(origin.vmid)
            && let Holder::Elsewhere(sender, _) = self.context.node.holder(source)?
            && entry.report.tasks.iter().any(|task| task.node == *sender)
        {
            return Ok(Presence::Moved(sender));
        }
        Ok(presence)
    }

    /// Whoever holds the flock is alive, and may be about to finish what looks abandoned.
    pub fn ensure_unchanged(&self, vmid: Vmid, config: &Config) -> Result {
        let message = match self.context.node.vm_flock(vmid) {
            Some(flock) => format!("VM {vmid} is locked by {}", flock.holder()),
            None if self.context.node.config(vmid)?.as_ref() == Some(config) => return Ok(()),
            None => format!("VM {vmid} changed while it was being rolled back"),
        };
        retry(Reason::Locked, &message, WHEN_DONE_HINT)
    }

    /// The volumes of a VMID on these storages, from listings that began no earlier than `since`.
    pub async fn volumes(&self, vmid: Vmid, ids: &[String], since: Instant) -> Result<Vec<String>> {
        let mut found = Vec::new();
        for storage in self.context.node.storages()?.iter().filter(|it| ids.contains(&it.id)) {
            let listed = self.context.storages.volumes(storage, since).await;
            let listed = listed.map_err(Halt::storage_unavailable)?;
            found.extend(listed.iter().filter(|it| it.vmid == vmid.get()).map(|it| it.id.clone()));
        }
        Ok(found)
    }

    /// The same on the target of a migration.
    pub async fn volumes_on(&self, target: &Target, vmid: Vmid) -> Result<Vec<String>> {
        let (runner, limit) = (&self.context.runner, self.context.settings.storage_timeout);
        let listed = remote::volumes(runner, (&target.node, &target.storages), vmid, limit).await;
        listed.map_err(Halt::storage_unavailable)
    }
}
