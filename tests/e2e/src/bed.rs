//! A running sandbox, and the commands an operator gives in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Ran, Vm, eventually};

/// Stops all it started when dropped, and prints the logs if the test has failed.
pub struct Bed {
    home: TempDir,
}

impl Bed {
    /// `options` are those of `drover-sandbox up`.
    pub fn up(options: &[&str]) -> Self {
        let bed = Self::unmade();
        bed.sandbox("up", options).ok();
        bed
    }

    /// Has the template 900, whose disk is on `nfs`.
    pub fn with_template(options: &[&str]) -> Self {
        let bed = Self::up(options);
        let template = "boot: order=scsi0\nmemory: 1024\nname: gold\nnet0: virtio=BC:24:11:00:00:01,bridge=vmbr0\n\
                        scsi0: nfs:900/base-900-disk-0.raw,size=8M\ntemplate: 1\n";
        bed.place("pve1", 900, template);
        bed
    }

    pub(crate) fn unmade() -> Self {
        Self { home: tempfile::Builder::new().prefix("drover-").tempdir().unwrap() }
    }

    /// The sandbox's own folder.
    pub fn dir(&self) -> PathBuf {
        self.path("sandbox")
    }

    /// In the folder that holds the test's fleet files and images.
    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// A 1 GiB qcow2 image whose first `data_kib` hold bytes that depend on its name.
    pub fn image(&self, name: &str, data_kib: usize) -> PathBuf {
        let mut state = name
            .bytes()
            .fold(1_u64, |state, byte| state.wrapping_mul(31).wrapping_add(byte.into()))
            | 1;
        let words = std::iter::repeat_with(|| {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            state.to_le_bytes()
        });
        let raw =
            self.write("image.raw", words.take(data_kib * 128).flatten().collect::<Vec<u8>>());
        fs::File::options().write(true).open(&raw).unwrap().set_len(1 << 30).unwrap();
        Ran::of(
            Command::new("qemu-img")
                .args(["convert", "-f", "raw", "-O", "qcow2"])
                .arg(&raw)
                .arg(self.path(name)),
        )
        .ok();
        fs::remove_file(raw).unwrap();
        self.path(name)
    }

    pub fn sandbox_command(&self, verb: &str, args: &[&str]) -> Command {
        let mut command = Command::new(self.sandbox_program());
        command.arg(verb).arg(self.dir()).args(args);
        command
    }

    pub fn sandbox(&self, verb: &str, args: &[&str]) -> Ran {
        Ran::of(&mut self.sandbox_command(verb, args))
    }

    #[track_caller]
    pub fn fault(&self, args: &[&str]) -> Ran {
        self.sandbox("fault", args).ok()
    }

    pub fn qm(&self, node: &str, args: &[&str]) -> Ran {
        self.sandbox("qm", &[&[node], args].concat())
    }

    /// Runs in the folder of the test's files.
    pub fn drover_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(self.command_program());
        command
            .args(args)
            .current_dir(self.home.path())
            .env("DROVER_CONFIG", self.dir().join("drover.toml"));
        command
    }

    pub fn drover(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.drover_command(args))
    }

    /// Writes `fleet.yaml` and runs `apply --yes --json` on it.
    pub fn apply(&self, fleet: &str, more: &[&str]) -> Ran {
        self.write("fleet.yaml", fleet);
        self.drover(&[&["apply", "fleet.yaml", "--yes", "--json"], more].concat())
    }

    /// Writes `fleet.yaml` and runs `plan --json` on it.
    pub fn plan(&self, fleet: &str, more: &[&str]) -> Ran {
        self.write("fleet.yaml", fleet);
        self.drover(&[&["plan", "fleet.yaml", "--json"], more].concat())
    }

    #[track_caller]
    pub fn status(&self) -> Vec<Vm> {
        self.drover(&["status", "--json"]).vms()
    }

    /// Waits until the VM of this name passes the test.
    #[track_caller]
    pub fn await_vm(&self, name: &str, passes: impl Fn(&Vm) -> bool) -> Vm {
        eventually(&format!("{name} as expected"), || {
            self.status().into_iter().find(|vm| vm.name == name && passes(vm))
        })
    }

    /// Waits until every node that has joined is connected. Starting a service does not.
    #[track_caller]
    pub fn await_agents(&self) {
        eventually("every agent", || {
            let listed = self.drover(&["nodes", "--json"]).json();
            listed["nodes"].as_array()?.iter().all(|node| node["connected"] == true).then_some(())
        });
    }

    /// Does something while the coordinator is down, and waits until every agent is back.
    pub fn without_coordinator(&self, work: impl FnOnce()) {
        self.sandbox("kill", &["coordinator"]).ok();
        work();
        self.sandbox("start", &["coordinator"]).ok();
        self.await_agents();
    }

    /// Appends to the coordinator's settings, which it reads when it starts.
    pub fn add_settings(&self, lines: &str) {
        let file = self.dir().join("coordinator/coordinator.toml");
        fs::write(&file, fs::read_to_string(&file).unwrap() + "\n" + lines + "\n").unwrap();
    }

    /// Changes the stored reading of the clock that expiry counts by, if there is one. The coordinator must be down.
    pub fn edit_clock(&self, edit: impl FnOnce(&mut serde_json::Value)) {
        let store = rusqlite::Connection::open(self.dir().join("coordinator/drover.db")).unwrap();
        let read = store.query_row("SELECT body FROM records WHERE kind = 'clock'", [], |row| {
            row.get::<_, String>(0)
        });
        let Ok(body) = read else { return };
        let mut clock = serde_json::from_str(&body).unwrap();
        edit(&mut clock);
        store
            .execute("UPDATE records SET body = ?1 WHERE kind = 'clock'", [clock.to_string()])
            .unwrap();
    }

    /// Lets hours pass for expiry, and waits until each VM that is due has gone or says why not.
    pub fn let_hours_pass(&self, hours: i64) {
        let forward = |clock: &mut serde_json::Value| {
            clock["elapsed_ms"] =
                (clock["elapsed_ms"].as_i64().unwrap() + hours * 3_600_000).into();
        };
        self.without_coordinator(|| self.edit_clock(forward));
        let is_due = |vm: &Vm| {
            let expires = &vm.more["expires"];
            expires["seconds_left"] == 0 && expires["suspended"].is_null() && vm.phase != "Failed"
        };
        eventually("the end of all expiries", || (!self.status().iter().any(is_due)).then_some(()));
    }

    /// A path on a node.
    pub fn on(&self, node: &str, path: impl AsRef<Path>) -> PathBuf {
        self.dir().join(node).join(path)
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let status = self.drover(&["status", "--all"]);
            eprintln!("--- status\n{}{}", status.stdout, status.stderr);
            for log in fs::read_dir(self.dir().join("logs")).into_iter().flatten().flatten() {
                let text = fs::read_to_string(log.path()).unwrap_or_default();
                let lines: Vec<&str> = text.lines().collect();
                eprintln!(
                    "--- {}\n{}",
                    log.file_name().display(),
                    lines[lines.len().saturating_sub(25)..].join("\n")
                );
            }
        }
        self.sandbox("down", &[]);
    }
}
