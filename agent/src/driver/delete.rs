//! What each step of deleting a guest still needs.

use drover_proto::pb::{Goal, Reason};

use super::perform::{Action, Need};
use super::{Driver, Halt, Step};
use crate::journal::Footprint;
use crate::pve::call::Call;
use crate::pve::config::Config;

impl Driver {
    /// Checked before every step, so that a VM which cannot go is not even stopped.
    pub(super) fn refuse_if_kept(&self, config: &Config) -> Result<(), Halt> {
        let vmid = self.order.vmid;
        if config.flag("protection") && !self.order.is_disposable() {
            let hint =
                format!("if it should go: `qm set {vmid} --protection 0`, then `drover retry`");
            return Err(Halt::failed(
                Reason::Protected,
                format!("VM {vmid} is protected in Proxmox"),
                hint,
            ));
        }
        if config.is_template() && !self.order.is_disposable() {
            let hint = format!("if it should go: `qm destroy {vmid}`, then `drover retry`");
            return Err(Halt::failed(
                Reason::Protected,
                format!("someone has made VM {vmid} a template"),
                hint,
            ));
        }
        let mut own = config.volumes();
        own.retain(|volume| config.owner_of(volume) == Some(vmid));
        self.refuse_if_lent(&Vec::from_iter(own))
    }

    pub(super) async fn inspect_delete(
        &mut self,
        step: Step,
        config: &Config,
        acted: bool,
    ) -> Result<Need, Halt> {
        if self.order.goal == Goal::Absent {
            let disks = self.disks(config).await?;
            self.check_erasable(&disks.all)?;
        }
        let (node, vmid) = (&self.context.node, self.order.vmid);
        let (own, foreign): (Vec<String>, Vec<String>) =
            config.volumes().into_iter().partition(|volume| config.owner_of(volume) == Some(vmid));
        Ok(match step {
            Step::LeaveHa if node.is_ha_resource(vmid)? => {
                Action::new(Call::leave_ha(vmid), "taking it out of HA", None).into()
            }
            // A replica inherits its template's protection, and must, for the VMs cloned from it.
            Step::Stop if config.flag("protection") => Action::on(
                config,
                Call::set(vmid, &config.digest).option("protection", 0),
                "lifting its protection",
            )
            .into(),
            Step::Stop if !node.is_running(vmid) => Need::Nothing,
            Step::Stop if acted && node.is_ha_resource(vmid)? => self.await_ha("stop"),
            Step::Stop => {
                // Its own disks are about to be erased; one that outlives it should be left clean.
                let passed_through = config
                    .drives()
                    .iter()
                    .any(|drive| drive.kind().is_some() && drive.storage().is_none());
                if passed_through || foreign.iter().any(|volume| config.owner_of(volume).is_some())
                {
                    self.shutdown(config).into()
                } else {
                    Action::on(config, Call::stop(vmid), "stopping").into()
                }
            }
            Step::Destroy => {
                let action =
                    Action::on(config, Call::destroy(vmid).option("purge", 1), "erasing it");
                // A disk that only a snapshot names is not freed.
                let leaves_some = config.snapshots() > 0;
                let footprint = Footprint { erases: own, leaves_some, ..Footprint::default() };
                Action { footprint, ..action }.into()
            }
            _ => Need::Nothing,
        })
    }

    /// Proxmox erases every volume named for the VMID, even one that another guest has since been given.
    pub(super) fn refuse_if_lent(&self, own: &[String]) -> Result<(), Halt> {
        self.refuse_to_touch_lent(own, "erased")
    }

    pub(super) fn refuse_to_touch_lent(&self, own: &[String], fate: &str) -> Result<(), Halt> {
        if own.is_empty() {
            return Ok(());
        }
        let Some((volume, user)) =
            self.context.borrowers.of(&self.context.node, self.order.vmid, own)?
        else {
            return Ok(());
        };
        let hint = format!(
            "detach it from guest {user}, or reassign it with `qm disk move`; then `drover retry`"
        );
        Err(Halt::failed(
            Reason::NotOurs,
            format!("guest {user} uses {volume}, which would be {fate}"),
            hint,
        ))
    }
}
