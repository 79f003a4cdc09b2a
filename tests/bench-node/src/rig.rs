//! A coordinator and an agent for one measurement. With a CA and folders of their own, they hold no
//! cache, and take the VMs of a drover that is installed here for a stranger's.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use drover_acceptance::drover::Drover;
use drover_agent::pve::process;
use drover_agent::pve::runner::read_tail;
use drover_proto::Credentials;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::Args;
use crate::calls::Calls;
use crate::site::Site;
use crate::work::{CORES, DISK, MEMORY_MIB, NETWORK, USER, go_on};

/// No VM starts, so what the node could run does not matter.
const PLACEMENT: &str = "[placement]\nmemory_reserve = 0\nmemory_overcommit = 1000\n\
                         cpu_overcommit = 1000\nthin_overcommit = 1000\n";

/// `drover` and `drover-agent`.
pub fn programs(args: &Args) -> Result<[PathBuf; 2]> {
    let folder = match &args.programs {
        Some(folder) => std::path::absolute(folder)?,
        None => std::env::current_exe()?.with_file_name(""),
    };
    let programs = ["drover", "drover-agent"].map(|name| folder.join(name));
    if let Some(missing) = programs.iter().find(|program| !program.is_file()) {
        bail!("there is no {}; name its folder with --programs", missing.display());
    }
    Ok(programs)
}

/// Ended when dropped.
struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    fn start(command: &mut Command, log: PathBuf) -> Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?);
        Ok(Self { child: command.process_group(0).spawn()?, log })
    }

    async fn until(&mut self, what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !holds()? {
            go_on()?;
            let hope = self.child.try_wait()?.is_none() && Instant::now() < deadline;
            ensure!(hope, "waited in vain for {what}:\n{}", read_tail(&self.log, 2000)?.trim());
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub struct Rig {
    drover: Drover,
    agent: Daemon,
    _coordinator: Daemon,
    fleet: PathBuf,
}

impl Rig {
    /// Returns once the agent has connected and loaded `qm`.
    pub async fn start(site: &Site, folder: &Path) -> Result<Self> {
        let [cli, agent] = programs(&site.args)?;
        let [config, home, state] =
            ["config.toml", "coordinator", "agent"].map(|name| folder.join(name));
        let drover = Drover::at(cli.clone(), config.clone());
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.to_string();
        let dir = home.to_str().context("--work-dir is not UTF-8")?;
        drover.call(&["init", "--dir", dir, "--listen", &address, "--address", &address])?;
        let settings = home.join("coordinator.toml");
        fs::write(&settings, fs::read_to_string(&settings)? + PLACEMENT)?;
        site.authorities.borrow_mut().push(Credentials::load(&config)?.ca_fingerprint()?);

        let mut serve = Command::new(cli);
        serve.args(["serve", "--dir", dir]);
        let mut coordinator = Daemon::start(&mut serve, folder.join("coordinator.log"))?;
        coordinator.until("the coordinator", || Ok(TcpStream::connect(&address).is_ok())).await?;

        let agent = |words: &[&str]| {
            let mut command = Command::new(&agent);
            command.arg("--state").arg(&state).args(words).env("DROVER_LOG", "info,calls=debug");
            command
        };
        let token = drover.call(&["token"])?;
        join(&mut agent(&["join", "-"]), token["token"].as_str().unwrap_or_default())?;
        let mut agent = Daemon::start(&mut agent(&["run"]), folder.join("agent.log"))?;
        let preloaded = || Ok(drover.call(&["nodes"])?["nodes"][0]["preloaded"] == true);
        agent.until("the agent to preload qm", preloaded).await?;
        Ok(Self { drover, agent, _coordinator: coordinator, fleet: folder.join("fleet.json") })
    }

    /// Leaves the agent without its launcher, as a long idle time does.
    pub async fn cool(&self) -> Result<()> {
        let agent = i32::try_from(self.agent.child.id())?;
        let launcher = process::all().filter(|it| it.parent == agent).find(|it| {
            process::arguments(it.id.pid)
                .first()
                .is_some_and(|name| name.trim() == "drover-launcher")
        });
        let launcher = launcher.context("the agent has no launcher to end")?.id;
        launcher.signal(Signal::KILL);
        launcher.exited().await;
        Ok(())
    }

    pub fn write_fleet(&self, site: &Site, source: Source) -> Result<()> {
        let work = &site.work;
        let mut fleet = json!({
            "version": 1,
            "fleet": site.run,
            "vmids": site.args.vmids,
            "base_vmids": work.bases,
            "networks": {"lan": {
                "bridge": work.bridge, "subnet": format!("{NETWORK}.0/24"),
                "gateway": format!("{NETWORK}.1"), "range": format!("{NETWORK}.10-{NETWORK}.250"),
            }},
            "groups": {"vm": {
                "count": work.vms.len(), "name": "{fleet}-{n}", "vmid": work.vms[0].vmid,
                "clone": "linked", "start": false,
                "cores": CORES, "memory": MEMORY_MIB, "disk": DISK, "networks": ["lan"],
                "cloud_init": {"user": USER, "ssh_keys": [work.ssh_key]},
            }},
        });
        match source {
            Source::Template => fleet["groups"]["vm"]["template"] = json!(work.template),
            Source::Image(image) => {
                fleet["images"] = json!({"disk": image});
                fleet["groups"]["vm"]["image"] = json!("disk");
                fleet["groups"]["vm"]["storage"] = json!(site.storage.id);
            }
        }
        Ok(fs::write(&self.fleet, fleet.to_string())?)
    }

    /// One VM is too few for a preset, so only the base is left when it is destroyed.
    pub fn leave_base(&self, site: &Site) -> Result<()> {
        let fleet = self.fleet.to_str().context("--work-dir is not UTF-8")?;
        self.drover.call(&["apply", fleet, "--yes", "--count", "vm=1"])?;
        self.drover.call(&["destroy", &site.run, "--yes"]).map(drop)
    }

    pub fn apply(&self) -> Result<()> {
        self.drover.apply(&self.fleet).map(drop)
    }

    /// The commands that the agent has run since then.
    pub fn calls(&self, since_ms: i64) -> Result<Calls> {
        Calls::parse(&fs::read_to_string(&self.agent.log)?, since_ms * 1000)
    }
}

pub enum Source {
    Template,
    /// An entry of a fleet file's `images`.
    Image(Value),
}

fn join(command: &mut Command, token: &str) -> Result<()> {
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().context("no pipe to the agent")?.write_all(token.as_bytes())?;
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the agent cannot join: {}", complaint.trim());
    Ok(())
}
