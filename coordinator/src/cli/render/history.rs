//! Who did what, and when.

use drover_proto::pb;

use super::text::{joined, row, table, timestamp};

const MAX_NAMES: usize = 3;

pub fn history(entries: &[pb::HistoryEntry]) -> String {
    if entries.is_empty() {
        return "Nothing has been done yet.\n".into();
    }
    let rows = entries.iter().map(|it| {
        let actions = Vec::from_iter(it.tallies.iter().map(tally)).join("; ");
        let outcome = it.outcome.as_ref().map(outcome).unwrap_or_default();
        row([&timestamp(it.at_ms), &it.fleet, &it.operator, &it.command, &actions, &outcome])
    });
    table("", &["WHEN", "FLEET", "WHO", "COMMAND", "ACTIONS", "OUTCOME"], rows.collect())
}

/// Such as `done`, or `1 of 3 failed, 2 called off`.
pub fn outcome(outcome: &pb::CommandOutcome) -> String {
    let pb::CommandOutcome { underway, vms, unfinished, failed, called_off, .. } = *outcome;
    let counts = [(unfinished, "to go"), (failed, "failed"), (called_off, "called off")];
    let mut counts = counts.into_iter().filter(|(count, _)| *count > 0);
    match counts.next() {
        None if underway => "clearing up".into(),
        None => "done".into(),
        Some((count, what)) => {
            let rest = counts.map(|(count, what)| format!(", {count} {what}"));
            format!("{count} of {vms} {what}{}", String::from_iter(rest))
        }
    }
}

/// Such as `restart web-1, web-2, web-3 and 4 more (cores)`.
fn tally(tally: &pb::Tally) -> String {
    let (kind, count) = (tally.kind().name(), tally.count as usize);
    if matches!(tally.kind(), pb::action::Kind::Import | pb::action::Kind::Replicate) {
        return format!("{kind} {count}");
    }
    let mut text = format!("{kind} {}", joined(tally.names.iter().take(MAX_NAMES)));
    if count > MAX_NAMES {
        text += &format!(" and {} more", count - MAX_NAMES);
    }
    if !tally.fields.is_empty() {
        text += &format!(" ({})", joined(&tally.fields));
    }
    text
}
