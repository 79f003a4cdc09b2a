//! The machine type, the CPU model and the firmware.

use anyhow::{Result, bail};

use crate::node::Node;
use crate::pve::config::Config;
use crate::pve::props::Props;
use crate::pve::qemu::{self, Release};
use crate::pve::{cpu, task};

const MODELS_OF_32_BITS: [&str; 8] =
    ["486", "athlon", "coreduo", "kvm32", "pentium", "pentium2", "pentium3", "qemu32"];

/// A type such as `pc-q35-9.2+pve1`, in its parts.
pub struct MachineType {
    /// `pc-q35-9.2`, or just `q35`.
    pub name: String,
    pub release: Option<Release>,
    revision: u32,
}

impl MachineType {
    pub fn of(config: &Config) -> Self {
        let text = Props::parse(config.get("machine").unwrap_or_default(), &["type"]).head;
        let text = text.trim_end_matches(".pxe");
        let (name, revision) = text.split_once("+pve").unwrap_or((text, "0"));
        Self {
            name: name.to_owned(),
            release: name.rsplit_once('-').and_then(|(_, version)| Release::parse(version)),
            revision: revision.parse().unwrap_or(u32::MAX),
        }
    }

    pub fn is_q35(&self) -> bool {
        self.name.contains("q35")
    }
}

pub fn check_version(node: &Node, config: &Config) -> Result<()> {
    let MachineType { name, release: Some(release), revision } = MachineType::of(config) else {
        return Ok(());
    };
    let refusal = format!(
        "too old to run machine type '{name}+pve{revision}', please upgrade node '{}'",
        node.spec.name
    );
    if release > qemu::release(node) {
        bail!("Installed QEMU version '{}' is {refusal}", qemu::version(node));
    }
    let last = release.last_revision(node);
    if revision > last {
        bail!("Installed qemu-server (max feature level for {release} is pve{last}) is {refusal}");
    }
    Ok(())
}

pub fn check_firmware(node: &Node, config: &Config) -> Result<()> {
    let model = cpu::reported_model(node, config.get("cpu").unwrap_or("kvm64"));
    let model = model.map_err(anyhow::Error::msg)?;
    if config.get("bios") != Some("ovmf") {
        return Ok(());
    }
    if MODELS_OF_32_BITS.contains(&model.as_str()) {
        bail!("OVMF (UEFI) BIOS is not supported on 32-bit CPU types");
    }
    if config.get("efidisk0").is_none() {
        task::log_warning("no efidisk configured! Using temporary efivars disk.");
    }
    Ok(())
}
