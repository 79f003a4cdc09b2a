//! One module for each command or family of commands, and the parts that several share.

mod adopt;
mod apply;
mod backup;
mod bake;
mod doctor;
mod fleet_file;
mod images;
mod init;
mod inspect;
mod inventory;
mod moves;
mod nodes;
mod operation;
mod operator;
mod recover;
pub(super) mod report;
mod run;
mod saved_plan;
mod scale;
mod ssh;
mod standby;
mod token;

use drover_proto::pb::act_request::Verb;

use super::args::Command;
use super::{Reply, Result, Session, json, ui};

pub async fn run(session: &Session, command: Command) -> Result<Reply> {
    match command {
        Command::Validate(file) => apply::validate(&file).await,
        Command::Plan(args) => apply::plan(session, &args).await,
        Command::Apply(args) => apply::apply(session, args).await,
        Command::Status { target, node } => {
            inspect::status(session, &target.unwrap_or_default(), node.as_deref()).await
        }
        Command::Watch { target } => inspect::watch(session, &target.unwrap_or_default()).await,
        Command::Logs { vm } => inspect::logs(session, &vm).await,
        Command::Explain { vm } => inspect::explain(session, &vm).await,
        Command::History { fleet, limit } => inspect::history(session, fleet, limit).await,
        Command::Retry(args) => operation::run(session, Verb::Retry, &args).await,
        Command::Cancel(args) => operation::run(session, Verb::Cancel, &args).await,
        Command::Destroy(args) => operation::run(session, Verb::Destroy, &args).await,
        Command::Replace(args) => {
            let verb = if args.rolling { Verb::ReplaceRolling } else { Verb::Replace };
            operation::run(session, verb, &args.operation).await
        }
        Command::Restart(args) => operation::run(session, Verb::Restart, &args).await,
        Command::Extend(args) => operation::extend(session, &args).await,
        Command::Scale(args) => scale::run(session, args).await,
        Command::Run(args) => run::run(session, args).await,
        Command::Ssh(args) => ssh::run(session, args).await,
        Command::Start(args) => operation::run(session, Verb::Start, &args).await,
        Command::Stop(args) => operation::run(session, Verb::Stop, &args).await,
        Command::Release(args) => operation::run(session, Verb::Release, &args).await,
        Command::Move(args) => moves::move_vms(session, args).await,
        Command::Rebalance(args) => moves::rebalance(session, args).await,
        Command::Adopt(args) => adopt::run(session, &args).await,
        Command::Recover(args) => recover::run(session, &args).await,
        Command::Inventory { target, format } => {
            inventory::run(session, &target.unwrap_or_default(), format).await
        }
        Command::Ui { port } => ui::serve(session, port.unwrap_or_default()).await,
        Command::Nodes => nodes::list(session).await,
        Command::Node(command) => nodes::change(session, command).await,
        Command::Image(command) => images::run(session, command).await,
        Command::Doctor { fix } => doctor::run(session, fix).await,
        Command::Token(args) => token::run(session, args).await,
        Command::Operator(command) => operator::run(session, command).await,
        Command::Init(args) => init::run(session, &args).await,
        Command::Store(command) => standby::move_store(command),
        Command::Standby(command) => standby::run(session, command).await,
        Command::Backup(args) => backup::backup(args).await,
        Command::Restore(args) => backup::restore(args).await,
        Command::Schema => {
            let schema = crate::fleet::schema();
            Ok(Reply::new(json::text(&schema, false), schema))
        }
        Command::Serve { state, store } => {
            drover_proto::logging::init();
            crate::server::serve(&state.dir, store.as_deref()).await?;
            Ok(Reply::default())
        }
    }
}
