//! `protect` and `keep` as they stand, merged from the store's copy and the node's.

use drover_proto::pb;

use crate::plan::model::target_of;
use crate::store::GuestRecord;

/// What the node holds, or will once it has its order. A restored store may know of less.
pub fn protection_of(record: &GuestRecord, guest: Option<&pb::Guest>) -> pb::Protection {
    let reported = record.report.as_ref().and_then(|report| report.protection.as_ref());
    let copies = reported.into_iter().chain(guest.and_then(|guest| guest.protection.as_ref()));
    let on_node = copies.fold(pb::Protection::default(), |all, copy| all.latest(copy));
    on_node.updated_by(&record.protection())
}

/// The refusal of `what`, such as "be stopped", for a VM with `protect: true`.
pub fn protected(record: &GuestRecord, what: &str) -> pb::Failure {
    let message = format!("{} has `protect: true` and cannot {what}", target_of(record));
    let hint = "first apply `protect: false` on its own, then this change";
    pb::Failure::new(pb::Reason::Protected, message, hint)
}
