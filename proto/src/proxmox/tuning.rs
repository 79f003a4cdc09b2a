//! The options of a NIC, a drive, a PCI device and an HA resource that a fleet file may set.
//!
//! None of them chooses a volume or a device of the host. The agent takes no other, since it is root.

use Form::{Flag, HexId, Megabytes, Name, Vlans, Whole, Words, Wwn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The same in a fleet file and in Proxmox.
    pub name: &'static str,
    pub form: Form,
    /// For the JSON Schema.
    pub help: &'static str,
    pub takes: Takes,
    /// The value that is as good as none.
    pub default: Option<&'static str>,
    /// The buses on which a drive can have it.
    pub buses: &'static [&'static str],
}

/// What Proxmox does with a new value while the VM runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    Live,
    /// It keeps the change pending, or pulls the device out and plugs in another.
    Restart,
    /// It writes the config at once, and tells the running VM nothing.
    UnseenRestart,
}

/// A value as it stands in a config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// `0` or `1`.
    Flag,
    /// Both ends are included.
    Whole(u32, u32),
    /// A decimal number of MiB a second.
    Megabytes,
    Words(&'static [&'static str]),
    /// Up to so many letters, digits, `_`, `-` and `.`.
    Name(usize),
    /// `0x` and four hex digits.
    HexId,
    /// `0x` and sixteen.
    Wwn,
    /// Tags and ranges of tags, joined by `;`. Empty for none.
    Vlans,
}

const ALL_BUSES: &[&str] = &["ide", "sata", "scsi", "virtio"];

const fn option(name: &'static str, form: Form, takes: Takes, help: &'static str) -> Tuning {
    Tuning { name, form, help, takes, default: None, buses: ALL_BUSES }
}

const fn live(name: &'static str, form: Form, help: &'static str) -> Tuning {
    option(name, form, Takes::Live, help)
}

const fn restart(name: &'static str, form: Form, help: &'static str) -> Tuning {
    option(name, form, Takes::Restart, help)
}

const fn unseen(name: &'static str, form: Form, help: &'static str) -> Tuning {
    option(name, form, Takes::UnseenRestart, help)
}

const fn limit(name: &'static str, form: Form, help: &'static str) -> Tuning {
    live(name, form, help).or("0")
}

const COUNT: Form = Whole(0, u32::MAX);
const SECONDS: Form = Whole(1, 86_400);

#[rustfmt::skip]
pub const NIC: &[Tuning] = &[
    restart("model", Words(&[
        "virtio", "e1000", "e1000e", "e1000-82540em", "e1000-82544gc", "e1000-82545em", "i82551",
        "i82557b", "i82559er", "ne2k_isa", "ne2k_pci", "pcnet", "rtl8139", "vmxnet3",
    ]), "The card that the guest sees"),
    restart("queues", Whole(0, 64), "Packet queues of a virtio NIC").or("0"),
    limit("rate", Megabytes, "The most bytes a second, as in 100M"),
    live("trunks", Vlans, "The VLANs to pass on with their tags").or(""),
    live("link_down", Flag, "Pull its cable").or("0"),
    unseen("host-tunnel", Flag, "Offload UDP tunnels"),
];

