//! One simulated node, as the programs running on it see it.

use std::cell::Cell;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::faults::Switch;
use crate::layout::{NodeSpec, Sandbox};
use crate::{files, sys};

pub type Vmid = u32;

/// How often a waiting stand-in looks again.
pub const POLL: Duration = Duration::from_millis(10);

/// Set for the commands that a migration or a booting node runs, which stay out of `calls.jsonl`.
pub const UNLOGGED_VARIABLE: &str = "DROVER_SANDBOX_UNLOGGED";

pub struct Node {
    pub sandbox: Rc<Sandbox>,
    pub spec: NodeSpec,
    pub root: PathBuf,
    /// The verb being run and the VM it makes or changes, which is what faults are set on.
    pub call: Cell<(&'static str, Option<Vmid>)>,
    /// What a termination signal is called in errors; each task has its own wording.
    pub interrupt_message: Cell<&'static str>,
}

impl Node {
    fn new(sandbox: &Rc<Sandbox>, spec: &NodeSpec) -> Self {
        Self {
            sandbox: Rc::clone(sandbox),
            spec: spec.clone(),
            root: sandbox.dir.join(&spec.id),
            call: Cell::new(("", None)),
            interrupt_message: Cell::new("received interrupt"),
        }
    }

    pub fn all(sandbox: &Rc<Sandbox>) -> Vec<Self> {
        sandbox.settings.nodes.iter().map(|spec| Self::new(sandbox, spec)).collect()
    }

    pub fn find(sandbox: &Rc<Sandbox>, id: &str) -> Result<Self> {
        let nodes = &sandbox.settings.nodes;
        let spec = nodes.iter().find(|spec| spec.id == id).with_context(|| {
            let known: Vec<&str> = nodes.iter().map(|spec| spec.id.as_str()).collect();
            format!("no node `{id}` in this sandbox; it has {}", known.join(", "))
        })?;
        Ok(Self::new(sandbox, spec))
    }

    /// The node that a link such as `DIR/pve1/usr/sbin/qm` belongs to.
    pub fn of_program(link: &Path) -> Result<Self> {
        let stray = || format!("{} is not inside a sandbox node", link.display());
        let root = link.with_file_name("../..").canonicalize().with_context(stray)?;
        let (dir, id) = root.parent().zip(root.file_name()).with_context(stray)?;
        Self::find(&Rc::new(Sandbox::open(dir)?), &id.to_string_lossy())
    }

    /// Every node of this one's cluster, itself included.
    pub fn members(&self) -> Vec<Self> {
        let nodes = self.sandbox.settings.nodes.iter();
        nodes
            .filter(|spec| spec.cluster == self.spec.cluster)
            .map(|spec| Self::new(&self.sandbox, spec))
            .collect()
    }

    pub fn member(&self, name: &str) -> Result<Self> {
        let found = self.members().into_iter().find(|node| node.spec.name == name);
        found.with_context(|| format!("no such cluster node '{name}'"))
    }

    pub fn is_offline(&self) -> bool {
        Switch::Down.is_on(self) || Switch::Isolated.is_on(self)
    }

    pub fn reaches(&self, other: &Self) -> bool {
        self.spec.id == other.spec.id || !self.is_offline() && !other.is_offline()
    }

    /// Where an absolute path of this node really is.
    pub fn path(&self, on_node: &str) -> PathBuf {
        self.root.join(on_node.trim_start_matches('/'))
    }

    /// A real path as this node's messages would show it.
    pub fn shown(&self, path: &Path) -> String {
        match path.strip_prefix(&self.root) {
            Ok(inner) => format!("/{}", inner.display()),
            Err(_) => path.display().to_string(),
        }
    }

    /// A path in the directory that the cluster's nodes have in common.
    pub fn common(&self, path: &str) -> PathBuf {
        self.sandbox.dir.join("clusters").join(&self.spec.cluster).join(path)
    }

    pub fn is_pve9(&self) -> bool {
        self.sandbox.settings.pve >= 9
    }

    /// One of Proxmox's fixed waits, shortened by `--lock-timeout`.
    pub fn patience(&self, seconds: u64) -> Duration {
        Duration::from_secs(seconds).min(self.sandbox.settings.lock_timeout)
    }

    pub fn check_interrupt(&self) -> Result<()> {
        if sys::take_interrupts() > 0 {
            bail!(self.interrupt_message.get());
        }
        Ok(())
    }

    /// Waits for `done`, up to `limit` if there is one, and says whether it came.
    pub fn wait_for(
        &self,
        limit: Option<Duration>,
        mut done: impl FnMut() -> bool,
    ) -> Result<bool> {
        let start = Instant::now();
        while !done() {
            self.check_interrupt()?;
            if limit.is_some_and(|limit| start.elapsed() >= limit) {
                return Ok(false);
            }
            if !self.sandbox.still_exists() {
                bail!("the sandbox was deleted");
            }
            std::thread::sleep(start.elapsed().clamp(Duration::from_millis(1), POLL));
        }
        Ok(true)
    }

    pub fn log_call(&self, program: &str, args: &[String]) -> Result<()> {
        if std::env::var_os(UNLOGGED_VARIABLE).is_some() {
            return Ok(());
        }
        let argv: Vec<&str> =
            [program].into_iter().chain(args.iter().map(String::as_str)).collect();
        let preloaded = std::env::var_os("DROVER_SANDBOX_PRELOADED").is_some();
        let call =
            serde_json::json!({ "argv": argv, "pid": std::process::id(), "preloaded": preloaded });
        let mut log = files::append(&self.path("var/log/calls.jsonl"))?;
        Ok(log.write_all(format!("{call}\n").as_bytes())?)
    }
}
