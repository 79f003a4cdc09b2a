//! Proxmox's two kinds of lock: flocks on one node, and lock directories across the cluster.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::cfs;
use crate::node::{Node, Vmid};
use crate::{files, sys};

#[derive(Clone, Copy)]
pub enum Mode {
    Exclusive,
    Shared,
}

/// Held until dropped.
pub enum Lock {
    File { _open: File },
    Cluster(PathBuf),
}

impl Lock {
    /// Keeps a cluster lock from being taken for a dead holder's.
    pub fn refresh(&self) -> Result<()> {
        if let Self::Cluster(dir) = self {
            File::open(dir)?.set_modified(std::time::SystemTime::now())?;
        }
        Ok(())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Self::Cluster(dir) = self {
            let _ = fs::remove_dir(dir);
        }
    }
}

pub fn vm(node: &Node, vmid: Vmid) -> Result<Lock> {
    vm_within(node, vmid, Mode::Exclusive, 10)
}

pub fn vm_within(node: &Node, vmid: Vmid, mode: Mode, seconds: u64) -> Result<Lock> {
    file(node, &format!("/var/lock/qemu-server/lock-{vmid}.conf"), mode, node.patience(seconds))
}

/// Waits inside `flock`, so that `/proc/locks` shows the waiter as on a real node.
pub fn file(node: &Node, path: &str, mode: Mode, limit: Duration) -> Result<Lock> {
    let file = files::append(&node.path(path))?;
    let at_once = match mode {
        Mode::Exclusive => file.try_lock(),
        Mode::Shared => file.try_lock_shared(),
    };
    if at_once.is_ok() {
        return Ok(Lock::File { _open: file });
    }
    warn!("trying to acquire lock...");
    let start = Instant::now();
    let waited = sys::with_ticks(|| {
        loop {
            let attempt = match mode {
                Mode::Exclusive => file.lock(),
                Mode::Shared => file.lock_shared(),
            };
            match attempt {
                Err(error) if error.kind() == ErrorKind::Interrupted => node.check_interrupt()?,
                other => return Ok(other?),
            }
            if start.elapsed() >= limit {
                bail!("got timeout");
            }
        }
    })?;
    if let Err(error) = waited {
        bail!("can't lock file '{path}' - {error}");
    }
    warn!(" OK");
    Ok(Lock::File { _open: file })
}

/// A cluster-wide lock. A dead holder keeps it for twelve lock timeouts, 120 s by default.
pub fn cluster(node: &Node, id: &str) -> Result<Lock> {
    let dir = node.common("pve/priv/lock").join(id);
    let expiry = (node.patience(10) * 12).max(Duration::from_secs(2));
    let mut announced: Option<Instant> = None;
    let taken = node.wait_for(Some(node.patience(10)), || {
        if cfs::is_quorate(node) && fs::create_dir(&dir).is_ok() {
            return true;
        }
        let age = fs::metadata(&dir).and_then(|meta| meta.modified()).map(|time| time.elapsed());
        if matches!(age, Ok(Ok(age)) if age > expiry) {
            let _ = fs::remove_dir(&dir);
        }
        if announced.is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
            warn!("trying to acquire cfs lock '{id}' ...");
            announced = Some(Instant::now());
        }
        false
    })?;
    match (taken, cfs::is_quorate(node)) {
        (true, _) => Ok(Lock::Cluster(dir)),
        (false, true) => bail!("cfs-lock '{id}' error: got lock request timeout"),
        (false, false) => bail!("cfs-lock '{id}' error: no quorum!"),
    }
}
