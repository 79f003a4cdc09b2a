//! How a config differs from its settings, and which of that a running guest could take.

use drover_proto::tuning::{self, Takes, Tuning};
use drover_proto::{Size, hotplug, pb};

use super::config::{Config, mac_of};
use super::configure::{Changes, Extras, changes};
use super::{Drive, Props, Slots};

const LONGEST_SHOWN: usize = 200;

/// Written at once, but the guest sets up its network only as it boots.
pub fn is_read_at_boot(key: &str) -> bool {
    key.starts_with("ipconfig") || matches!(key, "nameserver" | "searchdomain")
}

/// Proxmox pulls such a NIC out and plugs in another, which the guest sets up only as it boots.
pub fn replugs_nic(config: &Config, key: &str, wanted: Option<&str>) -> bool {
    let device = |line: &str| {
        let nic = Props::parse(line);
        let address = mac_of(&nic).map(|(model, mac)| format!("{model}={mac}").to_lowercase());
        (address, ["mtu", "queues"].map(|part| nic.get(part).map(str::to_owned)))
    };
    key.starts_with("net")
        && config.get(key).zip(wanted).is_some_and(|(held, wanted)| device(held) != device(wanted))
}

/// The options of a drive or NIC that would change; `None` for a part that is not one of them.
fn changed_options(
    config: &Config,
    key: &str,
    wanted: Option<&str>,
) -> Vec<Option<&'static Tuning>> {
    let table = if key.starts_with("net") { tuning::NIC } else { tuning::DRIVE };
    let is_device = key.starts_with("net") || tuning::bus_of(key).is_some();
    let Some((held, wanted)) = config.get(key).zip(wanted).filter(|_| is_device) else {
        return Vec::new();
    };
    let [held, wanted] = [held, wanted].map(Props::parse);
    let changed =
        held.iter().chain(wanted.iter()).filter(|(name, _)| held.get(name) != wanted.get(name));
    let other_volume = (held.head != wanted.head).then_some(None);
    changed.map(|(name, _)| tuning::find(table, name)).chain(other_volume).collect()
}

/// Proxmox writes the change at once, and the running guest does not see it.
pub(crate) fn goes_unseen(config: &Config, key: &str, wanted: Option<&str>) -> bool {
    changed_options(config, key, wanted)
        .into_iter()
        .flatten()
        .any(|it| it.takes == Takes::UnseenRestart)
}

/// The disks that are not known to be as large as wanted. One grown further by hand is fine: disks cannot shrink.
pub fn too_small(config: &Config, settings: &pb::Settings) -> Vec<(Drive, Size)> {
    too_small_in(&Slots::default(), config, settings)
}

pub fn too_small_in(slots: &Slots, config: &Config, settings: &pb::Settings) -> Vec<(Drive, Size)> {
    let boot = slots.boot_disk(config).zip(settings.disk_bytes);
    let sized = |disk: &pb::DataDisk| Some((slots.data_disk(config, &disk.name)?, disk.bytes));
    let data = settings.data_disks.iter().filter_map(sized);
    let wanted = boot.into_iter().chain(data).map(|(drive, bytes)| (drive, Size(bytes)));
    wanted.filter(|(drive, size)| drive.size().is_none_or(|held| held < *size)).collect()
}

pub fn differences(
    config: &Config,
    settings: &pb::Settings,
    extras: &Extras,
    running: bool,
) -> Vec<pb::Difference> {
    let written = config.with_pending();
    // Settings that cannot be applied at all fail with their reason when an update is tried.
    let [now, later] =
        [config, &written].map(|config| changes(config, settings, extras).unwrap_or_default());
    let (inactive, unwritten) = (now.keys(), later.keys());
    let mut found = Vec::new();
    for key in &unwritten {
        // A pending hand edit is undone without the guest ever noticing.
        let is_live = later.reverts(key) || applies_live(config, key, later.value(key));
        let needs_restart = running && inactive.contains(key) && !is_live;
        found.push(pb::Difference { needs_restart, ..difference(&written, &later, key) });
    }
    for key in inactive.iter().filter(|key| running && !unwritten.contains(key)) {
        let difference = difference(config, &now, key);
        found.push(pb::Difference { needs_restart: true, pending: true, ..difference });
    }
    for (drive, size) in too_small_in(&extras.slots, config, settings) {
        let sized = |size: Size| format!("size={}", size.exact());
        found.extend(drive.size().map(|held| differs(&drive.key, &sized(held), &sized(size))));
    }
    found
}

