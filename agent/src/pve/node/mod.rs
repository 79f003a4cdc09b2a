//! `Node`: this node's files, tasks and locks, and the commands that run on it.

pub mod cluster;
mod config_files;
mod firewall;
mod ha;
mod host;
mod launcher;
pub mod locks;
mod plugin_cache;
pub mod plugins;
pub mod runner;
mod tasks;
mod timeout_thread;
pub mod usage;

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use drover_proto::{NodeName, Vmid, unix_ms};

use self::plugin_cache::Plugins;
use self::timeout_thread::TimeoutThread;
use super::config::Config;
use super::files::{absent_is_none, file_names, pmxcfs_error};
use super::process;

/// pmxcfs answers from memory, so one that takes this long is stuck.
const PMXCFS_LIMIT: Duration = Duration::from_secs(5);

/// The files of one node, under a root folder that is `/` on a real one.
#[derive(Clone, Debug)]
pub struct Node {
    root: PathBuf,
    pub name: NodeName,
    pmxcfs: Arc<TimeoutThread>,
    plugins: Arc<Plugins>,
}

impl Node {
    pub(super) fn named(root: &Path, name: NodeName) -> io::Result<Self> {
        let (pmxcfs, plugins) =
            (TimeoutThread::start(PMXCFS_LIMIT)?.into(), Plugins::new()?.into());
        Ok(Self { root: root.to_owned(), name, pmxcfs, plugins })
    }

