//! Builds the records of new guests, and answers questions about existing records.

use std::sync::LazyLock;

use drover_proto::{NodeId, Uid, VmName, Vmid, pb};

use crate::store::{EndState, GuestRecord, Lifecycle, Reservation, Role};

/// The first revision of a guest, with an empty guest spec and reservation for the caller to fill in.
pub fn new_record(uid: Uid, driver: &NodeId, vmid: Vmid, name: VmName, role: Role) -> GuestRecord {
    GuestRecord {
        uid,
        cluster: driver.cluster.clone(),
        vmid,
        vmids: None,
        name,
        role,
        revision: 1,
        goal: pb::Goal::Present,
        recipe: pb::Recipe::default(),
        driver: driver.name.clone(),
        promise: Reservation::default(),
        placement: String::new(),
        source: String::new(),
        report: None,
        verdict: None,
        collisions: 0,
        errand: pb::Errand::default(),
        queued: None,
        previous: None,
        held_running: None,
        stints: Vec::new(),
        consent: Some(pb::Consent::default()),
        applied_protection: None,
        home: None,
        hooks: Default::default(),
        settling: false,
        shrinks_from: None,
        expiry: None,
    }
}

/// Makes `record` the next revision of `previous`, whose guest does not exist.
pub fn supersede(record: &mut GuestRecord, previous: &GuestRecord) {
    record.uid = previous.uid.clone();
    record.revision = previous.revision;
    record.revise(pb::Goal::Present);
    record.report = previous.report.clone().map(|report| pb::Report {
        smbios_uuid: String::new(),
        settled_revision: 0,
        holdings: None,
        protection: None,
        ..report
    });
}

/// The guest has been built in full, so its config is the truth about it.
pub fn is_settled(record: &GuestRecord) -> bool {
    record.report.as_ref().is_some_and(|report| report.settled_revision > 0)
}

/// Unlike `is_underway`, this is false while the guest waits for another VMID.
pub fn is_working(record: &GuestRecord) -> bool {
    matches!(record.lifecycle(), Lifecycle::Working(_))
}

pub fn has_ended(record: &GuestRecord, end: EndState) -> bool {
    record.lifecycle().end() == Some(end)
}

pub fn is_missing_or_gone(record: &GuestRecord) -> bool {
    matches!(record.lifecycle().end(), Some(EndState::Missing | EndState::Gone))
}

/// Why work on the guest stopped before it was done, worded to follow its name: "failed (Timeout)".
pub fn stop_reason(record: &GuestRecord) -> Option<String> {
    match record.verdict.as_ref().or(record.failure()) {
        // The coordinator gives up on a guest by cancelling it.
        Some(why) if record.verdict.is_some() => Some(format!("failed ({}): {why}", why.reason())),
        _ if record.goal == pb::Goal::Cancelled => Some("was cancelled".to_owned()),
        Some(failure) => Some(format!("failed ({})", failure.reason())),
        None => (has_ended(record, EndState::Failed)).then(|| "failed".to_owned()),
    }
}

pub fn lost_its_marker(record: &GuestRecord) -> bool {
    record.failure().is_some_and(|failure| failure.reason() == pb::Reason::MarkerLost)
}

/// The guest's name as commands take it: `FLEET/VM`.
pub fn target_of(record: &GuestRecord) -> String {
    match record.vm() {
        Some(vm) => format!("{}/{}", vm.fleet, record.name),
        None => record.name.to_string(),
    }
}

pub fn settings_of(guest_spec: &pb::Recipe) -> &pb::Settings {
    static NONE: LazyLock<pb::Settings> = LazyLock::new(pb::Settings::default);
    guest_spec.settings.as_ref().unwrap_or(&NONE)
}
