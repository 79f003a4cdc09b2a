//! Which guests of the cluster use a volume.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io;
use std::sync::Mutex;

use drover_proto::Vmid;

use super::Node;
use super::cluster::Listed;
use super::drive::{same_volume, storage_of};

/// Each guest's volumes that are named for another VMID, read again only when its config has changed.
#[derive(Default)]
pub struct Borrowers(Mutex<BTreeMap<Vmid, (Listed, Vec<String>)>>);

impl Borrowers {
    /// One of `lender`'s volumes that another guest has attached, and that guest.
    pub fn of(
        &self,
        node: &Node,
        lender: Vmid,
        volumes: &[String],
    ) -> io::Result<Option<(String, Vmid)>> {
        self.on(node, &node.name, lender, volumes)
    }

    /// The same for volumes as the node `at` sees them.
    pub fn on(
        &self,
        node: &Node,
        at: &str,
        lender: Vmid,
        volumes: &[String],
    ) -> io::Result<Option<(String, Vmid)>> {
        let (list, storages) = (node.vmlist()?, node.storages()?);
        let mut known = crate::lock(&self.0);
        known.retain(|vmid, (read_at, _)| list.get(vmid) == Some(read_at));
        for (vmid, mut listed) in list.into_iter().filter(|(vmid, _)| *vmid != lender) {
            if let Entry::Vacant(unread) = known.entry(vmid) {
                let Some((home, config)) = node.listed_config(vmid, &listed)? else { continue };
                listed.node = home;
                let mut borrowed = config.volumes();
                borrowed
                    .retain(|volume| config.owner_of(volume).is_some_and(|owner| owner != vmid));
                unread.insert((listed, borrowed));
            }
        }
        // On another node, the same name on a local storage is another volume.
        let shared = |volume: &str| {
            storages.iter().any(|storage| {
                Some(storage.id.as_str()) == storage_of(volume) && storage.is_shared()
            })
        };
        Ok(known.iter().find_map(|(vmid, (listed, borrowed))| {
            let ours = |volume: &&String| {
                volumes.iter().any(|own| same_volume(own, volume))
                    && (listed.node.as_str() == at || shared(volume))
            };
            borrowed.iter().find(ours).map(|volume| (volume.clone(), *vmid))
        }))
    }
}
