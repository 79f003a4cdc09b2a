//! What an errand would erase. The action names it, and the order carries that list as its consent.

use drover_proto::pb;
use drover_proto::pb::errand::{Kind as Task, Power};
use drover_proto::pb::owned_volume::{Attachment, Role, Side};

use super::holdings::{Holdings, Sight};
use super::view::target_of;
use super::words::{count, join};
use super::{Inventories, delete};
use crate::store::GuestRecord;

/// What becomes of a VM whose snapshots stand in the way of a replace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Snapshots {
    SkipVm,
    Delete,
}

impl Snapshots {
    pub fn deleted_if(allowed: bool) -> Self {
        if allowed { Self::Delete } else { Self::SkipVm }
    }
}

pub enum Refusal {
    /// The command as a whole.
    All(pb::Failure),
    /// This VM; the others go ahead.
    Alone(pb::Failure),
}

impl From<pb::Failure> for Refusal {
    fn from(failure: pb::Failure) -> Self {
        Self::All(failure)
    }
}

#[derive(Default)]
pub struct Erasure {
    pub consent: pb::Consent,
    /// As `--allow` takes them.
    pub needs: Vec<&'static str>,
}

impl Erasure {
    /// Has the action name all of it, in `why` too, which is all that a command of release 0.2 prints.
    pub fn announce(&self, action: &mut pb::Action) {
        let pb::Consent { volumes, snapshots, .. } = &self.consent;
        let snapshots = snapshots.iter().map(|it| format!("deletes snapshot {}", it.name));
        let clauses = snapshots.chain(volumes.iter().map(|volume| format!("erases {volume}")));
        let said = Some(std::mem::take(&mut action.why)).filter(|why| !why.is_empty());
        action.why = join(said.into_iter().chain(clauses), "; ");
        action.erases.clone_from(volumes);
        let is_needed =
            |need: &&str| self.needs.contains(need) || action.needs.iter().any(|it| it == need);
        let all = ["restart", "replace", "delete", "delete-data", "delete-snapshots"];
        action.needs = all.into_iter().filter(is_needed).map(String::from).collect();
    }
}

/// An errand that a VM is about to be given.
pub struct Prospect<'a> {
    pub sight: Sight<'a>,
    pub errand: &'a pb::Errand,
    /// As it will be by then.
    pub protection: &'a pb::Protection,
    pub snapshots: Snapshots,
}

/// Whether an errand can erase anything, going by the record alone.
pub fn may_erase(record: &GuestRecord, errand: &pb::Errand) -> bool {
    matches!(errand.kind(), Task::Replace | Task::Revert)
        || record.open_swap().is_some()
        || errand.remove.as_ref().is_some_and(|remove| !remove.disks.is_empty())
}

