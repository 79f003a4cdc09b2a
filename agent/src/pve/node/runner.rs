//! Starts commands so that they outlive the agent: output goes to files, and nothing ties them to it.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use drover_proto::files::create_private_dir;
use rustix::process::Signal;
use serde_json::json;
use tokio::process::Command;
use tokio::sync::{Mutex, oneshot};

use super::Node;
use super::launcher::Launcher;
use crate::pve::Upid;
use crate::pve::call::{Call, LOCALE};
use crate::pve::files::file_names;
pub use crate::pve::files::read_tail;
use crate::pve::process::{self, ProcessId};

const MAX_OUTPUT: u64 = 16 << 20;

pub struct Runner {
    dir: PathBuf,
    /// Written at every change of the node's packages.
    packages: PathBuf,
    preload: bool,
    preloaded: AtomicBool,
    state: Mutex<Preload>,
    serial: AtomicU64,
}

#[derive(Default)]
struct Preload {
    launcher: Option<Launcher>,
    /// The state of the packages when loading was last tried, and when the launcher was last used.
    tried: Option<(Option<SystemTime>, Instant)>,
}

/// The files of one call, which name it across restarts.
pub struct Output(PathBuf);

pub struct Running {
    /// Unset when it ended before it could be looked at.
    pub process: Option<ProcessId>,
    status: Option<oneshot::Receiver<ExitStatus>>,
}

impl Output {
    fn path(&self, stream: &str) -> PathBuf {
        self.0.with_extension(stream)
    }

    fn create(&self, stream: &str, contents: &str) -> io::Result<File> {
        let mut file =
            OpenOptions::new().append(true).create_new(true).mode(0o600).open(self.path(stream))?;
        io::Write::write_all(&mut file, contents.as_bytes())?;
        Ok(file)
    }

    pub fn exists(&self) -> bool {
        self.path("err").exists()
    }

    pub fn stdout(&self) -> String {
        read_tail(&self.path("out"), MAX_OUTPUT).unwrap_or_default()
    }

    pub fn stderr(&self) -> String {
        read_tail(&self.path("err"), 4096).unwrap_or_default()
    }

    pub fn bytes(&self) -> u64 {
        let size = |stream| fs::metadata(self.path(stream)).map_or(0, |file| file.len());
        size("out") + size("err")
    }

    /// With `DROVER_LOG=calls=debug`, every command and its times can be read from the log.
    fn log_start(&self, call: &Call) {
        let Call { program, args, ssh_keys, .. } = call;
        let us = microseconds(SystemTime::now());
        tracing::debug!(target: "calls", "call began {}", json!({"id": self.0, "us": us, "program": program, "args": args, "ssh_keys": ssh_keys}));
    }

    pub fn log_end(&self, at: SystemTime) {
        tracing::debug!(target: "calls", "call ended {}", json!({"id": self.0, "us": microseconds(at)}));
    }

    pub fn remove(&self) {
        for stream in ["in", "keys", "out", "err"] {
            _ = fs::remove_file(self.path(stream));
        }
    }

    /// The task of a worker that still runs. It is found by the stdin that it inherits, even if no task list has it.
    pub fn worker(&self) -> Option<Upid> {
        let path = fs::canonicalize(self.path("in")).ok()?;
        let reads = |pid| fs::read_link(format!("/proc/{pid}/fd/0")).is_ok_and(|it| it == path);
        process::all().filter(|stat| reads(stat.id.pid)).find_map(|stat| {
            let title = process::arguments(stat.id.pid).into_iter().next()?;
            let task: Upid = title.strip_prefix("task ")?.trim_end().parse().ok()?;
            (task.worker() == stat.id).then_some(task)
        })
    }

    /// For a call whose pid was not recorded in time: the oldest process that writes to it.
    fn writer(&self) -> Option<ProcessId> {
        let path = fs::canonicalize(self.path("err")).ok()?;
        let writes =
            |pid| fs::read_link(format!("/proc/{pid}/fd/2")).is_ok_and(|target| target == path);
        let writers = process::all().map(|stat| stat.id).filter(|id| writes(id.pid));
        writers.min_by_key(|id| (id.start_ticks, id.pid))
    }
}

fn microseconds(time: SystemTime) -> i64 {
    jiff::Timestamp::try_from(time).unwrap_or_default().as_microsecond()
}

impl Running {
    /// Picks up a call that an earlier agent, or an earlier attempt, started.
    pub fn reattach(output: &Output, known: Option<ProcessId>) -> Self {
        Self { process: known.or_else(|| output.writer()), status: None }
    }

    /// The status is known only to the agent that started it. Safe to call again after being cancelled.
    pub async fn ended(&mut self) -> Option<ExitStatus> {
        if let Some(status) = &mut self.status {
            let status = status.await.ok();
            self.status = None;
            if status.is_some() {
                return status;
            }
        }
        self.process.as_ref()?.exited().await;
        None
    }
}

