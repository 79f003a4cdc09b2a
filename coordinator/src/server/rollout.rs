//! Takes queued restarts and replaces in turn. All of its state is in the records, so it resumes after any restart.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::report::State;
use drover_proto::pb::{Failure, Goal};
use drover_proto::{GroupName, NodeId, pb};

use crate::store::{Change, GuestRecord, QueuedChange, Records, Role, VmRole};

/// It is down, or may go down, for a change.
fn is_having_its_turn(record: &GuestRecord) -> bool {
    matches!(record.goal, Goal::Present | Goal::Cancelled)
        && record.errand.may_restart
        && record.is_underway()
}

/// Puts a replace back in the queue that has failed, untouched, for having left its new disks behind.
fn queue_again(record: &mut GuestRecord, records: &Records) -> bool {
    let stranded = record.goal == Goal::Present && record.has_left_donor(&record.errand, records);
    let Some(role) = record.vm().filter(|_| stranded && record.state() == State::Failed) else {
        return false;
    };
    let peer = peers(records, record).find_map(|peer| peer.queued.as_deref());
    let (canary, max_unavailable) = peer.map_or((0, 1), |it| (it.canary, it.max_unavailable));
    let (version, errand, consent) =
        (record.version(role), record.errand.clone(), record.consent.clone());
    if !record.abandon_replace() {
        return false;
    }
    record.revise(Goal::Present);
    record.queued =
        Some(Box::new(QueuedChange { version, errand, canary, max_unavailable, consent }));
    true
}

#[derive(Default)]
struct Group<'a> {
    queued: Vec<&'a GuestRecord>,
    at_work: Vec<&'a GuestRecord>,
    /// Scratch VMs that are not made yet. No VM is stopped before all are.
    unmade: Vec<&'a GuestRecord>,
}

pub struct Rollouts<'a> {
    groups: BTreeMap<Key<'a>, Group<'a>>,
    donors: BTreeSet<&'a str>,
    order: Order<'a>,
}

/// A fleet and a group.
type Key<'a> = (&'a str, &'a str);

fn key(vm: &VmRole) -> Key<'_> {
    (&vm.fleet, &vm.group)
}

/// The groups that each group's `after` names.
struct Order<'a>(BTreeMap<Key<'a>, &'a [GroupName]>);

impl<'a> Order<'a> {
    fn of(records: &'a Records) -> Self {
        let guests = || records.guests.values();
        let held = guests().filter_map(GuestRecord::vm).filter(|vm| !vm.after.is_empty());
        let coming = guests().filter_map(|record| Some(&record.queued.as_ref()?.version.role));
        Self(held.chain(coming).map(|vm| (key(vm), &vm.after[..])).collect())
    }

    /// Through any number of groups in between.
    fn earlier(&self, group: Key<'a>) -> BTreeSet<Key<'a>> {
        let (mut found, mut next) = (BTreeSet::new(), vec![group]);
        while let Some(later) = next.pop() {
            let named = self.0.get(&later).copied().unwrap_or_default().iter();
            next.extend(named.map(|name| (group.0, name.as_str())).filter(|it| found.insert(*it)));
        }
        found
    }
}

impl<'a> Rollouts<'a> {
    pub fn of(records: &'a Records) -> Self {
        let mut rollouts =
            Self { groups: BTreeMap::new(), donors: BTreeSet::new(), order: Order::of(records) };
        for (record, vm) in
            records.guests.values().filter_map(|record| Some((record, record.vm()?)))
        {
            let unfinished = record
                .current_report()
                .is_none_or(|report| report.settled_revision < record.revision);
            if unfinished
                && !record.errand.donor_uid.is_empty()
                && matches!(record.goal, Goal::Present | Goal::Cancelled)
                && record.state() != State::Missing
            {
                rollouts.donors.insert(&record.errand.donor_uid);
            }
            if is_having_its_turn(record) {
                rollouts.groups.entry(key(vm)).or_default().at_work.push(record);
            }
            if let Some(queued) = &record.queued {
                rollouts.donors.insert(&queued.errand.donor_uid);
                let group = rollouts.groups.entry(key(vm)).or_default();
                group.queued.push(record);
                let donor = records.guests.get(queued.errand.donor_uid.as_str());
                group.unmade.extend(donor.filter(|donor| donor.is_underway()));
            }
        }
        rollouts
    }

    pub fn needs(&self, scratch: &GuestRecord) -> bool {
        self.donors.contains(scratch.uid.as_str())
    }

