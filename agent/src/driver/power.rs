//! Starting and shutting down. A running VM is shut down only with the operator's consent in the order.

use drover_proto::pb::errand::{Kind, Power};
use drover_proto::pb::{Failure, Reason};

use super::ownership::Presence;
use super::perform::{Action, Need, Obstacle};
use super::{Driver, Halt, Step};
use crate::admission::Weight;
use crate::pve::call::Call;
use crate::pve::config::Config;

impl Driver {
    fn should_start(&self) -> bool {
        match self.order.errand.power() {
            _ if self.is_building() => true,
            Power::On => true,
            Power::Off => false,
            Power::Keep => self.entry.resume,
        }
    }

    /// A restart that is called off must not leave its VM down. Gives what there is to say of that.
    pub(super) async fn end_downtime(&mut self) -> Result<&'static str, Halt> {
        let (node, errand) = (&self.context.node, &self.order.errand);
        let is_here = matches!(self.presence()?, Presence::Ours(_));
        if !self.entry.resume || !is_here || node.is_running(self.order.vmid) {
            return Ok("");
        }
        if errand.kind() != Kind::Update || !self.should_start() || self.open_swap().is_some() {
            return Ok(", after it was shut down; it is still off");
        }
        self.take(Step::Start).await?;
        Ok(", after it was shut down; it has been started again")
    }

    /// A change that left the guest running need not wait for it to be ready again.
    pub(super) fn needs_probing(&self) -> bool {
        let running = self.context.node.is_running(self.order.vmid);
        let unknown = !self.has_condition("Ready") || self.is_unproven();
        self.is_building() || ((running || self.should_start()) && unknown)
    }

    pub(super) async fn inspect_start(
        &mut self,
        config: &Config,
        acted: bool,
    ) -> Result<Need, Halt> {
        let (node, vmid) = (self.context.node.clone(), self.order.vmid);
        Ok(match () {
            () if node.is_running(vmid) => {
                self.set_condition("Started", true);
                Need::Nothing
            }
            () if !self.should_start() => Need::Nothing,
            () if self.is_half_swapped() => {
                let hint = "apply the new file again to finish that, or the old one to go back";
                return Err(Halt::failed(
                    Reason::TaskFailed,
                    "its disks are in the middle of being replaced",
                    hint,
                ));
            }
            // Under HA, the call only queues a request.
            () if acted && node.is_ha_resource(vmid)? => self.await_ha("start"),
            () if !self.order.start_after.is_empty() => Need::Wait(Obstacle {
                detail: format!("waiting for {} to be ready", self.order.start_after.join(", ")),
                verdict: None,
            }),
            () => {
                if let Some(pid) = (!self.is_building()).then(|| node.cleanup_of(vmid)).flatten() {
                    let what = format!("Proxmox is cleaning up after VM {vmid} (pid {pid})");
                    return Ok(Need::lock(
                        what,
                        "see `journalctl -u qmeventd`, then `drover retry`",
                    ));
                }
                if let Some(lack) = self.disks(config).await?.lacks_boot_disk(config) {
                    return Err(Halt::Failed(self.without_boot_disk(lack)));
                }
                self.set_condition("Ready", false);
                if !self.is_building() {
                    self.entry.report.ips = self.static_addresses(&config.with_pending());
                }
                Action::on(config, Call::start(vmid), "starting").into()
            }
        })
    }

    pub(super) fn without_boot_disk(&self, lack: String) -> Failure {
        let target = format!("{}/{}", self.order.fleet, self.order.name);
        let hint = format!(
            "attach one with `qm set {}`; or `drover replace {target}` gives it a new one, and `drover destroy {target}` removes it",
            self.order.vmid
        );
        Failure::new(Reason::GuestFailed, lack, hint)
    }

    pub(super) async fn inspect_shutdown(
        &mut self,
        config: &Config,
        acted: bool,
    ) -> Result<Need, Halt> {
        let (node, vmid) = (self.context.node.clone(), self.order.vmid);
        // Asked first, so that a replace which cannot work costs no downtime.
        let swaps = self.check_swap(config).await?.is_some();
        // One that HA is about to start, as after a power cut, is as good as running.
        if !node.is_running(vmid) && !node.ha_keeps_running(vmid)? {
            self.set_condition("Started", false);
            self.set_condition("Ready", false);
            return Ok(Need::Nothing);
        }
        let (stops, may_restart) =
            (self.order.errand.power() == Power::Off, self.order.errand.may_restart);
        if !stops && !(may_restart && (swaps || self.owes_restart(config).await?)) {
            return Ok(Need::Nothing);
        }
        // A store that was restored from a backup may not know of it yet.
        let is_protected = self.entry.report.protection.as_ref().is_some_and(|it| it.protect);
        if is_protected && self.order.errand.kind() != Kind::Revert {
            let hint = "first apply `protect: false` on its own";
            return Err(Halt::failed(
                Reason::Protected,
                "it has `protect: true`, and was not shut down",
                hint,
            ));
        }
        if acted && node.is_ha_resource(vmid)? {
            return Ok(self.await_ha("stop"));
        }
        self.entry.resume = true;
        Ok(self.shutdown(config).into())
    }

    async fn owes_restart(&mut self, config: &Config) -> Result<bool, Halt> {
        let slots = self.disks(config).await?.slots(config);
        let drift =
            self.expectation(config, false)?.drift(&self.context.node, config, Some(slots))?;
        Ok(drift.iter().any(|found| found.pending) || self.removal_is_pending(config))
    }

    /// What the file no longer names is no drift, so its removal is looked for apart.
    fn removal_is_pending(&self, config: &Config) -> bool {
        let removes = self
            .order
            .errand
            .remove
            .as_ref()
            .is_some_and(|remove| !remove.disks.is_empty() || !remove.pci_mappings.is_empty());
        let after = config.with_pending();
        removes && config.values.keys().any(|key| after.get(key).is_none())
    }

    /// Clean, and by force only when the guest has had its time.
    pub(super) fn shutdown(&self, config: &Config) -> Action {
        let call = Call::shutdown(self.order.vmid, self.order.recipe.stop_timeout_seconds);
        Action { weight: Weight::Waiting, ..Action::on(config, call, "shutting down") }
    }

    pub(super) fn await_ha(&self, verb: &str) -> Need {
        let message = format!("HA has not carried out the {verb} of VM {}", self.order.vmid);
        let verdict = Some(Failure::new(
            Reason::TaskFailed,
            message,
            "see `ha-manager status`, then `drover retry`",
        ));
        Need::Wait(Obstacle { detail: format!("waiting for HA to {verb} it"), verdict })
    }
}
