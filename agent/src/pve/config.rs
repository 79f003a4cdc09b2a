//! A guest's config file.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::disk::Kind;
use drover_proto::{Vmid, pb};
use sha1::{Digest, Sha1};

use super::drive::{BUSES, Drive, owner, storage_of};
pub use super::props::decode;
use super::props::{Props, is_true};

/// Begins the line of a VM's notes that lists its disks. It begins as the marker does, so that both go together.
pub const LEDGER_PREFIX: &str = "drover:v1 disks ";

/// Proxmox splits a list at any of these.
const SEPARATORS: [char; 3] = [',', ';', ' '];

pub type Values = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub description: String,
    /// The current state: all that precedes the first section.
    pub values: Values,
    /// `PENDING`, `special:…` and snapshots.
    pub sections: BTreeMap<String, Values>,
    /// What `--digest` takes.
    pub digest: String,
    /// Of the volumes whose names do not tell; see `owner_of`.
    pub owners: BTreeMap<String, Vmid>,
}

impl Config {
    /// Like Proxmox, skips lines it cannot read.
    pub fn parse(bytes: &[u8]) -> Self {
        let mut config = Self { digest: hex::encode(Sha1::digest(bytes)), ..Self::default() };
        let mut description = Vec::new();
        let mut section: Option<String> = None;
        // Perl writes Latin-1 wherever that can hold the text, such as a Windows password.
        let text = String::from_utf8(bytes.to_vec())
            .unwrap_or_else(|_| bytes.iter().copied().map(char::from).collect());
        for line in text.lines().map(str::trim_end) {
            if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                let name = if name.eq_ignore_ascii_case("pending") { "PENDING" } else { name };
                section = Some(name.to_owned());
                continue;
            }
            let values = match &section {
                Some(name) => config.sections.entry(name.clone()).or_default(),
                None => &mut config.values,
            };
            let pair = line.split_once(':').filter(|(key, _)| is_key(key));
            let pair = pair.map(|(key, value)| (key, value.trim()));
            match (line.strip_prefix('#'), pair) {
                (Some(text), _) | (None, Some(("description", text))) if section.is_none() => {
                    description.push(decode(text));
                }
                (None, Some((key, value))) => _ = values.insert(key.to_owned(), value.to_owned()),
                _ => {}
            }
        }
        config.description = description.join("\n").trim_end().to_owned();
        config
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    /// The current state, then `PENDING` and the snapshots.
    pub(crate) fn all_sections(&self) -> impl Iterator<Item = &Values> {
        std::iter::once(&self.values).chain(self.sections.values())
    }

    pub fn props(&self, key: &str) -> Props {
        self.get(key).map(Props::parse).unwrap_or_default()
    }

    pub fn flag(&self, key: &str) -> bool {
        self.get(key).is_some_and(is_true)
    }

    pub fn number(&self, key: &str) -> Option<u32> {
        self.get(key)?.parse().ok()
    }

    /// The keys `<stem>0`, `<stem>1`, … in numeric order.
    pub fn numbered(&self, stem: &str) -> Vec<(u32, Props)> {
        let entry = |(key, value): (&String, &String)| {
            Some((key.strip_prefix(stem)?.parse().ok()?, Props::parse(value)))
        };
        let mut found: Vec<(u32, Props)> = self.values.iter().filter_map(entry).collect();
        found.sort_by_key(|(index, _)| *index);
        found
    }

    pub fn lock(&self) -> Option<&str> {
        self.get("lock")
    }

    /// `qm create` or `qm clone` has not finished it.
    pub(crate) fn is_being_created(&self) -> bool {
        matches!(self.lock(), Some("create" | "clone"))
    }

    pub fn is_template(&self) -> bool {
        self.flag("template")
    }

    /// A stub is the config that `create`, `clone` or `destroy` writes while it works: a lock, and no marker.
    pub fn is_stub(&self) -> bool {
        self.values.len() == 1 && self.sections.is_empty() && self.lock().is_some()
    }

    /// Old and hand-written configs have none.
    pub fn uuid(&self) -> String {
        let unset = if self.is_stub() { "" } else { "none" };
        self.props("smbios1").get("uuid").unwrap_or(unset).to_ascii_lowercase()
    }

    /// As it will be after a restart.
    pub fn with_pending(&self) -> Self {
        let mut config = self.clone();
        let pending = config.sections.remove("PENDING").unwrap_or_default();
        config.values.retain(|key, _| !self.pending().contains(key.as_str()));
        config.values.extend(pending.into_iter().filter(|(key, _)| key != "delete"));
        config
    }

