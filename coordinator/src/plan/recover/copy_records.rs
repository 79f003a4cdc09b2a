//! Rebuilds the records of bases, replicas and presets, whose names end in the start of a digest.

use drover_proto::{ImageKey, pb};

use super::recoverable::Recoverable;
use crate::plan::cluster::{Cluster, Node, boot_disk};
use crate::plan::guest_spec::reservation_of;
use crate::plan::model::{Input, new_record};
use crate::plan::sources::{copy_name, template_guest_spec};
use crate::store::{GuestRecord, Reservation, Role};

/// Pads the key of an image that no file has named yet. Until one does, its base can only be pruned.
const UNKNOWN_KEY_TAIL: &str = "00000000000000000000000000000000000000000000000000000000";

/// Unset for a scratch VM, and for a copy that never became a template. `bases` are on record by now.
pub fn copy_record<'r>(
    input: &Input,
    cluster: &Cluster,
    found: &Recoverable,
    mut bases: impl Iterator<Item = &'r GuestRecord>,
) -> Option<GuestRecord> {
    let (guest, name) = (found.marked.guest, &found.marked.mark.name);
    let (stem, digest) = name.rsplit_once('-').filter(|_| guest.template)?;
    let storage = &boot_disk(guest).or(guest.disks.first())?.storage;
    let mut origin = None;
    let (role, source) = if stem.starts_with(&copy_name("base", "", "")) {
        let image = format!("{digest}{UNKNOWN_KEY_TAIL}").parse().ok()?;
        let source = format!("an image that the file does not name, on {storage}");
        (Role::Base { image, storage: storage.parse().ok()? }, source)
    } else if stem.starts_with(&copy_name("replica", "", "")) {
        let named = |it: &&&pb::Guest| copy_name("replica", &it.name, "") == stem;
        let same = |it: &&&pb::Guest| copy_name("replica", &it.name, &it.digest) == *name;
        let current = cluster.templates.iter().find(same);
        let original = current.or_else(|| cluster.templates.iter().find(named));
        let alone = guest.disks.iter().all(|disk| disk.storage == *storage);
        let role = Role::Replica {
            template: original.map_or(guest.vmid, |it| it.vmid).try_into().ok()?,
            digest: current.map_or(digest, |it| &it.digest).to_owned(),
            storage: storage.parse().ok().filter(|_| alone),
        };
        let source = current.map_or_else(
            || "a copy of a template that has changed or gone".to_owned(),
            |it| format!("a copy of template {} ({})", it.name, it.vmid),
        );
        (role, source)
    } else if let Some(image) = stem.strip_prefix(&copy_name("preset", "", "")) {
        let (linked_base, named) = (linked_base(guest), copy_name("base", image, "") + "-");
        let base = bases.find(|base| match linked_base {
            Some(vmid) => base.vmid.get() == vmid,
            None => base.name.starts_with(&named) && is_beside(base, guest, found.node),
        });
        origin =
            base.map(|base| pb::FromTemplate { uid: base.uid.to_string(), ..Default::default() });
        // Its name holds too little of its digest for a later plan to choose it.
        (Role::Preset { digest: digest.to_owned() }, "a preset".to_owned())
    } else {
        return None;
    };
    let mut record = GuestRecord {
        vmids: Some(input.base_vmids()),
        recipe: template_guest_spec(origin.map(pb::recipe::Origin::FromTemplate), &guest.node),
        promise: Reservation { disks: reservation_of(guest).disks, ..Default::default() },
        source,
        ..new_record(found.uid.clone(), found.node.id, found.vmid, name.parse().ok()?, role)
    };
    identify_base(&mut record, input, cluster);
    Some(record)
}

/// Completes a base that was recovered without its image's key, if this file names that image.
pub fn identify_base(record: &mut GuestRecord, input: &Input, cluster: &Cluster) -> bool {
    let Role::Base { image, storage } = &mut record.role else { return false };
    let Some(start) = image.strip_suffix(UNKNOWN_KEY_TAIL) else { return false };
    let fits = |key: &ImageKey| key.starts_with(start);
    let found = input.fleet.images().find_map(|(_, named)| {
        let lookup = input.image(named, cluster.name)?;
        Some((lookup.as_ref().ok().filter(|facts| fits(&facts.key))?.key.clone(), &named.name))
    });
    let Some((key, name)) = found else { return false };
    (*image, record.source) = (key, format!("image {name} imported to {storage}"));
    true
}

/// The VMID in `local-zfs:base-9000-disk-0/vm-700-disk-0` or `nfs:9000/base-9000-disk-0.raw/700/…`.
pub fn linked_base(guest: &pb::Guest) -> Option<u32> {
    let mut parents = boot_disk(guest)?.volume.rsplit_once('/')?.0.split([':', '/']).skip(1);
    parents.find_map(|part| part.strip_prefix("base-"))?.split('-').next()?.parse().ok()
}

/// Whether `guest`, on `node`, has its boot disk where this copy is.
pub fn is_beside(copy: &GuestRecord, guest: &pb::Guest, node: &Node) -> bool {
    boot_disk(guest).and_then(|disk| node.storage(&disk.storage)).is_some_and(|storage| {
        copy.promise.disks.contains_key(storage.id.as_str())
            && (storage.shared || copy.node() == guest.node)
    })
}
