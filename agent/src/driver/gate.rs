//! The one gate for every erase. No command runs without a `Cleared`, and only this module makes one.
//!
//! The gate reads off a command what it would erase. It passes a volume that the order's consent names,
//! or one that the open step has itself made.

use drover_proto::pb;
use drover_proto::pb::errand::Kind;
use drover_proto::pb::owned_volume::{Attachment, Role, Side};
use drover_proto::pb::{Failure, Goal, Reason};

use super::clear_up::among;
use super::perform::{Action, Need, Obstacle};
use super::{Driver, Halt, Order};
use crate::disks::Disk;
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::effects::Effects;

/// How long a survey may take between reading a config and reading the clock.
const SURVEY_MS: i64 = 10_000;
const OUR_FAULT: &str = "this is a fault in drover; please report it";

/// A command that erases nothing it may not.
pub(super) struct Cleared(Call);

impl Cleared {
    pub fn call(&self) -> &Call {
        &self.0
    }
}

/// Why `volume` may not be erased under this order, if it may not.
fn objection(order: &Order, report: &pb::Report, volume: &pb::OwnedVolume) -> Option<&'static str> {
    let (role, made) = (volume.role(), volume.role() != Role::Added);
    // Going back is allowed even then, and takes only what the replace brought.
    if report.protection.as_ref().is_some_and(|it| it.protect) && volume.side() != Side::New {
        return Some("the VM has `protect: true`");
    }
    let permitted = match &order.consent {
        _ if volume.attachment() == Attachment::CloudInit => true,
        // Clones of an image or template, which can be made again.
        _ if order.is_disposable() && role == Role::System => true,
        Some(consent) => {
            let configured = report.conditions.iter().find(|it| it.r#type == "Configured");
            let was_building = report.settled_revision == 0
                || configured.is_some_and(|it| it.since_ms + SURVEY_MS >= consent.building_ms);
            consent.names(volume) || (consent.building_ms > 0 && was_building && made)
        }
        // Release 0.2 planned it, and its plan said what kind of disk would go.
        None => {
            let removed = order.errand.remove.iter().any(|it| it.disks.contains(&volume.name));
            let is_in_the_file = order.settings.kept_disks().any(|name| name == volume.name);
            let swaps = matches!(order.errand.kind(), Kind::Replace | Kind::Revert);
            match order.goal {
                Goal::Absent => role != Role::Kept || is_in_the_file,
                _ => removed || (made && role != Role::Kept && (swaps || volume.is_way_back())),
            }
        }
    };
    (!permitted).then_some("no plan that still holds names it")
}

impl Driver {
    pub(super) fn may_erase(&self, disk: &Disk) -> bool {
        self.check_erasable([disk]).is_ok()
    }

