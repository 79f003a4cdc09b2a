//! Watches a guest at rest, and keeps the ledger in its notes up to date.
//! One that was stopped or deleted by hand stays so until an operator says otherwise.

use std::time::{Duration, Instant};

use super::executor::{Executor, decide, facts, firewall};
use super::ownership::{Presence, marker_lost};
use super::step_loop::run_step;
use super::steps::{self, Need, Seen};
use super::{Condition, Failure, Goal, Guest, Halt, Reason, Result, State, Step, rollback};
use crate::context::RunningCheck;
use crate::pve::drive::Slots;

/// How often a rollback, or a read of the disks, that could not be finished is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(30);

/// Just under a tick, so that changes to other guests do not have this one's process checked more often.
const PROCESS_CHECK_PAUSE: Duration = Duration::from_millis(900);

/// The last that was seen of a guest's disks.
#[derive(Default)]
struct DiskStatus {
    slots: Option<Slots>,
    /// Why it has no boot disk, if it has none.
    no_boot_disk: Option<String>,
    /// When asking its storage, or writing its ledger, last failed.
    failed_at: Option<Instant>,
}

/// Returns when there is a new order, or work on this one again.
pub async fn observe(exec: &mut Executor) {
    let (context, vmid) = (exec.context.clone(), exec.guest.vmid());
    let mut cluster = context.watcher.cluster.subscribe();
    let (mut seen, mut rollback_tried) = (None, Instant::now());
    let is_gone = exec.guest.entry.report.state() == State::Gone;
    let (mut process, mut disks) = (RunningCheck::default(), DiskStatus::default());
    loop {
        let listed = cluster.borrow_and_update().get(&vmid).cloned();
        let now = Some((listed, process.is_running(&context.node, vmid)));
        if !is_gone && seen != now {
            let before = exec.guest.entry.report.state();
            let disks_known = match check_disks(exec, &mut disks).await {
                Err(Halt::Superseded) => return,
                Err(_) => {
                    disks.failed_at = Some(Instant::now());
                    false
                }
                Ok(known) => known,
            };
            let has_followed = firewall::follow(exec).unwrap_or(false);
            if update_state(exec, &disks).unwrap_or(false) && disks_known && has_followed {
                seen = now;
            }
            let state = exec.guest.entry.report.state();
            if state == State::Working && exec.guest.has_work() {
                // It has come back while half built; the pause keeps a disagreement from spinning.
                _ = exec.unless_superseded(cluster.changed()).await;
                return;
            }
            if state == State::Missing && before != State::Missing {
                _ = exec.save(true).await;
            }
        }
        exec.publish();
        if exec.guest.entry.open.is_some() && rollback_tried.elapsed() > RETRY_PAUSE {
            _ = rollback::recover(exec).await;
            let report = &mut exec.guest.entry.report;
            (report.step, report.detail, report.wait) = Default::default();
            (seen, rollback_tried) = (None, Instant::now());
        }
        let mut orders = exec.orders.clone();
        let at_rest = seen.as_ref().filter(|_| exec.guest.entry.open.is_none());
        let guest_changed = async {
            // Nearly every tick finds the guest as it was, and should cost no more than finding that.
            let mut checked = Instant::now();
            while cluster.changed().await.is_ok()
                && let Some((listed, running)) = at_rest
                && cluster.borrow().get(&vmid) == listed.as_ref()
            {
                if checked.elapsed() > PROCESS_CHECK_PAUSE {
                    if process.is_running(&context.node, vmid) != *running {
                        break;
                    }
                    checked = Instant::now();
                }
            }
        };
        // An order may be amended without a new revision.
        let order_changed = async {
            tokio::select! { () = guest_changed => false, _ = orders.changed() => true }
        };
        if exec.unless_superseded(order_changed).await.unwrap_or(true) {
            return;
        }
    }
}

