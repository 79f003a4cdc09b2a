//! The HA manager, which brings each resource to its state and node with that node's own `qm`.

use std::collections::BTreeMap;
use std::fs::File;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::placement::Placement;
use super::{GROUPS, MANAGER_VARIABLE};
use crate::faults::Switch;
use crate::node::Node;
use crate::pve::cfs;
use crate::pve::sections::Entry;
use crate::{files, guest};

const QUEUE: &str = "ha/crm_commands";
const STATUS: &str = "ha/manager_status";
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Manager {
    /// The last command for each resource.
    commands: BTreeMap<String, (Child, Instant)>,
    /// The migrations that were asked for and have not begun.
    requests: BTreeMap<String, String>,
    /// The migrations under way.
    moving: BTreeMap<String, String>,
}

fn status(node: &Node) -> Value {
    serde_json::from_str(&files::text(&cfs::path(node, STATUS))).unwrap_or_default()
}

/// The nodes that the manager knows: none until it has had a resource.
pub fn node_count(node: &Node) -> usize {
    status(node)["node_status"].as_object().map_or(0, serde_json::Map::len)
}

/// The target of each resource that is migrating.
pub fn targets(node: &Node) -> BTreeMap<String, String> {
    let status = status(node);
    let services = status["service_status"].as_object().into_iter().flatten();
    services
        .filter_map(|(sid, it)| Some((sid.clone(), it["target"].as_str()?.to_owned())))
        .collect()
}

/// Not the domain lock, for which a dead holder would keep the daemon waiting.
fn lock_queue(node: &Node) -> Result<File> {
    let lock = files::append(&node.common("ha.lock"))?;
    lock.lock()?;
    Ok(lock)
}

pub fn queue_migration(node: &Node, sid: &str, target: &str) -> Result<()> {
    let _lock = lock_queue(node)?;
    files::print_line(files::append(&cfs::path(node, QUEUE))?, format!("migrate {sid} {target}"));
    Ok(())
}

fn take_queue(node: &Node) -> Result<String> {
    let _lock = lock_queue(node)?;
    let queued = files::text(&cfs::path(node, QUEUE));
    if !queued.is_empty() {
        files::replace(&cfs::path(node, QUEUE), "")?;
    }
    Ok(queued)
}

fn fails_back(node: &Node, resource: &Entry) -> bool {
    let groups = super::read(node, GROUPS);
    let group = groups.iter().find(|group| resource.get("group") == Some(&group.id));
    resource.get("failback") != Some("0") && !group.is_some_and(|group| group.flag("nofailback"))
}

/// Takes a resource's config from a node that is down. Storage and replication have no say in
/// where it goes.
fn recover(
    cluster: &Node,
    resource: &Entry,
    online: &[String],
    placement: &mut Placement,
) -> Result<()> {
    let sid = super::sid(resource);
    let is_wanted = resource.kind == "vm" && super::wanted_state(resource) != "disabled";
    let holder =
        placement.nodes.get(&sid).filter(|_| is_wanted && Switch::HaRecovers.is_on(cluster));
    let dead =
        holder.and_then(|name| cluster.member(name).ok()).filter(|it| Switch::Down.is_on(it));
    let Some(dead) = dead else { return Ok(()) };
    let Some(name) = placement.correction(&sid, online, true) else { return Ok(()) };
    let (heir, vmid) = (cluster.member(&name)?, resource.id.parse()?);
    std::fs::rename(cfs::config_path(&dead, vmid), cfs::config_path(&heir, vmid))?;
    placement.nodes.insert(sid, name);
    cfs::rescan(&heir)
}