fn difference(config: &Config, changes: &Changes, key: &str) -> pb::Difference {
    let (held, wanted) = match key {
        "cipassword" => (config.get(key).map(|_| "(secret)"), Some("(secret)")),
        "sshkeys" => (config.get(key).map(|_| "(other keys)"), Some("(the file's keys)")),
        "description" => (Some("(other text)"), Some("(the file's text)")),
        _ if changes.reverts(key) => (Some("(about to be detached)"), Some("(attached)")),
        _ => (config.get(key), changes.value(key)),
    };
    let shown = |it: Option<&str>| String::from_iter(it.unwrap_or("").chars().take(LONGEST_SHOWN));
    differs(key, &shown(held), &shown(wanted))
}

pub(crate) fn differs(key: &str, held: &str, wanted: &str) -> pb::Difference {
    let (key, held, wanted) = (key.into(), held.into(), wanted.into());
    pb::Difference { key, held, wanted, ..Default::default() }
}

fn applies_live(config: &Config, key: &str, wanted: Option<&str>) -> bool {
    let can_plug = hotplug::can_plug(key, &config.hotplug());
    let comes_or_goes = config.get(key).is_none() || wanted.is_none();
    match key.trim_end_matches(|c: char| c.is_ascii_digit()) {
        _ if goes_unseen(config, key, wanted) => false,
        "ide" | "sata" | "scsi" | "virtio" if !comes_or_goes => {
            changed_options(config, key, wanted)
                .iter()
                .all(|it| it.is_some_and(|it| it.takes == Takes::Live))
        }
        "net" => !replugs_nic(config, key, wanted) && (!comes_or_goes || can_plug),
        "scsi" | "virtio" => {
            comes_or_goes && can_plug && !wanted.is_some_and(|drive| drive.ends_with(":cloudinit"))
        }
        _ => can_plug || hotplug::applies_at_once(key),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drift(config: &str, settings: &pb::Settings, running: bool) -> Vec<String> {
        let found =
            differences(&Config::parse(config.as_bytes()), settings, &Extras::default(), running);
        let word = |found: &pb::Difference| match (found.needs_restart, found.pending) {
            (_, true) => "pending",
            (true, _) => "restart",
            _ => "live",
        };
        found
            .iter()
            .map(|found| format!("{} {}>{} {}", found.key, found.held, found.wanted, word(found)))
            .collect()
    }

    #[test]
    fn another_spelling_is_no_drift() {
        let settings = pb::Settings {
            disk_bytes: Some(1024 << 30),
            sockets: Some(1),
            onboot: Some(false),
            machine: Some("q35".into()),
            tags: vec!["web".into(), "DB".into()],
            disk_options: Some(pb::DiskOptions {
                backup: Some(true),
                ssd: Some(true),
                ..Default::default()
            }),
            options: [
                ("hotplug".into(), "disk,network".into()),
                ("ide2".into(), "s:iso/a.iso,media=cdrom".into()),
            ]
            .into(),
            ..Default::default()
        };
        let config = "tags: db;drover;mine;web\nscsi0: s:vm-100-disk-0,size=1T,ssd=on\nostype: win11\nmachine: pc-q35-9.2\n\
                      hotplug: network,disk\nide2: s:iso/a.iso,media=cdrom,size=1M\n";
        assert_eq!(drift(config, &settings, true), [""; 0]);
    }

    #[test]
    fn a_change_left_pending_is_not_done() {
        let settings = pb::Settings {
            memory_mib: Some(4096),
            cores: Some(2),
            onboot: Some(true),
            ..Default::default()
        };
        let config = "tags: drover\nmemory: 2048\ncores: 1\n[PENDING]\nmemory: 4096\n";
        assert_eq!(
            drift(config, &settings, true),
            ["cores 1>2 restart", "onboot >1 live", "memory 2048>4096 pending"]
        );
        assert_eq!(drift(config, &settings, false), ["cores 1>2 live", "onboot >1 live"]);
    }

    #[test]
    fn a_hand_edit_that_is_still_pending_needs_no_restart() {
        let settings = pb::Settings { cores: Some(2), ..Default::default() };
        assert_eq!(
            drift("tags: drover\ncores: 2\n[PENDING]\ncores: 8\n", &settings, true),
            ["cores 8>2 live"]
        );
    }
}
