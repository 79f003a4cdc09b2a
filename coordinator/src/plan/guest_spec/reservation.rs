//! What a guest takes from its node, counted from the moment it is planned.

use drover_proto::{Size, StorageId, pb};

use crate::plan::cluster::{SizedDisk, vcpus_of};
use crate::plan::model::from_inventory;
use crate::store::Reservation;

/// The reservation of a guest that has these disks and never runs.
pub fn reserve_disks(sizes: &[SizedDisk]) -> Result<Reservation, pb::Problem> {
    for (storage, _) in sizes {
        from_inventory(storage.id.parse::<StorageId>())?;
    }
    Ok(add_disks(Reservation::default(), sizes.iter().map(|(it, bytes)| (&*it.id, *bytes))))
}

/// What a guest holds now.
pub fn reservation_of(guest: &pb::Guest) -> Reservation {
    let (memory, vcpus) = (Size::from_mib(guest.memory_mib), vcpus_of(guest));
    let disks = guest.disks.iter().map(|disk| (&*disk.storage, disk.bytes));
    add_disks(Reservation { memory, vcpus, ..Default::default() }, disks)
}

pub fn add_disks<'a>(
    mut sums: Reservation,
    disks: impl Iterator<Item = (&'a str, u64)>,
) -> Reservation {
    // A disk that is a path on the host is on no storage.
    for (id, bytes) in disks.filter_map(|(id, bytes)| Some((id.parse().ok()?, bytes))) {
        let sum: &mut Size = sums.disks.entry(id).or_default();
        sum.0 = sum.0.saturating_add(bytes);
    }
    sums
}
