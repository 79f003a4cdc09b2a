//! What a live migration does to a guest. Each fact is a file beside the pid file.

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{held, log_event, pid, run_file};
use crate::files;
use crate::node::{Node, Vmid};
use crate::process::Process;

/// QEMU's run state.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Running,
    /// On a target, until the memory has arrived.
    InMigrate,
    /// On a target, until it is resumed.
    Paused,
    /// On a source, once the memory has left.
    PostMigrate,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::InMigrate => "inmigrate",
            Self::Paused => "paused",
            Self::PostMigrate => "postmigrate",
        }
    }
}

pub(super) fn recorded(node: &Node, vmid: Vmid) -> State {
    let name = files::text(&run_file(node, vmid, "state"));
    let halted = [State::InMigrate, State::Paused, State::PostMigrate];
    halted.into_iter().find(|state| state.name() == name).unwrap_or(State::Running)
}

/// `None` if the guest has no process here.
pub fn of(node: &Node, vmid: Vmid) -> Option<State> {
    pid(node, vmid).map(|_| recorded(node, vmid))
}

pub fn set(node: &Node, vmid: Vmid, state: State) -> Result<()> {
    if state == State::Running {
        held::release(node, vmid, |_| true)?;
        log_event(node, vmid, "resume")?;
    }
    files::replace(&run_file(node, vmid, "state"), state.name())?;
    let signal = if state == State::PostMigrate { Signal::SIGSTOP } else { Signal::SIGCONT };
    let _ = pid(node, vmid).map(|pid| kill(Pid::from_raw(pid), signal));
    Ok(())
}

/// Tells the waiting guest that this process has started the memory transfer.
pub fn note_sender(target: &Node, vmid: Vmid) -> Result<()> {
    files::replace(&run_file(target, vmid, "sender"), std::process::id().to_string())
}

pub(super) fn sender_died(node: &Node, vmid: Vmid) -> bool {
    let sender = files::text(&run_file(node, vmid, "sender")).parse();
    sender.is_ok_and(|pid| Process::find(Pid::from_raw(pid)).is_none())
}