/// False when the disks should be checked again soon, although nothing may change.
async fn check_disks(exec: &mut Executor, status: &mut DiskStatus) -> Result<bool> {
    // A config that is just being moved cannot be read, which is no reason to pause.
    let Ok(presence) = exec.presence() else { return Ok(false) };
    let Presence::Ours(config) = presence else {
        *status = DiskStatus::default();
        return Ok(true);
    };
    exec.guest.merge_ledger(&config);
    if exec.guest.order.is_disposable() || config.lock().is_some() {
        return Ok(true);
    }
    if status.failed_at.is_some_and(|at| at.elapsed() < RETRY_PAUSE) {
        return Ok(false);
    }
    let (vmid, disks) = (exec.guest.vmid(), facts::disks(exec, &config).await?);
    // Someone's command may have freed a disk and not yet written the config.
    if exec.ensure_unchanged(vmid, &config).is_err() {
        return Ok(false);
    }
    status.slots = Some(disks.slots(&config));
    status.no_boot_disk = disks.missing_boot_disk(&config);
    if exec.guest.entry.open.is_some()
        || matches!(decide(exec, Seen::new(&config, &[]), steps::record).await?, Need::Done)
    {
        return Ok(true);
    }
    if !exec.context.node.members()?.quorate() {
        return Ok(false);
    }
    let written = run_step(exec, Step::Record).await;
    (exec.permit, exec.guest.entry.report.step) = Default::default();
    if let Err(Halt::Failed(failure) | Halt::Retryable(failure)) = &written {
        exec.log(tracing::Level::WARN, format!("cannot list its disks in its notes: {failure}"));
        // A config that changed meanwhile is worth another try at once.
        let unchanged = exec.context.node.config(vmid)?.as_ref() == Some(&config);
        status.failed_at = unchanged.then(Instant::now);
        return Ok(false);
    }
    written.map(|()| true)
}

/// False when the state cannot be told for now.
fn update_state(exec: &mut Executor, disks: &DiskStatus) -> Result<bool> {
    let (context, presence, guest) = (exec.context.clone(), exec.presence()?, &mut exec.guest);
    let (vmid, is_template) = (guest.vmid(), guest.order.spec.template);
    let mut failure = failure_at_rest(guest, &presence, disks.no_boot_disk.as_deref());
    let should_exist =
        guest.was_created() && !matches!(guest.order.goal, Goal::Absent | Goal::Released);
    let report = &mut guest.entry.report;
    (report.node, report.drift, report.detail, report.wait) = Default::default();
    let state = match presence {
        Presence::NoQuorum if failure.is_none() => return Ok(false),
        Presence::Moved(node) => {
            // A migration that ends in an error may have arrived all the same. The next node goes on from there.
            failure.take_if(|_| guest.order.operation.moving().is_some_and(|to| to.node == *node));
            report.node = node.to_string();
            State::Moved
        }
        Presence::MarkerLost => {
            failure = Some(marker_lost(guest));
            State::Failed
        }
        Presence::Foreign(holder) if should_exist => {
            report.detail = format!("VMID {vmid} now belongs to {holder}");
            State::Missing
        }
        Presence::Absent if should_exist => {
            report.detail = format!("VM {vmid} is no longer in the cluster");
            State::Missing
        }
        _ if failure.is_some() => State::Failed,
        Presence::Ours(config) if report.settled_revision >= report.revision => {
            if !guest.order.is_disposable() {
                let expected = facts::expected_config(exec, &config, false)?;
                exec.guest.entry.report.drift =
                    expected.drift(&context.node, &config, disks.slots.clone())?;
                context.expected_configs.set(&exec.guest.order.uid, Some(expected));
            }
            let running = context.node.is_running(vmid);
            if !is_template {
                exec.guest.set(Condition::Started, running);
                exec.guest.set(Condition::Ready, running);
            }
            if running || is_template { State::Ready } else { State::Stopped }
        }
        _ => State::Working,
    };
    exec.guest.entry.report.set_state(state);
    exec.guest.entry.report.failure = failure;
    Ok(true)
}

/// The failure that ended the last revision, brought up to date with what is seen now.
pub fn failure_at_rest(
    guest: &mut Guest,
    presence: &Presence,
    no_boot_disk: Option<&str>,
) -> Option<Failure> {
    // Putting the marker back is the whole remedy, but an edit of its notes must not erase a VM.
    let repaired = guest.entry.failure.take_if(|failure| {
        failure.reason() == Reason::MarkerLost && matches!(presence, Presence::Ours(_))
    });
    if repaired.is_some() && guest.order.goal == Goal::Absent {
        let vmid = guest.vmid();
        let message =
            format!("VM {vmid} was not deleted, as its marker was missing; the marker is back");
        let hint = "`drover destroy` now deletes it";
        guest.entry.failure = Some(Failure::new(Reason::MarkerLost, message, hint));
    }
    let settled = guest.entry.report.settled_revision >= guest.entry.report.revision;
    match (guest.entry.failure.clone(), no_boot_disk) {
        (Some(mut failure), Some(why)) if failure.message != why => {
            failure.message += &format!("; {why}");
            if failure.reason() == Reason::Cancelled && guest.open_swap().is_none() {
                failure.hint = steps::no_boot_disk(guest, why).hint;
            }
            Some(failure)
        }
        (None, Some(why)) if settled => Some(steps::no_boot_disk(guest, why)),
        (failure, _) => failure,
    }
}
