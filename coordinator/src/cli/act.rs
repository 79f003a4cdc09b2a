//! The verbs that take a target: a dry run, consent to it, then exactly that.

use drover_proto::pb::act_request::Verb;
use drover_proto::pb::apply_reply::Outcome as Answer;
use drover_proto::pb::{self, Phase};
use serde_json::json;

use super::args::Act;
use super::follow::{self, Watch};
use super::outcome::{Error, Exit, Outcome, Reply};
use super::render::text::counted;
use super::session::{Client, Session};
use super::{consent, json, render};

/// With `--yes`, how often to look again when VMs move on between the dry run and the real one.
const ATTEMPTS: usize = 5;

const RELEASED: &str =
    "Take them out of the fleet file too, or the next apply makes or adopts them again.";

pub async fn act(session: &Session, verb: Verb, args: &Act) -> Outcome {
    let (infinitive, participle) = match verb {
        Verb::Destroy => ("destroy", "Destroying"),
        Verb::Cancel => ("cancel", "Cancelling"),
        Verb::Replace => ("replace", "Replacing"),
        Verb::Start => ("start", "Starting"),
        Verb::Stop => ("stop", "Stopping"),
        Verb::Release => ("release", "Releasing"),
        Verb::Retry | Verb::Unspecified => ("retry", "Retrying"),
    };
    let mut client = session.connect().await?;
    // Once a VM is released, nothing can be learnt of it.
    let before = match verb {
        Verb::Release => follow::snapshot(&mut client, &args.target).await?,
        _ => Vec::new(),
    };
    let pb::ActReply { actions, refusals, .. } = order(session, &mut client, verb, args).await?;
    let mut reply = if actions.is_empty() {
        let vms = follow::snapshot(&mut client, &args.target).await?;
        Reply::new(format!("Nothing to {infinitive} in {}.", args.target), json::vms(&vms))
    } else if args.consent.detach {
        follow::detached(&args.target, &follow::snapshot(&mut client, &args.target).await?)
    } else {
        let releasing = verb == Verb::Release;
        let watch = Watch { releasing, ..Watch::of(participle, &args.target) };
        let (vms, halts) = follow::until_settled(session, client, &watch).await?;
        if releasing && vms.is_empty() {
            Reply::new(render::vms::released(&before), json::vms(&vms)).note(RELEASED)
        } else {
            judge(verb, &actions, &vms, follow::ended(session, &vms, &halts))
        }
    };
    let more = json!({"changed": !actions.is_empty(), "actions": json::actions(&actions)});
    json::merge(&mut reply.json, more);
    Ok(follow::with_skipped(reply, &refusals))
}

/// Gives what the coordinator took on.
async fn order(
    session: &Session,
    client: &mut Client,
    verb: Verb,
    args: &Act,
) -> Result<pb::ActReply, Error> {
    let base = pb::ActRequest {
        verb: verb.into(),
        target: Some(pb::Target { path: args.target.clone() }),
        allow: args.consent.allow.clone(),
        takes_skipped: true,
        ..Default::default()
    };
    for _ in 0..ATTEMPTS {
        let dry = client.act(pb::ActRequest { dry_run: true, ..base.clone() }).await?.into_inner();
        if dry.outcome() == Answer::Refused {
            return Err(Error::refusals(&dry.refusals));
        }
        if dry.actions.is_empty() {
            return Ok(dry);
        }
        session.show(&(render::plan::actions(&dry.actions, session.all) + "\n"));
        session.show(&render::plan::skipped(&dry.refusals));
        let implied = match verb {
            Verb::Destroy => Some("delete"),
            Verb::Replace => Some("replace"),
            _ => None,
        };
        let allow = consent::obtain(&consent::needs(&dry.actions), implied, &args.consent).await?;
        session.attach(&args.target);
        let request = pb::ActRequest { allow, digest: dry.digest, ..base.clone() };
        let real = client.act(request).await?.into_inner();
        match real.outcome() {
            Answer::Applied => return Ok(real),
            Answer::Stale if args.consent.yes => {}
            Answer::Stale => break,
            Answer::Refused => return Err(Error::refusals(&real.refusals)),
            Answer::NeedsConsent => {
                return Err(consent::lacking(&consent::needs(&real.actions), false));
            }
            Answer::Busy => {
                let message = format!("{} is busy; nothing was changed", args.target);
                let hint = format!("`drover watch {}` waits for that work", args.target);
                return Err(Error::new(Exit::Held, "Busy", message, hint));
            }
            Answer::NeedsUpload | Answer::Unspecified => return Err(Error::unknown_answer()),
        }
    }
    Err(consent::stale())
}

/// What counts as success depends on what was asked for.
fn judge(verb: Verb, actions: &[pb::Action], vms: &[pb::VmStatus], ended: Reply) -> Reply {
    let mut acted_on = vms.iter().filter(|vm| actions.iter().any(|action| action.name == vm.name));
    match verb {
        Verb::Destroy if vms.is_empty() => Reply {
            text: format!("Destroyed {}.", counted(actions.len(), "VM")),
            note: "Base templates stay for the next apply; `drover image prune` removes them."
                .into(),
            ..ended
        },
        Verb::Destroy | Verb::Release => ended.exit(Exit::failed_if(acted_on.next().is_some())),
        Verb::Start => ended.exit(Exit::failed_if(acted_on.any(|vm| vm.phase() != Phase::Ready))),
        Verb::Stop => ended.exit(Exit::failed_if(acted_on.any(|vm| vm.phase() != Phase::Stopped))),
        Verb::Cancel => ended.exit(Exit::failed_if(acted_on.any(|vm| {
            let reason = vm.failure.as_ref().map(pb::Failure::reason);
            !render::is_well(vm) && reason != Some(pb::Reason::Cancelled)
        }))),
        _ => ended,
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
        judge(verb, &[action], &[vm], Reply::default()).exit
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
