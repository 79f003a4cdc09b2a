//! What a driver knows of its guest: the order, the journal's entry, and what follows from the two. No I/O.

use std::path::PathBuf;
use std::time::Instant;

use drover_proto::pb::Goal;
use drover_proto::pb::report::State;
use drover_proto::{NodeName, Vmid, now_ms, pb};

use super::{OperationKind, Order};
use crate::disks::{History, Ledger};
use crate::journal::Entry;
use crate::pve::call::IMPORTED_DISK;
use crate::pve::{Config, Stamps, disk_swap};
use crate::vm_config::Marker;

const MAX_WARNINGS: usize = 20;

/// The variants' names are stored and sent.
#[derive(Clone, Copy, strum::IntoStaticStr)]
pub enum Condition {
    Created,
    Configured,
    Started,
    Ready,
}

pub struct CachedStamps {
    pub stamps: Stamps,
    /// Of the config whose volumes they are.
    pub digest: String,
    pub read_at: Instant,
}

pub struct Guest {
    pub order: Order,
    pub entry: Entry,
    /// The node that this agent runs on.
    pub node: NodeName,
    /// The fingerprint in this coordinator's markers.
    pub ca: String,
    /// The file that `Import` reads, once `Fetch` has it.
    pub image: Option<PathBuf>,
    pub stamps: Option<CachedStamps>,
    /// The entry was made from the coordinator's last report, so the VM's ledger may know better.
    pub without_journal: bool,
}

impl Guest {
    /// `entry` is unset for a guest that is new, was handed over, or whose journal was lost.
    pub fn new(order: Order, entry: Option<Entry>, node: NodeName, ca: String) -> Self {
        let without_journal = entry.is_none();
        let entry = entry.unwrap_or_else(|| {
            let report = pb::Report { uid: order.uid.to_string(), ..order.last_report.clone() };
            let failure =
                report.failure.clone().filter(|_| report.settled_revision < report.revision);
            Entry { may_build: report.smbios_uuid.is_empty(), report, failure, ..Entry::default() }
        });
        Self { order, entry, node, ca, image: None, stamps: None, without_journal }
    }

    pub fn vmid(&self) -> Vmid {
        self.order.vmid
    }

    pub fn marker(&self) -> Marker {
        let Order { uid, fleet, name, .. } = &self.order;
        let mark = pb::Mark { uid: uid.to_string(), fleet: fleet.clone(), name: name.clone() };
        Marker { ca: self.ca.clone(), vmid: self.vmid(), mark }
    }

    /// An order older than the journal comes from a store restored from a backup, and is not acted on.
    pub fn has_work(&self) -> bool {
        let report = &self.entry.report;
        self.order.revision == report.revision
            && report.settled_revision < report.revision
            && self.entry.failure.is_none()
            && report.state() != State::Missing
    }

    pub fn begin_revision(&mut self) {
        let Entry { report, failure, may_build, .. } = &mut self.entry;
        let finished = report.revision > 0 && report.settled_revision == report.revision;
        report.revision = self.order.revision;
        if finished && self.order.goal == Goal::Cancelled {
            // The cancel came too late to stop anything.
            report.settled_revision = report.revision;
            return;
        }
        report.set_state(State::Working);
        (report.failure, *failure) = (None, None);
        *may_build = self.order.spec.template || self.order.last_report.smbios_uuid.is_empty();
        report.warnings.clear();
        self.stamps = None;
    }

    pub fn warn(&mut self, warning: String) {
        let warnings = &mut self.entry.report.warnings;
        if !warnings.contains(&warning) && warnings.len() < MAX_WARNINGS {
            warnings.push(warning);
        }
    }

