//! Picks a step's function by who owns the VMID. Only `Mark` ever changes a VM that is not ours.

use super::{
    Decision, Need, Seen, adopt, checks, configure, create, delete, discard, membership, moves,
    power, record, replace, replicate, template,
};
use crate::driver::{Goal, Guest, Halt, Presence, Reason, Step, marker_lost, retry};
use crate::pve::failures::no_quorum;

pub fn need(step: Step, presence: &Presence, guest: &mut Guest, seen: &Seen) -> Decision {
    use Presence::{Absent, Foreign, MarkerLost, Moved, NoQuorum, Ours};
    match presence {
        Foreign(_) | Absent if step == Step::Mark => adopt::mark(guest, seen),
        Foreign(_) | Absent | MarkerLost if step == Step::Unmark => Ok(Need::Done),
        Ours(_) => for_own_guest(step, guest, seen),
        NoQuorum => Ok(wait_for_quorum()),
        MarkerLost => Err(Halt::Failed(marker_lost(guest)).into()),
        Moved(node) => moves::hand_over(guest, node, seen),
        Foreign(_) | Absent if guest.order.goal == Goal::Absent => Ok(Need::Done),
        _ if !guest.entry.may_build && guest.was_created() => Err(Halt::Lost.into()),
        _ if !step.creates_guest() => {
            let message = format!("VM {} disappeared while it was being built", guest.vmid());
            retry(Reason::TaskFailed, &message, "`drover retry` makes it again")
        }
        Foreign(holder) => create::under_taken_vmid(step, holder, guest, seen),
        Absent => create::create(guest, seen),
    }
}

fn for_own_guest(step: Step, guest: &mut Guest, seen: &Seen) -> Decision {
    if guest.order.goal == Goal::Absent {
        checks::may_lose_disks(guest, seen)?;
    } else if guest.order.goal == Goal::Present {
        moves::check_node(guest)?;
    }
    // Halfway through its making, a config can look as if nothing were left to do.
    if !seen.has_acted()
        && let Some(wait) = checks::config_lock(guest.vmid(), seen.config, seen)?
    {
        return Ok(wait);
    }
    match step {
        Step::Clone => Ok(create::note_system_disks(guest, seen.config)),
        Step::Migrate => template::migrate(guest, seen),
        Step::Template => template::convert(guest, seen),
        Step::Configure => configure::configure(guest, seen),
        Step::Grow => configure::grow(guest, seen),
        Step::Record => record::record(guest, seen),
        Step::Start => power::start(guest, seen),
        Step::Shutdown => power::shutdown(guest, seen),
        Step::Pool => membership::join_pool(guest, seen),
        Step::Ha => membership::join_ha(guest, seen),
        Step::HaRules => membership::write_ha_rules(guest, seen),
        Step::Replicate => replicate::replicate(guest, seen),
        Step::MoveDisk => moves::move_disk(guest, seen),
        Step::CloudInit => moves::remake_cloud_init(guest, seen),
        Step::MoveVm => moves::move_vm(guest, seen),
        Step::DeleteSnapshots | Step::Restore | Step::Detach | Step::Move | Step::Fit => {
            replace::swap_disks(step, guest, seen)
        }
        Step::Discard => discard::discard(guest, seen),
        Step::Unmark => adopt::unmark(guest, seen),
        Step::LeaveHa | Step::Stop | Step::Destroy => delete::delete(step, guest, seen),
        // The first two are done once the guest is ours, and the others run no command.
        Step::Import
        | Step::Mark
        | Step::Fetch
        | Step::Snippets
        | Step::Ready
        | Step::Bake
        | Step::Export
        | Step::Claim
        | Step::Firewall => Ok(Need::Done),
    }
}

/// What to wait for after all, once a step has decided on a command.
pub fn recheck(presence: &Presence, guest: &Guest, seen: &Seen) -> Decision<Option<Need>> {
    if let Presence::Ours(config) = presence {
        if let Some(wait) = checks::any_lock(guest.vmid(), config, seen)? {
            return Ok(Some(wait));
        }
        // Someone's command may have come and gone while the storage was being asked.
        if seen.config_of(guest.vmid())?.as_ref() != Some(config) {
            return Ok(Some(checks::check_again(guest)));
        }
    }
    // Without quorum, destroy frees the disks and then cannot remove the config.
    Ok((!seen.is_quorate()?).then(wait_for_quorum))
}

fn wait_for_quorum() -> Need {
    Need::wait_or_fail("waiting for the cluster to regain quorum", no_quorum())
}
