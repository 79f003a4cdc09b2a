//! The flags of `up` that fix what a sandbox is made of.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::layout::{NodeSpec, Settings};
use crate::pve::formats::{is_bridge, is_label};
use crate::units::{TIB, duration_argument, size_argument};

const MOST_NODES: u8 = 64;

#[derive(clap::Parser, PartialEq)]
pub struct Shape {
    /// Nodes in the cluster `main`; 0 is one stand-alone node
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(..=i64::from(MOST_NODES)))]
    nodes: u8,
    /// Cores of each node
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..))]
    cores: u32,
    /// Memory of each node
    #[arg(long, value_name = "SIZE", default_value = "256G", value_parser = size_argument)]
    memory: u64,
    /// Major version of Proxmox VE
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u8).range(8..=9))]
    pve: u8,
    /// Make one node differ: pve2:cores=8,cpu=milan,memory=32G,bridges=vmbr0+vmbr2,storage=100G
    #[arg(long, value_name = "NODE:KEY=VALUE,…")]
    node: Vec<String>,
    /// Add a cluster whose nodes are NAME-pve1, …; NAME:0 is a stand-alone node
    #[arg(long, value_name = "NAME:NODES")]
    cluster: Vec<String>,
    /// Run no agent on this node
    #[arg(long, value_name = "NODE")]
    no_agent: Vec<String>,
    /// Let this node see the coordinator's folder, as if both were on one machine
    #[arg(long, value_name = "NODE")]
    coordinator_on: Option<String>,
    /// Have the agents run plain qm, not preloaded
    #[arg(long)]
    plain_qm: bool,
    /// Append a line to every agent.toml
    #[arg(long, value_name = "TOML-LINE")]
    agent_config: Vec<String>,
    /// The longest wait for a lock
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration_argument)]
    lock_timeout: Duration,
    /// How long a guest takes to answer; cloud-init takes as long again
    #[arg(long, value_name = "DURATION", default_value = "0ms", value_parser = duration_argument)]
    boot_time: Duration,
}

impl Shape {
    pub fn is_default(&self) -> bool {
        *self == <Self as clap::Parser>::parse_from(["up"])
    }

    pub fn settings(&self) -> Result<Settings> {
        let mut nodes = self.cluster_nodes("main", self.nodes);
        for text in &self.cluster {
            let parsed =
                text.split_once(':').and_then(|(name, count)| Some((name, count.parse().ok()?)));
            let Some((name, count)) =
                parsed.filter(|(name, count)| is_label(name) && *count <= MOST_NODES)
            else {
                bail!("--cluster {text}: write a name and up to {MOST_NODES} nodes, like edge:2");
            };
            if nodes.iter().any(|node| node.cluster == name) {
                bail!("--cluster {text}: there already is a cluster `{name}`; choose another name");
            }
            nodes.extend(self.cluster_nodes(name, count));
        }
        for text in &self.node {
            let (id, changes) = text.split_once(':').unwrap_or((text, ""));
            find(&mut nodes, id)
                .and_then(|node| customise(node, changes))
                .with_context(|| format!("--node {text}"))?;
        }
        for id in &self.no_agent {
            find(&mut nodes, id).context("--no-agent")?.has_agent = false;
        }
        if let Some(id) = &self.coordinator_on {
            find(&mut nodes, id).context("--coordinator-on")?;
        }
        let plain = self.plain_qm.then(|| "preload = false".to_owned());
        Ok(Settings {
            pve: self.pve,
            lock_timeout: self.lock_timeout,
            boot_time: self.boot_time,
            coordinator_on: self.coordinator_on.clone(),
            agent_config: plain.into_iter().chain(self.agent_config.clone()).collect(),
            nodes,
        })
    }

    fn cluster_nodes(&self, cluster: &str, count: u8) -> Vec<NodeSpec> {
        let node = |number| NodeSpec {
            id: if cluster == "main" {
                format!("pve{number}")
            } else {
                format!("{cluster}-pve{number}")
            },
            name: format!("pve{number}"),
            cluster: cluster.to_owned(),
            standalone: count == 0,
            cores: self.cores,
            cpu: None,
            memory_bytes: self.memory,
            storage_bytes: 4 * TIB,
            bridges: vec!["vmbr0".to_owned(), "vmbr1".to_owned()],
            has_agent: true,
        };
        (1..=count.max(1)).map(node).collect()
    }
}

fn find<'a>(nodes: &'a mut [NodeSpec], id: &str) -> Result<&'a mut NodeSpec> {
    let known = nodes.iter().map(|node| node.id.as_str()).collect::<Vec<_>>().join(", ");
    nodes
        .iter_mut()
        .find(|node| node.id == id)
        .with_context(|| format!("no node `{id}`; there are {known}"))
}

fn customise(node: &mut NodeSpec, changes: &str) -> Result<()> {
    let size = |text| size_argument(text).map_err(anyhow::Error::msg);
    for change in changes.split(',') {
        match change.split_once('=') {
            Some(("cores", count)) => {
                node.cores = count
                    .parse()
                    .ok()
                    .filter(|count| *count > 0)
                    .context("cores must be 1 or more")?;
            }
            Some(("cpu", model)) if !model.is_empty() => node.cpu = Some(model.to_owned()),
            Some(("memory", text)) => node.memory_bytes = size(text)?,
            Some(("storage", text)) => node.storage_bytes = size(text)?,
            Some(("bridges", names))
                if names.split('+').all(|name| is_bridge(name) && !name.starts_with('.')) =>
            {
                node.bridges = names.split('+').map(str::to_owned).collect();
            }
            _ => bail!(
                "cannot read `{change}`; write cores=8, cpu=milan, memory=32G, storage=100G or bridges=vmbr0+vmbr2"
            ),
        }
    }
    Ok(())
}
