//! New system disks under the same VMID.
//!
//! The old disks are only detached, and stay in the VM as unused until it is ready on the new ones.
//! Disks that are kept, or that drover did not make, never move.
//! `Report.swap` holds every line that is exchanged, from before the first is.

use std::collections::BTreeMap;
use std::time::Instant;

use drover_proto::pb::Reason;
use drover_proto::pb::errand::Kind;
use drover_proto::pb::owned_volume::Side;
use drover_proto::{Vmid, pb};

use super::perform::{Action, Need};
use super::{Driver, Halt, Step};
use crate::disks::{Disk, Disks};
use crate::journal::{Footprint, OpenStep};
use crate::marker::Marker;
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::drive::{Drive, same_volume};
use crate::pve::{stamps, swap};

impl Driver {
    /// Of a replace whose old disks are still there.
    pub(super) fn open_swap(&self) -> Option<&pb::Swap> {
        self.entry.report.swap.as_ref().filter(|swap| !swap.finished)
    }

    pub(super) fn own_swap(&self) -> Option<&pb::Swap> {
        self.entry.report.swap.as_ref().filter(|swap| {
            self.order.errand.kind() == Kind::Replace
                && swap.donor_uid == self.order.errand.donor_uid
        })
    }

    /// One that this errand is to undo: by a revert, or before a further replace.
    fn swap_to_undo(&self) -> Option<&pb::Swap> {
        self.open_swap().filter(|_| {
            matches!(self.order.errand.kind(), Kind::Replace | Kind::Revert)
                && self.own_swap().is_none()
        })
    }

    /// A swap is written down before it begins; one cancelled in between has changed nothing.
    pub(super) fn forget_unbegun_swap(&mut self) -> std::io::Result<()> {
        let config = self.context.node.config(self.order.vmid)?.unwrap_or_default();
        let unbegun = |swap: &mut pb::Swap| {
            !swap.installed
                && swap.moved.is_empty()
                && swap::still_to_set(&config, &swap.old) == Default::default()
        };
        self.entry.report.swap.take_if(unbegun);
        Ok(())
    }

    /// It has new disks on which it has yet to be seen ready.
    pub(super) fn is_unproven(&self) -> bool {
        self.open_swap().is_some_and(|swap| !swap.proven)
    }

    pub(super) fn is_half_swapped(&self) -> bool {
        self.open_swap().is_some_and(|swap| !swap.installed)
    }

    fn exchanges_disks(&self) -> bool {
        let installs = self.order.errand.kind() == Kind::Replace
            && !self.own_swap().is_some_and(|swap| swap.installed);
        installs || self.swap_to_undo().is_some()
    }

    /// Its disks if they are still to be exchanged, and an error if they cannot be.
    pub(super) async fn check_swap(&mut self, config: &Config) -> Result<Option<Disks>, Halt> {
        if !self.exchanges_disks() {
            return Ok(None);
        }
        self.refuse_if_kept(config)?;
        config.snapshot_list().iter().try_for_each(|snapshot| self.check_deletable(snapshot))?;
        let disks = self.disks(config).await?;
        if let Some(swap) = self.swap_to_undo() {
            self.check_revert(swap, config, &disks)?;
        } else if self.own_swap().is_none() {
            self.prepare(config, &disks)?;
        }
        Ok(Some(disks))
    }

    fn donor(&self) -> Result<(Vmid, Config), Halt> {
        let (context, errand) = (&self.context, &self.order.errand);
        let gone = || {
            Halt::failed(
                Reason::TaskFailed,
                format!(
                    "VM {}, which held its new disks, is not on {}",
                    errand.donor_vmid, context.node.name
                ),
                "apply again, or `drover replace` it",
            )
        };
        let vmid = Vmid::try_from(errand.donor_vmid).map_err(|_| gone())?;
        let ours = |config: &Config| {
            Marker::find(&config.description, &context.ca, vmid)
                .is_some_and(|mark| mark.uid == errand.donor_uid)
        };
        Ok((vmid, context.node.config(vmid)?.filter(ours).ok_or_else(gone)?))
    }

