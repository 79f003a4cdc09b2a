//! Taking an existing VM over and giving it back. Only the marker comes and goes; the VM runs on.

use drover_proto::pb::Reason;

use super::perform::{Action, Need};
use super::{Driver, Halt};
use crate::marker::Marker;
use crate::pve::call::{Call, TAG};
use crate::pve::config::Config;

impl Driver {
    /// The one case in which a VM without our marker is changed: the operator chose it, as it is byte for byte.
    pub(super) fn inspect_adoption(&self) -> Result<Need, Halt> {
        let (node, vmid) = (&self.context.node, self.order.vmid);
        let refuse = |why: &str, hint: &str| {
            Halt::failed(Reason::NotOurs, format!("VM {vmid} was not adopted: {why}"), hint)
        };
        let config = node.config(vmid)?.filter(|config| config.digest == self.order.errand.digest);
        let config = config
            .ok_or_else(|| refuse("it has changed, moved or gone since the plan", "apply again"))?;
        if Marker::claims(&config.description, vmid) {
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
        let call = Call::set(vmid, &config.digest).option("description", description);
        Ok(self
            .obstacle(vmid, &config, true)
            .unwrap_or_else(|| Action::on(&config, call, "marking it").into()))
    }

    pub(super) fn inspect_release(&self, config: &Config) -> Result<Need, Halt> {
        let vmid = self.order.vmid;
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
