//! Finds and frees the volumes that a step left behind.

use std::time::Instant;

use drover_proto::Vmid;

use crate::driver::executor::{Executor, command, erase_gate};
use crate::driver::{Halt, OpenStep, Presence, Reason, Result, retry};
use crate::pve::{Call, Config, is_among, no_quorum, remote, same_volume, storage_of};

const FREE_HINT: &str = "its `imgdel` task in Proxmox says why; then run `drover retry`";

/// Runs one command of a rollback, if the gate approves it.
pub async fn undo(exec: &mut Executor, call: &Call) -> Result {
    let approved = erase_gate::approve_undo(exec, call)?;
    command::run_undo(exec, &approved).await
}

/// Without quorum nobody can tell whether a VMID is free, so the rollback stays open until it is back.
pub fn known_presence(exec: &Executor, vmid: Vmid) -> Result<Presence> {
    match exec.presence_at(vmid)? {
        Presence::NoQuorum => Err(Halt::Retryable(no_quorum())),
        presence => Ok(presence),
    }
}

/// Volumes that the step made or was to erase, and that the config does not name.
pub async fn find(exec: &Executor, open: &OpenStep, config: &Config) -> Result<Vec<String>> {
    let (footprint, named) = (&open.footprint, config.volumes());
    let mut storages = footprint.storages.clone();
    storages.extend(footprint.erases.iter().filter_map(|it| storage_of(it)).map(str::to_owned));
    let mut volumes = exec.volumes(open.vmid, &storages, Instant::now()).await?;
    volumes.retain(|it| open.covers(it) && !is_among(&named, it));
    // A later volume of the same name is not the one that was to be erased.
    for (volume, stamp) in &footprint.stamps {
        if let Some(storage) = storage_of(volume).filter(|_| is_among(&volumes, volume)) {
            let now =
                exec.context.storages.stamps(storage, [volume.clone()].into(), Instant::now());
            let now = now.await.map_err(Halt::storage_unavailable)?;
            if !now.get(volume).is_some_and(|now| now.matches(stamp)) {
                volumes.retain(|it| !same_volume(it, volume));
            }
        }
    }
    without_attached(exec, &exec.guest.node, open.vmid, volumes)
}

/// Whatever its name, a volume on `node` that another guest has attached is that guest's.
fn without_attached(
    exec: &Executor,
    node: &str,
    vmid: Vmid,
    mut volumes: Vec<String>,
) -> Result<Vec<String>> {
    let context = &exec.context;
    while let Some((used, _)) = context.volume_users.on(&context.node, node, vmid, &volumes)? {
        volumes.retain(|volume| !same_volume(volume, &used));
    }
    Ok(volumes)
}

pub async fn free(exec: &mut Executor, vmid: Vmid, volume: &str) -> Result {
    exec.show(format!("removing {volume}, which was left behind"));
    undo(exec, &Call::free(volume)).await?;
    // `pvesm free` exits 0 even when its task fails.
    let Some(storage) = storage_of(volume) else { return Ok(()) };
    let left = exec.volumes(vmid, &[storage.to_owned()], Instant::now()).await?;
    if left.iter().any(|it| it == volume) {
        let message = format!("{volume} was left behind, and `pvesm free` did not remove it");
        return retry(Reason::TaskFailed, &message, FREE_HINT);
    }
    Ok(())
}

pub async fn free_all(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result {
    for volume in find(exec, open, config).await? {
        free(exec, open.vmid, &volume).await?;
    }
    Ok(())
}

/// With no config under the VMID, anyone may take it, and their first disk has the name that ours had.
pub async fn free_unclaimed(exec: &mut Executor, open: &OpenStep) -> Result {
    for volume in find(exec, open, &Config::default()).await? {
        if known_presence(exec, open.vmid)? == Presence::Absent {
            free(exec, open.vmid, &volume).await?;
        }
    }
    Ok(())
}

/// An interrupted migration leaves its copies, and a cloud-init volume among them blocks the next.
pub async fn free_on_target(exec: &mut Executor, open: &OpenStep) -> Result {
    let Some(target) = &open.footprint.target else { return Ok(()) };
    let (node, mut freed) = (&target.node, Vec::new());
    loop {
        let mut copies = exec.volumes_on(target, open.vmid).await?;
        copies.retain(|volume| open.has_sent(volume) && remote::is_safe_to_name(volume));
        let copies = without_attached(exec, node, open.vmid, copies)?;
        if let Some(volume) = copies.iter().find(|volume| freed.contains(*volume)) {
            let message = format!("{volume} was left behind on {node}, and could not be removed");
            return retry(Reason::TaskFailed, &message, FREE_HINT);
        }
        if copies.is_empty() {
            return Ok(());
        }
        for volume in copies {
            exec.show(format!("removing {volume}, which was left behind on {node}"));
            undo(exec, &Call::free_on(node, storage_of(&volume).unwrap_or_default(), &volume))
                .await?;
            freed.push(volume);
        }
    }
}
