//! Chooses the nodes that hold a replicated VM's disks.
//!
//! Proxmox turns a job round when the VM migrates to its target, so what stays the same is the set
//! of those nodes, the VM's own among them.

use drover_proto::pb;

use super::cluster::{Cluster, Node};
use super::model::{count, list};
use super::placement::Capacity;
use super::sources::allows_node;
use crate::fleet::{DataDisk, Replicas, Replicate, Spanned, VmSpec};

/// The one type of storage that Proxmox replicates.
pub const ZFS: &str = "zfspool";

pub fn is_left_out(disk: &DataDisk) -> bool {
    disk.options.get("replicate").is_some_and(|on| on.value == "0")
}

fn is_member(cluster: &Cluster, name: &str) -> bool {
    cluster.node(name).is_some() || cluster.unreachable.contains_key(name)
}

/// Whether these nodes still are what the file asks for a VM on `host`.
pub fn suffice(cluster: &Cluster, wanted: &Replicate, nodes: &[String], host: &str) -> bool {
    let has = |name: &str| nodes.iter().any(|it| it == name);
    let is_enough = match &*wanted.to {
        Replicas::Count(count) => nodes.len() == *count as usize + 1,
        Replicas::Nodes(named) => named.iter().all(|name| has(name)),
    };
    is_enough && has(host) && nodes.iter().all(|name| is_member(cluster, name))
}

pub struct ReplicaChooser<'a, 'b> {
    pub spec: &'b VmSpec,
    pub wanted: &'b Spanned<Replicate>,
    pub home: &'a Node<'a>,
    /// The storage and size of each of the VM's disks.
    pub disks: Vec<(&'b str, u64)>,
    /// The nodes that hold its disks already, which are kept where they can be.
    pub earlier: &'b [String],
}

impl<'a> ReplicaChooser<'a, '_> {
    /// Reserves the room on each node that is new. The nodes come in the order of their names.
    pub fn choose(&self, capacity: &mut Capacity<'a>) -> Result<Vec<String>, pb::Problem> {
        let (cluster, home, to) = (capacity.cluster, self.home.name(), &self.wanted.to);
        let mut nodes = Vec::new();
        match &to.value {
            Replicas::Nodes(named) => {
                for name in named.iter().filter(|name| name.as_str() != home) {
                    self.take(capacity, name).map_err(|why| {
                        let problem = name
                            .place
                            .problem(format!("{} cannot hold a replica: {why}", name.value));
                        problem.hint("name another node")
                    })?;
                    nodes.push(name.to_string());
                }
                if nodes.is_empty() {
                    let problem = to.place.problem(format!(
                        "{} names only {home}, which the VM is on",
                        to.place.path
                    ));
                    return Err(problem
                        .hint("name another node too, or keep the VM off that one with `nodes`"));
                }
            }
            Replicas::Count(wanted) => {
                // Round the ring from its own node, so that replicas are spread as evenly as the VMs are.
                let ring = cluster
                    .nodes
                    .iter()
                    .cycle()
                    .skip(self.home.index + 1)
                    .take(cluster.nodes.len());
                let fresh =
                    ring.filter(|node| !node.cordoned && allows_node(self.spec, node.name()));
                let mut refusals = Vec::new();
                for name in self.earlier.iter().map(String::as_str).chain(fresh.map(Node::name)) {
                    if nodes.len() < *wanted as usize
                        && name != home
                        && !nodes.iter().any(|it| it == name)
                    {
                        match self.take(capacity, name) {
                            Ok(()) => nodes.push(name.to_owned()),
                            Err(why) => refusals.push(format!("{name}: {why}")),
                        }
                    }
                }
                if nodes.len() < *wanted as usize {
                    let why = if refusals.is_empty() {
                        String::new()
                    } else {
                        format!(" ({})", list(refusals))
                    };
                    let message = format!(
                        "a VM on {home} needs {} for its replicas, and has {}{why}",
                        count(*wanted as usize, "other node"),
                        nodes.len()
                    );
                    let hint = "lower `to`; a replica's node must be connected, not cordoned, and among the group's `nodes`";
                    return Err(to
                        .place
                        .problem(message)
                        .because(pb::Reason::Unschedulable)
                        .hint(hint));
                }
            }
        }
        nodes.push(home.to_owned());
        nodes.sort();
        nodes.dedup();
        Ok(nodes)
    }

    /// The error says why the node cannot hold a replica.
    fn take(&self, capacity: &mut Capacity<'a>, name: &str) -> Result<(), String> {
        if !is_member(capacity.cluster, name) {
            return Err(format!("it is no node of cluster {}", capacity.cluster.name));
        }
        if self.earlier.iter().any(|it| it == name) {
            return Ok(());
        }
        let node = capacity.cluster.usable_node(name).ok_or("it has no connected agent")?;
        let mut needs = Vec::new();
        for (id, bytes) in self
            .disks
            .iter()
            .filter(|(id, _)| self.home.storage(id).is_some_and(|it| it.r#type == ZFS))
        {
            node.disk_storage(id).ok_or_else(|| format!("it has no usable storage `{id}`"))?;
            needs.extend(capacity.space(node.index, id, *bytes));
        }
        capacity.reserve(needs).map_err(|_| "it has no room for the disks".to_owned())
    }
}

/// For a plan's `why`.
pub fn describe(nodes: &[String], home: &str) -> String {
    format!("replicated to {}", list(nodes.iter().filter(|name| *name != home)))
}
