//! Ways in which a VM has left its settings while the file stayed the same.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::report::State;

use super::asked::Change;
use super::diff::Kept;
use super::fields::{Tally, shown};

/// The guest, if no work on it is under way or stuck, so that what it lacks is someone's doing.
fn at_rest<'a>(kept: &Kept<'a>) -> Option<&'a pb::Guest> {
    let done = matches!(kept.record.state(), State::Ready | State::Stopped);
    kept.guest.filter(|_| done && kept.record.goal == pb::Goal::Present && !kept.is_out_of_reach())
}

pub fn add(kept: &Kept, changes: &[Change], tally: &mut Tally) {
    for difference in at_rest(kept).into_iter().flat_map(|guest| &guest.drift) {
        // The agent compared with the old value; the file's new one has been judged already.
        let overtaken = changes.iter().find(|change| governs(change.key, &difference.key));
        if overtaken.is_some_and(|change| !difference.pending || change.new.is_none()) {
            continue;
        }
        let restart = (difference.needs_restart || difference.pending) && kept.is_running();
        tally.restart |= restart;
        if difference.pending && restart {
            tally.notes.push(format!("{} is pending until a restart", shown(&difference.key)));
        }
        tally.fields.push(pb::FieldChange {
            field: shown(&difference.key),
            old: shown(&difference.held),
            new: shown(&difference.wanted),
            takes: if restart { Kind::Restart } else { Kind::Change }.into(),
            drift: true,
        });
    }
}

/// It has proved itself on the disks of a replace whose consent had ended, so the old ones are still there.
pub fn has_spent_disks(kept: &Kept) -> bool {
    let proven = kept.record.open_swap().is_some_and(|swap| swap.proven);
    proven && at_rest(kept).is_some() && !kept.is_protected()
}

/// It should run, and does not.
pub fn is_down(kept: &Kept) -> bool {
    kept.should_run() && at_rest(kept).is_some_and(|guest| !guest.running)
}

/// Whether a key of the file alone decides a key of the config.
fn governs(file_key: &str, config_key: &str) -> bool {
    match config_key.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "net" | "ipconfig" | "nameserver" | "searchdomain" => file_key == "networks",
        "hostpci" => file_key == "pci",
        _ => file_key.strip_prefix("options.").unwrap_or(file_key) == config_key,
    }
}
