//! The `drover` command.
//!
//! A command returns a [`Reply`] or an [`Error`], and one place prints it, so `--json` gives exactly
//! one document however the command ends. All text for people comes from `render`, which is pure.

mod act;
mod admin;
mod adopt;
mod apply;
mod args;
mod backup;
mod board;
mod consent;
mod display;
mod follow;
mod inspect;
mod inventory;
mod json;
mod operator;
mod outcome;
mod plan_file;
mod recover;
mod render;
mod renewal;
mod session;
mod setup;
mod source;
mod standby;
mod terminal;
mod ui;
mod upkeep;
mod upload;
mod versions;

use std::process::ExitCode;

use clap::Parser;
use drover_proto::pb::act_request::Verb;

use args::{Cli, Command};
use outcome::{Error, Exit, Outcome, Reply};
use session::Session;

pub fn main() -> ExitCode {
    if let Some(exit) = drover_proto::manual::write_if_asked::<Cli>() {
        return exit;
    }
    // Also seen where the parser gives up, or takes the flag for an argument.
    let mentions_json = std::env::args_os().any(|word| word == "--json");
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if !error.use_stderr() => {
            terminal::data(&error.to_string());
            return Exit::Done.into();
        }
        Err(error) => return finish(Err(Error::from_parser(&error)), mentions_json, false),
    };
    let session = Session::new(cli.config, cli.json || mentions_json, cli.all);
    let streams = matches!(cli.command, Command::Watch { .. });
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if !matches!(cli.command, Command::Serve { .. }) {
        // Each thread reserves address space for an allocator arena, which counts against `ulimit -v`.
        runtime.worker_threads(1);
    }
    let outcome = (runtime.enable_all().build())
        .map_err(|error| Error::failed(format!("cannot start: {error}")))
        .and_then(|runtime| {
            let outcome = runtime.block_on(until_interrupted(&session, cli.command));
            // A prompt or a checksum may still be under way after Ctrl-C.
            runtime.shutdown_background();
            outcome
        });
    finish(outcome, session.json, streams)
}

async fn until_interrupted(session: &Session, command: Command) -> Outcome {
    if matches!(command, Command::Serve { .. } | Command::Ui(_)) {
        return run(session, command).await;
    }
    tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => Err(session.interrupted()),
        outcome = run(session, command) => outcome,
    }
}

async fn run(session: &Session, command: Command) -> Outcome {
    match command {
        Command::Init(args) => setup::init(session, args).await,
        Command::Serve { dir, store } => admin::serve(&dir, store.as_deref()).await,
        Command::Store(command) => standby::store(command),
        Command::Standby(command) => standby::standby(session, command).await,
        Command::Token(args) => admin::token(session, args).await,
        Command::Validate(file) => apply::validate(&file).await,
        Command::Schema => Ok(apply::schema()),
        Command::Plan { file, check, out, allow } => {
            apply::plan(session, &file, &allow, check, out.as_deref()).await
        }
        Command::Apply { file, plan: Some(plan), consent, .. } => {
            apply::apply_saved(session, &plan, file, &consent).await
        }
        Command::Apply { file, plan: None, counts, consent } => {
            let file = args::FleetFile { file: file.unwrap_or_default(), counts };
            apply::apply(session, &file, None, &consent).await
        }
        Command::Status { target } => inspect::status(session, &target.unwrap_or_default()).await,
        Command::Watch { target } => inspect::watch(session, &target.unwrap_or_default()).await,
        Command::Logs { vm } => inspect::logs(session, &vm).await,
        Command::Explain { vm } => inspect::explain(session, &vm).await,
        Command::Destroy(args) => act::act(session, Verb::Destroy, &args).await,
        Command::Retry(args) => act::act(session, Verb::Retry, &args).await,
        Command::Cancel(args) => act::act(session, Verb::Cancel, &args).await,
        Command::Nodes => upkeep::nodes(session).await,
        Command::Node(command) => upkeep::node(session, command).await,
        Command::Image(command) => upkeep::image(session, command).await,
        Command::Doctor { fix } => upkeep::doctor(session, fix).await,
        Command::Replace(args) => act::act(session, Verb::Replace, &args).await,
        Command::Start(args) => act::act(session, Verb::Start, &args).await,
        Command::Stop(args) => act::act(session, Verb::Stop, &args).await,
        Command::Release(args) => act::act(session, Verb::Release, &args).await,
        Command::Adopt(args) => adopt::adopt(session, &args).await,
        Command::Inventory { target, format } => {
            inventory::inventory(session, &target.unwrap_or_default(), format).await
        }
        Command::History { fleet, limit } => {
            inspect::history(session, fleet.unwrap_or_default(), limit).await
        }
        Command::Operator(command) => operator::operator(session, command).await,
        Command::Backup(args) => backup::backup(args).await,
        Command::Restore(args) => backup::restore(args).await,
        Command::Recover(args) => recover::recover(session, &args).await,
        Command::Ui(options) => ui::ui(session, &options).await,
    }
}

/// `one_line` keeps the last document in the shape of the stream before it.
fn finish(outcome: Outcome, json: bool, one_line: bool) -> ExitCode {
    let reply = outcome.unwrap_or_else(Reply::from);
    if !json {
        terminal::data(&reply.text);
    } else if !reply.json.is_null() {
        terminal::data(&json::text(&reply.json, one_line));
    }
    terminal::note(&reply.note);
    reply.exit.into()
}
