//! A guest that is told to bake an image. It runs nothing, and only acts out what a few commands would do.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::files;
use crate::node::{Node, Vmid};
use crate::pve::config::Config;
use crate::pve::volume::Volume;

/// Filled with 1 once the guest agent is among the packages.
pub const AGENT_SECTOR: u64 = 2;
/// Filled with the number of the sandbox's bake that made the disk, from 1.
const NUMBER_SECTOR: u64 = 200;
const REPORT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub struct Bake {
    packages: Vec<String>,
    commands: Vec<String>,
    disk: PathBuf,
    /// Its system never comes up.
    is_broken: bool,
}

/// The sockets of `serial0` and `serial1`.
pub struct Ports(UnixListener, UnixListener);

impl Ports {
    /// In the current folder.
    pub fn bind(vmid: Vmid) -> Result<Self> {
        let bind = |port| UnixListener::bind(format!("{vmid}.serial{port}"));
        Ok(Self(bind(0)?, bind(1)?))
    }
}

impl Bake {
    pub fn of(
        node: &Node,
        config: &Config,
        disk: &Path,
        is_broken: impl Fn() -> bool,
    ) -> Option<Self> {
        let snippet =
            config.snippets().pop().filter(|_| config.get("serial1") == Some("socket"))?;
        let text = files::text(&Volume::parse(node, &snippet).ok()?.path());
        let data: Value = serde_json::from_str(text.strip_prefix("#cloud-config")?).ok()?;
        let list = |key: &str| data[key].as_array().cloned().unwrap_or_default();
        let command = |file: &Value| {
            String::from_utf8(BASE64_STANDARD.decode(file["content"].as_str()?).ok()?).ok()
        };
        data["bootcmd"].to_string().contains("drover-bake").then(|| Self {
            packages: list("packages")
                .iter()
                .filter_map(|it| Some(it.as_str()?.to_owned()))
                .collect(),
            commands: list("write_files").iter().filter_map(command).collect(),
            disk: disk.to_owned(),
            is_broken: is_broken(),
        })
    }

    pub fn begin(self, node: &Node, vmid: Vmid, Ports(console, reports): Ports) -> Result<()> {
        let last_words = if self.is_broken { "Kernel panic - not syncing" } else { "login:" };
        thread::spawn(move || {
            for mut client in console.incoming().flatten() {
                _ = writeln!(client, "Booting from Hard Disk...\r\n{last_words}\r");
                _ = std::io::copy(&mut client, &mut std::io::sink());
            }
        });
        if self.is_broken {
            std::mem::forget(reports);
            return Ok(());
        }
        super::log_event(node, vmid, "bake")?;
        let log = files::text(&node.sandbox.dir.join("logs/guests.log"));
        let number = log.lines().filter(|line| line.starts_with("bake ")).count();
        let end = Arc::new(OnceLock::new());
        let told = end.clone();
        thread::spawn(move || report(&reports, &told));
        thread::spawn(move || {
            let mut output = String::new();
            let state = self
                .work(number, &mut output)
                .map_or_else(|why| format!("failed {why}"), |()| "baked".into());
            end.set(format!("{output}= {state}"))
        });
        Ok(())
    }

    fn work(&self, number: usize, output: &mut String) -> Result<()> {
        if let Some(unknown) = self.packages.iter().find(|it| it.starts_with("no-such")) {
            *output += &format!("| E: Unable to locate package {unknown}\n");
            anyhow::bail!("cloud-init could not set up the VM or install the packages");
        }
        for (command, position) in self.commands.iter().zip(1..) {
            for line in command.lines().flat_map(|line| line.split(';')).map(str::trim) {
                match line.split_once(' ').unwrap_or((line, "")) {
                    ("echo", text) => *output += &format!("| {text}\n"),
                    ("sleep", seconds) => {
                        thread::sleep(Duration::try_from_secs_f32(seconds.parse()?)?)
                    }
                    ("exit", code) => {
                        ensure!(code == "0", "command {position} of `run` exited with {code}")
                    }
                    ("poweroff", _) => std::process::exit(0),
                    _ => {}
                }
            }
        }
        if self.packages.iter().any(|it| it == "qemu-guest-agent") {
            self.fill(AGENT_SECTOR, 1)?;
        }
        self.fill(NUMBER_SECTOR, number % 256)
    }

    fn fill(&self, sector: u64, byte: usize) -> Result<()> {
        let write = format!("write -P {byte} {} 512", sector * 512);
        let done = Command::new("qemu-io").args(["-c", &write]).arg(&self.disk).output()?;
        ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
        Ok(())
    }
}

/// As with QEMU, a port has one client at a time. Any line from it powers a finished guest off.
fn report(port: &UnixListener, end: &OnceLock<String>) {
    for mut client in port.incoming().flatten() {
        _ = client.set_read_timeout(Some(REPORT_PAUSE));
        let mut answers = client.try_clone().map(BufReader::new);
        while let Ok(answers) = &mut answers {
            let state = end.get().map_or(
                "| Reading package lists...\n= working installing packages",
                String::as_str,
            );
            if writeln!(client, "<\n{state}").is_err() {
                break;
            }
            if answers.read_line(&mut String::new()).is_ok_and(|read| read > 0)
                && state.ends_with("= baked")
            {
                std::process::exit(0);
            }
        }
    }
}
