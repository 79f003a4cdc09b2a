//! Operators' quotas, the fullest first.

use std::cmp::Reverse;

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::pb;

use super::gauges::{Gauge, Gauges};
use super::widgets::key;
use crate::cli::render::text::{joined, printable};

const MAX_QUOTAS: usize = 8;

#[derive(Template)]
#[template(path = "quotas.html")]
pub struct Quotas<'a> {
    shown: Vec<(&'a pb::QuotaStatus, Gauges)>,
    more: usize,
}

impl HtmlSafe for Quotas<'_> {}

impl<'a> Quotas<'a> {
    pub fn new(quotas: &'a [pb::QuotaStatus]) -> Self {
        let mut shown = Vec::from_iter(quotas.iter().map(|it| (it, gauges(it))));
        shown.sort_by_key(|(_, gauges)| Reverse(gauges.0.iter().map(|it| it.fill).max()));
        shown.truncate(MAX_QUOTAS);
        Self { more: quotas.len() - shown.len(), shown }
    }
}

fn gauges(status: &pb::QuotaStatus) -> Gauges {
    let (quota, used) = (status.quota.clone().unwrap_or_default(), status.used.unwrap_or_default());
    let gauges = [
        quota.vms.map(|limit| Gauge::of_count("VMs", used.vms, limit)),
        quota.memory_bytes.map(|limit| Gauge::of_bytes("Memory", used.memory_bytes, limit)),
        quota.disk_bytes.map(|limit| Gauge::of_bytes("Disks", used.disk_bytes, limit)),
    ];
    Gauges(gauges.into_iter().flatten().collect())
}

/// Such as `fleets ci-* · bridges vmbr1`.
fn reach(status: &pb::QuotaStatus) -> String {
    let mut words = match &status.fleets[..] {
        [] => "all fleets".to_owned(),
        fleets => format!("fleets {}", joined(fleets)),
    };
    let bridges = status.quota.iter().map(|it| &it.bridges).filter(|it| !it.is_empty());
    words.extend(bridges.map(|bridges| format!(" · bridges {}", joined(bridges))));
    printable(&words)
}
