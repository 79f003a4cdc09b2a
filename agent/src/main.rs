use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use drover_agent::{Join, Paths};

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
    Join(Join),
    /// Carry out the coordinator's orders on this node
    Run,
}

async fn execute(cli: Cli) -> anyhow::Result<()> {
    let paths = Paths::new(&cli.root, cli.state.as_deref())?;
    match cli.command {
        Command::Join(join) => join.run(&paths).await,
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
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let result = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(execute(cli));
        // A thread stuck on a dead mount must not keep the agent from stopping.
        runtime.shutdown_background();
        result
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
