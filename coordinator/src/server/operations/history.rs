//! Who did what to a fleet. An entry is stored in the same commit as the work that it describes.

use crate::server::prelude::*;
use crate::server::timeline;

/// Names, and fields, kept per kind of action, so that an entry stays small however large its fleet.
const MAX_NAMES: usize = 20;
const MAX_LISTED: u32 = 1000;

pub fn entry(fleet: &str, operator: &str, command: &str, actions: &[pb::Action]) -> Change {
    let mut tallies: Vec<pb::Tally> = Vec::new();
    for action in actions {
        if tallies.iter().all(|tally| tally.kind != action.kind) {
            tallies.push(pb::Tally { kind: action.kind, ..Default::default() });
        }
        for tally in tallies.iter_mut().filter(|tally| tally.kind == action.kind) {
            tally.count = tally.count.saturating_add(1);
            push_name(&mut tally.names, &action.name);
            action.changes.iter().for_each(|change| push_name(&mut tally.fields, &change.field));
        }
    }
    Change::History(pb::HistoryEntry {
        at_ms: now_ms(),
        fleet: fleet.to_owned(),
        operator: operator.to_owned(),
        command: command.to_owned(),
        tallies,
        outcome: None,
    })
}

fn push_name(names: &mut Vec<String>, text: &String) {
    if names.len() < MAX_NAMES && !names.contains(text) {
        names.push(text.clone());
    }
}

pub fn list(
    coordinator: &Coordinator,
    scope: &Scope,
    request: &pb::HistoryRequest,
) -> Result<pb::HistoryReply> {
    let fleet = Some(request.fleet.as_str()).filter(|fleet| !fleet.is_empty());
    let limit = request.limit.clamp(1, MAX_LISTED);
    let read = |fleet: Option<&str>| {
        let state = coordinator.read();
        let mut entries = state.read_store(|store| store.history(fleet, limit))?;
        timeline::fill_in(&state, &mut entries);
        Ok::<_, Status>(entries)
    };
    let mut entries = tokio::task::block_in_place(|| {
        if scope.is_unlimited() || fleet.is_some() {
            return read(fleet);
        }
        // Fleet by fleet, so that no read holds the store for long, and other fleets' entries do not count.
        let fleets = coordinator.read().read_store(|store| store.history_fleets())?;
        let mut entries = Vec::new();
        for fleet in fleets.iter().filter(|fleet| scope.covers(fleet)) {
            entries.extend(read(Some(fleet))?);
        }
        entries.sort_by_key(|entry| entry.at_ms);
        Ok(entries)
    })?;
    entries.retain(|entry| scope.covers(&entry.fleet));
    entries.drain(..entries.len().saturating_sub(limit as usize));
    match fleet {
        Some(fleet) if entries.is_empty() => Err(Status::not_found(format!(
            "there has never been a fleet `{fleet}`; `drover history` shows all fleets"
        ))),
        _ => Ok(pb::HistoryReply { entries }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_counts_every_action_and_names_a_few() {
        let action = |number: i32| pb::Action {
            kind: 1 + number % 2,
            name: format!("web-{number}"),
            changes: vec![pb::FieldChange { field: "cores".into(), ..Default::default() }],
            ..Default::default()
        };
        let actions = Vec::from_iter((0..501).map(action));
        let Change::History(entry) = entry("lab", "ci", "apply", &actions) else { panic!() };
        let sizes = entry.tallies.iter().map(|it| (it.count, it.names.len(), it.fields.len()));
        assert_eq!(Vec::from_iter(sizes), [(251, MAX_NAMES, 1), (250, MAX_NAMES, 1)]);
    }
}
