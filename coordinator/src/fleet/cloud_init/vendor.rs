//! Vendor data for cloud-init, which Proxmox's own user data goes with.

use super::config::{self, HEADER};
use super::part::{CONFIG, Part};
use super::{conflicts, mime};
use crate::fleet::CloudInit;
use crate::fleet::read::values::Checked;

/// From one cloud-config or script. What needs nothing added is sent as it is.
pub fn document(init: &CloudInit, text: String) -> Checked<String> {
    let config = text.starts_with(HEADER).then(|| config::parse(&text)).transpose()?;
    let entries = match config {
        Some(config) if conflicts::shares_lists(init, &config) => {
            config::joining_lists(config.entries().to_vec())
        }
        _ if init.packages.is_empty() => return Ok(text),
        Some(config) => config.entries().to_vec(),
        None => config::script_files([("per-instance/drover-user-data".to_owned(), &*text)]),
    };
    config::with_packages(init, entries)
}

/// The user's parts, then one of drover's. That is last, since a later part replaces lists.
pub fn message(init: &CloudInit, parts: Vec<Part>) -> Checked<String> {
    // cloud-init saves a vendor's per-boot, per-instance and per-once scripts where none is run.
    let timed = parts.iter().zip(1..).filter_map(|(part, number)| {
        let name = part.filename.clone().unwrap_or_else(|| format!("part-{number:03}"));
        Some((format!("{}/{name}", part.script_folder()?), part.text()?))
    });
    let ours = config::with_packages(init, config::joining_lists(config::script_files(timed)))?;
    let others = parts.into_iter().filter(|part| part.script_folder().is_none());
    let ours = Part::new(CONFIG, ours).named(Some("drover"));
    Ok(mime::write(&others.chain([ours]).collect::<Vec<_>>()))
}
