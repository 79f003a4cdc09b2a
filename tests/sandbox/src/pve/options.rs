//! The options of a VM's config, as `qm create` and `qm set` take them.

use super::cpu;
use super::formats::{
    self as format, CONFIG_ID, DNS_NAME, SIZE, STORAGE, URL_ENCODED, VOLUME, made_of,
};
use super::schema::Kind::{
    self, Alias, Bool, Format, Int, Judged, List, Number, OneOf, Password, Pattern, Props, Since9,
    Text,
};
use super::schema::{self, Field, Shape, TEXT, at_least};

const POSITIVE: Kind = Number(0.0, f64::MAX);
const INTEGER: Kind = at_least(i64::MIN);
const NUMBER: Kind = Number(f64::MIN, f64::MAX);

/// A property string, with no required field or with one.
macro_rules! props {
    ($head:literal needs $needed:literal, $fields:expr) => {
        Props(&Shape { head: $head, fields: &[$fields], needs: &[("", $needed)] })
    };
    ($head:literal, $($fields:expr),+) => {
        Props(&Shape { head: $head, fields: &[$($fields),+], needs: &[] })
    };
}

/// A drive: the common fields and those of its bus.
macro_rules! drive {
    ($($fields:expr),+) => {
        Props(&Shape { head: "file", fields: &[SOURCE, $($fields),+], needs: &[("", "file")] })
    };
}

