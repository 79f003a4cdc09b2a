//! What the daemons say to systemd and its journal, heard on sockets of the test's own.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use drover_e2e::{Bed, Ran, Site, binary, eventually};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::fleet;

const WATCHDOG: Duration = Duration::from_millis(200);
const WEB: &str = "web: { count: 2, image: ./a.qcow2, storage: local-lvm }";

struct Listener {
    path: PathBuf,
    heard: Receiver<Vec<u8>>,
}

impl Listener {
    fn at(path: PathBuf) -> Self {
        let socket = UnixDatagram::bind(&path).unwrap();
        let (hear, heard) = mpsc::channel();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while socket.recv(&mut buffer).is_ok_and(|n| hear.send(buffer[..n].to_vec()).is_ok()) {}
        });
        Self { path, heard }
    }

    #[track_caller]
    fn hears(&self, start: &str) {
        eventually(start, || self.heard.try_iter().find(|it| it.starts_with(start.as_bytes())));
    }
}

/// Starts a service of the sandbox afresh, with what systemd would put in its environment.
fn supervise(bed: &Bed, who: &str) -> Listener {
    let manager = Listener::at(bed.path(&format!("{who}.notify")));
    bed.sandbox("kill", &[who]).ok();
    let mut start = bed.sandbox_command("start", &[who]);
    start
        .env("NOTIFY_SOCKET", &manager.path)
        .env("WATCHDOG_USEC", WATCHDOG.as_micros().to_string());
    Ran::of(start.env("JOURNAL_STREAM", "0:0").env("INVOCATION_ID", "1")).ok();
    manager.hears("READY=1");
    manager
}

#[test]
fn a_coordinator_is_ready_only_once_it_listens() {
    let bed = Bed::up(&["--nodes", "1"]);
    supervise(&bed, "coordinator").hears("WATCHDOG=1");

    // The port is the first one's.
    let (other, manager) = (bed.path("other"), Listener::at(bed.path("other.notify")));
    let taken = drover_proto::Credentials::load(&bed.dir().join("drover.toml")).unwrap().addresses;
    let dir = other.to_str().unwrap();
    bed.drover(&["init", "--dir", dir, "--listen", &taken[0], "--config", "other.toml"]).ok();
    let mut serve = bed.drover_command(&["serve", "--dir", dir]);
    Ran::of(serve.env("NOTIFY_SOCKET", &manager.path)).exits(1).says("cannot listen");
    UnixDatagram::unbound().unwrap().send_to(b"END", &manager.path).unwrap();
    let mut said = manager.heard.iter().take_while(|message| message != b"END");
    assert!(!said.any(|message| message.starts_with(b"READY=1")));
}

#[test]
fn an_agent_is_healthy_without_its_coordinator_but_not_while_it_is_stuck() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.sandbox("kill", &["coordinator"]).ok();
    let manager = supervise(&bed, "pve1");
    manager.hears("WATCHDOG=1");

    // Reading a pipe hangs as reading a stuck /etc/pve does. It opens once the agent is at the other end.
    let (version, pipe) = (bed.on("pve1", "etc/pve/.version"), bed.path("pipe"));
    mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    fs::rename(&version, bed.path("version")).unwrap();
    fs::hard_link(&pipe, &version).unwrap();
    let writer = fs::File::options().write(true).open(&pipe).unwrap();
    eventually("the watchdog starve", || manager.heard.recv_timeout(WATCHDOG * 3).err());

    fs::rename(bed.path("version"), &version).unwrap();
    drop(writer);
    manager.hears("WATCHDOG=1");
    bed.sandbox("start", &["coordinator"]).ok();
    manager.hears("STATUS=Connected");
}

