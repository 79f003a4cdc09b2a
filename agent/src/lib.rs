//! drover's agent: runs `qm` on one Proxmox VE node.
