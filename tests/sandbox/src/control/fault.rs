//! `drover-sandbox fault`.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::{Subcommand, ValueEnum};
use nix::unistd;

use super::{build, outage};
use crate::faults::{self, Effect, Health, Point, Switch, Trap};
use crate::layout::Sandbox;
use crate::node::{Node, POLL, Vmid};
use crate::process::{self, Process, Registration};
use crate::pve::lock::{self, Lock};
use crate::pve::storage::Storage;
use crate::pve::{cfs, rrd};
use crate::units::{duration_argument, size_argument};
use crate::{daemon, files, ha_manager, pvesm, pvesr, qm, sys, tools};

#[derive(Subcommand)]
pub enum Fault {
    /// Take quorum away, or give it back
    Quorum { state: Quorum },
    /// Keep a cluster's HA manager from acting, have it recover a dead node's VMs, or neither
    HaManager { state: Manager },
    /// Set a storage's health
    Storage { storage: String, state: Health },
    /// Set the bytes per second of every copy, running ones too: a size, 0 or `unlimited`
    CopyRate { rate: String },
    /// Hold a lock in a background process, whose pid is printed
    Hold {
        #[command(flatten)]
        lock: LockName,
        /// Let go after this long [default: when released]
        #[arg(long = "for", value_name = "DURATION", value_parser = duration_argument)]
        duration: Option<Duration>,
    },
    /// Let go of a held lock
    Release {
        #[command(flatten)]
        lock: LockName,
    },
    /// Make the next calls of a verb fail with a message
    Fail(Message),
    /// Make the next calls of a verb end with a warning
    Warn(Message),
    /// Pause the next call of a verb at a point; prints the file that appears on arrival
    Pause {
        #[command(flatten)]
        place: Place,
        /// Only a call that makes or changes this VM
        #[arg(long)]
        vmid: Option<Vmid>,
    },
    /// Wait until a call is paused at a point, and print its node, VMID and pids as JSON
    Wait {
        #[command(flatten)]
        place: Place,
        #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration_argument)]
        timeout: Duration,
    },
    /// Let the paused call go on, or cancel a pause that nothing has reached
    Resume {
        #[command(flatten)]
        place: Place,
    },
    /// Make a guest ignore requests to shut down
    IgnoreShutdown { vmid: Vmid },
    /// SIGKILL a node's agent, commands and guests, as a power cut would
    PowerCut,
    /// Cut a node's power and have its cluster see it offline, until `start`
    NodeDown,
    /// Cut a node off from its cluster and kill its agent; its guests keep running
    Isolate,
    /// Undo `isolate`, and start the node's agent
    Rejoin,
    /// Undo every fault, and lift the copy rate
    Clear,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Quorum {
    Lost,
    Back,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Manager {
    Stalled,
    /// Gives the resources of a node that is down to the others
    Recovering,
    Ok,
}

#[derive(Clone, Copy, ValueEnum)]
enum Lockable {
    Vm,
    Storage,
}

#[derive(clap::Args)]
pub struct LockName {
    kind: Lockable,
    /// The VMID or storage
    id: String,
}

#[derive(clap::Args)]
pub struct Place {
    /// The last word of the command: create, clone, resize, free, …
    #[arg(value_parser = verb_argument)]
    verb: String,
    point: Point,
}

#[derive(clap::Args)]
pub struct Message {
    /// The last word of the command: create, clone, resize, free, …
    #[arg(value_parser = verb_argument)]
    verb: String,
    message: String,
    /// How many calls
    #[arg(long, default_value_t = 1)]
    count: u16,
    /// Where in the call
    #[arg(long, default_value = "begin")]
    at: Point,
    /// Only calls that make or change this VM
    #[arg(long)]
    vmid: Option<Vmid>,
}

fn verb_argument(text: &str) -> Result<String, String> {
    let verbs = [qm::VERBS, pvesm::VERBS, pvesr::VERBS, tools::PVESH_VERBS, ha_manager::VERBS_9]
        .into_iter()
        .flatten();
    let known: std::collections::BTreeSet<&str> = verbs.map(|verb| verb.short_name()).collect();
    match known.contains(text) {
        true => Ok(text.to_owned()),
        false => Err(format!("use one of {}", Vec::from_iter(known).join(", "))),
    }
}

impl Fault {
    pub fn inject(self, sandbox: &Rc<Sandbox>, only: &[String]) -> Result<()> {
        let nodes = match only {
            [] => Node::all(sandbox),
            _ => only.iter().map(|id| Node::find(sandbox, id)).collect::<Result<_>>()?,
        };
        let switch = |switch: Switch, value: Option<&str>| {
            nodes.iter().try_for_each(|node| switch.set(node, value))
        };
        match self {
            Self::Quorum { state } => {
                let mut clustered = nodes.iter().filter(|node| !node.spec.standalone);
                clustered.try_for_each(|node| {
                    Switch::QuorumLost.set(node, (state == Quorum::Lost).then_some("1"))
                })?;
                daemon::clusters(sandbox).iter().try_for_each(cfs::publish_members)?;
                daemon::clusters(sandbox).iter().try_for_each(outage::finish_boots)?;
            }
            Self::HaManager { state } => {
                for node in nodes.iter().flat_map(Node::members) {
                    Switch::HaStalled.set(&node, (state == Manager::Stalled).then_some("1"))?;
                    Switch::HaRecovers.set(&node, (state == Manager::Recovering).then_some("1"))?;
                    rrd::request_refresh(&node);
                }
            }
            Self::Storage { storage, state } => {
                nodes.iter().try_for_each(|node| Storage::find(node, &storage).map(drop))?;
                switch(Switch::Storage(&storage), Some(&faults::name_of(&state)))?;
                nodes.iter().for_each(rrd::request_refresh);
            }
            Self::CopyRate { rate } if rate == "unlimited" => switch(Switch::CopyRate, None)?,
            Self::CopyRate { rate } => {
                switch(
                    Switch::CopyRate,
                    Some(&size_argument(&rate).map_err(anyhow::Error::msg)?.to_string()),
                )?;
            }
            Self::Hold { lock, duration } => lock.hold(sandbox, &nodes, duration)?,
            Self::Release { lock } => release(&lock.file(sandbox)?)?,
            Self::Fail(message) => message.set(sandbox, &nodes, Effect::Fail)?,
            Self::Warn(message) => message.set(sandbox, &nodes, Effect::Warn)?,
            Self::Pause { place, vmid } => {
                files::remove(&place.arrival(sandbox))?;
                set_trap(
                    faults::trap_dir(sandbox, &place.verb, place.point),
                    &nodes,
                    vmid,
                    Effect::Pause,
                )?;
                say!("{}", place.arrival(sandbox).display());
            }
            Self::Wait { place, timeout } => {
                let (file, node) = (place.arrival(sandbox), nodes.first().context("no node")?);
                if !node.wait_for(Some(timeout), || file.exists())? {
                    bail!(
                        "no `{}` call reached `{}` in {timeout:?}",
                        place.verb,
                        faults::name_of(&place.point)
                    );
                }
                say!("{}", files::text(&file).trim_end());
            }
            Self::Resume { place } => {
                let _ =
                    std::fs::remove_dir_all(faults::trap_dir(sandbox, &place.verb, place.point));
                files::remove(&place.arrival(sandbox))?;
            }
            Self::IgnoreShutdown { vmid } => switch(Switch::IgnoresShutdown(vmid), Some("1"))?,
            Self::PowerCut => {
                nodes.iter().try_for_each(|node| process::kill_all(sandbox, Some(&node.spec.id)))?
            }
            Self::NodeDown => nodes.iter().try_for_each(outage::power_off)?,
            Self::Isolate => nodes.iter().try_for_each(outage::isolate)?,
            Self::Rejoin => nodes.iter().try_for_each(outage::rejoin)?,
            Self::Clear => clear(sandbox, &nodes)?,
        }
        Ok(())
    }
}

fn clear(sandbox: &Rc<Sandbox>, nodes: &[Node]) -> Result<()> {
    let faults = sandbox.dir.join("faults");
    for node in nodes {
        build::empty(&faults.join("nodes").join(&node.spec.id))?;
        rrd::request_refresh(node);
    }
    build::empty(&faults.join("traps"))?;
    build::empty(&faults.join("arrived"))?;
    let names = files::names(&faults);
    names
        .iter()
        .filter(|name| name.starts_with("hold-"))
        .try_for_each(|name| release(&faults.join(name)))?;
    daemon::clusters(sandbox).iter().try_for_each(cfs::publish_members)
}

fn set_trap(dir: PathBuf, nodes: &[Node], vmid: Option<Vmid>, effect: Effect) -> Result<()> {
    files::make_dir(&dir)?;
    let trap =
        Trap { nodes: nodes.iter().map(|node| node.spec.id.clone()).collect(), vmid, effect };
    // Traps spring in the order of their names.
    let name = std::time::UNIX_EPOCH.elapsed()?.as_nanos().to_string();
    files::replace(&dir.join(name), serde_json::to_string(&trap)?)
}

impl Place {
    fn arrival(&self, sandbox: &Sandbox) -> PathBuf {
        faults::arrival_file(sandbox, &self.verb, self.point)
    }
}

impl Message {
    fn set(&self, sandbox: &Sandbox, nodes: &[Node], effect: fn(String) -> Effect) -> Result<()> {
        let dir = faults::trap_dir(sandbox, &self.verb, self.at);
        (0..self.count)
            .try_for_each(|_| set_trap(dir.clone(), nodes, self.vmid, effect(self.message.clone())))
    }
}

impl LockName {
    /// Exists, with the holder's pid in it, for as long as the lock is to be held.
    fn file(&self, sandbox: &Sandbox) -> Result<PathBuf> {
        anyhow::ensure!(
            crate::pve::formats::made_of(&self.id, "._-"),
            "`{}` is no VMID or storage",
            self.id
        );
        Ok(sandbox.dir.join(format!("faults/hold-{}-{}", faults::name_of(&self.kind), self.id)))
    }

    fn take(&self, nodes: &[Node]) -> Result<Vec<Lock>> {
        let (mut locks, mut clusters) = (Vec::new(), Vec::new());
        for node in nodes {
            if let Lockable::Vm = self.kind {
                locks.push(lock::vm(
                    node,
                    self.id.parse().with_context(|| format!("`{}` is no VMID", self.id))?,
                )?);
                continue;
            }
            let storage = Storage::find(node, &self.id)?;
            if !storage.is_shared() || !clusters.contains(&&node.spec.cluster) {
                locks.push(storage.lock()?);
                clusters.push(&node.spec.cluster);
            }
        }
        Ok(locks)
    }

    /// The child takes the locks itself, so that `/proc/locks` names a live process.
    fn hold(&self, sandbox: &Sandbox, nodes: &[Node], duration: Option<Duration>) -> Result<()> {
        let file = self.file(sandbox)?;
        let (mut outcome, mut reporter) = std::io::pipe()?;
        if let Some(pid) = sys::fork()? {
            drop(reporter);
            outcome.read_exact(&mut [0]).ok().context("the lock is not held")?;
            say!("{pid}");
            return Ok(());
        }
        let _registered = Registration::of_self(nodes.first().context("no node")?)?;
        let locks = self.take(nodes)?;
        files::replace(&file, std::process::id().to_string())?;
        unistd::setsid()?;
        let null = File::options().write(true).open("/dev/null")?;
        unistd::dup2_stdout(&null)?;
        unistd::dup2_stderr(&null)?;
        reporter.write_all(b"!")?;
        let start = Instant::now();
        while file.exists() && duration.is_none_or(|duration| start.elapsed() < duration) {
            locks.iter().try_for_each(Lock::refresh)?;
            std::thread::sleep(POLL);
        }
        files::remove(&file)
    }
}

/// Returns once the holder has let go.
fn release(file: &std::path::Path) -> Result<()> {
    let holder =
        files::text(file).parse().ok().and_then(|pid| Process::find(unistd::Pid::from_raw(pid)));
    files::remove(file)?;
    let start = Instant::now();
    while holder.is_some_and(Process::is_alive) && start.elapsed() < Duration::from_secs(10) {
        std::thread::sleep(POLL);
    }
    Ok(())
}
