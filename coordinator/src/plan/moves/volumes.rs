//! A VM's volumes, and which of them Proxmox can send to another node.

use drover_proto::pb;
use drover_proto::pb::disk::Kind;

use super::mover::{Blocked, Mover};
use crate::plan::cluster::Node;
use crate::plan::erasure::owner_of;
use crate::plan::sources::can_migrate;

/// The local storage types that `qm migrate` takes a volume from.
const MIGRATABLE: [&str; 5] = ["dir", "btrfs", "zfspool", "lvmthin", "lvm"];

#[derive(Clone, Copy)]
pub struct Volume<'a> {
    pub id: &'a str,
    /// On the VM's own node.
    pub storage: &'a pb::Storage,
    /// Unset for a CD, and for a volume that is not attached.
    pub disk: Option<&'a pb::Disk>,
    pub bytes: u64,
}

pub fn storage_of(volume: &str) -> &str {
    volume.split_once(':').map_or("", |(storage, _)| storage)
}

/// Frees a local volume, on whichever node it is run. `pvesm free` would take that node's volume of the same name.
pub fn free_command(node: &str, volume: &str) -> String {
    let path = format!("/nodes/{node}/storage/{}/content/{volume}", storage_of(volume));
    format!("pvesh delete {}", shlex::try_quote(&path).unwrap_or_default())
}

/// Every volume that its config names.
pub fn volumes_of<'a>(mover: &Mover<'a>, node: &Node<'a>) -> Result<Vec<Volume<'a>>, Blocked> {
    let volume = |id: &'a String| {
        let Some(storage) = node.storage(storage_of(id)).filter(|it| it.trouble.is_empty()) else {
            let why = format!("the storage of {id} cannot be used");
            return Blocked::err(why, format!("see `pvesm status` on {}", node.name()));
        };
        let disk = mover.guest.disks.iter().find(|disk| disk.volume == *id);
        let listed = || storage.volumes.iter().find(|it| it.id == *id).map_or(0, |it| it.bytes);
        Ok(Volume { id, storage, disk, bytes: disk.map_or_else(listed, |disk| disk.bytes) })
    };
    mover.guest.volumes.iter().map(volume).collect()
}

impl Volume<'_> {
    pub fn kind(&self) -> Option<Kind> {
        self.disk.map(pb::Disk::kind)
    }

    /// Its key in the config, or else its id.
    pub fn label(&self) -> &str {
        self.disk.map_or(self.id, |disk| &disk.key)
    }

    /// Fails unless a migration can take this local volume to the storage `to`. Only what a running VM
    /// writes to is mirrored, and so can change its format.
    pub fn check_sendable(
        &self,
        mover: &Mover,
        to: &pb::Storage,
        live: bool,
    ) -> Result<(), Blocked> {
        let (Self { id, storage: from, .. }, label, guest) = (self, self.label(), mover.guest);
        let copy_first = || {
            format!(
                "`drover move {} --storage ID` first, to a shared storage or another local one",
                mover.target()
            )
        };
        if id.contains(":iso/") {
            let hint = format!(
                "eject it in Proxmox (`qm config {}` shows the drive), or put the file on shared storage",
                guest.vmid
            );
            return Blocked::err(format!("it holds the local CD {id}"), hint);
        }
        if let Some(owner) = owner_of(id).filter(|owner| *owner != guest.vmid) {
            return Blocked::err(
                format!("{label} is a local disk of VMID {owner}"),
                "detach it, or put it on shared storage",
            );
        }
        if id.contains(":base-") || id.contains("/base-") {
            let why = format!("{label} is a linked clone on the local storage {}", from.id);
            return Blocked::err(why, format!("make it a full copy with {}", copy_first()));
        }
        let is_raw = self
            .disk
            .map_or(!id.ends_with(".qcow2") && !id.ends_with(".vmdk"), |disk| disk.format == "raw");
        let is_mirrored = live && matches!(self.kind(), Some(Kind::Data | Kind::Efi));
        let keeps_format =
            if is_raw { can_migrate(from, to) } else { from.file_based && to.file_based };
        if !MIGRATABLE.contains(&from.r#type.as_str()) || !(is_mirrored || keeps_format) {
            let why = format!(
                "Proxmox cannot send {label} from {} ({}) to {} ({})",
                from.id, from.r#type, to.id, to.r#type
            );
            return Blocked::err(why, format!("run {}", copy_first()));
        }
        let sends_snapshots =
            !is_raw || (matches!(&*from.r#type, "zfspool" | "btrfs") && from.r#type == to.r#type);
        if guest.snapshots > 0
            && !sends_snapshots
            && matches!(self.kind(), Some(Kind::Data | Kind::Efi | Kind::Tpm))
        {
            return Err(has_snapshots(mover, &format!("send those of {label} from {}", from.id)));
        }
        Ok(())
    }

    /// Fails if this is a cloud-init volume whose name is taken in `to`, on the target. Any other gets another name.
    pub fn check_name(
        &self,
        mover: &Mover,
        target: &Node,
        to: &pb::Storage,
    ) -> Result<(), Blocked> {
        let name = format!("vm-{}-cloudinit", mover.guest.vmid);
        match to
            .volumes
            .iter()
            .filter(|_| self.kind() == Some(Kind::CloudInit))
            .find(|it| it.id.contains(&name))
        {
            Some(stale) => Blocked::err(
                format!("an old {} is in the way", stale.id),
                format!("run `{}`", free_command(target.name(), &stale.id)),
            ),
            None => Ok(()),
        }
    }
}

pub fn has_snapshots(mover: &Mover, cannot: &str) -> Blocked {
    let pb::Guest { vmid, node, .. } = mover.guest;
    let hint =
        format!("see `qm listsnapshot {vmid}` on {node}, and remove them with `qm delsnapshot`");
    Blocked::new(format!("it has snapshots, and Proxmox cannot {cannot}"), hint)
}
