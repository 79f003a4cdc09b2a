//! A sandbox of nodes only, stopped and deleted on drop.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_drover-sandbox");
pub const LVS: &str = r#"lvs --noheadings --separator , --config 'report/time_format="%s"' -o lv_name,lv_uuid,lv_time"#;
pub const ZFS: &str = "zfs list -Hp -t volume -d 1 -o name,guid,creation";

pub struct Bed {
    pub dir: PathBuf,
    _temp: TempDir,
}

#[derive(Debug)]
pub struct Ran {
    pub ok: bool,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            ok: output.status.success(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert!(self.ok, "{self:?}");
        self.stdout
    }

    /// Checks the failure, and that one of the streams has `message`.
    #[track_caller]
    pub fn fails_with(self, message: &str) {
        assert!(
            !self.ok && (self.stderr.contains(message) || self.stdout.contains(message)),
            "wanted `{message}`: {self:?}"
        );
    }
}

pub fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap()
}

pub fn sandbox(action: &str, dir: &Path, line: &str) -> Ran {
    Command::new(BINARY).arg(action).arg(dir).args(words(line)).output().unwrap().into()
}

impl Bed {
    pub fn up(flags: &str) -> Self {
        let temp = TempDir::new().unwrap();
        // Too deep for a socket's full path.
        let dir = temp.path().canonicalize().unwrap().join("deep-".repeat(20));
        sandbox("up", &dir, &format!("--nodes-only {flags}")).succeeds();
        Self { dir, _temp: temp }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.dir.join(path)
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_default()
    }

    pub fn json(&self, path: &str) -> Value {
        serde_json::from_str(&self.read(path)).unwrap()
    }

    pub fn command(&self, node: &str, words: &[String]) -> Command {
        let mut command = Command::new(BINARY);
        command.arg("run").arg(&self.dir).arg(node).args(words);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn spawn(&self, line: &str) -> Child {
        self.command("pve1", &words(line)).spawn().unwrap()
    }

    pub fn on(&self, node: &str, line: &str) -> Ran {
        self.command(node, &words(line)).output().unwrap().into()
    }

    pub fn run(&self, line: &str) -> Ran {
        self.on("pve1", line)
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.run(line).succeeds()
    }

    #[track_caller]
    pub fn fault(&self, line: &str) -> String {
        sandbox("fault", &self.dir, line).succeeds()
    }

    #[track_caller]
    pub fn start(&self, node: &str) {
        sandbox("start", &self.dir, node).succeeds();
    }

    /// The run state of a node's guest process, wherever the VM's config is.
    pub fn guest_state(&self, node: &str, vmid: u32) -> String {
        let read = |extension| self.read(&format!("{node}/var/run/qemu-server/{vmid}.{extension}"));
        let (pid, state) = (read("pid"), read("state"));
        match (!pid.is_empty() && is_alive(pid.trim()), state.is_empty()) {
            (false, _) => "stopped".to_owned(),
            (true, true) => "running".to_owned(),
            (true, false) => state,
        }
    }

    /// The pids of the call paused at a point, once it is there.
    pub fn paused(&self, place: &str) -> Value {
        serde_json::from_str(&self.fault(&format!("wait {place}"))).unwrap()
    }

    /// The config of a VM on pve1; empty if there is none.
    pub fn config(&self, vmid: u32) -> String {
        self.read(&format!("pve1/etc/pve/qemu-server/{vmid}.conf"))
    }

    /// Checks that the config of VM 100 on pve1 has each of `present` and none of `absent`.
    #[track_caller]
    pub fn assert_config(&self, present: &[&str], absent: &[&str]) {
        let config = self.config(100);
        for text in present {
            assert!(config.contains(text), "no `{text}` in\n{config}");
        }
        for text in absent {
            assert!(!config.contains(text), "`{text}` in\n{config}");
        }
    }

    pub fn volumes(&self, node: &str, storage: &str) -> Vec<String> {
        let listing = self.on(node, &format!("pvesm list {storage}")).succeeds();
        listing.lines().skip(1).map(|line| line.split(' ').next().unwrap().to_owned()).collect()
    }

    /// What tells a volume from a later one of its name, found as an agent finds it.
    #[track_caller]
    pub fn identity(&self, node: &str, volid: &str) -> String {
        let (storage, name) = volid.split_once(':').unwrap();
        let (command, start) = match storage {
            "local-lvm" => (format!("{LVS} pve"), format!("  {name},")),
            "thick" => (format!("{LVS} thick"), format!("  {name},")),
            "local-zfs" => (format!("{ZFS} rpool/data"), format!("rpool/data/{name}\t")),
            _ => {
                let path = self.on(node, &format!("pvesm path {volid}")).succeeds();
                let meta = fs::metadata(path.trim_end()).unwrap();
                return format!("{} {:?}", meta.ino(), meta.created().unwrap());
            }
        };
        let listing = self.on(node, &command).succeeds();
        let found = listing.lines().find_map(|line| line.strip_prefix(&start));
        found.unwrap_or_else(|| panic!("no {volid} in {listing}")).to_owned()
    }

    /// A 1 GiB qcow2 image with 8 MiB of data, half at the start and half in the middle.
    pub fn image(&self) -> String {
        use std::os::unix::fs::FileExt;
        let (raw, image) = (self.path("image.raw"), self.path("image.qcow2"));
        let file = fs::File::create(&raw).unwrap();
        file.set_len(1 << 30).unwrap();
        let data: Vec<u8> = (1..=251).cycle().take(4 << 20).collect();
        file.write_all_at(&data, 0).unwrap();
        file.write_all_at(&data, 256 << 20).unwrap();
        let status =
            Command::new("qemu-img").args(["convert", "-O", "qcow2"]).arg(raw).arg(&image).status();
        assert!(status.unwrap().success());
        image.display().to_string()
    }

    /// Template 9000 from [`Self::image`], with a cloud-init drive and one NIC.
    pub fn template(&self, storage: &str, more: &str) {
        let disks =
            format!("--scsi0 {storage}:0,import-from={} --ide2 {storage}:cloudinit", self.image());
        self.ok(&format!("qm create 9000 {disks} --net0 virtio,bridge=vmbr0 {more}"));
        self.ok("qm template 9000");
    }

    #[track_caller]
    pub fn assert_holds_image(&self, node: &str, volid: &str) {
        let path = self.on(node, &format!("pvesm path {volid}")).succeeds();
        let mut compare = Command::new("qemu-img");
        Ran::from(
            compare
                .arg("compare")
                .arg(self.path("image.qcow2"))
                .arg(path.trim_end())
                .output()
                .unwrap(),
        )
        .succeeds();
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        sandbox("down", &self.dir, "");
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "never saw that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn is_alive(pid: impl std::fmt::Display) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
}

pub fn signal(pid: &Value, signal: Signal) {
    kill(Pid::from_raw(pid.as_i64().unwrap().try_into().unwrap()), signal).unwrap();
}

pub fn finish(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}