    /// Every file operation that may be on /etc/pve goes through here, so that a hung pmxcfs fails it.
    fn access<T: Send + 'static>(
        &self,
        path: &Path,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if !path.starts_with(self.path("/etc/pve")) {
            return work(path);
        }
        let path = path.to_owned();
        self.pmxcfs.run(move || work(&path)).unwrap_or_else(|| {
            let (name, limit) = (&self.name, PMXCFS_LIMIT.as_secs());
            let hint = "see `systemctl status pve-cluster`";
            let message = format!("/etc/pve on {name} has not answered for {limit} s; {hint}");
            Err(io::Error::new(io::ErrorKind::TimedOut, message))
        })
    }

    pub fn modified_ms(&self, path: &Path) -> io::Result<i64> {
        self.access(path, |path| fs::metadata(path)?.modified().map(unix_ms))
    }

    pub fn path(&self, absolute: impl AsRef<Path>) -> PathBuf {
        let absolute = absolute.as_ref();
        self.root.join(absolute.strip_prefix("/").unwrap_or(absolute))
    }

    /// `None` when there is no such file. Configs are not always valid UTF-8.
    fn read(&self, absolute: impl AsRef<Path>) -> io::Result<Option<String>> {
        let bytes = self.read_bytes(&self.path(absolute))?;
        Ok(bytes.map(|it| String::from_utf8_lossy(&it).into_owned()))
    }

    fn read_bytes(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        let read = || self.access(path, |path| absent_is_none(fs::read(path), path));
        match read()? {
            // Without pmxcfs, /etc/pve is an empty folder. It may have come back since the first read.
            None if path.starts_with(self.path("/etc/pve")) => {
                self.expect_pmxcfs()?;
                read()
            }
            found => Ok(found),
        }
    }

    fn expect_pmxcfs(&self) -> io::Result<()> {
        self.access(&self.path("/etc/pve/.members"), |path| {
            fs::metadata(path).map(drop).map_err(|error| pmxcfs_error(path, &error))
        })
    }

    pub fn config_path(&self, node: &str, vmid: Vmid) -> PathBuf {
        self.path(format!("/etc/pve/nodes/{node}/qemu-server/{vmid}.conf"))
    }

    pub fn config(&self, vmid: Vmid) -> io::Result<Option<Config>> {
        self.config_on(&self.name, vmid)
    }

    pub fn config_on(&self, node: &str, vmid: Vmid) -> io::Result<Option<Config>> {
        self.bare_config(node, vmid)?.map(|config| self.with_owners(config)).transpose()
    }

    fn bare_config(&self, node: &str, vmid: Vmid) -> io::Result<Option<Config>> {
        Ok(self.read_bytes(&self.config_path(node, vmid))?.map(|bytes| Config::parse(&bytes)))
    }

    pub fn container_config(&self, node: &str, vmid: Vmid) -> io::Result<Option<Config>> {
        let text = self.read(format!("/etc/pve/nodes/{node}/lxc/{vmid}.conf"))?;
        text.map(|text| self.with_owners(Config::parse(text.as_bytes()))).transpose()
    }

    /// The VMs whose configs this node holds, as far as they can be listed. Only `vmlist` proves one absent.
    pub fn own_vmids(&self) -> Vec<Vmid> {
        let dir = self.path(format!("/etc/pve/nodes/{}/qemu-server", self.name));
        let names = self.access(&dir, file_names).unwrap_or_default();
        names.iter().filter_map(|name| name.strip_suffix(".conf")?.parse().ok()).collect()
    }

    /// As Proxmox tells: the pid file names a live process that was started with that very file.
    pub fn process_of(&self, vmid: Vmid) -> Option<process::ProcessId> {
        let file = format!("/qemu-server/{vmid}.pid");
        let pid = self.read(format!("/var/run{file}")).ok()??.trim().parse().ok()?;
        process::arguments(pid).iter().find(|argument| argument.ends_with(&file))?;
        process::stat(pid).map(|stat| stat.id)
    }

    pub fn is_running(&self, vmid: Vmid) -> bool {
        self.process_of(vmid).is_some()
    }

    /// Connects to one of a running VM's sockets: `qga`, `qmp` or a serial port.
    pub(crate) async fn connect(
        &self,
        vmid: Vmid,
        socket: &str,
    ) -> io::Result<tokio::net::UnixStream> {
        // A socket's path may be only 107 bytes long, whatever the root is.
        let dir = fs::File::open(self.path("/var/run/qemu-server"))?;
        tokio::net::UnixStream::connect(format!(
            "/proc/self/fd/{}/{vmid}.{socket}",
            dir.as_raw_fd()
        ))
        .await
    }

    /// The model and the flags of its first processor.
    pub(crate) fn processor(&self) -> [String; 2] {
        let text = self.read("/proc/cpuinfo").ok().flatten().unwrap_or_default();
        ["model name", "flags"].map(|wanted| {
            let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
            pairs
                .find(|(key, _)| key.trim() == wanted)
                .map(|(_, value)| value.trim().to_owned())
                .unwrap_or_default()
        })
    }

    pub fn container_is_running(&self, vmid: Vmid) -> bool {
        self.path(format!("/sys/fs/cgroup/lxc/{vmid}")).exists()
    }

    /// Linux bridges, SDN vnets among them, and Open vSwitch's, which sysfs does not mark as bridges.
    pub fn bridges(&self) -> Vec<String> {
        let dir = self.path("/sys/class/net");
        let switches = self.open_vswitch_bridges();
        let is_bridge = |name: &String| {
            let switch = switches.contains(name)
                || name.strip_prefix("vmbr").is_some_and(|number| number.parse::<u32>().is_ok());
            !name.starts_with("fwbr") && (switch || dir.join(name).join("bridge").exists())
        };
        file_names(&dir).unwrap_or_default().into_iter().filter(is_bridge).collect()
    }

    fn interface_files(&self) -> Vec<String> {
        let more = file_names(&self.path("/etc/network/interfaces.d")).unwrap_or_default();
        let files = more.iter().map(|name| format!("interfaces.d/{name}"));
        let read = |file| self.read(format!("/etc/network/{file}")).ok().flatten();
        files.chain(["interfaces".to_owned()]).filter_map(read).collect()
    }

    fn open_vswitch_bridges(&self) -> Vec<String> {
        let (mut bridges, mut stanza) = (Vec::new(), None);
        for text in self.interface_files() {
            for line in text.lines() {
                match line.split_whitespace().collect::<Vec<_>>()[..] {
                    ["iface", name, ..] => stanza = Some(name.to_owned()),
                    ["ovs_type" | "ovs-type", "OVSBridge"] => bridges.extend(stanza.take()),
                    _ => {}
                }
            }
        }
        bridges
    }
}
