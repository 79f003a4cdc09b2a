//! The phase that users see, from a guest's lifecycle.

use drover_proto::pb::Phase;

use crate::server::prelude::*;
use crate::server::reconcile::dependencies::pending_source;

pub fn phase(state: &State, record: &GuestRecord) -> Phase {
    let is_connected = state.is_connected(&record.driver_id());
    if is_connected { while_connected(&state.records, record) } else { Phase::Unknown }
}

fn while_connected(records: &Records, record: &GuestRecord) -> Phase {
    let has_begun =
        || record.current_report().is_some() && pending_source(records, record).is_none();
    match record.lifecycle() {
        Lifecycle::Working(work) | Lifecycle::AwaitingVmid(work) => match work {
            Work::Delete => Phase::Deleting,
            Work::Adopt | Work::Update | Work::CancelUpdate | Work::Release => Phase::Updating,
            Work::Build | Work::CancelBuild if record.queued.is_some() => Phase::Updating,
            Work::Build | Work::CancelBuild if record.was_made() || has_begun() => {
                Phase::Provisioning
            }
            Work::Build | Work::CancelBuild => Phase::Pending,
        },
        Lifecycle::Queued(_) => Phase::Updating,
        Lifecycle::Idle(EndState::Ready) => Phase::Ready,
        Lifecycle::Idle(EndState::Stopped) => Phase::Stopped,
        Lifecycle::Idle(EndState::Missing) => Phase::Missing,
        Lifecycle::Idle(EndState::Failed | EndState::Gone) => Phase::Failed,
    }
}

#[cfg(test)]
mod tests {
    use drover_proto::pb::errand::Kind;
    use drover_proto::pb::report::State::{Missing, Ready, Stopped, Working};
    use drover_proto::pb::{Goal, Reason};

    use super::*;
    use crate::store::tests::{Edit, base, records, vm};

    #[test]
    fn each_lifecycle_has_its_phase_name() {
        let (new, base) = (|| vm("web", 1), base("noble"));
        let revised = |goal, kind: Kind| {
            new().reported(Ready).with(|it| it.revise(goal)).with(|it| it.errand.set_kind(kind))
        };
        let cases = [
            (new(), "Pending"),
            (new().cloned_from(&base).reported(Working), "Pending"),
            (new().with(|it| it.revise(Goal::Cancelled)), "Pending"),
            (new().reported(Working), "Provisioning"),
            (new().failed(Reason::VmidTaken), "Provisioning"),
            (revised(Goal::Present, Kind::Build), "Provisioning"),
            (revised(Goal::Cancelled, Kind::Build), "Provisioning"),
            (revised(Goal::Present, Kind::Adopt), "Updating"),
            (revised(Goal::Present, Kind::Power), "Updating"),
            (revised(Goal::Cancelled, Kind::Replace), "Updating"),
            (revised(Goal::Released, Kind::Build), "Updating"),
            (new().queued(0, 1), "Updating"),
            (new().reported(Ready).queued(0, 1), "Updating"),
            (new().failed(Reason::TaskFailed).queued(0, 1), "Updating"),
            (revised(Goal::Absent, Kind::Update).queued(0, 1), "Deleting"),
            (revised(Goal::Absent, Kind::Build).failed(Reason::Locked), "Failed"),
            (new().reported(Ready), "Ready"),
            (new().reported(Stopped), "Stopped"),
            (new().reported(Missing), "Missing"),
            (new().failed(Reason::TaskFailed), "Failed"),
        ];
        let records = records([base]);
        for (case, (record, name)) in cases.iter().enumerate() {
            assert_eq!(while_connected(&records, record).to_string(), *name, "case {case}");
        }
    }
}
