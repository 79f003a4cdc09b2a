//! Repairs a guest that is whole, but whose last command was interrupted.

use super::leftovers::{self, undo};
use super::plan::{self, Revert};
use crate::driver::executor::Executor;
use crate::driver::steps::attach;
use crate::driver::{OpenStep, Presence, Result};
use crate::pve::{Call, Config, disk_swap};

/// A failed `set` leaves its values pending, for anyone's next `set` to apply.
pub async fn revert_settings(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    let mut open = open.clone();
    if let Some(Revert { keys, empty_disks }) = plan::pending_to_revert(&open, config) {
        open.footprint.erases.extend(empty_disks);
        exec.guest.entry.open.iter_mut().for_each(|held| held.footprint = open.footprint.clone());
        undo(exec, &Call::set(open.vmid, &config.digest).reverting(&keys)).await?;
    }
    let Presence::Ours(config) = exec.presence_at(open.vmid)? else { return Ok(()) };
    let keys = plan::unused_to_erase(&open, &config);
    if !keys.is_empty() {
        undo(exec, &Call::set(open.vmid, &config.digest).deleting(&keys)).await?;
    }
    leftovers::free_all(exec, &open, &config).await
}

/// An interrupted `delsnapshot` leaves its lock, and can be run again once that is lifted.
pub async fn unlock_snapshots(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    let is_abandoned = config.lock() == Some("snapshot-delete")
        && exec.context.node.lock_holder(open.vmid).is_none();
    if is_abandoned { unlock(exec, open, config).await } else { Ok(()) }
}

pub async fn unlock(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    let unlock = Call::set(open.vmid, &config.digest).option("delete", "lock");
    undo(exec, &unlock.option("skiplock", 1)).await
}

/// `qm disk move` renames the volume first and has no rollback, so an interrupted one is carried through.
pub async fn finish_disk_move(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    let mut new =
        exec.guest.open_swap().into_iter().flat_map(|swap| disk_swap::disks_in(&swap.new));
    let moving =
        new.find(|it| open.footprint.keys.contains(&it.key) && config.get(&it.key).is_none());
    let Some(disk) = moving else { return Ok(()) };
    if let Some(pending) = config.with_pending().get(&disk.key) {
        return undo(exec, &Call::set(open.vmid, &config.digest).option(&disk.key, pending)).await;
    }
    let [renamed] = &leftovers::find(exec, open, config).await?[..] else { return Ok(()) };
    undo(exec, &attach(open.vmid, config, &disk, renamed)).await
}

/// The config moves only after every disk has, so all that is missing is the migration's last act.
pub async fn finish_arrival(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    // A migration away from here would hold the flock.
    exec.ensure_unchanged(open.vmid, config)?;
    let partial_copies = leftovers::find(exec, open, config).await?;
    if exec.context.volume_users.of(&exec.context.node, open.vmid, &partial_copies)?.is_none() {
        for volume in partial_copies {
            leftovers::free(exec, open.vmid, &volume).await?;
        }
    }
    if config.lock() == Some("migrate") { unlock(exec, open, config).await } else { Ok(()) }
}
