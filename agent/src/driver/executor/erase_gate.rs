//! The one gate for every erase. No command runs without an `Approved`, and only this module makes one.
//!
//! The gate reads off a command what it would erase. It passes a volume that the order's consent names,
//! the original of one that a move has copied, or in a rollback one that the open step has itself made.

use super::Executor;
use super::facts::{self, decide};
use crate::disks::{Disk, Disks};
use crate::driver::steps::checks::no_other_user;
use crate::driver::steps::{Action, Decision, Need, Seen, erase_rules};
use crate::driver::{Guest, OpenStep, Reason, Result, fail, retry};
use crate::pve::{Call, Config, Effects, is_among};

const BUG_HINT: &str = "this is a bug in drover; please report it";

/// A command, with its footprint, that erases nothing it may not.
pub struct Approved(Action);

impl Approved {
    pub fn action(&self) -> &Action {
        &self.0
    }
}

fn effects(exec: &Executor, call: &Call, config: &Config) -> Result<Effects> {
    let vmid = exec.guest.entry.open.as_ref().map_or(exec.guest.vmid(), |open| open.vmid);
    let effects = call.effects(vmid, config, exec.context.node.is_running(vmid));
    effects.or_else(|message| fail(Reason::AgentError, &message, BUG_HINT))
}

/// The consent may have been taken back while the agent was disconnected.
fn lacks_confirmation(exec: &Executor, effects: &Effects) -> bool {
    let needs_consent = exec.guest.order.consent.is_some() && !exec.guest.order.is_disposable();
    needs_consent && *effects != Effects::default() && !exec.context.order_sync.is_current()
}

/// Holds an erasing command back until the orders are known to be current.
pub fn wait_for_coordinator(exec: &Executor, action: &Action) -> Result<Option<Need>> {
    let waits = lacks_confirmation(exec, &effects(exec, &action.call, &exec.config()?)?);
    Ok(waits.then(|| Need::wait(format!("waiting for the coordinator before {}", action.detail))))
}

/// A step's own command. The stamps of what it will erase go into its footprint.
pub async fn approve(exec: &mut Executor, mut action: Action, config: &Config) -> Result<Approved> {
    let effects = effects(exec, &action.call, config)?;
    if effects == Effects::default() {
        return Ok(Approved(action));
    }
    if let Some((node, volume)) = &effects.elsewhere {
        return fail(Reason::AgentError, &format!("no plan names {volume} on {node}"), BUG_HINT);
    }
    exec.guest.stamps = None;
    let disks = facts::disks(exec, config).await?;
    exec.refresh_order()?;
    if lacks_confirmation(exec, &effects)
        || exec.context.node.config(exec.guest.vmid())?.as_ref() != Some(config)
    {
        let message = format!("something changed just before {}", action.detail);
        return retry(Reason::TaskFailed, &message, &erase_rules::hint(&exec.guest.order));
    }
    let is_move = exec.guest.order.destination().is_some() && action.call.frees_only_originals();
    let judge = |guest: &mut Guest, seen: &Seen| match is_move {
        true => no_other_user(&action.footprint.erases, "moved from under it", seen),
        false => check(guest, &effects, &disks, seen),
    };
    decide(exec, Seen::new(config, &[]), judge).await?;
    let stamp = |disk: &Disk| Some((disk.info.volume.clone(), disk.volume.stamp.clone()?));
    action.footprint.stamps = disks.among(&effects.volumes).filter_map(stamp).collect();
    Ok(Approved(action))
}

/// Fails unless the order may have all these effects.
pub fn check(guest: &Guest, effects: &Effects, disks: &Disks, seen: &Seen) -> Decision<()> {
    let (vmid, forced) = (guest.vmid(), seen.config.forced_deletes());
    let mut pending = disks.among(&effects.volumes).filter(|it| forced.contains(&&*it.info.key));
    if let Some(Disk { info, .. }) = pending.find(|it| !erase_rules::may_erase(guest, it)) {
        let message =
            format!("a forced deletion of {} is pending, and would erase {info}", info.key);
        let hint = format!("run `qm set {vmid} --revert {}`, then `drover retry`", info.key);
        return fail(Reason::NotOurs, &message, &hint);
    }
    erase_rules::check_disks(guest, disks.among(&effects.volumes))?;
    let snapshots = seen.config.snapshot_list();
    let mut deleted = snapshots.iter().filter(|it| effects.snapshots.contains(&it.name));
    deleted.try_for_each(|snapshot| erase_rules::check_snapshot(&guest.order, snapshot))?;
    no_other_user(&effects.volumes, "erased", seen)
}

/// A command that rolls back the open step.
pub fn approve_undo(exec: &Executor, call: &Call) -> Result<Approved> {
    let open = exec.guest.entry.open.as_ref();
    let open = open.ok_or_else(|| std::io::Error::other("there is no step to roll back"))?;
    let config = exec.context.node.config(open.vmid)?.unwrap_or_default();
    check_undo(&exec.guest, open, effects(exec, call, &config)?)?;
    Ok(Approved(Action::new(call.clone(), "", None)))
}

/// A template or baking VM that is scrapped loses every volume, so none may have been added by hand.
/// None can be while it is being made, and a destroy that has begun was checked before.
pub async fn check_scrapping(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    let is_exempt = config.is_being_created() || config.lock() == Some("destroyed");
    if !exec.guest.order.is_disposable() || is_exempt {
        return Ok(());
    }
    let mut volumes = config.volumes_of(open.vmid);
    volumes.retain(|volume| !is_among(&open.footprint.erases, volume));
    let disks = facts::disks(exec, config).await?;
    let added = disks.among(&volumes).find(|disk| !erase_rules::may_erase(&exec.guest, disk));
    let Some(Disk { info, .. }) = added else { return Ok(()) };
    let message = format!("{info}, was not erased with the unfinished VM {}", open.vmid);
    fail(Reason::NotOurs, &message, "move that disk to another VM, then run `drover retry`")
}

/// A rollback may erase what its step made or was approved to erase, and what `check_scrapping` has passed.
pub fn check_undo(guest: &Guest, open: &OpenStep, effects: Effects) -> Result {
    let is_unfinished_copy = open.scrapping && guest.order.is_disposable();
    let local = effects.volumes.into_iter().find(|it| !is_unfinished_copy && !open.covers(it));
    let target = open.footprint.target.as_ref().map(|target| &target.node);
    let remote = effects.elsewhere.filter(|(node, it)| Some(node) != target || !open.has_sent(it));
    let Some(volume) = local.or(remote.map(|(_, volume)| volume)) else { return Ok(()) };
    let (command, vmid) = (&open.call.command, open.vmid);
    let message = format!("undoing `{command}` would erase {volume}, which it did not make");
    let hint = format!("see `qm pending {vmid}`, move that disk away, then run `drover retry`");
    fail(Reason::NotOurs, &message, &hint)
}
