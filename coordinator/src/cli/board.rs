//! What a watch has learnt so far. Times count from its start and are passed in.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use drover_proto::pb;

/// A rate is the mean over about this long.
const WINDOW: Duration = Duration::from_secs(10);

/// A rate over less than this is noise.
const SHORTEST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Board {
    /// By uid.
    pub vms: BTreeMap<String, Tracked>,
    pub transfers: Vec<(pb::Transfer, Meter)>,
    pub settled: bool,
}

pub struct Tracked {
    pub vm: pb::VmStatus,
    /// When it came to its present step.
    pub since: Duration,
    pub meter: Meter,
}

#[derive(Default)]
pub struct Changes {
    pub vms: Vec<pb::VmStatus>,
    pub removed: Vec<pb::VmStatus>,
}

impl Board {
    /// `whole` says that a VM not in `update` is gone.
    pub fn absorb(&mut self, update: pb::StatusReply, whole: bool, now: Duration) -> Changes {
        let mut gone = update.removed;
        if whole {
            let present: BTreeSet<&String> = update.vms.iter().map(|vm| &vm.uid).collect();
            gone.extend(self.vms.keys().filter(|uid| !present.contains(uid)).cloned());
        }
        let removed = gone.iter().filter_map(|uid| Some(self.vms.remove(uid)?.vm)).collect();
        let mut changes = Changes { vms: Vec::new(), removed };
        for vm in update.vms {
            let old = self.vms.remove(&vm.uid);
            if old.as_ref().is_none_or(|old| old.vm != vm) {
                changes.vms.push(vm.clone());
            }
            let (since, mut meter) = old
                .filter(|old| old.vm.phase == vm.phase && old.vm.step == vm.step)
                .map_or((now, Meter::default()), |old| (old.since, old.meter));
            meter.record(vm.progress, now);
            self.vms.insert(vm.uid.clone(), Tracked { vm, since, meter });
        }
        let mut meters: BTreeMap<String, Meter> =
            self.transfers.drain(..).map(|(transfer, meter)| (transfer.id, meter)).collect();
        for transfer in update.transfers {
            let mut meter = meters.remove(&transfer.id).unwrap_or_default();
            meter.record(transfer.progress, now);
            self.transfers.push((transfer, meter));
        }
        self.settled = update.settled;
        changes.vms.sort_by(|a, b| order(a).cmp(&order(b)));
        changes
    }

    pub fn in_order(&self) -> Vec<&Tracked> {
        let mut all: Vec<&Tracked> = self.vms.values().collect();
        all.sort_by_key(|tracked| order(&tracked.vm));
        all
    }
}

/// Puts web-2 before web-10.
pub fn order(vm: &pb::VmStatus) -> (&str, &str, u32, &str) {
    (&vm.fleet, &vm.group, vm.index, &vm.name)
}

/// Recent readings of a byte count.
#[derive(Default)]
pub struct Meter(VecDeque<(Duration, u64)>);

impl Meter {
    fn record(&mut self, progress: Option<pb::Progress>, now: Duration) {
        let Some(progress) = progress else { return self.0.clear() };
        // The next disk of a clone counts from zero again.
        if self.0.back().is_some_and(|&(_, done)| done > progress.done_bytes) {
            self.0.clear();
        }
        self.0.push_back((now, progress.done_bytes));
        while self.0.get(1).is_some_and(|&(at, _)| now.saturating_sub(at) > WINDOW) {
            self.0.pop_front();
        }
    }

    /// Bytes per second. It falls while no news comes, and is unset while nothing moves.
    pub fn rate(&self, now: Duration) -> Option<u64> {
        let (&(start, first), &(_, last)) = (self.0.front()?, self.0.back()?);
        let span = now.checked_sub(start).filter(|span| *span >= SHORTEST)?;
        let rate = u128::from(last.saturating_sub(first)) * 1000 / span.as_millis();
        u64::try_from(rate).ok().filter(|rate| *rate > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(uids: &[&str]) -> pb::StatusReply {
        let vms = uids.iter().map(|&uid| pb::VmStatus { uid: uid.into(), ..Default::default() });
        pb::StatusReply { vms: vms.collect(), ..Default::default() }
    }

    #[test]
    fn a_vm_deleted_while_disconnected_is_noticed() {
        let mut board = Board::default();
        board.absorb(update(&["a", "b"]), true, Duration::ZERO);
        assert!(board.absorb(update(&["a"]), false, Duration::ZERO).removed.is_empty());
        let changes = board.absorb(update(&["a"]), true, Duration::ZERO);
        assert_eq!((changes.vms, changes.removed), (vec![], update(&["b"]).vms));
    }

    #[test]
    fn a_rate_follows_the_recent_past_and_restarts_with_the_count() {
        let mut meter = Meter::default();
        let mut record = |second, done_bytes| {
            let now = Duration::from_secs(second);
            meter.record(Some(pb::Progress { done_bytes, total_bytes: 0 }), now);
            meter.rate(now)
        };
        assert_eq!(record(0, 0), None);
        assert_eq!(record(1, 9000), Some(9000));
        for second in 2..29 {
            record(second, 9000 + second * 10);
        }
        assert_eq!(record(29, 9290), Some(10));
        assert_eq!(record(30, 5), None);
    }
}
