//! The keys that each map of a fleet file takes, for both the parser and the JSON Schema.
//! Those of a group and an override come from the table in `drover_proto::vm_settings`.

use std::sync::LazyLock;

use drover_proto::tuning::{self, Form, Tuning};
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

pub const VM_COUNT: Shape = Number(0, limits::VMS);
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
    ("url", "Downloaded once by the coordinator", SECRET),
    ("file", "A path relative to the fleet file; uploaded once", Text),
    ("volume", "A file already on a node, as in local:iso/x.img", Text),
    ("checksum", "sha256:HEX, sha512:HEX or the URL of a checksum list", Text),
    ("from", "The image to bake this one from", Text),
    ("bake", "What one VM does to that image, once", Map("bake")),
];

pub const BAKE: &[MapKey] = &[
    ("packages", "Installed first", List(&Text)),
    ("upgrade", "Upgrade all packages", Flag),
    ("run", "Shell commands or scripts, run in turn as root", List(&SECRET)),
    ("disk", "Grow the image to this size; a bare number is GiB", Size),
    ("network", "A key of networks, for the baking VM", Text),
    ("storage", "For the baking VM's disk", Text),
    ("memory", "Of the baking VM; a bare number is MiB", Size),
    ("cores", "Of the baking VM", Number(1, 512)),
    ("timeout", "How long it may take, as in 20m", Text),
];

fn with_options(keys: &[MapKey], table: &[Tuning]) -> Vec<MapKey> {
    let shape = |form| match form {
        Form::Flag => Flag,
        Form::Whole(least, most) => Number(least, most),
        Form::Words(words) => Words(words),
        Form::Vlans => List(&Text),
        Form::Megabytes | Form::Name(_) | Form::HexId | Form::Wwn => Text,
    };
    keys.iter().copied().chain(table.iter().map(|it| (it.name, it.help, shape(it.form)))).collect()
}

pub static NETWORK: LazyLock<Vec<MapKey>> = LazyLock::new(|| with_options(OF_NETWORK, tuning::NIC));
pub static DISK_OPTIONS: LazyLock<Vec<MapKey>> = LazyLock::new(|| with_options(&[], tuning::DRIVE));
pub static PCI_OPTIONS: LazyLock<Vec<MapKey>> = LazyLock::new(|| with_options(&[], tuning::PCI));
pub static HA: LazyLock<Vec<MapKey>> = LazyLock::new(|| {
    with_options(&[("rules", "Tell Proxmox's HA the placement rules", Flag)], tuning::HA)
});

const OF_NETWORK: &[MapKey] = &[
    ("bridge", "A bridge or VNet", Text),
    ("vlan", "The VLAN tag", Number(1, 4094)),
    ("mtu", "The MTU; 1 takes the bridge's", Number(1, 65_520)),
    ("firewall", "Use Proxmox's firewall", Flag),
    ("subnet", "As in 192.0.2.0/24, or dhcp or none; without one, DHCP", Text),
    ("gateway", "The router in subnet", Text),
    ("range", "Addresses to give out, as FIRST-LAST", Text),
    ("subnet6", "An IPv6 subnet beside the IPv4 one, or auto or dhcp", Text),
    ("gateway6", "The router for subnet6", Text),
    ("range6", "Addresses of subnet6 to give out", Text),
    ("on_link", "Its gateways are reached directly, although outside the subnet", Flag),
    ("default_route", "Whether its gateway is the one of a VM with several", Flag),
    ("exclude", "Addresses, ranges and subnets never to give out", List(&Text)),
    ("dns", "Name servers", List(&Text)),
    ("search", "Search domains", List(&Text)),
];

pub const DATA_DISK: &[MapKey] = &[
    ("name", "The disk's serial, up to 20 characters", Text),
    ("size", "As in 100G; a bare number is GiB", Size),
    ("storage", "Where it lives; by default with the boot disk", Text),
    ("keep", "Erasing it needs --allow delete-data", Flag),
    ("slot", "Where it is attached, as in scsi1", Text),
    ("options", "What it has differently from disk_options", Map("disk_options")),
];

pub const PCI: &[MapKey] = &[
    ("mapping", "A Proxmox resource mapping", Text),
    ("mdev", "The type of mediated device", Text),
    ("options", "How the guest sees it", Map("pci_options")),
];

