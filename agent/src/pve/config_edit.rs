//! Edits of a VM's config file as bytes, for the two cases that no `qm` command reaches: a config in a
//! dead node's folder, and a running VM that has switched to a disk which its config does not name yet.

use super::{Drive, is_among};

/// Replaces each `key: value` line by what `edit` gives: nothing drops it. All else stays byte for byte.
/// `edit` is also told whether the line is of the current state, and not of a snapshot or `[PENDING]`.
fn edited(config: &[u8], edit: impl Fn(&str, &str, bool) -> Option<String>) -> Vec<u8> {
    let (mut result, mut is_current) = (Vec::new(), true);
    for line in config.split_inclusive(|byte| *byte == b'\n') {
        is_current &= !line.starts_with(b"[");
        let text = str::from_utf8(line).ok().filter(|text| !text.starts_with(['#', '[']));
        let Some((key, value)) = text.and_then(|text| text.split_once(':')) else {
            result.extend(line);
            continue;
        };
        match edit(key, value.trim(), is_current) {
            Some(same) if same == value.trim() => result.extend(line),
            Some(other) => result.extend(format!("{key}: {other}\n").bytes()),
            None => {}
        }
    }
    result
}

fn pointing_to(mut drive: Drive, volume: &str) -> String {
    for key in ["file", "volume", "format"] {
        drive.props.remove(key);
    }
    drive.props.head = Some(volume.to_owned());
    drive.props.to_string()
}

/// Without the volumes of a dead node, whose names would mean other volumes on the next, and without
/// the lock of a task that died with it. A CD drive stays, empty.
pub fn without_dead_node(config: &[u8], volumes: &[String]) -> Vec<u8> {
    edited(config, |key, value, is_current| {
        let drive = Drive::parse(key, value);
        if is_among(volumes, drive.file()) {
            drive.kind().is_none().then(|| "none,media=cdrom".to_owned())
        } else {
            (key != "lock" || !is_current).then(|| value.to_owned())
        }
    })
}

/// With `volume` at `slot`, under the options of the disk that was there.
pub fn with_volume(config: &[u8], slot: &str, volume: &str) -> Vec<u8> {
    edited(config, |key, value, is_current| match is_current && key == slot {
        true => Some(pointing_to(Drive::parse(key, value), volume)),
        false => Some(value.to_owned()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &[u8] = b"#notes: local:100/vm-100-disk-0.raw\ncipassword: gr\xfc\xdf\nlock: backup\n\
        ide0: local:iso/a.iso,media=cdrom,size=1G\nscsi0: local:100/vm-100-disk-0.raw,format=raw,size=4G\n\
        scsi1: nfs:100/vm-100-disk-0.raw,size=1G\n\n[before]\nscsi0: local:100/vm-100-disk-0.raw,size=4G\n";

    #[test]
    fn a_dead_nodes_volumes_and_lock_leave_every_section_and_nothing_else_changes() {
        let lost = ["local:100/vm-100-disk-0.raw", "local:iso/a.iso"].map(String::from);
        let expected = b"#notes: local:100/vm-100-disk-0.raw\ncipassword: gr\xfc\xdf\n\
            ide0: none,media=cdrom\nscsi1: nfs:100/vm-100-disk-0.raw,size=1G\n\n[before]\n";
        assert_eq!(without_dead_node(CONFIG, &lost), expected);
        assert_eq!(without_dead_node(expected, &lost), expected);
    }

    #[test]
    fn a_switched_disk_keeps_its_options_but_not_its_format() {
        let switched = with_volume(CONFIG, "scsi0", "nfs:100/vm-100-disk-1.qcow2");
        let expected = String::from_utf8_lossy(CONFIG)
            .replace("local:100/vm-100-disk-0.raw,format=raw", "nfs:100/vm-100-disk-1.qcow2");
        assert_eq!(String::from_utf8_lossy(&switched), expected);
    }
}
