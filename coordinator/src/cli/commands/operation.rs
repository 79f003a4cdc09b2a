//! The verbs that take a target, such as `stop`: a dry run, consent to it, then exactly that.

use drover_client::{Allow, Consent, Error as ClientError, Health, Operation};
use drover_proto::pb::{self, Phase, act_request::Verb};
use serde_json::json;

use super::report;
use crate::cli::args::{ExtendArgs, OperationArgs};
use crate::cli::progress::{self, Activity};
use crate::cli::render::text::counted;
use crate::cli::{Exit, Reply, Result, Session, consent, json, render};

/// With `--yes`, how often to plan again when VMs change between the dry run and the real one.
pub const ATTEMPTS: usize = 5;

const AFTER_RELEASE: &str =
    "Take them out of the fleet file too, or the next apply makes or adopts them again.";
const AFTER_DESTROY: &str =
    "Base templates stay for the next apply; `drover image prune` removes them.";

pub async fn run(session: &Session, verb: Verb, args: &OperationArgs) -> Result<Reply> {
    let (activity, implied) = match verb {
        Verb::Destroy => (Activity::Ordered("Destroying"), Some(Allow::Delete)),
        Verb::Replace | Verb::ReplaceRolling => {
            (Activity::Ordered("Replacing"), Some(Allow::Replace))
        }
        Verb::Restart => (Activity::Ordered("Restarting"), Some(Allow::Restart)),
        Verb::Cancel => (Activity::Ordered("Cancelling"), None),
        Verb::Start => (Activity::Ordered("Starting"), None),
        Verb::Stop => (Activity::Ordered("Stopping"), None),
        Verb::Release => (Activity::Releasing, None),
        Verb::Retry | Verb::Extend | Verb::Unspecified => (Activity::Ordered("Retrying"), None),
    };
    let (client, target) = (session.connect().await?, &args.target);
    // The coordinator forgets a released VM, so its state is read beforehand.
    let before = if verb == Verb::Release { client.vms(target).await? } else { Vec::new() };
    let pb::ActReply { actions, refusals, .. } = submit(session, verb, implied, args, async || {
        Operation::plan(&client, verb, target, &args.run.allow).await
    })
    .await?;
    let reply = if actions.is_empty() {
        let verb = verb.name().split(' ').next().unwrap_or_default();
        Reply::new(format!("Nothing to {verb} in {target}."), json::vms(&client.vms(target).await?))
    } else if args.run.detach {
        report::detached(target, &client.vms(target).await?)
    } else {
        let status = progress::follow(session, &client, activity, target).await?;
        if verb == Verb::Release && status.vms.is_empty() {
            Reply::new(render::vms::released(&before), json::vms(&[])).note(AFTER_RELEASE)
        } else {
            check_result(verb, &actions, &status.vms, report::of_status(session, &status))
        }
    };
    let fields = json!({"changed": !actions.is_empty(), "actions": json::actions(&actions)});
    Ok(report::with_skipped(reply, &refusals).with_fields(fields))
}

/// Gives no VM work, and so waits for none.
pub async fn extend(
    session: &Session,
    ExtendArgs { operation: args, by }: &ExtendArgs,
) -> Result<Reply> {
    let (client, target) = (session.connect().await?, &args.target);
    let plan = async || Operation::extend(&client, target, by.0).await;
    let pb::ActReply { actions, refusals, .. } =
        submit(session, Verb::Extend, None, args, plan).await?;
    let vms = client.vms(target).await?;
    let text = if actions.is_empty() {
        format!("No VM of {target} expires.")
    } else {
        render::vms::status(&vms, session.all)
    };
    let fields = json!({"changed": !actions.is_empty(), "actions": json::actions(&actions)});
    Ok(report::with_skipped(Reply::new(text, json::vms(&vms)), &refusals).with_fields(fields))
}

