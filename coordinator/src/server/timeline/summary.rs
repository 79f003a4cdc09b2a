//! Merges the guests' timelines into one per command.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use drover_proto::pb::{Timeline, TimelinesRequest, stint::Outcome};

use super::outcomes::part_now;
use crate::server::prelude::*;

const MAX_TIMELINES: usize = 100;
const MAX_LANES: usize = 1000;

type Lanes<'a> = Vec<(&'a GuestRecord, pb::Stint)>;

pub fn summarise<'a>(
    guests: impl Iterator<Item = &'a GuestRecord>,
    request: &TimelinesRequest,
    now_ms: i64,
) -> Vec<Timeline> {
    let mut commands: BTreeMap<(i64, &str), Lanes<'a>> = BTreeMap::new();
    for record in guests.filter(|it| request.uid.is_empty() || *it.uid == *request.uid) {
        let Some(fleet) = record.fleet().map(|fleet| fleet.as_str()) else { continue };
        if !request.fleet.is_empty() && request.fleet != fleet {
            continue;
        }
        for timeline in record.stints.iter().filter(|it| [0, it.at_ms].contains(&request.at_ms)) {
            let own = part_now(record, timeline, now_ms);
            commands.entry((own.at_ms, fleet)).or_default().push((record, own));
        }
    }
    let latest = commands.into_iter().rev().take(MAX_TIMELINES);
    latest.map(|((at_ms, fleet), lanes)| merge(fleet, at_ms, lanes, request)).collect()
}

fn merge(fleet: &str, at_ms: i64, mut lanes: Lanes<'_>, request: &TimelinesRequest) -> Timeline {
    let is_failed = |it: &pb::Stint| matches!(it.outcome(), Outcome::Failed | Outcome::CalledOff);
    if request.lanes > 0 {
        lanes.sort_by_key(|(record, timeline)| {
            (timeline.outcome() != Outcome::Failed, Reverse(timeline.took_ms), record.vmid)
        });
    }
    let timelines = || lanes.iter().map(|(_, timeline)| timeline);
    let count = |counts: &dyn Fn(&pb::Stint) -> bool| {
        timelines().filter(|it| counts(it)).count().try_into().unwrap_or(u32::MAX)
    };
    let spent = pb::Stage::ALL.map(|stage| pb::Spent {
        stage: stage.into(),
        ms: timelines().map(|it| u64::from(it.spent_ms(stage))).sum(),
    });
    let shown =
        lanes.iter().skip(request.skip as usize).take(MAX_LANES.min(request.lanes as usize));
    let shown = shown.map(|(record, timeline)| pb::Lane {
        name: record.name.to_string(),
        node: record.node().to_owned(),
        stint: Some(timeline.clone()),
    });
    Timeline {
        fleet: fleet.to_owned(),
        at_ms,
        took_ms: timelines().map(|it| it.took_ms).max().unwrap_or_default(),
        vms: count(&|_| true),
        unfinished: count(&|it| it.outcome() == Outcome::Underway),
        failed: count(&is_failed),
        spent: spent.into_iter().filter(|spent| spent.ms > 0).collect(),
        lanes: shown.collect(),
    }
}
