//! The agent's end of `launcher.pl`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::oneshot;

const LOADING_LIMIT: Duration = Duration::from_secs(60);

/// Each command forks this process several times, which is far cheaper with its heap in huge pages.
const HUGE_PAGES: &str = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216";

/// By request id, where to send a command's pid and its exit status.
type Listeners =
    Arc<Mutex<HashMap<u64, (Option<oneshot::Sender<i32>>, oneshot::Sender<ExitStatus>)>>>;

/// Dropping it ends the launcher but none of its commands.
pub struct Launcher {
    requests: ChildStdin,
    listeners: Listeners,
    reader: tokio::task::JoinHandle<()>,
    programs: Vec<String>,
    next_id: u64,
}

pub struct Forked {
    pub pid: oneshot::Receiver<i32>,
    pub status: oneshot::Receiver<ExitStatus>,
}

impl Launcher {
    pub async fn start(guard: &Path) -> io::Result<Self> {
        let mut child = Command::new("perl")
            .args(["-e", include_str!("launcher.pl")])
            .arg(guard)
            .envs(crate::pve::call::LOCALE)
            .env("GLIBC_TUNABLES", HUGE_PAGES)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let (Some(requests), Some(answers)) = (child.stdin.take(), child.stdout.take()) else {
            return Err(io::Error::other("no pipes to perl"));
        };
        let mut answers = BufReader::new(answers).lines();
        let greeting =
            tokio::time::timeout(LOADING_LIMIT, answers.next_line()).await??.unwrap_or_default();
        let programs = greeting.strip_prefix("ready ");
        let programs = programs.ok_or_else(|| io::Error::other("perl could not load qm"))?;
        let listeners = Listeners::default();
        Ok(Self {
            requests,
            programs: programs.split(' ').map(str::to_owned).collect(),
            reader: tokio::spawn(relay(child, answers, listeners.clone())),
            listeners,
            next_id: 0,
        })
    }

    pub fn is_alive(&self) -> bool {
        !self.reader.is_finished()
    }

    pub fn is_idle(&self) -> bool {
        self.listeners.lock().is_empty()
    }

    pub fn has(&self, program: &str) -> bool {
        self.programs.iter().any(|loaded| loaded == program)
    }

    /// `fields` are the program, its three streams' files, and its arguments.
    pub async fn fork(&mut self, fields: &[&OsStr]) -> io::Result<Forked> {
        let ((started, pid), (ended, status)) = (oneshot::channel(), oneshot::channel());
        self.next_id += 1;
        self.listeners.lock().insert(self.next_id, (Some(started), ended));
        let fields: String =
            fields.iter().map(|field| format!(" x{}", hex::encode(field.as_bytes()))).collect();
        self.requests.write_all(format!("{}{fields}\n", self.next_id).as_bytes()).await?;
        Ok(Forked { pid, status })
    }
}

async fn relay(mut child: Child, mut answers: Lines<BufReader<ChildStdout>>, listeners: Listeners) {
    while let Ok(Some(line)) = answers.next_line().await {
        let [event, id, number] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let (Ok(id), Ok(number)) = (id.parse::<u64>(), number.parse::<i32>()) else { continue };
        let mut listeners = listeners.lock();
        if event == "started" {
            if let Some(started) = listeners.get_mut(&id).and_then(|(started, _)| started.take()) {
                _ = started.send(number);
            }
        } else if let Some((_, ended)) = listeners.remove(&id) {
            _ = ended.send(ExitStatus::from_raw(number));
        }
    }
    _ = child.wait().await;
    listeners.lock().clear();
}
