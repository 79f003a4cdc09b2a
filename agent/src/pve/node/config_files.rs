//! Writes to VMs' config files, for the repairs that Proxmox has no command for.

use std::{fs, io};

use drover_proto::Vmid;

use super::Node;
use crate::pve::Config;

impl Node {
    /// Replaces the config in the folder of `node` in one step, unless it is no longer the one `seen`.
    pub(crate) fn edit_config(
        &self,
        node: &str,
        vmid: Vmid,
        seen: &Config,
        edit: impl FnOnce(&[u8]) -> Vec<u8>,
    ) -> io::Result<()> {
        let path = self.config_path(node, vmid);
        let old =
            self.read_bytes(&path)?.filter(|bytes| Config::parse(bytes).digest == seen.digest);
        let old =
            old.ok_or_else(|| io::Error::other(format!("{} has just changed", path.display())))?;
        let new = edit(&old);
        if new == old {
            return Ok(());
        }
        let written = self.access(&path, move |path| {
            let draft = path.with_extension("conf.tmp.drover");
            fs::write(&draft, new).and_then(|()| fs::rename(draft, path))
        });
        written.map_err(|why| io::Error::other(format!("cannot write {}: {why}", path.display())))
    }

    /// Hands a VM from one node to another, as the last act of a migration and HA's recovery both do.
    pub(crate) fn move_config(&self, vmid: Vmid, from: &str, to: &str) -> io::Result<()> {
        let target = self.config_path(to, vmid);
        self.access(&self.config_path(from, vmid), move |path| fs::rename(path, target)).map_err(
            |why| {
                io::Error::other(format!(
                    "cannot move the config of VM {vmid} from {from} to {to}: {why}"
                ))
            },
        )
    }
}
