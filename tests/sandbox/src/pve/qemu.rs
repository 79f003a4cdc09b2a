//! The node's QEMU, and the machines that it can run.

use std::fmt;

use anyhow::{Result, bail};

use super::props::Props;
use crate::files;
use crate::node::Node;

/// A test writes a version here, such as `8.1.5`, to give a node another QEMU.
const VERSION_FILE: &str = "etc/qemu-version";

pub fn version(node: &Node) -> String {
    match files::text(&node.path(VERSION_FILE)).trim() {
        "" if node.is_pve9() => "10.1.2".to_owned(),
        "" => "9.2.0".to_owned(),
        written => written.to_owned(),
    }
}

/// A major and a minor version.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct Release(pub u32, pub u32);

pub fn release(node: &Node) -> Release {
    Release::parse(&version(node)).unwrap_or_default()
}

impl Release {
    pub fn parse(version: &str) -> Option<Self> {
        let mut numbers = version.split('.').map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }

    /// The highest `+pveN` of this release's machine types.
    pub fn last_revision(self, node: &Node) -> u32 {
        match self {
            Self(4, 1) => 2,
            Self(9, 2) => 1,
            Self(10, 0) if node.is_pve9() => 1,
            Self(11, 0) if node.is_pve9() => 2,
            _ => 0,
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{}", self.0, self.1)
    }
}

/// Checks the IOMMU of a `machine` value against its type.
pub fn check_iommu(machine: &str) -> Result<()> {
    let machine = Props::parse(machine, &["type"]);
    match (machine.get("viommu"), machine.get("aw-bits")) {
        (Some("intel"), _) if !machine.head.contains("q35") => {
            bail!("to use Intel vIOMMU please set the machine type to q35")
        }
        (Some("intel"), Some(bits)) if !matches!(bits, "39" | "48") => {
            bail!("Intel vIOMMU supports only 39 or 48 bits as address width")
        }
        (None, Some(_)) => bail!("cannot set aw-bits if no vIOMMU is configured"),
        _ => Ok(()),
    }
}

/// Checks the clipboard of a `vga` value against its type.
pub fn check_clipboard(vga: &str) -> Result<()> {
    let display = Props::parse(vga, &["type"]);
    let kind = &display.head;
    if display.get("clipboard").is_some() && (kind == "none" || kind.starts_with("serial")) {
        bail!("vga type {kind} is not compatible with VNC clipboard");
    }
    Ok(())
}
