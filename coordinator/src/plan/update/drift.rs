//! Ways in which a VM has left its settings while the file stayed the same.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::vm_settings::Key;

use super::change_set::{ChangeSet, one_line};
use crate::plan::diff::{ConfigChange, ExistingVm, Field};

/// The guest, if no work on it is under way or stuck, so that any difference was made by hand.
fn at_rest<'a>(existing: &ExistingVm<'a>) -> Option<&'a pb::Guest> {
    let done = existing.record.has_succeeded() && existing.record.goal == pb::Goal::Present;
    existing.guest.filter(|_| done && !existing.is_unreachable())
}

pub fn add(existing: &ExistingVm, keys: &[ConfigChange], changes: &mut ChangeSet) {
    for difference in at_rest(existing).into_iter().flat_map(|guest| &guest.drift) {
        // The agent compared with the old value; the file's new one is classified already.
        let superseding = keys.iter().find(|change| governs(change.field, &difference.key));
        if superseding.is_some_and(|change| !difference.pending || change.new.is_none()) {
            continue;
        }
        let restart = (difference.needs_restart || difference.pending) && existing.is_running();
        changes.restart |= restart;
        if difference.pending && restart {
            changes.notes.push(format!("{} is pending until a restart", one_line(&difference.key)));
        }
        changes.fields.push(pb::FieldChange {
            field: one_line(&difference.key),
            old: one_line(&difference.held),
            new: one_line(&difference.wanted),
            takes: if restart { Kind::Restart } else { Kind::Change }.into(),
            drift: true,
        });
    }
}

/// A replace has succeeded, but its consent had ended, so the old disks are still there.
pub fn has_leftover_disks(existing: &ExistingVm) -> bool {
    let proven = existing.record.open_swap().is_some_and(|swap| swap.proven);
    proven && at_rest(existing).is_some() && !existing.is_protected()
}

/// The VM should run, and does not.
pub fn is_down(existing: &ExistingVm) -> bool {
    existing.should_run() && at_rest(existing).is_some_and(|guest| !guest.running)
}

/// Whether a key of the file alone decides a key of the config.
fn governs(field: Field, config_key: &str) -> bool {
    match Key::governing(config_key) {
        Some(key @ (Key::Networks | Key::Pci)) => field == key.into(),
        key => key.map(Field::Key) == Some(field) || field == Field::Part(Key::Options, config_key),
    }
}
