//! One line of status for a VM, with its phase, or for a template that VMs wait for.

use drover_proto::pb::Phase;

use super::{Activity, hints};
use crate::images::ImageStore;
use crate::plan;
use crate::server::images::supply;
use crate::server::prelude::*;
use crate::server::reconcile::dependencies::pending_source;
use crate::server::target::full_name;
use crate::store::Cause;

pub fn vm_status<'a>(activity: &Activity<'a>, record: &'a GuestRecord) -> pb::VmStatus {
    let nothing = pb::Report::default();
    let last = record.report.as_ref().unwrap_or(&nothing);
    let now = record.current_report().unwrap_or(&nothing);
    let phase = phase(activity.state, record);
    let detail = if let Some(call) = record.next_hook() {
        let runs =
            activity.state.hook_tasks.get(&record.uid).is_some_and(|task| task.call.id == call.id);
        format!(
            "{} hook {} ({})",
            if runs { "running" } else { "queued for" },
            call.hook,
            call.event
        )
    } else if phase == Phase::Unknown {
        format!("the agent on {} is not connected", record.driver)
    } else {
        describe_wait(activity, record).unwrap_or_else(|| now.detail.clone())
    };
    let expiry = expiry_status(&activity.state.records, record);
    let suspension = expiry.as_ref().map(|it| &it.suspended).filter(|why| !why.is_empty());
    let suspension = suspension.map(|why| {
        format!("its expiry is suspended: {why}; applying its file asks for consent again")
    });
    let planned = || record.recipe.addresses().map(str::to_owned).collect();
    pb::VmStatus {
        uid: record.uid.to_string(),
        fleet: record.fleet_name().to_owned(),
        group: record.vm().map(|vm| vm.group.to_string()).unwrap_or_default(),
        index: record.vm().map_or(0, |vm| vm.index),
        name: record.name.to_string(),
        cluster: record.cluster.to_string(),
        node: record.node().to_owned(),
        vmid: record.vmid.get(),
        phase: phase.into(),
        failure: record
            .failure()
            .or(record.hooks.failure.as_ref())
            .filter(|_| phase == Phase::Failed)
            .map(|failure| hints::for_vm(failure, &full_name(record))),
        step: now.step.clone(),
        detail,
        progress: now.progress,
        ips: if last.ips.is_empty() { planned() } else { last.ips.clone() },
        warnings: last
            .warnings
            .iter()
            .chain(&record.hooks.refusal)
            .cloned()
            .chain(suspension)
            .collect(),
        expiry,
        conditions: last.conditions.clone(),
        drift: last.drift.clone(),
        tags: record.recipe.settings.iter().flat_map(|it| it.tags.clone()).collect(),
        broken_rules: Vec::new(),
        bakes: record.baked_image().is_some(),
        moving: move_status(record),
        home: record.home.as_ref().map(ToString::to_string).unwrap_or_default(),
        awaits_hook: record.next_hook().is_some(),
        hook_refusal: record.hooks.refusal.clone().unwrap_or_default(),
        user: record.recipe.cloud_init().and_then(|it| it.user.clone()).unwrap_or_default(),
    }
}

fn move_status(record: &GuestRecord) -> Option<pb::MoveStatus> {
    let route = record.pending_move()?;
    Some(pb::MoveStatus {
        from: route.from.clone(),
        to: route.node.clone(),
        storage: route.storage.clone(),
        queued: record.queued_move().is_some(),
        recovers: route.lost,
    })
}

fn expiry_status(records: &Records, record: &GuestRecord) -> Option<pb::ExpiryStatus> {
    let expiry = record.expiry.as_ref()?;
    Some(pb::ExpiryStatus {
        due_ms: expiry.deadline().map_or(0, |due| records.clock.date_of(due)),
        seconds: expiry.waiting.unwrap_or(expiry.seconds),
        suspended: plan::expiry::obstacle(record).unwrap_or_default(),
    })
}

