//! Which `qm set` options a fleet file may pass through `options`.
//!
//! The coordinator checks them to fail early; the agent checks again because it is the one that is root.

use crate::vm_settings::Key;

/// What passing an option would mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Plain,
    /// Runs code on the node or hands over one of its devices or files; the node must allow it.
    ReachesHost,
    /// drover sets it; the remedy says what to write instead.
    Managed(&'static str),
    Unknown,
}

/// Options that take no number. `qm` also accepts abbreviations, so only exact names pass.
#[rustfmt::skip]
pub const PLAIN: &[&str] = &[
    "acpi", "affinity", "agent", "allow-ksm", "amd-sev", "arch", "audio0", "autostart", "balloon", "boot",
    "bootdisk", "citype", "cpulimit", "cpuunits", "freeze", "hotplug", "hugepages", "intel-tdx", "keephugepages",
    "keyboard", "kvm", "localtime", "migrate_downtime", "migrate_speed", "numa", "ostype", "protection", "reboot",
    "rng0", "scsihw", "shares", "smp", "spice_enhancements", "startdate", "startup", "tablet", "tdf", "vcpus",
    "vga", "vmstatestorage", "watchdog",
];

const ON_THE_GROUP: Class = Class::Managed("set it on the group itself, beside `options`");

pub fn classify(key: &str, value: &str) -> Class {
    let stem = key.trim_end_matches(|c: char| c.is_ascii_digit());
    let index =
        key[stem.len()..].parse::<u8>().ok().filter(|index| key == format!("{stem}{index}"));
    let has = |part: &str| value.split(',').any(|item| item.starts_with(part));
    let host_unless = |safe: bool| if safe { Class::Plain } else { Class::ReachesHost };
    match (stem, index) {
        _ if PLAIN.contains(&key) => Class::Plain,
        ("numa", Some(0..8)) => Class::Plain,
        ("serial", Some(0..4)) => host_unless(value == "socket"),
        ("usb", Some(0..14)) => host_unless(!has("host=") && (has("mapping=") || has("spice"))),
        ("hostpci", Some(0..16)) if has("mapping=") => {
            Class::Managed("use `pci`, so the device counts as taken")
        }
        ("hostpci", Some(0..16)) | ("parallel", Some(0..3)) | ("virtiofs", Some(0..10)) => {
            Class::ReachesHost
        }
        ("ide", Some(0..4))
        | ("sata", Some(0..6))
        | ("scsi", Some(0..31))
        | ("virtio", Some(0..16)) => drive(value),
        ("efidisk" | "tpmstate", Some(0)) => drive(value),
        ("net" | "ipconfig", Some(_)) => Class::Managed("use `networks`"),
        _ => match key {
            "args" | "hookscript" | "ivshmem" => Class::ReachesHost,
            "memory" | "name" | "description" | "tags" => ON_THE_GROUP,
            _ if matches!(Key::named(key), Some(Key::Plain(_))) => ON_THE_GROUP,
            "ciuser" | "cipassword" | "sshkeys" | "cicustom" | "ciupgrade" => {
                Class::Managed("use `cloud_init`")
            }
            "nameserver" | "searchdomain" => Class::Managed("set `dns` or `search` on the network"),
            "smbios1" => Class::Managed("use `smbios`"),
            "vmgenid" | "lock" | "template" | "delete" | "revert" | "digest" | "skiplock"
            | "force" => Class::Managed(
                "remove it; drover relies on it to tell which VM is which and what state it is in",
            ),
            _ => Class::Unknown,
        },
    }
}

