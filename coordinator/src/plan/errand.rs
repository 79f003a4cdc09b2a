//! Turns what was found about a VM into its action and its next record.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as Task, Power};

use super::diff::{Kept, Standing};
use super::drift;
use super::erasure::Erasure;
use super::fields::Tally;
use super::model::action;
use super::view::{is_settled, target_of};
use crate::fleet::Rollout;
use crate::store::{GuestRecord, Queued, Version};

/// What becomes of its system disks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Course {
    Keep,
    Replace,
    Revert,
}

impl Kept<'_> {
    /// Lifting protection takes an apply of its own.
    pub fn is_protected(&self) -> bool {
        self.protection().protect || self.vm.spec.protect
    }

    pub fn is_running(&self) -> bool {
        self.guest.is_some_and(|guest| guest.running)
    }

    pub fn should_run(&self) -> bool {
        self.record.held_running.unwrap_or(self.vm.spec.start)
    }

    pub fn is_stuck(&self) -> bool {
        matches!(self.standing, Standing::Stuck(_))
    }

    pub fn is_out_of_reach(&self) -> bool {
        matches!(self.standing, Standing::Unknown(_) | Standing::MarkerLost)
    }

    /// The errand that it has yet to finish.
    fn unfinished(&self) -> Option<&pb::Errand> {
        let record = self.record;
        let open = match record.goal {
            // Whatever it was doing before, it is a destroy or release that has failed since.
            pb::Goal::Absent | pb::Goal::Released => {
                !is_settled(record) || record.previous.is_some()
            }
            _ => self.is_stuck() || record.state() == pb::report::State::Working,
        };
        open.then_some(&record.errand)
    }

    fn was_configured(&self) -> bool {
        let mut conditions = self.record.report.iter().flat_map(|report| &report.conditions);
        is_settled(self.record) || conditions.any(|it| it.r#type == "Configured" && it.status)
    }
}

/// Why `protect` rules the change out, if it does.
pub fn forbidden(kept: &Kept, course: Course, tally: &Tally) -> Option<pb::Failure> {
    let resumed = kept.unfinished().filter(|_| kept.is_stuck() || tally.reaches_vm());
    let resumed = resumed.filter(|_| course == Course::Keep);
    let what = match course {
        _ if !kept.is_protected() => return None,
        Course::Replace => "be replaced",
        Course::Revert if !kept.is_stuck() => "be replaced",
        _ if resumed.is_some_and(|errand| errand.kind() == Task::Replace) => "be replaced",
        _ if !removals(kept, tally).disks.is_empty() => "lose a data disk",
        _ if tally.risks_data => "have `keep` turned off",
        Course::Keep if tally.stop => "be stopped",
        Course::Keep if tally.restart => "be restarted",
        Course::Keep | Course::Revert => return None,
    };
    Some(protected(kept.record, what))
}

pub fn protected(record: &GuestRecord, what: &str) -> pb::Failure {
    pb::Failure::new(
        pb::Reason::Protected,
        format!("{} has `protect: true` and cannot {what}", target_of(record)),
        "first apply `protect: false` on its own, then this change",
    )
}

/// This change's, and those of an unfinished errand that the file has not taken back.
fn removals(kept: &Kept, tally: &Tally) -> pb::Removals {
    let (spec, mut all) = (&*kept.vm.spec, tally.remove.clone());
    let Some(owed) = kept.unfinished().and_then(|errand| errand.remove.as_ref()) else {
        return all;
    };
    let has_tag = |tag: &String| spec.tags.iter().any(|it| it.eq_ignore_ascii_case(tag));
    // Where the VM's volumes are seen, `tally` has every disk that is still to go.
    let is_seen = kept.guest.is_some_and(|guest| guest.holdings.is_some());
    let has_disk = |name: &String| {
        (is_seen && kept.is_stuck())
            || tally.remove.disks.contains(name)
            || spec.data_disks.iter().any(|disk| disk.name == *name)
    };
    let has_device = |id: &String| spec.pci.iter().any(|device| device.mapping == *id);
    all.tags.extend(owed.tags.iter().filter(|tag| !has_tag(tag)).cloned());
    all.disks.extend(owed.disks.iter().filter(|name| !has_disk(name)).cloned());
    all.pci_mappings.extend(owed.pci_mappings.iter().filter(|id| !has_device(id)).cloned());
    all.ha |= owed.ha && spec.ha.as_deref() != Some(&true);
    all
}

fn kind(kept: &Kept, course: Course, tally: &Tally) -> Kind {
    match course {
        Course::Replace => Kind::Replace,
        Course::Revert => Kind::Revert,
        Course::Keep if tally.stop => Kind::Stop,
        Course::Keep if tally.restart => Kind::Restart,
        Course::Keep if tally.reaches_vm() => Kind::Change,
        Course::Keep if kept.is_stuck() => Kind::Retry,
        Course::Keep if drift::is_down(kept) => Kind::Start,
        Course::Keep => Kind::Amend,
    }
}

