//! Made-up nodes, and fleet files to fill them with.

use std::fmt::Write;

use drover::store::GuestRecord;
use drover_proto::{NodeId, Size, Version, pb};

pub const STORAGE: &str = "local-lvm";

/// Node `index` of an estate whose clusters have `cluster_size` nodes.
pub fn node_id(index: u32, cluster_size: u32) -> anyhow::Result<NodeId> {
    let cluster = format!("c{}", index / cluster_size).parse()?;
    Ok(NodeId { cluster, name: format!("pve{index}").parse()? })
}

/// An empty node. They come in three sizes.
pub fn inventory(index: u32) -> pb::Inventory {
    let storage = |id: &str, kind: &str, content: &[&str]| pb::Storage {
        id: id.into(),
        r#type: kind.into(),
        content: content.iter().map(|content| (*content).into()).collect(),
        total_bytes: 8 * Size::TIB.0,
        thin: true,
        linked_clones: true,
        file_based: kind == "dir",
        ..Default::default()
    };
    pb::Inventory {
        pve_version: "8.4.1".into(),
        cores: 64,
        memory_bytes: Size::from_gib(256 + 128 * u64::from(index % 3)).0,
        quorate: true,
        storages: vec![
            storage("local", "dir", &["iso", "snippets"]),
            storage(STORAGE, "lvmthin", &["images"]),
        ],
        bridges: vec!["vmbr0".into()],
        first_vmid: 100,
        last_vmid: 999_999,
        agent_version: Version::own().to_string(),
        host: Some(pb::Host {
            qemu_version: "9.2.0".into(),
            kvm: true,
            bridges: vec![pb::Bridge { name: "vmbr0".into(), mtu: 1500, ..Default::default() }],
            ..Default::default()
        }),
        ..Default::default()
    }
}

/// What an agent sends of a VM's config.
pub fn config(vmid: u32) -> String {
    format!(
        "boot: order=scsi0\nciuser: ops\ncores: 2\ncpu: x86-64-v2-AES\nipconfig0: gw=10.0.0.1,ip=10.0.0.2/16\nmemory: 2048\n\
         net0: virtio=BC:24:11:00:00:01,bridge=vmbr0\nostype: l26\nscsi0: {STORAGE}:vm-{vmid}-disk-0,discard=on,iothread=1,size=20G\n\
         scsi1: {STORAGE}:vm-{vmid}-cloudinit,media=cdrom\nscsihw: virtio-scsi-single\nserial0: socket\n\
         smbios1: uuid=00000000-0000-4000-8000-000000000000\n"
    )
}

/// A VM of the fleet below, as its node describes it.
pub fn running_guest(record: &GuestRecord) -> pb::Guest {
    let (vmid, name) = (record.vmid.get(), record.name.to_string());
    let disk = pb::Disk {
        key: "scsi0".into(),
        volume: format!("{STORAGE}:vm-{vmid}-disk-0"),
        storage: STORAGE.into(),
        bytes: 20 * Size::GIB.0,
        format: "raw".into(),
        ..Default::default()
    };
    pb::Guest {
        vmid,
        node: record.node().to_owned(),
        running: true,
        memory_mib: record.promise.memory.mib(),
        cores: record.promise.vcpus,
        mark: Some(pb::Mark {
            uid: record.uid.to_string(),
            fleet: "big".into(),
            name: name.clone(),
        }),
        name,
        volumes: vec![disk.volume.clone()],
        disks: vec![disk],
        bridges: vec!["vmbr0".into()],
        mobility: Some(pb::Mobility::default()),
        config: config(vmid),
        ..Default::default()
    }
}

pub struct Fleet {
    pub vms: u32,
    pub groups: u32,
    /// How many different sizes of VM the groups have between them.
    pub sizes: u32,
    pub clusters: u32,
}

impl Fleet {
    /// Every VM has a static address and a cloud-init snippet, and every fifth group starts after another.
    pub fn text(&self) -> String {
        let mut text = format!(
            "version: 1\nfleet: big\nbase_vmids: 900000-999999\n\
             networks:\n  lan: {{ bridge: vmbr0, subnet: 10.0.0.0/16, gateway: 10.0.0.1, range: 10.0.1.0-10.0.255.0 }}\n\
             defaults:\n  image: ./disk.qcow2\n  storage: {STORAGE}\n  disk: 20G\n  networks: [lan]\n  \
             cloud_init: {{ user: ops, packages: [qemu-guest-agent] }}\ngroups:\n"
        );
        let groups = self.groups.clamp(1, self.vms);
        for group in 0..groups {
            let count = self.vms / groups + u32::from(group < self.vms % groups);
            let (cluster, size) = (group % self.clusters, group % self.sizes);
            let (cores, memory) = (1 << (size % 3), 1024 + size * 6144 / self.sizes);
            let after =
                if group % 5 == 4 { format!(", after: [g{}]", group - 1) } else { String::new() };
            _ = writeln!(
                text,
                "  g{group}: {{ cluster: c{cluster}, count: {count}, cores: {cores}, memory: {memory}M{after} }}"
            );
        }
        text
    }
}
