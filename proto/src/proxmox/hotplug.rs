//! Which config changes Proxmox passes on to a running VM. All others stay pending until it restarts.

use crate::vm_settings::{Effect, Key};

/// Of the cloud-init options, only a later boot makes any use.
#[rustfmt::skip]
const AT_ONCE: &[&str] = &[
    "balloon", "cicustom", "cipassword", "citype", "ciupgrade", "ciuser", "cpulimit", "cpuunits",
    "description", "hookscript", "migrate_downtime", "migrate_speed", "name", "protection", "shares",
    "sshkeys", "startup", "tags", "vmstatestorage",
];

/// Whatever the VM's `hotplug` option says.
pub fn applies_at_once(config_key: &str) -> bool {
    match Key::named(config_key) {
        Some(Key::Plain(plain)) => plain.setting().effect == Effect::Live,
        _ => AT_ONCE.contains(&config_key),
    }
}

/// Whether a VM whose `hotplug` option lists `enabled` can gain or lose this device, or resize its memory.
pub fn can_plug(config_key: &str, enabled: &[impl AsRef<str>]) -> bool {
    let feature = match config_key.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "net" => "network",
        "scsi" | "virtio" => "disk",
        "memory" => "memory",
        _ => return false,
    };
    enabled.iter().any(|it| it.as_ref() == feature)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_setting_is_live_as_the_table_says() {
        assert_eq!(
            ["onboot", "cores", "tags", "ostype"].map(applies_at_once),
            [true, false, true, false]
        );
    }

    #[test]
    fn a_device_needs_its_feature_and_a_bus_that_can_plug() {
        let keys = ["net1", "scsi2", "virtio0", "sata1", "ide0", "scsihw", "memory"];
        let pluggable = keys.into_iter().filter(|key| can_plug(key, &["disk", "network"]));
        assert_eq!(Vec::from_iter(pluggable), ["net1", "scsi2", "virtio0"]);
    }
}
