//! The latest report on each guest, and which of them the coordinator has yet to hear.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use drover_proto::pb;
use tokio::sync::{Notify, watch};

use crate::lock;

#[derive(Default)]
pub struct Board {
    posts: Mutex<Posts>,
    /// Wakes the link.
    pub news: Notify,
    /// Wakes drivers that wait for another guest.
    pub states: watch::Sender<()>,
}

#[derive(Default)]
struct Posts {
    /// By uid, with the guest's VMID.
    reports: BTreeMap<String, (u32, pb::Report)>,
    unsent: BTreeSet<String>,
}

impl Board {
    pub fn post(&self, vmid: u32, report: &pb::Report) {
        let mut posts = lock(&self.posts);
        // Guests at rest post the same at every beat.
        if posts.reports.get(&report.uid).is_some_and(|held| (held.0, &held.1) == (vmid, report)) {
            return;
        }
        let before = posts
            .reports
            .insert(report.uid.clone(), (vmid, report.clone()))
            .map(|(_, before)| before);
        if before.as_ref() != Some(report) {
            posts.unsent.insert(report.uid.clone());
            self.news.notify_one();
        }
        if before.is_none_or(|before| before.state != report.state) {
            self.states.send_replace(());
        }
    }

    pub fn get(&self, uid: &str) -> Option<(u32, pb::Report)> {
        lock(&self.posts).reports.get(uid).cloned()
    }

    pub fn remove(&self, uid: &str) {
        lock(&self.posts).reports.remove(uid);
    }

    pub fn take_unsent(&self) -> Vec<pb::Report> {
        let mut posts = lock(&self.posts);
        std::mem::take(&mut posts.unsent)
            .iter()
            .filter_map(|uid| Some(posts.reports.get(uid)?.1.clone()))
            .collect()
    }

    /// For a new connection, whose other end may have missed anything.
    pub fn resend_all(&self) {
        let mut posts = lock(&self.posts);
        posts.unsent = posts.reports.keys().cloned().collect();
        self.news.notify_one();
    }

    pub fn resend(&self, uid: &str) {
        lock(&self.posts).unsent.insert(uid.to_owned());
        self.news.notify_one();
    }
}
