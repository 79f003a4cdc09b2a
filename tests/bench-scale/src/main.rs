//! Measures drover at scale with nothing but this repository, and prints each figure beside its target.

#![allow(clippy::needless_update, reason = "the protocol's messages gain fields")]

mod crowd;
mod estate;
mod figures;
mod idle;
mod image;
mod light_agent;
mod light_node;
mod load;
mod planning;
mod programs;
mod replacing;
mod scaling;
mod stages;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, ValueEnum};
use drover_proto::Size;

use crate::figures::Figures;

// The planner is timed in this process, and so with the coordinator's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    /// The planner alone, on one cluster, at the full size and at a tenth
    Plan,
    /// Light agents against a real coordinator: join, apply, restart, destroy
    Load,
    /// `drover scale` on a sandbox node, beside the agents and VMs of `load`
    Scale,
    /// `drover replace` of a whole fleet on a sandbox node, and of a tenth of it
    Replace,
    /// A real agent in the sandbox whose VMs are all at rest
    Idle,
    /// A compressed image from a loopback URL onto a sandbox node
    Image,
}

/// Exits 1 if a target is missed, and 2 if a scenario cannot be run.
#[derive(Parser)]
struct Options {
    /// [default: all]
    scenarios: Vec<Scenario>,
    /// For `plan`, `load` and `scale`
    #[arg(long, default_value = "10000")]
    vms: NonZeroU32,
    /// For `plan`, `load` and `scale`
    #[arg(long, default_value = "1000")]
    nodes: NonZeroU32,
    /// Nodes per cluster in `load` and `scale`
    #[arg(long, default_value = "25")]
    cluster_size: NonZeroU32,
    /// How often a light agent takes its VMs a step further
    #[arg(long, default_value = "500")]
    step_ms: NonZeroU32,
    #[arg(long, default_value = "300")]
    replace_vms: NonZeroU32,
    #[arg(long, default_value = "200")]
    idle_vms: NonZeroU32,
    /// How long the idle agent is measured
    #[arg(long, default_value = "60")]
    idle_seconds: NonZeroU32,
    /// Unpacked, holes included
    #[arg(long, default_value = "4G", value_parser = image_size)]
    image_size: Size,
    /// Where the files go while it runs [default: the system's temporary folder]
    #[arg(long)]
    dir: Option<PathBuf>,
}

fn image_size(text: &str) -> anyhow::Result<Size> {
    let size = Size::parse(text, Size::MIB)?;
    anyhow::ensure!(size >= Size::from_mib(16), "use 16M or more");
    Ok(size)
}

fn measure(options: &Options, figures: &mut Figures) -> anyhow::Result<()> {
    let chosen = |it: &&Scenario| options.scenarios.is_empty() || options.scenarios.contains(it);
    let parent = options.dir.clone().unwrap_or_else(std::env::temp_dir);
    for scenario in Scenario::value_variants().iter().filter(chosen) {
        let dir = std::path::absolute(&parent)
            .and_then(|parent| tempfile::Builder::new().prefix("drover-").tempdir_in(parent))
            .with_context(|| format!("cannot write in {}; pass another --dir", parent.display()))?;
        match scenario {
            Scenario::Plan => planning::measure(options, figures),
            Scenario::Load => load::measure(options, dir.path(), figures),
            Scenario::Scale => scaling::measure(options, dir.path(), figures),
            Scenario::Replace => replacing::measure(options, dir.path(), figures),
            Scenario::Idle => idle::measure(options, dir.path(), figures),
            Scenario::Image => image::measure(options, dir.path(), figures),
        }?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let (options, mut figures) = (Options::parse(), Figures::default());
    if cfg!(debug_assertions) {
        eprintln!("warning: this build is not optimised; tests/bench-scale/run makes one that is");
    }
    if let Err(error) = measure(&options, &mut figures) {
        eprintln!("error: {error:#}");
        return ExitCode::from(2);
    }
    figures.conclude()
}