    /// Asked early too, so that work which cannot end well costs no downtime.
    pub(super) fn check_erasable<'a>(
        &self,
        disks: impl IntoIterator<Item = &'a Disk>,
    ) -> Result<(), Halt> {
        for Disk { named, .. } in disks.into_iter().filter(|disk| !disk.owned.missing) {
            if let Some(why) = objection(&self.order, &self.entry.report, named) {
                let message = format!("{named}, was not erased: {why}");
                return Err(Halt::failed(Reason::Protected, message, self.way_to_consent()));
            }
        }
        Ok(())
    }

    pub(super) fn check_deletable(&self, snapshot: &pb::Snapshot) -> Result<(), Halt> {
        if self.order.consent.as_ref().is_some_and(|it| it.snapshots.contains(snapshot)) {
            return Ok(());
        }
        let message =
            format!("its snapshot {} holds on to its disks, and no plan names it", snapshot.name);
        let hint = "delete it in Proxmox and run `drover retry`, or run `drover retry --allow replace,delete-snapshots`";
        Err(Halt::failed(Reason::Protected, message, hint))
    }

    fn way_to_consent(&self) -> String {
        let Order { fleet, name, vmid, .. } = &self.order;
        match () {
            () if self.order.recipe.scratch => {
                format!("take that disk out of VM {vmid}, then run `drover doctor --fix`")
            }
            () if self.order.recipe.template => "`drover image prune` shows it and asks".to_owned(),
            () => format!("`drover retry {fleet}/{name}` shows what would be erased, and asks"),
        }
    }

    fn effects(&self, call: &Call, config: &Config) -> Result<Effects, Halt> {
        let vmid = self.entry.open.as_ref().map_or(self.order.vmid, |open| open.vmid);
        call.effects(vmid, config, self.context.node.is_running(vmid))
            .map_err(|message| Halt::failed(Reason::AgentError, message, OUR_FAULT))
    }

    /// The consent may have been taken back while the agent was cut off.
    fn lacks_confirmation(&self, effects: &Effects) -> bool {
        let needs_consent = self.order.consent.is_some() && !self.order.is_disposable();
        needs_consent && *effects != Effects::default() && !self.context.freshness.is_fresh()
    }

    /// Holds an erasing command back while the coordinator cannot be heard.
    pub(super) fn once_confirmed(&self, need: Need) -> Result<Need, Halt> {
        let Need::Run(action) = &need else { return Ok(need) };
        let config = self.context.node.config(self.order.vmid)?.unwrap_or_default();
        if !self.lacks_confirmation(&self.effects(&action.call, &config)?) {
            return Ok(need);
        }
        let detail = format!("waiting for the coordinator before {}", action.detail);
        Ok(Need::Wait(Obstacle { detail, verdict: None }))
    }

    /// A step's own command. What it will erase goes into its footprint.
    pub(super) async fn clear(
        &mut self,
        action: &mut Action,
        config: &Config,
    ) -> Result<Cleared, Halt> {
        let effects = self.effects(&action.call, config)?;
        if effects == Effects::default() {
            return Ok(Cleared(action.call.clone()));
        }
        if let Some((node, volume)) = &effects.elsewhere {
            let message = format!("no plan names {volume} on {node}");
            return Err(Halt::failed(Reason::AgentError, message, OUR_FAULT));
        }
        self.stamps = None;
        let disks = self.disks(config).await?;
        self.follow_order()?;
        if self.lacks_confirmation(&effects)
            || self.context.node.config(self.order.vmid)?.as_ref() != Some(config)
        {
            let message = format!("something changed just before {}", action.detail);
            return Err(Halt::Setback(Failure::new(
                Reason::TaskFailed,
                message,
                self.way_to_consent(),
            )));
        }
        let going = || disks.all.iter().filter(|it| among(&effects.volumes, it.owned.volume()));
        let is_armed = |it: &&Disk| config.forced_deletes().contains(&it.named.key.as_str());
        if let Some(Disk { named, .. }) = going().filter(is_armed).find(|it| !self.may_erase(it)) {
            let (key, vmid) = (&named.key, self.order.vmid);
            let message = format!("a forced deletion of {key} is pending, and would erase {named}");
            let hint = format!("run `qm set {vmid} --revert {key}`, then `drover retry`");
            return Err(Halt::failed(Reason::NotOurs, message, hint));
        }
        self.check_erasable(going())?;
        let snapshots = config.snapshot_list().into_iter();
        snapshots
            .filter(|it| effects.snapshots.contains(&it.name))
            .try_for_each(|it| self.check_deletable(&it))?;
        self.refuse_if_lent(&effects.volumes)?;
        let stamps =
            going().filter_map(|it| Some((it.named.volume.clone(), it.owned.stamp.clone()?)));
        action.footprint.stamps = stamps.collect();
        Ok(Cleared(action.call.clone()))
    }

    /// A command that clears up after the open step: it may take what that step made, or was cleared to erase.
    pub(super) fn clear_undo(&self, call: &Call) -> Result<Cleared, Halt> {
        let Some(open) = &self.entry.open else {
            return Err(std::io::Error::other("there is no step to clear up after").into());
        };
        let config = self.context.node.config(open.vmid)?.unwrap_or_default();
        let is_unfinished_copy = open.scrapping && self.order.is_disposable();
        let is_the_step_s = |volume: &&String| {
            is_unfinished_copy || open.has_made(volume) || among(&open.footprint.erases, volume)
        };
        let Effects { volumes, elsewhere, .. } = self.effects(call, &config)?;
        let target = open.footprint.target.as_ref().map(|target| &target.node);
        let unsent = elsewhere.filter(|(node, it)| Some(node) != target || !open.has_sent(it));
        match volumes.iter().find(|it| !is_the_step_s(it)).or(unsent.as_ref().map(|it| &it.1)) {
            None => Ok(Cleared(call.clone())),
            Some(volume) => Err(Halt::failed(
                Reason::NotOurs,
                format!(
                    "undoing `{}` would erase {volume}, which it did not make",
                    open.call.command
                ),
                format!(
                    "see `qm pending {}`, and take that disk out of harm's way; then `drover retry`",
                    open.vmid
                ),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use drover_proto::{Uid, Vmid};

    use super::*;

    fn disk(id: &str, role: Role) -> pb::OwnedVolume {
        pb::OwnedVolume { id: id.into(), role: role.into(), name: id.into(), ..Default::default() }
    }

    fn order(goal: Goal, consent: Option<pb::Consent>) -> Order {
        Order { goal, consent, ..Order::only_to_clear_up(Uid::from([1; 16]), Vmid::MIN) }
    }

    /// Of a system, a data, a kept and an added disk.
    fn passed(order: &Order, report: &pb::Report) -> Vec<&'static str> {
        let roles = [Role::System, Role::Data, Role::Kept, Role::Added].into_iter();
        let passes = |role: &Role| objection(order, report, &disk(role.word(), *role)).is_none();
        roles.filter(passes).map(Role::word).collect()
    }

    fn settled() -> pb::Report {
        pb::Report { settled_revision: 1, ..Default::default() }
    }

    #[test]
    fn only_what_the_consent_names_passes_and_nothing_of_a_protected_vm() {
        let volumes = vec![disk("data", Role::Data), disk("added", Role::Added)];
        let named = order(Goal::Absent, Some(pb::Consent { volumes, ..Default::default() }));
        assert_eq!(passed(&named, &settled()), ["data", "added"]);
        assert_eq!(passed(&order(Goal::Absent, Some(Default::default())), &settled()), [""; 0]);
        let protection = Some(pb::Protection::new(true, [], 1));
        assert_eq!(passed(&named, &pb::Report { protection, ..settled() }), [""; 0]);
    }

    #[test]
    fn consent_given_during_a_build_covers_only_what_that_build_makes() {
        let consent = pb::Consent { building_ms: 1_000_000, ..Default::default() };
        let order = order(Goal::Absent, Some(consent));
        assert_eq!(passed(&order, &pb::Report::default()), ["system", "data", "kept"]);
        let long_ago = pb::Condition { r#type: "Configured".into(), status: true, since_ms: 5 };
        assert_eq!(
            passed(&order, &pb::Report { conditions: vec![long_ago], ..settled() }),
            [""; 0]
        );
    }

    #[test]
    fn a_scratch_vm_takes_no_disk_with_it_that_someone_added() {
        let mut scratch = order(Goal::Absent, Some(Default::default()));
        scratch.recipe.scratch = true;
        assert_eq!(passed(&scratch, &settled()), ["system"]);
    }

    #[test]
    fn an_order_of_release_0_2_erases_what_its_plan_said() {
        let mut old = order(Goal::Absent, None);
        assert_eq!(passed(&old, &settled()), ["system", "data", "added"]);
        old.goal = Goal::Present;
        assert_eq!(passed(&old, &settled()), [""; 0]);
        old.errand.set_kind(Kind::Replace);
        assert_eq!(passed(&old, &settled()), ["system", "data"]);
    }
}
