//! The only code that knows Proxmox. State is read from its files; only its own commands change it.

pub mod borrowers;
pub mod call;
pub mod cluster;
pub mod config;
pub mod configure;
pub mod drift;
pub mod drive;
pub mod effects;
pub mod facts;
pub mod failures;
pub mod guest_agent;
mod launcher;
pub mod locks;
mod lookout;
pub mod plugins;
pub mod process;
pub mod props;
pub mod remote;
pub mod runner;
pub mod stamps;
pub mod storage;
pub mod swap;
pub mod task;
#[cfg(test)]
mod tests;
pub mod usage;
pub mod volumes;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use drover_proto::{NodeName, Vmid, unix_ms};

use self::cluster::Members;
use self::config::Config;
use self::lookout::Lookout;
use self::plugins::Plugins;

/// pmxcfs answers from memory, so one that takes this long is stuck.
const PMXCFS_LIMIT: Duration = Duration::from_secs(5);

/// The files of one node, under a root folder that is `/` on a real one.
#[derive(Clone, Debug)]
pub struct Node {
    root: PathBuf,
    pub name: NodeName,
    pmxcfs: Arc<Lookout>,
    plugins: Arc<Plugins>,
}

impl Node {
    pub fn open(root: &Path) -> io::Result<Self> {
        Self::named(root, Members::read(root)?.nodename)
    }

    fn named(root: &Path, name: NodeName) -> io::Result<Self> {
        let (pmxcfs, plugins) = (Lookout::start(PMXCFS_LIMIT)?.into(), Plugins::new()?.into());
        Ok(Self { root: root.to_owned(), name, pmxcfs, plugins })
    }

    /// Every file operation that may be on /etc/pve goes through here.
    fn reach<T: Send + 'static>(
        &self,
        path: &Path,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if !path.starts_with(self.path("/etc/pve")) {
            return work(path);
        }
        let path = path.to_owned();
        self.pmxcfs.look(move || work(&path)).unwrap_or_else(|| {
            let message = format!(
                "/etc/pve on {} has not answered for {} s; see `systemctl status pve-cluster`",
                self.name,
                PMXCFS_LIMIT.as_secs()
            );
            Err(io::Error::new(io::ErrorKind::TimedOut, message))
        })
    }

    pub fn modified_ms(&self, path: &Path) -> io::Result<i64> {
        self.reach(path, |path| fs::metadata(path)?.modified().map(unix_ms))
    }

    pub fn path(&self, absolute: impl AsRef<Path>) -> PathBuf {
        let absolute = absolute.as_ref();
        self.root.join(absolute.strip_prefix("/").unwrap_or(absolute))
    }

    /// `None` when there is no such file. Configs are not always valid UTF-8.
    fn read(&self, absolute: impl AsRef<Path>) -> io::Result<Option<String>> {
        Ok(self
            .read_bytes(&self.path(absolute))?
            .map(|it| String::from_utf8_lossy(&it).into_owned()))
    }

    fn read_bytes(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        let read = || self.reach(path, |path| absent_is_none(fs::read(path), path));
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
        self.reach(&self.path("/etc/pve/.members"), |path| {
            fs::metadata(path).map(drop).map_err(|error| cluster::unreadable(path, &error))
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
        self.reach(&dir, file_names)
            .unwrap_or_default()
            .iter()
            .filter_map(|name| name.strip_suffix(".conf")?.parse().ok())
            .collect()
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

    fn open_vswitch_bridges(&self) -> Vec<String> {
        let more = file_names(&self.path("/etc/network/interfaces.d")).unwrap_or_default();
        let files = more.iter().map(|name| format!("interfaces.d/{name}"));
        let read = |file| self.read(format!("/etc/network/{file}")).ok().flatten();
        let (mut bridges, mut stanza) = (Vec::new(), None);
        for text in files.chain(["interfaces".to_owned()]).filter_map(read) {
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

/// Any other error is given the path.
fn absent_is_none<T>(result: io::Result<T>, path: &Path) -> io::Result<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => {
            Err(io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display())))
        }
    }
}

/// Sorted; none when the folder is absent.
pub fn file_names(dir: &Path) -> io::Result<Vec<String>> {
    Ok(names_in(dir)?.unwrap_or_default())
}

/// Sorted, and without those that are not UTF-8. `None` when the folder is absent.
fn names_in(dir: &Path) -> io::Result<Option<Vec<String>>> {
    let list = || {
        let mut names = Vec::new();
        for entry in fs::read_dir(dir)? {
            names.extend(entry?.file_name().into_string());
        }
        names.sort();
        Ok(names)
    };
    absent_is_none(list(), dir)
}

#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