#[rustfmt::skip]
pub const DRIVE: &[Tuning] = &[
    restart("discard", Flag, "Pass the guest's TRIM on to the storage").or("0"),
    restart("ssd", Flag, "Show the disk as solid-state").or("0").on(&["ide", "sata", "scsi"]),
    restart("iothread", Flag, "Give the disk an I/O thread of its own").or("0").on(&["scsi", "virtio"]),
    live("backup", Flag, "Include the disk in backups").or("1"),
    live("replicate", Flag, "Include the disk in replication").or("1"),
    restart("cache", Words(&["none", "writethrough", "writeback", "unsafe", "directsync"]), "The host's caching"),
    restart("aio", Words(&["io_uring", "native", "threads"]), "How QEMU does I/O"),
    restart("queues", Whole(2, 1024), "Queues of its SCSI controller").on(&["scsi"]),
    restart("ro", Flag, "Read-only").or("0").on(&["scsi", "virtio"]),
    restart("vendor", Name(8), "The vendor that the guest sees").on(&["scsi"]),
    restart("product", Name(16), "The product that the guest sees").on(&["scsi"]),
    unseen("model", Name(40), "The model that the guest sees").on(&["ide"]),
    unseen("wwn", Wwn, "Its worldwide name").on(&["ide", "sata", "scsi"]),
    unseen("detect_zeroes", Flag, "Store runs of zeroes as holes").or("1"),
    unseen("rerror", Words(&["ignore", "report", "stop"]), "What a read error does"),
    unseen("werror", Words(&["enospc", "ignore", "report", "stop"]), "What a write error does"),
    limit("mbps", Megabytes, "The most MiB a second"),
    limit("mbps_rd", Megabytes, "The most MiB read a second"),
    limit("mbps_wr", Megabytes, "The most MiB written a second"),
    limit("mbps_max", Megabytes, "mbps in a burst"),
    limit("mbps_rd_max", Megabytes, "mbps_rd in a burst"),
    limit("mbps_wr_max", Megabytes, "mbps_wr in a burst"),
    limit("iops", COUNT, "The most operations a second"),
    limit("iops_rd", COUNT, "The most reads a second"),
    limit("iops_wr", COUNT, "The most writes a second"),
    limit("iops_max", COUNT, "iops in a burst"),
    limit("iops_rd_max", COUNT, "iops_rd in a burst"),
    limit("iops_wr_max", COUNT, "iops_wr in a burst"),
    live("bps_max_length", SECONDS, "The seconds that mbps_max lasts"),
    live("bps_rd_max_length", SECONDS, "The seconds that mbps_rd_max lasts"),
    live("bps_wr_max_length", SECONDS, "The seconds that mbps_wr_max lasts"),
    live("iops_max_length", SECONDS, "The seconds that iops_max lasts"),
    live("iops_rd_max_length", SECONDS, "The seconds that iops_rd_max lasts"),
    live("iops_wr_max_length", SECONDS, "The seconds that iops_wr_max lasts"),
];

/// The one option that names a file of the host, and so needs `allow_host_options`.
pub const ROM_FILE: &str = "romfile";

pub const PCI: &[Tuning] = &[
    restart("pcie", Flag, "Attach it as PCI Express; needs q35").or("0"),
    restart("rombar", Flag, "Show its ROM to the guest").or("1"),
    restart("x-vga", Flag, "Make it the primary GPU").or("0"),
    restart("legacy-igd", Flag, "Pass Intel's integrated GPU the legacy way").or("0"),
    restart("driver", Words(&["vfio", "keep"]), "Whether Proxmox binds it to vfio").or("vfio"),
    restart("vendor-id", HexId, "The vendor that the guest sees"),
    restart("device-id", HexId, "The device that the guest sees"),
    restart("sub-vendor-id", HexId, "The subsystem vendor that the guest sees"),
    restart("sub-device-id", HexId, "The subsystem device that the guest sees"),
    restart(ROM_FILE, Name(100), "A ROM in /usr/share/kvm; needs allow_host_options"),
];

pub const HA: &[Tuning] = &[
    live("max_restart", Whole(0, 10), "Restarts on its node after a failed start").or("1"),
    live("max_relocate", Whole(0, 10), "Other nodes to try after that").or("1"),
    live("failback", Flag, "Go back to a preferred node that returns").or("1"),
];

/// The fields of `smbios1` besides the UUID, by which drover tells a VM from its copies.
pub const SMBIOS: [&str; 6] = ["manufacturer", "product", "version", "serial", "sku", "family"];

impl Tuning {
    const fn or(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    const fn on(self, buses: &'static [&'static str]) -> Self {
        Self { buses, ..self }
    }

    /// Whether a config that has `held` for it has the `wanted` value, however it spells that.
    pub fn is_met(&self, held: Option<&str>, wanted: &str) -> bool {
        held.or(self.default).is_some_and(|held| match self.form {
            Flag => is_true(held) == is_true(wanted),
            Whole(..) | Megabytes => held.parse::<f64>().ok() == wanted.parse().ok(),
            _ => held == wanted,
        })
    }
}

