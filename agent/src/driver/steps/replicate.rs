//! `Replicate`: makes, changes and removes a VM's replication jobs.

use super::{Action, Decision, Need, Seen, erase_rules};
use crate::driver::{Goal, Guest};
use crate::pve::Call;
use crate::pve::replication::{COMMENT, Change, changes};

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
    for job in jobs.iter().filter(|job| job.is_ours) {
        let next = match job.is_leaving {
            // `qm destroy` would drop the job, and leave its replicas for ever.
            true => action(
                Call::pvesr(&["run"]).option("id", &job.id),
                format!("erasing its replica on {}", job.target),
            ),
            // Until the job has run, the replica is one of the old system disks.
            false if guest.order.swaps_disks() => action(
                Call::pvesr(&["schedule-now", &job.id]),
                format!("sending its new disks to {}", job.target),
            ),
            false => continue,
        };
        if member(&job.target).is_some_and(|it| it.online) && !seen.parts_run.contains(&next.part) {
            // Proxmox's own scheduler may be running the job, or have ended it.
            return Action { harmless_error: Some(""), ..next }.needed();
        }
        if job.is_leaving && is_deleted {
            guest.warn(format!(
                "its replica on {} could not be erased; `drover doctor` lists it",
                job.target
            ));
        }
    }
    Ok(Need::Done)
}
