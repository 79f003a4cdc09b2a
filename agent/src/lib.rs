//! drover's agent: runs `qm` on one Proxmox VE node.

pub mod images;