impl Prospect<'_> {
    pub fn erasure(&self) -> Result<Erasure, Refusal> {
        let Self { sight: Sight { record, guest, .. }, errand, protection, .. } = *self;
        // An old agent has no gate to keep it from carrying out a forced delete that is pending.
        let carries_out_pending = guest.is_some_and(|it| {
            it.holdings.is_none() && !it.pending.is_empty() && (errand.may_restart || !it.running)
        });
        if !may_erase(record, errand) && !carries_out_pending {
            return Ok(Erasure::default());
        }
        let holdings = self.sight.holdings()?.unwrap_or_default();
        let (kind, open) = (errand.kind(), record.open_swap());
        let own = record.swap().filter(|swap| swap.donor_uid == errand.donor_uid);
        let begins = kind == Task::Replace && own.is_none();
        let undoes = begins || (kind == Task::Revert && open.is_some());
        let exchanges = undoes || (kind == Task::Replace && own.is_some_and(|it| !it.installed));
        let ends = begins || (!undoes && self.ends_replace(&holdings));
        let removed = errand.remove.as_ref().map_or(&[][..], |remove| &remove.disks);
        self.check_old_agent(&holdings, begins, exchanges, removed)?;

        let by_replace = |it: &pb::OwnedVolume| {
            let is_spare = it.role() != Role::Added && !it.stand_in && !protection.keeps(&it.name);
            match it.side() {
                Side::New => undoes,
                Side::Old => ends && is_spare,
                Side::None => begins && is_spare && it.attachment() == Attachment::Drive,
            }
        };
        let by_removal = |it: &pb::OwnedVolume| {
            removed.contains(&it.name) && !it.stand_in && it.side() != Side::Old
        };
        let snapshots = if exchanges { self.in_the_way(&holdings)? } else { Vec::new() };
        let by_snapshot = |it: &pb::OwnedVolume| {
            !snapshots.is_empty() && it.attachment() == Attachment::SavedMemory
        };
        let mut volumes = holdings.volumes;
        volumes.retain(|it| by_replace(it) || by_removal(it) || by_snapshot(it));
        let needs = [
            ("replace", volumes.iter().any(by_replace)),
            ("delete", volumes.iter().any(by_removal)),
            ("delete-data", volumes.iter().any(|it| it.role() == Role::Kept)),
            ("delete-snapshots", !snapshots.is_empty()),
        ];
        Ok(Erasure {
            needs: needs.into_iter().filter(|(_, needed)| *needed).map(|(it, _)| it).collect(),
            consent: pb::Consent { volumes, snapshots, building_ms: 0 },
        })
    }

    /// Whether the way back from an unfinished replace is given up. It is not while the new disks stay untried.
    fn ends_replace(&self, holdings: &Holdings) -> bool {
        let Self { sight: Sight { record, guest, .. }, errand, protection, .. } = *self;
        let Some(swap) = record.open_swap() else { return false };
        let runs = match errand.power() {
            Power::On => true,
            Power::Keep => guest.is_some_and(|guest| guest.running),
            Power::Off => false,
        };
        let is_old_agent = holdings.old_agent.is_some();
        if errand.kind() == Task::Replace {
            let was_to_stay_off = record.errand.power() != Power::On;
            runs || swap.proven || !swap.installed || was_to_stay_off || is_old_agent
        } else {
            // Other work need not wait for that consent, unless its agent would erase them unasked.
            (swap.proven && !protection.protect)
                || (is_old_agent && swap.installed && (runs || swap.proven))
        }
    }

    fn in_the_way(&self, holdings: &Holdings) -> Result<Vec<pb::Snapshot>, Refusal> {
        let (record, all) = (self.sight.record, &holdings.snapshots);
        if all.is_empty() || self.snapshots == Snapshots::Delete {
            return Ok(all.clone());
        }
        let message = format!(
            "{} is left as it is: it has {} ({}), which would go with its disks",
            target_of(record),
            count(all.len(), "snapshot"),
            join(all.iter().map(|snapshot| &snapshot.name), ", ")
        );
        let hint = format!(
            "add `--allow delete-snapshots`, or remove them with `qm delsnapshot {} NAME` on {}",
            record.vmid,
            record.node()
        );
        Err(Refusal::Alone(pb::Failure::new(pb::Reason::NotSupported, message, hint)))
    }

    fn check_old_agent(
        &self,
        holdings: &Holdings,
        begins: bool,
        exchanges: bool,
        removed: &[String],
    ) -> Result<(), Refusal> {
        let Some(old) = &holdings.old_agent else { return Ok(()) };
        let cannot = |what: &str| needs_upgrade(self.sight.record, what);
        match (removed.first(), &old.armed, &old.doubt) {
            (Some(name), ..) => Err(cannot(&format!("remove data disk {name} safely")).into()),
            (_, Some(key), _) => Err(may_be_armed(self.sight.record, key).into()),
            (.., Some(doubt)) if begins => Err(cannot(doubt).into()),
            _ if exchanges && old.has_snapshots => {
                Err(Refusal::Alone(cannot("delete its snapshots")))
            }
            _ => Ok(()),
        }
    }
}

/// Refuses to start or stop a VM where its agent of release 0.2 might thereby erase a disk.
pub fn check_old_agent_power(
    record: &GuestRecord,
    on: bool,
    inventories: &Inventories,
) -> Result<(), pb::Failure> {
    if !record.has_old_agent() {
        return Ok(());
    }
    if record.open_swap().is_some_and(|swap| on || swap.proven) {
        return Err(needs_upgrade(record, "keep the old disks of its unfinished replace"));
    }
    let holdings = delete::sight(record, inventories).holdings()?;
    let armed = holdings.and_then(|holdings| holdings.old_agent?.armed);
    armed.map_or(Ok(()), |key| Err(may_be_armed(record, &key)))
}

fn may_be_armed(record: &GuestRecord, key: &str) -> pb::Failure {
    needs_upgrade(record, &format!("tell whether the pending change to {key} erases it"))
}

fn needs_upgrade(record: &GuestRecord, cannot: &str) -> pb::Failure {
    let (target, node) = (target_of(record), record.node());
    pb::Failure::new(
        pb::Reason::NotSupported,
        format!("{target} is left as it is: the agent on {node} is too old to {cannot}"),
        format!("upgrade drover-agent on {node} to 0.3.0 or later"),
    )
}
