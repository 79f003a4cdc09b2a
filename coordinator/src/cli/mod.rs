//! The `drover` command.
//!
//! `args` parses the command line, `commands` run it through `drover_client`, and `render` makes
//! text and JSON, which only `terminal` prints. A command returns a [`Reply`] or an [`Error`], and
//! one place prints that, so `--json` gives exactly one document however the command ends.

mod args;
mod commands;
mod consent;
pub mod describe;
mod error;
mod progress;
mod render;
mod reply;
mod session;
mod terminal;
mod ui;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

pub(crate) use self::args::Cli;
use self::args::Command;
use self::error::{Error, Reason, Result};
use self::render::json;
use self::reply::{Exit, Reply};
use self::session::Session;

/// The commands and their flags, for checking a command line without running it.
pub fn grammar() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    if let Some(exit) = drover_proto::manual::write_if_asked::<Cli>() {
        return exit;
    }
    // `--json` also counts where the parser fails, or takes the flag for an argument.
    let mentions_json = std::env::args_os().any(|word| word == "--json");
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if !error.use_stderr() => {
            terminal::stdout(&error.to_string());
            return ExitCode::SUCCESS;
        }
        Err(error) => return print_and_exit(Err(Error::from_parser(&error)), mentions_json, false),
    };
    let session = Session::new(cli.config, cli.json || mentions_json, cli.all);
    let is_stream = matches!(cli.command, Command::Watch { .. });
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if !matches!(cli.command, Command::Serve { .. }) {
        // Each thread reserves address space for an allocator arena, which counts against `ulimit -v`.
        runtime.worker_threads(1);
    }
    let outcome = (runtime.enable_all().build())
        .map_err(|error| Error::failed(format!("cannot start: {error}")))
        .and_then(|runtime| {
            let outcome = runtime.block_on(until_interrupted(&session, cli.command));
            // A prompt or a checksum may still be running after Ctrl-C.
            runtime.shutdown_background();
            outcome
        });
    print_and_exit(outcome, session.json, is_stream)
}

async fn until_interrupted(session: &Session, command: Command) -> Result<Reply> {
    if matches!(command, Command::Serve { .. } | Command::Ui { .. }) {
        return commands::run(session, command).await;
    }
    tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => Err(session.interrupted()),
        outcome = commands::run(session, command) => outcome,
    }
}

/// `one_line` prints the last document like the JSON lines before it.
fn print_and_exit(outcome: Result<Reply>, json: bool, one_line: bool) -> ExitCode {
    let reply = outcome.unwrap_or_else(Reply::from);
    if !json {
        terminal::stdout(&reply.text);
    } else if !reply.json.is_null() {
        terminal::stdout(&json::text(&reply.json, one_line));
    }
    terminal::stderr(&reply.note);
    ExitCode::from(reply.exit as u8)
}
