//! The end of the turn of a VM that is ready again: first its `after_` hooks, then its group's `pause`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::after_turn::{pass_canary, pause_after};
use super::halt::halt;
use crate::server::prelude::*;

#[derive(Default)]
pub struct Settled {
    pub changes: Vec<Change>,
    /// When each pause that is still under way ends.
    pub pauses: BTreeMap<Uid, Instant>,
}

/// `pauses` are those of the last call.
pub fn settle(records: &Records, pauses: &BTreeMap<Uid, Instant>, now: Instant) -> Settled {
    let (mut settled, mut changed_fleets) = (Settled::default(), BTreeSet::new());
    for vm in records.restless().filter(|it| it.settling) {
        let (is_superseded, failure) =
            (vm.is_underway() || vm.hooks_in_turn().is_some(), failure(vm));
        if !is_superseded && failure.is_none() {
            if vm.next_hook().is_some() {
                continue;
            }
            let ends = |pause: Duration| pauses.get(&vm.uid).copied().unwrap_or(now + pause);
            let ends = pause_after(records, vm).map(ends);
            settled.pauses.extend(ends.map(|ends| (vm.uid.clone(), ends)));
            if ends.is_some_and(|ends| ends > now) {
                continue;
            }
        }
        // Each writes the records of others, so a fleet's next one is left to the next pass.
        if changed_fleets.insert(vm.fleet()) {
            settled.changes.extend(match failure {
                _ if is_superseded => Vec::new(),
                Some(why) => halt(records, vm, &why, Some(&vm.uid)),
                // It has yet to take the change that the others wait for.
                None if vm.queued.is_some() => Vec::new(),
                None => pass_canary(records, vm),
            });
            settled.changes.push(GuestRecord { settling: false, ..vm.clone() }.into());
        }
    }
    settled
}

fn failure(vm: &GuestRecord) -> Option<Failure> {
    let went_down = (vm.lifecycle().end() != Some(EndState::Ready))
        .then(|| Failure::new(Reason::GuestFailed, "it went down again after it was ready", ""));
    vm.hooks.failure.as_ref().or(vm.failure()).cloned().or(went_down)
}
