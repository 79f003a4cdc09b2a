//! `Record`: writing the ledger of a VM's disks into its notes, alone or with another step's `set`.

use drover_proto::pb::disk::Kind;
use drover_proto::pb::{self, Goal};

use super::checks::no_foreign_pending;
use super::{Action, Decision, Need, Seen};
use crate::disks::{Disks, Ledger, LedgerEntry};
use crate::driver::Guest;
use crate::pve::{Call, Changes, Config};

/// A ledger that cannot be written now is no reason to fail: it is tried again while the VM is at rest.
pub fn record(guest: &mut Guest, seen: &Seen) -> Decision {
    let (vmid, config) = (guest.vmid(), seen.config);
    let stays = matches!(guest.order.goal, Goal::Present | Goal::Cancelled);
    let has_none = guest.order.is_disposable() || guest.is_unconfigured() || config.is_template();
    if seen.has_acted() || !stays || has_none {
        return Ok(Need::Done);
    }
    let Some(disks) = seen.disks_if_available()? else { return Ok(Need::Done) };
    let ledger = ledger(guest, &disks);
    let held = Ledger::find(&config.description, &guest.order.uid);
    // Release 0.2 could leave a data disk's forced deletion pending, for the next restart to carry out.
    let is_ours = |key: &&str| held.is_none() && disks.slots(config).holds(key);
    let forced =
        Vec::from_iter(config.forced_deletes().into_iter().filter(is_ours).map(String::from));
    if held.as_ref() == Some(&ledger)
        || (!seen.is_running()? && no_foreign_pending(vmid, config, &forced).is_err())
    {
        return Ok(Need::Done);
    }
    let Some(notes) = notes_with(guest, &ledger, &config.description) else {
        return Ok(Need::Done);
    };
    let call = Call::set(vmid, &config.digest).option("description", notes).reverting(&forced);
    Action::new(call, "listing its disks in its notes", None).needed()
}

/// The `set` that deletes these keys. It writes the ledger too, as a detached disk has no slot or serial to be known by.
pub fn delete_with_ledger(
    guest: &mut Guest,
    keys: &[String],
    config: &Config,
    disks: &Disks,
) -> Call {
    let call = Call::set(guest.vmid(), &config.digest).deleting(keys);
    let notes = notes_with(guest, &ledger(guest, disks), &config.description);
    call.maybe("description", notes.as_deref())
}

/// Has the changes write the ledger too, with an entry for each EFI or TPM disk that they are about to make.
pub fn add_ledger(guest: &mut Guest, changes: &mut Changes, config: &Config, disks: &Disks) {
    let mut ledger = ledger(guest, disks);
    for drive in changes.new_drives() {
        if matches!(drive.kind(), Some(Kind::Efi | Kind::Tpm)) {
            ledger.disks.push(LedgerEntry { slot: drive.key, ..LedgerEntry::default() });
        } else if let Some(name) = drive.serial() {
            // The entry of a data disk that is gone would keep the new one from being known.
            ledger.disks.retain(|disk| disk.name != name || disks.has(&disk.id));
        }
    }
    let description = changes.value("description").unwrap_or(&config.description).to_owned();
    if Ledger::find(&description, &guest.order.uid).as_ref() != Some(&ledger)
        && let Some(notes) = notes_with(guest, &ledger, &description)
    {
        changes.set_description(notes);
    }
}

fn ledger(guest: &Guest, disks: &Disks) -> Ledger {
    Ledger {
        of: guest.order.uid.to_string(),
        node: guest.node.to_string(),
        protection: guest.entry.report.protection.clone().unwrap_or_default(),
        disks: disks.entries(),
        // Readiness is probed anew after a lost journal.
        swap: guest.open_swap().map(|swap| pb::Swap { proven: false, ..swap.clone() }),
    }
}

fn notes_with(guest: &mut Guest, ledger: &Ledger, description: &str) -> Option<String> {
    let notes = ledger.added_to(description);
    if notes.is_none() {
        guest.warn("its notes have no room for drover's list of its disks; shorten them".into());
    }
    notes
}
