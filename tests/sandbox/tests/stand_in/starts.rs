//! Configs that Proxmox stores and cannot start.

use std::fs;

use crate::bed::Bed;

/// Options, and the refusal that `qm showcmd` meets too.
#[rustfmt::skip]
const REFUSED_BY_PROXMOX: &[(&str, &str)] = &[
    ("--cores 33", "MAX 32 vcpus allowed per VM on this node"),
    ("--hotplug memory --memory 2048", "NUMA needs to be enabled for memory hotplug"),
    ("--hotplug memory --numa 1", "minimum memory must be 1024MB"),
    ("--hotplug memory --numa 1 --memory 2000", "memory size (2000) must be aligned to 512"),
    ("--hotplug memory --numa 1 --memory 17920", "memory size (17920) must be aligned to 1024"),
    ("--hotplug memory --numa 1 --memory 2048 --numa0 cpus=0,memory=2048", "custom NUMA topology"),
    ("--hugepages 2", "numa needs to be enabled to use hugepages"),
    ("--hugepages 1024 --numa 1", "Memory size 512 is not a multiple of the requested hugepages size 1024"),
    ("--hugepages 2 --numa 1 --sockets 2", "host NUMA node1 doesn't exist"),
    ("--numa 1 --numa0 cpus=0", "missing NUMA node0 memory value"),
    ("--numa 1 --numa0 cpus=0,memory=256", "must be equal to vm static memory"),
    ("--numa 1 --numa0 cpus=0,memory=512,hostnodes=0", "you need to define a policy for hostnode 0"),
    ("--machine pc-q35-12.0", "is too old to run machine type 'pc-q35-12.0+pve0', please upgrade node 'pve1'"),
    ("--machine pc-q35-9.2+pve2", "(max feature level for 9.2 is pve1) is too old"),
    ("--bios ovmf --cpu kvm32", "OVMF (UEFI) BIOS is not supported on 32-bit CPU types"),
    ("--hostpci0 01:00,pcie=1", "q35 machine model is not enabled"),
    ("--hostpci0 mapping=gpu", "PCI device mapping not found for 'gpu'"),
    ("--hostpci0 rombar=0", "Either 'host' or 'mapping' must be set."),
    ("--usb0 mapping=key", "USB device mapping not found for 'key'"),
    ("--usb5 spice", "using usb5 is only possible with"),
    ("--serial0 /dev/ttyUSB9", "no such serial device"),
    ("--net0 virtio,bridge=vmbr0,mtu=9000", "MTU '9000' is bigger than the bridge MTU '1500'"),
    ("--net0 virtio,bridge=vmbr0,mtu=500", "is smaller than the IP minimum MTU"),
    ("--net0 virtio,bridge=vmbr7", "bridge 'vmbr7' does not exist"),
];

/// Options that `qm showcmd` lets pass, and what the start then says.
#[rustfmt::skip]
const REFUSED_LATER: &[(&str, &str)] = &[
    ("--cores 2 --vcpus 4", "maxcpus (2) < smp_cpus (4)"),
    ("--numa 1 --numa0 cpus=0-1,memory=512", "CPU index (1) should be smaller than maxcpus (1)"),
    ("--machine pc-q35-8.3", "unsupported machine type"),
    ("--scsi0 local-lvm:1,aio=native,cache=writeback", "it requires cache.direct=on"),
    ("--scsi0 local-lvm:1,iops_max=5", "require corresponding bps/iops values"),
    ("--scsi0 local-lvm:1,mbps=9,mbps_max=5", "cannot be lower than bps/iops"),
    ("--watchdog ib700", "can't go on PCI bus"),
    ("--net0 e1000,bridge=vmbr7", "bridge 'vmbr7' does not exist"),
    ("--net0 virtio,bridge=vmbr0,trunks=5", "vlan aware feature need to be enabled to use trunks"),
    ("--ide2 local:cloudinit --cicustom user=local:snippets/gone.yaml", "does not exist"),
];

#[test]
fn showcmd_and_start_refuse_what_proxmox_does() {
    let bed = Bed::up("--nodes 1 --pve 9");
    for ((options, refusal), vmid) in REFUSED_BY_PROXMOX.iter().zip(100..) {
        bed.ok(&format!("qm create {vmid} {options}"));
        bed.run(&format!("qm showcmd {vmid}")).fails_with(refusal);
        bed.run(&format!("qm start {vmid}")).fails_with(refusal);
    }
    for ((options, refusal), vmid) in REFUSED_LATER.iter().zip(200..) {
        bed.ok(&format!("qm create {vmid} {options}"));
        bed.ok(&format!("qm showcmd {vmid}"));
        bed.run(&format!("qm start {vmid}")).fails_with(refusal);
    }
    assert_eq!(bed.read("logs/guests.log"), "");
    bed.ok(
        "qm create 300 --hotplug memory,cpu --numa 1 --memory 18432 --hugepages 2 --cores 4 --vcpus 2 \
         --machine pc-q35-10.0+pve1,viommu=intel --hostpci0 01:00,pcie=1 --vga serial0 \
         --scsi0 local-lvm:1,aio=native,iops=5,iops_max=9 --net0 virtio,bridge=vmbr0,mtu=1,tag=5",
    );
    bed.ok("qm start 300");
}

#[test]
fn a_start_follows_the_nodes_files() {
    let bed = Bed::up("--nodes 1");
    let write =
        |path: &str, text: &str| fs::write(bed.path(&format!("pve1/{path}")), text).unwrap();
    let (models, iso) = ("etc/pve/virtual-guest/cpu-models.conf", "var/lib/vz/template/iso/a.iso");
    write(models, "cpu-model: x\n");
    write(iso, "iso");
    bed.ok("qm create 100 --cpu custom-x --cdrom local:iso/a.iso --machine pc-q35-9.0 \
         --net0 virtio,bridge=vmbr1,tag=5,mtu=9000");
    write(models, "");
    fs::remove_file(bed.path(&format!("pve1/{iso}"))).unwrap();
    write("etc/qemu-version", "8.1.5\n");
    assert!(bed.ok("kvm --version").starts_with("QEMU emulator version 8.1.5 ("));
    let storages = bed.read("pve1/etc/pve/storage.cfg");
    write("etc/pve/storage.cfg", &storages.replace("content iso,", "content "));
    let sdn =
        r#"{"vnets":{"ids":{"vmbr1":{"zone":"z"}}},"zones":{"ids":{"z":{"nodes":{"pve9":1}}}}}"#;
    write("etc/pve/sdn/.running-config", sdn);

    for (refusal, file, remedy) in [
        ("storage 'local' does not support content-type 'iso'", "etc/pve/storage.cfg", &*storages),
        ("volume 'local:iso/a.iso' does not exist", iso, "iso"),
        ("Installed QEMU version '8.1.5' is too old", "etc/qemu-version", ""),
        ("Custom cputype 'x' not found", models, "cpu-model: x\n"),
        ("bigger than the bridge MTU '1500'", "sys/class/net/vmbr1/mtu", "9000\n"),
        ("not allowed on this node", "etc/pve/sdn/.running-config", &sdn.replace("pve9", "pve1")),
        ("vm vlans are not allowed on vnet", "sys/class/net/vmbr1/bridge/vlan_filtering", "1\n"),
    ] {
        bed.run("qm start 100").fails_with(refusal);
        write(file, remedy);
    }
    bed.ok("qm start 100");
    bed.run("qm set 100 --net1 virtio,bridge=vmbr0,mtu=9000")
        .fails_with("hotplug problem - netdev net1");
    bed.assert_config(&["[PENDING]\nnet1: "], &[]);
}
