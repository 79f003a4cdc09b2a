//! Which guests of the cluster use a volume.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io;

use drover_proto::Vmid;
use parking_lot::Mutex;

use super::storage::{Storage, find};
use super::{Listed, Node, is_among, storage_of};

/// Each guest's volumes that are named for another VMID, read again only when its config has changed.
#[derive(Default)]
pub struct VolumeUsers(Mutex<BTreeMap<Vmid, (Listed, Vec<String>)>>);

impl VolumeUsers {
    /// One of `owner`'s volumes that another guest has attached, and that guest.
    pub fn of(
        &self,
        node: &Node,
        owner: Vmid,
        volumes: &[String],
    ) -> io::Result<Option<(String, Vmid)>> {
        self.on(node, &node.name, owner, volumes)
    }

    /// The same for volumes as the node `at` sees them.
    pub fn on(
        &self,
        node: &Node,
        at: &str,
        owner: Vmid,
        volumes: &[String],
    ) -> io::Result<Option<(String, Vmid)>> {
        let (list, storages) = (node.vmlist()?, node.storages()?);
        let mut known = self.0.lock();
        known.retain(|vmid, (read_at, _)| list.get(vmid) == Some(read_at));
        for (vmid, mut listed) in list.into_iter().filter(|(vmid, _)| *vmid != owner) {
            if let Entry::Vacant(unread) = known.entry(vmid) {
                let Some((home, config)) = node.listed_config(vmid, &listed)? else { continue };
                listed.node = home;
                let mut foreign = config.volumes();
                foreign.retain(|volume| config.owner_of(volume).is_some_and(|it| it != vmid));
                unread.insert((listed, foreign));
            }
        }
        // On another node, the same name on a local storage is another volume.
        let shared = |it: &str| find(&storages, storage_of(it)).is_some_and(Storage::is_shared);
        Ok(known.iter().find_map(|(vmid, (listed, foreign))| {
            let ours = |volume: &&String| {
                is_among(volumes, volume) && (listed.node.as_str() == at || shared(volume))
            };
            foreign.iter().find(ours).map(|volume| (volume.clone(), *vmid))
        }))
    }
}
