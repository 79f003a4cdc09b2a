//! How the file differs from one existing VM.

use std::borrow::Cow;
use std::net::IpAddr;

use drover_proto::pb::action::Kind;
use drover_proto::vm_settings::Key;

use super::change_set::ChangeSet;
use super::drift;
use super::moves::wanted_disks;
use super::protection::add_protection_changes;
use super::source_changes::{DiskAction, SourceChange, SourceEffect, is_revert, source_changes};
use super::warnings::warn_of_outdated;
use crate::plan::diff::{ConfigChange, ExistingVm, Field, config_changes};
use crate::plan::model::Problems;
use crate::store::VmVersion;

pub struct VmDiff<'a, 'k> {
    pub existing: &'k ExistingVm<'a>,
    pub ips: &'k [IpAddr],
    pub disk_action: DiskAction,
    /// The version whose system disks the VM ends up with, unless it gets new ones.
    pub built: Cow<'k, VmVersion>,
    /// How the file's source differs from that of `built`.
    pub sources: Vec<SourceChange>,
    /// The other keys that differ.
    pub keys: Vec<ConfigChange<'k>>,
    /// At first only the source's changes and drift; `keys` are added once they are classified.
    pub changes: ChangeSet<'k>,
}

impl<'a, 'k> VmDiff<'a, 'k> {
    pub fn new(existing: &'k ExistingVm<'a>, ips: &'k [IpAddr], problems: &mut Problems) -> Self {
        let mut built = Cow::Owned(existing.record.version(existing.role));
        let mut sources = source_changes(existing, &built);
        let mut changes = ChangeSet::default();
        let replaces = sources.iter().any(|change| change.effect == SourceEffect::Replace);
        let mut disk_action = if replaces { DiskAction::Replace } else { DiskAction::Keep };
        if let Some(previous) = existing.record.previous.as_deref() {
            let from_previous = source_changes(existing, previous);
            if is_revert(&sources, &from_previous) {
                for SourceChange { key, old, new, .. } in &sources {
                    changes.add(key, old, new, Kind::Replace);
                }
                changes.notes.push("goes back to the system disks it had before".to_owned());
                (disk_action, built) = (DiskAction::Revert, Cow::Borrowed(previous));
                sources = from_previous;
            }
        }
        for change @ SourceChange { key, old, new, effect, .. } in &sources {
            match (disk_action, effect) {
                (DiskAction::Keep | DiskAction::Revert, SourceEffect::Outdated) => {
                    warn_of_outdated(existing, change, problems)
                }
                (DiskAction::Revert, _) => {}
                (DiskAction::Keep, SourceEffect::Amend)
                    if *key == Key::Storage && !wanted_disks(existing).is_empty() =>
                {
                    changes.add(key, old, new, Kind::Move);
                }
                (_, SourceEffect::Amend) => changes.add(key, old, new, Kind::Amend),
                _ => changes.add(key, old, new, Kind::Replace),
            }
        }
        let mut replacing = sources.iter().filter(|change| change.effect == SourceEffect::Replace);
        if disk_action == DiskAction::Replace && replacing.all(|change| change.key == Key::Storage)
        {
            changes.notes.push("`on_storage_change: move` would move its disks instead".to_owned());
        }
        let mut keys = config_changes(&existing.role.asked, &existing.desired);
        add_protection_changes(existing, &mut keys);
        drift::add(existing, &keys, &mut changes);
        if disk_action == DiskAction::Keep && drift::has_leftover_disks(existing) {
            changes.add("old system disks", "detached", "", Kind::Delete);
        }
        Self { existing, ips, disk_action, built, sources, keys, changes }
    }

    /// Whether the agent has work to do, as opposed to a change of the record alone.
    pub fn needs_agent(&self) -> bool {
        self.changes.touches_vm() || self.existing.is_stuck() || drift::is_down(self.existing)
    }

    pub fn is_empty(&self) -> bool {
        let queued = self.existing.record.queued.is_some();
        self.keys.is_empty() && self.changes.fields.is_empty() && !self.needs_agent() && !queued
    }

    /// Whether this field has changed, or a part of it such as `options.agent`.
    pub fn changed<'f>(&self, field: impl Into<Field<'f>>) -> bool {
        let field = field.into();
        let mut changed = self.keys.iter().map(|change| change.field);
        changed.any(|it| it == field || it.key().map(Field::Key) == Some(field))
    }
}

/// Whether the VM's queued change is the one that the file asks for.
pub fn matches_queued_change(existing: &ExistingVm, problems: &mut Problems) -> bool {
    let Some(queued) = &existing.record.queued else { return false };
    let changes = source_changes(existing, &queued.version);
    // An outdated key may be the very one that the file has taken back.
    let own = source_changes(existing, &existing.record.version(existing.role));
    let same = changes.iter().all(|change| {
        change.effect == SourceEffect::Outdated && own.iter().any(|it| it.key == change.key)
    }) && config_changes(&queued.version.role.asked, &existing.desired).is_empty();
    if same {
        changes.iter().for_each(|change| warn_of_outdated(existing, change, problems));
    }
    same
}
