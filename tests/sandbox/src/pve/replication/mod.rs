//! Storage replication: the jobs of `replication.cfg`. No clock runs them.

pub mod schedule;
pub mod state;
pub mod sync;
pub mod volumes;

use anyhow::Result;

use super::cfs;
use super::lock::{self, Lock, Mode};
use super::sections::{self, Entry};
use crate::files;
use crate::node::{Node, Vmid};

const CONFIG: &str = "replication.cfg";

/// Starts the name of every job's snapshots.
pub const SNAPSHOT_PREFIX: &str = "__replicate_";

/// A section such as `local: 100-0`.
#[derive(Clone)]
pub struct Job(pub Entry);

pub fn guest_in(id: &str) -> Option<Vmid> {
    id.split_once('-')?.0.parse().ok()
}

impl Job {
    pub fn id(&self) -> &str {
        &self.0.id
    }

    pub fn guest(&self) -> Vmid {
        guest_in(self.id()).unwrap_or_default()
    }

    pub fn target(&self) -> &str {
        self.0.get("target").unwrap_or_default()
    }

    /// `full` or `local`, once the job is marked for removal.
    pub fn removal(&self) -> Option<&str> {
        self.0.get("remove_job")
    }

    pub fn is_disabled(&self) -> bool {
        self.0.flag("disable")
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.0.values.insert(key.to_owned(), value.to_owned());
    }

    fn snapshot_prefix(&self) -> String {
        format!("{SNAPSHOT_PREFIX}{}_", self.id())
    }

    fn snapshot_name(&self, time: u64) -> String {
        format!("{}{time}__", self.snapshot_prefix())
    }

    /// The comment, `disable` and the target come before the other keys.
    fn print(&self) -> String {
        let mut values = Vec::from_iter(&self.0.values);
        values.sort_by_key(|(key, _)| !matches!(key.as_str(), "comment" | "disable" | "target"));
        let lines = values.into_iter().filter_map(|(key, value)| match key.as_str() {
            "disable" => self.is_disabled().then(|| "\tdisable\n".to_owned()),
            _ => (!value.is_empty()).then(|| format!("\t{key} {value}\n")),
        });
        format!("local: {}\n{}\n", self.id(), lines.collect::<String>())
    }
}

pub fn jobs(node: &Node) -> Vec<Job> {
    sections::parse(&files::text(&cfs::path(node, CONFIG))).into_iter().map(Job).collect()
}

pub fn jobs_of(node: &Node, vmid: Vmid) -> Vec<Job> {
    jobs(node).into_iter().filter(|job| job.guest() == vmid).collect()
}

pub fn edit(node: &Node, change: impl FnOnce(&mut Vec<Job>) -> Result<()>) -> Result<()> {
    let _lock = lock::cluster(node, "file-replication_cfg")?;
    let mut jobs = jobs(node);
    change(&mut jobs)?;
    cfs::write(node, CONFIG, &jobs.iter().map(Job::print).collect::<String>())
}

/// Takes a guest's jobs out of the file, and leaves their replicas.
pub fn forget_jobs(node: &Node, vmid: Vmid) -> Result<()> {
    if jobs_of(node, vmid).is_empty() {
        return Ok(());
    }
    edit(node, |jobs| {
        jobs.retain(|job| job.guest() != vmid);
        Ok(())
    })
}

/// After a guest has gone from node `from` to `to`, the job that sent there sends back.
pub fn turn_jobs(node: &Node, vmid: Vmid, from: &str, to: &str) -> Result<()> {
    edit(node, |jobs| {
        for job in jobs.iter_mut().filter(|job| job.guest() == vmid) {
            if job.target() == to {
                job.set("target", from);
            }
            job.set("source", to);
        }
        Ok(())
    })
}

/// The jobs of this node's guests. Listing them turns those of a guest whose config was moved here.
pub fn local_jobs(node: &Node) -> Result<Vec<Job>> {
    let here = node.spec.name.as_str();
    let is_local = |job: &Job| cfs::config_path(node, job.guest()).exists();
    let is_stale = |job: &Job| is_local(job) && job.0.get("source") != Some(here);
    while let Some(job) = jobs(node).into_iter().find(is_stale) {
        turn_jobs(node, job.guest(), job.0.get("source").unwrap_or(here), here)?;
    }
    let mut jobs = jobs(node);
    jobs.retain(|job| is_local(job) && (job.removal().is_some() || job.target() != here));
    jobs.sort_by_key(|job| (job.guest(), job.id().to_owned()));
    Ok(jobs)
}

/// Keeps a guest's migration and its jobs apart.
pub fn lock_guest(node: &Node, vmid: Vmid, seconds: u64) -> Result<Lock> {
    let path = format!("/var/lock/pve-manager/pve-migrate-{vmid}");
    lock::file(node, &path, Mode::Exclusive, node.patience(seconds))
}
