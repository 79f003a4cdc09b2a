//! Tasks: a forked worker in its own session, whose output the parent copies into the task log.

use std::fs::File;
use std::io::{PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::{self, Pid};

use super::lock::{self, Mode};
use crate::faults::{self, Point};
use crate::node::Node;
use crate::process::{self, Process, Registration};
use crate::{files, sys};

const FINISHED_TASKS_KEPT: usize = 25;
const INDEX_ROTATION_BYTES: u64 = 50_000;

static WARNINGS: AtomicU32 = AtomicU32::new(0);
static PIDS: OnceLock<(u32, Option<u32>)> = OnceLock::new();

/// A task failed, and its error is already on stderr.
#[derive(Debug)]
pub struct AlreadyReported;

impl std::fmt::Display for AlreadyReported {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("task failed")
    }
}

impl std::error::Error for AlreadyReported {}

/// A warning that turns `TASK OK` into `TASK WARNINGS`.
pub fn log_warning(message: &str) {
    WARNINGS.fetch_add(1, Ordering::Relaxed);
    warn!("WARN: {message}");
}

/// The pids of the command and of its worker, if this process is or serves one.
pub fn pids() -> (u32, Option<u32>) {
    PIDS.get().copied().unwrap_or((std::process::id(), None))
}

/// Tells a worker's child whom it serves.
pub fn inherit_pids(pids: (u32, Option<u32>)) {
    let _ = PIDS.set(pids);
}

/// Runs `work` as a task, and fails if it does.
pub fn run(
    node: &Node,
    kind: &str,
    id: impl ToString,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    run_from_begin(node, kind, id, || faults::reach(node, Point::Begin).and_then(|()| work()))
}

/// As [`run`], for the commands that exit 0 although their task failed.
pub fn run_unchecked(
    node: &Node,
    kind: &str,
    id: impl ToString,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    run(node, kind, id, work).or_else(|error| error.downcast::<AlreadyReported>().map(drop))
}

/// As [`run`], for work that marks [`Point::Begin`] itself.
pub fn run_from_begin(
    node: &Node,
    kind: &str,
    id: impl ToString,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (output, output_writer) = std::io::pipe()?;
    let (mut control, mut worker_control) = UnixStream::pair()?;
    let command = std::process::id();
    sys::catch_interrupts()?;
    let Some(pid) = sys::fork()? else {
        drop((output, control));
        inherit_pids((command, Some(std::process::id())));
        let outcome = become_worker(node, output_writer, &mut worker_control).and_then(|_entry| {
            work()?;
            faults::reach(node, Point::End)
        });
        let ending = match (&outcome, WARNINGS.load(Ordering::Relaxed)) {
            (Err(error), _) => format!("TASK ERROR: {error:#}"),
            (Ok(()), 0) => "TASK OK".to_owned(),
            (Ok(()), count) => format!("TASK WARNINGS: {count}"),
        };
        let _ = worker_control.write_all(ending.as_bytes());
        std::process::exit(if outcome.is_ok() { 0 } else { 255 });
    };
    drop((output_writer, worker_control));

    control.read_exact(&mut [0]).context("got no worker upid - start worker failed")?;
    let ticks = Process::find(pid).context("start worker failed")?.start_ticks;
    let (name, raw_pid, now, id) = (&node.spec.name, pid.as_raw(), files::now(), id.to_string());
    let upid = format!("UPID:{name}:{raw_pid:08X}:{ticks:08X}:{now:08X}:{kind}:{id}:root@pam:");
    let mut log = files::append(&log_path(node, &upid))?;
    control.write_all(upid.as_bytes())?;
    control.shutdown(std::net::Shutdown::Write)?;
    update_lists(node, Some(&upid))?;

    let ending = match relay(pid, output, &mut log) {
        Ok(()) => std::io::read_to_string(control).unwrap_or_default(),
        Err(_) => {
            let _ = killpg(pid, Signal::SIGTERM);
            if !matches!(
                node.wait_for(Some(node.patience(5)), || Process::find(pid).is_none()),
                Ok(true)
            ) {
                let _ = killpg(pid, Signal::SIGKILL);
            }
            "TASK ERROR: broken pipe".to_owned()
        }
    };
    if let Some(error) = ending.strip_prefix("TASK ERROR: ") {
        warn!("{error}");
        log.write_all(b"\n")?;
    } else if let Some(count) = ending.strip_prefix("TASK WARNINGS: ") {
        warn!("Task finished with {count} warning(s)!");
        log.write_all(b"\n")?;
    }
    if ending.is_empty() {
        warn!("got unexpected control message: ");
        log.write_all(b"TASK ERROR: got unexpected control message: \n")?;
    } else {
        files::print_line(&log, ending.clone());
    }
    while waitpid(pid, None) == Err(nix::Error::EINTR) {}
    update_lists(node, None)?;
    let succeeded = ending == "TASK OK" || ending.starts_with("TASK WARNINGS");
    if succeeded { Ok(()) } else { Err(AlreadyReported.into()) }
}

