//! Who holds a lock. Locks are only read here: taking one to test it could make its real user time out.

use std::fs;
use std::os::unix::fs::MetadataExt;

use drover_proto::Vmid;
use nix::sys::stat::{major, minor};

use super::{Node, process};

pub struct Flock {
    pub exclusive: bool,
    pid: i32,
}

impl Flock {
    /// `pid 3802 (task UPID:…)`. Only a worker's title is quoted whole: others' arguments may hold secrets.
    pub fn holder(&self) -> String {
        let title = process::arguments(self.pid).into_iter().next().unwrap_or_default();
        let name = if title.starts_with("task UPID:") {
            title.trim()
        } else {
            title.split(' ').next().unwrap_or_default()
        };
        format!("pid {} ({name})", self.pid)
    }
}

impl Node {
    pub fn vm_flock(&self, vmid: Vmid) -> Option<Flock> {
        self.flock(&format!("/var/lock/qemu-server/lock-{vmid}.conf"))
    }

    pub fn storage_flock(&self, storage: &str) -> Option<Flock> {
        self.flock(&format!("/var/lock/pve-manager/pve-storage-{storage}"))
    }

    pub fn flock(&self, path: &str) -> Option<Flock> {
        let file = fs::metadata(self.path(path)).ok()?;
        let id = format!("{:02x}:{:02x}:{}", major(file.dev()), minor(file.dev()), file.ino());
        find(&fs::read_to_string("/proc/locks").ok()?, &id)
    }

    /// Who is at work on a VM that has a `lock:` line, if anyone can be seen to be.
    pub fn lock_holder(&self, vmid: Vmid) -> Option<String> {
        let concerns = |task: &super::task::Upid| {
            task.id == vmid.to_string() || (task.kind == "vzdump" && task.id.is_empty())
        };
        let task = || {
            self.active_tasks().into_iter().find(|task| concerns(task) && task.worker().is_alive())
        };
        self.vm_flock(vmid)
            .map(|flock| flock.holder())
            .or_else(|| task().map(|task| format!("task {task}")))
    }
}

/// Those who wait have an arrow in their line, and so one field more.
fn find(locks: &str, file: &str) -> Option<Flock> {
    locks.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "FLOCK", _, mode, pid, id, ..] if id == file => {
            Some(Flock { exclusive: mode == "WRITE", pid: pid.parse().ok()? })
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_is_held_only_while_someone_has_it() {
        let root = tempfile::tempdir().unwrap();
        let node = Node::named(root.path(), "a".parse().unwrap()).unwrap();
        fs::create_dir_all(node.path("/var/lock/qemu-server")).unwrap();
        let file = fs::File::create(node.path("/var/lock/qemu-server/lock-100.conf")).unwrap();
        assert!(node.vm_flock(Vmid::MIN).is_none());
        file.lock_shared().unwrap();
        let flock = node.vm_flock(Vmid::MIN).unwrap();
        assert!(
            !flock.exclusive && flock.holder().starts_with(&format!("pid {} ", std::process::id()))
        );
    }

    #[test]
    fn one_who_waits_is_not_the_holder() {
        let locks = "1: -> FLOCK  ADVISORY  WRITE 9 00:1a:7 0 EOF\n1: FLOCK  ADVISORY  WRITE 8 00:1a:7 0 EOF\n";
        assert_eq!(find(locks, "00:1a:7").map(|flock| flock.pid), Some(8));
    }
}
