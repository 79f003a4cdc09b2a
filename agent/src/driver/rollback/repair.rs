//! Repairs a guest that is whole, but whose last command was interrupted.

use super::leftovers::{self, undo};
use crate::driver::executor::Executor;
use crate::driver::steps::attach;
use crate::driver::{Presence, Result};
use crate::journal::OpenStep;
use crate::pve::drive::is_among;
use crate::pve::{Call, Config, swap};

/// A failed `set` leaves its values pending, for anyone's next `set` to apply.
pub async fn revert_settings(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    let (mut open, mut pending) = (open.clone(), config.pending());
    pending.retain(|key| open.footprint.keys.iter().any(|ours| ours == key));
    if !pending.is_empty() && config.lock().is_none() {
        // Reverting turns a disk that was made for them into an unused one.
        let mut values = config.sections.get("PENDING").cloned().unwrap_or_default();
        values.retain(|key, _| pending.contains(key.as_str()));
        let mut empty_disks = Config { values, ..Config::default() }.volumes();
        empty_disks.retain(|volume| open.has_made(volume));
        open.footprint.erases.extend(empty_disks);
        exec.guest.entry.open.iter_mut().for_each(|held| held.footprint = open.footprint.clone());
        let keys = Vec::from_iter(pending).join(",");
        undo(exec, &Call::set(open.vmid, &config.digest).option("revert", keys)).await?;
    }
    let Presence::Ours(config) = exec.presence_at(open.vmid)? else { return Ok(()) };
    let is_empty_disk = |(key, volume): &(&String, &String)| {
        key.starts_with("unused")
            && open.has_made(volume)
            && is_among(&open.footprint.erases, volume)
    };
    let keys =
        Vec::from_iter(config.values.iter().filter(is_empty_disk).map(|(key, _)| key.clone()));
    // Protection forbids it, and an empty disk is no reason to lift that.
    if !keys.is_empty() && config.lock().is_none() && !config.flag("protection") {
        undo(exec, &Call::set(open.vmid, &config.digest).deleting(&keys)).await?;
    }
    leftovers::free_all(exec, &open, &config).await
}

/// An interrupted `delsnapshot` leaves its lock, and can be run again once that is lifted.
pub async fn unlock_snapshots(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    if config.lock() == Some("snapshot-delete")
        && exec.context.node.lock_holder(open.vmid).is_none()
    {
        unlock(exec, open, config).await?;
    }
    Ok(())
}

async fn unlock(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    let unlock = Call::set(open.vmid, &config.digest).option("delete", "lock");
    undo(exec, &unlock.option("skiplock", 1)).await
}

/// `qm disk move` renames the volume first and has no rollback, so an interrupted one is carried through.
pub async fn finish_disk_move(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    let mut new = exec.guest.open_swap().into_iter().flat_map(|swap| swap::disks_in(&swap.new));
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
    if config.lock() == Some("migrate") {
        unlock(exec, open, config).await?;
    }
    Ok(())
}
