//! Erases detached disks: the old ones of a replace that has proved itself, and data disks that left the file.

use drover_proto::pb;
use drover_proto::pb::owned_volume::Attachment;

use super::perform::{Action, Need};
use super::{Driver, Halt};
use crate::disks::Disk;
use crate::pve::call::Call;
use crate::pve::config::Config;

impl Driver {
    pub(super) fn is_removed(&self, disk: &Disk) -> bool {
        let names = |remove: &pb::Removals| remove.disks.contains(&disk.named.name);
        disk.made.is_some() && self.order.errand.remove.as_ref().is_some_and(names)
    }

    pub(super) async fn inspect_discard(&mut self, config: &Config) -> Result<Need, Halt> {
        // One that is to stay off cannot be asked whether it is ready.
        let stays_off = self.own_swap().is_some() && !self.context.node.is_running(self.order.vmid);
        let done = self.open_swap().filter(|swap| swap.installed && (swap.proven || stays_off));
        let donor_uid = done.map(|swap| swap.donor_uid.clone());
        let removes = self.order.errand.remove.as_ref().is_some_and(|it| !it.disks.is_empty());
        if donor_uid.is_none() && !removes {
            return Ok(Need::Nothing);
        }
        let disks = self.disks(config).await?;
        let is_spent = |disk: &Disk| match disk.named.is_way_back() {
            true => donor_uid.is_some(),
            false => self.is_removed(disk),
        };
        let unused = disks.all.iter().filter(|it| it.named.attachment() == Attachment::Unused);
        let (going, staying): (Vec<&Disk>, Vec<&Disk>) =
            unused.filter(|it| is_spent(it)).partition(|it| self.may_erase(it));
        if !going.is_empty() {
            let keys = Vec::from_iter(going.iter().map(|disk| disk.named.key.clone()));
            let call = Call::set(self.order.vmid, &config.digest).deleting(&keys);
            return Ok(Action::on(config, call, "erasing its old disks").into());
        }
        if let Some(donor_uid) =
            donor_uid.filter(|_| !staying.iter().any(|it| it.named.is_way_back()))
        {
            let finished =
                pb::Swap { donor_uid, installed: true, finished: true, ..Default::default() };
            self.entry.report.swap = Some(finished);
        }
        for Disk { named, .. } in staying {
            self.warn(format!("{named}, stays as {} until a plan names it", named.key));
        }
        Ok(Need::Nothing)
    }
}
