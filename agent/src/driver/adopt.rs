//! Taking an existing VM over and giving it back. Only the marker comes and goes; the VM runs on.

use drover_proto::pb::errand::Kind as Errand;
use drover_proto::pb::{Goal, Reason};

use super::perform::{Action, Need};
use super::{Driver, Halt};
use crate::disks::Ledger;
use crate::marker::Marker;
use crate::pve::call::{Call, TAG};
use crate::pve::config::Config;
use crate::pve::guest_agent::GuestAgent;

impl Driver {
    /// The one case in which a VM without our marker is changed: the operator chose it, as it is byte for byte.
    pub(super) fn inspect_adoption(&self) -> Result<Need, Halt> {
        let (node, vmid) = (&self.context.node, self.order.vmid);
        let refuse = |why: &str, hint: &str| {
            Halt::failed(Reason::NotOurs, format!("VM {vmid} was not adopted: {why}"), hint)
        };
        let errand = &self.order.errand;
        // Or the operator has named the lost coordinator whose marker it carries.
        let is_heir = |config: &Config| {
            Marker::find(&config.description, &errand.former_ca, vmid)
                .is_some_and(|mark| mark.uid == *self.order.uid)
        };
        let config = node.config(vmid)?.filter(|it| it.digest == errand.digest || is_heir(it));
        let config = config
            .ok_or_else(|| refuse("it has changed, moved or gone since the plan", "apply again"))?;
        if Marker::claims(&config.description, vmid) && !is_heir(&config) {
            return Err(refuse(
                "another drover coordinator manages it",
                "`drover release` it there first",
            ));
        }
        let description = self.marker().added_to(&config.description);
        if Marker::strip(&description) != Marker::strip(&config.description) {
            return Err(refuse(
                "its notes have no room for drover's marker",
                "shorten them by 200 characters, then apply again",
            ));
        }
        if !node.is_running(vmid) {
            self.refuse_others_pending(&config, &[])?;
        }
        // What the lost coordinator's agent knew of its disks still holds.
        let ledger = Ledger::find(&config.description, &self.order.uid);
        let description = ledger.and_then(|it| it.added_to(&description)).unwrap_or(description);
        let call = Call::set(vmid, &config.digest).option("description", description);
        Ok(self
            .obstacle(vmid, &config, true)
            .unwrap_or_else(|| Action::on(&config, call, "marking it").into()))
    }

    /// A recovered VM is not probed, so this is the only word of the addresses that DHCP gave it.
    pub(super) async fn ask_recovered_addresses(&mut self) -> Result<(), Halt> {
        let (order, node) = (&self.order, &self.context.node);
        let recovered = order.errand.kind() == Errand::Adopt && order.errand.digest.is_empty();
        if !recovered || order.goal != Goal::Present || !node.is_running(order.vmid) {
            return Ok(());
        }
        let config = node.config(order.vmid)?.unwrap_or_default();
        let mut ips = self.static_addresses(&config);
        if ips.is_empty() && config.has_guest_agent() {
            let told = GuestAgent { node, vmid: order.vmid }.addresses(&config.macs()).await;
            ips.extend(told.iter().flatten().map(ToString::to_string));
        }
        self.entry.report.ips = ips;
        Ok(())
    }

    pub(super) fn inspect_release(&self, config: &Config) -> Result<Need, Halt> {
        let vmid = self.order.vmid;
        if self.is_half_swapped() {
            let message = "it was not released: its disks are in the middle of being replaced";
            let hint = "apply the new file again to finish that, or the old one to go back";
            return Err(Halt::failed(Reason::Locked, message, hint));
        }
        if !self.context.node.is_running(vmid) {
            self.refuse_others_pending(config, &[])?;
        }
        let mut values = vec![("description", Marker::strip(&config.description))];
        let mut tags = config.tags();
        if !self.order.recipe.adopted && tags.remove(TAG) {
            values.push(("tags", Vec::from_iter(tags).join(";")));
        }
        let (emptied, kept): (Vec<_>, Vec<_>) =
            values.into_iter().partition(|(_, value)| value.is_empty());
        let call = kept
            .iter()
            .fold(Call::set(vmid, &config.digest), |call, (key, value)| call.option(key, value));
        let call = call.deleting(&Vec::from_iter(emptied.iter().map(|(key, _)| (*key).to_owned())));
        Ok(Action::on(config, call, "removing its marker").into())
    }
}
