//! Plans what becomes of each VM that exists and that the file still names.

use std::net::IpAddr;

use drover_proto::pb;
use drover_proto::pb::action::Kind;

use super::addresses::Addresses;
use super::asked::{self, Change};
use super::capacity::{Ledger, Load, Need, template_of};
use super::copies::Copies;
use super::diff::Kept;
use super::erasure::{Erasure, Prospect, Refusal, Snapshots};
use super::errand::{self, Course};
use super::fields::{Judge, Tally};
use super::holdings::Sight;
use super::model::action;
use super::obstacle::Obstacle;
use super::origin::{self, Shift, Verdict};
use super::problems::Problems;
use super::recipe::{self, Parts};
use super::site::{self, Site};
use super::view::{Cluster, Node, is_settled, target_of};
use super::vmids::Vmids;
use super::words::join;
use super::{Input, Plan, checks, drift, notices, replace, source, version};
use crate::fleet::Source;
use crate::store::{GuestRecord, Version};

pub struct Changer<'a, 'b> {
    pub input: &'b Input<'a>,
    pub snapshots: Snapshots,
    pub cluster: &'a Cluster<'a>,
    pub addresses: &'b Addresses,
    pub ledger: &'b mut Ledger<'a>,
    pub copies: &'b mut Copies<'a>,
    pub vmids: &'b mut Vmids<'a>,
    pub plan: &'b mut Plan,
    pub problems: &'b mut Problems,
    /// What the changes add to each node's load.
    pub grown: Vec<(usize, Load)>,
}

/// How the file differs from a VM's record.
struct Case<'a, 'k> {
    kept: &'k Kept<'a>,
    ips: &'k [IpAddr],
    course: Course,
    /// The version whose system disks it ends up with, unless it gets new ones.
    built: &'k Version,
    /// Against `built`.
    shifts: Vec<Shift>,
    changes: Vec<Change<'k>>,
}

impl Case<'_, '_> {
    fn changed(&self, key: &str) -> bool {
        let within = |change: &Change| change.key.split('.').next() == Some(key);
        self.changes.iter().any(|change| change.key == key || within(change))
    }
}

