//! Process identity, and the register of what a sandbox has started.
//!
//! Only registered processes and their descendants are ever killed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};

use crate::layout::Sandbox;
use crate::node::Node;
use crate::{files, sys};

/// The fields of `/proc/PID/stat`.
struct Stat(String);

impl Stat {
    fn read(pid: Pid) -> Option<Self> {
        let line = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        Some(Self(line.rsplit_once(") ")?.1.to_owned()))
    }

    /// Field `number`, as proc(5) counts them.
    fn field<T: std::str::FromStr>(&self, number: usize) -> Option<T> {
        self.0.split_whitespace().nth(number - 3)?.parse().ok()
    }
}

/// Pids are reused, so a process is its pid and start time.
#[derive(Clone, Copy, PartialEq)]
pub struct Process {
    pub pid: Pid,
    pub start_ticks: u64,
}

impl Process {
    /// The live process with this pid. A zombie is not live while it has no other thread.
    pub fn find(pid: Pid) -> Option<Self> {
        let stat = Stat::read(pid)?;
        let dead = matches!(stat.field(3)?, 'Z' | 'X') && stat.field::<u32>(20)? <= 1;
        (!dead).then_some(Self { pid, start_ticks: stat.field(22)? })
    }

    pub fn is_alive(self) -> bool {
        Self::find(self.pid) == Some(self)
    }

    /// Also true of a zombie that its first parent, a stand-in, is about to collect.
    pub fn is_alive_or_awaited(self, sandbox: &Sandbox) -> bool {
        let stat = Stat::read(self.pid).filter(|stat| stat.field(22) == Some(self.start_ticks));
        let parent = stat.and_then(|stat| Self::find(Pid::from_raw(stat.field(4)?)));
        self.is_alive() || parent.is_some_and(|parent| parent.is_registered(sandbox))
    }

    pub fn kill(self) {
        if self.is_alive() {
            let _ = kill(self.pid, Signal::SIGKILL);
        }
    }

    fn entry(self, sandbox: &Sandbox) -> PathBuf {
        register_dir(sandbox).join(format!("{}-{}", self.pid, self.start_ticks))
    }

    /// Records the process as belonging to `owner`, a node or a service.
    pub fn register(self, sandbox: &Sandbox, owner: &str) -> Result<()> {
        files::link(owner, &self.entry(sandbox))
    }

    pub fn is_registered(self, sandbox: &Sandbox) -> bool {
        self.entry(sandbox).is_symlink()
    }
}

fn register_dir(sandbox: &Sandbox) -> PathBuf {
    sandbox.dir.join("run/processes")
}

/// Keeps this process in the register until dropped.
pub struct Registration(PathBuf);

impl Registration {
    pub fn of_self(node: &Node) -> Result<Self> {
        let process = Process::find(getpid()).context("cannot read /proc/self/stat")?;
        process.register(&node.sandbox, &node.spec.id)?;
        Ok(Self(process.entry(&node.sandbox)))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The live registered processes of `owner`, or of everyone. Dead entries are dropped.
fn registered(sandbox: &Sandbox, owner: Option<&str>) -> Vec<Process> {
    let dir = register_dir(sandbox);
    let live = |name: String| {
        let (pid, ticks) = name.split_once('-')?;
        let process =
            Process { pid: Pid::from_raw(pid.parse().ok()?), start_ticks: ticks.parse().ok()? };
        let entry = dir.join(&name);
        if !process.is_alive() {
            let _ = fs::remove_file(entry);
            return None;
        }
        let recorded = fs::read_link(entry).ok()?;
        owner.is_none_or(|owner| recorded == Path::new(owner)).then_some(process)
    };
    files::names(&dir).into_iter().filter_map(live).collect()
}

/// `family` and all their descendants.
pub fn with_descendants(mut family: Vec<Process>) -> Vec<Process> {
    let mut others: Vec<(Pid, Pid)> = files::names(Path::new("/proc"))
        .iter()
        .filter_map(|name| name.parse().ok().map(Pid::from_raw))
        .filter(|pid| family.iter().all(|member| member.pid != *pid))
        .filter_map(|pid| Some((pid, Pid::from_raw(Stat::read(pid)?.field(4)?))))
        .collect();
    let mut next = 0;
    while let Some(&member) = family.get(next) {
        let children = others.extract_if(.., |(_, parent)| *parent == member.pid);
        family.extend(children.filter_map(|(pid, _)| Process::find(pid)));
        next += 1;
    }
    family
}

/// Kills everything that `owner`, or anyone, has started, and waits until it is gone.
pub fn kill_all(sandbox: &Sandbox, owner: Option<&str>) -> Result<()> {
    let start = Instant::now();
    let mut victims: Vec<Process> = Vec::new();
    loop {
        victims.retain(|victim| victim.is_alive());
        victims.extend(registered(sandbox, owner));
        let Some(first) = victims.first() else { return Ok(()) };
        if start.elapsed() > Duration::from_secs(60) {
            bail!("process {} does not die; stop it by hand", first.pid);
        }
        // Frozen first, so that none forks unseen or reacts to another's death.
        for victim in &victims {
            let _ = kill(victim.pid, Signal::SIGSTOP);
        }
        victims = with_descendants(victims);
        victims.iter().for_each(|victim| victim.kill());
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Shows `title` in place of this process's command line.
pub fn set_title(title: &str) {
    let area = Stat::read(getpid()).and_then(|stat| Some(stat.field(48)?..stat.field(51)?));
    if let Some(area) = area.filter(|area| area.start != 0) {
        sys::set_title(title, area);
    }
}