    fn prepare(&self, config: &Config, disks: &Disks) -> Result<pb::Swap, Halt> {
        let (going, staying): (Vec<&Disk>, Vec<&Disk>) = (disks.all.iter())
            .partition(|it| it.named.goes_in_a_replace() && config.get(&it.named.key).is_some());
        self.check_erasable(going.iter().copied())?;
        let old_ids: BTreeMap<String, String> =
            going.iter().map(|it| (it.named.key.clone(), it.named.id.clone())).collect();
        let (keys, donor) = (Vec::from_iter(old_ids.keys().cloned()), self.donor()?.1);
        let swap = swap::prepare(self.order.vmid, config, &donor, &keys, &self.order.settings);
        Ok(pb::Swap {
            donor_uid: self.order.errand.donor_uid.clone(),
            old_ids,
            staying_ids: staying.iter().map(|disk| disk.named.id.clone()).collect(),
            ..swap.map_err(Halt::invalid)?
        })
    }

    /// By the donor's config key. Where a storage knows a volume only by name, a move changes that.
    async fn donor_stamps(&self) -> Result<BTreeMap<String, pb::Stamp>, Halt> {
        let (donor, config) = self.donor()?;
        let look = self.context.stamps_of(donor, &config, Instant::now());
        let stamps = self.unless_superseded(look).await?.map_err(Halt::storage_away)?;
        let stamped = |disk: Drive| {
            let stamp =
                stamps.get(disk.file()).filter(|it| **it != stamps::by_name(disk.file()))?;
            Some((disk.key, stamp.clone()))
        };
        Ok(swap::disks(&config).filter_map(stamped).collect())
    }

    pub(super) async fn inspect_swap(&mut self, step: Step, config: &Config) -> Result<Need, Halt> {
        let Some(disks) = self.check_swap(config).await? else { return Ok(Need::Nothing) };
        if self.context.node.is_running(self.order.vmid) {
            return Err(Halt::Setback(pb::Failure::new(
                Reason::TaskFailed,
                "someone started it while its disks were being exchanged",
                "`drover retry`",
            )));
        }
        if step == Step::DeleteSnapshots {
            let deletion = |pb::Snapshot { name, .. }| {
                let call = Call::delete_snapshot(self.order.vmid, &name);
                Action::on(config, call, format!("deleting snapshot {name}")).part(&name).into()
            };
            return Ok(config.snapshot_list().pop().map_or(Need::Nothing, deletion));
        }
        if step == Step::Restore {
            let swap = self.swap_to_undo().cloned();
            return swap.map_or(Ok(Need::Nothing), |it| self.inspect_restore(&it, config, &disks));
        }
        let (swap, disks) = match self.own_swap() {
            Some(swap) => (swap.clone(), disks),
            None => {
                let new_stamps = self.donor_stamps().await?;
                let swap = pb::Swap { new_stamps, ..self.prepare(config, &disks)? };
                self.entry.report.swap = Some(swap.clone());
                (swap, self.disks(config).await?)
            }
        };
        let set = Call::set(self.order.vmid, &config.digest);
        Ok(match step {
            Step::Detach => {
                let attached = disks.on_side(Side::Old).filter(|disk| disk.owned.is_attached());
                let keys = Vec::from_iter(attached.map(|disk| disk.named.key.clone()));
                if keys.is_empty() {
                    return Ok(Need::Nothing);
                }
                let call = self.with_ledger(set.deleting(&keys), config, &disks);
                Action::on(config, call, "detaching its old disks").into()
            }
            Step::Move => {
                let new = swap::disks_in(&swap.new);
                let is_new = |it: &Drive| {
                    disks.find(it.file()).is_some_and(|it| it.named.side() == Side::New)
                };
                let mut taken = new.iter().filter_map(|disk| config.drive(&disk.key));
                if let Some(other) = taken.find(|it| !is_new(it)) {
                    return Err(in_the_way(&other.key, "its new disk"));
                }
                match new.iter().find(|disk| config.get(&disk.key).is_none()) {
                    Some(disk) => self.inspect_move(&swap, disk, config).await?,
                    None => Need::Nothing,
                }
            }
            _ => {
                let disks: Vec<String> =
                    swap::disks_in(&swap.new).into_iter().map(|disk| disk.key).collect();
                let hardware =
                    swap.new.clone().into_iter().filter(|(key, _)| !disks.contains(key)).collect();
                let Some(call) = with_lines(set, swap::still_to_set(config, &hardware)) else {
                    self.entry.report.swap = Some(pb::Swap { installed: true, ..swap });
                    self.entry.report.system_disks = disks;
                    return Ok(Need::Nothing);
                };
                Action::on(config, call, "fitting its hardware to the new disks").into()
            }
        })
    }