#[test]
fn an_import_inherits_nothing_of_systemd_and_outlives_a_watchdog_kill() {
    for preloaded in [true, false] {
        let site = Site::up(1, preloaded);
        let _manager = supervise(&site, "pve1");
        site.revive(None);
        site.fault(&["pause", "create", "copying"]);
        site.apply(&fleet(WEB), &["--detach"]).ok();
        let paused = site.fault(&["wait", "create", "copying", "--timeout", "120s"]).json();

        let environment = fs::read(format!("/proc/{}/environ", paused["pid"])).unwrap();
        let environment = String::from_utf8_lossy(&environment);
        assert!(environment.contains("PERL5LIB="), "{environment}");
        for name in ["NOTIFY_SOCKET", "WATCHDOG_", "JOURNAL_STREAM", "INVOCATION_ID"] {
            assert!(!environment.contains(name), "the import has {name}");
        }

        // As the unit has it: `WatchdogSignal=SIGKILL`, and by `KillMode=process` to this process alone.
        site.sandbox("kill", &["pve1"]).ok();
        site.fault(&["resume", "create", "copying"]);
        site.revive(None);
        assert!(site.settle().iter().all(|vm| vm.phase == "Ready"));
        // The bystander's creation, and one import.
        assert_eq!(site.tasks("qmcreate").len(), 2);
    }
}

/// Runs a program with a `/run` of its own, in which the journal's socket is `socket`.
fn with_journal(socket: &Path) -> Command {
    let script = r#"mount -t tmpfs none /run && mkdir -p /run/systemd/journal &&
        ln -s "$0" /run/systemd/journal/socket && exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(socket);
    command
}

/// The journal's native protocol: `NAME=VALUE`, or a name, a length and the value.
fn fields(mut entry: &[u8]) -> BTreeMap<String, String> {
    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    let mut fields = BTreeMap::new();
    while let Some(end) = entry.iter().position(|byte| *byte == b'\n') {
        let line = text(&entry[..end]);
        entry = &entry[end + 1..];
        let (name, value) = match line.split_once('=') {
            Some((name, value)) => (name.to_owned(), value.to_owned()),
            None => {
                let (length, rest) = entry.split_first_chunk().unwrap();
                let (value, rest) = rest.split_at(u64::from_le_bytes(*length).try_into().unwrap());
                entry = &rest[1..];
                (line, text(value))
            }
        };
        assert_eq!(fields.insert(name.clone(), value), None, "{name} is there twice");
    }
    fields
}

#[test]
#[ignore = "needs root and a mount namespace"]
fn as_root_the_journal_can_be_searched_by_vm() {
    let bed = Bed::up(&["--nodes", "1"]);
    let journal = Listener::at(bed.path("journal"));
    for who in ["coordinator", "pve1"] {
        bed.sandbox("kill", &[who]).ok();
        let stderr = fs::metadata(bed.dir().join(format!("logs/{who}.log"))).unwrap();
        let mut start = with_journal(&journal.path);
        start.arg(binary("drover-sandbox")).arg("start").arg(bed.dir()).arg(who);
        Ran::of(start.env("JOURNAL_STREAM", format!("{}:{}", stderr.dev(), stderr.ino()))).ok();
    }
    bed.sandbox("up", &[]).ok();
    bed.image("a.qcow2", 64);
    bed.fault(&["fail", "start", "no luck", "--vmid", "702"]);
    bed.apply(&format!("vmids: 701-799\n{}", fleet(WEB)), &[]).exits(1);

    let mut entries = Vec::new();
    for program in ["drover", "drover-agent"] {
        for (vm, vmid, priority, word) in
            [("web-1", "701", "6", "ready"), ("web-2", "702", "4", "luck")]
        {
            let wanted = [
                ("SYSLOG_IDENTIFIER", program),
                ("PRIORITY", priority),
                ("DROVER_FLEET", "f"),
                ("DROVER_VM", vm),
                ("DROVER_VMID", vmid),
                ("DROVER_NODE", "pve1"),
            ];
            eventually(&format!("{wanted:?}"), || {
                entries.extend(journal.heard.try_iter().map(|entry| fields(&entry)));
                let matches = |entry: &BTreeMap<String, String>| {
                    wanted
                        .iter()
                        .all(|(name, value)| entry.get(*name).is_some_and(|it| it == value))
                        && entry["MESSAGE"].starts_with(&format!("f/{vm}: "))
                        && entry["MESSAGE"].to_lowercase().contains(word)
                };
                entries.iter().any(matches).then_some(())
            });
        }
    }
}