#[rustfmt::skip]
const SINGLE: &[Field] = &[
    ("acpi", Bool),
    ("affinity", Format(format::is_ranges, "unable to parse cpuset option")),
    ("agent", props!("enabled", &[("enabled", Bool), ("fstrim_cloned_disks", Bool),
        ("freeze-fs-on-backup", Bool), ("freeze-fs", Since9(&Bool)), ("guest-fsfreeze", Since9(&Bool)),
        ("type", OneOf("virtio isa"))])),
    ("allow-ksm", Since9(&Bool)),
    ("amd-sev", props!("type", &[("type", OneOf("std es snp")), ("no-debug", Bool),
        ("no-key-sharing", Bool), ("allow-smt", Bool), ("kernel-hashes", Bool)])),
    ("arch", OneOf("x86_64 aarch64")),
    ("args", TEXT),
    ("audio0", props!("" needs "device", &[("device", OneOf("ich9-intel-hda intel-hda AC97")),
        ("driver", OneOf("spice none"))])),
    ("autostart", Bool),
    ("balloon", at_least(0)),
    ("bios", OneOf("seabios ovmf")),
    ("boot", props!("legacy", &[
        ("legacy", Pattern(|text| text.len() <= 4 && text.chars().all(|c| "acdn".contains(c)))),
        ("order", List(is_boot_device, "invalid boot device '{}'"))])),
    ("bootdisk", Pattern(is_disk)),
    ("cdrom", IDE),
    ("cicustom", props!("", &[("meta", VOLUME), ("network", VOLUME), ("user", VOLUME), ("vendor", VOLUME)])),
    ("cipassword", Password),
    ("citype", OneOf("configdrive2 nocloud opennebula")),
    ("ciupgrade", Bool),
    ("ciuser", TEXT),
    ("cores", at_least(1)),
    ("cpu", Judged(&Shape { head: "cputype", needs: &[], fields: &[&[("cputype", TEXT), ("reported-model", TEXT),
        ("flags", Pattern(cpu::is_flags)), ("hidden", Bool), ("level", Since9(&Int(0, 0xffff_ffff))),
        ("hv-vendor-id", Pattern(|text| text.len() <= 12 && made_of(text, ""))),
        ("phys-bits", Format(|text| text == "host" || text.parse().is_ok_and(|bits: u8| (8..=64).contains(&bits)),
            "value must be an integer between 8 and 64 or 'host'")),
        ("guest-phys-bits", Int(32, 64))]] }, cpu::check)),
    ("cpulimit", Number(0.0, 128.0)),
    ("cpuunits", Int(1, 262_144)),
    ("description", Text(8192)),
    ("freeze", Bool),
    ("hookscript", VOLUME),
    ("hotplug", List(|item| "0 1 network disk cpu memory usb cloudinit".split(' ').any(|known| known == item),
        "invalid hotplug feature '{}'")),
    ("hugepages", OneOf("any 2 1024")),
    ("intel-tdx", Since9(&props!("type", &[("type", OneOf("tdx")), ("attestation", Bool),
        ("vsock-cid", at_least(2)), ("vsock-port", at_least(0))]))),
    ("ivshmem", props!("" needs "size", &[("size", at_least(1)), ("name", Pattern(|text| made_of(text, "-")))])),
    ("keephugepages", Bool),
    ("keyboard", OneOf("de de-ch da en-gb en-us es fi fr fr-be fr-ca fr-ch hu is it ja lt mk nl no pl pt pt-br sv sl tr")),
    ("kvm", Bool),
    ("localtime", Bool),
    ("lock", OneOf("backup clone create migrate rollback snapshot snapshot-delete suspending suspended")),
    ("machine", props!("type", &[("type", Pattern(format::is_machine)), ("viommu", OneOf("intel virtio")),
        ("aw-bits", Since9(&Number(32.0, 64.0))), ("enable-s3", Bool), ("enable-s4", Bool)])),
    ("memory", props!("current", &[("current", at_least(16))])),
    ("migrate_downtime", POSITIVE),
    ("migrate_speed", at_least(0)),
    ("name", DNS_NAME),
    ("nameserver", List(|item| format::is_ipv6(item) || format::is_dns_name(item),
        "value does not look like a valid address: {}")),
    ("numa", Bool),
    ("onboot", Bool),
    ("ostype", OneOf("other wxp w2k w2k3 w2k8 wvista win7 win8 win10 win11 l24 l26 solaris")),
    ("protection", Bool),
    ("reboot", Bool),
    ("rng0", props!("source" needs "source", &[("source", OneOf("/dev/urandom /dev/random /dev/hwrng")),
        ("max_bytes", at_least(0)), ("period", at_least(0))])),
    ("scsihw", OneOf("lsi lsi53c810 virtio-scsi-pci virtio-scsi-single megasas pvscsi")),
    ("searchdomain", TEXT),
    ("shares", Int(0, 50_000)),
    ("smbios1", props!("", &[("uuid", Pattern(format::is_uuid)), ("base64", Bool), ("family", BASE64),
        ("manufacturer", BASE64), ("product", BASE64), ("serial", BASE64), ("sku", BASE64), ("version", BASE64)])),
    ("smp", at_least(1)),
    ("sockets", at_least(1)),
    ("spice_enhancements", props!("", &[("foldersharing", Bool), ("videostreaming", OneOf("off all filter"))])),
    ("sshkeys", TEXT),
    ("startdate", Pattern(|text| text == "now" || text.split(['-', 'T', ':']).all(crate::units::is_digits))),
    ("startup", Format(format::is_startup, "unable to parse startup options")),
    ("tablet", Bool),
    ("tags", List(format::is_tag, "invalid characters in tag")),
    ("tdf", Bool),
    ("template", Bool),
    ("vcpus", at_least(1)),
    ("vga", props!("type", &[("memory", Int(4, 512)), ("clipboard", OneOf("vnc")), ("type",
        OneOf("cirrus qxl qxl2 qxl3 qxl4 none serial0 serial1 serial2 serial3 std virtio virtio-gl vmware"))])),
    ("vmgenid", Pattern(|text| matches!(text, "0" | "1") || format::is_uuid(text))),
    ("vmstatestorage", STORAGE),
    ("watchdog", props!("model", &[("model", OneOf("i6300esb ib700")),
        ("action", OneOf("reset shutdown poweroff pause debug none"))])),
];

