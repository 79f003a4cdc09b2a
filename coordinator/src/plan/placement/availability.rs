//! What `ha` and `replicate` need of the storages that a VM's disks are on.

use drover_proto::pb;

use super::node_fit::FitCheck;
use crate::plan::cluster::Obstacle;
use crate::plan::model::list;
use crate::plan::replication::{ZFS, is_left_out};

impl<'a> FitCheck<'a> {
    /// The agents keep a replicated VM's `snippets` on every node.
    pub(super) fn high_availability(
        &mut self,
        storages: &[&'a pb::Storage],
        snippets: Option<&'a pb::Storage>,
    ) {
        let (spec, inventory) = (self.spec, self.node.inventory);
        let Some(ha) = spec.ha.as_ref().filter(|ha| ha.value) else { return };
        if let Some(failback) =
            spec.ha_options.get("failback").filter(|_| inventory.pve_version.starts_with("8."))
        {
            let obstacle = Obstacle::new(
                "ha",
                &failback.place,
                "`failback` needs Proxmox VE 9, which is missing",
            );
            self.obstacles.push(obstacle.hint("leave it out"));
        }
        let Some(local) = storages.iter().copied().chain(snippets).find(|storage| !storage.shared)
        else {
            return;
        };
        if spec.replicate.is_none() {
            let shared = inventory.storages.iter().filter(|s| s.shared).map(|s| &s.id);
            let otherwise = if local.r#type == ZFS { "add `replicate: true`, " } else { "" };
            self.obstacles.push(
                Obstacle::new(
                    "ha",
                    &ha.place,
                    format!("`ha` needs shared storage, but `{}` is local", local.id),
                )
                .detail(format!("shares {}", list(shared)))
                .hint(format!(
                    "put every disk and snippet on shared storage, {otherwise}or leave `ha` out"
                )),
            );
            return;
        }
        let is_shared = |id: &str| self.node.storage(id).is_some_and(|it| it.shared);
        let mut skipped = spec.data_disks.iter().filter(|disk| is_left_out(disk));
        if let Some(disk) =
            skipped.find(|disk| !disk.storage.as_ref().is_some_and(|id| is_shared(id)))
        {
            let what = format!(
                "HA could not start it elsewhere without data disk {}, which is not replicated",
                disk.name
            );
            self.obstacles.push(
                Obstacle::new("ha", &disk.place, what)
                    .hint("replicate that too, or put it on shared storage"),
            );
        }
    }

    pub(super) fn replication(&mut self, storages: &[&'a pb::Storage], is_linked: bool) {
        let Some(replicate) = &self.spec.replicate else { return };
        let is_exempt = |id: &str| {
            let mut left_out = self.spec.data_disks.iter().filter(|disk| is_left_out(disk));
            left_out.any(|disk| disk.storage.as_ref().is_some_and(|it| it.as_str() == id))
        };
        let local = Vec::from_iter(storages.iter().filter(|it| !it.shared));
        let zfs =
            list(self.node.storages_for("images").filter(|it| it.r#type == ZFS).map(|it| &it.id));
        let (what, hint) = match local.iter().find(|it| it.r#type != ZFS && !is_exempt(&it.id)) {
            Some(other) => (
                format!("`replicate` needs ZFS, but `{}` is {}", other.id, other.r#type),
                format!("set `storage`; those on ZFS are {zfs}"),
            ),
            None if !local.iter().any(|it| it.r#type == ZFS) => (
                "`replicate` finds no disk on local ZFS".into(),
                "shared storage needs none; leave it out".into(),
            ),
            None if self
                .spec
                .boot_disk_options
                .get("replicate")
                .is_some_and(|on| on.value == "0") =>
            {
                (
                    "`replicate` would leave out the boot disk".into(),
                    "take `replicate` out of `disk_options`".into(),
                )
            }
            None if is_linked => {
                ("Proxmox cannot replicate a linked clone".into(), "use `clone: full`".into())
            }
            None => return,
        };
        self.obstacles.push(Obstacle::new("replicate", &replicate.place, what).hint(hint));
    }
}
