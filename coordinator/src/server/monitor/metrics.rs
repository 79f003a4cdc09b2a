//! The text that Prometheus scrapes. Gauges are counted afresh from the records each time, so a
//! fleet or node that has gone leaves no series behind. No label names a VM.

use std::collections::BTreeMap;

use drover_proto::pb::Phase;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use crate::plan::rules::broken_rules;
use crate::server::prelude::*;
use crate::server::status::phase;
use crate::server::timeline::{COUNTERS, Labels};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A standby passes no coordinator, and has no gauges of VMs and nodes.
pub fn scrape(coordinator: Option<&Coordinator>) -> Result<String, std::fmt::Error> {
    let mut registry = Registry::with_prefix("drover");
    let version = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
    registry.register("build", "The coordinator's release", version);
    let leads = ConstGauge::new(i64::from(coordinator.is_some()));
    registry.register("leader", "1 if this coordinator leads, 0 if it stands by", leads);
    COUNTERS.register(&mut registry);
    if let Some(coordinator) = coordinator {
        let state = coordinator.lock();
        fleets(&mut registry, &state);
        nodes(&mut registry, &state);
        imports(&mut registry, &state);
    }
    let mut text = String::new();
    encode(&mut text, &registry).map(|()| text)
}

type Gauges<const N: usize> = Family<Labels<N>, Gauge>;

fn gauges<const N: usize>(registry: &mut Registry, name: &str, help: &str) -> Gauges<N> {
    let family = Gauges::default();
    registry.register(name, help, family.clone());
    family
}

fn fleets(registry: &mut Registry, state: &State) {
    let vms = gauges(registry, "vms", "VMs by phase");
    let failed = gauges(registry, "vms_failed", "Failed VMs by reason");
    let drifted = gauges(registry, "vms_drifted", "VMs that have drifted or owe a restart");
    let halted = gauges(registry, "rollouts_halted", "Rollouts that have stopped short");
    let misplaced =
        gauges(registry, "vms_misplaced", "VMs for which a placement rule does not hold");
    let broken = broken_rules(state.records.guests.values());
    let mut fleets: BTreeMap<_, Vec<&GuestRecord>> = BTreeMap::new();
    for (record, vm) in state.records.vms() {
        fleets.entry(&vm.fleet).or_default().push(record);
    }
    for (name, records) in fleets {
        let fleet = || ("fleet", name.to_string());
        let phases = (1..).map_while(|number| Phase::try_from(number).ok());
        let mut counts: BTreeMap<Phase, i64> = phases.map(|phase| (phase, 0)).collect();
        let differing = drifted.get_or_create_owned(&[fleet()]);
        misplaced
            .get_or_create(&[fleet()])
            .set(gauge_value(records.iter().filter(|it| broken.contains_key(&it.uid)).count()));
        for record in records {
            let phase = phase(state, record);
            *counts.entry(phase).or_default() += 1;
            if let Some(failure) = record.failure().filter(|_| phase == Phase::Failed) {
                failed.get_or_create(&[fleet(), ("reason", failure.reason().to_string())]).inc();
            }
            differing.inc_by(record.report.iter().any(|report| !report.drift.is_empty()).into());
        }
        for (phase, count) in counts {
            vms.get_or_create(&[fleet(), ("phase", phase.to_string())]).set(count);
        }
        let halts = state.records.fleets.get(name).map_or(0, |fleet| fleet.halts.len());
        halted.get_or_create(&[fleet()]).set(gauge_value(halts));
    }
}

fn nodes(registry: &mut Registry, state: &State) {
    let connected = gauges(registry, "node_connected", "1 if the node's agent is connected");
    let cordoned = gauges(registry, "node_cordoned", "1 if the node takes no new VMs");
    let name = "node_certificate_expiry_timestamp_seconds";
    let expiry = gauges(registry, name, "When the node's certificate ends");
    for node in state.records.nodes.values() {
        let labels = [("cluster", node.id.cluster.to_string()), ("node", node.id.name.to_string())];
        connected.get_or_create(&labels).set(state.is_connected(&node.id).into());
        cordoned.get_or_create(&labels).set(node.cordoned.into());
        expiry.get_or_create(&labels).set(node.certificate_expires_ms / 1000);
    }
}

fn imports(registry: &mut Registry, state: &State) {
    let templates = state.records.guests.values().filter(|record| record.recipe.template);
    let building = Vec::from_iter(templates.filter(|record| record.is_being_built()));
    let progress = building.iter().filter_map(|record| record.current_report()?.progress);
    let left = progress.map(|it| it.total_bytes.saturating_sub(it.done_bytes));
    let help = "Imports of images and copies of templates under way";
    registry.register("imports", help, ConstGauge::new(gauge_value(building.len())));
    let help = "What their running steps have yet to copy";
    let left = ConstGauge::new(gauge_value(left.fold(0, u64::saturating_add)));
    registry.register("import_remaining_bytes", help, left);
}

fn gauge_value(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
