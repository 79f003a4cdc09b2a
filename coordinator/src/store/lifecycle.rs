//! Where a guest is in its life, worked out here alone from its goal, operation, report and queue.
//!
//! ```text
//!   a new revision ─▶ Working(work) ── final report ──▶ Idle(end) ── a change that needs downtime ─┐
//!                      ▲ ▲      │ VMID taken                                                       ▼
//!                      │ └─ AwaitingVmid(work)                                                Queued(end)
//!                      └──────────────────────────── its turn in the rollout ──────────────────────┘
//! ```

use drover_proto::NodeId;
use drover_proto::pb::errand::Kind;
use drover_proto::pb::report::State;
use drover_proto::pb::{self, Failure, Goal, Reason};

use super::{Change, GuestRecord, QueuedChange, Records};

/// After this many lost VMIDs, whatever else hands them out is not going to stop.
pub const MAX_COLLISIONS: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    /// Its driver has yet to finish the current revision. A change may be queued behind that.
    Working(Work),
    /// Its VMID was taken. The work goes on once the coordinator has given it another.
    AwaitingVmid(Work),
    /// The current revision has ended, and a restart, replace or move waits for its turn in a rollout.
    Queued(EndState),
    /// The current revision has ended, and nothing follows it.
    Idle(EndState),
}

/// What the current revision is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Build,
    Adopt,
    /// An update in place, a replace, a revert, a move, a start or a stop.
    Update,
    /// Rolling back a build that an operator has cancelled or the coordinator has given up.
    CancelBuild,
    /// The same for an adoption or update.
    CancelUpdate,
    Delete,
    Release,
}

/// How the current revision has ended, as last reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndState {
    /// Running and ready, or a finished template.
    Ready,
    Stopped,
    /// Also after a cancel.
    Failed,
    /// It was made, and is no longer in the cluster.
    Missing,
    /// Deleted or released as ordered. The coordinator drops such a record at once.
    Gone,
}

impl Lifecycle {
    /// Unset once the current revision has ended.
    pub fn work(self) -> Option<Work> {
        match self {
            Self::Working(work) | Self::AwaitingVmid(work) => Some(work),
            Self::Queued(_) | Self::Idle(_) => None,
        }
    }

    /// Unset while work is under way.
    pub fn end(self) -> Option<EndState> {
        match self {
            Self::Working(_) | Self::AwaitingVmid(_) => None,
            Self::Queued(end) | Self::Idle(end) => Some(end),
        }
    }
}

impl GuestRecord {
    pub fn lifecycle(&self) -> Lifecycle {
        let work = || match (self.goal, self.errand.kind()) {
            (Goal::Absent, _) => Work::Delete,
            (Goal::Released, _) => Work::Release,
            (Goal::Present, Kind::Build) => Work::Build,
            (Goal::Present, Kind::Adopt) => Work::Adopt,
            (Goal::Present, _) => Work::Update,
            (Goal::Cancelled | Goal::Unspecified, Kind::Build) => Work::CancelBuild,
            (Goal::Cancelled | Goal::Unspecified, _) => Work::CancelUpdate,
        };
        let gets_another_vmid = || {
            self.failure().is_some_and(|failure| failure.reason() == Reason::VmidTaken)
                && self.goal == Goal::Present
                && self.vmids.is_some()
                && self.collisions < MAX_COLLISIONS
        };
        let end = match self.state() {
            State::Working | State::Unspecified | State::Moved => return Lifecycle::Working(work()),
            State::Failed if gets_another_vmid() => return Lifecycle::AwaitingVmid(work()),
            State::Ready => EndState::Ready,
            State::Stopped => EndState::Stopped,
            State::Failed => EndState::Failed,
            State::Missing => EndState::Missing,
            State::Gone => EndState::Gone,
        };
        if self.queued.is_some() { Lifecycle::Queued(end) } else { Lifecycle::Idle(end) }
    }

    pub fn awaits_vmid(&self) -> bool {
        matches!(self.lifecycle(), Lifecycle::AwaitingVmid(_))
    }

    pub fn is_underway(&self) -> bool {
        self.lifecycle().work().is_some()
    }

