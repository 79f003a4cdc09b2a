//! Records for unit tests.

use drover_proto::pb::report::State;
use drover_proto::{Uid, pb};
use sha2::{Digest, Sha256};

use super::*;

fn uid(name: &str) -> Uid {
    hex::encode(&Sha256::digest(name)[..16]).parse().unwrap()
}

/// A guest on node `pve1` of cluster `lab`, whose build has no report yet.
pub fn guest(name: &str, role: Role) -> GuestRecord {
    GuestRecord {
        uid: uid(name),
        cluster: "lab".parse().unwrap(),
        vmid: 100.try_into().unwrap(),
        vmids: "100-199".parse().ok(),
        name: name.parse().unwrap(),
        role,
        revision: 1,
        goal: pb::Goal::Present,
        recipe: pb::Recipe { node: "pve1".into(), start: true, ..Default::default() },
        driver: "pve1".parse().unwrap(),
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

/// `GROUP-INDEX` of fleet `shop`.
pub fn vm(group: &str, index: u32) -> GuestRecord {
    let role = VmRole {
        hooks: Default::default(),
        fleet: "shop".parse().unwrap(),
        group: group.parse().unwrap(),
        index,
        protect: false,
        after: Vec::new(),
        asked: Default::default(),
    };
    guest(&format!("{group}-{index}"), Role::Vm(role))
}

/// A base of the image of that name.
pub fn base(name: &str) -> GuestRecord {
    let image = <[u8; 32]>::from(Sha256::digest(name)).into();
    guest(name, Role::Base { image, storage: "local".parse().unwrap() })
}

/// These guests, and fleet `shop`.
pub fn records(guests: impl IntoIterator<Item = GuestRecord>) -> Records {
    let mut records = Records::default();
    records.apply(Change::PutFleet(FleetRecord::commanded_by(&"shop".parse().unwrap(), "admin")));
    guests.into_iter().for_each(|guest| records.apply(guest.into()));
    records
}

/// Edits that can be chained.
pub trait Edit: Sized {
    fn with<T>(self, edit: impl FnOnce(&mut GuestRecord) -> T) -> GuestRecord;

    /// With a report on its current revision.
    fn reported(self, state: State) -> GuestRecord {
        self.with(|it| it.report = Some(report(it, state)))
    }

    fn failed(self, reason: pb::Reason) -> GuestRecord {
        let failure = Some(pb::Failure::new(reason, "it broke", "fix it"));
        self.with(|it| it.report = Some(pb::Report { failure, ..report(it, State::Failed) }))
    }

    fn cloned_from(self, source: &GuestRecord) -> GuestRecord {
        let origin = pb::FromTemplate { uid: source.uid.to_string(), ..Default::default() };
        self.with(|it| it.recipe.origin = Some(pb::recipe::Origin::FromTemplate(origin)))
    }

    fn after(self, group: &str) -> GuestRecord {
        self.with(|it| {
            let Role::Vm(vm) = &mut it.role else { panic!("not a VM") };
            vm.after.push(group.parse().unwrap());
        })
    }

    /// With a restart queued.
    fn queued(self, canary: u32, max_unavailable: u32) -> GuestRecord {
        let kind = pb::errand::Kind::Update.into();
        let errand = pb::Errand { kind, may_restart: true, ..Default::default() };
        self.with(|it| {
            let (version, consent) = (it.version(it.vm().unwrap()), it.consent.clone());
            let queued = QueuedChange {
                hooks: None,
                deletes: false,
                version,
                errand,
                canary,
                max_unavailable,
                consent,
            };
            it.queued = Some(Box::new(queued));
        })
    }
}

impl Edit for GuestRecord {
    fn with<T>(mut self, edit: impl FnOnce(&mut Self) -> T) -> Self {
        edit(&mut self);
        self
    }
}

/// What its driver would report on its current revision.
pub fn report(record: &GuestRecord, state: State) -> pb::Report {
    let last = record.report.clone().unwrap_or_default();
    let mut report = pb::Report {
        uid: record.uid.to_string(),
        revision: record.revision,
        state: state.into(),
        failure: None,
        protection: Some(pb::Protection::default()),
        ..last
    };
    if matches!(state, State::Ready | State::Stopped) {
        (report.settled_revision, report.smbios_uuid) = (record.revision, "made".into());
    }
    report
}
