//! drover's provider for Terraform and OpenTofu.
//!
//! `plugin` is Terraform's protocol, and knows nothing of fleets. `service` answers its calls with
//! `fleet`, the resource `drover_fleet`, and `vms`, the data source `drover_vms`.

mod install;
mod provider;
mod schema;
mod service;
mod vms;

mod fleet {
    pub mod apply;
    pub mod definition;
    pub mod destroy;
    mod erases;
    mod forecast;
    pub mod plan;
    pub mod state;
}

mod plugin {
    mod diagnostics;
    pub mod launch;
    mod value;

    pub use diagnostics::{Diagnostics, Result};
    pub use value::Value;

    pub mod wire {
        tonic::include_proto!("tfplugin6");
    }
}

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Manages drover's fleets from Terraform and OpenTofu, which start this program themselves
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Copy this program to where `terraform init` and `tofu init` find it
    Install {
        /// A folder of plugins, as `init -plugin-dir` takes [default: ~/.terraform.d/plugins]
        #[arg(long)]
        dir: Option<PathBuf>,
    },
}

fn main() -> ExitCode {
    if let Some(exit) = drover_proto::manual::write_if_asked::<Cli>() {
        return exit;
    }
    let outcome = if plugin::launch::is_launched_by_terraform() {
        plugin::launch::serve(provider::Provider::default())
    } else {
        let Command::Install { dir } = Cli::parse().command;
        install::run(dir)
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
