//! How the work of every command is stored.

use drover_proto::Allow;

use crate::server::hooks::gate::{self, Hooks};
use crate::server::prelude::*;
use crate::server::timeline;

/// `changes` have the command's entry for the history.
pub fn commit(state: &mut WriteGuard, mut changes: Vec<Change>, hooks: Hooks) -> Result<()> {
    gate::admit(&state.records, &mut changes, hooks);
    for change in &mut changes {
        if let Change::PutGuest(next) = change
            && let Some(held) =
                state.records.guest(&next.uid).filter(|held| next.revision > held.revision)
        {
            next.note_shrinking(&held.promise);
        }
    }
    timeline::begin(state, &mut changes);
    state.commit(changes)
}

pub fn hooks(allow: &[String]) -> Hooks {
    if Allow::granted(allow).contains(&Allow::SkipHooks) { Hooks::Skip } else { Hooks::Run }
}
