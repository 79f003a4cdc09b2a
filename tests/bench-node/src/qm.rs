//! `qm`, plain or preloaded, and the loop that a shell script would be.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use drover_agent::pve::Node;
use drover_agent::pve::call::Call;
use drover_agent::pve::runner::Runner;

use crate::work::{DISK, Vm, Work, for_each};

const LIMIT: Duration = Duration::from_secs(600);

/// Its commands are out of Ctrl-C's reach: one cut short would leave a locked VM.
pub struct Qm(Runner);

pub fn call(program: &'static str, words: &[&dyn Display]) -> Call {
    Call { program, args: words.iter().map(ToString::to_string).collect(), ..Call::default() }
}

impl Qm {
    pub fn plain(node: &Node, folder: &Path) -> Result<Self> {
        Ok(Self(Runner::open(node, folder.to_owned(), false)?))
    }

    /// Forked from the agent's own launcher.
    pub async fn preloaded(node: &Node, folder: &Path) -> Result<Self> {
        let runner = Runner::open(node, folder.to_owned(), true)?;
        runner.warm_up().await;
        ensure!(runner.is_preloaded(), "perl cannot load qm; see whether `qm list` works");
        Ok(Self(runner))
    }

    pub async fn run(&self, call: &Call) -> Result<String> {
        self.0.query(call, LIMIT).await.map_err(anyhow::Error::msg)
    }

    pub async fn make_clones(&self, work: &Work, vms: &[Vm], at_once: usize) -> Result<()> {
        for_each(vms, at_once, async |vm| {
            let clone = call("qm", &[&"clone", &work.template, &vm.vmid]);
            self.run(&clone.option("name", &vm.name)).await?;
            let mut set = call("qm", &[&"set", &vm.vmid]);
            set = work.settings(vm).iter().fold(set, |set, (key, value)| set.option(key, value));
            set.ssh_keys = Some(format!("{}\n", work.ssh_key));
            self.run(&set).await?;
            self.run(&call("qm", &[&"disk", &"resize", &vm.vmid, &"scsi0", &DISK])).await.map(drop)
        })
        .await
    }
}