impl Form {
    pub fn accepts(self, value: &str) -> bool {
        let within = |text: &str, least, most| {
            text.bytes().all(|byte| byte.is_ascii_digit())
                && text.parse::<u32>().is_ok_and(|number| (least..=most).contains(&number))
        };
        let is_hex = |digits: usize| {
            let hex = value.strip_prefix("0x").unwrap_or_default();
            hex.len() == digits && hex.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        match self {
            Flag => matches!(value, "0" | "1"),
            Whole(least, most) => within(value, least, most),
            Megabytes => value.splitn(2, '.').all(|part| within(part, 0, u32::MAX)),
            Words(words) => words.contains(&value),
            Name(longest) => {
                (1..=longest).contains(&value.len())
                    && !value.starts_with('.')
                    && value.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
            }
            HexId => is_hex(4),
            Wwn => is_hex(16),
            Vlans => {
                let is_range = |item: &str| {
                    let (first, last) = item.split_once('-').unwrap_or((item, item));
                    within(first, 1, 4094) && within(last, first.parse().unwrap_or(1), 4094)
                };
                value.is_empty() || value.split(';').all(is_range)
            }
        }
    }
}

pub fn is_true(value: &str) -> bool {
    ["1", "on", "yes", "true"].iter().any(|word| word.eq_ignore_ascii_case(value))
}

pub fn find(table: &'static [Tuning], name: &str) -> Option<&'static Tuning> {
    table.iter().find(|option| option.name == name)
}

/// The `name=value` parts of a property string.
pub fn pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split(',').filter_map(|part| part.split_once('='))
}

pub fn value_in<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    pairs(text).find(|(key, _)| *key == name).map(|(_, value)| value)
}

/// The options of `table` that a property string has, with their values.
pub fn read<'a>(
    table: &'static [Tuning],
    text: &'a str,
) -> impl Iterator<Item = (&'static Tuning, &'a str)> {
    pairs(text).filter_map(move |(name, value)| Some((find(table, name)?, value)))
}

/// The first part of a property string that is no option of `table` with a valid value.
pub fn stray_part<'a>(table: &'static [Tuning], text: &'a str) -> Option<&'a str> {
    let is_valid = |part: &str| read(table, part).any(|(it, value)| it.form.accepts(value));
    text.split(',').find(|part| !part.is_empty() && !is_valid(part))
}

/// The bus of a drive's slot, such as `scsi3`.
pub fn bus_of(slot: &str) -> Option<&'static str> {
    let buses = [("ide", 4), ("sata", 6), ("scsi", 31), ("virtio", 16)];
    let has = |(bus, slots): &(&str, u8)| {
        let number = slot.strip_prefix(bus).and_then(|number| number.parse::<u8>().ok());
        number.is_some_and(|number| number < *slots && slot == format!("{bus}{number}"))
    };
    buses.into_iter().find(has).map(|(bus, _)| bus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_passes_that_names_a_volume_or_a_device_of_the_host() {
        for part in
            ["file=/dev/sda", "/dev/sda", "volume=x:y", "import-from=/etc/shadow", "shared=1"]
        {
            assert_eq!(stray_part(DRIVE, &format!("cache=none,{part}")), Some(part));
        }
        for part in
            ["host=01:00", "mapping=other", "romfile=../../etc/shadow", "romfile=..", "pcie=1\n"]
        {
            assert_eq!(stray_part(PCI, part), Some(part));
        }
        assert_eq!(stray_part(NIC, "bridge=vmbr9"), Some("bridge=vmbr9"));
        assert_eq!(stray_part(NIC, "model=e1000,rate=12.5,trunks=10;20-29"), None);
    }

    #[test]
    fn a_value_is_met_in_any_spelling_and_a_default_by_its_absence() {
        let met = |name, held, wanted| find(DRIVE, name).unwrap().is_met(held, wanted);
        assert!(met("discard", Some("on"), "1") && met("discard", Some("ignore"), "0"));
        assert!(
            met("mbps", Some("10.0"), "10") && met("mbps", None, "0") && met("backup", None, "1")
        );
        assert!(!met("cache", None, "none") && !met("mbps", Some("10"), "0"));
    }
}
