//! `Pool`, `Ha` and `HaRules`: joining a resource pool, high availability, and its rules.

use drover_proto::tuning;

use super::{Action, Decision, Need, Seen};
use crate::driver::{Guest, Reason, fail, retry};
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
    let (vmid, options) = (guest.vmid(), &guest.order.settings.ha_options);
    let (call, detail) = match seen.is_ha_resource()? {
        false => (Call::join_ha(vmid, seen.is_running()?), "enrolling it in HA"),
        true if options.is_empty() || seen.ha_config()?.unmet(vmid, options).next().is_none() => {
            return Ok(Need::Done);
        }
        true => (Call::ha_manager(&["set", &format!("vm:{vmid}")]), "changing its HA settings"),
    };
    let options = tuning::pairs(options).map(|(name, value)| (name, value.to_owned()));
    Action::new(call.options(options), detail, None).needed()
}

/// Other VMs' drivers write the same rules at the same time, so one command may be needed again.
const MAX_REWRITES: usize = 10;

pub fn write_ha_rules(guest: &Guest, seen: &Seen) -> Decision {
    let Some(wanted) = seen.wanted_ha_rules()? else {
        let message =
            "the node does not say which Proxmox VE it runs, which decides how HA takes rules";
        return retry(
            Reason::TaskFailed,
            message,
            "see `pveversion` there, then run `drover retry`",
        );
    };
    let held = seen.ha_config()?;
    let (change, harmless_error) = match wanted.next_change(&held) {
        Ok(Some(change)) => (Some(change), None),
        Ok(None) => (wanted.unused_group(&held), Some("is used by service")),
        Err(group) => {
            let message =
                format!("it is in HA group {group}, which is not drover's, and can be in only one");
            let hint = format!(
                "run `ha-manager set vm:{} --delete group`, or use `ha: true`",
                guest.vmid()
            );
            return fail(Reason::NotOurs, &message, &hint);
        }
    };
    let Some((call, detail)) = change else { return Ok(Need::Done) };
    let earlier =
        seen.parts_run.iter().filter(|part| part.starts_with(&format!("{detail} #"))).count();
    let part = format!("{detail} #{}", earlier.min(MAX_REWRITES));
    Action { harmless_error, ..Action::new(call, detail, None) }.part(&part).needed()
}
