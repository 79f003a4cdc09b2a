//! What Proxmox's storage plugins make of a file's name.

/// `snap-NAME-vm-100-disk-0.qcow2`: a snapshot in a volume chain on file storage. It holds a live
/// disk's data, no config names it, and Proxmox neither lists nor frees it as a volume.
pub fn is_snapshot_file(name: &str) -> bool {
    name.starts_with("snap-") && name.ends_with(".qcow2")
}