    fn group_of(&self, record: &'a GuestRecord) -> Option<&Group<'a>> {
        self.groups.get(&key(record.vm()?))
    }

    /// A group that has to be done before this one begins. Records of two files may form a circle, which counts for nothing.
    fn ahead_of(&self, group: Key<'a>) -> Option<(Key<'a>, &Group<'a>)> {
        let earlier = self.order.earlier(group).into_iter();
        let mut rolling = earlier.filter_map(|other| Some((other, self.groups.get(&other)?)));
        rolling.find(|(other, _)| !self.order.earlier(*other).contains(&group))
    }

    /// The work that stands between a queued VM and its turn.
    pub fn awaited(&self, record: &'a GuestRecord) -> Vec<&'a GuestRecord> {
        let own = self.group_of(record).into_iter().flat_map(|it| [&it.unmade, &it.at_work]);
        let ahead = record.vm().and_then(|vm| self.ahead_of(key(vm)));
        let ahead = ahead.into_iter().flat_map(|(_, it)| [&it.queued, &it.at_work]);
        own.chain(ahead).flatten().copied().collect()
    }

    pub fn wait_of(&self, record: &'a GuestRecord) -> String {
        if let Some(((_, group), _)) = record.vm().and_then(|vm| self.ahead_of(key(vm))) {
            return format!("untouched until group {group} is done");
        }
        match self.group_of(record) {
            Some(group) if !group.unmade.is_empty() => "untouched until the new disks are made",
            _ if record.queued.as_ref().is_some_and(|queued| queued.canary > 0) => {
                "untouched until the canary is ready"
            }
            _ => "waiting its turn",
        }
        .to_owned()
    }
}

/// Gives VMs their turn, and removes scratch VMs that nobody needs.
pub fn advance(records: &Records, connected: impl Fn(&NodeId) -> bool) -> Vec<Change> {
    let rollouts = Rollouts::of(records);
    let is_spent = |record: &&GuestRecord| {
        matches!(record.role, Role::Scratch { .. })
            && record.goal != Goal::Absent
            && !rollouts.needs(record)
    };
    let mut changes: Vec<Change> = records
        .guests
        .values()
        .filter(is_spent)
        .map(|scratch| scratch.revised(Goal::Absent))
        .collect();
    for (name, group) in &rollouts.groups {
        if let Some((record, failure)) =
            group.queued.iter().find_map(|record| Some((record, donor_failure(records, record)?)))
        {
            changes.extend(halt_without_disks(records, record, failure));
            // A halt reaches into later groups, so those are looked at in the next pass.
            break;
        } else if group.unmade.is_empty() && rollouts.ahead_of(*name).is_none() {
            let mut next = group.queued.clone();
            next.retain(|record| !record.is_underway() && connected(&record.driver_id()));
            next.retain(|record| !record.needs_another_donor(records));
            // One that is down already costs nothing more.
            next.sort_by_key(|record| (!record.is_lost_cause(), record.vm().map(|vm| vm.index)));
            for (at_work, record) in (group.at_work.len()..).zip(next) {
                if has_room(record, at_work) {
                    changes.extend([
                        Change::log(&record.uid, "its turn has come"),
                        take_turn(records, record).into(),
                    ]);
                }
            }
        }
    }
    changes
}

pub fn halt_without_disks(records: &Records, at: &GuestRecord, failure: Failure) -> Vec<Change> {
    let message = format!("its new disks could not be made: {failure}");
    halt(records, at, &Failure { message, ..failure }, None)
}

fn has_room(record: &GuestRecord, at_work: usize) -> bool {
    record.queued.as_ref().is_some_and(|queued| {
        let most = if queued.canary > 0 {
            queued.canary.min(queued.max_unavailable)
        } else {
            queued.max_unavailable
        };
        at_work < most.max(1) as usize
    })
}

fn donor_failure(records: &Records, record: &GuestRecord) -> Option<Failure> {
    let uid =
        Some(record.queued.as_ref()?.errand.donor_uid.as_str()).filter(|uid| !uid.is_empty())?;
    let gone = Failure::new(
        pb::Reason::TaskFailed,
        "the scratch VM that held them is gone",
        "apply again",
    );
    match records.guests.get(uid).filter(|donor| donor.goal != Goal::Absent) {
        Some(donor) => donor.is_lost_cause().then(|| donor.failure().cloned().unwrap_or(gone)),
        None => Some(gone),
    }
}

fn take_turn(records: &Records, record: &GuestRecord) -> GuestRecord {
    let mut record = record.clone();
    let (Some(queued), Some(role)) = (record.queued.take(), record.vm().cloned()) else {
        return record;
    };
    let before = record.version(&role);
    record.install(queued.version);
    record.errand = queued.errand;
    if let Some(donor) = records.guests.get(record.errand.donor_uid.as_str()) {
        record.errand.donor_vmid = donor.vmid.get();
        // After a replace that failed, the disks to go back to are still those from before it.
        record.previous.get_or_insert(Box::new(before));
    }
    record.revise(Goal::Present);
    record.consent = queued.consent;
    record
}

/// What the end of one VM's work means for the rest of its group.
pub fn after_turn(records: &Records, record: &mut GuestRecord) -> Vec<Change> {
    let Some(report) = record.current_report().cloned() else { return Vec::new() };
    let well = matches!(report.state(), State::Ready | State::Stopped);
    let discarded = record
        .swap()
        .is_some_and(|swap| swap.finished && swap.donor_uid == record.errand.donor_uid);
    if discarded || (well && record.swap().is_none_or(|swap| swap.finished)) {
        record.previous = None;
    }
    if !matches!(record.goal, Goal::Present | Goal::Cancelled) || !record.errand.may_restart {
        Vec::new()
    } else if report.state() == State::Ready {
        // One that stays off shows nothing of whether the change works.
        let with_canaries =
            peers(records, record).filter(|peer| peer.uid != record.uid).filter_map(|peer| {
                let canary = peer.queued.as_ref()?.canary.checked_sub(1)?;
                let mut peer = peer.clone();
                peer.queued.as_mut()?.canary = canary;
                Some(peer.into())
            });
        with_canaries.collect()
    } else if queue_again(record, records) {
        vec![Change::log(&record.uid, "waits for new disks on the node it has moved to")]
    } else if record.is_lost_cause() {
        let gone = Failure::new(pb::Reason::TaskFailed, "it is no longer there", "apply again");
        let cause = record.failure().cloned().unwrap_or(gone);
        record.queued = None;
        if record.goal == Goal::Cancelled && record.abandon_replace() {
            // Its driver starts it again if it had shut it down.
            record.revise(Goal::Present);
        }
        halt(records, record, &cause, Some(&record.uid))
    } else {
        Vec::new()
    }
}

/// The queued VMs of its group.
fn peers<'a>(
    records: &'a Records,
    record: &'a GuestRecord,
) -> impl Iterator<Item = &'a GuestRecord> {
    records
        .guests
        .values()
        .filter(|peer| peer.queued.is_some() && peer.vm().map(key) == record.vm().map(key))
}

/// Leaves the VMs that have not begun as they are, in its group and in those that come after. `skip` is a record that the caller stores itself.
fn halt(
    records: &Records,
    at: &GuestRecord,
    cause: &Failure,
    skip: Option<&drover_proto::Uid>,
) -> Vec<Change> {
    let (order, halted) = (Order::of(records), at.vm().map(key));
    let follows = |group| {
        Some(group) == halted || halted.is_some_and(|it| order.earlier(group).contains(&it))
    };
    let queued = records.guests.values().filter(|it| it.queued.is_some() && Some(&it.uid) != skip);
    let left: Vec<&GuestRecord> =
        queued.filter(|it| it.vm().map(key).is_some_and(follows)).collect();
    let Some((vm, mut fleet)) = at
        .vm()
        .and_then(|vm| Some((vm, records.fleets.get(&vm.fleet)?.clone())))
        .filter(|_| !left.is_empty())
    else {
        return Vec::new();
    };
    let untouched =
        if left.len() == 1 { "1 VM is".to_owned() } else { format!("{} VMs are", left.len()) };
    let message = format!(
        "the rollout of {}/{} halted at {}, and {untouched} untouched: {cause}",
        vm.fleet, vm.group, at.name
    );
    fleet.halts.push(Failure::new(
        cause.reason(),
        message,
        "apply the old file to go back, or a mended one to go on",
    ));
    let mut changes = vec![Change::PutFleet(fleet)];
    for peer in left {
        changes.push(Change::log(
            &peer.uid,
            format!("left untouched, because the rollout halted at {}", at.name),
        ));
        changes.push(GuestRecord { queued: None, ..peer.clone() }.into());
    }
    changes
}
