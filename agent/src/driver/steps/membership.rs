//! `Pool` and `Ha`: joining a resource pool, and high availability.

use super::{Action, Decision, Need, Seen};
use crate::driver::Guest;
use crate::pve::Call;

pub fn join_pool(guest: &Guest, seen: &Seen) -> Decision {
    let Some(pool) = &guest.order.settings.pool else { return Ok(Need::Done) };
    let (vmid, pools) = (guest.vmid(), seen.pools()?);
    if pools.get(pool).is_some_and(|members| members.contains(&vmid)) {
        return Ok(Need::Done);
    }
    let is_flat = seen.pve_version()?.starts_with("8.0");
    let join = if is_flat { Call::join_flat_pool } else { Call::join_pool };
    let is_in_another = pools.values().any(|members| members.contains(&vmid));
    let call = join(vmid, pool).maybe("allow-move", is_in_another.then_some("1"));
    Action::new(call, format!("joining pool {pool}"), None).needed()
}

pub fn join_ha(guest: &Guest, seen: &Seen) -> Decision {
    if seen.is_ha_resource()? {
        return Ok(Need::Done);
    }
    let call = Call::join_ha(guest.vmid(), seen.is_running()?);
    Action::new(call, "enrolling it in HA", None).needed()
}
