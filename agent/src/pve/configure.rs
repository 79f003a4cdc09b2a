//! The one `qm set` that takes a fresh clone to its settings. What the settings do not name stays as inherited.

mod disks;
mod nics;

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use drover_proto::options::is_new_disk;
use drover_proto::pb::disk::Kind;
use drover_proto::tuning::{self, Tuning};
use drover_proto::vm_settings::{Plain, Setting, Shape};
use drover_proto::{Vmid, pb};

use super::call::{Call, TAG};
use super::config::{Config, LEDGER_PREFIX, decode};
use super::drive::{BUSES, Drive, Slots};
use super::props::{Props, is_true};
use super::storage::Storage;

/// What is needed besides the settings: the values they refer to, and facts about the node and the VM.
#[derive(Clone, Default)]
pub struct Extras {
    pub storages: Vec<Storage>,
    /// The cloud-init password, as `qm` is to store it.
    pub password: Option<String>,
    /// Volumes by `cicustom` part.
    pub snippets: Vec<(&'static str, String)>,
    /// `qm` has just taken `options` and may have respelled them, so only their presence is checked.
    pub options_sent: bool,
    /// The VM's name. Unset for an adopted VM, which keeps its own.
    pub name: Option<String>,
    /// The VM's notes, including the marker.
    pub description: Option<String>,
    /// An adopted VM gets no tag, so that it can be given back as it was.
    pub untagged: bool,
    /// Withholds the cloud-init drive, for a template whose clones are each to be given their own.
    pub template: bool,
    pub remove: pb::Removals,
    /// Slots that a replace has emptied and may need back, each with the data disk that was there.
    pub vacated: BTreeMap<String, Option<String>>,
    pub slots: Slots,
}

#[derive(Default)]
pub struct Changes {
    set: BTreeMap<String, String>,
    delete: BTreeSet<String>,
    ssh_keys: Option<String>,
    password: Option<String>,
    /// Data disks whose pending detachment is called off.
    revert: BTreeSet<String>,
    /// The volumes of the data disks that it detaches, to be erased in a step of their own.
    pub erases: Vec<String>,
    /// The volumes of the data disks that it attaches again.
    pub reattaches: Vec<String>,
    /// The drives whose options it would change, although drover did not make them.
    pub trespasses: Vec<String>,
}

impl Changes {
    /// What a key is to become: `None` when it is to go, or is a secret.
    pub fn value(&self, key: &str) -> Option<&str> {
        self.set.get(key).map(String::as_str)
    }

    pub fn reverts(&self, key: &str) -> bool {
        self.revert.contains(key)
    }

    pub fn set_description(&mut self, text: String) {
        self.set.insert("description".to_owned(), text);
    }

    /// Empty when the config is as the settings want it.
    pub fn keys(&self) -> Vec<String> {
        let ssh_keys = self.ssh_keys.as_ref().map(|_| "sshkeys".to_owned());
        let password = self.password.as_ref().map(|_| "cipassword".to_owned());
        let plain = self.set.keys().chain(&self.delete).chain(&self.revert);
        plain.cloned().chain(ssh_keys).chain(password).collect()
    }

    /// The drives for which it makes a volume.
    pub fn new_drives(&self) -> impl Iterator<Item = Drive> {
        self.set.iter().map(|(key, line)| Drive::parse(key, line)).filter(|drive| {
            let file = drive.props.head.as_ref().and_then(|file| file.split_once(':'));
            file.is_some_and(|(_, name)| is_new_disk(name) || name == "cloudinit")
        })
    }

    /// The storages on which it makes new volumes.
    pub fn allocates_on(&self) -> BTreeSet<String> {
        self.new_drives().filter_map(|drive| Some(drive.storage()?.to_owned())).collect()
    }

