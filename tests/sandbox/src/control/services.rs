//! The long-running processes: the sandbox's daemon, the coordinator and the agents.

use std::ffi::OsStr;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::unistd::Pid;
use serde_json::Value;

use crate::layout::Sandbox;
use crate::node::Node;
use crate::process::{self, Process};
use crate::{files, sys};

const START_LIMIT: Duration = Duration::from_secs(120);

enum Role {
    Daemon,
    Coordinator,
    Agent(Box<Node>),
}

pub struct Service {
    sandbox: Rc<Sandbox>,
    role: Role,
}

/// A drover binary: beside this one, else on `PATH`.
fn sibling(name: &str) -> PathBuf {
    let beside = std::env::current_exe().map(|own| own.with_file_name(name));
    beside.ok().filter(|path| path.is_file()).unwrap_or_else(|| name.into())
}

/// A command that finds the node's stand-ins and Perl modules.
pub fn on_node(node: &Node, program: impl AsRef<OsStr>) -> Result<Command> {
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths(
        [node.path("usr/sbin"), node.path("usr/bin")]
            .into_iter()
            .chain(std::env::split_paths(&inherited)),
    )?;
    let mut command = Command::new(program);
    command.env("PATH", path).env("PERL5LIB", node.path("usr/share/perl5"));
    command.env("LC_ALL", "C.UTF-8");
    Ok(command)
}

/// Runs a command to its end, and returns its stdout.
fn output(command: &mut Command, input: &str) -> Result<Vec<u8>> {
    let words = [command.get_program()].into_iter().chain(command.get_args().take(1));
    let name = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child =
        piped.spawn().with_context(|| format!("cannot run `{name}`; build the whole workspace"))?;
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    if !output.status.success() {
        bail!("`{name}` failed: {}", String::from_utf8_lossy(&output.stderr).trim_end());
    }
    Ok(output.stdout)
}

/// Runs `drover` as the sandbox's operator.
fn ask(sandbox: &Sandbox, words: &[&str]) -> Result<Value> {
    let mut drover = Command::new(sibling("drover"));
    let reply = output(
        drover.args(words).arg("--json").arg("--config").arg(sandbox.operator_config()),
        "",
    )?;
    serde_json::from_slice(&reply)
        .with_context(|| format!("`drover {}` printed no JSON", words.join(" ")))
}

/// Below the ephemeral range, so that no outgoing connection takes it while the coordinator is down.
fn free_port() -> Result<u16> {
    for _ in 0..100 {
        let port = 10_000 + u16::from_le_bytes(files::random()?) % 22_000;
        if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() {
            return Ok(port);
        }
    }
    bail!("found no free port on 127.0.0.1")
}

