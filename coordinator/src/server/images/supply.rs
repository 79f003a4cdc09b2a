//! Where the node of a base can read its image.

use drover_proto::pb::{ImageSupply, image_supply::Source};

use crate::images::ImageStore;
use crate::server::prelude::*;

/// The bases that are being made from an image.
pub fn importing_bases<'a>(
    records: &'a Records,
    key: &'a ImageKey,
) -> impl Iterator<Item = &'a GuestRecord> {
    records.restless().filter(move |it| it.base_image() == Some(key) && it.is_being_built())
}

/// Unset while the image has yet to be fetched.
pub fn for_base(images: &ImageStore, records: &Records, base: &GuestRecord) -> Option<ImageSupply> {
    let image = records.image_of(base);
    let (source, size) = if let Some(file) = image.and_then(|it| readable_volume(it, base)) {
        (Source::Volume(file.clone()), image?.virtual_size.unwrap_or_default())
    } else if let Some(stored) = images.get(base.base_image()?) {
        (Source::Blob(stored.blob), stored.virtual_size)
    } else {
        // To withdraw an order that its node has taken would undo an import that is under way.
        let announced = image.filter(|_| base.current_report().is_some())?;
        (Source::Blob(announced.blob.clone()?), announced.virtual_size?)
    };
    let is_stored = matches!(source, Source::Blob(_));
    let stored_at = is_stored.then(|| images.path(base.base_image()?).to_str().map(str::to_owned));
    let stored_at = stored_at.flatten().unwrap_or_default();
    Some(ImageSupply { source: Some(source), virtual_bytes: size.0, stored_at })
}

/// The volume itself, if the base's node has it and it needs no unpacking or checking.
fn readable_volume<'a>(image: &'a ImageRecord, base: &GuestRecord) -> Option<&'a pb::VolumeFile> {
    let ImageSource::Volume { node, file, shared, packed, checksum, gone } = &image.source else {
        return None;
    };
    (!packed && checksum.is_none() && !gone && (*shared || *node == base.driver_id()))
        .then_some(file)
}

/// For a node that asks for an image. If only an earlier leader had it, this one now has to fetch it too.
pub fn expect_stored(coordinator: &Coordinator, key: &ImageKey) -> Result<()> {
    if coordinator.images.get(key).is_some() {
        return Ok(());
    }
    coordinator.edit(|state| {
        let announced = state.records.images.get(key).filter(|image| image.blob.is_some());
        let withdrawn = announced.map(|image| ImageRecord { blob: None, ..image.clone() });
        state.commit(Vec::from_iter(withdrawn.map(Change::PutImage)))
    })?;
    Err(Status::unavailable("the coordinator is fetching the image again"))
}
