//! The changes to one VM, and what they add up to.

use drover_proto::pb;
use drover_proto::pb::action::Kind;

use crate::plan::diff::Field;

#[derive(Default)]
pub struct ChangeSet<'a> {
    pub fields: Vec<pb::FieldChange>,
    pub remove: pb::Removals,
    /// The running guest has to be shut down.
    pub restart: bool,
    /// The guest stays down afterwards.
    pub stop: bool,
    /// The VM, or a disk of it, goes elsewhere.
    pub destination: Option<pb::Destination>,
    /// A `keep` disk is erased, or loses its `keep`.
    pub risks_kept_data: bool,
    pub notes: Vec<String>,
    /// Bytes that disks gain, by storage.
    pub growth: Vec<(String, u64)>,
    /// The changes that cannot be made to an existing VM.
    pub refusals: Vec<(Field<'a>, pb::Failure)>,
}

impl<'a> ChangeSet<'a> {
    /// Field changes are part of a saved plan's digest, so their wording is fixed.
    pub fn add(&mut self, field: impl ToString, old: &str, new: &str, takes: Kind) {
        self.restart |= takes == Kind::Restart;
        let (field, old, new) = (field.to_string(), one_line(old), one_line(new));
        self.fields.push(pb::FieldChange { field, old, new, takes: takes.into(), drift: false });
    }

    /// The VM itself has to change, not only its record.
    pub fn touches_vm(&self) -> bool {
        self.fields.iter().any(|field| field.takes() != Kind::Amend)
    }

    pub fn refuse(
        &mut self,
        field: impl Into<Field<'a>>,
        reason: pb::Reason,
        message: String,
        hint: &str,
    ) {
        self.refusals.push((field.into(), pb::Failure::new(reason, message, hint)));
    }
}

/// One line of bounded length.
pub fn one_line(text: &str) -> String {
    const MOST: usize = 200;
    let line = text.chars().take(MOST).collect::<String>().replace('\n', "\\n");
    if text.chars().nth(MOST).is_some() { line + "..." } else { line }
}