    /// A new disk that is named for the VM already, as when its move was cut short and the journal lost.
    async fn find_arrived(&self, swap: &pb::Swap, disk: &Drive) -> Result<Option<String>, Halt> {
        let Some((stamp, storage)) = swap.new_stamps.get(&disk.key).zip(disk.storage()) else {
            return Ok(None);
        };
        if self.donor_stamps().await?.contains_key(&disk.key) {
            return Ok(None);
        }
        let volumes = self.volumes(self.order.vmid, &[storage.to_owned()], Instant::now()).await?;
        let stamps = self.context.stamps(storage, volumes.into_iter().collect(), Instant::now());
        let mut stamps = stamps.await.map_err(Halt::storage_away)?.into_iter();
        Ok(stamps.find(|(_, its)| its.matches(stamp)).map(|(volume, _)| volume))
    }

    async fn inspect_move(
        &mut self,
        swap: &pb::Swap,
        disk: &Drive,
        config: &Config,
    ) -> Result<Need, Halt> {
        let (donor, held) = self.donor()?;
        if let Some(obstacle) = self.obstacle(donor, &held, true) {
            return Ok(obstacle);
        }
        if let Some(volume) = self.find_arrived(swap, disk).await? {
            let call = attach(self.order.vmid, config, disk, &volume);
            let detail = format!("attaching its new {}", disk.key);
            return Ok(Action::on(config, call, detail).part(&disk.key).into());
        }
        if !swap::disks(&held)
            .any(|held| held.key == disk.key && same_volume(held.file(), disk.file()))
        {
            let hint = "`drover replace` it, or apply the old file to go back";
            return Err(Halt::failed(
                Reason::TaskFailed,
                format!("its new disk {} is no longer in VM {donor}", disk.file()),
                hint,
            ));
        }
        if let Some(swap) =
            self.entry.report.swap.as_mut().filter(|swap| !swap.moved.contains(&disk.key))
        {
            swap.moved.push(disk.key.clone());
        }
        let storage = disk.storage().map(str::to_owned);
        let footprint = Footprint {
            storages: Vec::from_iter(storage.clone()),
            keys: vec![disk.key.clone()],
            ..Footprint::default()
        };
        let action = Action::new(
            Call::move_disk(donor, &disk.key, self.order.vmid, &config.digest),
            format!("attaching its new {}", disk.key),
            storage,
        );
        Ok(Action { footprint, ..action }.part(&disk.key).into())
    }

    /// `qm disk move` renames the volume first and has no rollback, so one that was cut short is carried through.
    pub(super) async fn finish_move(
        &mut self,
        open: &OpenStep,
        config: &Config,
    ) -> Result<(), Halt> {
        let new = self.open_swap().map(|swap| swap::disks_in(&swap.new)).unwrap_or_default();
        let Some(disk) = new.into_iter().find(|disk| {
            open.footprint.keys.contains(&disk.key) && config.get(&disk.key).is_none()
        }) else {
            return Ok(());
        };
        if let Some(pending) = config.with_pending().get(&disk.key) {
            return self
                .undo(&Call::set(open.vmid, &config.digest).option(&disk.key, pending))
                .await;
        }
        let [renamed] = &self.strays(open, config).await?[..] else { return Ok(()) };
        self.undo(&attach(open.vmid, config, &disk, renamed)).await
    }
}

/// Attaches `renamed` as the donor had `disk`.
fn attach(vmid: Vmid, config: &Config, disk: &Drive, renamed: &str) -> Call {
    let mut props = disk.props.clone();
    // A folder's listing does not say which base a linked clone is of, but its id must.
    let name = renamed.split_once(':').map_or("", |(_, name)| name);
    props.head = Some(match disk.file().split('/').collect::<Vec<_>>()[..] {
        [folder, base, _, _] => format!("{folder}/{base}/{name}"),
        _ => renamed.to_owned(),
    });
    Call::set(vmid, &config.digest).option(&disk.key, props)
}

pub(super) fn in_the_way(key: &str, of: &str) -> Halt {
    let message = format!("the disk at {key} is not drover's to erase, and is in the way of {of}");
    Halt::failed(
        Reason::NotOurs,
        message,
        "move it to another slot or detach it, then `drover retry`",
    )
}

pub(super) fn with_lines(
    call: Call,
    (set, delete): (Vec<(String, String)>, Vec<String>),
) -> Option<Call> {
    let needed = !set.is_empty() || !delete.is_empty();
    needed.then(|| {
        set.iter().fold(call, |call, (key, line)| call.option(key, line)).deleting(&delete)
    })
}
