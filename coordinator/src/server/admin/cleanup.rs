//! Drops old events and history, unused images and expired tokens, every hour.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::images::ImageStore;
use crate::server::auth::join_tokens;
use crate::server::prelude::*;

const INTERVAL: Duration = Duration::from_secs(3600);
const DAY_MS: i64 = 24 * 3600 * 1000;
/// For an upload that was never applied, or an image whose import was given up.
const UNUSED_IMAGE_LIFE: Duration = Duration::from_secs(7 * 86_400);

pub async fn run(coordinator: Arc<Coordinator>) {
    loop {
        // Under the lock, so that no apply comes to rely on an image as it goes.
        or_log(coordinator.edit(|state| {
            remove_unused_images(&coordinator.images, &state.records);
            let mut changes = join_tokens::revoke(&state.records, |it| it.expires_ms < now_ms());
            // The store itself limits events and history by number.
            if let Some(days) = coordinator.settings.retention_days {
                changes.push(Change::Expire(now_ms() - i64::from(days.get()) * DAY_MS));
            }
            state.commit(changes)
        }));
        tokio::time::sleep(INTERVAL).await;
    }
}

fn remove_unused_images(images: &ImageStore, records: &Records) {
    let of_bases = records.guests.values().filter_map(GuestRecord::base_image);
    // Only `image prune` removes a bake, since nothing could bring it back as it was.
    let baked = records.images.values().filter(|it| it.bake().is_some()).map(|it| &it.key);
    let for_scaling = records.images_for_scaling().map(|(key, _)| key);
    let used = BTreeSet::from_iter(of_bases.chain(baked).chain(for_scaling));
    let stored = images.list().into_iter().flat_map(|it| it.blob.key.parse::<ImageKey>());
    for key in stored.filter(|key| !used.contains(key) && images.age(key) > UNUSED_IMAGE_LIFE) {
        match images.remove(&key) {
            Ok(()) => tracing::info!("removed image {key:.12}, which no base uses"),
            Err(failure) => tracing::warn!("{failure}"),
        }
    }
}
