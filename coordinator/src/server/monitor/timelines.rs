//! Gathers the guests' stints into one timeline per command.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use drover_proto::pb;
use drover_proto::pb::stint::Outcome;

use super::stints::{elapsed, has_work};
use crate::store::GuestRecord;

const MOST_TIMELINES: usize = 100;
const MOST_LANES: usize = 1000;

type Lanes<'a> = Vec<(&'a GuestRecord, pb::Stint)>;

pub fn gather<'a>(
    guests: impl Iterator<Item = &'a GuestRecord>,
    request: &pb::TimelinesRequest,
    now_ms: i64,
) -> Vec<pb::Timeline> {
    let mut commands: BTreeMap<(i64, &str), Lanes<'a>> = BTreeMap::new();
    for record in guests.filter(|it| request.uid.is_empty() || *it.uid == *request.uid) {
        let Some(fleet) = record.vm().map(|vm| vm.fleet.as_str()) else { continue };
        if !request.fleet.is_empty() && request.fleet != fleet {
            continue;
        }
        for stint in record.stints.iter().filter(|it| [0, it.at_ms].contains(&request.at_ms)) {
            let mut stint = stint.clone();
            match stint.outcome() {
                Outcome::Underway if has_work(record) => stint.took_ms = elapsed(&stint, now_ms),
                Outcome::Underway => stint.set_outcome(Outcome::CalledOff),
                _ => {}
            }
            commands.entry((stint.at_ms, fleet)).or_default().push((record, stint));
        }
    }
    let latest = commands.into_iter().rev().take(MOST_TIMELINES);
    latest.map(|((at_ms, fleet), lanes)| timeline(fleet, at_ms, lanes, request)).collect()
}

fn timeline(
    fleet: &str,
    at_ms: i64,
    mut lanes: Lanes<'_>,
    request: &pb::TimelinesRequest,
) -> pb::Timeline {
    let went_ill =
        |stint: &pb::Stint| matches!(stint.outcome(), Outcome::Failed | Outcome::CalledOff);
    if request.lanes > 0 {
        lanes.sort_by_key(|(record, stint)| {
            (stint.outcome() != Outcome::Failed, Reverse(stint.took_ms), record.vmid)
        });
    }
    let stints = || lanes.iter().map(|(_, stint)| stint);
    let count = |counts: &dyn Fn(&pb::Stint) -> bool| {
        stints().filter(|stint| counts(stint)).count().try_into().unwrap_or(u32::MAX)
    };
    let spent = pb::Stage::ALL.map(|stage| pb::Spent {
        stage: stage.into(),
        ms: stints().map(|stint| u64::from(stint.spent_ms(stage))).sum(),
    });
    let shown = lanes.iter().skip(request.skip as usize);
    let shown =
        shown.take(MOST_LANES.min(request.lanes as usize)).map(|(record, stint)| pb::Lane {
            name: record.name.to_string(),
            node: record.node().to_owned(),
            stint: Some(stint.clone()),
        });
    pb::Timeline {
        fleet: fleet.to_owned(),
        at_ms,
        took_ms: stints().map(|stint| stint.took_ms).max().unwrap_or_default(),
        vms: count(&|_| true),
        unfinished: count(&|stint| stint.outcome() == Outcome::Underway),
        failed: count(&went_ill),
        spent: spent.into_iter().filter(|spent| spent.ms > 0).collect(),
        lanes: shown.collect(),
    }
}