    /// Whether work is under way or queued, or a hook is due.
    pub fn is_busy(&self) -> bool {
        !matches!(self.lifecycle(), Lifecycle::Idle(_))
            || self.next_hook().is_some()
            || self.is_baking()
    }

    /// Whether it is a baking VM whose deletion has yet to be ordered, which follows any end of its work.
    pub fn is_baking(&self) -> bool {
        self.baked_image().is_some() && !self.is_leaving()
    }

    /// Whether it is being brought to its guest spec, and so may wait for an image, a template or a
    /// group. An update counts, since it may finish a build. An adoption waits for none of these.
    pub fn is_being_built(&self) -> bool {
        matches!(self.lifecycle().work(), Some(Work::Build | Work::Update))
    }

    /// Whether the current revision has ended with the guest ready or stopped.
    pub fn has_succeeded(&self) -> bool {
        matches!(self.lifecycle().end(), Some(EndState::Ready | EndState::Stopped))
    }

    /// Whether it has failed or is missing, and stays so until an operator acts.
    pub fn is_lost_cause(&self) -> bool {
        matches!(self.lifecycle().end(), Some(EndState::Failed | EndState::Missing))
    }

    /// Whether its goal is to be deleted or released, whatever has come of that so far.
    pub fn is_leaving(&self) -> bool {
        matches!(self.goal, Goal::Absent | Goal::Released)
    }

    /// Cancels its work. Its driver rolls back what is half made; users see `verdict` as the reason.
    pub fn given_up(&self, verdict: Failure) -> Change {
        let mut record = self.clone();
        record.revise(Goal::Cancelled);
        record.verdict = Some(verdict);
        record.into()
    }

    pub fn revised(&self, goal: Goal) -> Change {
        let mut record = self.clone();
        record.revise(goal);
        record.into()
    }

    /// Whether its disks are not yet those that its record names, so that no other operation may begin.
    pub fn is_mid_swap(&self) -> bool {
        let own = self.swap().filter(|swap| swap.donor_uid == self.errand.donor_uid);
        match self.errand.kind() {
            Kind::Replace => !own.is_some_and(|swap| swap.installed),
            Kind::Revert => self.open_swap().is_some(),
            _ => self.swap().is_some_and(|swap| !swap.installed),
        }
    }

    /// Withdraws a replace that has ended before it touched any disk. False if there is no such replace.
    pub fn abandon_replace(&mut self) -> bool {
        let untouched =
            self.errand.kind() == Kind::Replace && self.is_mid_swap() && self.open_swap().is_none();
        let Some(previous) = self.previous.take_if(|_| untouched) else { return false };
        self.install(*previous);
        self.errand = pb::Errand { kind: Kind::Power.into(), ..Default::default() };
        true
    }

    pub(crate) fn queued_move(&self) -> Option<&pb::Destination> {
        self.queued.as_ref().filter(|queued| !queued.deletes)?.errand.moving()
    }

    pub(crate) fn move_under_way(&self) -> Option<&pb::Destination> {
        self.errand.moving().filter(|_| self.is_underway() && !self.is_leaving())
    }

    /// Where it is going, now or in its turn.
    pub(crate) fn pending_move(&self) -> Option<&pb::Destination> {
        self.queued_move().or(self.move_under_way())
    }

    /// The node whose agent works on it next: its driver, unless it waits to be recovered from there.
    pub(crate) fn next_driver_id(&self) -> NodeId {
        let recovery = self.queued_move().filter(|to| to.lost);
        recovery.and_then(|to| self.node_id(&to.node)).unwrap_or_else(|| self.driver_id())
    }

    /// A node of its cluster.
    pub(crate) fn node_id(&self, name: &str) -> Option<NodeId> {
        Some(NodeId { cluster: self.cluster.clone(), name: name.parse().ok()? })
    }

    /// Leaves it where it is now, as a VM in order again. Its driver starts it if the move had stopped it.
    pub(crate) fn abandon_move(&mut self) {
        let pb::Errand { power, destination, .. } = std::mem::take(&mut self.errand);
        self.errand =
            pb::Errand { kind: Kind::Power.into(), power, destination, ..Default::default() };
        self.revise(Goal::Present);
    }

