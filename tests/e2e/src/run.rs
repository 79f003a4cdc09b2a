//! What a command printed.

use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::Value;

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A VM in `status --json`.
#[derive(Clone, Debug, Deserialize)]
pub struct Vm {
    pub fleet: String,
    pub group: String,
    pub name: String,
    pub cluster: String,
    pub node: String,
    pub vmid: u32,
    pub phase: String,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub ips: Vec<String>,
    /// All other fields.
    #[serde(flatten)]
    pub more: Value,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Ran {
    /// A command that hangs is killed, so that its test fails instead of holding up the rest.
    pub fn of(command: &mut Command) -> Self {
        let child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (pid, (ended, waiting)) =
            (Pid::from_raw(child.id().cast_signed()), mpsc::channel::<()>());
        std::thread::spawn(move || {
            if waiting.recv_timeout(2 * crate::PATIENCE) == Err(RecvTimeoutError::Timeout) {
                _ = kill(pid, Signal::SIGKILL);
            }
        });
        let output = child.wait_with_output().unwrap();
        drop(ended);
        output.into()
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code,
            Some(code),
            "\n--- stdout\n{}--- stderr\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// On either stream.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no `{text}` in\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}:\n{}{}", self.stdout, self.stderr))
    }

    #[track_caller]
    pub fn vms(&self) -> Vec<Vm> {
        serde_json::from_value(self.json()["vms"].take()).unwrap()
    }
}
