//! What each changed key takes on a VM that exists.

use std::collections::BTreeSet;

use drover_proto::pb::action::Kind;
use drover_proto::{Size, pb};

use super::asked::Change;
use super::diff::Kept;
use super::site;
use super::view::{boot_disk, target_of};

/// Options that Proxmox applies to a running VM at once, whatever its `hotplug` says.
#[rustfmt::skip]
const IMMEDIATE: [&str; 11] = [
    "balloon", "citype", "cpulimit", "cpuunits", "hookscript", "migrate_downtime", "migrate_speed",
    "protection", "shares", "startup", "vmstatestorage",
];

/// Something that cannot be done to a VM that exists.
pub struct Refusal {
    pub key: String,
    pub message: String,
    pub hint: String,
    pub reason: pb::Reason,
}

/// All that the fields of one VM add up to.
#[derive(Default)]
pub struct Tally {
    pub fields: Vec<pb::FieldChange>,
    pub remove: pb::Removals,
    /// The running guest has to be shut down.
    pub restart: bool,
    /// It stays down afterwards.
    pub stop: bool,
    /// A `keep` disk is erased, or loses its `keep`.
    pub risks_data: bool,
    pub notes: Vec<String>,
    /// Bytes that disks gain, by storage.
    pub growth: Vec<(String, u64)>,
    pub refusals: Vec<Refusal>,
}

impl Tally {
    pub fn add(&mut self, field: &str, old: &str, new: &str, takes: Kind) {
        self.restart |= takes == Kind::Restart;
        let (field, old, new) = (field.to_owned(), shown(old), shown(new));
        self.fields.push(pb::FieldChange { field, old, new, takes: takes.into(), drift: false });
    }

    /// The VM itself has to change, not only its record.
    pub fn reaches_vm(&self) -> bool {
        self.fields.iter().any(|field| field.takes() != Kind::Amend)
    }

    fn refuse(&mut self, key: &str, reason: pb::Reason, message: String, hint: String) {
        self.refusals.push(Refusal { key: key.to_owned(), message, hint, reason });
    }
}

/// One line of bounded length.
pub fn shown(text: &str) -> String {
    const MOST: usize = 200;
    let line = text.chars().take(MOST).collect::<String>().replace('\n', "\\n");
    if text.chars().nth(MOST).is_some() { line + "..." } else { line }
}

pub struct Judge<'a> {
    pub kept: &'a Kept<'a>,
    /// The node it is on.
    pub home: &'a str,
    pub old: &'a pb::Settings,
    pub new: &'a pb::Settings,
    /// It gets new system disks, and new data disks but for those marked `keep`.
    pub replacing: bool,
    /// It gets back the disks it had, whatever size the ones it has now are.
    pub reverting: bool,
}