/// What `qm set` takes besides `PLAIN`, without numbers.
#[rustfmt::skip]
const OTHERS: &[&str] = &[
    "args", "audio", "background_delay", "bios", "cdrom", "cicustom", "cipassword", "ciupgrade", "ciuser",
    "cores", "cpu", "delete", "description", "digest", "efidisk", "force", "help", "hookscript", "hostpci",
    "ide", "import-working-storage", "ipconfig", "ivshmem", "lock", "machine", "memory", "name",
    "nameserver", "net", "node", "onboot", "parallel", "revert", "rng", "sata", "scsi", "searchdomain",
    "serial", "skiplock", "smbios", "sockets", "sshkeys", "tags", "template", "tpmstate", "unused", "usb",
    "virtio", "virtiofs", "vmgenid", "vmid",
];

/// Whether an unknown key could be an option of a later Proxmox. `qm` would take the beginning of a
/// known name for that name, so none of those is.
pub fn may_be_newer(key: &str) -> bool {
    let stem = key.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_-".contains(c);
    key.len() <= 40
        && key.starts_with(|c: char| c.is_ascii_lowercase())
        && key.chars().all(is_plain)
        && !PLAIN.iter().chain(OTHERS).any(|known| known.starts_with(stem))
}

/// As `classify`, for a node that has vouched for an option which drover does not know. Nothing
/// says what such an option does with a name or a path, so only a number is harmless.
pub fn classify_on_node(key: &str, value: &str) -> Class {
    match classify(key, value) {
        Class::Unknown if may_be_newer(key) && value.parse::<u64>().is_ok() => Class::Plain,
        Class::Unknown if may_be_newer(key) => Class::ReachesHost,
        known => known,
    }
}

/// A CD or a newly allocated disk is harmless. Any other volume may be another VM's, or the node's own.
fn drive(value: &str) -> Class {
    let mut parts = value.split(',');
    let file = parts.next().unwrap_or_default();
    let name =
        file.split_once(':').filter(|(storage, _)| storage.parse::<crate::StorageId>().is_ok());
    let harmless = file == "none"
        || name.is_some_and(|(_, name)| name.starts_with("iso/") || is_new_disk(name));
    let names_more = parts
        .any(|part| ["import-from=", "file=", "volume="].iter().any(|key| part.starts_with(key)));
    if harmless && !names_more { Class::Plain } else { Class::ReachesHost }
}

/// `STORAGE:32` allocates; the part after the colon is then a number of GiB.
pub fn is_new_disk(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_digit() || c == '.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_reaches_the_host_is_told_by_key_and_value() {
        for (key, value) in [
            ("args", "-cpu host"),
            ("hookscript", "local:snippets/x.pl"),
            ("serial0", "/dev/ttyS0"),
            ("usb0", "host=1-2"),
            ("hostpci0", "0000:01:00"),
            ("scsi1", "/dev/sda"),
            ("scsi1", "local-lvm:vm-100-disk-0"),
            ("scsi1", "local-lvm:0,import-from=/etc/shadow"),
        ] {
            assert_eq!(classify(key, value), Class::ReachesHost, "{key}: {value}");
        }
        for (key, value) in [
            ("balloon", "0"),
            ("serial1", "socket"),
            ("usb0", "mapping=dongle"),
            ("ide2", "local:iso/drivers.iso,media=cdrom"),
            ("tpmstate0", "local-lvm:1,version=v2.0"),
        ] {
            assert_eq!(classify(key, value), Class::Plain, "{key}: {value}");
        }
    }

    #[test]
    fn an_abbreviation_or_odd_number_is_unknown() {
        for key in ["arg", "hook", "scsi31", "scsi01", "Args", "", "--args"] {
            assert_eq!(classify(key, "x"), Class::Unknown, "{key}");
        }
        for key in ["arg", "skipl", "ssh", "vmid", "cdrom", "scsi31", "unused0", "Lock", "-x"] {
            assert_eq!(classify_on_node(key, "1"), Class::Unknown, "{key}");
        }
        assert_eq!(classify_on_node("turbo", "1"), Class::Plain);
        assert_eq!(classify_on_node("turbo", "/dev/sda"), Class::ReachesHost);
    }
}
