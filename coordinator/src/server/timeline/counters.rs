//! Counts failures and durations since this process began, as Prometheus expects of counters, so
//! they also outlast a change of leader.

use std::sync::LazyLock;

use drover_proto::pb;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::store::GuestRecord;

pub type Labels<const N: usize> = [(&'static str, String); N];

/// In seconds: from a linked clone to a large import.
const BUCKETS: [f64; 12] = [0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 120., 300., 900., 3600.];

pub static COUNTERS: LazyLock<Counters> = LazyLock::new(Counters::new);

pub struct Counters {
    failures: Family<Labels<1>, Counter>,
    stages: Family<Labels<1>, Histogram>,
    vms: Histogram,
    imports: Histogram,
}

fn histogram() -> Histogram {
    Histogram::new(BUCKETS)
}

fn seconds(ms: u32) -> f64 {
    f64::from(ms) / 1000.
}

impl Counters {
    fn new() -> Self {
        let failures = Family::<Labels<1>, Counter>::default();
        // `increase()` misses the first failure of a series that begins at one.
        for reason in (1..).map_while(|number| pb::Reason::try_from(number).ok()) {
            failures.get_or_create_owned(&[("reason", reason.to_string())]);
        }
        let stages = Family::new_with_constructor(histogram as fn() -> Histogram);
        Self { failures, stages, vms: histogram(), imports: histogram() }
    }

    pub fn count_failure(&self, reason: pb::Reason) {
        self.failures.get_or_create(&[("reason", reason.to_string())]).inc();
    }

    /// For a guest whose latest timeline has just ended with success.
    pub fn time(&self, record: &GuestRecord) {
        let Some(timeline) = record.stints.last() else { return };
        if record.vm().is_some() {
            self.vms.observe(seconds(timeline.took_ms));
            let spent = pb::Stage::ALL.map(|stage| (stage, timeline.spent_ms(stage)));
            for (stage, ms) in spent.into_iter().filter(|(_, ms)| *ms > 0) {
                self.stages.get_or_create(&[("stage", stage.to_string())]).observe(seconds(ms));
            }
        } else if record.recipe.template {
            self.imports.observe(seconds(timeline.took_ms));
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register("vm_failures", "Times that a VM has failed", self.failures.clone());
        let help = "From a command until a VM had carried it out";
        registry.register("vm_work_seconds", help, self.vms.clone());
        let help = "The part of that which a VM spent in one stage";
        registry.register("vm_stage_seconds", help, self.stages.clone());
        let help = "From a command until an image was imported or a template copied";
        registry.register("import_seconds", help, self.imports.clone());
    }
}
