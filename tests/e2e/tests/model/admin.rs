//! What an administrator does to a VM with `qm`, behind drover's back.

use std::collections::BTreeSet;

use crate::furnish::neighbour;
use crate::oracle::Maker;
use crate::scene::{Config, NODES, Print, Scene, Volume, serial, short};
use crate::step::{Chore, Disk, Slot, Storage, Switch, word};
use crate::world::{Taken, World};

/// In GiB: 4 MiB.
const NEW_DISK: &str = "0.00390625";
/// The agent may have a VM's lock for a moment, to write its notes.
const TRIES: usize = 4;

/// A disk in a config, and the volume behind it.
struct Attached {
    key: String,
    drive: String,
    volume: Volume,
}

/// One chore on one VM. Each method gives `None` if it does not apply, or Proxmox refuses.
struct Hands<'a> {
    world: &'a mut World,
    vmid: u32,
    node: String,
    /// The VM was stopped for the chore, and is started again after it.
    stopped: bool,
    erased: BTreeSet<Print>,
    /// The short id of a volume that the chore has made.
    made: Option<String>,
}

impl World {
    pub fn chore(&mut self, vm: u8, chore: &Chore) -> Taken {
        self.look()?;
        let Some(vmid) = self.oracle.scene.vmid_of(vm).filter(|vmid| self.is_still(*vmid)) else {
            return Ok(false);
        };
        let node = self.oracle.scene.configs[&vmid].node.clone();
        let could_boot = !self.oracle.scene.unbootable().contains(&vmid);
        let mut hands =
            Hands { world: self, vmid, node, stopped: false, erased: BTreeSet::new(), made: None };
        let done = hands.perform(chore).is_some();
        if hands.stopped {
            hands.qm("start", "");
        }
        let Hands { node, erased, made, .. } = hands;
        self.look_forgiving(&erased)?;
        self.stamp(Maker::Admin, |volume| made.as_ref().is_some_and(|id| volume.is(&node, id)));
        if done && matches!(chore, Chore::Restorage { .. }) {
            self.tell_copies_apart(vmid);
        }
        if could_boot && self.oracle.scene.unbootable().contains(&vmid) {
            self.unbooted.insert(vmid);
        }
        if done && matches!(chore, Chore::Migrate) {
            // The other node's agent takes the VM over, with whatever work is open.
            self.busy.insert(vmid);
            self.oracle.doubt_promises();
            if self.trouble.is_over() {
                self.await_handover(vmid)?;
            }
        }
        Ok(done)
    }

    /// A move that keeps its original has copied the fingerprint, which stays with the disk in use.
    fn tell_copies_apart(&mut self, vmid: u32) {
        let scene = self.oracle.scene.clone();
        for (index, volume) in scene.volumes.iter().enumerate().filter(|(_, it)| it.owner == vmid) {
            let holders =
                self.oracle.scene.volumes.iter().filter(|it| it.print == volume.print).count();
            let is_spare = scene.drive_of(volume).is_none_or(|(key, _)| key.starts_with("unused"));
            if let Some(print) = volume
                .print
                .filter(|it| holders > 1 && is_spare && self.oracle.records.contains_key(it))
            {
                volume.stamp(self.oracle.enrol_original(index, print));
                self.stamp(Maker::Admin, |_| false);
            }
        }
    }
}

