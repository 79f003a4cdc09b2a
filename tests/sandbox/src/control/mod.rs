//! The `drover-sandbox` command.

mod build;
mod cpu;
mod fault;
mod outage;
mod services;
mod shape;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Context, Result};
use clap::Parser;

use self::services::Service;
use crate::faults::Switch;
use crate::layout::Sandbox;
use crate::node::Node;
use crate::pve::cfs;
use crate::pve::rrd::Report;
use crate::{daemon, files, process, units};

/// Simulated Proxmox VE nodes for trying and testing drover. Needs no root, KVM or network.
#[derive(Parser)]
#[command(name = "drover-sandbox", version)]
enum Action {
    /// Make a sandbox, or start a stopped one; returns when every agent is connected
    Up {
        dir: PathBuf,
        #[command(flatten)]
        shape: shape::Shape,
        /// Bytes of data that a copy moves per second [default: unlimited]
        #[arg(long, value_name = "SIZE", value_parser = units::size_argument)]
        copy_rate: Option<u64>,
        /// Start no coordinator and no agent
        #[arg(long)]
        nodes_only: bool,
    },
    /// Print the shell line that points `drover` at the sandbox
    Env { dir: PathBuf },
    /// Run a node's qm
    Qm {
        dir: PathBuf,
        node: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run a program with a node's PATH: pvesm, pvesh, pvesr, ha-manager, pveversion or any other
    Run {
        dir: PathBuf,
        node: String,
        program: OsString,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// SIGKILL `coordinator`, or a node's agent by node name, and nothing that it started
    Kill { dir: PathBuf, who: String },
    /// Start `coordinator`, or a node's agent by node name; a node that is down boots first
    Start { dir: PathBuf, who: String },
    /// Stop everything, commands and guests included; the files stay
    Down { dir: PathBuf },
    /// Inject or clear a fault
    Fault {
        dir: PathBuf,
        /// Only on this node; repeatable [default: every node]
        #[arg(long, global = true)]
        node: Vec<String>,
        #[command(subcommand)]
        fault: fault::Fault,
    },
    #[command(hide = true)]
    Daemon { dir: PathBuf },
}

pub fn main() -> ExitCode {
    match act(Action::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            warn!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn open(dir: &Path) -> Result<Rc<Sandbox>> {
    Sandbox::open(dir).map(Rc::new)
}

fn act(action: Action) -> Result<()> {
    match action {
        Action::Up { dir, shape, copy_rate, nodes_only } => {
            let sandbox = build::open_or_create(&dir, &shape)?;
            up(&sandbox, copy_rate, nodes_only)
        }
        Action::Env { dir } => {
            let config = open(&dir)?.operator_config();
            say!("export DROVER_CONFIG={}", shlex::try_quote(&config.to_string_lossy())?);
            Ok(())
        }
        Action::Qm { dir, node, args } => {
            run_on(&Node::find(&open(&dir)?, &node)?, "qm".into(), &args)
        }
        Action::Run { dir, node, program, args } => {
            run_on(&Node::find(&open(&dir)?, &node)?, program, &args)
        }
        Action::Kill { dir, who } => Service::named(&open(&dir)?, &who)?.kill(),
        Action::Start { dir, who } => start(&open(&dir)?, &who),
        Action::Down { dir } => down(&open(&dir)?),
        Action::Fault { dir, node, fault } => fault.inject(&open(&dir)?, &node),
        Action::Daemon { dir } => daemon::run(&open(&dir)?),
    }
}

fn start(sandbox: &Rc<Sandbox>, who: &str) -> Result<()> {
    match Node::find(sandbox, who) {
        Ok(node) if Switch::Down.is_on(&node) => {
            outage::power_on(&node).and_then(|()| outage::restart_agent(&node))
        }
        _ => Service::named(sandbox, who)?.start(),
    }
}

fn up(sandbox: &Rc<Sandbox>, copy_rate: Option<u64>, nodes_only: bool) -> Result<()> {
    let nodes = Node::all(sandbox);
    for node in &nodes {
        build::link_programs(node)?;
        copy_rate.map_or(Ok(()), |rate| Switch::CopyRate.set(node, Some(&rate.to_string())))?;
    }

    for cluster in daemon::clusters(sandbox) {
        cfs::publish_members(&cluster)?;
        cfs::rescan(&cluster)?;
        Report::default().publish(&cluster)?;
    }
    let was_stopped = Service::daemon(sandbox).running().is_none();
    let started = Service::daemon(sandbox)
        .start()
        .and_then(|()| if nodes_only { Ok(()) } else { services::start_drover(sandbox) });
    if started.is_err() && was_stopped {
        down(sandbox)?;
    }
    started?;
    let names: Vec<&str> = nodes.iter().map(|node| node.spec.id.as_str()).collect();
    warn!("Sandbox {} is up: {}", sandbox.dir.display(), names.join(", "));
    Ok(())
}

fn down(sandbox: &Rc<Sandbox>) -> Result<()> {
    process::kill_all(sandbox, None)?;
    // With every process gone, no cluster lock has a holder and nothing is paused.
    for cluster in daemon::clusters(sandbox) {
        build::empty(&cluster.common("pve/priv/lock"))?;
    }
    build::empty(&sandbox.dir.join("faults/arrived"))?;
    let run = sandbox.dir.join("run");
    files::names(&run)
        .iter()
        .filter(|name| name.ends_with(".pid"))
        .try_for_each(|name| files::remove(&run.join(name)))
}

fn run_on(node: &Node, program: OsString, args: &[OsString]) -> Result<()> {
    let id = &node.spec.id;
    anyhow::ensure!(!Switch::Down.is_on(node), "{id} is down; `drover-sandbox start` boots it");
    let error = services::on_node(node, &program)?.args(args).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