impl Judge<'_> {
    pub fn tally(&self, changes: &[Change], tally: &mut Tally) {
        for change in changes {
            if change.key == "data_disks" {
                self.data_disks(tally);
                continue;
            }
            let takes = self.takes(*change, tally);
            let [old, new] = [change.old, change.new].map(Option::unwrap_or_default);
            match change.key {
                "start" if change.new.is_some() => tally.add("start", "true", "false", takes),
                "start" => tally.add("start", "false", "true", takes),
                key => tally.add(key, old, new, takes),
            }
        }
        let has_channel = self.kept.guest.is_some_and(|guest| guest.guest_agent);
        if self.new.guest_agent && !self.old.guest_agent && !has_channel {
            tally.add("guest agent channel", "off", "on", self.live_if(false));
        }
    }

    /// Whatever is changed on a VM that is not running, it starts with.
    fn live_if(&self, live: bool) -> Kind {
        if live || !self.kept.is_running() { Kind::Change } else { Kind::Restart }
    }

    fn hotplugs(&self, what: &str) -> bool {
        self.kept.guest.is_some_and(|guest| guest.hotplug.iter().any(|kind| kind == what))
    }

    fn has(&self, holds: impl Fn(&pb::Guest) -> bool) -> bool {
        self.kept.guest.is_some_and(holds)
    }

    fn takes(&self, change: Change, tally: &mut Tally) -> Kind {
        let (record, old, new) = (self.kept.record, self.old, self.new);
        match (change.key, change.new) {
            ("tags", _) => {
                let stays = |tag: &&String| new.tags.iter().any(|it| it.eq_ignore_ascii_case(tag));
                tally.remove.tags.extend(old.tags.iter().filter(|tag| !stays(tag)).cloned());
                Kind::Change
            }
            ("ha", wanted) => {
                tally.remove.ha = wanted.is_none();
                Kind::Change
            }
            ("pci", _) => self.pci(tally),
            ("start", _) if record.held_running.is_some() => Kind::Amend,
            ("start", Some(_)) if self.kept.is_running() => {
                tally.stop = true;
                Kind::Restart
            }
            // Whether it has to be started is drift's to say.
            ("start", _) | (_, None) => Kind::Amend,
            ("description" | "onboot" | "pool", _) => Kind::Change,
            ("cores", _) => self.live_if(self.has(|guest| Some(guest.cores) == new.cores)),
            ("sockets", _) => self.live_if(self.has(|g| Some(g.sockets.max(1)) == new.sockets)),
            ("memory", _) => {
                let has_it = self.has(|guest| Some(guest.memory_mib) == new.memory_mib);
                self.live_if(has_it || self.hotplugs("memory"))
            }
            ("cpu" | "bios" | "machine", _) => self.live_if(false),
            ("disk", _) => self.boot_disk(tally),
            ("networks", _) => self.networks(),
            ("ip", Some(ips)) => {
                let held = |ip: &str| record.recipe.addresses().any(|held| held == ip);
                if ips.split(", ").all(held) { Kind::Amend } else { self.networks() }
            }
            ("mac", Some(mac)) => {
                let first = |guest: &pb::Guest| guest.macs.first().cloned().unwrap_or_default();
                self.live_if(self.has(|guest| first(guest).eq_ignore_ascii_case(mac)))
            }
            ("vmid", Some(vmid)) if vmid == record.vmid.to_string() => Kind::Amend,
            ("node", Some(node)) if node == self.home => Kind::Amend,
            ("vmid" | "node" | "cluster", Some(wanted)) => {
                self.immovable(change.key, wanted, tally)
            }
            (key, _) if key.starts_with("disk_options.") => self.live_if(false),
            (key, _) => match key.strip_prefix("options.") {
                Some(option) => self.option(option, change, tally),
                None => Kind::Amend,
            },
        }
    }

    fn start_over(&self) -> String {
        let target = target_of(self.kept.record);
        format!("run `drover destroy {target}` and apply again, which erases its disks")
    }

    fn immovable(&self, key: &str, wanted: &str, tally: &mut Tally) -> Kind {
        let record = self.kept.record;
        let (has, way) = match key {
            "vmid" => (record.vmid.to_string(), "restore the old value".to_owned()),
            "node" => (
                self.home.to_owned(),
                format!("migrate it first with `qm migrate {} {wanted}`", record.vmid),
            ),
            _ => (record.cluster.to_string(), "restore the old value".to_owned()),
        };
        let message = format!(
            "`{key}` of {} is {wanted}, but the VM has {has}, and drover moves no VM",
            record.name
        );
        let hint = format!("{way}, or {}", self.start_over());
        tally.refuse(key, pb::Reason::NotSupported, message, hint);
        Kind::Amend
    }

    fn option(&self, option: &str, change: Change, tally: &mut Tally) -> Kind {
        if change.old.is_some_and(|old| site::new_disk(option, old).is_some()) {
            let message = format!(
                "option `{option}` has made a disk for {}, which a new value would not change",
                self.kept.record.name
            );
            let hint = "take the option out and change the disk in Proxmox; `data_disks` can grow";
            tally.refuse(change.key, pb::Reason::NotSupported, message, hint.to_owned());
        }
        self.live_if(IMMEDIATE.contains(&option))
    }

    fn pci(&self, tally: &mut Tally) -> Kind {
        let mut staying: Vec<_> = self.new.pci.iter().collect();
        for device in &self.old.pci {
            match staying.iter().position(|other| *other == device) {
                Some(position) => drop(staying.remove(position)),
                None => tally.remove.pci_mappings.push(device.mapping.clone()),
            }
        }
        let retyped = staying.iter().find(|it| tally.remove.pci_mappings.contains(&it.mapping));
        if let Some(device) = retyped {
            let message = format!(
                "the `mdev` of device {} cannot be changed on {}",
                device.mapping, self.kept.record.name
            );
            let hint = "apply once without the device, then add it again".to_owned();
            tally.refuse("pci", pb::Reason::NotSupported, message, hint);
        }
        let reordered = staying.is_empty() && tally.remove.pci_mappings.is_empty();
        if reordered { Kind::Amend } else { self.live_if(false) }
    }

    fn refuse_shrink(&self, key: &str, what: &str, has: u64, wanted: u64, tally: &mut Tally) {
        let (name, has, wanted) = (&self.kept.record.name, Size(has).exact(), Size(wanted).exact());
        let message = format!("{what} of {name} has {has}, and cannot shrink to {wanted}");
        let hint = format!("use {has} or more, or {}", self.start_over());
        tally.refuse(key, pb::Reason::InvalidConfiguration, message, hint);
    }

    fn boot_disk(&self, tally: &mut Tally) -> Kind {
        let wanted = self.new.disk_bytes.unwrap_or_default();
        let disk = self.kept.guest.and_then(boot_disk);
        match disk {
            _ if self.replacing || self.reverting => {}
            Some(disk) if wanted < disk.bytes => {
                self.refuse_shrink("disk", "the boot disk", disk.bytes, wanted, tally);
            }
            Some(disk) => tally.growth.push((disk.storage.clone(), wanted - disk.bytes)),
            None if self.kept.guest.is_some() => {
                let message = format!("{} has no boot disk to resize", self.kept.record.name);
                let hint = "leave `disk` out; `data_disks` adds empty disks".to_owned();
                tally.refuse("disk", pb::Reason::InvalidConfiguration, message, hint);
            }
            None => {}
        }
        Kind::Change
    }

    /// Data disks are on the boot disk's bus, and IDE and SATA take none while the VM runs.
    fn plugs_disks(&self) -> bool {
        let fixed =
            |guest: &pb::Guest| ["ide", "sata"].iter().any(|b| guest.boot_disk.starts_with(b));
        self.hotplugs("disk") && !self.has(fixed)
    }

    fn data_disks(&self, tally: &mut Tally) {
        let describe = |disk: &pb::DataDisk| {
            let keep = if disk.keep { ", keep" } else { "" };
            format!("{} on {}{keep}", Size(disk.bytes).exact(), disk.storage)
        };
        let field = |disk: &pb::DataDisk| format!("data_disks.{}", disk.name);
        let fields_before = tally.fields.len();
        for (disk, asked) in self.new.data_disks.iter().zip(&self.kept.vm.spec.data_disks) {
            let Some(old) = self.old.data_disks.iter().find(|old| old.name == disk.name) else {
                tally.add(&field(disk), "", &describe(disk), self.live_if(self.plugs_disks()));
                tally.growth.push((disk.storage.clone(), disk.bytes));
                continue;
            };
            let stays = disk.keep || !self.replacing;
            if let Some(wanted) = asked.storage.as_ref().filter(|id| id.as_str() != disk.storage) {
                let message = format!(
                    "data disk {} of {} is on {}, and drover moves no disk to {}",
                    disk.name, self.kept.record.name, disk.storage, wanted.value
                );
                let hint =
                    "leave its `storage` out and use `qm disk move`, or add a disk of another name";
                tally.refuse("data_disks", pb::Reason::NotSupported, message, hint.to_owned());
            }
            // Growth that failed left the disk as it was, so the file may go back.
            if disk.bytes < old.bytes && stays && !self.kept.is_stuck() {
                let what = format!("data disk {}", disk.name);
                self.refuse_shrink("data_disks", &what, old.bytes, disk.bytes, tally);
            }
            if old.keep && !disk.keep {
                tally.risks_data = true;
                tally.notes.push(format!("data disk {} is no longer marked `keep`", disk.name));
            }
            if old != disk {
                let takes = if old.bytes == disk.bytes { Kind::Amend } else { Kind::Change };
                tally.add(&field(disk), &describe(old), &describe(disk), takes);
                tally.growth.push((disk.storage.clone(), disk.bytes.saturating_sub(old.bytes)));
            }
        }
        let stays =
            |old: &&pb::DataDisk| self.new.data_disks.iter().any(|new| new.name == old.name);
        for old in self.old.data_disks.iter().filter(|old| !stays(old)) {
            tally.add(&field(old), &describe(old), "", Kind::Delete);
            tally.restart |= self.live_if(self.plugs_disks()) == Kind::Restart;
            tally.remove.disks.push(old.name.clone());
            tally.risks_data |= old.keep;
        }
        if tally.fields.len() == fields_before {
            tally.add("data_disks", "as written before", "the same disks", Kind::Amend);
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
                    && (guest.bridges.len() == new.len() || self.hotplugs("network"))
                    && new.iter().all(|nic| nic.mtu.is_none())
            }));
        };
        let seen_by_guest = |nic: &pb::Nic| {
            let pb::Nic { ipv4, gateway4, ipv6, gateway6, .. } = nic.clone();
            [ipv4, gateway4, ipv6, gateway6]
        };
        let rewired = old.iter().zip(new).all(|(old, new)| {
            seen_by_guest(old) == seen_by_guest(new) && (new.mtu.is_none() || old.mtu == new.mtu)
        });
        let added_by_dhcp =
            new.iter().skip(old.len()).flat_map(seen_by_guest).all(|it| it.is_none());
        let plugged = old.len() == new.len() || (self.hotplugs("network") && added_by_dhcp);
        self.live_if(same_resolver && rewired && plugged)
    }
}
