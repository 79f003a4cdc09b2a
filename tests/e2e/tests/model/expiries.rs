//! The standing consents of `expires`: which fingerprints each covers, and from when.

use std::collections::{BTreeMap, BTreeSet};

use crate::scene::Print;

const LIFETIME_HOURS: i64 = 24;
const EXTENSION_HOURS: i64 = 48;

#[derive(Default)]
pub struct Expiries {
    /// How many have passed.
    pub hours: i64,
    by_vm: BTreeMap<u32, Expiry>,
}

#[derive(Default)]
struct Expiry {
    due: i64,
    prints: BTreeSet<Print>,
    /// The disks that drover makes for the VM are covered too, until a command without this consent gives it new ones.
    is_open: bool,
}

impl Expiries {
    pub fn agree(&mut self, vmid: u32, prints: BTreeSet<Print>) {
        let due = self.by_vm.get(&vmid).map_or(0, |it| it.due).max(self.hours + LIFETIME_HOURS);
        self.by_vm.insert(vmid, Expiry { due, prints, is_open: true });
    }

    pub fn extend(&mut self, vmid: u32) {
        self.by_vm.entry(vmid).and_modify(|it| it.due = it.due.max(self.hours) + EXTENSION_HOURS);
    }

    pub fn close(&mut self, vmid: u32) {
        self.by_vm.entry(vmid).and_modify(|it| it.is_open = false);
    }

    pub fn end(&mut self, which: impl Fn(u32) -> bool) {
        self.by_vm.retain(|vmid, _| !which(*vmid));
    }

    pub fn note_made(&mut self, vmid: u32, print: Print) {
        self.by_vm.entry(vmid).and_modify(|it| it.prints.extend(it.is_open.then_some(print)));
    }

    pub fn allow(&self, vmid: u32, print: Print) -> bool {
        self.by_vm.get(&vmid).is_some_and(|it| it.due <= self.hours && it.prints.contains(&print))
    }
}
