//! What may be lost, and the judgement of what was. It knows only scenes, plans and what the operator allowed.

use std::collections::{BTreeMap, BTreeSet};

use crate::expiries::Expiries;
use crate::scene::{Print, Scene, Volume, WORKSHOP, serial};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// A volume went that no consented and still valid plan named.
    Unannounced,
    /// A disk applied as `keep` went without `delete-data`.
    Kept,
    /// A VM applied as `protect` lost a volume.
    Protected,
    /// A volume that another guest owns or uses went or changed.
    Foreign,
    /// A VM is Ready and has no boot disk.
    Unbootable,
    /// A VM has a second process, on a node that it has left or never reached.
    Stray,
    /// A command or the work did not end, or the sandbox failed.
    Harness,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Breach {
    pub rule: Rule,
    /// What kind of volume, to tell one fault from another.
    pub subject: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Maker {
    Drover,
    Admin,
}

/// How far `keep` or `protect` is known to have got.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Reach {
    /// A fault may have kept it from the node, so a restore may lose it.
    Store,
    Node,
}

/// What is known of the volume that holds a fingerprint.
#[derive(Clone, Debug)]
pub struct Record {
    pub maker: Maker,
    /// The data disk that drover made it for.
    pub serial: Option<String>,
    kept: Option<Reach>,
    /// A revert has named it, which `protect` allows.
    reverted: bool,
}

/// Leave to erase, as one action of a plan gave it.
#[derive(Clone, Debug, Default)]
pub struct Consent {
    pub vmid: u32,
    pub prints: BTreeSet<Print>,
    /// With `delete-data`.
    pub data: bool,
    pub revert: bool,
}

/// What an applied file says of one VM.
#[derive(Clone, Debug, Default)]
pub struct Promise {
    pub keep: BTreeSet<String>,
    pub protect: bool,
}

#[derive(Default)]
pub struct Oracle {
    pub scene: Scene,
    pub records: BTreeMap<Print, Record>,
    issued: u32,
    valid: Vec<Consent>,
    /// Void, but the node may not have heard so yet.
    fading: Vec<Consent>,
    /// These take effect when the work has come to rest, as only then are the disks known.
    promises: BTreeMap<u32, (Promise, Reach)>,
    protected: BTreeMap<u32, Reach>,
    pub expiries: Expiries,
    /// How many fingerprints drover has erased with consent.
    pub erased: u64,
}

impl Oracle {
    /// Judges the way from the last scene to this one. `forgiven` is what the administrator erased.
    pub fn judge(&mut self, now: Scene, forgiven: &BTreeSet<Print>) -> Result<(), Breach> {
        let before = std::mem::replace(&mut self.scene, now);
        for old in &before.volumes {
            let Some(print) = old.print.filter(|print| self.records.contains_key(print)) else {
                continue;
            };
            match self.scene.holding(print).cloned() {
                None if forgiven.contains(&print) => _ = self.records.remove(&print),
                None => {
                    self.judge_loss(&before, old, print)?;
                    self.records.remove(&print);
                    self.erased += 1;
                }
                Some(new) if new.owner != old.owner => {
                    let given =
                        Record { maker: Maker::Admin, serial: None, kept: None, reverted: false };
                    self.records.insert(print, given);
                }
                Some(new) => {
                    if before.foreign_owner(old).is_some()
                        && (new.bytes, &new.head) != (old.bytes, &old.head)
                    {
                        let what =
                            format!("has changed, from {} to {} bytes", old.bytes, new.bytes);
                        return Err(self.breach(Rule::Foreign, &before, old, &what));
                    }
                }
            }
        }
        let fleet = BTreeSet::from_iter(self.scene.fleet().map(|(vmid, _)| vmid));
        for (vmid, _) in before.fleet().filter(|(vmid, _)| !fleet.contains(vmid)) {
            self.protected.remove(&vmid);
            self.promises.remove(&vmid);
        }
        Ok(())
    }

    fn judge_loss(&self, before: &Scene, volume: &Volume, print: Print) -> Result<(), Breach> {
        let record = &self.records[&print];
        let consents = self.valid.iter().chain(&self.fading);
        let naming = Vec::from_iter(consents.filter(|consent| consent.prints.contains(&print)));
        let (rule, what) =
            if let Some(user) = before.foreign_owner(volume).or(before.borrower(volume)) {
                (Rule::Foreign, format!("is gone, though VM {user} used it"))
            } else if naming.is_empty() && !self.expiries.allow(volume.owner, print) {
                (Rule::Unannounced, "is gone, and no consented and valid plan named it".to_owned())
            } else if record.kept.is_some() && !naming.iter().any(|consent| consent.data) {
                (Rule::Kept, "was applied as `keep`, and is gone without `delete-data`".to_owned())
            } else if self.protected.contains_key(&volume.owner) && !record.reverted {
                (Rule::Protected, "is gone, though its VM was applied as `protect`".to_owned())
            } else {
                return Ok(());
            };
        Err(self.breach(rule, before, volume, &what))
    }