    pub fn condition(&self, condition: Condition) -> Option<&pb::Condition> {
        self.entry.report.conditions.iter().find(|held| held.r#type == <&str>::from(condition))
    }

    pub fn has(&self, condition: Condition) -> bool {
        self.condition(condition).is_some_and(|held| held.status)
    }

    pub fn set(&mut self, condition: Condition, status: bool) {
        let (conditions, name) = (&mut self.entry.report.conditions, <&str>::from(condition));
        let condition = pb::Condition { r#type: name.to_owned(), status, since_ms: now_ms() };
        match conditions.iter_mut().find(|held| held.r#type == name) {
            Some(held) if held.status != status => *held = condition,
            None if status => conditions.push(condition),
            _ => {}
        }
    }

    /// Its SMBIOS UUID is on record, whether or not the machine is still there.
    pub fn was_created(&self) -> bool {
        !self.entry.report.smbios_uuid.is_empty()
    }

    pub fn is_building(&self) -> bool {
        self.order.is(OperationKind::Build)
    }

    /// It is being built, and no revision has been completed.
    pub fn is_new(&self) -> bool {
        self.is_building() && self.entry.report.settled_revision == 0
    }

    pub fn is_unconfigured(&self) -> bool {
        self.is_new() && !self.has(Condition::Configured)
    }

    /// A baking VM has said that its disk is finished. It must never boot again.
    pub fn has_baked(&self) -> bool {
        self.order.bakes() && self.condition(Condition::Ready).is_some()
    }

    /// A baking VM has booted, and has not finished.
    pub fn is_half_baked(&self) -> bool {
        let has_booted = self.entry.booted || self.condition(Condition::Started).is_some();
        self.order.bakes() && has_booted && !self.has_baked()
    }

    /// From now on only this very machine is ours, not a copy of it under the same VMID.
    pub fn note_created(&mut self, config: &Config) {
        // A migrating replica may be made more than once, and its target may hear of only the first.
        let is_final = !self.order.migrates() || config.is_template();
        if !config.is_being_created() && is_final {
            self.entry.report.smbios_uuid = config.uuid();
            self.entry.may_build = self.order.spec.template;
            self.set(Condition::Created, true);
        }
    }

    /// What was known of an earlier machine says nothing of the one about to be built.
    pub fn forget_machine(&mut self) {
        let report = &mut self.entry.report;
        (report.smbios_uuid, report.conditions, report.ips, report.settled_revision) =
            Default::default();
        (report.swap, report.system_disks, report.holdings, report.protection) = Default::default();
        (self.stamps, self.entry.booted) = (None, false);
        self.merge_protection();
    }

    pub fn is_protected(&self) -> bool {
        self.entry.report.protection.as_ref().is_some_and(|it| it.protect)
    }

    /// Takes in the order's `protect` and `keep`, which hold at once and not only when a rollout reaches
    /// the VM. True if that changed them.
    pub fn merge_protection(&mut self) -> bool {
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
        let changed = before.is_some_and(|before| before != now);
        self.entry.report.protection = Some(now);
        changed
    }

    /// Takes in what the ledger in the VM's notes knows and the journal may not.
    pub fn merge_ledger(&mut self, config: &Config) {
        let without_journal = std::mem::take(&mut self.without_journal);
        let Some(ledger) = Ledger::find(&config.description, &self.order.uid) else { return };
        let report = &mut self.entry.report;
        let held = report.protection.get_or_insert_default();
        *held = held.latest(&ledger.protection);
        if let Some(noted) = ledger.swap.filter(|_| without_journal) {
            // The coordinator's last report may be older or newer than the ledger.
            let is_further = |known: &pb::Swap| {
                known.donor_uid == noted.donor_uid
                    && (known.installed || known.moved.len() > noted.moved.len())
            };
            report.swap = report.swap.take().filter(is_further).or(Some(noted));
            self.forget_unstarted_swap(config);
        }
        self.merge_protection();
    }

    /// The disk swap of a replace whose old disks are still there.
    pub fn open_swap(&self) -> Option<&pb::Swap> {
        self.entry.report.swap.as_ref().filter(|swap| !swap.finished)
    }

    /// The disk swap of the replace that is on order now.
    pub fn own_swap(&self) -> Option<&pb::Swap> {
        let is_ordered = |swap: &&pb::Swap| swap.donor_uid == self.order.operation.donor_uid;
        let swap = self.entry.report.swap.as_ref().filter(is_ordered);
        swap.filter(|_| self.order.is(OperationKind::Replace))
    }

    pub fn is_half_swapped(&self) -> bool {
        self.open_swap().is_some_and(|swap| !swap.installed)
    }

    /// A swap is recorded before it begins; one that was cancelled in between has changed nothing.
    pub fn forget_unstarted_swap(&mut self, config: &Config) {
        self.entry.report.swap.take_if(|swap| {
            !swap.installed
                && swap.moved.is_empty()
                && disk_swap::still_to_set(config, &swap.old) == Default::default()
        });
    }

    /// `source` is the VMID of the template that it was cloned from.
    pub fn disk_history(&self, source: Option<Vmid>) -> History {
        let (order, report) = (&self.order, &self.entry.report);
        let (settings, unsettled) = (&order.settings, report.settled_revision < order.revision);
        let is_made = |key: &String| {
            let for_uefi = key == "efidisk0" && settings.bios.as_deref() == Some("ovmf");
            !order.spec.adopted && (for_uefi || settings.options.contains_key(key))
        };
        let state_disks = ["efidisk0", "tpmstate0"].map(String::from);
        History {
            data_disks: settings.data_disks.iter().map(|disk| disk.name.clone()).collect(),
            adopted_slots: (settings.data_disks.iter())
                .filter(|disk| order.spec.adopted && !disk.slot.is_empty())
                .map(|disk| (disk.slot.clone(), disk.name.clone()))
                .collect(),
            removed: if unsettled { order.removals.disks.clone() } else { Vec::new() },
            system_disks: match order.spec.from_image() {
                Some(_) => vec![IMPORTED_DISK.to_owned()],
                None => report.system_disks.clone(),
            },
            made_by_settings: state_disks.into_iter().filter(is_made).collect(),
            unfinished: order.is_disposable() || self.is_unconfigured(),
            configured_ms: self.condition(Condition::Configured).map(|it| it.since_ms),
            source,
            swap: report.swap.clone(),
            protection: report.protection.clone().unwrap_or_default(),
        }
    }
}
