//! A VM's config file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use sha1::{Digest, Sha1};

use super::formats::boolean;
use super::options;
use super::props::{Props, split_list};

pub type Section = BTreeMap<String, String>;

#[derive(Clone, Default)]
pub struct Config {
    pub main: Section,
    pub pending: Section,
    /// What the guest last saw of the cloud-init options that have changed since.
    pub cloudinit: Section,
    /// Snapshots and other special sections, in file order.
    pub others: Vec<(String, Section)>,
    pub digest: String,
}

pub fn encode_text(text: &str) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b':').add(b'%');
    utf8_percent_encode(text, ESCAPED).to_string()
}

pub fn decode_text(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The attached and unused drives of a section, by key.
pub fn drives(section: &Section) -> Vec<(String, Props)> {
    let drives =
        section.iter().filter(|(key, _)| options::is_drive(key) || options::is_unused(key));
    drives.map(|(key, value)| (key.clone(), Props::drive(value))).collect()
}

/// As [`drives`], with the saved memory.
pub fn volumes(section: &Section) -> Vec<(String, Props)> {
    let state = section.get_key_value("vmstate");
    let state = state.map(|(key, volid)| (key.clone(), Props::drive(volid)));
    drives(section).into_iter().chain(state).collect()
}

/// Whether a volume is one of a section's attached drives.
pub fn attaches(section: &Section, volid: &str) -> bool {
    drives(section).iter().any(|(key, drive)| options::is_drive(key) && drive.head == volid)
}

impl Config {
    pub fn locked(reason: &str) -> Self {
        let mut config = Self::default();
        config.set("lock", reason);
        config
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let mut sections = vec![(String::new(), Section::new())];
        let latin1 = |_| bytes.iter().copied().map(char::from).collect();
        for line in str::from_utf8(bytes).map_or_else(latin1, str::to_owned).lines() {
            if let Some(name) = line.trim_end().strip_prefix('[').and_then(|l| l.strip_suffix(']'))
            {
                sections.push((name.to_owned(), Section::new()));
            } else if let Some((_, section)) = sections.last_mut() {
                if let Some(comment) = line.strip_prefix('#') {
                    let description = section.entry("description".to_owned()).or_default();
                    description.push_str(&decode_text(comment));
                    description.push('\n');
                } else if let Some((key, value)) = line.split_once(':') {
                    // An emptied `boot: ` reads as one space.
                    let value =
                        if value.trim().is_empty() && key == "boot" { " " } else { value.trim() };
                    section.insert(key.to_owned(), value.to_owned());
                }
            }
        }
        let mut config = Self { digest: hex::encode(Sha1::digest(bytes)), ..Self::default() };
        for (name, mut section) in sections {
            if let Some(description) = section.get_mut("description") {
                description.truncate(description.trim_end().len());
            }
            match name.as_str() {
                "" => config.main = section,
                "PENDING" => config.pending = section,
                "special:cloudinit" => config.cloudinit = section,
                _ => config.others.push((name, section)),
            }
        }
        config
    }

    /// A volume that is attached again, if only in `[PENDING]`, stops being unused.
    fn drop_reattached(&mut self) {
        let before = self.main.clone();
        self.main.retain(|key, volid| {
            !(options::is_unused(key)
                && (attaches(&before, volid) || attaches(&self.pending, volid)))
        });
    }

    pub fn print(&self) -> String {
        let mut written = self.clone();
        written.drop_reattached();
        let mut text = print_section(&written.main);
        let special = [("PENDING", &self.pending), ("special:cloudinit", &self.cloudinit)];
        let others = self.others.iter().map(|(name, section)| (name.as_str(), section));
        for (name, section) in special.into_iter().filter(|(_, s)| !s.is_empty()).chain(others) {
            text += &format!("\n[{name}]\n{}", print_section(section));
        }
        text
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.main.get(key).map(String::as_str)
    }

    pub fn set(&mut self, key: &str, value: impl ToString) {
        self.main.insert(key.to_owned(), value.to_string());
    }

    pub fn flag(&self, key: &str) -> bool {
        self.get(key).and_then(boolean).unwrap_or(false)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.get(key)?.parse().ok()
    }

    pub fn snapshots(&self) -> impl Iterator<Item = &(String, Section)> {
        self.others.iter().filter(|(name, _)| !name.starts_with("special:"))
    }

    pub fn snapshot(&self, name: &str) -> Result<&Section> {
        let found = self.snapshots().find(|(other, _)| other == name);
        found.map(|(_, section)| section).with_context(|| no_snapshot(name))
    }

    pub fn snapshot_mut(&mut self, name: &str) -> Result<&mut Section> {
        let found = self.others.iter_mut().find(|(other, _)| other == name);
        found.map(|(_, section)| section).with_context(|| no_snapshot(name))
    }

    /// Whether a snapshot, or a drive other than `key`, has the volume. `[PENDING]` does not count.
    pub fn uses_elsewhere(&self, key: &str, volid: &str) -> bool {
        let mut rest = self.main.clone();
        rest.remove(key);
        let sections = self.snapshots().map(|(_, section)| section).chain([&rest]);
        sections
            .flat_map(drives)
            .any(|(key, drive)| options::is_drive(&key) && !drive.is_cdrom() && drive.head == volid)
    }

    pub fn is_windows(&self) -> bool {
        self.get("ostype").is_some_and(|ostype| ostype.starts_with('w'))
    }

    pub fn enables_agent(&self) -> bool {
        let agent = Props::parse(self.get("agent").unwrap_or_default(), &["enabled"]);
        boolean(&agent.head).unwrap_or(false)
    }

    pub fn hot_plugs(&self, feature: &str) -> bool {
        let features = self.get("hotplug").filter(|features| *features != "1");
        split_list(features.unwrap_or("network,disk,usb")).any(|enabled| enabled == feature)
    }

    /// Whether the guest gets the USB controller that has 14 ports and takes a hot-plug.
    pub fn has_modern_usb(&self) -> bool {
        matches!(self.get("ostype"), Some("l26" | "win8" | "win10" | "win11"))
    }

    pub fn memory_mib(&self) -> u64 {
        self.get("memory").and_then(memory_mib).unwrap_or(512)
    }

    pub fn cpus(&self) -> u64 {
        self.number("sockets").unwrap_or(1).saturating_mul(self.number("cores").unwrap_or(1))
    }

    pub fn boot_order(&self) -> Vec<String> {
        let boot = Props::parse(self.get("boot").unwrap_or_default(), &["legacy"]);
        split_list(boot.get("order").unwrap_or_default()).map(str::to_owned).collect()
    }

    pub fn boot_disk_bytes(&self) -> u64 {
        let keys = self.boot_order().into_iter().chain(self.get("bootdisk").map(str::to_owned));
        let drives = keys.filter_map(|key| self.get(&key).map(Props::drive));
        drives.filter(|drive| !drive.is_cdrom()).find_map(|drive| drive.size()).unwrap_or(0)
    }

    /// The volume ids in `cicustom`.
    pub fn snippets(&self) -> Vec<String> {
        Props::parse(self.get("cicustom").unwrap_or_default(), &[]).rest.into_values().collect()
    }

    /// Lists a volume under the first free `unusedN`, and returns that key.
    pub fn add_unused(&mut self, volid: &str) -> Result<String> {
        let keys = || (0..256).map(|n| format!("unused{n}"));
        let key = keys().find(|key| self.get(key) == Some(volid));
        let Some(key) = key.or_else(|| keys().find(|key| self.get(key).is_none())) else {
            bail!("Too many unused volumes - please delete them first.");
        };
        self.set(&key, volid);
        Ok(key)
    }

    pub fn check_lock(&self) -> Result<()> {
        match self.get("lock") {
            Some(lock) => bail!("VM is locked ({lock})"),
            None => Ok(()),
        }
    }

    pub fn check_protection(&self, refusal: &str) -> Result<()> {
        if self.flag("protection") {
            bail!("{refusal} - protection mode enabled");
        }
        Ok(())
    }
}

fn no_snapshot(name: &str) -> String {
    format!("snapshot '{name}' does not exist")
}

pub fn memory_mib(value: &str) -> Option<u64> {
    Props::parse(value, &["current"]).head.parse().ok()
}

fn print_section(section: &Section) -> String {
    let description = section.get("description").map_or("", |text| text.trim_end_matches('\n'));
    let comments =
        description.split_terminator('\n').map(|line| format!("#{}\n", encode_text(line)));
    let options = section.iter().filter(|(key, _)| *key != "description");
    comments.chain(options.map(|(key, value)| format!("{key}: {value}\n"))).collect()
}
