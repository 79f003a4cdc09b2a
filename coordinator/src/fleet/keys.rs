//! The keys that each map of a fleet file takes.

#[rustfmt::skip]
pub const TOP: &[&str] = &[
    "version", "fleet", "cluster", "vmids", "base_vmids", "vars", "images", "networks", "defaults",
    "groups", "$schema",
];

/// Top-level keys that begin so are skipped; they hold anchors.
pub const EXTENSION: &str = "x-";

/// What one VM may have differently from its group.
#[rustfmt::skip]
pub const VM: &[&str] = &[
    "name", "vmid", "image", "template", "clone", "cores", "sockets", "cpu", "memory", "bios",
    "machine", "disk", "storage", "disk_options", "data_disks", "networks", "pci", "nodes",
    "cloud_init", "start", "onboot", "tags", "pool", "description", "ha", "ready", "protect",
    "stop_timeout", "options", "replace_on", "rollout", "adopted",
];
pub const GROUP_ONLY: &[&str] = &["count", "cluster", "spread", "apart_from", "after", "overrides"];
pub const OVERRIDE_ONLY: &[&str] = &["node", "ip", "mac"];

pub const IMAGE: &[&str] = &["url", "file", "volume", "checksum"];
#[rustfmt::skip]
pub const NETWORK: &[&str] = &[
    "bridge", "vlan", "mtu", "firewall", "subnet", "gateway", "range", "subnet6", "gateway6",
    "range6", "exclude", "dns", "search",
];
pub const DISK_OPTIONS: &[&str] = &["discard", "ssd", "iothread", "backup"];
pub const DATA_DISK: &[&str] = &["name", "size", "storage", "keep"];
pub const PCI: &[&str] = &["mapping", "mdev"];
#[rustfmt::skip]
pub const CLOUD_INIT: &[&str] = &[
    "user", "password", "ssh_keys", "packages", "upgrade", "user_data", "storage", "mode", "render",
];
pub const READY: &[&str] = &["started", "agent", "cloud-init", "tcp", "http", "timeout"];
pub const ROLLOUT: &[&str] = &["canary", "max_unavailable"];
pub const REFERENCE: &[&str] = &["env", "file"];
