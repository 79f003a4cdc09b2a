//! The volumes that a plan shows, and the checks that hold an apply to them and to `allow`.

use drover::cli::describe::{self, printable};
use drover_client::{Consent, Consents};
use drover_proto::{FleetName, pb};

use super::state::Lines;
use crate::plugin::{Diagnostics, Result};

/// Snapshots and volumes. A volume comes with its id, which a later volume of the same name does not share.
pub fn of(actions: &[pb::Action]) -> Lines {
    let line = |action: &pb::Action, volume: &pb::OwnedVolume| {
        let text = volume.to_string();
        let what =
            text.strip_prefix(&volume.volume).unwrap_or(&text).trim_start_matches([' ', ',']);
        let expires = action.expiry.as_ref().is_some_and(|it| it.volumes.contains(&volume.id));
        let when = if expires { ", when the VM expires" } else { "" };
        let key = format!("{}: {}", action.name, volume.volume);
        (printable(&key), printable(&format!("{what}{when}, id {}", volume.id)))
    };
    let mut lines = Lines::new();
    for action in actions {
        lines.extend(action.erases.iter().map(|volume| line(action, volume)));
        // The protocol has snapshots only in these words, which are fixed.
        let snapshots =
            action.why.split("; ").filter_map(|it| it.strip_prefix("deletes snapshot "));
        let key = |name| printable(&format!("{}: snapshot {name}", action.name));
        lines.extend(snapshots.map(|name| (key(name), "deleted".into())));
    }
    lines
}

pub fn check_shown(actions: &[pb::Action], shown: &Lines) -> Result<()> {
    let unshown = of(actions).into_iter().filter(|(volume, what)| shown.get(volume) != Some(what));
    let unshown = Vec::from_iter(unshown.map(|(volume, what)| format!("{volume} {what}")));
    if unshown.is_empty() {
        return Ok(());
    }
    let list = Diagnostics::verbatim(&unshown.join("\n"));
    Err(Diagnostics::error(
        "This would erase volumes that the plan did not show",
        format!("{list}\n\nNothing was changed. Plan again, and read what that erases."),
    ))
}

/// `remedy` gets the list for `allow`.
pub fn check_allowed(
    fleet: &FleetName,
    actions: &[pb::Action],
    allow: &Consents,
    remedy: fn(&str) -> String,
) -> Result<()> {
    let missing = Consent::names(&(&Consent::needed_by(actions) - allow));
    if missing.is_empty() {
        return Ok(());
    }
    let plan = Diagnostics::verbatim(&describe::actions(actions));
    Err(Diagnostics::error(
        format!("Fleet {fleet} needs consent to {}", missing.join(", ")),
        format!(
            "{plan}\n\nNothing was changed. {}",
            remedy(&format!("\"{}\"", missing.join("\", \"")))
        ),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deleting(id: &str, role: pb::owned_volume::Role) -> [pb::Action; 1] {
        let (id, volume) = (id.into(), "lvm:vm-700-disk-1".into());
        let erases = vec![pb::OwnedVolume { id, volume, role: role.into(), ..Default::default() }];
        [pb::Action { name: "web-1".into(), erases, ..Default::default() }]
    }

    #[test]
    fn only_the_very_volume_that_was_shown_may_go() {
        use pb::owned_volume::Role::{Data, Kept};
        let shown = of(&deleting("a1", Data));
        assert!(check_shown(&deleting("a1", Data), &shown).is_ok());
        assert!(check_shown(&[], &shown).is_ok());
        assert!(check_shown(&deleting("b2", Data), &shown).is_err());
        assert!(check_shown(&deleting("a1", Kept), &shown).is_err());
        assert!(check_shown(&deleting("a1", Data), &Lines::new()).is_err());
    }
}