    /// The kinds of device that can be hot-plugged.
    pub fn hotplug(&self) -> Vec<&str> {
        match self.get("hotplug").unwrap_or("1") {
            "0" => Vec::new(),
            "1" => vec!["network", "disk", "usb"],
            list => list.split(SEPARATORS).collect(),
        }
    }

    pub fn snapshots(&self) -> usize {
        self.snapshot_list().len()
    }

    pub fn snapshot_list(&self) -> Vec<pb::Snapshot> {
        let is_snapshot = |name: &str| name != "PENDING" && !name.starts_with("special:");
        let snapshot = |(name, values): (&String, &Values)| pb::Snapshot {
            name: name.clone(),
            taken: values.get("snaptime").cloned().unwrap_or_default(),
        };
        self.sections.iter().filter(|(name, _)| is_snapshot(name)).map(snapshot).collect()
    }

    pub fn memory_mib(&self) -> u64 {
        self.props("memory").main("current").and_then(|mib| mib.parse().ok()).unwrap_or(512)
    }

    pub fn has_guest_agent(&self) -> bool {
        self.props("agent").main("enabled").is_some_and(is_true)
    }

    pub fn is_windows(&self) -> bool {
        self.get("ostype").is_some_and(|os| os.starts_with('w'))
    }

    pub fn tags(&self) -> BTreeSet<&str> {
        let tags = self.get("tags").unwrap_or_default().split([';', ',', ' ']);
        tags.filter(|tag| !tag.is_empty()).collect()
    }

    /// The keys whose change or deletion waits in `[PENDING]`.
    pub fn pending(&self) -> BTreeSet<&str> {
        let mut keys = BTreeSet::new();
        for (key, value) in self.sections.get("PENDING").into_iter().flatten() {
            match key.as_str() {
                "delete" => {
                    keys.extend(value.split(SEPARATORS).map(|it| it.trim_start_matches('!')))
                }
                key => _ = keys.insert(key),
            }
        }
        keys
    }

    /// The keys whose pending deletion also erases their volume.
    pub fn forced_deletes(&self) -> Vec<&str> {
        let list = self.sections.get("PENDING").and_then(|pending| pending.get("delete"));
        let keys = list.into_iter().flat_map(|list| list.split(SEPARATORS));
        keys.filter_map(|key| key.strip_prefix('!')).collect()
    }

    /// One per NIC, in upper case.
    pub fn macs(&self) -> Vec<String> {
        let nics = self.numbered("net");
        nics.iter().filter_map(|(_, nic)| Some(mac_of(nic)?.1.to_ascii_uppercase())).collect()
    }

    /// What cloud-init, or a container's own settings, would give the guest.
    pub fn static_addresses(&self) -> Vec<std::net::IpAddr> {
        let settings = self.numbered("ipconfig").into_iter().chain(self.numbered("net"));
        let address = |props: &Props, key| props.get(key)?.split('/').next()?.parse().ok();
        settings.flat_map(|(_, it)| [address(&it, "ip"), address(&it, "ip6")]).flatten().collect()
    }

    /// The static addresses, if it has a cloud-init drive to deliver them.
    pub(crate) fn cloud_init_addresses(&self) -> Vec<String> {
        let delivered = self.drives().iter().any(|drive| drive.kind() == Some(Kind::CloudInit));
        self.static_addresses().iter().filter(|_| delivered).map(ToString::to_string).collect()
    }

    /// The owner of one of its volumes, on any storage.
    pub fn owner_of(&self, volume: &str) -> Option<Vmid> {
        self.owners.get(volume).copied().or_else(|| owner(volume))
    }

    pub fn drives(&self) -> Vec<Drive> {
        drives_in(&self.values).collect()
    }

    pub fn drive(&self, key: &str) -> Option<Drive> {
        Some(Drive::parse(key, self.get(key)?))
    }

    pub fn data_disk(&self, name: &str) -> Option<Drive> {
        self.drives().into_iter().find(|drive| drive.serial().as_deref() == Some(name))
    }

    /// The first hard disk in the boot order, old style or new; failing that, the first there is.
    pub fn boot_disk(&self) -> Option<Drive> {
        let mut disks = self.drives();
        disks.retain(|drive| drive.kind() == Some(Kind::Data) && !drive.file().contains(":iso/"));
        let boot = self.props("boot");
        let mut named =
            boot.get("order").unwrap_or_default().split(';').chain(self.get("bootdisk"));
        named.find_map(|key| disks.iter().find(|disk| disk.key == key)).or(disks.first()).cloned()
    }

