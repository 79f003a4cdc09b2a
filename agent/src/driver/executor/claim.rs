//! `Claim`: takes a VM's config from the folder of a node that is gone for good.

use rustix::process::Signal;

use super::Executor;
use crate::driver::steps::check_claim;
use crate::driver::{Condition, Halt, OperationKind, Presence, Result};
use crate::pve::{config_edit, no_quorum};

/// Both writes are atomic and can be repeated, so there is nothing to roll back.
pub async fn claim(exec: &mut Executor) -> Result {
    let (context, vmid) = (exec.context.clone(), exec.guest.vmid());
    let (node, here) = (&context.node, context.node.name.as_str());
    let to = exec.guest.order.operation.recovering().filter(|to| to.node == here).cloned();
    let Some(to) = to else { return Ok(()) };
    if !matches!(exec.presence()?, Presence::Moved(holder) if *holder == to.from) {
        return Ok(());
    }
    let config = node.config_on(&to.from, vmid)?.ok_or(Halt::Lost)?;
    exec.show(format!("taking it from {}", to.from));
    exec.guest.merge_ledger(&config);
    exec.guest.set(Condition::Ready, false);
    if exec.guest.order.is(OperationKind::Replace) {
        // An unfinished replace has lost its way back.
        exec.guest.entry.report.swap = None;
    }
    exec.save(true).await?;

    let members = node.members()?;
    if !members.quorate() {
        return Err(Halt::Retryable(no_quorum()));
    }
    check_claim(&to, &config, &node.storages()?, members.is_online(&to.from))?;
    exec.log(tracing::Level::WARN, format_args!("taking it from the lost node {}", to.from));
    // A migration that the lost node was part of may have left a process here, which would pass for the VM.
    if let Some(process) = node.process_of(vmid) {
        process.signal(Signal::KILL);
        process.exited().await;
    }
    // Before the config moves, so that it never names on this node a volume of the other.
    node.edit_config(&to.from, vmid, &config, |it| {
        config_edit::without_dead_node(it, &to.lost_volumes)
    })?;
    Ok(node.move_config(vmid, &to.from, here)?)
}
