use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};
use drover_agent::Paths;
use drover_proto::ClusterName;

/// drover's agent for one Proxmox VE node
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The node's file system
    #[arg(long, global = true, default_value = "/", value_name = "DIR")]
    root: PathBuf,
    /// Where the key, journal and image cache are kept [default: ROOT/var/lib/drover-agent]
    #[arg(long, global = true, value_name = "DIR")]
    state: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Enrol this node with a coordinator
    Join {
        /// From `drover token`; `-` reads it from stdin, which keeps it out of the process list
        token: String,
        /// The name drover knows the cluster by [default: its Proxmox name]
        #[arg(long, value_name = "NAME")]
        cluster: Option<ClusterName>,
    },
    /// Carry out the coordinator's orders on this node
    Run,
}

async fn execute(cli: Cli) -> anyhow::Result<()> {
    let paths = Paths::new(&cli.root, cli.state.as_deref())?;
    match cli.command {
        Command::Join { mut token, cluster } => {
            if token == "-" {
                token.clear();
                std::io::stdin()
                    .take(64 << 10)
                    .read_to_string(&mut token)
                    .context("cannot read the token")?;
            }
            let node = drover_agent::join(&paths, &token, cluster).await?;
            eprintln!(
                "Joined as {node}.\nNext: `systemctl enable --now drover-agent`, or `drover-agent run`."
            );
            Ok(())
        }
        Command::Run => {
            drover_proto::logging::init();
            drover_agent::run(&paths).await
        }
    }
}

fn main() -> ExitCode {
    // SAFETY: no other thread has been started.
    #[expect(unsafe_code, reason = "qm, and every VM that it starts, inherits the environment")]
    unsafe {
        drover_proto::service::take_environment();
    }
    if let Some(exit) = drover_proto::manual::write_if_asked::<Cli>() {
        return exit;
    }
    let cli = Cli::parse();
    let result =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().map(
            |runtime| {
                let result = runtime.block_on(execute(cli));
                // A thread stuck on a dead mount must not keep the agent from stopping.
                runtime.shutdown_background();
                result
            },
        );
    match result.map_err(anyhow::Error::from).flatten() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