    /// Every volume it names anywhere: attached, unused, pending or in a snapshot; a container's too.
    pub fn volumes(&self) -> Vec<String> {
        let mut volumes = Vec::new();
        for values in self.all_sections() {
            volumes.extend(drives_in(values).map(|drive| drive.file().to_owned()));
            for (key, value) in values {
                let stem = key.trim_end_matches(|c: char| c.is_ascii_digit());
                if ["unused", "vmstate", "rootfs", "mp"].contains(&stem) {
                    volumes.push(Drive::parse(key, value).file().to_owned());
                } else if key == "fleecing-images" {
                    volumes.extend(value.split(',').map(str::to_owned));
                }
            }
        }
        volumes.retain(|volume| storage_of(volume).is_some());
        volumes.sort();
        volumes.dedup();
        volumes
    }

    /// Those of its volumes that belong to `vmid`.
    pub(crate) fn volumes_of(&self, vmid: Vmid) -> Vec<String> {
        self.volumes().into_iter().filter(|volume| self.owner_of(volume) == Some(vmid)).collect()
    }
}

/// A NIC's MAC and the key it stands under, which is usually its model.
pub fn mac_of(nic: &Props) -> Option<(&str, &str)> {
    nic.iter().find(|(_, value)| {
        value.len() == 17 && value.matches(':').count() == 5 && !value.contains('/')
    })
}

fn drives_in(values: &Values) -> impl Iterator<Item = Drive> {
    let buses = BUSES.into_iter().chain([("efidisk", 1), ("tpmstate", 1)]);
    let keys = buses.flat_map(|(bus, slots)| (0..slots).map(move |slot| format!("{bus}{slot}")));
    keys.filter_map(|key| Some(Drive { props: Props::parse(values.get(&key)?), key }))
}

fn is_key(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_lowercase())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_current_state_ends_at_the_first_section() {
        let config = Config::parse(
            b"#caf%C3%A9%3A 100%25\n#\n##two\ncores: 2\nmemory: current=2048\n\n\
              [PENDING]\n#later\ncores: 4\ndelete: net1,!scsi2\n\n[before]\nlock: snapshot\ncores: 1\n",
        );
        assert_eq!(config.description, "café: 100%\n\n#two");
        assert_eq!(
            (config.number("cores"), config.memory_mib(), config.lock()),
            (Some(2), 2048, None)
        );
        assert_eq!(config.pending(), ["cores", "net1", "scsi2"].into());
    }

    #[test]
    fn only_a_lone_lock_is_a_stub() {
        assert!(Config::parse(b"# qmclone temporary file\nlock: clone\n").is_stub());
        assert!(!Config::parse(b"lock: clone\nname: a\n").is_stub());
        assert!(!Config::parse(b"").is_stub());
    }

    #[test]
    fn the_digest_is_that_of_the_bytes() {
        assert_eq!(Config::parse(b"abc").digest, "a9993e364706816aba3e25717850c26c9cd0d89d");
    }

    #[test]
    fn addresses_come_from_vms_and_containers_alike() {
        let config = Config::parse(
            b"ipconfig0: ip=192.0.2.5/24,gw=192.0.2.1,ip6=auto\nipconfig1: ip=dhcp,ip6=2001:db8::5/64\n\
              net0: name=eth0,hwaddr=bc:24:11:00:00:01,ip=192.0.2.6/24\n",
        );
        let addresses: Vec<String> =
            config.static_addresses().iter().map(ToString::to_string).collect();
        assert_eq!(addresses, ["192.0.2.5", "2001:db8::5", "192.0.2.6"]);
        assert_eq!(config.macs(), ["BC:24:11:00:00:01"]);
    }

    proptest! {
        #![proptest_config(crate::pve::seeded())]

        #[test]
        fn what_is_written_is_read_back(
            lines in prop::collection::vec("\\PC{0,20}x", 0..4),
            values in prop::collection::btree_map("[a-c]{1,5}[0-9]?", "[!-~]([ -~]{0,20}[!-~])?", 0..8),
            snapshot in "[ -~\n]{0,60}",
        ) {
            let mut text: String =
                lines.iter().map(|line| format!("#{}\n", utf8_percent_encode(line, NON_ALPHANUMERIC))).collect();
            text.extend(values.iter().map(|(key, value)| format!("{key}: {value}\n")));
            let config = Config::parse(format!("{text}\n[snap]\n{snapshot}").as_bytes());
            prop_assert_eq!(config.description, lines.join("\n"));
            prop_assert_eq!(config.values, values);
        }
    }
}
