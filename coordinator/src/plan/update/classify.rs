//! What each changed key takes on an existing VM: a live change, a restart, or only a new record.

use std::collections::BTreeSet;

use drover_proto::pb::action::Kind;
use drover_proto::tuning::{self, DRIVE, NIC, PCI, Takes, Tuning};
use drover_proto::vm_settings::{Effect, Key, Plain};
use drover_proto::{Size, firewall, hotplug, pb};

use super::change_set::ChangeSet;
use super::source_changes::DiskAction;
use crate::plan::cluster::boot_disk;
use crate::plan::diff::{ConfigChange, ExistingVm, Field};
use crate::plan::guest_spec::ip_config;
use crate::plan::model::target_of;
use crate::plan::placement::disk_of_option;

pub struct ChangeClassifier<'a> {
    pub existing: &'a ExistingVm<'a>,
    /// The node that the VM is on.
    pub host: &'a str,
    pub old: &'a pb::Settings,
    pub new: &'a pb::Settings,
    pub disk_action: DiskAction,
}

impl ChangeClassifier<'_> {
    pub fn classify<'k>(&self, keys: &[ConfigChange<'k>], changes: &mut ChangeSet<'k>) {
        for change in keys {
            if change.field == Key::DataDisks.into() {
                self.data_disks(changes);
                continue;
            }
            let takes = self.takes(*change, changes);
            let [old, new] = [change.old, change.new].map(Option::unwrap_or_default);
            match change.field {
                // Only `start: false` is recorded.
                Field::Key(Key::Start) if new.is_empty() => {
                    changes.add(Key::Start, old, "true", takes)
                }
                Field::Key(Key::Start) => changes.add(Key::Start, "true", new, takes),
                field => changes.add(field, old, new, takes),
            }
        }
        let has_channel = self.has(|guest| guest.guest_agent);
        if self.new.guest_agent && !self.old.guest_agent && !has_channel {
            changes.add("guest agent channel", "off", "on", self.live_if(false));
        }
    }

    /// A VM that is not running needs no restart: it picks up any change when it starts.
    fn live_if(&self, live: bool) -> Kind {
        if live || !self.existing.is_running() { Kind::Change } else { Kind::Restart }
    }

    fn can_plug(&self, config_key: &str) -> bool {
        self.has(|guest| hotplug::can_plug(config_key, &guest.hotplug))
    }

    fn has(&self, holds: impl Fn(&pb::Guest) -> bool) -> bool {
        self.existing.guest.is_some_and(holds)
    }

    /// The effect in the table of settings, except where this VM or this value takes less.
    fn takes<'k>(&self, change: ConfigChange<'k>, changes: &mut ChangeSet<'k>) -> Kind {
        let Some(key) = change.field.key() else { return Kind::Amend };
        let (record, old, new) = (self.existing.record, self.old, self.new);
        match (key, change.new) {
            (Key::Tags, _) => {
                let stays = |tag: &&String| new.tags.iter().any(|it| it.eq_ignore_ascii_case(tag));
                changes.remove.tags.extend(old.tags.iter().filter(|tag| !stays(tag)).cloned());
                Kind::Change
            }
            (Key::Firewall, wanted) => {
                if change.field == key.into() && wanted.is_none() {
                    changes.remove.firewall = true;
                    let note =
                        "its firewall is turned off, unless it was on before drover wrote to it";
                    changes.notes.push(note.into());
                }
                if let (Field::Part(_, name), None) = (change.field, wanted)
                    && firewall::OPTIONS.contains(&name)
                {
                    changes.remove.firewall_options.push(name.to_owned());
                }
                Kind::Change
            }
            (Key::Replicate, wanted) => {
                changes.remove.replication = wanted.is_none();
                Kind::Change
            }
            (Key::Ha, wanted) if change.field == Field::Part(key, "rules") => {
                changes.remove.ha_rules = wanted.is_none();
                Kind::Change
            }
            (Key::Node, Some(node)) if node != self.host => Kind::Move,
            (Key::Node | Key::Nodes | Key::Spread | Key::ApartFrom, _) if new.ha_rules => {
                Kind::Change
            }
            (Key::Ha, wanted) if change.field == key.into() => {
                changes.remove.ha = wanted.is_none();
                Kind::Change
            }
            (Key::Pci, _) => self.pci(changes),
            (Key::Start, _) if record.held_running.is_some() => Kind::Amend,
            (Key::Start, Some(_)) if self.existing.is_running() => {
                changes.stop = true;
                Kind::Restart
            }
            // `drift` decides whether it has to be started.
            (Key::Start, _) | (_, None) => Kind::Amend,
            (Key::Plain(Plain::Cores), _) => {
                self.live_if(self.has(|guest| Some(guest.cores) == new.cores))
            }
            (Key::Plain(Plain::Sockets), _) => {
                self.live_if(self.has(|g| Some(g.sockets.max(1)) == new.sockets))
            }
            (Key::Memory, _) => {
                let has_it = self.has(|guest| Some(guest.memory_mib) == new.memory_mib);
                self.live_if(has_it || self.can_plug("memory"))
            }
            (Key::Disk, _) => self.boot_disk(changes),
            (Key::Networks, _) => self.networks(),
            (Key::Ip, Some(ips)) => {
                let held = |ip: &str| record.recipe.addresses().any(|held| held == ip);
                if ips.split(", ").all(held) { Kind::Amend } else { self.networks() }
            }
            (Key::Mac, Some(macs)) => {
                let has_all = |guest: &pb::Guest| {
                    macs.split(", ")
                        .enumerate()
                        .all(|(nic, mac)| guest.macs.get(nic).is_some_and(|held| held == mac))
                };
                self.live_if(self.has(has_all))
            }
            (Key::DiskOptions, Some(_)) if let Field::Part(_, name) = change.field => {
                self.live_if(tuning::find(DRIVE, name).is_some_and(|it| it.takes == Takes::Live))
            }
            (Key::Vmid, Some(vmid)) if vmid == record.vmid.to_string() => Kind::Amend,
            (Key::Node, _) => Kind::Amend,
            _ if let Field::Part(Key::Options, option) = change.field => {
                self.option(option, change.old, changes)
            }
            // The same value has only moved out of `options`.
            (Key::Plain(plain), _)
                if plain.get(new).map(|it| it.for_qm()).as_ref() == old.options.get(key.name()) =>
            {
                Kind::Change
            }
            (_, Some(wanted)) => match key.setting().effect {
                Effect::None | Effect::Amend => Kind::Amend,
                Effect::Live => Kind::Change,
                Effect::Restart => self.live_if(false),
                Effect::Replace => Kind::Replace,
                Effect::Refused => self.refuse_change(key, wanted, changes),
            },
        }
    }

    fn recreate_hint(&self) -> String {
        let target = target_of(self.existing.record);
        format!("run `drover destroy {target}` and apply again, which erases its disks")
    }

    fn refuse_change(&self, key: Key, wanted: &str, changes: &mut ChangeSet) -> Kind {
        let record = self.existing.record;
        let has =
            if key == Key::Vmid { record.vmid.to_string() } else { record.cluster.to_string() };
        let message = format!(
            "`{key}` of {} is {wanted}, but the VM has {has}, which cannot change",
            record.name
        );
        let hint = format!("restore the old value, or {}", self.recreate_hint());
        changes.refuse(key, pb::Reason::NotSupported, message, &hint);
        Kind::Amend
    }

    fn option<'k>(&self, option: &'k str, old: Option<&str>, changes: &mut ChangeSet<'k>) -> Kind {
        if old.is_some_and(|old| disk_of_option(option, old).is_some()) {
            let message = format!(
                "option `{option}` has made a disk for {}, which a new value would not change",
                self.existing.record.name
            );
            let hint = "take the option out and change the disk in Proxmox; `data_disks` can grow";
            changes.refuse(
                Field::Part(Key::Options, option),
                pb::Reason::NotSupported,
                message,
                hint,
            );
        }
        self.live_if(hotplug::applies_at_once(option))
    }

    fn pci(&self, changes: &mut ChangeSet) -> Kind {
        let (mut staying, mut retuned) = (Vec::from_iter(&self.new.pci), false);
        for device in &self.old.pci {
            match staying
                .iter()
                .position(|other| (&other.mapping, &other.mdev) == (&device.mapping, &device.mdev))
            {
                Some(position) => {
                    retuned |=
                        retune(PCI, &device.options, &staying.remove(position).options).is_some()
                }
                None => changes.remove.pci_mappings.push(device.mapping.clone()),
            }
        }
        let retyped = staying.iter().find(|it| changes.remove.pci_mappings.contains(&it.mapping));
        if let Some(device) = retyped {
            let message = format!(
                "the `mdev` of device {} cannot be changed on {}",
                device.mapping, self.existing.record.name
            );
            let hint = "apply once without the device, then add it again";
            changes.refuse(Key::Pci, pb::Reason::NotSupported, message, hint);
        }
        let reordered = staying.is_empty() && changes.remove.pci_mappings.is_empty();
        if reordered && !retuned { Kind::Amend } else { self.live_if(false) }
    }

    fn refuse_shrink(&self, key: Key, what: &str, has: u64, to: u64, changes: &mut ChangeSet) {
        let (name, has, wanted) = (&self.existing.record.name, Size(has).exact(), Size(to).exact());
        let message = format!("{what} of {name} has {has}, and cannot shrink to {wanted}");
        let hint = format!("use {has} or more, or {}", self.recreate_hint());
        changes.refuse(key, pb::Reason::InvalidConfiguration, message, &hint);
    }

    fn boot_disk(&self, changes: &mut ChangeSet) -> Kind {
        let wanted = self.new.disk_bytes.unwrap_or_default();
        let disk = self.existing.guest.and_then(boot_disk);
        match disk {
            // It gets other system disks, whatever size the current ones are.
            _ if self.disk_action != DiskAction::Keep => {}
            Some(disk) if wanted < disk.bytes => {
                self.refuse_shrink(Key::Disk, "the boot disk", disk.bytes, wanted, changes);
            }
            Some(disk) => changes.growth.push((disk.storage.clone(), wanted - disk.bytes)),
            None if self.existing.guest.is_some() => {
                let message = format!("{} has no boot disk to resize", self.existing.record.name);
                let hint = "leave `disk` out; `data_disks` adds empty disks";
                changes.refuse(Key::Disk, pb::Reason::InvalidConfiguration, message, hint);
            }
            None => {}
        }
        Kind::Change
    }

    /// Data disks are on the boot disk's bus.
    fn plugs_disks(&self) -> bool {
        let boot_disk = self.existing.guest.map(|guest| guest.boot_disk.as_str());
        self.can_plug(boot_disk.filter(|key| !key.is_empty()).unwrap_or("scsi"))
    }

    fn is_at_its_slot(&self, disk: &pb::DataDisk) -> bool {
        let is_there = |it: &pb::OwnedVolume| it.name == disk.name && it.key == disk.slot;
        self.has(|guest| guest.holdings.iter().flat_map(|it| &it.volumes).any(is_there))
    }

    fn data_disks(&self, changes: &mut ChangeSet) {
        let describe = |disk: &pb::DataDisk| {
            let keep = if disk.keep { ", keep" } else { "" };
            format!("{} on {}{keep}", Size(disk.bytes).exact(), disk.storage)
        };
        let field = |disk: &pb::DataDisk| Field::Part(Key::DataDisks, &disk.name).to_string();
        let fields_before = changes.fields.len();
        for (disk, written) in self.new.data_disks.iter().zip(&self.existing.vm.spec.data_disks) {
            let Some(old) = self.old.data_disks.iter().find(|old| old.name == disk.name) else {
                changes.add(field(disk), "", &describe(disk), self.live_if(self.plugs_disks()));
                changes.growth.push((disk.storage.clone(), disk.bytes));
                continue;
            };
            let stays = disk.keep || self.disk_action != DiskAction::Replace;
            if let Some(wanted) = written.storage.as_ref().filter(|id| id.as_str() != disk.storage)
            {
                let message = format!(
                    "data disk {} of {} is on {}, and the file names {}",
                    disk.name, self.existing.record.name, disk.storage, wanted.value
                );
                let hint =
                    "set `on_storage_change: move` to have it moved, or restore the old value";
                changes.refuse(Key::DataDisks, pb::Reason::NotSupported, message, hint);
            }
            // A resize that failed left the disk as it was, so the file may go back to the old size.
            if disk.bytes < old.bytes && stays && !self.existing.is_stuck() {
                let what = format!("data disk {}", disk.name);
                self.refuse_shrink(Key::DataDisks, &what, old.bytes, disk.bytes, changes);
            }
            if old.keep && !disk.keep {
                changes.risks_kept_data = true;
                changes.notes.push(format!("data disk {} is no longer marked `keep`", disk.name));
            }
            if disk.slot != old.slot && !disk.slot.is_empty() && !self.is_at_its_slot(disk) {
                let message = format!(
                    "data disk {} of {} is not at {}, and cannot change its slot",
                    disk.name, self.existing.record.name, disk.slot
                );
                changes.refuse(
                    Key::DataDisks,
                    pb::Reason::NotSupported,
                    message,
                    "restore the old value, or leave `slot` out",
                );
            }
            if old.options != disk.options {
                let takes = retune(DRIVE, &old.options, &disk.options)
                    .map_or(Kind::Amend, |live| self.live_if(live));
                changes.add(format!("{}.options", field(disk)), &old.options, &disk.options, takes);
            }
            if (old.bytes, &old.storage, old.keep) != (disk.bytes, &disk.storage, disk.keep) {
                let takes = match old.bytes == disk.bytes {
                    _ if old.storage != disk.storage && self.disk_action == DiskAction::Keep => {
                        Kind::Move
                    }
                    true => Kind::Amend,
                    false => Kind::Change,
                };
                changes.add(field(disk), &describe(old), &describe(disk), takes);
                changes.growth.push((disk.storage.clone(), disk.bytes.saturating_sub(old.bytes)));
            }
        }
        let stays =
            |old: &&pb::DataDisk| self.new.data_disks.iter().any(|new| new.name == old.name);
        for old in self.old.data_disks.iter().filter(|old| !stays(old)) {
            changes.add(field(old), &describe(old), "", Kind::Delete);
            changes.restart |= self.live_if(self.plugs_disks()) == Kind::Restart;
            changes.remove.disks.push(old.name.clone());
            changes.risks_kept_data |= old.keep;
        }
        if changes.fields.len() == fields_before {
            changes.add(Key::DataDisks, "as written before", "the same disks", Kind::Amend);
        }
    }

    fn networks(&self) -> Kind {
        let resolver = |settings: &pb::Settings| {
            let init = settings.cloud_init.clone().unwrap_or_default();
            (init.nameservers, init.search)
        };
        let new = self.new.nics.as_ref().map_or(&[][..], |nics| &nics.list);
        let same_resolver = resolver(self.old) == resolver(self.new);
        let Some(old) = self.old.nics.as_ref().filter(|it| !it.implied).map(|it| &it.list) else {
            // Of NICs that were not managed, only the bridges and addresses are known.
            let wanted = new.iter().flat_map(|nic| nic.ipv4.iter().chain(&nic.ipv6));
            let wanted: BTreeSet<_> = wanted.filter_map(|ip| ip.split('/').next()).collect();
            return self.live_if(self.has(|guest| {
                same_resolver
                    && guest.addresses.iter().map(String::as_str).collect::<BTreeSet<_>>() == wanted
                    && (guest.bridges.len() == new.len() || self.can_plug("net"))
                    && new.iter().all(|nic| {
                        nic.mtu.is_none()
                            && nic.mode4.is_none()
                            && nic.mode6.is_none()
                            && retune(NIC, "", &nic.options) != Some(false)
                    })
            }));
        };

        let bare = |nic: &pb::Nic| pb::Nic { options: String::new(), ..nic.clone() };
        let is_same = |(old, new): (&pb::Nic, &pb::Nic)| {
            bare(old) == bare(new) && retune(NIC, &old.options, &new.options).is_none()
        };
        if same_resolver && old.len() == new.len() && old.iter().zip(new).all(is_same) {
            return Kind::Amend;
        }
        let rewired = old.iter().zip(new).all(|(old, new)| {
            ip_config(old) == ip_config(new)
                && (new.mtu.is_none() || old.mtu == new.mtu)
                && retune(NIC, &old.options, &new.options) != Some(false)
        });
        let added_by_dhcp = new.iter().skip(old.len()).flat_map(ip_config).all(|it| it.is_none());
        let plugged = old.len() == new.len() || (self.can_plug("net") && added_by_dhcp);
        self.live_if(same_resolver && rewired && plugged)
    }
}

/// Whether a running VM takes all the options that are new or have changed. Unset if there are none,
/// as one that the file no longer names stays.
fn retune(table: &'static [Tuning], old: &str, new: &str) -> Option<bool> {
    let changed = tuning::read(table, new)
        .filter(|(it, value)| tuning::value_in(old, it.name) != Some(value));
    changed.map(|(option, _)| option.takes == Takes::Live).reduce(|all, live| all && live)
}
