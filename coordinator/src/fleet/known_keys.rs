//! The keys that each map of a fleet file takes, for both the parser and the JSON Schema.
//! Those of a group and an override come from the table in `drover_proto::vm_settings`.

use std::sync::LazyLock;

use drover_proto::vm_settings::Shape::{
    self, Either, Flag, List, Map, MapOf, Number, Size, Text, Words,
};
use drover_proto::vm_settings::{Key, Level};

use super::limits;

/// A key's name, help and shape.
pub type MapKey = (&'static str, &'static str, Shape);

pub fn names(keys: &[MapKey]) -> impl Iterator<Item = &'static str> + Clone {
    keys.iter().map(|(name, ..)| *name)
}

pub fn has(keys: &[MapKey], name: &str) -> bool {
    names(keys).any(|key| key == name)
}

/// Top-level keys that begin so are skipped; they hold anchors.
pub const EXTENSION: &str = "x-";

const SECRET: Shape = Either(&Text, &Map("reference"));

pub static GROUP: LazyLock<Vec<MapKey>> = LazyLock::new(|| settings(Level::Group));
pub static OVERRIDE: LazyLock<Vec<MapKey>> = LazyLock::new(|| settings(Level::Override));

fn settings(level: Level) -> Vec<MapKey> {
    let settings = Key::ALL.iter().map(|key| key.setting());
    let here = settings.filter(|it| it.level == level || it.level == Level::Anywhere);
    here.map(|it| (it.name, it.help, it.shape)).collect()
}

pub const TOP: &[MapKey] = &[
    ("version", "The format's version", Number(1, 1)),
    ("fleet", "The fleet's name", Text),
    ("cluster", "Needed only when several clusters have joined", Text),
    ("vmids", "The range that VMs take their VMIDs from, as in 700-799", Text),
    ("base_vmids", "The range for base templates and replicas", Text),
    ("params", "Defaults for ${NAME}, which --set replaces", MapOf(&Text)),
    ("vars", "Values for {{vars.NAME}} in user data", MapOf(&SECRET)),
    ("images", "Disk images, by a name of your choice", MapOf(&Either(&Text, &Map("image")))),
    ("networks", "Networks, by a name of your choice", MapOf(&Map("network"))),
    ("defaults", "Group keys that every group inherits", Map("group")),
    ("groups", "Groups of like VMs, by name", MapOf(&Map("group"))),
    ("$schema", "For editors; drover ignores it", Text),
];

pub const IMAGE: &[MapKey] = &[
    ("url", "Downloaded once by the coordinator", Text),
    ("file", "A path relative to the fleet file; uploaded once", Text),
    ("volume", "A file already on a node, as in local:iso/x.img", Text),
    ("checksum", "sha256:HEX, sha512:HEX or the URL of a checksum list", Text),
];

pub const NETWORK: &[MapKey] = &[
    ("bridge", "A bridge or VNet", Text),
    ("vlan", "The VLAN tag", Number(1, 4094)),
    ("mtu", "The MTU; 1 takes the bridge's", Number(1, 65_520)),
    ("firewall", "Use Proxmox's firewall", Flag),
    ("subnet", "As in 192.0.2.0/24; without one, DHCP", Text),
    ("gateway", "The router in subnet", Text),
    ("range", "Addresses to give out, as FIRST-LAST", Text),
    ("subnet6", "An IPv6 subnet beside the IPv4 one", Text),
    ("gateway6", "The router for subnet6", Text),
    ("range6", "Addresses of subnet6 to give out", Text),
    ("exclude", "Addresses, ranges and subnets never to give out", List(&Text)),
    ("dns", "Name servers", List(&Text)),
    ("search", "Search domains", List(&Text)),
];

pub const DISK_OPTIONS: &[MapKey] = &[
    ("discard", "Pass the guest's TRIM on to the storage", Flag),
    ("ssd", "Show the disk as solid-state", Flag),
    ("iothread", "Give the disk an I/O thread of its own", Flag),
    ("backup", "Include the disk in backups", Flag),
];

pub const DATA_DISK: &[MapKey] = &[
    ("name", "The disk's serial, up to 20 characters", Text),
    ("size", "As in 100G; a bare number is GiB", Size),
    ("storage", "Where it lives; by default with the boot disk", Text),
    ("keep", "Erasing it needs --allow delete-data", Flag),
];

pub const PCI: &[MapKey] = &[
    ("mapping", "A Proxmox resource mapping", Text),
    ("mdev", "The type of mediated device", Text),
];

pub const CLOUD_INIT: &[MapKey] = &[
    ("user", "The user to create", Text),
    ("password", "That user's password, or its hash", SECRET),
    ("ssh_keys", "Public keys, or files of them", List(&SECRET)),
    ("packages", "Installed at first boot", List(&Text)),
    ("upgrade", "Upgrade all packages at first boot", Flag),
    ("user_data", "A cloud-config or script, or a file with one", SECRET),
    ("storage", "Where snippets go", Text),
    ("mode", "Add to Proxmox's user data, or replace it", Words(&["merge", "raw"])),
    ("render", "Fill in {{variables}} in user_data", Flag),
];

pub const READY: &[MapKey] = &[
    ("started", "Ready once it runs", Flag),
    ("agent", "Ready once the guest agent answers", Flag),
    ("cloud-init", "Ready once cloud-init has finished", Flag),
    ("tcp", "Ready once this port accepts a connection", Number(1, 65_535)),
    ("http", "Ready once this URL answers; {ip} is the guest's address", Text),
    ("timeout", "How long to wait, as in 10m", Text),
];

pub const ROLLOUT: &[MapKey] = &[
    ("canary", "VMs restarted, replaced or moved first", Number(0, limits::VMS)),
    ("max_unavailable", "VMs restarted, replaced or moved at once", Number(1, limits::VMS)),
];

pub const HA: &[MapKey] = &[("rules", "Tell Proxmox's HA the placement rules", Flag)];

pub const REFERENCE: &[MapKey] = &[
    ("env", "An environment variable where drover runs", Text),
    ("file", "A path, relative to the fleet file", Text),
];
