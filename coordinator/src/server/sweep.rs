//! Limits on what the coordinator keeps beside its records. The store trims its own events and history.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use drover_proto::{ImageKey, now_ms};
use tonic::Status;

use super::hub::{Hub, State};
use crate::store::{Change, Role};

/// For an upload that was never applied, or an image whose import was given up.
const UNUSED_IMAGE_LIFE: Duration = Duration::from_secs(7 * 86_400);
const BETWEEN_SWEEPS: Duration = Duration::from_secs(3600);

pub async fn run(hub: Arc<Hub>) {
    loop {
        if let Err(status) = hub.change(|state| sweep(&hub, state)) {
            tracing::error!("{}", status.message());
        }
        tokio::time::sleep(BETWEEN_SWEEPS).await;
    }
}

/// Under the lock, so that no apply comes to rely on an image as it goes.
fn sweep(hub: &Hub, state: &mut State) -> Result<(), Status> {
    let mut used = BTreeSet::new();
    for record in state.records.guests.values() {
        if let Role::Base { image, .. } = &record.role {
            used.insert(image);
        }
    }
    let stored = hub.images.list().into_iter().flat_map(|it| it.blob.key.parse::<ImageKey>());
    for key in stored.filter(|key| !used.contains(key) && hub.images.age(key) > UNUSED_IMAGE_LIFE) {
        match hub.images.remove(&key) {
            Ok(()) => tracing::info!("removed image {key:.12}, of which there is no base"),
            Err(failure) => tracing::warn!("{failure}"),
        }
    }
    let spent = state.records.tokens.values().filter(|token| token.expires_ms < now_ms());
    let changes = spent.map(|token| Change::DropToken(token.id.clone())).collect();
    state.commit(changes)
}