impl Runner {
    /// Returns once the last agent's launcher can start nothing more.
    pub fn open(node: &Node, dir: PathBuf, preload: bool) -> io::Result<Self> {
        create_private_dir(&dir)?;
        File::create(dir.join("launcher.lock"))?.lock()?;
        Ok(Self {
            dir,
            packages: node.path("/var/lib/dpkg/status"),
            preload,
            preloaded: AtomicBool::new(false),
            state: Mutex::default(),
            serial: AtomicU64::new(0),
        })
    }

    pub fn is_preloaded(&self) -> bool {
        self.preloaded.load(Ordering::Relaxed)
    }

    pub fn new_call_id(&self) -> String {
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        format!("{}-{}-{serial}", drover_proto::now_ms(), std::process::id())
    }

    pub fn output(&self, id: &str) -> Output {
        Output(self.dir.join(id))
    }

    /// Removes the output files of all calls but these.
    pub fn forget_all_but(&self, open: &[String]) {
        for name in file_names(&self.dir).unwrap_or_default() {
            let id = name.split('.').next().unwrap_or_default();
            if !open.iter().any(|open| open == id) {
                self.output(id).remove();
            }
        }
    }

    pub async fn spawn(&self, call: &Call, output: &Output) -> io::Result<Running> {
        output.log_start(call);
        let mut args: Vec<&OsStr> = call.args.iter().map(OsStr::new).collect();
        let [input, keys, out, err] =
            ["in", "keys", "out", "err"].map(|stream| output.path(stream));
        output.create("in", call.stdin.as_deref().unwrap_or_default())?;
        if let Some(text) = &call.ssh_keys {
            output.create("keys", text)?;
            args.extend([OsStr::new("--sshkeys"), keys.as_os_str()]);
        }
        let (stdout, stderr) = (output.create("out", "")?, output.create("err", "")?);

        let head = [OsStr::new(call.program), input.as_os_str(), out.as_os_str(), err.as_os_str()];
        let forked = match self.loaded().await.launcher.as_mut().filter(|it| it.has(call.program)) {
            Some(launcher) => launcher.fork(&[&head[..], &args].concat()).await.ok(),
            None => None,
        };
        if let Some(forked) = forked {
            // Had the launcher died just now, the command might run all the same; never start it twice.
            let Ok(pid) = forked.pid.await else { return Ok(Running::reattach(output, None)) };
            let process = process::stat(pid).map(|stat| stat.id);
            return Ok(Running { process, status: Some(forked.status) });
        }

        let mut command = Command::new(call.program);
        command.args(args).envs(LOCALE).current_dir("/").process_group(0);
        command.stdin(File::open(input)?).stdout(stdout).stderr(stderr);
        let mut child = command.spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run {}: {error}", call.program))
        })?;
        let process =
            child.id().and_then(|pid| process::stat(pid.try_into().ok()?)).map(|stat| stat.id);
        let (ended, status) = oneshot::channel();
        tokio::spawn(async move { child.wait().await.map(|status| ended.send(status)) });
        Ok(Running { process, status: Some(status) })
    }

    /// Runs a command that changes nothing, and gives its output or its error.
    pub async fn query(&self, call: &Call, limit: Duration) -> Result<String, String> {
        let output = self.output(&self.new_call_id());
        let result = match self.spawn(call, &output).await {
            Err(error) => Err(error.to_string()),
            Ok(mut running) => match tokio::time::timeout(limit, running.ended()).await {
                Ok(Some(status)) if status.success() => Ok(output.stdout()),
                Ok(_) => Err(format!("`{call}` failed: {}", output.stderr().trim())),
                Err(_) => {
                    running.process.iter().for_each(|process| process.signal(Signal::KILL));
                    Err(format!("`{call}` did not answer in {} s", limit.as_secs()))
                }
            },
        };
        output.log_end(SystemTime::now());
        output.remove();
        result
    }

    /// Starts the launcher if it is wanted and is not there, or has loaded code that has since been replaced.
    async fn loaded(&self) -> tokio::sync::MutexGuard<'_, Preload> {
        let mut state = self.state.lock().await;
        let packages = fs::metadata(&self.packages).and_then(|file| file.modified()).ok();
        let current = state.tried.is_some_and(|(seen, _)| seen == packages);
        if self.preload && !(current && state.launcher.as_ref().is_none_or(Launcher::is_alive)) {
            state.launcher = None;
            match Launcher::start(&self.dir.join("launcher.lock")).await {
                Ok(launcher) => state.launcher = Some(launcher),
                Err(error) => tracing::warn!(
                    "running plain qm, which is slower, because preloading failed: {error}"
                ),
            }
            self.preloaded.store(state.launcher.is_some(), Ordering::Relaxed);
        }
        state.tried = Some((packages, Instant::now()));
        state
    }

    /// Loads ahead of the first call.
    pub async fn warm_up(&self) {
        drop(self.loaded().await);
    }

    /// The launcher holds about 130 MB, which an idle node should have back.
    pub async fn rest_if_idle(&self, limit: Duration) {
        let mut state = self.state.lock().await;
        let unused = state.tried.is_some_and(|(_, used)| used.elapsed() > limit);
        if unused && state.launcher.as_ref().is_none_or(Launcher::is_idle) {
            *state = Preload::default();
        }
    }
}
