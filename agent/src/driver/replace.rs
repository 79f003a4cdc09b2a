//! New system disks under the same VMID, and the way back.
//!
//! The old disks are only detached, and stay in the VM as unused until it is ready on the new ones.
//! Disks that are kept never move. `Report.swap` holds every line that is exchanged, from before the first is.

use drover_proto::pb::Reason;
use drover_proto::pb::errand::Kind;
use drover_proto::{Vmid, pb};

use super::perform::{Action, Need};
use super::{Driver, Halt, Step};
use crate::journal::{Footprint, OpenStep};
use crate::marker::Marker;
use crate::pve::call::Call;
use crate::pve::config::Config;
use crate::pve::drive::{Drive, owner, same_volume};
use crate::pve::swap;

impl Driver {
    /// Of a replace whose old disks are still there.
    fn open_swap(&self) -> Option<&pb::Swap> {
        self.entry.report.swap.as_ref().filter(|swap| !swap.finished)
    }

    fn own_swap(&self) -> Option<&pb::Swap> {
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

    /// Whether disks are still to be exchanged, and an error if they cannot be.
    pub(super) fn check_swap(&self, config: &Config) -> Result<bool, Halt> {
        let installs = self.order.errand.kind() == Kind::Replace
            && !self.own_swap().is_some_and(|swap| swap.installed);
        if !installs && self.swap_to_undo().is_none() {
            return Ok(false);
        }
        self.refuse_if_kept(config)?;
        if config.snapshots() > 0 {
            let hint = "delete them in Proxmox, then `drover retry`";
            return Err(Halt::failed(
                Reason::Protected,
                "it has snapshots, which hold on to its disks",
                hint,
            ));
        }
        if let Some(swap) = self.swap_to_undo() {
            // Proxmox gives a freed volume's name to the next disk, so the name alone proves nothing.
            let is_there = |old: &&Drive| {
                let in_place = swap::disks(config).filter(|disk| disk.key == old.key);
                swap::unused(config)
                    .chain(in_place)
                    .any(|disk| same_volume(disk.file(), old.file()))
            };
            if let Some(lost) = swap::disks_in(&swap.old).iter().find(|old| !is_there(old)) {
                let hint = "apply the new file again to go on with its new disks";
                return Err(Halt::failed(
                    Reason::TaskFailed,
                    format!("its old disk {} is no longer in the VM", lost.file()),
                    hint,
                ));
            }
        } else if self.own_swap().is_none() {
            self.prepare(config)?;
        }
        Ok(true)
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

    fn prepare(&self, config: &Config) -> Result<pb::Swap, Halt> {
        let swap = swap::prepare(
            self.order.vmid,
            config,
            &self.donor()?.1,
            &self.entry.report.system_disks,
            &self.order.settings,
        );
        let swap = pb::Swap {
            donor_uid: self.order.errand.donor_uid.clone(),
            ..swap.map_err(Halt::invalid)?
        };
        self.refuse_if_lent(&Vec::from_iter(
            swap::disks_in(&swap.old).iter().map(|disk| disk.file().to_owned()),
        ))?;
        Ok(swap)
    }

    pub(super) fn inspect_swap(&mut self, step: Step, config: &Config) -> Result<Need, Halt> {
        if step == Step::Discard {
            return self.inspect_discard(config);
        }
        if !self.check_swap(config)? {
            return Ok(Need::Nothing);
        }
        if self.context.node.is_running(self.order.vmid) {
            return Err(Halt::Setback(pb::Failure::new(
                Reason::TaskFailed,
                "someone started it while its disks were being exchanged",
                "`drover retry`",
            )));
        }
        if step == Step::Restore {
            return self
                .swap_to_undo()
                .cloned()
                .map_or(Ok(Need::Nothing), |swap| self.inspect_restore(&swap, config));
        }
        let swap = self.own_swap().cloned().map_or_else(|| self.prepare(config), Ok)?;
        self.entry.report.swap = Some(swap.clone());
        let set = Call::set(self.order.vmid, &config.digest);
        Ok(match step {
            Step::Detach => {
                let attached: Vec<String> = swap::disks(config)
                    .filter(|disk| {
                        swap::is_old(&swap, disk.file()) && !swap.moved.contains(&disk.key)
                    })
                    .map(|disk| disk.key)
                    .collect();
                if attached.is_empty() {
                    Need::Nothing
                } else {
                    Action::on(config, set.deleting(&attached), "detaching its old disks").into()
                }
            }
            Step::Move => {
                let new = swap::disks_in(&swap.new);
                let taken = |disk: &&Drive| config.get(&disk.key).is_some();
                if let Some(disk) =
                    new.iter().filter(taken).find(|disk| !swap.moved.contains(&disk.key))
                {
                    return Err(in_the_way(&disk.key, "its new disk"));
                }
                new.iter()
                    .find(|disk| !taken(disk))
                    .map_or(Ok(Need::Nothing), |disk| self.inspect_move(disk, config))?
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

    fn inspect_move(&mut self, disk: &Drive, config: &Config) -> Result<Need, Halt> {
        let (donor, held) = self.donor()?;
        if let Some(obstacle) = self.obstacle(donor, &held, true) {
            return Ok(obstacle);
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
        let Some(mut disk) = new.into_iter().find(|disk| {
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
        // A folder's listing does not say which base a linked clone is of, but its id must.
        let (parts, name) = (
            disk.file().split('/').collect::<Vec<_>>(),
            renamed.split_once(':').map_or("", |(_, name)| name),
        );
        disk.props.head = Some(if let [folder, base, _, _] = parts[..] {
            format!("{folder}/{base}/{name}")
        } else {
            renamed.clone()
        });
        self.undo(&Call::set(open.vmid, &config.digest).option(&disk.key, &disk.props)).await
    }

    fn inspect_restore(&mut self, swap: &pb::Swap, config: &Config) -> Result<Need, Halt> {
        let (vmid, slots) = (self.order.vmid, swap::vacated(swap));
        let set = Call::set(vmid, &config.digest);
        let has_its_place = |disk: &Drive| {
            (swap.new.contains_key(&disk.key) || swap.old.contains_key(&disk.key))
                && !swap::is_old(swap, disk.file())
        };
        let newer: Vec<Drive> = swap::disks(config).filter(has_its_place).collect();
        // Only what the replace itself put there may go, and not even that once the file keeps it.
        let may_go = |disk: &Drive| {
            let remade = disk.serial().is_some() && slots.get(&disk.key) == Some(&disk.serial());
            let kept = self
                .order
                .settings
                .data_disks
                .iter()
                .any(|data| data.keep && disk.serial().as_ref() == Some(&data.name));
            owner(disk.file()) == Some(vmid)
                && !kept
                && (remade || disk.key == "efidisk0" || swap.moved.contains(&disk.key))
        };
        if let Some(disk) = newer.iter().find(|disk| !may_go(disk)) {
            return Err(in_the_way(&disk.key, "going back to its old disks"));
        }
        self.entry
            .report
            .swap
            .iter_mut()
            .for_each(|swap| (swap.installed, swap.proven) = (false, false));
        if !newer.is_empty() {
            let (keys, erases): (Vec<String>, Vec<String>) =
                newer.iter().map(|disk| (disk.key.clone(), disk.file().to_owned())).unzip();
            self.refuse_if_lent(&erases)?;
            return Ok(Action::on(
                config,
                set.deleting(&keys).option("force", 1),
                "erasing the disks it did not get ready on",
            )
            .part("erase")
            .into());
        }
        if let Some(call) = with_lines(set, swap::still_to_set(config, &swap.old)) {
            return Ok(Action::on(config, call, "putting its old disks back")
                .part("attach")
                .into());
        }
        let is_data = |disk: &Drive| {
            self.order
                .settings
                .data_disks
                .iter()
                .any(|data| disk.serial().as_ref() == Some(&data.name))
        };
        self.entry.report.system_disks = swap::disks_in(&swap.old)
            .into_iter()
            .filter(|disk| !is_data(disk))
            .map(|disk| disk.key)
            .collect();
        self.entry.report.swap = None;
        Ok(Need::Nothing)
    }

    fn inspect_discard(&mut self, config: &Config) -> Result<Need, Halt> {
        // One that is to stay off cannot be asked whether it is ready.
        let stays_off = self.own_swap().is_some() && !self.context.node.is_running(self.order.vmid);
        let Some(swap) =
            self.open_swap().filter(|swap| swap.installed && (swap.proven || stays_off))
        else {
            return Ok(Need::Nothing);
        };
        let old = swap::unused(config).filter(|disk| swap::is_old(swap, disk.file()));
        let (keys, erases): (Vec<String>, Vec<String>) =
            old.map(|disk| (disk.key.clone(), disk.file().to_owned())).unzip();
        if keys.is_empty() {
            self.entry.report.swap = Some(pb::Swap {
                donor_uid: swap.donor_uid.clone(),
                installed: true,
                finished: true,
                ..Default::default()
            });
            return Ok(Need::Nothing);
        }
        self.refuse_if_lent(&erases)?;
        Ok(Action::on(
            config,
            Call::set(self.order.vmid, &config.digest).deleting(&keys),
            "erasing its old disks",
        )
        .into())
    }
}

fn in_the_way(key: &str, of: &str) -> Halt {
    let message = format!("the disk at {key} is not drover's to erase, and is in the way of {of}");
    Halt::failed(
        Reason::NotOurs,
        message,
        "move it to another slot or detach it, then `drover retry`",
    )
}

fn with_lines(call: Call, (set, delete): (Vec<(String, String)>, Vec<String>)) -> Option<Call> {
    let needed = !set.is_empty() || !delete.is_empty();
    needed.then(|| {
        set.iter().fold(call, |call, (key, line)| call.option(key, line)).deleting(&delete)
    })
}