/// A wait that the guest's own driver knows nothing of.
fn describe_wait<'a>(activity: &Activity<'a>, record: &'a GuestRecord) -> Option<String> {
    let (records, vmid) = (&activity.state.records, record.vmid);
    match record.lifecycle() {
        Lifecycle::Idle(_) => None,
        _ if let Some(node) = record.queued_move().and_then(|to| record.node_id(&to.node)) => {
            Some(match activity.state.is_connected(&node) {
                true => activity.rollouts.describe_wait(record),
                false => format!("waiting for {}, whose agent is not connected", node.name),
            })
        }
        Lifecycle::Queued(_) => Some(activity.rollouts.describe_wait(record)),
        _ if let Some(node) = activity.blocking_node(record) => {
            Some(format!("waiting for {}, whose agent is not connected", node.name))
        }
        Lifecycle::AwaitingVmid(_) => Some(format!("VMID {vmid} was taken; getting another")),
        Lifecycle::Working(_) => pending_source(records, record).map(|source| {
            if baker_for(records, source).is_some() {
                return format!("waiting for {} to be baked", origin(records, source));
            }
            let work = if matches!(source.role, Role::Replica { .. }) { "copy" } else { "import" };
            let (origin, node) = (origin(records, source), &source.recipe.node);
            format!("waiting for the {work} of {origin} on {node}")
        }),
    }
}

fn baker_for<'a>(records: &'a Records, base: &GuestRecord) -> Option<&'a GuestRecord> {
    // Asked for every waiting VM, so the quick test comes first.
    let image = records.image_of(base).filter(|it| it.bake().is_some())?;
    records.baker_of(&image.key).filter(|_| base.current_report().is_none())
}

/// The image or template that a base or replica is made from.
fn origin(records: &Records, source: &GuestRecord) -> String {
    match &source.role {
        Role::Replica { template, .. } => format!("template {template}"),
        _ => records.image_of(source).map_or(source.name.to_string(), |image| image.name.clone()),
    }
}

/// The fetch of a source's image while that lasts, and then the source's own work.
pub fn transfer(images: &ImageStore, state: &State, source: &GuestRecord) -> pb::Transfer {
    let (records, name) = (&state.records, origin(&state.records, source));
    let lacking =
        records.image_of(source).filter(|_| supply::for_base(images, records, source).is_none());
    if let Some((key, fetch)) = lacking.and_then(|it| state.image_fetches.get_key_value(&it.key)) {
        let (node, activity) = match &fetch.from {
            Some(node) => (node.name.to_string(), "sending to the coordinator".into()),
            None => (String::new(), "downloading".into()),
        };
        let progress = Some(*fetch.progress.borrow());
        return pb::Transfer { id: key.to_string(), name, node, activity, progress };
    }
    if let Some(baker) = baker_for(records, source) {
        let doing = baker.current_report().map(|it| it.detail.as_str()).filter(|it| !it.is_empty());
        let activity = format!("baking, {}", doing.unwrap_or("waiting"));
        let (id, node) = (baker.uid.to_string(), baker.driver.to_string());
        return pb::Transfer { id, name, node, activity, progress: None };
    }
    let now = source.current_report().cloned().unwrap_or_default();
    let activity = if now.detail.is_empty() { "waiting".to_owned() } else { now.detail };
    let (id, node) = (format!("{}/{}", source.uid, now.step), source.driver.to_string());
    pb::Transfer { id, name, node, activity, progress: now.progress }
}

/// The phase that users see, from a guest's lifecycle.
pub fn phase(state: &State, record: &GuestRecord) -> Phase {
    let is_connected = state.is_connected(&record.next_driver_id());
    if is_connected { while_connected(&state.records, record) } else { Phase::Unknown }
}

fn while_connected(records: &Records, record: &GuestRecord) -> Phase {
    let has_begun =
        || record.current_report().is_some() && pending_source(records, record).is_none();
    match record.lifecycle() {
        _ if record.is_to_leave() && record.queued.is_some() => Phase::Deleting,
        _ if record.queued_move().is_some() => Phase::Updating,
        Lifecycle::Idle(_) if record.hooks.failure.is_some() => Phase::Failed,
        Lifecycle::Idle(_) if let Some(call) = record.next_hook() => {
            if call.cause == Cause::Create { Phase::Provisioning } else { Phase::Updating }
        }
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