/// Options that are numbered from 0, and how many there are of each.
#[rustfmt::skip]
const NUMBERED: &[(&str, u32, Kind)] = &[
    ("efidisk", 1, drive!(&[FORMAT, ("efitype", OneOf("2m 4m")), ("pre-enrolled-keys", Bool),
        ("ms-cert", OneOf("2011 2023 2023w 2023k"))])),
    ("hostpci", 16, props!("host", &[("host", Pattern(format::is_pci_addresses)), ("mapping", CONFIG_ID),
        ("mdev", Pattern(|text| !text.contains(['/', '.', ':']))), ("pcie", Bool), ("rombar", Bool),
        ("romfile", Pattern(|text| !text.contains(';'))), ("x-vga", Bool), ("legacy-igd", Bool),
        ("vendor-id", PCI_ID), ("device-id", PCI_ID), ("sub-vendor-id", PCI_ID), ("sub-device-id", PCI_ID),
        ("driver", Since9(&OneOf("vfio keep")))])),
    ("ide", 4, IDE),
    ("ipconfig", 32, Props(&Shape { head: "", needs: &[("gw", "ip"), ("gw6", "ip6")], fields: &[&[
        ("ip", Format(format::is_ipv4_config, "value does not look like a valid ipv4 network configuration")),
        ("ip6", Format(format::is_ipv6_config, "value does not look like a valid ipv6 network configuration")),
        ("gw", Format(format::is_ipv4, "value does not look like a valid IPv4 address")),
        ("gw6", Format(format::is_ipv6, "value does not look like a valid IPv6 address"))]] })),
    ("net", 32, Props(&Shape { head: "model", needs: &[("", "model")], fields: &[&[
        ("model", OneOf(format::NIC_MODELS)),
        ("macaddr", Format(format::is_unicast_mac, "value does not look like a valid unicast MAC address")),
        ("bridge", Format(format::is_bridge, "invalid bridge ID '{}'")), ("firewall", Bool), ("link_down", Bool),
        ("mtu", Int(1, 65_520)), ("queues", Int(0, 64)), ("rate", POSITIVE), ("tag", Int(1, 4094)),
        ("trunks", Pattern(format::is_range_list)), ("host-tunnel", Since9(&Bool))]] })),
    ("numa", 8, props!("" needs "cpus", &[("cpus", Pattern(format::is_ranges)), ("hostnodes", Pattern(format::is_ranges)),
        ("memory", POSITIVE), ("policy", OneOf("preferred bind interleave"))])),
    ("parallel", 3, Pattern(|text| text.starts_with("/dev/parport") || text.starts_with("/dev/usb/lp"))),
    ("sata", 6, drive!(DISK, &[SSD, WWN])),
    ("scsi", 31, drive!(DISK, &[SSD, WWN, ("iothread", Bool), ("ro", Bool), ("queues", at_least(2)),
        ("scsiblock", Bool), ("product", Pattern(|text| text.len() <= 16 && made_of(text, "-_ \t"))),
        ("vendor", Pattern(|text| text.len() <= 8 && made_of(text, "-_ \t")))])),
    ("serial", 4, Pattern(|text| text == "socket" || text.starts_with("/dev/"))),
    ("tpmstate", 1, drive!(&[("version", OneOf("v1.2 v2.0"))])),
    ("unused", 256, props!("file", &[("file", VOLUME)])),
    ("usb", 14, props!("host", &[("host", TEXT), ("mapping", CONFIG_ID), ("usb3", Bool)])),
    ("virtio", 16, drive!(DISK, &[("iothread", Bool), ("ro", Bool)])),
    ("virtiofs", 10, props!("dirid", &[("dirid", CONFIG_ID), ("cache", OneOf("auto always metadata never")),
        ("direct-io", Bool), ("expose-acl", Bool), ("expose-xattr", Bool)])),
];

const BASE64: Kind = Pattern(format::is_base64);
const PCI_ID: Kind = Pattern(|text| format::is_hex_number(text, 4));
const IDE: Kind = drive!(DISK, &[SSD, WWN, ("model", URL_ENCODED)]);
const FORMAT: Field = ("format", OneOf("raw cow qcow qed qcow2 vmdk cloop"));
const SSD: Field = ("ssd", Bool);
const WWN: Field = ("wwn", Pattern(|text| format::is_hex_number(text, 16)));

