//! The rules between a drive's options. They come after the schema, so `qm set 0` never meets them.

use anyhow::Result;

use crate::pve::props::Props;
use crate::pve::{args, options};

/// Each option, and the one that it needs. Proxmox lets `iops_max` pass without `iops`.
#[rustfmt::skip]
const NEEDS: [(&str, &str); 9] = [
    ("mbps_max", "mbps"), ("mbps_rd_max", "mbps_rd"), ("mbps_wr_max", "mbps_wr"),
    ("bps_max_length", "mbps_max"), ("bps_rd_max_length", "mbps_rd_max"), ("bps_wr_max_length", "mbps_wr_max"),
    ("iops_max_length", "iops_max"), ("iops_rd_max_length", "iops_rd_max"), ("iops_wr_max_length", "iops_wr_max"),
];

/// The drive as it is stored.
pub fn parse(key: &str, value: &str) -> Result<Props> {
    let (mut drive, mut complaints) = (Props::drive(value), Vec::new());
    for limit in ["bps_rd", "bps_wr", "iops_rd", "iops_wr"] {
        if let Some(seconds) = drive.rest.remove(&format!("{limit}_length")) {
            drive.set(&format!("{limit}_max_length"), seconds);
        }
    }
    for limit in ["bps", "bps_rd", "bps_wr"] {
        // Proxmox means to convert these to megabytes, and loses the number.
        if drive.rest.remove(limit).is_some()
            && drive.rest.insert(format!("m{limit}"), "0.000".to_owned()).is_some()
        {
            complaints.push(format!("both {limit} and m{limit} specified"));
        }
    }
    let has = |option: &str| drive.get(option).is_some_and(|value| value != "0");
    let unmet = NEEDS.iter().filter(|(option, needed)| has(option) && !has(needed));
    complaints.extend(unmet.map(|(option, needed)| format!("{option} requires {needed}")));
    complaints.iter().for_each(|complaint| warn!("{complaint}"));

    let is_limited_twice = ["mbps", "iops"]
        .iter()
        .any(|total| has(total) && (has(&format!("{total}_rd")) || has(&format!("{total}_wr"))));
    let is_odd_cdrom =
        drive.is_cdrom() && (has("snapshot") || has("format") || options::family(key) == "virtio");
    if !complaints.is_empty() || is_limited_twice || is_odd_cdrom {
        return Err(args::invalid(key, "unable to parse drive options"));
    }
    Ok(drive)
}