/// Gives what the coordinator accepted. `implied` is the consent that the verb itself stands for.
async fn submit(
    session: &Session,
    verb: Verb,
    implied: Option<Allow>,
    OperationArgs { target, run }: &OperationArgs,
    plan: impl AsyncFn() -> drover_client::Result<Operation>,
) -> Result<pb::ActReply> {
    for _ in 0..ATTEMPTS {
        let operation = plan().await?;
        let pb::ActReply { actions, refusals, .. } = &operation.reply;
        if actions.is_empty() {
            return Ok(operation.reply);
        }
        session.preview(&(render::plan::actions(actions, session.all) + "\n"));
        session.preview(&render::plan::skipped(refusals));
        if verb == Verb::Replace && actions.len() > 1 {
            session.preview("They all go down at once; --rolling takes them in turn.\n");
        }
        let allow = consent::obtain(&Consent::needed_by(actions), implied, run).await?;
        session.attach(target);
        match operation.apply(&allow).await {
            Err(ClientError::Stale) if run.yes => {}
            applied => return Ok(applied?),
        }
    }
    Err(ClientError::Stale.into())
}

/// What counts as success depends on what was asked for.
fn check_result(verb: Verb, actions: &[pb::Action], vms: &[pb::VmStatus], reply: Reply) -> Reply {
    let is_of = |it: &pb::Action, vm: &pb::VmStatus| {
        it.name == vm.name && [&*vm.fleet, ""].contains(&&*it.fleet)
    };
    let mut acted_on = vms.iter().filter(|vm| actions.iter().any(|action| is_of(action, vm)));
    match verb {
        Verb::Destroy if vms.is_empty() => {
            let deleted = actions.iter().filter(|it| it.kind() == pb::action::Kind::Delete).count();
            let text = format!("Destroyed {}.", counted(deleted, "VM"));
            Reply { text, ..reply }.note(AFTER_DESTROY)
        }
        Verb::Destroy | Verb::Release => reply.exit(Exit::failed_if(acted_on.next().is_some())),
        Verb::Start => reply.exit(Exit::failed_if(acted_on.any(|vm| vm.phase() != Phase::Ready))),
        Verb::Stop => reply.exit(Exit::failed_if(acted_on.any(|vm| vm.phase() != Phase::Stopped))),
        Verb::Cancel => reply.exit(Exit::failed_if(acted_on.any(|vm| {
            let reason = vm.failure.as_ref().map(pb::Failure::reason);
            Health::of(vm) != Health::Healthy && reason != Some(pb::Reason::Cancelled)
        }))),
        _ => reply,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exit(verb: Verb, phase: pb::Phase, reason: pb::Reason) -> Exit {
        let action = pb::Action { name: "web-1".into(), ..Default::default() };
        let failure = Some(pb::Failure::new(reason, "", ""));
        let vm = pb::VmStatus {
            name: "web-1".into(),
            phase: phase.into(),
            failure,
            ..Default::default()
        };
        check_result(verb, &[action], &[vm], Reply::default()).exit
    }

    #[test]
    fn a_cancelled_vm_is_what_cancel_asked_for() {
        assert_eq!(exit(Verb::Cancel, pb::Phase::Failed, pb::Reason::Cancelled), Exit::Done);
        assert_eq!(exit(Verb::Cancel, pb::Phase::Failed, pb::Reason::Locked), Exit::Failed);
    }

    #[test]
    fn start_and_stop_succeed_only_in_the_phase_they_ask_for() {
        let exits = |verb| {
            [Phase::Ready, Phase::Stopped].map(|phase| exit(verb, phase, pb::Reason::Unspecified))
        };
        assert_eq!(exits(Verb::Start), [Exit::Done, Exit::Failed]);
        assert_eq!(exits(Verb::Stop), [Exit::Failed, Exit::Done]);
        assert_eq!(exits(Verb::Release), [Exit::Failed, Exit::Failed]);
    }

    #[test]
    fn a_vm_that_outlives_destroy_is_a_failure() {
        assert_eq!(exit(Verb::Destroy, pb::Phase::Ready, pb::Reason::Unspecified), Exit::Failed);
    }
}
