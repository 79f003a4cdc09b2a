//! `Firewall`: writes a VM's rules, and keeps the addresses of the groups they name up to date.

use std::time::{Duration, Instant};

use super::Executor;
use crate::driver::steps::checks::WHEN_DONE_HINT;
use crate::driver::{Goal, Halt, Presence, Reason, Result, Wait, fail};
use crate::pve::no_quorum;

/// pmxcfs tells nobody when a lock is released.
const LOCK_POLL: Duration = Duration::from_millis(250);

/// The file is replaced in one step, so there is nothing to roll back.
pub async fn write(exec: &mut Executor) -> Result {
    let (context, vmid, began) = (exec.context.clone(), exec.guest.vmid(), Instant::now());
    loop {
        exec.refresh_order()?;
        let Presence::Ours(config) = exec.presence()? else { return Err(Halt::Lost) };
        if !context.node.members()?.quorate() {
            return Err(Halt::Retryable(no_quorum()));
        }
        let order = &exec.guest.order;
        let written = context.node.edit_firewall(vmid, |file| {
            order.removals.firewall_options.iter().for_each(|key| file.unset_option(key));
            match &order.settings.firewall {
                Some(firewall) => file.apply(firewall, &config, &order.peers),
                None => file.withdraw(),
            }
        })?;
        if written {
            return Ok(());
        }
        let what = format!("someone is editing the firewall of VM {vmid}");
        if began.elapsed() > context.settings.lock_timeout {
            return fail(Reason::Locked, &what, WHEN_DONE_HINT);
        }
        exec.show_wait(Wait::Other, format!("waiting: {what}"));
        exec.unless_superseded(tokio::time::sleep(LOCK_POLL)).await?;
    }
}

/// For a VM at rest, whose rules are left as they are. False when it should be tried again.
pub fn follow(exec: &Executor) -> Result<bool> {
    let order = &exec.guest.order;
    if order.peers.is_empty()
        || order.goal == Goal::Released
        || !matches!(exec.presence()?, Presence::Ours(_))
    {
        return Ok(true);
    }
    Ok(exec.context.node.edit_firewall(order.vmid, |file| file.follow(&order.peers))?)
}