/// Polls until `attempt` succeeds, and gives up at once if one of `services` exits.
fn await_success(services: &[&Service], attempt: impl Fn() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        let Err(error) = attempt() else { return Ok(()) };
        if let Some(dead) = services.iter().find(|service| service.running().is_none()) {
            let log = files::text(&dead.log());
            let tail: Vec<&str> =
                log.lines().skip(log.lines().count().saturating_sub(10)).collect();
            bail!("{} exited; {} ends:\n{}", dead.name(), dead.log().display(), tail.join("\n"));
        }
        if start.elapsed() > START_LIMIT {
            return Err(error.context("gave up waiting; see the sandbox's logs directory"));
        }
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// Starts whichever of the coordinator and the agents is not running, and waits for them. A dead node stays dead.
pub fn start_drover(sandbox: &Rc<Sandbox>) -> Result<()> {
    let service = |role| Service { sandbox: Rc::clone(sandbox), role };
    let nodes =
        Node::all(sandbox).into_iter().filter(|node| node.spec.has_agent && !node.is_offline());
    let agents: Vec<Service> = nodes.map(|node| service(Role::Agent(node.into()))).collect();
    let coordinator = service(Role::Coordinator);
    let all: Vec<&Service> = [&coordinator].into_iter().chain(&agents).collect();
    all.iter().try_for_each(|service| service.start())?;
    await_success(&all, || {
        let listed = ask(sandbox, &["nodes"])?;
        let nodes = listed["nodes"].as_array().into_iter().flatten();
        let connected = nodes.filter(|node| node["connected"] == true).count();
        anyhow::ensure!(
            connected >= agents.len(),
            "{connected} of {} agents are connected",
            agents.len()
        );
        Ok(())
    })
}

impl Service {
    pub fn daemon(sandbox: &Rc<Sandbox>) -> Self {
        Self { sandbox: Rc::clone(sandbox), role: Role::Daemon }
    }

    pub fn named(sandbox: &Rc<Sandbox>, who: &str) -> Result<Self> {
        let role = match who {
            "coordinator" => Role::Coordinator,
            _ => Role::Agent(
                Node::find(sandbox, who).context("name `coordinator` or a node")?.into(),
            ),
        };
        Ok(Self { sandbox: Rc::clone(sandbox), role })
    }

    fn name(&self) -> &str {
        match &self.role {
            Role::Daemon => "daemon",
            Role::Coordinator => "coordinator",
            Role::Agent(node) => &node.spec.id,
        }
    }

    fn log(&self) -> PathBuf {
        self.sandbox.dir.join(format!("logs/{}.log", self.name()))
    }

    fn run_file(&self, extension: &str) -> PathBuf {
        self.sandbox.dir.join(format!("run/{}.{extension}", self.name()))
    }

    pub fn has_joined(&self) -> bool {
        self.run_file("joined").exists()
    }

    pub fn running(&self) -> Option<Process> {
        let pid = files::text(&self.run_file("pid")).trim().parse().ok()?;
        Process::find(Pid::from_raw(pid)).filter(|process| process.is_registered(&self.sandbox))
    }

    /// Does nothing if it already runs.
    pub fn start(&self) -> Result<()> {
        if self.running().is_some() {
            return Ok(());
        }
        let mut command = self.prepare()?;
        let log = files::append(&self.log())?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let child = sys::detach(&mut command)
            .spawn()
            .with_context(|| format!("cannot start {}", self.name()))?;
        if let Some(process) = Process::find(Pid::from_raw(child.id().try_into()?)) {
            process.register(&self.sandbox, self.name())?;
        }
        files::replace(&self.run_file("pid"), format!("{}\n", child.id()))?;
        match self.role {
            Role::Coordinator => {
                await_success(&[self], || ask(&self.sandbox, &["nodes"]).map(drop))
            }
            _ => Ok(()),
        }
    }

    /// Does what the first start needs, and returns the command to run.
    fn prepare(&self) -> Result<Command> {
        let dir = &self.sandbox.dir;
        let mut command;
        match &self.role {
            Role::Daemon => {
                command = Command::new(std::env::current_exe()?);
                command.arg("daemon").arg(dir);
            }
            Role::Coordinator => {
                let (state, config) = (dir.join("coordinator"), self.sandbox.operator_config());
                if !config.exists() {
                    let address = format!("127.0.0.1:{}", free_port()?);
                    let mut init = Command::new(sibling("drover"));
                    init.args(["init", "--dir"]).arg(&state).args([
                        "--listen",
                        &address,
                        "--address",
                        &address,
                    ]);
                    output(init.arg("--config").arg(config), "")?;
                }
                command = Command::new(sibling("drover"));
                command.args(["serve", "--dir"]).arg(state);
            }
            Role::Agent(node) => {
                if !self.has_joined() {
                    let reply = ask(&self.sandbox, &["token", "--uses", "1"])?;
                    let token =
                        reply["token"].as_str().context("`drover token` printed no token")?;
                    let mut join = on_node(node, sibling("drover-agent"))?;
                    output(
                        join.args(["join", "-", "--root"]).arg(&node.root),
                        &format!("{token}\n"),
                    )?;
                    files::append(&self.run_file("joined"))?;
                }
                command = on_node(node, sibling("drover-agent"))?;
                // A service cannot count on a locale.
                command.args(["run", "--root"]).arg(&node.root).env("LC_ALL", "C");
            }
        }
        Ok(command)
    }

    pub fn kill(&self) -> Result<()> {
        let process = self.running().with_context(|| format!("{} is not running", self.name()))?;
        // Its children live on as orphans, and `down` has to find them.
        for member in process::with_descendants(vec![process]) {
            member.register(&self.sandbox, self.name())?;
        }
        process.kill();
        await_success(&[], || {
            if process.is_alive() { bail!("{} does not die", self.name()) } else { Ok(()) }
        })?;
        files::remove(&self.run_file("pid"))
    }
}
