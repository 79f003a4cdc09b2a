//! `Replicate`: makes, changes and removes a VM's replication jobs.

use super::{Action, Decision, Need, Seen, erase_rules};
use crate::driver::{Goal, Guest};
use crate::pve::Call;
use crate::pve::replication::{COMMENT, Change, changes};
use crate::queue::Weight;

pub fn replicate(guest: &mut Guest, seen: &Seen) -> Decision {
    let (jobs, members) = (seen.replication_jobs()?, seen.members()?);
    let is_deleted = guest.order.goal == Goal::Absent;
    if is_deleted {
        // The replicas go only if the disks may.
        erase_rules::check_disks(guest, &seen.disks()?.all)?;
    }
    let wanted = guest.order.settings.replication.clone().filter(|_| !is_deleted);
    let member = |name: &str| members.iter().find(|it| it.name == name);
    let with_settings = |call: Call| {
        let rate = wanted.as_ref().map(|it| it.rate.as_str()).filter(|rate| !rate.is_empty());
        call.maybe("schedule", wanted.as_ref().map(|it| it.schedule.as_str())).maybe("rate", rate)
    };
    let action = |call, detail: String| Action::new(call, &detail, None).part(&detail);
    if let Some(change) =
        changes(guest.vmid(), &guest.node, &jobs, wanted.as_ref()).into_iter().next()
    {
        return match change {
            Change::Create { id, target } => {
                let call =
                    Call::pvesr(&["create-local-job", &id, &target]).option("comment", COMMENT);
                action(with_settings(call), format!("replicating it to {target}"))
            }
            Change::Update(job, spare) => {
                let call = Call::pvesr(&["update", &job.id]).deleting(&spare);
                action(with_settings(call), format!("changing its replication to {}", job.target))
            }
            Change::Remove(job) => {
                // Proxmox could never finish with a node that has left the cluster.
                let force = member(&job.target).is_none().then_some("1");
                let call = Call::pvesr(&["delete", &job.id]).maybe("force", force);
                action(call, format!("ending its replication to {}", job.target))
            }
        }
        .needed();
    }
    // Proxmox gives a new disk the name of an erased one, whose replica would then fail every run.
    let has_erased = guest.order.swaps_disks() || !guest.order.removals.disks.is_empty();
    for job in jobs.iter().filter(|job| job.is_ours) {
        let detail = match job.is_leaving {
            // `qm destroy` would drop the job, and leave its replicas for ever.
            true => format!("erasing its replica on {}", job.target),
            false if has_erased && job.last_run.last_sync > 0 => {
                format!("bringing its replica on {} up to date", job.target)
            }
            false => continue,
        };
        let is_online = member(&job.target).is_some_and(|it| it.online);
        if is_online && !seen.parts_run.contains(&detail) {
            // The progress that it prints shows that it has not stalled.
            let run =
                action(Call::pvesr(&["run"]).option("id", &job.id).option("verbose", 1), detail);
            // Proxmox's own scheduler may be running the job, or have ended it.
            return Action { harmless_error: Some(""), weight: Weight::Waiting, ..run }.needed();
        }
        if job.is_leaving || !is_online || job.last_run.error.is_some() {
            guest.warn(format!("{detail} did not succeed; see `pvesr status` and `drover doctor`"));
        }
    }
    Ok(Need::Done)
}