#[rustfmt::skip]
const SOURCE: &[Field] = &[
    ("file", Format(|text| matches!(text, "none" | "cdrom") || format::is_volume_or_path(text),
        "unable to parse volume ID '{}'")),
    ("import-from", Format(format::is_volume_or_path, "unable to parse volume ID '{}'")),
    ("size", SIZE),
];

#[rustfmt::skip]
const DISK: &[Field] = &[
    FORMAT, ("aio", OneOf("native threads io_uring")), ("backup", Bool),
    ("cache", OneOf("none writethrough writeback unsafe directsync")), ("detect_zeroes", Bool),
    ("discard", OneOf("ignore on")), ("media", OneOf("cdrom disk")), ("replicate", Bool),
    ("rerror", OneOf("ignore report stop")), ("werror", OneOf("enospc ignore report stop")),
    ("serial", Format(|text| text.len() <= 60 && made_of(text, "-%_.!~*'()"), "invalid urlencoded string: {}")),
    ("shared", Bool), ("snapshot", Bool),
    ("bps_rd_length", Alias("bps_rd_max_length")), ("bps_wr_length", Alias("bps_wr_max_length")),
    ("iops_rd_length", Alias("iops_rd_max_length")), ("iops_wr_length", Alias("iops_wr_max_length")),
    ("bps", INTEGER), ("bps_rd", INTEGER), ("bps_wr", INTEGER),
    ("bps_max_length", at_least(1)), ("bps_rd_max_length", at_least(1)), ("bps_wr_max_length", at_least(1)),
    ("iops", INTEGER), ("iops_rd", INTEGER), ("iops_wr", INTEGER),
    ("iops_max", INTEGER), ("iops_rd_max", INTEGER), ("iops_wr_max", INTEGER),
    ("iops_max_length", at_least(1)), ("iops_rd_max_length", at_least(1)), ("iops_wr_max_length", at_least(1)),
    ("mbps", NUMBER), ("mbps_rd", NUMBER), ("mbps_wr", NUMBER),
    ("mbps_max", NUMBER), ("mbps_rd_max", NUMBER), ("mbps_wr_max", NUMBER),
];

pub fn kind(key: &str) -> Option<Kind> {
    let numbered = schema::indexed(key).and_then(|(family, index)| {
        NUMBERED.iter().find(|(name, count, _)| *name == family && index < *count)
    });
    numbered.map(|(_, _, kind)| *kind).or_else(|| schema::lookup(&[SINGLE], key))
}

pub fn names() -> impl Iterator<Item = String> {
    let numbered =
        NUMBERED.iter().flat_map(|(name, count, _)| (0..*count).map(move |n| format!("{name}{n}")));
    SINGLE.iter().map(|(name, _)| (*name).to_owned()).chain(numbered)
}

/// `scsi` for `scsi3`; empty for an option that is not numbered.
pub fn family(key: &str) -> &str {
    let known = |(family, index): &(&str, u32)| {
        NUMBERED.iter().any(|(name, count, _)| name == family && index < count)
    };
    schema::indexed(key).filter(known).map_or("", |(family, _)| family)
}

/// A drive on a bus.
pub fn is_disk(key: &str) -> bool {
    matches!(family(key), "ide" | "sata" | "scsi" | "virtio")
}

pub fn is_drive(key: &str) -> bool {
    matches!(family(key), "ide" | "sata" | "scsi" | "virtio" | "efidisk" | "tpmstate")
}

pub fn is_unused(key: &str) -> bool {
    family(key) == "unused"
}

pub fn is_cloudinit(key: &str) -> bool {
    key.starts_with("ci")
        || family(key) == "ipconfig"
        || matches!(key, "nameserver" | "searchdomain" | "sshkeys")
}

fn is_boot_device(key: &str) -> bool {
    is_disk(key) || matches!(family(key), "net" | "usb" | "hostpci")
}