impl<'a> Changer<'a, '_> {
    pub fn vm(&mut self, kept: &Kept<'a>, ips: &[IpAddr]) {
        notices::standing(kept, self.problems);
        if kept.group.flawed || self.is_as_queued(kept) {
            self.plan.unchanged += 1;
            return;
        }
        let current = kept.record.version(kept.role);
        let mut shifts = origin::shifts(kept, &current.role.asked, &current.recipe);
        let (mut built, mut tally) = (&current, Tally::default());
        let replaces = shifts.iter().any(|shift| shift.verdict == Verdict::Replace);
        let mut course = if replaces { Course::Replace } else { Course::Keep };
        if let Some(previous) = &kept.record.previous {
            let from_previous = origin::shifts(kept, &previous.role.asked, &previous.recipe);
            if origin::goes_back(&shifts, &from_previous) {
                shifts.iter().for_each(|it| tally.add(it.field, &it.old, &it.new, Kind::Replace));
                tally.notes.push("goes back to the system disks it had before".to_owned());
                (course, built, shifts) = (Course::Revert, previous, from_previous);
            }
        }
        for shift in &shifts {
            match (course, shift.verdict) {
                (Course::Keep | Course::Revert, Verdict::Outdated) => {
                    notices::outdated(kept, shift, self.problems)
                }
                (Course::Revert, _) => {}
                (_, Verdict::Amend) => tally.add(shift.field, &shift.old, &shift.new, Kind::Amend),
                _ => tally.add(shift.field, &shift.old, &shift.new, Kind::Replace),
            }
        }
        let mut changes = asked::changes(&kept.role.asked, &kept.asked);
        kept.add_protection_changes(&mut changes);
        drift::add(kept, &changes, &mut tally);
        if course == Course::Keep && drift::has_spent_disks(kept) {
            tally.add("old system disks", "detached", "", Kind::Delete);
        }
        let idle = !kept.is_stuck() && !drift::is_down(kept) && kept.record.queued.is_none();
        if changes.is_empty() && tally.fields.is_empty() && idle {
            self.plan.unchanged += 1;
            return;
        }
        if self.change(&Case { kept, ips, course, built, shifts, changes }, tally).is_some() {
            return;
        }
        // It cannot be changed now, but must not have the change that the file has taken back either.
        let called_off = kept
            .record
            .queued
            .as_ref()
            .map(|_| "the change that waited for its turn is called off");
        let (held, wanted) = (kept.protection(), kept.wanted_protection());
        let raised = held.updated_by(&pb::Protection { serial: held.serial, ..wanted });
        let protects = (raised != held).then_some("`protect` and `keep` hold from now on");
        let why = join(called_off.into_iter().chain(protects), "; ");
        if why.is_empty() {
            self.plan.unchanged += 1;
            return;
        }
        let group = kept.group.name.to_string();
        self.plan.add(
            pb::Action { group, ..action(Kind::Amend, kept.record, why) },
            GuestRecord { queued: None, applied_protection: Some(raised), ..kept.record.clone() },
        );
    }

    /// The change that waits for its turn is the one that the file asks for.
    fn is_as_queued(&mut self, kept: &Kept) -> bool {
        let Some(Version { role, recipe, .. }) = kept.record.queued.as_ref().map(|it| &it.version)
        else {
            return false;
        };
        let shifts = origin::shifts(kept, &role.asked, recipe);
        let same = shifts.iter().all(|shift| shift.verdict == Verdict::Outdated)
            && asked::changes(&role.asked, &kept.asked).is_empty();
        // An outdated key may be the very one that the file has taken back.
        let own = origin::shifts(kept, &kept.role.asked, &kept.record.recipe);
        let same = same && shifts.iter().all(|shift| own.iter().any(|it| it.field == shift.field));
        shifts
            .iter()
            .filter(|_| same)
            .for_each(|shift| notices::outdated(kept, shift, self.problems));
        same
    }

    /// `None` when the VM is left as it is; an error or a warning then says why.
    fn change(&mut self, case: &Case<'a, '_>, mut tally: Tally) -> Option<()> {
        let Case { kept, course, .. } = *case;
        let home = self.cluster.home_of(kept.record);
        let node = self.cluster.node(home).filter(|_| !kept.is_out_of_reach());
        if case.changed("nodes") {
            notices::nodes(kept, self.cluster, self.problems);
        }
        let site = match course {
            Course::Replace => Some(self.site(kept, node?)?),
            Course::Keep | Course::Revert => None,
        };
        let mut version = self.version(case, node, site.as_ref())?;

        let none = pb::Settings::default();
        let old = &*kept.settings_as_held();
        let new = version.recipe.settings.as_ref().unwrap_or(&none);
        let (replacing, reverting) = (course == Course::Replace, course == Course::Revert);
        Judge { kept, home, old, new, replacing, reverting }.tally(&case.changes, &mut tally);
        if replacing {
            tally.notes.push(replace::losses(old, new));
        }
        self.permit(case, &mut tally)?;
        if !replacing {
            super::first_boot::announce(kept, (&case.built.recipe, new), &mut tally, self.problems);
        }
        let erasure = self.erasure(case, node, site.as_ref(), &tally)?;

        if tally.reaches_vm() || kept.is_stuck() || drift::is_down(kept) {
            let node = node?;
            self.check_node(case, node, new, site.as_ref(), &mut tally)?;
            version.promise = version::promise(kept, new, &tally.growth);
            self.reserve(case, node, &version, site.as_ref(), &tally)?;
        }
        let mut donor = None;
        if let Some(site) = &site {
            let helpers = (&mut *self.copies, &mut *self.vmids);
            let scratch =
                replace::scratch(kept.record, site, &self.input.mint(), helpers, self.plan);
            let scratch = scratch.map_err(|problem| self.problems.errors.add(problem)).ok()?;
            version.recipe.origin.clone_from(&scratch.recipe.origin);
            version.source.clone_from(&scratch.source);
            donor = Some(scratch.uid.to_string());
            self.plan.guests.push(scratch);
        }
        let (action, record) = errand::conclude(kept, course, (tally, erasure), version, donor);
        self.plan.add(action, record);
        Some(())
    }

    /// What the VM would be if it were built on its node today.
    fn site(&mut self, kept: &Kept<'a>, node: &'a Node<'a>) -> Option<Site<'a>> {
        let (cluster, spec) = (self.cluster, &*kept.vm.spec);
        if spec.source.value == Source::None {
            let message = format!(
                "`storage` of {} is not where its boot disk is, and drover moves no disk",
                kept.record.name
            );
            let hint = "move it first with `qm disk move`, or leave `storage` out";
            let failure = pb::Failure::new(pb::Reason::NotSupported, message, hint);
            return self.refuse(kept, "storage", failure);
        }
        let origin = source::resolve(self.input, cluster, spec);
        let origin = origin.map_err(|problem| self.problems.errors.add(problem)).ok()?;
        checks::spec(cluster, kept.group, spec, Some(&origin), self.problems);
        let site = site::survey_for(kept.guest, cluster, spec, Some(&origin), node);
        site.map_err(|obstacles| self.report(kept, node, &obstacles)).ok()
    }

    /// All of its next version but the promise and, for a replace, the origin.
    fn version(
        &mut self,
        case: &Case<'a, '_>,
        node: Option<&'a Node<'a>>,
        site: Option<&Site<'a>>,
    ) -> Option<Version> {
        let Case { kept, ips, built, .. } = *case;
        let (record, spec) = (kept.record, &*kept.vm.spec);
        let none = pb::Settings::default();
        let old = record.recipe.settings.as_ref().unwrap_or(&none);
        let data_storages = match node {
            Some(node) => {
                let boot = site.and_then(|site| site.route.disks.first()).map(|(it, _)| &*it.id);
                let boot = boot.or(version::boot_storage(kept.guest));
                version::data_storages(spec, node, boot, |disk| {
                    let held = old.data_disks.iter().find(|held| held.name == disk.name)?;
                    (disk.keep || site.is_none()).then_some(held.storage.as_str())
                })
                .map_err(|obstacle| self.report(kept, node, &[obstacle]))
                .ok()?
            }
            None if case.changed("data_disks") => return None,
            None => old.data_disks.iter().map(|disk| disk.storage.as_str()).collect(),
        };

        let (ready, guest_agent) = match site {
            Some(site) => recipe::readiness(spec, site.route.template().map(|it| it.guest)),
            None => {
                let template = template_of(self.cluster, record);
                let mut ready = version::readiness(kept, &case.changes, &record.recipe, template);
                if case.course == Course::Revert {
                    ready.1 = built.recipe.settings.as_ref().is_some_and(|it| it.guest_agent);
                }
                if case.course == Course::Revert && spec.ready.is_none() {
                    ready.0.kind = built.recipe.ready.as_ref().map_or(ready.0.kind, |it| it.kind);
                }
                ready
            }
        };
        let snippets = site.and_then(|site| {
            let vm = (kept.group, kept.vm);
            recipe::documents(self.input, self.addresses, vm, record.vmid, ips, self.problems)
                .zip(site.snippet_storage)
        });
        let from_image = site.is_some() && recipe::is_from_image(spec);
        let parts = Parts { data_storages, snippets, ips, from_image, guest_agent };
        let mut settings = recipe::settings(kept.vm, parts, |secret| match site {
            Some(_) => self.input.seal(secret, &mut self.plan.secrets),
            None => String::new(),
        });
        version::carry_nics(kept, &case.changes, old, &mut settings);
        let mut asked = kept.asked.clone();
        match site {
            Some(site) => asked::note_template(&mut asked, site),
            None => {
                let managed = spec.cloud_init.is_some();
                version::carry_cloud_init(built.recipe.cloud_init(), managed, &mut settings);
                asked = origin::retained(&kept.asked, &built.role.asked, &case.shifts);
            }
        }
        Some(Version {
            role: recipe::role(&kept.role.fleet, kept.group, kept.vm, asked),
            recipe: pb::Recipe {
                origin: built.recipe.origin.clone(),
                settings: Some(settings),
                start: spec.start,
                ready: Some(ready),
                stop_timeout_seconds: recipe::seconds(spec.stop_timeout),
                ..record.recipe.clone()
            },
            promise: record.promise.clone(),
            source: built.source.clone(),
        })
    }

    /// Refuses what cannot be done to this VM, on whatever node.
    fn permit(&mut self, case: &Case, tally: &mut Tally) -> Option<()> {
        let Case { kept, course, .. } = *case;
        let mut failures: Vec<_> = (tally.refusals.drain(..))
            .map(|it| (it.key, pb::Failure::new(it.reason, it.message, it.hint)))
            .collect();
        let worst = [Kind::Replace, Kind::Delete, Kind::Restart].into_iter().find_map(|kind| {
            tally.fields.iter().find(|field| field.takes() == kind && !field.drift)
        });
        let key = worst.map(|field| field.field.clone()).unwrap_or_default();
        let takes_disks = course == Course::Replace || !tally.remove.disks.is_empty();
        let hindrance = kept.guest.filter(|_| takes_disks).and_then(|guest| {
            let held_back = || {
                replace::held_by_snapshots(kept.record, guest).filter(|_| course == Course::Keep)
            };
            replace::hindrance(kept.record, guest).or_else(held_back)
        });
        let forbidden = errand::forbidden(kept, course, tally).or(hindrance);
        if !kept.is_out_of_reach() {
            failures.extend(forbidden.or_else(|| unseen(case, tally)).map(|it| (key, it)));
        } else if forbidden.is_some() {
            return None;
        }
        let permitted = failures.is_empty();
        for (key, failure) in failures {
            self.refuse::<()>(kept, &key, failure);
        }
        permitted.then_some(())
    }

    /// `None` when its disks keep the VM from being changed.
    fn erasure(
        &mut self,
        case: &Case<'a, '_>,
        node: Option<&'a Node<'a>>,
        site: Option<&Site>,
        tally: &Tally,
    ) -> Option<Erasure> {
        let Case { kept, course, .. } = *case;
        let Some((errand, node)) = errand::next(kept, course, tally).zip(node) else {
            return Some(Erasure::default());
        };
        let (record, template) = (kept.record, template_of(self.cluster, kept.record));
        let sight = Sight { record, guest: kept.guest, inventory: Some(node.inventory), template };
        let (protection, snapshots) = (&kept.wanted_protection(), self.snapshots);
        let erasure = Prospect { sight, errand: &errand, protection, snapshots }.erasure();
        let erasure = erasure.and_then(|erasure| match kept.guest.zip(site) {
            Some((guest, site)) => Ok(replace::check_fit(record, guest, site, erasure)?),
            None => Ok(erasure),
        });
        match erasure {
            Ok(erasure) => return Some(erasure),
            Err(Refusal::All(failure)) => {
                let key = if site.is_some() { "image" } else { "data_disks" };
                return self.refuse(kept, key, failure);
            }
            Err(Refusal::Alone(failure)) => {
                let problem = kept.group.name.place.problem(&failure.message);
                self.problems.warnings.add(problem.because(failure.reason()).hint(&failure.hint));
                self.plan.skipped.push(failure);
            }
        }
        None
    }

    fn check_node(
        &mut self,
        case: &Case<'a, '_>,
        node: &'a Node<'a>,
        settings: &pb::Settings,
        site: Option<&Site>,
        tally: &mut Tally,
    ) -> Option<()> {
        let (kept, spec) = (case.kept, &*case.kept.vm.spec);
        if self.cluster.is_cut_off(node) {
            self.problems.errors.add(checks::no_quorum(node.name()));
        }
        if let Some(site) = site {
            // The source's own disks are the scratch VM's until they are handed over.
            if let (Some((storage, bytes)), Some(size)) = (site.route.disks.first(), &spec.disk) {
                tally.growth.push((storage.id.clone(), size.0.saturating_sub(*bytes)));
            }
            return Some(());
        }
        if case.changed("pool") {
            checks::pool(self.cluster, spec, self.problems);
        }
        if let Some(mac) =
            kept.vm.mac.as_ref().filter(|_| case.changed("mac") && spec.networks.is_none())
        {
            self.problems.errors.add(checks::mac_without_nic(mac));
        }
        let held = kept.guest.into_iter().flat_map(|guest| &guest.disks).map(|it| &*it.storage);
        let storages = held.chain(settings.data_disks.iter().map(|disk| &*disk.storage));
        let fit = site::fit(spec, node, kept.guest, storages, |key| case.changed(key));
        tally
            .growth
            .extend(fit.new_disks.iter().map(|(storage, bytes)| (storage.id.clone(), *bytes)));
        self.report(kept, node, &fit.obstacles);
        fit.obstacles.is_empty().then_some(())
    }

    /// Sets aside what the VM gains, before any new VM is placed.
    fn reserve(
        &mut self,
        case: &Case,
        node: &Node,
        version: &Version,
        site: Option<&Site<'a>>,
        tally: &Tally,
    ) -> Option<()> {
        let (kept, index) = (case.kept, node.index);
        let mut gain =
            Load { memory: version.promise.memory.0, vcpus: version.promise.vcpus, guests: 0 };
        gain.subtract(Load::of_record(kept.record, kept.guest).unwrap_or_default());
        let mut needs: Vec<Need> = Vec::new();
        // Going back, or mending drift, asks for nothing that was not granted before.
        if case.course != Course::Revert {
            let cpus = case.changed("cores") || case.changed("sockets");
            needs.extend(case.changed("memory").then_some((Ledger::memory(index), gain.memory)));
            needs.extend(cpus.then_some((Ledger::cpu(index), gain.vcpus.into())));
            let space =
                |(id, bytes): &(String, u64)| Some((self.ledger.storage(Some(index), id)?, *bytes));
            needs.extend(tally.growth.iter().filter_map(space));
        }
        if case.changed("pci") {
            let mut held = kept.guest.map(|guest| guest.pci_mappings.clone()).unwrap_or_default();
            for device in &kept.vm.spec.pci {
                match held.iter().position(|mapping| *mapping == device.mapping) {
                    Some(position) => drop(held.swap_remove(position)),
                    None => {
                        needs.extend(self.ledger.pci(index, &device.mapping, device.mdev.is_some()))
                    }
                }
            }
        }
        needs.extend(
            site.into_iter().flat_map(|site| replace::space(site, self.ledger, self.copies)),
        );
        if let Err(need) = self.ledger.reserve(needs) {
            let key = match need.0 {
                resource if resource == Ledger::memory(index) => "memory",
                resource if resource == Ledger::cpu(index) => "cores",
                _ => "",
            };
            let failure = replace::no_room(self.ledger, need, &kept.record.name, node.name());
            return self.refuse(kept, key, failure);
        }
        self.grown.push((index, gain));
        Some(())
    }

    fn refuse<T>(&mut self, kept: &Kept, key: &str, failure: pb::Failure) -> Option<T> {
        let (Kept { group, vm, .. }, reason) = (kept, failure.reason());
        self.problems.errors.of_vm(&group.name, &vm.name, &format!("{key} {reason}"), || {
            asked::place(key, group, vm).problem(failure.message).because(reason).hint(failure.hint)
        });
        None
    }

    fn report(&mut self, kept: &Kept, node: &Node, obstacles: &[Obstacle]) {
        for obstacle in obstacles {
            let problem = || obstacle.problem(&[node.name()]);
            self.problems.errors.of_vm(&kept.group.name, &kept.vm.name, &obstacle.what, problem);
        }
    }
}

/// What a change takes depends on the VM, so it has to be there and be drover's.
fn unseen(case: &Case, tally: &Tally) -> Option<pb::Failure> {
    let Kept { record, guest, .. } = case.kept;
    let needs_guest = case.course != Course::Keep || is_settled(record) || record.recipe.adopted;
    (guest.is_none() && needs_guest && tally.reaches_vm()).then(|| {
        pb::Failure::new(
            pb::Reason::Locked,
            format!("{} cannot be changed before its node shows it", target_of(record)),
            "apply again when `drover watch` ends",
        )
    })
}
