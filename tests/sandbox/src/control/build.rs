//! Making a sandbox's files.

use std::fs;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail};

use super::shape::Shape;
use crate::files::{self, link, make_dir};
use crate::layout::{SETTINGS_FILE, Sandbox};
use crate::node::Node;
use crate::pve::image;
use crate::pve::storage::Storage;

const STORAGE_CFG: &str = "\
dir: local
\tpath /var/lib/vz
\tcontent iso,vztmpl,backup,snippets,import,images

lvmthin: local-lvm
\tthinpool data
\tvgname pve
\tcontent rootdir,images

zfspool: local-zfs
\tpool rpool/data
\tcontent rootdir,images
\tsparse 1

lvm: thick
\tvgname thick
\tcontent rootdir,images

nfs: nfs
\texport /export/pve
\tpath /mnt/pve/nfs
\tserver 127.0.0.1
\tcontent images,iso,snippets
";

const CLUSTER_FILES: [(&str, &str); 6] = [
    ("storage.cfg", STORAGE_CFG),
    ("datacenter.cfg", "keyboard: en-us\n"),
    ("user.cfg", "user:root@pam:1:0::::::\n"),
    ("ha/resources.cfg", ""),
    ("mapping/pci.cfg", ""),
    ("replication.cfg", ""),
];

/// What each node's `/etc/pve` links to in the cluster's.
const COMMON_ENTRIES: &str = ".rrd .version .vmlist datacenter.cfg firewall ha mapping nodes priv \
    replication.cfg sdn storage.cfg user.cfg virtual-guest";

const COMMON_DIRS: &str = "firewall ha mapping priv/lock sdn virtual-guest";

const NODE_DIRS: &str = "dev etc/drover etc/pve proc sys/class/net/lo tmp usr/bin usr/libexec usr/sbin usr/share/perl5/PVE/CLI \
    var/lib/pve-manager var/lock/pve-manager var/lock/qemu-server var/log/pve/replicate var/run/qemu-server \
    sys/devices/system/node/node0 sys/kernel/mm/hugepages/hugepages-2048kB sys/kernel/mm/hugepages/hugepages-1048576kB";

const PERL_MODULES: [(&str, &str); 4] = [
    ("CLI/qm.pm", include_str!("../../perl/PVE/CLI/qm.pm")),
    ("CLI/pvesm.pm", include_str!("../../perl/PVE/CLI/pvesm.pm")),
    ("Cluster.pm", include_str!("../../perl/PVE/Cluster.pm")),
    ("Storage.pm", include_str!("../../perl/PVE/Storage.pm")),
];

pub fn open_or_create(dir: &Path, shape: &Shape) -> Result<Rc<Sandbox>> {
    let settings = shape.settings()?;
    if dir.join(SETTINGS_FILE).exists() {
        let sandbox = Sandbox::open(dir)?;
        if !shape.is_default() && settings != sandbox.settings {
            bail!(
                "{} was made with other options; leave them out, or use a new directory",
                dir.display()
            );
        }
        return Ok(Rc::new(sandbox));
    }
    if fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some()) {
        bail!("{} is not empty and is not a sandbox; use a new or empty directory", dir.display());
    }
    if std::path::absolute(dir)?.to_str().is_none_or(|path| path.contains([':', ','])) {
        bail!(
            "{} cannot go in PATH or a qm option; use a UTF-8 path with no colon or comma",
            dir.display()
        );
    }
    image::run(&mut image::qemu_img("--version"))?;
    make_dir(dir)?;
    let sandbox = Rc::new(Sandbox { dir: dir.canonicalize()?, settings });
    for folder in ["logs", "run/processes", "faults/arrived", "faults/traps"] {
        make_dir(&sandbox.dir.join(folder))?;
    }
    Node::all(&sandbox).iter().try_for_each(make_node)?;
    if let Some(id) = &sandbox.settings.coordinator_on {
        let same_path =
            Node::find(&sandbox, id)?.path(&sandbox.dir.strip_prefix("/")?.to_string_lossy());
        make_dir(&same_path)?;
        std::os::unix::fs::symlink(sandbox.dir.join("coordinator"), same_path.join("coordinator"))?;
    }
    files::replace(
        &sandbox.dir.join(SETTINGS_FILE),
        serde_json::to_string_pretty(&sandbox.settings)?,
    )?;
    Ok(sandbox)
}

fn make_node(node: &Node) -> Result<()> {
    let own = format!("nodes/{}", node.spec.name);
    let guests = ["qemu-server", "lxc"].map(|folder| format!("{own}/{folder}"));
    for folder in COMMON_DIRS.split(' ').chain(guests.iter().map(String::as_str)) {
        make_dir(&node.common("pve").join(folder))?;
    }
    make_dir(&node.common("guest-agents"))?;
    make_dir(&node.sandbox.dir.join("faults/nodes").join(&node.spec.id))?;
    for (name, content) in CLUSTER_FILES {
        fs::write(node.common("pve").join(name), content)?;
    }

    let bridges = node.spec.bridges.iter().map(|bridge| format!("sys/class/net/{bridge}/bridge"));
    let task_logs = (0..16).map(|digit| format!("var/log/pve/tasks/{digit:X}"));
    for folder in NODE_DIRS.split(' ').map(str::to_owned).chain(bridges).chain(task_logs) {
        make_dir(&node.path(&folder))?;
    }
    fs::write(node.path("dev/kvm"), "")?;
    for bridge in &node.spec.bridges {
        for (name, value) in [("mtu", "1500\n"), ("bridge/vlan_filtering", "0\n")] {
            fs::write(node.path(&format!("sys/class/net/{bridge}/{name}")), value)?;
        }
    }
    let etc = node.path("etc/pve");
    for name in COMMON_ENTRIES.split(' ') {
        link(node.common("pve").join(name), &etc.join(name))?;
    }
    link(&own, &etc.join("local"))?;
    for folder in ["qemu-server", "lxc"] {
        link(format!("{own}/{folder}"), &etc.join(folder))?;
    }
    link("var/run", &node.path("run"))?;
    fs::write(node.path("etc/hostname"), format!("{}\n", node.spec.name))?;
    fs::write(node.path("proc/cpuinfo"), super::cpu::info(&node.spec))?;
    for (name, source) in PERL_MODULES {
        fs::write(node.path("usr/share/perl5/PVE").join(name), source)?;
    }
    let agent_config = &node.sandbox.settings.agent_config;
    if !agent_config.is_empty() {
        fs::write(node.path("etc/drover/agent.toml"), agent_config.join("\n") + "\n")?;
    }
    Storage::all(node).iter().try_for_each(Storage::mount)
}

/// Points the node's programs at this binary, which may have moved since the last start.
pub fn link_programs(node: &Node) -> Result<()> {
    let binary = std::env::current_exe()?;
    crate::PROGRAMS.iter().try_for_each(|(program, _)| link(&binary, &node.path(program)))
}

pub fn empty(dir: &Path) -> Result<()> {
    fs::remove_dir_all(dir).with_context(|| format!("cannot empty {}", dir.display()))?;
    make_dir(dir)
}