    /// Longer than the replace is under way: one that has failed keeps its scratch VM for a retry.
    pub(crate) fn still_needs_donor(&self) -> bool {
        !self.errand.donor_uid.is_empty()
            && self.current_report().is_none_or(|report| report.settled_revision < self.revision)
            && !self.is_leaving()
            && self.lifecycle().end() != Some(EndState::Missing)
    }

    /// Whether it has migrated away from the scratch VM that holds the new disks for this replace.
    pub fn has_left_donor(&self, replace: &pb::Errand, records: &Records) -> bool {
        let donor = records.guest(&replace.donor_uid).filter(|_| replace.recovering().is_none());
        donor.is_some_and(|donor| donor.recipe.node != self.node())
    }

    /// Whether its queued replace cannot begin before it has a scratch VM on its new node.
    pub fn needs_another_donor(&self, records: &Records) -> bool {
        let stranded = |queued: &QueuedChange| {
            queued.hooks.is_none() && self.has_left_donor(&queued.errand, records)
        };
        self.queued.as_deref().is_some_and(stranded) && !self.is_underway()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::tests::{Edit, vm};

    #[test]
    fn work_follows_from_the_goal_and_the_operation() {
        for (goal, kind, work, is_built) in [
            (Goal::Present, Kind::Build, Work::Build, true),
            (Goal::Present, Kind::Adopt, Work::Adopt, false),
            (Goal::Present, Kind::Update, Work::Update, true),
            (Goal::Present, Kind::Replace, Work::Update, true),
            (Goal::Present, Kind::Revert, Work::Update, true),
            (Goal::Present, Kind::Power, Work::Update, true),
            (Goal::Cancelled, Kind::Build, Work::CancelBuild, false),
            (Goal::Cancelled, Kind::Replace, Work::CancelUpdate, false),
            (Goal::Absent, Kind::Build, Work::Delete, false),
            (Goal::Released, Kind::Update, Work::Release, false),
        ] {
            let record = vm("web", 1).with(|it| (it.goal, it.errand.kind) = (goal, kind.into()));
            assert_eq!(record.lifecycle(), Lifecycle::Working(work));
            assert_eq!(record.is_being_built(), is_built, "{work:?}");
        }
    }

    #[test]
    fn only_a_final_report_of_the_current_revision_ends_the_work() {
        for (state, end) in [
            (State::Unspecified, None),
            (State::Working, None),
            (State::Moved, None),
            (State::Ready, Some(EndState::Ready)),
            (State::Stopped, Some(EndState::Stopped)),
            (State::Failed, Some(EndState::Failed)),
            (State::Missing, Some(EndState::Missing)),
            (State::Gone, Some(EndState::Gone)),
        ] {
            let mut record = vm("web", 1).reported(state);
            let working = Lifecycle::Working(Work::Build);
            assert_eq!(record.lifecycle(), end.map_or(working, Lifecycle::Idle));
            record.revise(Goal::Present);
            assert_eq!(record.lifecycle(), working);
        }
    }

    #[test]
    fn a_queued_change_shows_once_the_work_before_it_has_ended() {
        let record = vm("web", 1).queued(0, 1);
        assert_eq!(record.lifecycle(), Lifecycle::Working(Work::Build));
        let record = record.reported(State::Ready);
        assert_eq!(record.lifecycle(), Lifecycle::Queued(EndState::Ready));
        assert!(record.is_busy() && record.has_succeeded() && !record.is_underway());
    }

    #[test]
    fn a_taken_vmid_is_a_failure_only_if_there_will_be_no_other() {
        let taken = || vm("web", 1).failed(Reason::VmidTaken);
        let again = taken().with(|it| it.collisions = MAX_COLLISIONS - 1);
        assert_eq!(again.lifecycle(), Lifecycle::AwaitingVmid(Work::Build));
        assert!(again.is_being_built() && !again.is_lost_cause());
        for record in [
            taken().with(|it| it.vmids = None),
            taken().with(|it| it.collisions = MAX_COLLISIONS),
            taken().with(|it| it.goal = Goal::Cancelled),
            vm("web", 1).failed(Reason::TaskFailed),
        ] {
            assert_eq!(record.lifecycle(), Lifecycle::Idle(EndState::Failed));
            assert!(record.is_lost_cause());
        }
    }
}