    pub fn into_call(self, vmid: Vmid, config: &Config) -> Call {
        let mut call = Call::set(vmid, &config.digest).options(self.set);
        call = call.deleting(&Vec::from_iter(self.delete)).reverting(&Vec::from_iter(self.revert));
        if let Some(password) = self.password {
            // Without a value it reads the password from stdin, twice.
            call.args.push("--cipassword".into());
            call.stdin = Some(format!("{password}\n{password}\n"));
        }
        call.ssh_keys = self.ssh_keys;
        call
    }
}

/// The error says why the settings cannot be applied to this VM.
pub fn changes(
    config: &Config,
    settings: &pb::Settings,
    extras: &Extras,
) -> Result<Changes, String> {
    let mut diff = Diff { config, extras, changes: Changes::default() };
    diff.options(&settings.options);
    diff.name_notes_and_tags(settings);
    diff.plain(settings);
    diff.memory_and_guest_agent(settings);
    diff.disks(settings)?;
    diff.nics(settings);
    diff.pci(&settings.pci)?;
    diff.smbios(&settings.smbios);
    if let Some(init) = &settings.cloud_init {
        diff.cloud_init(init)?;
    }
    Ok(diff.changes)
}

struct Diff<'a> {
    config: &'a Config,
    extras: &'a Extras,
    changes: Changes,
}