/// Detaches, and waits until the parent has made the log.
fn become_worker(
    node: &Node,
    output: std::io::PipeWriter,
    control: &mut UnixStream,
) -> Result<Registration> {
    let registration = Registration::of_self(node)?;
    unistd::setsid()?;
    unistd::dup2_stdout(&output)?;
    unistd::dup2_stderr(&output)?;
    // This is how a worker whose command was killed dies: at its next line, with no rollback.
    sys::die_on_broken_pipe()?;
    sys::take_interrupts();
    control.write_all(b"!")?;
    let upid = std::io::read_to_string(control)?;
    anyhow::ensure!(!upid.is_empty(), "parent setup error");
    process::set_title(&format!("task {upid}"));
    Ok(registration)
}

/// Copies the worker's output to stdout and the log, and passes termination signals on.
fn relay(worker: Pid, mut output: PipeReader, log: &mut File) -> std::io::Result<()> {
    let mut signals = 0;
    let mut buffer = [0; 4096];
    loop {
        for _ in 0..sys::take_interrupts() {
            signals += 1;
            let _ = killpg(worker, if signals < 4 { Signal::SIGTERM } else { Signal::SIGKILL });
        }
        if poll(&mut [PollFd::new(output.as_fd(), PollFlags::POLLIN)], 100u8) != Ok(1) {
            continue;
        }
        let count = output.read(&mut buffer)?;
        if count == 0 {
            return Ok(());
        }
        log.write_all(&buffer[..count])?;
        std::io::stdout().write_all(&buffer[..count])?;
    }
}

fn log_path(node: &Node, upid: &str) -> PathBuf {
    let start = upid.split(':').nth(4).unwrap_or_default();
    node.path(&format!("var/log/pve/tasks/{}/{upid}", start.chars().last().unwrap_or('0')))
}

fn worker_of(upid: &str) -> Option<Process> {
    let mut fields = upid.split(':').skip(2);
    let pid = Pid::from_raw(i32::from_str_radix(fields.next()?, 16).ok()?);
    Some(Process { pid, start_ticks: u64::from_str_radix(fields.next()?, 16).ok()? })
}

fn status_in_log(node: &Node, upid: &str) -> String {
    let log = files::text(&log_path(node, upid));
    match log.lines().last().and_then(|line| line.strip_prefix("TASK ")) {
        Some(status) => status.strip_prefix("ERROR: ").unwrap_or(status).to_owned(),
        None => "unexpected status".to_owned(),
    }
}

/// Adds a new task to `active`, and moves those whose worker is gone to `index`.
fn update_lists(node: &Node, new: Option<&str>) -> Result<()> {
    let path = "/var/log/pve/tasks/.active.lock";
    // The stand-ins start a hundred times faster than qm, so a wait is not announced at once.
    let quiet = files::append(&node.path(path))?;
    let _lock = match node.wait_for(Some(Duration::from_secs(1)), || quiet.try_lock().is_ok()) {
        Ok(true) => None,
        _ => Some(lock::file(node, path, Mode::Exclusive, Duration::from_secs(9))?),
    };
    let active = node.path("var/log/pve/tasks/active");
    let index = node.path("var/log/pve/tasks/index");
    let mut running: Vec<String> = new.iter().map(|upid| format!("{upid} 0\n")).collect();
    let mut finished = Vec::new();
    for line in files::text(&active).lines() {
        match line.split_once(' ') {
            Some((upid, "0")) if is_unsettled(node, upid) => running.push(format!("{line}\n")),
            Some((upid, "0")) => {
                let end = format!("{:08X} {}", files::now(), status_in_log(node, upid));
                files::print_line(files::append(&index)?, format!("{upid} {end}"));
                finished.insert(0, format!("{upid} 1 {end}\n"));
            }
            _ => finished.push(format!("{line}\n")),
        }
    }
    if index.metadata().is_ok_and(|meta| meta.len() > INDEX_ROTATION_BYTES) {
        std::fs::rename(&index, index.with_extension("1"))?;
    }
    finished.truncate(FINISHED_TASKS_KEPT.saturating_sub(running.len()).max(1));
    files::replace(&active, [running, finished].concat().concat())
}

/// Whether the worker still runs, or its command has yet to collect it and end the log.
fn is_unsettled(node: &Node, upid: &str) -> bool {
    worker_of(upid).is_some_and(|worker| worker.is_alive_or_awaited(&node.sandbox))
}
