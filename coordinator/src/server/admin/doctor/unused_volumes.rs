//! Which of a storage's volumes hold no guest's data.

use std::collections::BTreeSet;

use drover_proto::{is_snapshot_file, pb};

/// The volumes that no config names, and that are no part of one that is in use.
pub fn unused<'a>(storage: &'a pb::Storage, guests: &[&pb::Guest]) -> Vec<&'a pb::Volume> {
    let named = guests.iter().flat_map(|guest| &guest.volumes);
    let named = named.filter_map(|id| id.strip_prefix(&storage.id)?.strip_prefix(':'));
    // A linked clone's id spells out its base, in the config or in the storage's list or both.
    let bases = storage.volumes.iter().filter_map(|volume| Some(path(volume).rsplit_once('/')?.0));
    let used: BTreeSet<&str> = named.chain(bases).flat_map(|path| path.split('/')).collect();
    let is_used = |name: &str| {
        used.contains(name)
            || is_snapshot_file(name)
            || vmdk_descriptor(name).is_some_and(|descriptor| used.contains(descriptor.as_str()))
    };
    let name = |volume: &'a pb::Volume| path(volume).rsplit('/').next().unwrap_or_default();
    storage.volumes.iter().filter(|volume| !is_used(name(volume))).collect()
}

fn path(volume: &pb::Volume) -> &str {
    volume.id.split_once(':').map_or(&volume.id, |(_, path)| path)
}

/// `a.vmdk` for the files that hold its data: `a-flat.vmdk`, or `a-s001.vmdk` and `a-f001.vmdk` on.
fn vmdk_descriptor(name: &str) -> Option<String> {
    let (disk, part) = name.strip_suffix(".vmdk")?.rsplit_once('-')?;
    let numbered = part.strip_prefix(['s', 'f']).is_some_and(|it| it.parse::<u32>().is_ok());
    (part == "flat" || numbered).then(|| format!("{disk}.vmdk"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unused_of(listed: &[&str], named: &[&str]) -> Vec<String> {
        let volume = |id: &&str| pb::Volume { id: format!("s:{id}"), ..Default::default() };
        let volumes = listed.iter().map(volume).collect();
        let storage = pb::Storage { id: "s".into(), volumes, ..Default::default() };
        let volumes = named.iter().map(ToString::to_string).collect();
        let guest = pb::Guest { volumes, ..Default::default() };
        unused(&storage, &[&guest]).iter().map(|volume| volume.id.clone()).collect()
    }

    #[test]
    fn the_parts_of_a_disk_are_in_use_with_it() {
        let listed = [
            "100/snap-monday-vm-100-disk-0.qcow2",
            "100/vm-100-disk-1-flat.vmdk",
            "100/vm-100-disk-1-s002.vmdk",
            "100/vm-100-disk-2-flat.vmdk",
            "100/vm-100-disk-3.raw",
            "900/base-900-disk-0.qcow2",
        ];
        let named = [
            "s:900/base-900-disk-0.qcow2/100/vm-100-disk-0.qcow2",
            "s:100/vm-100-disk-1.vmdk",
            "s2:100/vm-100-disk-3.raw",
        ];
        let expected = ["s:100/vm-100-disk-2-flat.vmdk", "s:100/vm-100-disk-3.raw"];
        assert_eq!(unused_of(&listed, &named), expected);
    }

    #[test]
    fn a_base_is_in_use_while_the_storage_lists_a_clone_of_it() {
        let listed = ["base-900-disk-0", "base-900-disk-0/vm-100-disk-0", "base-901-disk-0"];
        assert_eq!(unused_of(&listed, &["s:vm-100-disk-0"]), ["s:base-901-disk-0"]);
    }
}
