//! The recipe and promise that a VM which exists has after a change.

use std::collections::BTreeMap;

use drover_proto::{Size, StorageId, pb};

use super::asked::Change;
use super::diff::Kept;
use super::obstacle::{Obstacle, storage_for};
use super::view::{Node, boot_disk, is_settled};
use super::{recipe, route};
use crate::fleet::{At, DataDisk, VmSpec};
use crate::store::Promise;

/// One storage per data disk. Those in `staying` exist, and keep theirs; the others go beside the boot disk.
pub fn data_storages<'a>(
    spec: &'a VmSpec,
    node: &Node<'a>,
    boot: Option<&'a str>,
    staying: impl Fn(&DataDisk) -> Option<&'a str>,
) -> Result<Vec<&'a str>, Obstacle<'a>> {
    let storage_of = |disk: &'a At<DataDisk>| {
        if let Some(storage) = staying(disk) {
            return Ok(storage);
        }
        let storage = match (disk.storage.as_ref().or(spec.storage.as_ref()), boot) {
            (Some(id), _) => storage_for(node, id, "images", &id.place),
            (None, Some(id)) => storage_for(node, id, "images", &disk.place),
            (None, None) => route::default_storage(spec, node, |_| true),
        };
        storage.map(|storage| storage.id.as_str())
    };
    spec.data_disks.iter().map(storage_of).collect()
}

pub fn boot_storage(guest: Option<&pb::Guest>) -> Option<&str> {
    guest.and_then(boot_disk).map(|disk| disk.storage.as_str())
}

/// The NICs are the VM's own, so a file that names none leaves them as they are.
pub fn carry_nics(kept: &Kept, changes: &[Change], old: &pb::Settings, new: &mut pb::Settings) {
    let changed = |key: &str| changes.iter().any(|change| change.key == key);
    if changed("networks") || (changed("ip") && kept.vm.spec.networks.is_some()) {
        new.nics.take_if(|_| kept.vm.spec.networks.is_none());
        return;
    }
    new.nics.clone_from(&old.nics);
    if let Some(first) = new.nics.as_mut().and_then(|nics| nics.list.first_mut()) {
        first.mac = kept.vm.mac.as_deref().cloned();
    }
}

/// What cloud-init did at first boot stays as it was; only name servers follow the file.
pub fn carry_cloud_init(built: Option<&pb::CloudInit>, managed: bool, new: &mut pb::Settings) {
    let fresh = new.cloud_init.take().unwrap_or_default();
    let has_address = new
        .nics
        .iter()
        .flat_map(|nics| &nics.list)
        .any(|nic| nic.ipv4.is_some() || nic.ipv6.is_some());
    if built.is_none() && !has_address && fresh.nameservers.is_empty() && fresh.search.is_empty() {
        return;
    }
    let mut init = built.cloned().unwrap_or_default();
    (init.nameservers, init.search) = (fresh.nameservers, fresh.search);
    if !managed {
        // Its snippets stay, since it does not start without them.
        (init.user, init.password, init.ssh_keys) = (None, None, Vec::new());
    }
    new.cloud_init = Some(init);
}

/// With whether the guest-agent channel has to be on. A default that was chosen at build time stands.
pub fn readiness(
    kept: &Kept,
    changes: &[Change],
    old: &pb::Recipe,
    template: Option<&pb::Guest>,
) -> (pb::Readiness, bool) {
    let spec = &*kept.vm.spec;
    let changed = |key: &str| changes.iter().any(|change| change.key == key);
    let (mut ready, needs_agent) = recipe::readiness(spec, template);
    if let Some(old) = old.ready.as_ref().filter(|_| spec.ready.is_none() && !changed("ready")) {
        ready.kind = old.kind;
    }
    let had_agent = old.settings.as_ref().is_some_and(|settings| settings.guest_agent);
    let asks_anew = spec.ready.is_some() && (changed("ready") || changed("networks"));
    (ready, had_agent || (needs_agent && asks_anew))
}

/// What a guest holds now.
pub fn held_by(guest: &pb::Guest) -> Promise {
    Promise {
        memory: Size::from_mib(guest.memory_mib),
        vcpus: guest.cores.saturating_mul(guest.sockets.max(1)),
        disks: grown(BTreeMap::new(), guest.disks.iter().map(|disk| (&*disk.storage, disk.bytes))),
    }
}

/// What it will hold with `settings`, once its disks have gained `growth`.
pub fn promise(kept: &Kept, settings: &pb::Settings, growth: &[(String, u64)]) -> Promise {
    let guest = kept.guest.filter(|_| is_settled(kept.record));
    let held = guest.map_or_else(|| kept.record.promise.clone(), held_by);
    let cores = settings.cores.or(kept.guest.map(|guest| guest.cores));
    let sockets = settings.sockets.or(kept.guest.map(|guest| guest.sockets)).unwrap_or(1);
    Promise {
        memory: settings.memory_mib.map_or(held.memory, Size::from_mib),
        vcpus: cores.map_or(held.vcpus, |cores| cores.saturating_mul(sockets.max(1))),
        disks: grown(held.disks, growth.iter().map(|(id, bytes)| (id.as_str(), *bytes))),
    }
}

fn grown<'a>(
    mut disks: BTreeMap<StorageId, Size>,
    growth: impl Iterator<Item = (&'a str, u64)>,
) -> BTreeMap<StorageId, Size> {
    // A disk that is a path on the host is on no storage.
    for (id, bytes) in growth.filter_map(|(id, bytes)| Some((id.parse().ok()?, bytes))) {
        let sum: &mut Size = disks.entry(id).or_default();
        sum.0 = sum.0.saturating_add(bytes);
    }
    disks
}
