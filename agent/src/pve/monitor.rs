//! QEMU's own monitor (QMP), for what an interrupted move leaves in a VM: disk mirrors, or a pause.

use std::io;
use std::time::Duration;

use drover_proto::Vmid;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::Node;

/// The socket serves one client at a time, and Proxmox needs it too.
const TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(100);

struct Monitor(BufReader<UnixStream>);

/// What had become of a VM's mirrors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mirrors {
    /// One was still copying, or had failed, so the VM is on its original disk.
    Unfinished,
    /// One had ended without an error: the VM has switched to the copy, unless it was cancelled.
    Concluded,
    None,
}

pub async fn mirrors(node: &Node, vmid: Vmid) -> io::Result<Mirrors> {
    let jobs = Monitor::session(node, vmid, async |monitor| monitor.mirror_jobs().await).await?;
    Ok(match jobs.iter().all(|job| is_concluded(job) && job["error"].is_null()) {
        _ if jobs.is_empty() => Mirrors::None,
        true => Mirrors::Concluded,
        false => Mirrors::Unfinished,
    })
}

/// A live migration leaves the VM so until its last step.
pub async fn is_paused(node: &Node, vmid: Vmid) -> io::Result<bool> {
    let status = async |monitor: &mut Monitor| monitor.ask("query-status", json!({})).await;
    Ok(Monitor::session(node, vmid, status).await?["return"]["status"] == "paused")
}

/// Cancels and dismisses the VM's mirrors, and closes the disks whose file name has one of `spare` in it.
/// QEMU closes none that the VM uses.
pub async fn end_mirrors(node: &Node, vmid: Vmid, spare: &[&str]) -> io::Result<()> {
    let end = async |monitor: &mut Monitor| {
        monitor.cancel_jobs().await?;
        monitor.close(spare).await
    };
    Monitor::session(node, vmid, end).await
}

fn is_concluded(job: &Value) -> bool {
    job["status"] == "concluded"
}

impl Monitor {
    async fn session<T>(
        node: &Node,
        vmid: Vmid,
        work: impl AsyncFnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        let session = async {
            let mut monitor = Self(BufReader::new(node.connect(vmid, "qmp").await?));
            monitor.ask("qmp_capabilities", json!({})).await?;
            work(&mut monitor).await
        };
        let ended = tokio::time::timeout(TIMEOUT, session).await.map_err(io::Error::from).flatten();
        ended.map_err(|why| {
            io::Error::other(format!("the monitor of VM {vmid} does not answer: {why}"))
        })
    }

    async fn cancel_jobs(&mut self) -> io::Result<()> {
        while let jobs @ [_, ..] = &self.mirror_jobs().await?[..] {
            for job in jobs {
                // A job may have moved on since it was listed, so a refusal only means another round.
                match is_concluded(job) {
                    true => self.ask("job-dismiss", json!({"id": job["device"]})).await?,
                    false => {
                        self.ask(
                            "block-job-cancel",
                            json!({"device": job["device"], "force": true}),
                        )
                        .await?
                    }
                };
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn mirror_jobs(&mut self) -> io::Result<Vec<Value>> {
        let jobs = self.ask("query-block-jobs", json!({})).await?;
        let jobs = jobs["return"].as_array().ok_or_else(|| io::Error::other(jobs.to_string()))?;
        Ok(jobs.iter().filter(|job| job["type"] == "mirror").cloned().collect())
    }

    /// A disk is a stack of nodes, each of which can go only after the one above it.
    async fn close(&mut self, spare: &[&str]) -> io::Result<()> {
        loop {
            let nodes = self.ask("query-named-block-nodes", json!({"flat": true})).await?;
            let mut closed = false;
            for node in nodes["return"].as_array().into_iter().flatten() {
                let file = node["file"].as_str().unwrap_or_default();
                if spare.iter().any(|name| file.contains(name)) {
                    let reply =
                        self.ask("blockdev-del", json!({"node-name": node["node-name"]})).await?;
                    closed |= reply["error"].is_null();
                }
            }
            if !closed {
                return Ok(());
            }
        }
    }

    /// The reply, with its `return` or `error`. The greeting and events are skipped.
    async fn ask(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        let request = json!({"execute": command, "arguments": arguments});
        self.0.write_all(format!("{request}\n").as_bytes()).await?;
        loop {
            let mut line = String::new();
            self.0.read_line(&mut line).await?;
            let reply: Value = serde_json::from_str(&line)?;
            if reply.get("return").or(reply.get("error")).is_some() {
                return Ok(reply);
            }
        }
    }
}