impl Hands<'_> {
    fn perform(&mut self, chore: &Chore) -> Option<()> {
        match *chore {
            Chore::Add { slot, serial } => {
                let key = self.free(slot)?;
                let serial =
                    serial.filter(|_| is_bus(&key)).map(|name| format!(",serial={}", word(&name)));
                self.attach(&key, &format!("local-lvm:{NEW_DISK}{}", serial.unwrap_or_default()))?;
                self.made = self.config().values.get(&key).map(|drive| short(drive));
                Some(())
            }
            Chore::Detach { disk } => {
                let disk = self.find(disk).filter(|it| !it.key.starts_with("unused"))?;
                self.detach(&disk.key)
            }
            Chore::Attach { slot } => {
                let (disk, key) =
                    (self.find(Disk::Unused)?, self.free(slot).filter(|key| is_bus(key))?);
                self.attach(&key, &disk.drive)
            }
            Chore::Reslot { disk, slot } => {
                let disk = self.find(disk).filter(|it| is_bus(&it.key))?;
                let key = self.free(slot).filter(|key| is_bus(key))?;
                self.detach(&disk.key)?;
                self.attach(&key, &disk.drive.replace(",ssd=1", ""))
            }
            Chore::Erase { disk } => self.erase(&self.own(disk)?),
            Chore::Remake { disk } => self.remake(&self.own(disk)?),
            Chore::Restorage { disk, drop } => {
                let disk = self.own(disk)?;
                let to = if disk.volume.node.is_some() { "nfs" } else { "local-lvm" };
                let drop = u8::from(drop == Switch::On);
                self.stop_for(&disk.key);
                self.qm("disk move", &format!("{} {to} --delete {drop}", disk.key))
            }
            Chore::Give { disk, to } => self.give(&self.own(disk)?, to),
            Chore::Lend { disk } => {
                let (disk, other) = (self.own(disk)?, neighbour(&self.node));
                let (key, volume) = (self.spare_key(other)?, disk.drive.split(',').next()?);
                self.run(&format!("qm set {other} --{key} {volume}"))
            }
            Chore::Reclaim => {
                let (other, ours) = (neighbour(&self.node), format!("vm-{}-", self.vmid));
                let config = self.world.oracle.scene.configs.get(&other)?;
                let lent = config.disks().filter(|(_, drive)| drive.contains(&ours));
                let keys = Some(Vec::from_iter(lent.map(|(key, _)| key)).join(","))
                    .filter(|it| !it.is_empty())?;
                self.run(&format!("qm set {other} --delete {keys}"))
            }
            Chore::Borrow { slot, from } => {
                let key = self.free(slot).filter(|key| is_bus(key))?;
                self.attach(&key, &self.theirs(from)?)
            }
            Chore::Substitute { disk, from } => {
                let (disk, theirs) =
                    (self.own(disk).filter(|it| is_bus(&it.key))?, self.theirs(from)?);
                self.detach(&disk.key)?;
                self.attach(&disk.key, &format!("{theirs},{}", disk.drive.split_once(',')?.1))
            }
            Chore::Migrate => {
                let to = NODES.into_iter().find(|node| *node != self.node)?;
                self.qm("migrate", &format!("{to} --online 1 --with-local-disks 1"))
            }
            Chore::Snapshot => self.qm("snapshot", &format!("s{}", self.world.diary.len())),
            Chore::Rollback => {
                let snapshot = self.config().snapshots.pop()?;
                self.forgive_all();
                self.qm("rollback", &snapshot)
            }
            Chore::Unsnapshot => self.qm("delsnapshot", &self.config().snapshots.pop()?),
            Chore::Stop => self.is_running().then(|| self.qm("stop", ""))?,
            Chore::Start => (!self.is_running()).then(|| self.qm("start", ""))?,
            Chore::Destroy => {
                self.forgive_all();
                self.qm("stop", "")?;
                self.qm("destroy", "")
            }
        }
    }

    fn run(&mut self, line: &str) -> Option<()> {
        let words = Vec::from_iter([self.node.as_str()].into_iter().chain(line.split_whitespace()));
        for _ in 0..TRIES {
            let ran = self.world.bed.sandbox("run", &words);
            let complaint = ran.stderr.lines().last().filter(|_| ran.code != Some(0));
            self.world.diary.push(format!("  {line}: {}", complaint.unwrap_or("ok")));
            if !(ran.stderr.contains("can't lock file") && self.world.trouble.is_over()) {
                return (ran.code == Some(0)).then_some(());
            }
        }
        None
    }

    fn qm(&mut self, verb: &str, more: &str) -> Option<()> {
        self.run(&format!("qm {verb} {} {more}", self.vmid))
    }

    fn config(&self) -> Config {
        let text = std::fs::read_to_string(self.world.bed.config_path(&self.node, self.vmid));
        Config::read(
            self.vmid,
            drover_e2e::Guest { node: self.node.clone(), text: text.unwrap_or_default() },
        )
    }

    fn scene(&self) -> &Scene {
        &self.world.oracle.scene
    }

    fn is_running(&self) -> bool {
        let file = self.world.bed.on(&self.node, format!("var/run/qemu-server/{}.pid", self.vmid));
        let pid = std::fs::read_to_string(file).ok().and_then(|pid| pid.trim().parse::<u32>().ok());
        self.world.bed.processes().iter().any(|(live, _)| Some(*live) == pid)
    }

    /// A volume without a fingerprint is drover's work in progress, and is left alone.
    fn find(&self, disk: Disk) -> Option<Attached> {
        let config = &self.scene().configs[&self.vmid];
        let part = |key: &str, drive: &str| match (key, serial(drive)) {
            _ if config.boot_key() == Some(key) => Disk::Boot,
            _ if key.starts_with("unused") => Disk::Unused,
            ("efidisk0", _) => Disk::Efi,
            ("tpmstate0", _) => Disk::Tpm,
            (_, Some("data")) => Disk::Data,
            (_, Some("logs")) => Disk::Logs,
            _ => Disk::Other,
        };
        let (key, drive) = config.disks().find(|(key, drive)| part(key, drive) == disk)?;
        let volume = self.scene().named(&self.node, drive).filter(|it| it.print.is_some())?;
        Some(Attached { key: key.to_owned(), drive: drive.to_owned(), volume: volume.clone() })
    }

    fn own(&self, disk: Disk) -> Option<Attached> {
        self.find(disk).filter(|disk| disk.volume.owner == self.vmid)
    }

    fn theirs(&self, storage: Storage) -> Option<String> {
        let key = if storage == Storage::Nfs { "scsi1" } else { "scsi0" };
        let drive = self.scene().configs.get(&neighbour(&self.node))?.values.get(key)?;
        let volume = drive.split(',').next()?;
        self.config()
            .disks()
            .all(|(_, held)| short(held) != short(volume))
            .then(|| volume.to_owned())
    }

    fn free(&self, slot: Slot) -> Option<String> {
        let config = self.config();
        Some(word(&slot))
            .filter(|key| !config.values.contains_key(key) && !config.pending.contains_key(key))
    }

    fn spare_key(&self, vmid: u32) -> Option<String> {
        let values = &self.scene().configs.get(&vmid)?.values;
        (1..30).map(|number| format!("scsi{number}")).find(|key| !values.contains_key(key))
    }

    fn stop(&mut self) {
        self.stopped |= self.is_running() && self.qm("stop", "").is_some();
    }

    /// So that no change of the administrator's is left pending.
    fn stop_for(&mut self, key: &str) {
        let config = self.config();
        let plugs = config.values.get("hotplug").is_none_or(|it| it.contains("disk"));
        if !key.starts_with("unused")
            && (!plugs || !is_bus(key) || config.boot_key().is_none_or(|it| it == key))
        {
            self.stop();
        }
    }

    fn detach(&mut self, key: &str) -> Option<()> {
        self.stop_for(key);
        self.qm("set", &format!("--delete {key}"))
    }

    /// A VM that has no boot disk boots from this one.
    fn attach(&mut self, key: &str, drive: &str) -> Option<()> {
        self.stop_for(key);
        let boots = is_bus(key) && self.config().boot_key().is_none();
        let order = if boots { format!("--boot order={key}") } else { String::new() };
        self.qm("set", &format!("--{key} {drive} {order}"))
    }

    /// Detaches the disk if need be, and gives its key as an unused one.
    fn loosen(&mut self, disk: &Attached) -> Option<String> {
        if !disk.key.starts_with("unused") {
            self.detach(&disk.key)?;
        }
        let config = self.config();
        let mut keys = config.disks().filter(|(_, drive)| short(drive) == disk.volume.id);
        keys.find(|(key, _)| key.starts_with("unused")).map(|(key, _)| key.to_owned())
    }

    fn erase(&mut self, disk: &Attached) -> Option<()> {
        self.erased.extend(disk.volume.print);
        let key = self.loosen(disk)?;
        self.qm("set", &format!("--delete {key}"))
    }

    fn remake(&mut self, disk: &Attached) -> Option<()> {
        self.erase(disk)?;
        let (storage, name) = disk.volume.id.split_once(':')?;
        self.run(&format!(
            "pvesm alloc {storage} {} {name} {}",
            self.vmid,
            disk.volume.bytes / 1024
        ))?;
        self.made = Some(disk.volume.id.clone());
        let folder =
            if disk.volume.node.is_some() { String::new() } else { format!("{}/", self.vmid) };
        let options = disk.drive.find(',').map_or("", |comma| &disk.drive[comma..]);
        let drive = format!("{storage}:{folder}{name}{options}");
        if disk.key.starts_with("unused") {
            self.qm("set", &format!("--{} {drive}", disk.key))
        } else {
            self.attach(&disk.key, &drive)
        }
    }

    fn give(&mut self, disk: &Attached, to: u8) -> Option<()> {
        let to = if to == 0 { neighbour(&self.node) } else { self.scene().vmid_of(to)? };
        let is_near = self.scene().configs[&to].node == self.node;
        let slot =
            self.spare_key(to).filter(|_| to != self.vmid && is_near && self.world.is_still(to))?;
        if is_bus(&disk.key) {
            // An attached disk takes its serial along.
            self.stop();
            self.qm("disk move", &format!("{} --target-vmid {to} --target-disk {slot}", disk.key))
        } else {
            let key = self.loosen(disk)?;
            self.qm("disk move", &format!("{key} --target-vmid {to} --target-disk {slot}"))
        }
    }

    fn forgive_all(&mut self) {
        let owned =
            self.world.oracle.scene.volumes.iter().filter(|volume| volume.owner == self.vmid);
        self.erased.extend(owned.filter_map(|volume| volume.print));
    }
}

fn is_bus(key: &str) -> bool {
    key.starts_with("scsi") || key.starts_with("virtio")
}
