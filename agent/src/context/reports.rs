//! The latest report on each guest, and which of them have yet to be sent to the coordinator.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

#[derive(Default)]
pub struct ReportCache {
    reports: Mutex<Reports>,
    /// Wakes the connection when there is something to send.
    pub has_unsent: Notify,
    /// Wakes drivers that wait for another guest's state to change.
    pub states: watch::Sender<()>,
}

#[derive(Default)]
struct Reports {
    /// By uid, with the guest's VMID.
    latest: BTreeMap<String, (u32, pb::Report)>,
    unsent: BTreeSet<String>,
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
            self.states.send_replace(());
        }
    }

    pub fn get(&self, uid: &str) -> Option<(u32, pb::Report)> {
        self.reports.lock().latest.get(uid).cloned()
    }

    pub fn remove(&self, uid: &str) {
        self.reports.lock().latest.remove(uid);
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

    pub fn resend(&self, uid: &str) {
        self.reports.lock().unsent.insert(uid.to_owned());
        self.has_unsent.notify_one();
    }
}
