//! Looks at a guest's disks, and keeps the ledger in its notes up to date.

use std::time::{Duration, Instant};

use drover_proto::pb::disk::Kind;
use drover_proto::pb::{Goal, Reason};
use drover_proto::{Vmid, pb};

use super::perform::{Action, Need};
use super::{Driver, Halt};
use crate::disks::{Disks, History, Ledger, MadeDisk};
use crate::pve::call::{Call, IMPORTED_DISK};
use crate::pve::config::Config;
use crate::pve::configure::Changes;
use crate::pve::stamps::Stamps;

/// For so long, one look at the storages serves all steps that find the config unchanged.
const STAMPS_AGE: Duration = Duration::from_millis(250);

pub(super) struct SeenStamps {
    stamps: Stamps,
    digest: String,
    at: Instant,
}

impl Driver {
    pub(super) fn history(&self) -> History {
        let (order, report) = (&self.order, &self.entry.report);
        let (settings, unsettled) = (&order.settings, report.settled_revision < order.revision);
        let removed = order.errand.remove.as_ref().filter(|_| unsettled);
        let is_made = |key: &&str| {
            let for_uefi = *key == "efidisk0" && settings.bios.as_deref() == Some("ovmf");
            !order.recipe.adopted && (for_uefi || settings.options.contains_key(*key))
        };
        let configured = report.conditions.iter().find(|it| it.r#type == "Configured");
        let source = order.recipe.from_template().and_then(|origin| {
            let vmid = self.context.board.get(&origin.uid).map_or(origin.vmid, |(vmid, _)| vmid);
            Vmid::try_from(vmid).ok()
        });
        History {
            data_disks: settings.data_disks.iter().map(|disk| disk.name.clone()).collect(),
            removed: removed.map(|it| it.disks.clone()).unwrap_or_default(),
            system_disks: match order.recipe.from_image() {
                Some(_) => vec![IMPORTED_DISK.to_owned()],
                None => report.system_disks.clone(),
            },
            made_by_settings: ["efidisk0", "tpmstate0"]
                .into_iter()
                .filter(is_made)
                .map(String::from)
                .collect(),
            unfinished: order.is_disposable() || self.is_unconfigured(),
            configured_ms: configured.map(|it| it.since_ms),
            source,
            swap: report.swap.clone(),
            protection: report.protection.clone().unwrap_or_default(),
        }
    }

    pub(super) fn is_unconfigured(&self) -> bool {
        self.is_unbuilt() && !self.has_condition("Configured")
    }

    /// Takes over the order's `protect` and `keep`, which hold at once and not in the VM's turn. True if they are news.
    pub(super) fn take_protection(&mut self) -> bool {
        let (order, before) = (&self.order, self.entry.report.protection.take());
        let held = before.clone().unwrap_or_default();
        let now = match &order.protection {
            Some(wanted) => held.updated_by(wanted),
            // A coordinator of release 0.2 has only the settings to say it with.
            None => {
                let others = held.keep.into_iter().filter(|it| !order.settings.has_data_disk(it));
                pb::Protection::new(false, others.chain(order.settings.kept_disks()), held.serial)
            }
        };
        let news = before.is_some_and(|before| before != now);
        self.entry.report.protection = Some(now);
        news
    }

    /// Takes in what the VM's notes know and the journal may not.
    pub(super) fn recall(&mut self, config: &Config) -> std::io::Result<()> {
        let without_journal = std::mem::take(&mut self.without_journal);
        let Some(ledger) = Ledger::find(&config.description, &self.order.uid) else {
            return Ok(());
        };
        let report = &mut self.entry.report;
        let held = report.protection.get_or_insert_default();
        *held = held.latest(&ledger.protection);
        if let Some(mut noted) = ledger.swap.filter(|_| without_journal) {
            // The coordinator's last report may be older or newer than the notes.
            match report.swap.as_ref().filter(|known| known.donor_uid == noted.donor_uid) {
                Some(known) if known.installed => noted = known.clone(),
                Some(known) if known.moved.len() > noted.moved.len() => noted = known.clone(),
                _ => {}
            }
            report.swap = Some(noted);
            self.forget_unbegun_swap()?;
        }
        self.take_protection();
        Ok(())
    }

    /// `config` is our guest's.
    pub(super) async fn disks(&mut self, config: &Config) -> Result<Disks, Halt> {
        let (context, vmid) = (self.context.clone(), self.order.vmid);
        // Nobody else has had a guest that is being built, so only a new disk is worth another look.
        let is_new = self.is_unbuilt() && self.has_work();
        let serves = |seen: &SeenStamps| {
            (seen.digest == config.digest && seen.at.elapsed() < STAMPS_AGE)
                || (is_new && Disks::are_all_in(&seen.stamps, vmid, config))
        };
        let seen = match self.stamps.take().filter(serves) {
            Some(seen) => seen,
            None => {
                let look = context.stamps_of(vmid, config, Instant::now());
                let stamps = self.unless_superseded(look).await?.map_err(Halt::storage_away)?;
                SeenStamps { stamps, digest: config.digest.clone(), at: Instant::now() }
            }
        };
        let disks =
            context.disks((&self.order.uid, vmid, config), &seen.stamps, &self.history())?;
        self.stamps = Some(seen);
        self.entry.report.holdings = Some(disks.holdings(config));
        Ok(disks)
    }

    fn ledger(&self, disks: &Disks) -> Ledger {
        let report = &self.entry.report;
        let swap = report.swap.clone().filter(|swap| !swap.finished);
        Ledger {
            of: self.order.uid.to_string(),
            node: self.context.node.name.to_string(),
            protection: report.protection.clone().unwrap_or_default(),
            disks: disks.entries(),
            // Being ready is proved anew after a lost journal.
            swap: swap.map(|swap| pb::Swap { proven: false, ..swap }),
        }
    }

    fn notes_with(&mut self, ledger: &Ledger, description: &str) -> Option<String> {
        let notes = ledger.added_to(description);
        if notes.is_none() {
            let warning = "its notes have no room for drover's list of its disks; shorten them";
            self.warn(warning.to_owned());
        }
        notes
    }

    /// Has a `set` write the ledger too.
    pub(super) fn with_ledger(&mut self, call: Call, config: &Config, disks: &Disks) -> Call {
        let notes = self.notes_with(&self.ledger(disks), &config.description);
        notes.into_iter().fold(call, |call, notes| call.option("description", notes))
    }

    /// The same, with an entry for each EFI or TPM disk that the changes are about to make.
    pub(super) fn add_ledger(&mut self, changes: &mut Changes, config: &Config, disks: &Disks) {
        let mut ledger = self.ledger(disks);
        for drive in changes.new_drives() {
            if matches!(drive.kind(), Some(Kind::Efi | Kind::Tpm)) {
                ledger.disks.push(MadeDisk { slot: drive.key, ..MadeDisk::default() });
            } else if let Some(name) = drive.serial() {
                // The entry of a data disk that is gone would keep the new one from being known.
                ledger.disks.retain(|disk| disk.name != name || disks.has(&disk.id));
            }
        }
        let description = changes.value("description").unwrap_or(&config.description).to_owned();
        let held = Ledger::find(&description, &self.order.uid);
        if held.as_ref() != Some(&ledger)
            && let Some(notes) = self.notes_with(&ledger, &description)
        {
            changes.set_description(notes);
        }
    }

    /// A ledger that cannot be written now is no reason to fail: it is tried again while the VM is at rest.
    pub(super) async fn inspect_record(
        &mut self,
        config: &Config,
        acted: bool,
    ) -> Result<Need, Halt> {
        let wanted = matches!(self.order.goal, Goal::Present | Goal::Cancelled);
        if acted
            || !wanted
            || self.order.is_disposable()
            || self.is_unconfigured()
            || config.is_template()
        {
            return Ok(Need::Nothing);
        }
        let disks = match self.disks(config).await {
            Err(Halt::Setback(failure)) if failure.reason() == Reason::StorageUnavailable => {
                return Ok(Need::Nothing);
            }
            disks => disks?,
        };
        let (ledger, held) =
            (self.ledger(&disks), Ledger::find(&config.description, &self.order.uid));
        // Release 0.2 could leave a data disk's deletion armed, for the next restart to carry out.
        let is_ours = |key: &&str| held.is_none() && disks.slots(config).holds(key);
        let armed =
            Vec::from_iter(config.forced_deletes().into_iter().filter(is_ours).map(String::from));
        let would_apply_others = !self.context.node.is_running(self.order.vmid)
            && self.refuse_others_pending(config, &armed).is_err();
        if would_apply_others || held.as_ref() == Some(&ledger) {
            return Ok(Need::Nothing);
        }
        let Some(notes) = self.notes_with(&ledger, &config.description) else {
            return Ok(Need::Nothing);
        };
        let mut call = Call::set(self.order.vmid, &config.digest).option("description", notes);
        if !armed.is_empty() {
            call = call.option("revert", armed.join(","));
        }
        Ok(Action::new(call, "listing its disks in its notes", None).into())
    }
}
