//! `scale`.

use drover_client::{Allow, Client, Consent, Error as ClientError, Health, Scale};
use drover_proto::pb;
use serde_json::json;

use super::operation::ATTEMPTS;
use super::report;
use crate::cli::args::{RunOptions, ScaleArgs};
use crate::cli::render::text::{counted, printable};
use crate::cli::{Exit, Reply, Result, Session, consent, json, progress, render};

pub async fn run(session: &Session, args: ScaleArgs) -> Result<Reply> {
    let ScaleArgs { group: (fleet, group), size, remove, dry_run, run } = args;
    let (client, target) = (session.connect().await?, printable(&format!("{fleet}/{group}")));
    let bare =
        |name: String| name.strip_prefix(&format!("{fleet}/")).map_or(name.clone(), str::to_owned);
    let remove = remove.into_iter().map(bare).collect();
    let request = pb::ScaleRequest { fleet, group, size, remove, ..Default::default() };
    let only_looks = dry_run || size.is_none();
    let scaled = match only_looks {
        true => Scale::plan(&client, request).await?.reply,
        false => submit(session, &client, request, &target, &run).await?,
    };
    let pb::ScaleReply { actions, min, max, size, vms_before, .. } = &scaled;
    let state = format!(
        "{target} has {}; its size is {size}, and may be {min} to {max}.",
        counted(*vms_before as usize, "VM")
    );
    let reply = match (actions.is_empty(), only_looks) {
        (true, _) => Reply::new(state, json::vms(&client.vms(&target).await?)),
        (false, true) => Reply::new(
            render::plan::actions(actions, session.all),
            json!({"needs": json::needs(actions)}),
        ),
        (false, false) if run.detach => report::detached(&target, &client.vms(&target).await?),
        (false, false) => follow(session, &client, &target, &scaled).await?,
    };
    Ok(reply.with_fields(json!({
        "changed": !only_looks && !actions.is_empty(), "actions": json::actions(actions),
        "size": size, "min": min, "max": max,
    })))
}

async fn submit(
    session: &Session,
    client: &Client,
    request: pb::ScaleRequest,
    target: &str,
    run: &RunOptions,
) -> Result<pb::ScaleReply> {
    let attempt = async || {
        // With nobody to ask, growth takes one call. Whatever erases is shown first.
        let allow = Allow::names(run.allow.iter().copied().filter(|it| *it == Allow::SkipHooks));
        let scale = match run.yes {
            true => {
                session.attach(target);
                Scale::start(client, pb::ScaleRequest { allow, ..request.clone() }).await
            }
            false => Scale::plan(client, request.clone()).await,
        };
        let scale = match scale {
            Ok(scale) => scale,
            Err(error) => return Result::<_>::Ok(Err(error)),
        };
        let (actions, mut allow) = (&scale.reply.actions, Default::default());
        if !actions.is_empty() {
            session.preview(&(render::plan::actions(actions, session.all) + "\n"));
            allow = consent::obtain(&Consent::needed_by(actions), None, run).await?;
            session.attach(target);
        }
        Ok(scale.apply(&allow).await)
    };
    for _ in 0..ATTEMPTS {
        match attempt().await? {
            Err(ClientError::Stale) if run.yes => {}
            applied => return Ok(applied?),
        }
    }
    Err(ClientError::Stale.into())
}

/// Succeeds if this command's VMs are there or gone as planned, whatever state the others are in.
async fn follow(
    session: &Session,
    client: &Client,
    target: &str,
    scaled: &pb::ScaleReply,
) -> Result<Reply> {
    let status =
        progress::follow(session, client, progress::Activity::Ordered("Scaling"), target).await?;
    let is_deleted = |vm: &pb::VmStatus| {
        scaled.actions.iter().any(|it| it.name == vm.name && it.kind() == pb::action::Kind::Delete)
    };
    let mut own = status.vms.iter().filter(|vm| scaled.uids.contains(&vm.uid));
    let has_failed = own.any(|vm| is_deleted(vm) || Health::of(vm) != Health::Healthy);
    Ok(report::of_status(session, &status).exit(Exit::failed_if(has_failed)))
}
