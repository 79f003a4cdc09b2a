//! The table of settings.

use super::row::Effect::{self, Amend, Live, Refused, Replace, Restart};
use super::row::Level::{Group, Override};
use super::row::{Setting, row};
use super::value::Shape::{
    Either, Flag, List, Map, MapOf, Null, Number, Properties, Size, Text, Words,
};
use super::value::Value;
use crate::pb;

/// In one fleet.
pub const MAX_VMS: u32 = 10_000;

macro_rules! table {
    (plain { $($plain:ident($field:ident) = $plain_row:expr;)* } other { $($key:ident = $row:expr;)* }) => {
        /// A setting that is one `qm set` option of the same name, and one field of `pb::Settings`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Plain { $($plain),* }

        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Key { Plain(Plain), $($key),* }

        impl Plain {
            pub const ALL: &[Self] = &[$(Self::$plain),*];

            pub const fn setting(self) -> &'static Setting {
                match self { $(Self::$plain => &const { $plain_row }),* }
            }

            pub fn get(self, settings: &pb::Settings) -> Option<Value> {
                match self { $(Self::$plain => settings.$field.clone().map(Value::from)),* }
            }

            pub fn set(self, settings: &mut pb::Settings, value: Value) {
                match self { $(Self::$plain => settings.$field = value.try_into().ok()),* }
            }
        }

        impl Key {
            pub const ALL: &[Self] = &[$(Self::Plain(Plain::$plain),)* $(Self::$key),*];

            pub const fn setting(self) -> &'static Setting {
                match self { Self::Plain(plain) => plain.setting(), $(Self::$key => &const { $row }),* }
            }
        }
    };
}

