//! Processes, our children or not. Pids are reused, so each is also known by its boot and start time.

use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

static BOOT: LazyLock<String> = LazyLock::new(|| {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
});

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub boot: String,
    pub pid: i32,
    pub start_ticks: u64,
}

pub struct Stat {
    pub id: ProcessId,
    /// Of its program or script, without the folder.
    pub name: String,
    pub parent: i32,
    pub session: i32,
    zombie: bool,
}

pub fn stat(pid: i32) -> Option<Stat> {
    let text = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).into_owned();
    // The name may hold spaces and brackets.
    let (name, fields) = text.split_once(" (")?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = fields.split(' ').collect();
    Some(Stat {
        id: ProcessId { boot: BOOT.clone(), pid, start_ticks: fields.get(19)?.parse().ok()? },
        name: name.to_owned(),
        parent: fields.get(1)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        zombie: matches!(*fields.first()?, "Z" | "X"),
    })
}

pub fn all() -> impl Iterator<Item = Stat> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter_map(stat).filter(|stat| !stat.zombie)
}

pub fn arguments(pid: i32) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let parts = bytes.split(|byte| *byte == 0).filter(|part| !part.is_empty());
    parts.map(|part| String::from_utf8_lossy(part).into()).collect()
}

impl ProcessId {
    /// A process of the running system.
    pub fn of_this_boot(pid: i32, start_ticks: u64) -> Self {
        Self { boot: BOOT.clone(), pid, start_ticks }
    }

    pub fn is_of_this_boot(&self) -> bool {
        self.boot == *BOOT
    }

    /// When it began, by the wall clock. Linux counts a hundred ticks a second.
    pub(crate) fn started_ms(&self) -> i64 {
        let ms = sysinfo::System::boot_time()
            .unwrap_or_default()
            .saturating_mul(1000)
            .saturating_add(self.start_ticks.saturating_mul(10));
        ms.try_into().unwrap_or(i64::MAX)
    }

    pub fn is_alive(&self) -> bool {
        stat(self.pid).is_some_and(|stat| stat.id == *self && !stat.zombie)
    }

    /// Checked after opening, so the handle cannot be to a later owner of the number.
    fn handle(&self) -> Option<std::os::fd::OwnedFd> {
        pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok().filter(|_| self.is_alive())
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(handle) = self.handle() {
            // It can only fail because the process has just ended.
            _ = pidfd_send_signal(handle, signal);
        }
    }

    #[expect(
        deprecated,
        reason = "its successor is unsafe only for descriptors that, unlike this one, are not owned"
    )]
    pub async fn exited(&self) {
        if let Some(Ok(handle)) =
            self.handle().map(|fd| AsyncFd::with_interest(fd, Interest::READABLE))
        {
            _ = handle.readable().await;
        }
        // Reached with a live process only when no handle could be had.
        while self.is_alive() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Bytes it has read and written so far, through system calls or not.
    pub fn io_bytes(&self) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/io", self.pid)).unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once(": "));
        let counters = pairs.filter(|(key, _)| !key.starts_with("sysc"));
        counters.filter_map(|(_, bytes)| bytes.parse().ok()).fold(0, u64::wrapping_add)
    }

    /// The processes that remain of the session that it led.
    pub fn session(&self) -> Vec<Self> {
        let reused = stat(self.pid).is_some_and(|stat| stat.id != *self);
        if reused || !self.is_of_this_boot() {
            return Vec::new();
        }
        let is_member = |it: &Stat| it.session == self.pid && it.id.start_ticks >= self.start_ticks;
        all().filter(is_member).map(|stat| stat.id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_later_owner_of_the_number_is_never_signalled() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let id = stat(child.id().try_into().unwrap()).unwrap().id;
        for earlier in [
            ProcessId { start_ticks: 1, ..id.clone() },
            ProcessId { boot: "other".into(), ..id.clone() },
        ] {
            earlier.signal(Signal::KILL);
            earlier.exited().await;
        }
        id.signal(Signal::TERM);
        id.exited().await;
        assert_eq!(std::os::unix::process::ExitStatusExt::signal(&child.wait().unwrap()), Some(15));
    }
}
