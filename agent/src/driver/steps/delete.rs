//! `LeaveHa`, `Stop` and `Destroy`.

use super::power::{clean_shutdown, wait_for_ha};
use super::{Action, Decision, Need, Seen, erase_rules};
use crate::driver::{Goal, Guest};
use crate::journal::{Footprint, Step};
use crate::pve::Call;

pub fn delete(step: Step, guest: &Guest, seen: &Seen) -> Decision {
    let (vmid, config) = (guest.vmid(), seen.config);
    // An update, too, may take the VM out of HA.
    if guest.order.goal == Goal::Absent {
        erase_rules::check_disks(guest, &seen.disks()?.all)?;
    }
    match step {
        Step::LeaveHa if seen.is_ha_resource()? => {
            Action::new(Call::leave_ha(vmid), "taking it out of HA", None).needed()
        }
        Step::Stop => stop(guest, seen),
        Step::Destroy => {
            let action = Action::on(config, Call::destroy(vmid).option("purge", 1), "erasing it");
            // A disk that only a snapshot names is not freed.
            let (erases, leaves_some) = (config.volumes_of(vmid), config.snapshots() > 0);
            let footprint = Footprint { erases, leaves_some, ..Footprint::default() };
            Action { footprint, ..action }.needed()
        }
        _ => Ok(Need::Done),
    }
}

fn stop(guest: &Guest, seen: &Seen) -> Decision {
    let (vmid, config) = (guest.vmid(), seen.config);
    // A replica inherits its template's protection, and must, for the VMs cloned from it.
    if config.flag("protection") {
        let call = Call::set(vmid, &config.digest).option("protection", 0);
        return Action::on(config, call, "lifting its protection").needed();
    }
    if !seen.is_running()? {
        return Ok(Need::Done);
    }
    if seen.has_acted() && seen.is_ha_resource()? {
        return Ok(wait_for_ha(guest, "stop"));
    }
    // Its own disks are about to be erased; one that outlives it should be left clean.
    let is_another_s = |volume: &String| config.owner_of(volume).is_some_and(|it| it != vmid);
    let passed_through =
        config.drives().iter().any(|it| it.kind().is_some() && it.storage().is_none());
    if passed_through || config.volumes().iter().any(is_another_s) {
        return clean_shutdown(guest, config);
    }
    Action::on(config, Call::stop(vmid), "stopping").needed()
}