table! {
    plain {
        Cores(cores) = row("cores", Restart, Number(1, 4096), "Cores per socket").qm_default("1");
        Sockets(sockets) = row("sockets", Restart, Number(1, 64), "CPU sockets").qm_default("1");
        Cpu(cpu) = row("cpu", Restart, Properties(&[
            ("cputype", Text), ("flags", Text), ("hidden", Text), ("hv-vendor-id", Text), ("phys-bits", Text),
            ("guest-phys-bits", Text), ("reported-model", Text), ("level", Text),
        ]), "The CPU type, such as host or x86-64-v2-AES");
        Bios(bios) = row("bios", Restart, Words(&["seabios", "ovmf"]), "The firmware").qm_default("seabios");
        Machine(machine) = row("machine", Restart, Properties(&[
            ("type", Text), ("viommu", Text), ("aw-bits", Text), ("enable-s3", Text), ("enable-s4", Text),
        ]), "The machine type, such as q35");
        Onboot(onboot) = row("onboot", Live, Flag, "Start it when its node boots").qm_default("0");
        Vga(vga) = row("vga", Restart, Properties(&[
            ("type", Words(&[
                "std", "cirrus", "vmware", "qxl", "qxl2", "qxl3", "qxl4", "virtio", "virtio-gl",
                "serial0", "serial1", "serial2", "serial3", "none",
            ])),
            ("memory", Number(4, 512)), ("clipboard", Words(&["vnc"])),
        ]), "The display, such as std, qxl or serial0").since(0, 3);
    }
    other {
        Name = row("name", Effect::None, Text, "A pattern of {fleet}, {group}, {n}, {index} and {n:02}");
        Vmid = row("vmid", Refused, Number(100, 999_999_999), "The first VMID; the others count up from it");
        Image = row("image", Replace, Text, "A key of images, or a URL, volume or path");
        Template = row("template", Replace, Either(&Text, &Map("template")), "A template's name, VMID or tags");
        Clone = row("clone", Replace, Words(&["auto", "linked", "full"]), "How disks are cloned");
        Memory = row("memory", Restart, Size, "As in 4G; a bare number is MiB");
        Disk = row("disk", Live, Size, "The boot disk's size, as in 20G; a bare number is GiB");
        Storage = row("storage", Replace, Text, "Where disks live");
        DiskOptions = row("disk_options", Restart, Map("disk_options"), "Options of the boot disk and the data disks");
        DataDisks = row("data_disks", Restart, List(&Map("data_disk")), "Further disks");
        Networks = row("networks", Restart, List(&Text), "Keys of networks, one NIC each");
        Pci = row("pci", Restart, List(&Map("pci")), "Devices to pass through");
        Nodes = row("nodes", Amend, List(&Text), "The nodes it may run on");
        CloudInit = row("cloud_init", Replace, Map("cloud_init"), "First-boot settings");
        Start = row("start", Restart, Flag, "Start it once it is made");
        Tags = row("tags", Live, List(&Text), "Proxmox tags");
        Pool = row("pool", Live, Text, "An existing Proxmox pool");
        Description = row("description", Live, Text, "The VM's notes");
        Ha = row("ha", Live, Either(&Flag, &Map("ha")), "Make it an HA resource; needs shared or replicated storage");
        Replicate = row("replicate", Live, Either(&Flag, &Map("replicate")), "Replicate its ZFS disks to other nodes");
        Firewall = row("firewall", Live, Either(&Flag, &Map("firewall")), "Its rules in Proxmox's firewall");
        Smbios = row("smbios", Restart, Map("smbios"), "What the guest reads as its maker, model and serial number");
        Ready = row("ready", Amend, Either(&Words(&["started", "agent", "cloud-init"]), &Map("ready")), "When it counts as ready");
        Protect = row("protect", Amend, Flag, "Refuse to restart, replace or destroy it");
        StopTimeout = row("stop_timeout", Amend, Text, "How long a shutdown may take, as in 3m");
        Hooks = row("hooks", Amend, Map("hooks"), "The coordinator's hooks to run, by event");
        Expires = row("expires", Effect::None, Text, "Delete it after this long, as in 14d");
        Options = row("options", Restart, MapOf(&Either(&Text, &Null)), "Other options of qm set");
        ReplaceOn = row("replace_on", Effect::None, List(&Words(&["image", "template", "cloud_init"])), "Which changes replace existing VMs");
        OnStorageChange = row("on_storage_change", Effect::None, Words(&["replace", "move"]), "What a changed storage does to existing VMs");
        Rollout = row("rollout", Effect::None, Either(&Words(&["all"]), &Map("rollout")), "How many VMs restart at once");
        Adopted = row("adopted", Effect::None, Flag, "The VMs exist already, under their VMIDs");

        Count = row("count", Effect::None, Either(&Number(0, MAX_VMS), &Map("count")), "How many VMs, or the bounds for `drover scale`").only_in(Group);
        Cluster = row("cluster", Refused, Text, "The cluster, if not the fleet's").only_in(Group);
        Spread = row("spread", Amend, Words(&["even", "node"]), "Evenly, or strictly one per node").only_in(Group);
        ApartFrom = row("apart_from", Amend, List(&Text), "Groups never to share a node with").only_in(Group);
        After = row("after", Amend, List(&Text), "Groups that must be ready before this one starts").only_in(Group);
        Overrides = row("overrides", Effect::None, MapOf(&Map("override")), "What single VMs have differently, by VM name").only_in(Group);

        Node = row("node", Live, Text, "The node it runs on").only_in(Override);
        Ip = row("ip", Restart, List(&Text), "Its static addresses, without prefix length").only_in(Override);
        Mac = row("mac", Restart, List(&Text), "The MAC addresses of its NICs, from the first").only_in(Override);
    }
}

impl Key {
    pub const fn name(self) -> &'static str {
        self.setting().name
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|key| key.name() == name)
    }

    /// The key that alone decides this key of a VM's config.
    pub fn governing(config_key: &str) -> Option<Self> {
        match config_key.trim_end_matches(|c: char| c.is_ascii_digit()) {
            "net" | "ipconfig" | "nameserver" | "searchdomain" => Some(Self::Networks),
            "hostpci" => Some(Self::Pci),
            "smbios" => Some(Self::Smbios),
            _ => Self::named(config_key),
        }
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl AsRef<str> for Key {
    fn as_ref(&self) -> &str {
        self.name()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_rows_share_a_name() {
        for key in Key::ALL {
            assert_eq!(Key::named(key.name()), Some(*key));
        }
    }

    #[test]
    fn each_plain_setting_has_a_field_of_its_own_and_of_its_type() {
        for plain in Plain::ALL {
            let Setting { shape, effect, .. } = plain.setting();
            let value = match shape {
                Flag => Value::Flag(true),
                Number(least, _) => Value::Number(*least),
                Text | Words(_) | Properties(_) => Value::Text("x".into()),
                other => panic!("{plain:?} cannot be plain with {other:?}"),
            };
            assert!(matches!(effect, Live | Restart), "{plain:?}");
            let mut settings = pb::Settings::default();
            plain.set(&mut settings, value.clone());
            let held = Plain::ALL.iter().filter_map(|it| Some((it, it.get(&settings)?)));
            assert_eq!(Vec::from_iter(held), [(plain, value)]);
        }
    }
}