pub const CLOUD_INIT: &[MapKey] = &[
    ("user", "The user to create", Text),
    ("password", "That user's password, or its hash", SECRET),
    ("ssh_keys", "Public keys, or files of them", List(&SECRET)),
    ("packages", "Installed at first boot", List(&Text)),
    ("upgrade", "Upgrade all packages at first boot", Flag),
    ("user_data", "User data in any form that cloud-init takes, or a file with it", SECRET),
    ("storage", "Where snippets go", Text),
    ("mode", "Add to Proxmox's user data, or replace it", Words(&["merge", "raw"])),
    ("render", "Fill in {{variables}} in user_data", Flag),
];

pub const READY: &[MapKey] = &[
    ("started", "Ready once it runs", Flag),
    ("agent", "Ready once the guest agent answers", Flag),
    ("cloud-init", "Ready once cloud-init has finished", Flag),
    ("tcp", "Ready once this port accepts a connection", Number(1, 65_535)),
    ("http", "Ready once this URL answers; {ip} is the guest's address", SECRET),
    ("timeout", "How long to wait, as in 10m", Text),
];

pub const ROLLOUT: &[MapKey] = &[
    ("canary", "VMs restarted, replaced or moved first", Number(0, limits::VMS)),
    ("max_unavailable", "VMs restarted, replaced or moved at once", Number(1, limits::VMS)),
    ("pause", "How long one must have been ready before the next goes down, as in 30s", Text),
];

pub const COUNT: &[MapKey] = &[
    ("min", "The fewest VMs, and how many it begins with", VM_COUNT),
    ("max", "The most VMs", VM_COUNT),
];

pub const HOOKS: &[MapKey] = &[
    ("after_create", "Once a new VM is built", List(&Text)),
    ("after_ready", "Whenever drover has brought it up", List(&Text)),
    ("before_stop", "Before drover stops it, for whatever reason", List(&Text)),
    ("before_delete", "Before drover deletes it", List(&Text)),
];

pub const TEMPLATE: &[MapKey] = &[("tags", "The one template that has all of these", List(&Text))];

pub const SMBIOS: &[MapKey] = &[
    ("manufacturer", "The maker", Text),
    ("product", "The model", Text),
    ("version", "The model's version", Text),
    ("serial", "The serial number", Text),
    ("sku", "The stock keeping unit", Text),
    ("family", "The model's family", Text),
];

pub const REPLICATE: &[MapKey] = &[
    ("to", "How many other nodes get a replica, or which", List(&Text)),
    ("schedule", "When, as in */15", Text),
    ("rate", "The most bytes a second, as in 100M", Text),
];

const POLICY: Shape = Words(&["accept", "drop", "reject"]);
const DIRECTION: Shape = Words(&["in", "out"]);
const PEERS: Shape = List(&Either(&Text, &Map("peer")));
const LOG_LEVEL: Shape =
    Words(&["nolog", "emerg", "alert", "crit", "err", "warning", "notice", "info", "debug"]);

pub const FIREWALL: &[MapKey] = &[
    ("policy_in", "For incoming traffic that no rule matches", POLICY),
    ("policy_out", "For outgoing traffic that no rule matches", POLICY),
    ("groups", "The cluster's security groups", List(&Text)),
    ("rules", "The first that matches decides", List(&Map("rule"))),
    ("dhcp", "Let DHCP pass", Flag),
    ("ndp", "Let IPv6 neighbour discovery pass", Flag),
    ("radv", "Let it send router advertisements", Flag),
    ("macfilter", "Let it send only from its own MAC", Flag),
    ("log_level_in", "How to log what policy_in stops", LOG_LEVEL),
    ("log_level_out", "How to log what policy_out stops", LOG_LEVEL),
];

pub const RULE: &[MapKey] = &[
    ("allow", "Let it pass, in or out", DIRECTION),
    ("drop", "Stop it without an answer", DIRECTION),
    ("reject", "Stop it, and tell the sender", DIRECTION),
    ("proto", "A protocol such as tcp, or its number", Text),
    ("port", "Destination ports, and ranges such as 8000-8099", List(&Text)),
    ("source_port", "Source ports", List(&Text)),
    ("from", "Addresses, ranges, subnets or {group: NAME}", PEERS),
    ("to", "The same for the destination", PEERS),
    ("network", "Only on the NIC of this network", Text),
    ("log", "How to log what it matches", LOG_LEVEL),
    ("comment", "Shown in Proxmox", Text),
];

pub const PEER: &[MapKey] = &[
    ("group", "The addresses of that group's VMs", Text),
    ("ipset", "An IP set of the datacenter", Text),
    ("alias", "An alias of the datacenter", Text),
];

pub const REFERENCE: &[MapKey] = &[
    ("env", "An environment variable where drover runs", Text),
    ("file", "A path, relative to the fleet file", Text),
];
