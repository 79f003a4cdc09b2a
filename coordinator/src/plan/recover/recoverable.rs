//! A marked guest that can be put on record again.

use drover_proto::pb::errand::Kind as OpKind;
use drover_proto::{Condition, Uid, Vmid, pb};

use crate::plan::cluster::{Node, UnrecordedGuest};
use crate::store::GuestRecord;

pub struct Recovery<'a> {
    /// The CAs of lost coordinators, whose guests are taken too.
    pub from: &'a [String],
    pub now_ms: i64,
}

pub struct Recoverable<'a> {
    pub marked: UnrecordedGuest<'a>,
    pub node: &'a Node<'a>,
    /// From its marker. The old uid keeps the salt of its password, and identifies its linked clones.
    pub uid: Uid,
    pub vmid: Vmid,
}

impl Recoverable<'_> {
    /// Turns `record` into the order to adopt this guest, and says what happens to the guest.
    pub fn take_over(&self, record: &mut GuestRecord, recovery: &Recovery) -> String {
        // Above any revision that its node's journal may still hold, which would outrank this order.
        record.revision = recovery.now_ms.unsigned_abs();
        record.errand = pb::Errand {
            kind: OpKind::Adopt.into(),
            former_ca: self.marked.other_ca.unwrap_or_default().to_owned(),
            ..Default::default()
        };
        record.placement = format!("It was on {} when it was recovered.", self.node.name());
        let report = record.report.get_or_insert_default();
        report.set_condition(Condition::Configured, true, recovery.now_ms);
        match self.marked.other_ca {
            None => "has this coordinator's marker, and is not touched".to_owned(),
            Some(ca) => format!("its marker of CA {ca} is replaced by this coordinator's"),
        }
    }
}