fn errand(kept: &Kept, kind: Kind, tally: &Tally) -> pb::Errand {
    let disruptive = matches!(kind, Kind::Restart | Kind::Stop | Kind::Replace | Kind::Revert);
    let unfinished = kept.unfinished();
    let mut errand = pb::Errand::default();
    errand.set_kind(match (kind, unfinished.map(pb::Errand::kind)) {
        (Kind::Replace, _) => Task::Replace,
        (Kind::Revert, _) => Task::Revert,
        (Kind::Start, _) => Task::Power,
        (Kind::Retry, Some(task)) => task,
        (_, Some(Task::Build)) if !kept.was_configured() => Task::Build,
        (_, Some(task @ (Task::Replace | Task::Revert))) => task,
        _ => Task::Update,
    });
    if let Some(old) = unfinished.filter(|old| old.kind == errand.kind && kind != Kind::Replace) {
        errand = old.clone();
    }
    if errand.kind() == Task::Build {
        return errand;
    }
    // Consent to a restart lasts until the restart is made, unless `protect` has been set since.
    errand.may_restart &= !kept.is_protected() || errand.kind() == Task::Revert;
    errand.may_restart |= disruptive;
    errand.remove = Some(removals(kept, tally)).filter(|it| *it != pb::Removals::default());
    errand.set_power(match kept.should_run() {
        true if disruptive || unfinished.is_some() || !kept.is_running() => Power::On,
        false if tally.stop || errand.power() == Power::Off => Power::Off,
        _ => Power::Keep,
    });
    errand
}

/// Unset for a change of the record alone.
pub fn next(kept: &Kept, course: Course, tally: &Tally) -> Option<pb::Errand> {
    let kind = kind(kept, course, tally);
    (kind != Kind::Amend).then(|| errand(kept, kind, tally))
}

/// `donor` is the uid of a replace's scratch VM.
pub fn conclude(
    kept: &Kept,
    course: Course,
    (mut tally, erasure): (Tally, Erasure),
    version: Version,
    donor: Option<String>,
) -> (pb::Action, GuestRecord) {
    let kind = kind(kept, course, &tally);
    let mut record = kept.record.clone();
    let mut errand = errand(kept, kind, &tally);
    if record.queued.take().is_some() {
        tally.notes.push("takes the place of the change that waited for its turn".to_owned());
    }
    let protection = kept.wanted_protection();
    if protection != kept.record.protection() || record.consent.is_none() {
        record.applied_protection = Some(protection);
    }
    if kept.vm.vmid.is_some() {
        record.vmids = None;
    }
    // One that is down, or failed to come up, has no turn to wait for. One whose live change failed still serves.
    let came_up_badly =
        kept.unfinished().is_some_and(|old| old.may_restart || old.kind() == Task::Build);
    let in_turn = matches!(kind, Kind::Restart | Kind::Stop) && kept.is_running() && !came_up_badly;
    // What was called off is not taken up again on the strength of the old consent.
    let resumed =
        Some(&errand).filter(|_| kept.record.goal == pb::Goal::Cancelled && kind != Kind::Amend);
    let swaps = resumed.is_some_and(|errand| matches!(errand.kind(), Task::Replace | Task::Revert));
    let restarts = !swaps && resumed.is_some_and(|errand| errand.may_restart);
    for (resumes, what) in [(swaps, "replace"), (restarts, "restart")] {
        tally.notes.extend(resumes.then(|| format!("goes on with the cancelled {what}")));
    }
    let ips = version.recipe.addresses().map(str::to_owned).collect();
    if kind == Kind::Replace || in_turn {
        errand.donor_uid = donor.unwrap_or_default();
        let Rollout { canary, max_unavailable } = kept.vm.spec.rollout;
        let consent = Some(erasure.consent.clone());
        record.queued =
            Some(Box::new(Queued { version, errand, canary, max_unavailable, consent }));
    } else {
        record.install(version);
        if kind != Kind::Amend {
            record.errand = errand;
            record.revise_with(pb::Goal::Present, erasure.consent.clone());
        }
    }

    let needs = [
        ("restart", restarts || matches!(kind, Kind::Restart | Kind::Stop)),
        ("replace", swaps || matches!(kind, Kind::Replace | Kind::Revert)),
        ("delete", !tally.remove.disks.is_empty()),
        ("delete-data", tally.risks_data),
    ];
    let needs = needs.into_iter().filter(|(_, needed)| *needed).map(|(it, _)| it.to_owned());
    let why = why(kept, &tally);
    let mut changes = tally.fields;
    if drift::is_down(kept) && kept.record.recipe.start == kept.vm.spec.start {
        let [field, old, new] = ["status", "stopped", "running"].map(str::to_owned);
        changes.push(pb::FieldChange { field, old, new, takes: Kind::Change.into(), drift: true });
    }
    let group = kept.group.name.to_string();
    let mut action =
        pb::Action { needs: needs.collect(), changes, ips, group, ..action(kind, &record, why) };
    erasure.announce(&mut action);
    (action, record)
}

fn why(kept: &Kept, tally: &Tally) -> String {
    let mut words = Vec::new();
    if let Standing::Stuck(setback) = &kept.standing {
        words.push(match kept.record.goal {
            pb::Goal::Absent => format!("its deletion {setback}, and the file wants it"),
            pb::Goal::Released => format!("its release {setback}, and the file wants it"),
            _ => setback.clone(),
        });
    }
    words.extend(tally.fields.iter().map(|field| {
        let [old, new] =
            [&field.old, &field.new].map(|it| if it.is_empty() { "unset" } else { it });
        format!("{} {old} -> {new}{}", field.field, if field.drift { " (drift)" } else { "" })
    }));
    words.extend(tally.notes.iter().cloned());
    if drift::is_down(kept) {
        words.push("it is stopped, and should run".to_owned());
    }
    words.join("; ")
}
