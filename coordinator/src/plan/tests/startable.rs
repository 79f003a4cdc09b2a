//! What would not start is an error on the line that causes it.

use drover_proto::pb;
use drover_proto::pb::action::Kind;

use super::testbed::*;

/// One node, whose template has these lines beside its disk and NIC.
fn with_template(lines: &str) -> Testbed {
    let config = format!(
        "cores: 4\nsata0: nfs:base-9000-disk-0\nnet0: virtio=BC:24:11:00:00:01,bridge=vmbr0\n{lines}\n"
    );
    let mut bed = Testbed::new(1).with("pve1", pb::Guest { config, cores: 4, ..template("nfs") });
    let bridge =
        |name: &str, vnet| pb::Bridge { name: name.into(), mtu: 1500, vnet, ..Default::default() };
    bed.node("pve1").cpu_flags = "sse4_2 aes".into();
    let host = bed.node("pve1").host.as_mut().unwrap();
    (host.qemu_version, host.bridges) =
        ("9.2.0".into(), vec![bridge("vmbr0", false), bridge("vmbr1", true)]);
    bed
}

fn file(keys: &str) -> String {
    let networks = "networks: {vnet: {bridge: vmbr1, vlan: 5}, jumbo: {bridge: vmbr0, mtu: 9000}, trunk: {bridge: vmbr0, trunks: 5}, \
                    tagged: {bridge: vmbr0, vlan: 5, mtu: 9000, model: e1000}}";
    format!("{networks}\n{}", web(&format!("template: gold, {keys}")))
}

#[test]
fn each_cause_is_named_with_its_key_and_where_an_inherited_value_comes_from() {
    for (template, keys, path, words) in [
        ("vcpus: 4", "cores: 2", "groups.web.cores", "template 9000 has `vcpus: 4`"),
        ("vcpus: 5", "", "groups.web.template", "5 `vcpus`"),
        ("", "networks: [vnet]", "networks.vnet.bridge", "VNet vmbr1 is not VLAN-aware"),
        ("", "networks: [trunk]", "networks.trunk.bridge", "`trunks` cannot be used"),
        ("", "networks: [jumbo]", "networks.jumbo.bridge", "`mtu` of 9000"),
        (
            "net1: virtio=BC:24:11:00:00:02,bridge=vmbr0,mtu=9000",
            "",
            "groups.web.template",
            "`mtu` of 9000",
        ),
        ("hotplug: memory,cpu\nnuma: 1", "memory: 1300M", "groups.web.memory", "1300 MiB"),
        (
            "memory: 2048",
            "options: {hotplug: memory}",
            "groups.web.options.hotplug",
            "without NUMA",
        ),
        ("numa: 1\nnuma0: cpus=0-3,memory=512", "memory: 1G", "groups.web.memory", "adds up"),
        (
            "",
            "memory: 1G, options: {balloon: 2048}",
            "groups.web.options.balloon",
            "above the memory",
        ),
        ("hostpci0: 01:00,pcie=1", "machine: pc", "groups.web.machine", "not q35"),
        ("bios: ovmf", "cpu: kvm32", "groups.web.cpu", "32-bit"),
        ("cpu: custom-gone", "", "groups.web.template", "no CPU model `custom-gone`"),
        ("", "cpu: x86-64-v3", "groups.web.cpu", "`avx2`"),
        ("", "machine: pc-q35-10.0", "groups.web.machine", "QEMU is too old"),
        (
            "",
            "disk_options: {aio: native, cache: writeback}",
            "groups.web.disk_options.aio",
            "`aio: native`",
        ),
        (
            "",
            "disk_options: {mbps: 5, mbps_wr: 2}",
            "groups.web.disk_options.mbps_wr",
            "both `mbps` and `mbps_wr`",
        ),
        ("", "disk_options: {queues: 4}", "groups.web.disk_options.queues", "sata bus"),
        (
            "",
            "data_disks: [{name: d, size: 1, slot: sata0}]",
            "groups.web.data_disks[0].slot",
            "another drive",
        ),
        (
            "ide2: local:iso/gone.iso,media=cdrom",
            "",
            "groups.web.template",
            "the CD local:iso/gone.iso",
        ),
        ("", "options: {usb0: mapping=key}", "groups.web.options.usb0", "no USB mapping `key`"),
        ("", "options: {boot: order=virtio0}", "groups.web.options.boot", "boot from virtio0"),
    ] {
        let error = with_template(template).error(&file(keys));
        assert_eq!(error.path, path, "{error:?}");
        says(&error.message, words);
    }
}

#[test]
fn what_proxmox_does_start_passes() {
    for (template, keys) in [
        ("vcpus: 4", "cores: 2, sockets: 2"),
        ("hotplug: memory\nnuma: 1", "memory: 18G"),
        ("balloon: 4096", "memory: 1G"),
        ("", "networks: [tagged], machine: pc-q35-9.2+pve1"),
        ("ide2: local:iso/gone.iso,media=cdrom", "options: {ide2: 'none,media=cdrom'}"),
        ("", "cloud_init: {user: ops}, options: {boot: order=ide2;sata0}"),
        ("", "vga: memory=32"),
    ] {
        assert_eq!(with_template(template).plan(&file(keys)).warnings, [], "{keys}");
    }
    says(&with_template("").plan(&file("vga: serial0")).warning().message, "no console");
}

#[test]
fn an_existing_vm_is_judged_only_by_what_its_change_touches() {
    let mut bed = with_template("");
    bed.apply(&file("cores: 4"));
    bed.vm("web-1").config = "cores: 4\nvcpus: 4\nhugepages: 2\n".into();
    assert_eq!(bed.plan(&file("cores: 4, tags: a")).kinds(), [Kind::Change]);
    says(&bed.error(&file("cores: 2")).message, "VM 100 has `vcpus: 4`");
}

#[test]
fn a_node_that_could_not_start_it_is_passed_over() {
    let mut bed = Testbed::new(2);
    bed.node("pve1").host.as_mut().unwrap().kvm = false;
    assert_eq!(bed.plan(&cloud("count: 2")).nodes(), ["pve2", "pve2"]);
    assert_eq!(bed.plan(&cloud("count: 2, start: false")).nodes(), ["pve1", "pve2"]);
}
