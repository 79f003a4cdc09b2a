//! Wakes drivers when the cluster or a task changes. What is true is then read from the node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use drover_proto::Vmid;
use futures_util::StreamExt;
use inotify::{Inotify, WatchMask};
use tokio::sync::watch;

use crate::pve::{Listed, Node};

/// inotify misses other nodes' writes to /etc/pve, so its version file is polled.
const POLL: Duration = Duration::from_millis(200);
/// A guest that stops leaves no trace in that file.
const POLLS_PER_TICK: u32 = 5;
/// For so long, a process number that is still in use is taken to be the same guest's.
const TRUSTED_FOR: Duration = Duration::from_secs(30);

/// Tells whether a guest runs, cheaply enough to ask it of hundreds at every tick.
#[derive(Default)]
pub struct RunningCheck(Option<(Vmid, String, Instant)>);

impl RunningCheck {
    pub fn is_running(&mut self, node: &Node, vmid: Vmid) -> bool {
        // One system call, which fails for a zombie too. The full check reads three files.
        self.0.take_if(|(known, program, checked)| {
            *known != vmid || checked.elapsed() > TRUSTED_FOR || std::fs::metadata(program).is_err()
        });
        if self.0.is_none() {
            let process = node.process_of(vmid);
            self.0 = process.map(|it| (vmid, format!("/proc/{}/exe", it.pid), Instant::now()));
        }
        self.0.is_some()
    }
}

#[derive(Default)]
pub struct Watcher {
    /// Sent when the cluster changes, and as a tick once a second.
    pub cluster: watch::Sender<Arc<BTreeMap<Vmid, Listed>>>,
    /// Sent when a task begins, ends or writes to its log.
    pub tasks: watch::Sender<()>,
}

impl Watcher {
    pub async fn run(&self, node: &Node) {
        let tasks = async {
            if let Err(error) = self.watch_tasks(node).await {
                tracing::warn!("progress will be coarse, as task logs cannot be watched: {error}");
            }
        };
        tokio::join!(self.watch_cluster(node), tasks);
    }

    async fn watch_cluster(&self, node: &Node) {
        let mut seen = None;
        for poll in (0..POLLS_PER_TICK).cycle() {
            let version = node.cluster_version().ok();
            if version != seen
                && let Ok(list) = node.vmlist()
            {
                seen = version;
                self.cluster.send_replace(Arc::new(list));
            } else if poll == 0 {
                self.cluster.send_modify(|_| ());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn watch_tasks(&self, node: &Node) -> std::io::Result<()> {
        let mut events = Inotify::init()?.into_event_stream([0; 4096])?;
        let dir = node.tasks_dir();
        events.watches().add(&dir, WatchMask::MOVED_TO | WatchMask::CREATE)?;
        let mut missing: Vec<_> = (0..16).map(|digit| dir.join(format!("{digit:X}"))).collect();
        loop {
            // Proxmox makes each folder when a task first needs it.
            missing.retain(|folder| events.watches().add(folder, WatchMask::MODIFY).is_err());
            let Some(event) = events.next().await else { return Ok(()) };
            event?;
            self.tasks.send_replace(());
        }
    }
}
