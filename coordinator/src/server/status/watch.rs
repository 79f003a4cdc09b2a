//! A stream of updates, each of which holds only what has changed in the status.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{Stream, stream};

use super::snapshot;
use crate::server::prelude::*;
use crate::server::target::Target;

const MIN_PAUSE: Duration = Duration::from_millis(50);
/// A watcher of many VMs pauses this many times as long as its last snapshot took, up to `MAX_PAUSE`.
const PAUSE_FACTOR: u32 = 8;
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// Downloads and disconnected nodes change the status without a report.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// An update is worked out only when the last has been taken, so nothing piles up for a slow watcher.
pub fn watch(
    coordinator: Arc<Coordinator>,
    target: Target,
) -> impl Stream<Item = Result<pb::StatusReply>> {
    let watcher = (coordinator.wake.watchers.subscribe(), coordinator, target, None, MIN_PAUSE);
    stream::unfold(watcher, |(mut changes, coordinator, target, sent, mut pause)| async move {
        loop {
            if sent.is_some() {
                tokio::time::sleep(pause).await;
                _ = tokio::time::timeout(POLL_INTERVAL, changes.changed()).await;
            }
            let began = Instant::now();
            let now = snapshot(&coordinator, &target);
            pause = (began.elapsed() * PAUSE_FACTOR).clamp(MIN_PAUSE, MAX_PAUSE);
            if sent.as_ref() != Some(&now) {
                let update = difference(&sent.unwrap_or_default(), &now);
                return Some((Ok(update), (changes, coordinator, target, Some(now), pause)));
            }
        }
    })
}

fn difference(sent: &pb::StatusReply, now: &pb::StatusReply) -> pb::StatusReply {
    let mut before: HashMap<&str, &pb::VmStatus> =
        sent.vms.iter().map(|vm| (vm.uid.as_str(), vm)).collect();
    let vms =
        now.vms.iter().filter(|vm| before.remove(vm.uid.as_str()) != Some(vm)).cloned().collect();
    pb::StatusReply {
        vms,
        removed: before.into_keys().map(str::to_owned).collect(),
        transfers: now.transfers.clone(),
        settled: now.settled,
        halts: now.halts.clone(),
    }
}
