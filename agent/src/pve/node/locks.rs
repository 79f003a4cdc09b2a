//! Who holds a lock. None is waited for or kept here, so no real user of one times out.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use drover_proto::Vmid;
use nix::sys::stat::{major, minor};

use super::Node;
use crate::pve::{Upid, process};

pub struct Flock {
    pub exclusive: bool,
    pid: i32,
}

impl Flock {
    /// `pid 3802 (task UPID:…)`.
    pub fn holder(&self) -> String {
        format!("pid {} ({})", self.pid, command_name(&process::arguments(self.pid)))
    }
}

/// The script that Perl runs with its arguments, or any other program's as they are.
fn without_perl(arguments: &[String]) -> &[String] {
    match arguments {
        [perl, flag, script @ ..] if perl.ends_with("/perl") && flag == "-T" => script,
        [perl, script @ ..] if perl.ends_with("/perl") => script,
        _ => arguments,
    }
}

/// Only a worker's title is quoted whole: others' arguments may hold secrets.
fn command_name(arguments: &[String]) -> String {
    let line = without_perl(arguments).join(" ");
    match Vec::from_iter(line.split_whitespace().take(2))[..] {
        ["task", upid] if upid.starts_with("UPID:") => format!("task {upid}"),
        [qm, verb] if Path::new(qm).ends_with("qm") => format!("qm {verb}"),
        [program, ..] if !program.starts_with('-') => program.to_owned(),
        _ => arguments.first().cloned().unwrap_or_default(),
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
        let file = fs::File::open(self.path(path)).ok()?;
        // Reading /proc/locks waits some 20 ms for the kernel's other cores, so it is only to name a holder.
        if file.try_lock().is_ok() {
            // Closing would not free it while a child that is just being forked shares the file.
            _ = file.unlock();
            return None;
        }
        let file = file.metadata().ok()?;
        let id = format!("{:02x}:{:02x}:{}", major(file.dev()), minor(file.dev()), file.ino());
        find(&fs::read_to_string("/proc/locks").ok()?, &id)
    }

    /// The pid of the `qm cleanup` that qmeventd starts when a VM's process ends. If that finds the VM running
    /// again, it holds the VM's lock for 30 s and then skips its work.
    pub fn cleanup_of(&self, vmid: Vmid) -> Option<i32> {
        let (qm, vmid) = (self.path("/usr/sbin/qm"), vmid.to_string());
        // By name first, since reading the arguments of a process that hangs on a disk can hang too.
        process::all().filter(|stat| stat.name == "qm").map(|stat| stat.id.pid).find(|pid| {
            matches!(without_perl(&process::arguments(*pid)), [program, verb, id, ..]
                if Path::new(program) == qm && verb == "cleanup" && *id == vmid)
        })
    }

    /// The process or task that is working on a VM that has a `lock:` line, if one can be found.
    pub fn lock_holder(&self, vmid: Vmid) -> Option<String> {
        if let Some(flock) = self.vm_flock(vmid) {
            return Some(flock.holder());
        }
        let concerns =
            |it: &Upid| it.id == vmid.to_string() || (it.kind == "vzdump" && it.id.is_empty());
        let task =
            self.active_tasks().into_iter().find(|it| concerns(it) && it.worker().is_alive());
        task.map(|task| format!("task {task}"))
    }
}

/// A waiter has an arrow in its line, and so one field more.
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
        file.try_lock_shared().expect("asking leaves it free");
        let flock = node.vm_flock(Vmid::MIN).unwrap();
        assert!(
            !flock.exclusive && flock.holder().starts_with(&format!("pid {} ", std::process::id()))
        );
    }

    #[test]
    fn a_holder_is_named_by_its_script_and_never_by_its_options() {
        for (arguments, name) in [
            (&["/usr/bin/perl", "-T", "/usr/sbin/qm", "cleanup", "100"][..], "qm cleanup"),
            (&["/usr/sbin/qm set 100 --cipassword hush"], "qm set"),
            (&["/usr/bin/perl", "/usr/bin/vzdump", "hush"], "/usr/bin/vzdump"),
            (&["/usr/bin/perl", "-ehush"], "/usr/bin/perl"),
            (&["task UPID:a:1:2:3:qmclone:9:root@pam:  "], "task UPID:a:1:2:3:qmclone:9:root@pam:"),
            (&[], ""),
        ] {
            assert_eq!(
                command_name(&Vec::from_iter(arguments.iter().map(ToString::to_string))),
                name
            );
        }
    }

    #[test]
    fn one_who_waits_is_not_the_holder() {
        let locks = "1: -> FLOCK  ADVISORY  WRITE 9 00:1a:7 0 EOF\n1: FLOCK  ADVISORY  WRITE 8 00:1a:7 0 EOF\n";
        assert_eq!(find(locks, "00:1a:7").map(|flock| flock.pid), Some(8));
    }
}
