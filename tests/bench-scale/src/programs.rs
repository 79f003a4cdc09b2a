//! drover's real binaries, which lie beside this one, and what the kernel knows of their processes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use drover_proto::Size;
use serde_json::Value;

pub fn binary(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    ensure!(path.exists(), "{} is missing; tests/bench-scale/run builds it", path.display());
    Ok(path)
}

/// Gives its stdout, or fails with the end of its stderr.
pub fn run(command: &mut Command) -> Result<Vec<u8>> {
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<&str> = complaint.lines().collect();
    let last = lines[lines.len().saturating_sub(12)..].join("\n");
    ensure!(output.status.success(), "{command:?} failed ({}):\n{last}", output.status);
    Ok(output.stdout)
}

/// The `drover` command, run in the folder of the fleet file.
#[derive(Clone)]
pub struct Operator {
    pub dir: PathBuf,
    pub config: PathBuf,
}

impl Operator {
    pub fn command(&self, args: &[&str]) -> Result<Command> {
        let mut command = Command::new(binary("drover")?);
        command.args(args).current_dir(&self.dir).env("DROVER_CONFIG", &self.config);
        Ok(command)
    }

    pub fn json(&self, args: &[&str]) -> Result<Value> {
        Ok(serde_json::from_slice(&run(self.command(args)?.arg("--json"))?)?)
    }

    /// Gives the number of VMs that ended in this phase.
    pub fn apply(&self, fleet: &str, phase: &str) -> Result<usize> {
        fs::write(self.dir.join("fleet.yaml"), fleet)?;
        Ok(count(&self.json(&["apply", "fleet.yaml", "--yes"])?["vms"], "phase", phase))
    }

    /// Makes `disk.qcow2`, an empty disk of 1 GiB.
    pub fn make_small_image(&self) -> Result<()> {
        let create = ["create", "-f", "qcow2", "disk.qcow2", "1G"];
        run(Command::new("qemu-img").args(create).current_dir(&self.dir)).map(drop)
    }
}

/// The items of a JSON list that have this value.
pub fn count(list: &Value, key: &str, value: impl Into<Value>) -> usize {
    let value = value.into();
    list.as_array().into_iter().flatten().filter(|item| item[key] == value).count()
}

/// One simulated node, `pve1`, with a real agent and coordinator. Stopped when dropped.
pub struct Sandbox {
    dir: PathBuf,
    pub operator: Operator,
}

impl Sandbox {
    pub fn up(parent: &Path, options: &[&str]) -> Result<Self> {
        let dir = parent.join("sandbox");
        let operator = Operator { dir: parent.to_owned(), config: dir.join("drover.toml") };
        let sandbox = Self { dir, operator };
        run(sandbox.command("up")?.args(["--nodes", "1"]).args(options))?;
        Ok(sandbox)
    }

    fn command(&self, verb: &str) -> Result<Command> {
        let mut command = Command::new(binary("drover-sandbox")?);
        command.arg(verb).arg(&self.dir).env("DROVER_LOG", "info,calls=debug");
        Ok(command)
    }

    /// With a line for the beginning and the end of each command.
    pub fn agent_log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.dir.join("logs/pve1.log"))?)
    }

    /// When the node's first task began.
    pub fn first_task(&self) -> Result<SystemTime> {
        let folders = fs::read_dir(self.dir.join("pve1/var/log/pve/tasks"))?.flatten();
        let logs = folders.flat_map(|folder| fs::read_dir(folder.path())).flatten().flatten();
        let births = logs.filter_map(|log| log.metadata().ok()?.created().ok());
        births.min().context("this file system does not tell when a task log was made")
    }

    /// `coordinator` or `pve1`.
    pub fn process(&self, who: &str) -> Result<Process> {
        Ok(Process(fs::read_to_string(self.dir.join(format!("run/{who}.pid")))?.trim().parse()?))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if let Err(error) = self.command("down").and_then(|mut down| run(&mut down)) {
            eprintln!("warning: the sandbox may still be running: {error:#}");
        }
    }
}

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    pub fn resident(self) -> Result<Size> {
        self.memory("VmRSS:")
    }

    pub fn peak_resident(self) -> Result<Size> {
        self.memory("VmHWM:")
    }

    fn memory(self, key: &str) -> Result<Size> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
        let kib: u64 =
            kib.with_context(|| format!("process {} has ended", self.0))?.trim().parse()?;
        Ok(Size(kib << 10))
    }

    /// Of all its threads, past and present, in user space and in the kernel.
    pub fn cpu_time(self) -> Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0))?;
        let after_name = stat.rsplit_once(") ").map_or("", |(_, fields)| fields);
        let ticks = after_name.split(' ').skip(11).take(2).map(str::parse::<u64>);
        // Linux counts these in hundredths of a second on every architecture.
        Ok(Duration::from_millis(ticks.sum::<Result<u64, _>>()? * 10))
    }
}

const PATIENCE: Duration = Duration::from_secs(120);

pub fn await_that(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !holds()? {
        ensure!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}