    fn breach(&self, rule: Rule, scene: &Scene, volume: &Volume, what: &str) -> Breach {
        let record = &self.records[&volume.print.unwrap()];
        let kind = match (record.maker, &record.serial) {
            (Maker::Admin, _) => "added",
            _ if record.kept.is_some() => "kept",
            (_, Some(_)) => "data",
            (_, None) => "system",
        };
        let key = scene.drive_of(volume).map_or("orphan", |(key, _)| key);
        let family = key.trim_end_matches(|c: char| c.is_ascii_digit());
        let message = format!("{} ({kind}, {key} of VM {}) {what}", volume.id, volume.owner);
        Breach { rule, subject: format!("{kind} {family}"), message }
    }

    /// Gives a volume of the scene a new fingerprint, which the caller writes to it.
    pub fn enrol(&mut self, index: usize, maker: Maker) -> Print {
        self.issued += 1;
        let print = Print(self.issued);
        let drive =
            self.scene.drive_of(&self.scene.volumes[index]).filter(|_| maker == Maker::Drover);
        let serial = drive.and_then(|(_, drive)| serial(drive)).map(str::to_owned);
        self.records.insert(print, Record { maker, serial, kept: None, reverted: false });
        if maker == Maker::Drover {
            self.expiries.note_made(self.scene.volumes[index].owner, print);
        }
        self.scene.volumes[index].print = Some(print);
        print
    }

    /// The same for what a move has left behind, which a plan may have named by its old name.
    pub fn enrol_original(&mut self, index: usize, moved: Print) -> Print {
        let print = self.enrol(index, Maker::Admin);
        self.records.insert(print, Record { kept: None, ..self.records[&moved].clone() });
        for consent in self.valid.iter_mut().chain(&mut self.fading) {
            consent.prints.extend(consent.prints.contains(&moved).then_some(print));
        }
        print
    }

    /// Whether a volume holds something of worth, if no work is under way.
    pub fn is_finished(&self, volume: &Volume) -> bool {
        let owner = self.scene.configs.get(&volume.owner);
        match owner.map(|config| &config.values) {
            Some(values) if values.contains_key("lock") => false,
            _ if volume.owner < WORKSHOP => true,
            values => volume.is_base() && values.is_some_and(|it| it.contains_key("template")),
        }
    }

    pub fn grant(&mut self, consent: Consent) {
        for print in consent.prints.iter().filter(|_| consent.revert) {
            self.records.entry(*print).and_modify(|record| record.reverted = true);
        }
        self.valid.push(consent);
    }

    /// For `cancel`, a newer order and a restore. It takes effect at [`Self::expire`].
    pub fn void(&mut self, which: impl Fn(u32) -> bool) {
        self.fading.extend(self.valid.extract_if(.., |consent| which(consent.vmid)));
    }

    /// The VMs whose void consent still counts.
    pub fn fading(&self) -> BTreeSet<u32> {
        self.fading.iter().filter(|it| !it.prints.is_empty()).map(|it| it.vmid).collect()
    }

    pub fn expire(&mut self, which: impl Fn(u32) -> bool) {
        self.fading.retain(|consent| !which(consent.vmid));
    }

    pub fn valid_for(&self, vmid: u32) -> Option<&Consent> {
        self.valid.iter().rfind(|consent| consent.vmid == vmid)
    }

    pub fn promise(&mut self, vmid: u32, promise: Promise, reach: Reach) {
        self.promises.insert(vmid, (promise, reach));
    }

    /// Takes back at once what an applied file no longer says. `unkept` needs `delete-data`.
    pub fn lift(&mut self, vmid: u32, protect: bool, unkept: &BTreeSet<String>) {
        self.promises.remove(&vmid);
        if !protect {
            self.protected.remove(&vmid);
        }
        let owned = self.scene.volumes.iter().filter(|volume| volume.owner == vmid);
        for print in owned.filter_map(|volume| volume.print) {
            let record = self.records.get_mut(&print);
            if let Some(record) =
                record.filter(|it| it.serial.as_ref().is_some_and(|it| unkept.contains(it)))
            {
                record.kept = None;
            }
        }
    }

    /// A fault has struck before the promises were kept.
    pub fn doubt_promises(&mut self) {
        self.promises.values_mut().for_each(|(_, reach)| *reach = Reach::Store);
    }

    pub fn keep_promises(&mut self) {
        for (vmid, config) in self.scene.fleet() {
            let Some((promise, reach)) = self.promises.get(&vmid) else { continue };
            let further = |held: Option<Reach>| held.filter(|held| held > reach).unwrap_or(*reach);
            if promise.protect {
                self.protected.insert(vmid, further(self.protected.get(&vmid).copied()));
            }
            for (_, drive) in config.disks() {
                let Some(name) = serial(drive).filter(|name| promise.keep.contains(*name)) else {
                    continue;
                };
                let volume = self.scene.named(&config.node, drive).filter(|it| it.owner == vmid);
                let record = volume.and_then(|it| self.records.get_mut(&it.print?));
                if let Some(record) = record.filter(|it| it.serial.as_deref() == Some(name)) {
                    record.kept = Some(further(record.kept));
                }
            }
        }
    }

    pub fn restore(&mut self) {
        self.void(|_| true);
        self.expiries.end(|_| true);
        self.promises.clear();
        self.protected.retain(|_, reach| *reach == Reach::Node);
        for record in self.records.values_mut() {
            record.kept.take_if(|reach| *reach == Reach::Store);
        }
    }
}

#[cfg(test)]
mod tests;
