//! What a watch has learnt so far. Times count from its start and are passed in.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use drover_proto::pb::{self, Phase};

/// A rate is the mean over about this long.
const RATE_WINDOW: Duration = Duration::from_secs(10);

/// A rate over less than this is noise.
const MIN_RATE_WINDOW: Duration = Duration::from_millis(500);

/// What a VM's phase means for someone who waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// `Ready` or `Stopped`: the work on it is done.
    Healthy,
    /// `Failed`, `Missing` or `Unknown`: waiting will not help.
    Unhealthy,
    /// It is being worked on, or is queued.
    InProgress,
}

impl Health {
    /// The health of this VM.
    pub fn of(vm: &pb::VmStatus) -> Self {
        match vm.phase() {
            Phase::Ready | Phase::Stopped => Self::Healthy,
            Phase::Failed | Phase::Missing | Phase::Unknown => Self::Unhealthy,
            _ => Self::InProgress,
        }
    }
}

/// One message of a watch.
#[derive(Debug)]
pub struct Update {
    /// The VMs that changed or went, and all transfers.
    pub status: pb::StatusReply,
    /// It lists every VM, so a VM that it lacks is gone.
    pub is_complete: bool,
}

/// The updates of a watch, merged.
#[derive(Debug, Default)]
pub struct WatchState {
    /// By uid.
    pub tracked: BTreeMap<String, TrackedVm>,
    /// The images and templates that are being copied.
    pub transfers: Vec<(pb::Transfer, RateMeter)>,
    /// Why rollouts stopped short.
    pub halts: Vec<pb::Failure>,
    /// No node that can be reached has work left on the target.
    pub settled: bool,
}

/// A VM, with what only watching it tells.
#[derive(Debug)]
pub struct TrackedVm {
    /// As last reported.
    pub vm: pb::VmStatus,
    /// When it reached its present step.
    pub since: Duration,
    /// How fast its disk is being copied.
    pub meter: RateMeter,
}

/// What one update changed.
#[derive(Debug, Default)]
pub struct Changes {
    /// VMs that are new or differ.
    pub vms: Vec<pb::VmStatus>,
    /// VMs that are gone, as last seen.
    pub removed: Vec<pb::VmStatus>,
}

impl WatchState {
    /// Takes in an update that arrived at `now`.
    pub fn merge(&mut self, Update { status, is_complete }: Update, now: Duration) -> Changes {
        let mut gone = status.removed;
        if is_complete {
            let present: BTreeSet<&String> = status.vms.iter().map(|vm| &vm.uid).collect();
            gone.extend(self.tracked.keys().filter(|uid| !present.contains(uid)).cloned());
        }
        let removed = gone.iter().filter_map(|uid| Some(self.tracked.remove(uid)?.vm)).collect();
        let mut changes = Changes { vms: Vec::new(), removed };
        for vm in status.vms {
            let old = self.tracked.remove(&vm.uid);
            if old.as_ref().is_none_or(|old| old.vm != vm) {
                changes.vms.push(vm.clone());
            }
            let (since, mut meter) = old
                .filter(|old| old.vm.phase == vm.phase && old.vm.step == vm.step)
                .map_or((now, RateMeter::default()), |old| (old.since, old.meter));
            meter.record(vm.progress, now);
            self.tracked.insert(vm.uid.clone(), TrackedVm { vm, since, meter });
        }
        let mut meters: BTreeMap<String, RateMeter> =
            self.transfers.drain(..).map(|(transfer, meter)| (transfer.id, meter)).collect();
        for transfer in status.transfers {
            let mut meter = meters.remove(&transfer.id).unwrap_or_default();
            meter.record(transfer.progress, now);
            self.transfers.push((transfer, meter));
        }
        (self.halts, self.settled) = (status.halts, status.settled);
        changes.vms.sort_by(|a, b| sort_key(a).cmp(&sort_key(b)));
        changes
    }

    /// The tracked VMs in order of fleet, group and index.
    pub fn in_order(&self) -> Vec<&TrackedVm> {
        let mut all = Vec::from_iter(self.tracked.values());
        all.sort_by_key(|tracked| sort_key(&tracked.vm));
        all
    }

    /// The VMs, in the same order.
    pub fn vms(&self) -> Vec<&pb::VmStatus> {
        self.in_order().into_iter().map(|tracked| &tracked.vm).collect()
    }
}

/// Puts web-2 before web-10.
pub fn sort_key(vm: &pb::VmStatus) -> (&str, &str, u32, &str) {
    (&vm.fleet, &vm.group, vm.index, &vm.name)
}

/// Recent readings of a byte count.
#[derive(Debug, Default)]
pub struct RateMeter(VecDeque<(Duration, u64)>);

impl RateMeter {
    fn record(&mut self, progress: Option<pb::Progress>, now: Duration) {
        let Some(progress) = progress else { return self.0.clear() };
        // The next disk of a clone counts from zero again.
        if self.0.back().is_some_and(|&(_, done)| done > progress.done_bytes) {
            self.0.clear();
        }
        self.0.push_back((now, progress.done_bytes));
        while self.0.get(1).is_some_and(|&(at, _)| now.saturating_sub(at) > RATE_WINDOW) {
            self.0.pop_front();
        }
    }

    /// Bytes per second. It falls while no update comes, and is `None` while nothing moves.
    pub fn rate(&self, now: Duration) -> Option<u64> {
        let (&(start, first), &(_, last)) = (self.0.front()?, self.0.back()?);
        let span = now.checked_sub(start).filter(|span| *span >= MIN_RATE_WINDOW)?;
        let rate = u128::from(last.saturating_sub(first)) * 1000 / span.as_millis();
        u64::try_from(rate).ok().filter(|rate| *rate > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(uids: &[&str], is_complete: bool) -> Update {
        let vms = uids.iter().map(|&uid| pb::VmStatus { uid: uid.into(), ..Default::default() });
        Update { status: pb::StatusReply { vms: vms.collect(), ..Default::default() }, is_complete }
    }

    #[test]
    fn a_vm_deleted_while_disconnected_is_noticed() {
        let mut state = WatchState::default();
        state.merge(update(&["a", "b"], true), Duration::ZERO);
        assert!(state.merge(update(&["a"], false), Duration::ZERO).removed.is_empty());
        let changes = state.merge(update(&["a"], true), Duration::ZERO);
        assert_eq!((changes.vms, changes.removed), (vec![], update(&["b"], true).status.vms));
    }

    #[test]
    fn a_rate_follows_the_recent_past_and_restarts_with_the_count() {
        let mut meter = RateMeter::default();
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
