//! The latest report on each guest, and which of them have yet to be sent to the coordinator.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::{self, report::State};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

#[derive(Default)]
pub struct ReportCache {
    reports: Mutex<Reports>,
    /// Wakes the connection when there is something to send.
    pub has_unsent: Notify,
}

#[derive(Default)]
struct Reports {
    /// By uid, with the guest's VMID.
    latest: BTreeMap<String, (u32, pb::Report)>,
    unsent: BTreeSet<String>,
    /// By uid. Each is dropped when that guest's state changes, which wakes those who wait for it.
    followed: BTreeMap<String, watch::Sender<()>>,
}

impl ReportCache {
    pub fn put(&self, vmid: u32, report: &pb::Report) {
        let mut reports = self.reports.lock();
        // Guests at rest report the same at every tick.
        if reports.latest.get(&report.uid).is_some_and(|it| (it.0, &it.1) == (vmid, report)) {
            return;
        }
        let before = reports.latest.insert(report.uid.clone(), (vmid, report.clone()));
        if before.as_ref().is_none_or(|(_, before)| before != report) {
            reports.unsent.insert(report.uid.clone());
            self.has_unsent.notify_one();
        }
        if before.is_none_or(|(_, before)| before.state != report.state) {
            reports.followed.remove(&report.uid);
        }
    }

    pub fn get(&self, uid: &str) -> Option<(u32, pb::Report)> {
        self.reports.lock().latest.get(uid).cloned()
    }

    /// A guest's VMID and state.
    pub fn state_of(&self, uid: &str) -> Option<(u32, State)> {
        self.reports.lock().latest.get(uid).map(|(vmid, report)| (*vmid, report.state()))
    }

    /// Its `changed` returns at the guest's next change of state.
    pub fn follow(&self, uid: &str) -> watch::Receiver<()> {
        self.reports.lock().followed.entry(uid.to_owned()).or_default().subscribe()
    }

    /// Sends a guest's report again if the coordinator's is of another revision or state.
    pub fn resend_unless(&self, uid: &str, known: &pb::Report) {
        let mut reports = self.reports.lock();
        let differs = |own: &pb::Report| (own.revision, own.state) != (known.revision, known.state);
        if reports.latest.get(uid).is_some_and(|(_, own)| differs(own)) {
            reports.unsent.insert(uid.to_owned());
            self.has_unsent.notify_one();
        }
    }

    pub fn remove(&self, uid: &str) {
        let mut reports = self.reports.lock();
        reports.latest.remove(uid);
        reports.followed.remove(uid);
    }

    pub fn take_unsent(&self) -> Vec<pb::Report> {
        let mut reports = self.reports.lock();
        let unsent = std::mem::take(&mut reports.unsent);
        unsent.iter().filter_map(|uid| Some(reports.latest.get(uid)?.1.clone())).collect()
    }

    /// For a new connection, whose other end may have missed anything.
    pub fn resend_all(&self) {
        let mut reports = self.reports.lock();
        reports.unsent = reports.latest.keys().cloned().collect();
        self.has_unsent.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_is_woken_by_its_own_guest_s_change_of_state_and_no_other_news() {
        let report = |uid: &str, state: State, detail: &str| pb::Report {
            uid: uid.into(),
            state: state.into(),
            detail: detail.into(),
            ..Default::default()
        };
        let reports = ReportCache::default();
        reports.put(100, &report("base", State::Working, ""));
        let follower = reports.follow("base");
        let is_woken = || follower.has_changed().is_err();
        reports.put(101, &report("other", State::Ready, ""));
        reports.put(100, &report("base", State::Working, "importing"));
        assert!(!is_woken());
        reports.put(100, &report("base", State::Ready, ""));
        assert!(is_woken());
    }
}