impl Manager {
    pub fn pass(&mut self, cluster: &Node) -> Result<()> {
        self.reap();
        let resources = super::resources(cluster);
        if resources.is_empty() && node_count(cluster) == 0 || Switch::HaStalled.is_on(cluster) {
            return Ok(());
        }
        let quorate =
            cluster.members().into_iter().filter(|it| !it.is_offline() || it.spec.standalone);
        let online: Vec<String> = quorate.filter(cfs::is_quorate).map(|it| it.spec.name).collect();
        if online.is_empty() {
            return Ok(());
        }
        let mut placement = Placement::read(cluster);
        self.requests.retain(|sid, _| placement.nodes.contains_key(sid));
        placement.targets = self.moving.clone().into_iter().chain(self.requests.clone()).collect();
        for line in take_queue(cluster)?.lines() {
            if let ["migrate", sid, target] = line.split(' ').collect::<Vec<_>>()[..]
                && online.iter().any(|node| node == target)
                && placement.nodes.get(sid).is_some_and(|node| node != target)
                && placement.blockers(sid, target).is_empty()
            {
                for sid in placement.partners(sid).into_iter().chain([sid.to_owned()]) {
                    placement.targets.insert(sid.clone(), target.to_owned());
                    self.requests.insert(sid, target.to_owned());
                }
            }
        }
        for resource in &resources {
            self.manage(cluster, resource, &online, &mut placement)?;
        }
        publish(cluster, &resources, &online, &placement)
    }

    fn reap(&mut self) {
        self.commands.retain(|sid, (child, started)| match child.try_wait() {
            Ok(Some(status)) => {
                self.moving.remove(sid);
                !status.success() && started.elapsed() < RETRY
            }
            _ => true,
        });
    }

    fn manage(
        &mut self,
        cluster: &Node,
        resource: &Entry,
        online: &[String],
        placement: &mut Placement,
    ) -> Result<()> {
        let (sid, wanted) = (super::sid(resource), super::wanted_state(resource));
        recover(cluster, resource, online, placement)?;
        let holder = placement.nodes.get(&sid).filter(|name| online.contains(name));
        let (Some(holder), Ok(vmid)) = (holder, resource.id.parse()) else { return Ok(()) };
        if resource.kind != "vm" || self.commands.contains_key(&sid) {
            return Ok(());
        }
        let node = cluster.member(holder)?;
        let running = guest::pid(&node, vmid).is_some();
        let target = self.requests.remove(&sid).filter(|target| target != holder).or_else(|| {
            let correct = || placement.correction(&sid, online, fails_back(cluster, resource));
            (wanted == "started" && running).then(correct)?
        });
        let words = match (&target, wanted, running) {
            (Some(target), ..) => {
                self.moving.insert(sid.clone(), target.clone());
                placement.targets.insert(sid.clone(), target.clone());
                vec!["migrate", &resource.id, target, "--online", "--with-local-disks", "--force"]
            }
            (None, "started", false) => vec!["start", &resource.id],
            (None, "stopped" | "disabled", true) => vec!["stop", &resource.id],
            _ => return Ok(()),
        };
        let mut qm = Command::new(node.path("usr/sbin/qm"));
        let child = qm.args(words).env(MANAGER_VARIABLE, "1").stdin(Stdio::null()).spawn()?;
        self.commands.insert(sid, (child, Instant::now()));
        Ok(())
    }
}

/// Writes only a change, as each write wakes the daemon.
fn publish(
    cluster: &Node,
    resources: &[Entry],
    online: &[String],
    placement: &Placement,
) -> Result<()> {
    let mut new = json!({ "master_node": online.first(), "service_status": {} });
    for name in cluster.members().iter().map(|node| &node.spec.name) {
        new["node_status"][name] = if online.contains(name) { "online" } else { "unknown" }.into();
    }
    for resource in resources {
        let sid = super::sid(resource);
        let Some(node) = placement.nodes.get(&sid) else { continue };
        new["service_status"][&sid] =
            match (placement.targets.get(&sid), super::wanted_state(resource)) {
                (Some(target), _) => json!({ "node": node, "state": "migrate", "target": target }),
                (None, "started") => json!({ "node": node, "state": "started" }),
                (None, _) => json!({ "node": node, "state": "stopped" }),
            };
    }
    if new == status(cluster) {
        return Ok(());
    }
    files::replace(&cfs::path(cluster, STATUS), new.to_string())
}