impl Diff<'_> {
    /// The value a key will have once the changes so far are made.
    fn resulting(&self, key: &str) -> Option<&str> {
        self.changes.set.get(key).map(String::as_str).or_else(|| self.config.get(key))
    }

    fn want(&mut self, key: &str, value: impl ToString) {
        let value = value.to_string();
        if self.config.get(key).map(Props::parse) != Some(Props::parse(&value)) {
            self.changes.set.insert(key.to_owned(), value);
        }
    }

    fn want_some(&mut self, key: &str, value: Option<impl ToString>) {
        value.into_iter().for_each(|value| self.want(key, value));
    }

    fn options(&mut self, options: &BTreeMap<String, String>) {
        for (key, value) in options {
            let file = Props::parse(value).head.unwrap_or_default();
            // Asking twice for a new disk would make two.
            let once = file.split_once(':').is_some_and(|(_, name)| is_new_disk(name));
            let is_done = |held| once || self.extras.options_sent || is_same_value(held, value);
            if !self.config.get(key).is_some_and(is_done) {
                self.changes.set.insert(key.clone(), value.clone());
            }
        }
    }

    /// The plain settings, each as its row in the table of settings says.
    fn plain(&mut self, settings: &pb::Settings) {
        for key in Plain::ALL {
            let Some(value) = key.get(settings).map(|value| value.for_qm()) else { continue };
            let Setting { name, shape, qm_default, .. } = *key.setting();
            match shape {
                _ if *key == Plain::Machine && self.is_pinned(&value) => {}
                Shape::Properties([(main, _), ..]) => self.replace_main(name, main, &value),
                _ if self.config.get(name).or(qm_default) == Some(&value) => {}
                _ => self.want(name, value),
            }
        }
    }

    fn memory_and_guest_agent(&mut self, settings: &pb::Settings) {
        if let Some(mib) = settings.memory_mib.filter(|mib| *mib != self.config.memory_mib()) {
            self.want("memory", mib);
            // An inherited balloon floor above the new size would be refused.
            let floor = self.resulting("balloon").and_then(|floor| floor.parse::<u64>().ok());
            if floor.is_some_and(|floor| floor > mib) {
                self.want("balloon", mib);
            }
        }
        let agent = Props::parse(self.resulting("agent").unwrap_or_default());
        if settings.guest_agent && !agent.main("enabled").is_some_and(is_true) {
            self.replace_main("agent", "enabled", "1");
        }
    }

    /// Proxmox pins a Windows guest's machine type to a version, which is still that type.
    fn is_pinned(&self, wanted: &str) -> bool {
        let held = self.config.props("machine");
        let family = match wanted {
            "q35" => "pc-q35-",
            "pc" => "pc-i440fx-",
            _ => return false,
        };
        self.config.is_windows() && held.main("type").is_some_and(|held| held.starts_with(family))
    }

    fn name_notes_and_tags(&mut self, settings: &pb::Settings) {
        self.want_some("name", self.extras.name.as_ref());
        let lines = |text: &str| {
            let lines = text.trim().lines().filter(|line| !line.starts_with(LEDGER_PREFIX));
            lines.map(|line| line.trim_end().to_owned()).collect::<Vec<_>>()
        };
        let notes = self.extras.description.as_ref();
        if let Some(text) = notes.filter(|text| lines(text) != lines(&self.config.description)) {
            self.changes.set_description(text.clone());
        }
        let (mut tags, removed) = (self.config.tags(), &self.extras.remove.tags);
        tags.retain(|tag| !removed.iter().any(|gone| gone.eq_ignore_ascii_case(tag)));
        let own_tag = (!self.extras.untagged).then_some(TAG);
        for tag in settings.tags.iter().map(String::as_str).chain(own_tag) {
            if !tags.iter().any(|held| held.eq_ignore_ascii_case(tag)) {
                tags.insert(tag);
            }
        }
        let same = |held: &&str| tags.iter().any(|tag| tag.eq_ignore_ascii_case(held));
        if tags.len() == self.config.tags().len() && self.config.tags().iter().all(same) {
            return;
        }
        if tags.is_empty() {
            self.changes.delete.insert("tags".to_owned());
        } else {
            self.want("tags", Vec::from_iter(tags).join(";"));
        }
    }

    /// Changes the main value of a property string and keeps the rest, such as a CPU's flags.
    fn replace_main(&mut self, key: &str, main: &str, value: &str) {
        let (mut props, wanted) =
            (Props::parse(self.resulting(key).unwrap_or_default()), Props::parse(value));
        let rest: Vec<(&str, &str)> = wanted.iter().filter(|(part, _)| *part != main).collect();
        let first = wanted.main(main).or(props.main(main)).map(str::to_owned);
        if props.main(main) != first.as_deref()
            || rest.iter().any(|(part, value)| props.get(part) != Some(value))
        {
            props.remove(main);
            props.head = first;
            rest.iter().for_each(|(part, value)| props.set(part, value));
            self.changes.set.insert(key.to_owned(), props.to_string());
        }
    }

    fn free_slots(&self, bus: &str) -> impl Iterator<Item = String> {
        let slots = BUSES.iter().find(|(name, _)| *name == bus).map_or(0, |(_, slots)| *slots);
        // ide2 is where people look for a CD.
        let order = (bus == "ide").then_some(2).into_iter().chain(0..slots);
        let keys = order.map(move |slot| format!("{bus}{slot}"));
        keys.filter(|key| self.resulting(key).is_none() && !self.extras.vacated.contains_key(key))
    }

    /// The boot disk's storage, where the EFI disk and the cloud-init drive go too.
    fn boot_storage(&self, purpose: &str) -> Result<String, String> {
        let storage = self.config.boot_disk().and_then(|disk| disk.storage().map(str::to_owned));
        storage.ok_or_else(|| format!("it has no disk beside which {purpose} could go"))
    }

    fn pci(&mut self, devices: &[pb::PciDevice]) -> Result<(), String> {
        let mut held = self.config.numbered("hostpci");
        for device in devices {
            let mapping = &device.mapping;
            if let Some(at) = held.iter().position(|(_, it)| it.get("mapping") == Some(mapping)) {
                let (slot, mut props) = held.remove(at);
                tune(&mut props, tuning::read(tuning::PCI, &device.options));
                self.want(&format!("hostpci{slot}"), props);
                continue;
            }
            let mut keys = (0..16).map(|slot| format!("hostpci{slot}"));
            let key = keys.find(|key| self.resulting(key).is_none());
            let mut props = Props::default();
            props.set("mapping", mapping);
            device.mdev.iter().for_each(|mdev| props.set("mdev", mdev));
            tune(&mut props, tuning::read(tuning::PCI, &device.options));
            self.want(&key.ok_or_else(|| format!("it has no free PCI slot for {mapping}"))?, props);
        }
        let removed = &self.extras.remove.pci_mappings;
        held.retain(|(_, props)| removed.iter().any(|gone| props.get("mapping") == Some(gone)));
        self.changes.delete.extend(held.iter().map(|(slot, _)| format!("hostpci{slot}")));
        Ok(())
    }

    /// The UUID and the fields that are not named stay. One flag says whether all are in Base64.
    fn smbios(&mut self, wanted: &BTreeMap<String, String>) {
        let mut props = self.config.props("smbios1");
        let is_encoded = props.get("base64").is_some_and(is_true);
        let encode = |text: &str| BASE64_STANDARD.encode(text);
        let held =
            |field| props.get(field).map(|it| if is_encoded { it.to_owned() } else { encode(it) });
        let mut fields =
            BTreeMap::from_iter(tuning::SMBIOS.into_iter().filter_map(|it| Some((it, held(it)?))));
        let before = fields.clone();
        fields.extend(wanted.iter().map(|(field, text)| (field.as_str(), encode(text))));
        if fields != before {
            fields.into_iter().for_each(|(field, value)| props.set(field, value));
            props.set("base64", 1);
            self.want("smbios1", props);
        }
    }

    fn cloud_init_drive(&self) -> Option<Drive> {
        self.config.drives().into_iter().find(|drive| drive.kind() == Some(Kind::CloudInit))
    }

    /// Where the guest will see the drive. Cloud kernels have no SATA driver, IDE goes unseen under
    /// OVMF and q35, and Windows has no virtio driver unless it boots from such a disk.
    fn cloud_init_buses(&self) -> [&'static str; 3] {
        let boots_from =
            self.config.boot_disk().map(|disk| disk.bus().to_owned()).unwrap_or_default();
        let virtio_scsi = self.resulting("scsihw").is_some_and(|model| model.starts_with("virtio"));
        let modern = self.resulting("bios") == Some("ovmf")
            || self.resulting("machine").is_some_and(|machine| machine.contains("q35"));
        let scsi_works = virtio_scsi && (boots_from == "scsi" || !self.config.is_windows());
        match (scsi_works, modern) {
            (true, _) => ["scsi", "sata", "ide"],
            (false, true) => ["sata", "scsi", "ide"],
            (false, false) => ["ide", "sata", "scsi"],
        }
    }

    fn cloud_init(&mut self, init: &pb::CloudInit) -> Result<(), String> {
        if self.cloud_init_drive().is_none() && !self.extras.template {
            let key = self.cloud_init_buses().iter().find_map(|bus| self.free_slots(bus).next());
            let storage = self.boot_storage("a cloud-init drive")?;
            let raw = self.extras.storages.iter().any(|it| it.id == storage && it.traps_qcow2());
            let drive = format!("{storage}:cloudinit{}", if raw { ",format=raw" } else { "" });
            self.want(&key.ok_or("it has no free slot for a cloud-init drive")?, drive);
        }
        self.want_some("ciuser", init.user.as_ref());
        self.want_some("ciupgrade", init.upgrade.map(u8::from));
        for (key, list) in [("nameserver", &init.nameservers), ("searchdomain", &init.search)] {
            self.want_some(key, (!list.is_empty()).then(|| list.join(" ")));
        }
        if !self.extras.snippets.is_empty() {
            let mut parts = self.config.props("cicustom");
            self.extras.snippets.iter().for_each(|(part, volume)| parts.set(part, volume));
            self.want("cicustom", parts);
        }
        let keys = init.ssh_keys.join("\n");
        if !keys.is_empty() && decode(self.config.get("sshkeys").unwrap_or_default()).trim() != keys
        {
            self.changes.ssh_keys = Some(keys + "\n");
        }
        // Only a Windows password is not a hash. Proxmox would encode it twice, and lock the user out.
        if self.extras.password.iter().flat_map(|password| password.chars()).any(|c| c > 'ÿ') {
            let why =
                "Proxmox garbles a Windows password with characters beyond Latin-1; choose another";
            return Err(why.into());
        }
        let stored = self.config.get("cipassword");
        self.changes.password =
            self.extras.password.clone().filter(|password| stored != Some(password.trim()));
        Ok(())
    }
}

/// `qm` adds a drive's size and medium and reorders parts, and none of that is a difference.
fn is_same_value(held: &str, wanted: &str) -> bool {
    let parts =
        |value: &str| value.split(',').map(|part| part.trim().to_owned()).collect::<BTreeSet<_>>();
    let is_added = |part: &str| part.starts_with("size=") || part == "media=cdrom";
    let (mut held, wanted) = (parts(held), parts(wanted));
    held.retain(|part| wanted.contains(part) || !is_added(part));
    held == wanted
}

/// Sets the options that a property string does not have yet.
fn tune<'a>(props: &mut Props, options: impl Iterator<Item = (&'static Tuning, &'a str)>) {
    for (option, value) in options {
        match (option.name, value) {
            (name, _) if option.is_met(props.get(name), value) => {}
            (name, "") => _ = props.remove(name),
            ("discard", on) => props.set("discard", if is_true(on) { "on" } else { "ignore" }),
            (name, _) => props.set(name, value),
        }
    }
}

#[cfg(test)]
mod tests;
