//! `move`, `rebalance`, and `node drain`, `uncordon --return` and `lost`: a dry run, consent to it, then exactly that.

use std::collections::{BTreeMap, BTreeSet};

use drover_client::{Client, Consent, Error as ClientError, Health, Moves};
use drover_proto::pb::{self, move_request::Command};
use serde_json::json;

use super::operation::ATTEMPTS;
use super::report;
use crate::cli::args::{DrainArgs, LostArgs, MoveArgs, MoveOptions, RebalanceArgs, UncordonArgs};
use crate::cli::progress;
use crate::cli::render::text::{counted, printable, some_of};
use crate::cli::{Exit, Reply, Result, Session, consent, json, render};

pub async fn move_vms(
    session: &Session,
    MoveArgs { target, node, storage, options }: MoveArgs,
) -> Result<Reply> {
    let (node, storage) = (node.unwrap_or_default(), storage.unwrap_or_default());
    run(
        session,
        Command::Vms(pb::MoveVms { target: Some(pb::Target { path: target }), node, storage }),
        &options,
    )
    .await
}

pub async fn rebalance(
    session: &Session,
    RebalanceArgs { max_moves, dry_run, run: run_options }: RebalanceArgs,
) -> Result<Reply> {
    run(
        session,
        Command::Rebalance(pb::Rebalance { max_moves }),
        &MoveOptions { dry_run, relax: false, run: run_options },
    )
    .await
}

pub async fn drain(session: &Session, args: DrainArgs) -> Result<Reply> {
    run(session, Command::Drain(args.node), &args.options).await
}

pub async fn bring_back(session: &Session, args: UncordonArgs) -> Result<Reply> {
    run(session, Command::BringBack(args.node), &args.options).await
}

pub async fn lost(session: &Session, args: LostArgs) -> Result<Reply> {
    run(session, Command::Lost(args.node), &args.options).await
}

async fn run(session: &Session, command: Command, options: &MoveOptions) -> Result<Reply> {
    let client = session.connect().await?;
    let (plan, mut reply);
    if options.dry_run {
        plan = Moves::plan(&client, command, options.relax, &options.run.allow).await?.reply;
        let text = if plan.actions.is_empty() {
            "Nothing to move.\n".to_owned()
        } else {
            render::plan::moves(&plan, session.all)
        };
        reply = Reply::new(text, json!({"needs": json::needs(&plan.actions)}));
    } else {
        plan = submit(session, &client, &command, options).await?;
        reply = follow(session, &client, &command, &plan, options.run.detach).await?;
    }
    let notes =
        String::from_iter(plan.notes.iter().map(|note| format!("note: {}\n", printable(note))));
    reply.note = notes + &reply.note;
    Ok(report::with_skipped(reply, &plan.refusals).with_fields(json!({
        "changed": !options.dry_run && !plan.actions.is_empty(),
        "actions": json::actions(&plan.actions),
        "notes": plan.notes,
        "loads": json::loads(&plan.loads),
    })))
}

async fn submit(
    session: &Session,
    client: &Client,
    command: &Command,
    options: &MoveOptions,
) -> Result<pb::MoveReply> {
    for _ in 0..ATTEMPTS {
        let moves = Moves::plan(client, command.clone(), options.relax, &options.run.allow).await?;
        let pb::MoveReply { actions, refusals, .. } = &moves.reply;
        let mut allow = options.run.allow.iter().copied().map(Consent::Known).collect();
        if !actions.is_empty() {
            session.preview(&(render::plan::moves(&moves.reply, session.all) + "\n"));
            session.preview(&render::plan::skipped(refusals));
            let needs = Consent::needed_by(actions);
            allow = match command {
                Command::Lost(node) => {
                    consent::obtain_for_lost_node(session, node, &needs, &options.run).await?
                }
                _ => consent::obtain(&needs, None, &options.run).await?,
            };
            session.attach(watched(&moves.reply));
        }
        match moves.apply(&allow).await {
            Err(ClientError::Stale) if options.run.yes => {}
            applied => return Ok(applied?),
        }
    }
    Err(ClientError::Stale.into())
}

/// The one fleet that the plan is about, or else everything.
fn watched(plan: &pb::MoveReply) -> &str {
    let fleets = Vec::from_iter(BTreeSet::from_iter(plan.vms.iter().map(|vm| vm.fleet.as_str())));
    if let [only] = fleets[..] { only } else { "" }
}

/// Follows the moves to their end, and fails unless every VM has arrived in good health.
async fn follow(
    session: &Session,
    client: &Client,
    command: &Command,
    plan: &pb::MoveReply,
    detach: bool,
) -> Result<Reply> {
    let (target, due) = (
        watched(plan),
        BTreeMap::from_iter(plan.vms.iter().map(|vm| (vm.uid.as_str(), vm.node.as_str()))),
    );
    let is_due = |vm: &pb::VmStatus| due.contains_key(vm.uid.as_str());
    let (title, state, next) = match command {
        Command::Vms(_) => ("Moving".to_owned(), String::new(), String::new()),
        Command::Rebalance(_) => ("Rebalancing".to_owned(), String::new(), String::new()),
        Command::Drain(node) => (
            format!("Draining {node}"),
            format!(" {node} is cordoned."),
            format!("Next: drover node uncordon {node} --return"),
        ),
        Command::BringBack(node) => {
            (format!("Returning to {node}"), format!(" {node} is uncordoned."), String::new())
        }
        Command::Lost(node) => (
            format!("Recovering from {node}"),
            format!(" {node} is cordoned."),
            format!("Next: drover node remove {node}, unless it is coming back"),
        ),
    };
    if due.is_empty() {
        let reply = Reply::new(printable(&format!("Nothing was moved.{state}")), json::vms(&[]));
        return Ok(if plan.refusals.is_empty() { reply.note(next) } else { reply });
    }
    if detach {
        return Ok(report::detached(
            target,
            &Vec::from_iter(client.vms(target).await?.into_iter().filter(is_due)),
        ));
    }
    let status = progress::follow_vms(
        session,
        client,
        title,
        target,
        due.keys().map(ToString::to_string).collect(),
    )
    .await?;
    let astray = Vec::from_iter(
        status.vms.iter().filter(|vm| due.get(vm.uid.as_str()) != Some(&vm.node.as_str())),
    );
    let mut reply = report::of_status(session, &status);
    if astray.iter().any(|vm| Health::of(vm) == Health::Healthy) {
        let names = some_of(astray.iter().map(|vm| &vm.name));
        reply.note =
            format!("error: {} did not move: {names}\n{}", counted(astray.len(), "VM"), reply.note);
        reply.exit = Exit::Failed;
    } else if reply.exit == Exit::Done {
        let done = if matches!(command, Command::Lost(_)) { "Recovered" } else { "Moved" };
        reply.text += &printable(&format!("{done} {}.{state}", counted(status.vms.len(), "VM")));
        reply.note = if plan.refusals.is_empty() { next } else { String::new() };
    }
    Ok(reply)
}
