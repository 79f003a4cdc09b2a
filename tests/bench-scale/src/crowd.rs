//! All the light agents of a run, on one thread so that they leave the coordinator a core.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use drover_proto::pb;
use futures_util::{StreamExt, TryStreamExt, stream};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;

use crate::light_agent::{Agent, Traffic};
use crate::light_node::{Cluster, Node};
use crate::programs::{Operator, await_that};
use crate::{Options, estate};

const JOINS_AT_ONCE: usize = 32;

pub struct Crowd<'a> {
    options: &'a Options,
    runtime: Runtime,
    pub traffic: Arc<Traffic>,
}

impl<'a> Crowd<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let (nodes, (_, most_files)) = (options.nodes, getrlimit(Resource::RLIMIT_NOFILE)?);
        ensure!(
            most_files > u64::from(nodes.get()) + 100,
            "`ulimit -Hn` is {most_files}, too low for {nodes} agents; raise it, or lower --nodes"
        );
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { options, runtime, traffic: Arc::default() })
    }

    /// The file that fills their nodes.
    pub fn fleet(&self) -> String {
        let Options { vms, nodes, cluster_size, .. } = self.options;
        let clusters = nodes.get().div_ceil(cluster_size.get());
        estate::Fleet { vms: vms.get(), groups: vms.get() / 10, sizes: 12, clusters }.text()
    }

    pub fn join(&self, operator: &Operator) -> Result<()> {
        let (nodes, size) = (self.options.nodes.get(), self.options.cluster_size.get());
        let ids =
            (0..nodes).map(|index| estate::node_id(index, size)).collect::<Result<Vec<_>>>()?;
        let mut clusters: BTreeMap<_, Cluster> = BTreeMap::new();
        for id in &ids {
            let member =
                pb::Member { name: id.name.to_string(), online: true, ..Default::default() };
            clusters.entry(&id.cluster).or_default().members.push(member);
        }
        let clusters: BTreeMap<_, _> =
            clusters.into_iter().map(|(name, cluster)| (name, Arc::new(cluster))).collect();
        let token = operator.json(&["token", "--uses", &nodes.to_string()])?;
        let token = token["token"].as_str().context("`drover token` printed no token")?;
        let pace = Duration::from_millis(self.options.step_ms.get().into());
        let joins = ids.iter().zip(0..).map(|(id, index)| {
            let node = Node::new(id.clone(), index, clusters[&id.cluster].clone());
            Agent::join(node, token, pace, self.traffic.clone())
        });
        let joined = stream::iter(joins).buffer_unordered(JOINS_AT_ONCE);
        self.runtime
            .block_on(joined.map_ok(|agent| drop(tokio::spawn(agent.run()))).try_collect::<()>())?;
        self.await_attachments(ids.len())
    }

    pub fn await_attachments(&self, total: usize) -> Result<()> {
        await_that("all agents are connected", || {
            Ok(self.traffic.attachments.load(Relaxed) >= total)
        })
    }
}
