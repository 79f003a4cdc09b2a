//! Runs a hook's command in a process group that outlives neither the run nor the coordinator.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::server::data_dir::stores::STORE_VARIABLE;
use crate::server::state::HookTask;

/// Leads the group, and ends it when its input closes, as that does however the coordinator dies.
const GUARD: &str = "trap '' TERM; read -r _; kill -TERM 0; sleep 5; kill -KILL 0";
/// Between SIGTERM and SIGKILL, as in `GUARD`.
const GRACE: Duration = Duration::from_secs(5);
/// For the rest of the output. A process that has left the group may hold the pipe open for ever.
const DRAIN: Duration = Duration::from_millis(200);
/// The database's password, and the coordinator's line to systemd.
const WITHHELD: [&str; 5] =
    [STORE_VARIABLE, "PGPASSWORD", "NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC"];

/// The error completes "the hook …". So does the output of `cut_short`, which ends the run.
pub async fn run(
    command: &[String],
    input: &str,
    task: &HookTask,
    cut_short: impl Future<Output = String>,
) -> Result<(), String> {
    let unable = |error: io::Error| format!("could not be run: {error}");
    let mut guard = Command::new("/bin/sh");
    guard
        .args(["-c", GUARD])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut guard = guard.spawn().map_err(unable)?;
    let group = guard.id().and_then(|pid| i32::try_from(pid).ok()).ok_or("could not be run")?;
    let signal = |signal| _ = killpg(Pid::from_raw(group), signal);
    let (mut child, mut output) = spawn(command, group).map_err(unable)?;

    let (stdin, input) = (child.stdin.take(), input.to_owned());
    // A hook need not read its input.
    let writer = tokio::spawn(async move { stdin?.write_all(input.as_bytes()).await.ok() });
    let sink = task.clone();
    let mut reader = tokio::spawn(async move {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = output.read(&mut buffer).await {
            sink.add_output(&buffer[..length]);
        }
    });
    let result = tokio::select! {
        status = child.wait() => status.map_err(unable).and_then(check),
        why = cut_short => {
            signal(Signal::SIGTERM);
            _ = timeout(GRACE, child.wait()).await;
            Err(why)
        }
    };
    signal(Signal::SIGKILL);
    _ = child.start_kill();
    _ = guard.wait().await;
    _ = timeout(DRAIN, &mut reader).await;
    reader.abort();
    writer.abort();
    result
}

fn spawn(words: &[String], group: i32) -> io::Result<(Child, pipe::Receiver)> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let (reader, writer) = io::pipe()?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir("/").process_group(group);
    command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
    for variable in WITHHELD {
        command.env_remove(variable);
    }
    Ok((command.spawn()?, pipe::Receiver::from_owned_fd(reader.into())?))
}

fn check(status: ExitStatus) -> Result<(), String> {
    match status.code() {
        Some(0) => Ok(()),
        Some(code) => Err(format!("failed with exit code {code}")),
        None => Err(format!("was ended by {status}")),
    }
}
