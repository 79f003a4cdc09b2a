//! What the two daemons tell systemd. Without it, all of this does nothing.

use std::env;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::LazyLock;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::{Interval, MissedTickBehavior};

/// What systemd sets for a unit's own process, and a child could take as meant for itself.
const VARIABLES: [&str; 8] = [
    "NOTIFY_SOCKET",
    "WATCHDOG_USEC",
    "WATCHDOG_PID",
    "JOURNAL_STREAM",
    "INVOCATION_ID",
    "SYSTEMD_EXEC_PID",
    "MEMORY_PRESSURE_WATCH",
    "MEMORY_PRESSURE_WRITE",
];

/// A busy daemon may so be late by three quarters of the watchdog's limit.
const FEEDS_PER_LIMIT: u32 = 4;

struct Manager {
    socket: Option<OsString>,
    watchdog: Option<Duration>,
    stderr_is_journal: bool,
}

static MANAGER: LazyLock<Manager> = LazyLock::new(|| Manager {
    socket: env::var_os("NOTIFY_SOCKET"),
    watchdog: sd_notify::watchdog_enabled(),
    stderr_is_journal: env::var("JOURNAL_STREAM")
        .is_ok_and(|stream| stderr_identity().is_ok_and(|own| own == stream)),
});

fn stderr_identity() -> io::Result<String> {
    let file = std::fs::File::from(io::stderr().as_fd().try_clone_to_owned()?).metadata()?;
    Ok(format!("{}:{}", file.dev(), file.ino()))
}

pub(crate) fn stderr_is_journal() -> bool {
    MANAGER.stderr_is_journal
}

/// Reads systemd's variables and removes them, so that no command or VM inherits them.
///
/// # Safety
///
/// The process must have only one thread.
#[expect(unsafe_code, reason = "one removal covers every place that starts a command")]
pub unsafe fn take_environment() {
    LazyLock::force(&MANAGER);
    for name in VARIABLES {
        // SAFETY: no other thread can be reading the environment.
        unsafe { env::remove_var(name) };
    }
}

/// Reports readiness, which lets `systemctl start` return.
pub fn ready(status: &str) {
    notify(&format!("{}\n{}", NotifyState::Ready, NotifyState::Status(status)));
}

/// The line that `systemctl status` shows.
pub fn status(status: &str) {
    notify(&NotifyState::Status(status).to_string());
}

/// `sd_notify::notify` would look for the socket in the environment, where it may no longer be.
fn notify(message: &str) {
    let Some(path) = &MANAGER.socket else { return };
    let send = || {
        let address = match path.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(path)?,
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_secs(5)))?;
        socket.send_to_addr(message.as_bytes(), &address)
    };
    if let Err(error) = send() {
        tracing::warn!("cannot notify systemd at {}: {error}", path.display());
    }
}

/// systemd's watchdog. Feed it from the loop that does the daemon's work, so that it fires when that loop is stuck.
pub struct Watchdog(Option<Interval>);

impl Watchdog {
    pub fn start() -> Self {
        Self(MANAGER.watchdog.filter(|limit| !limit.is_zero()).map(|limit| {
            let mut feeds = tokio::time::interval(limit / FEEDS_PER_LIMIT);
            feeds.set_missed_tick_behavior(MissedTickBehavior::Delay);
            feeds
        }))
    }

    /// Waits until the next `feed` is due, or for ever if there is no watchdog. Safe to cancel.
    pub async fn hungry(&mut self) {
        match &mut self.0 {
            Some(feeds) => _ = feeds.tick().await,
            None => std::future::pending().await,
        }
    }

    pub fn feed(&self) {
        notify(&NotifyState::Watchdog.to_string());
    }

    /// Feeds it each time that `probe` returns. The probe may block, as on the lock that all work needs.
    pub async fn feed_while(mut self, probe: impl Fn() + Clone + Send + 'static) {
        loop {
            self.hungry().await;
            if tokio::task::spawn_blocking(probe.clone()).await.is_ok() {
                self.feed();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex, mpsc};

    use super::*;

    #[test]
    fn a_stuck_probe_is_waited_for_and_not_run_again() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let (lock, (probed, probes)) = (Arc::new(Mutex::new(())), mpsc::channel());
        let held = lock.lock().unwrap();
        let shared = lock.clone();
        runtime.spawn(async move {
            let watchdog = Watchdog(Some(tokio::time::interval(Duration::from_millis(1))));
            watchdog.feed_while(move || drop((probed.send(()), shared.lock()))).await;
        });
        probes.recv().unwrap();
        assert!(probes.recv_timeout(Duration::from_millis(50)).is_err());
        drop(held);
        probes.recv().unwrap();
    }
}
