//! Property strings, such as `local:100/vm-100-disk-0.raw,discard=on,size=1G`.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;

use super::formats::{NIC_MODELS, boolean};
use crate::{files, units};

/// The part with no key, and the others by key. Prints in Proxmox's order.
#[derive(Clone, Default, PartialEq)]
pub struct Props {
    pub head: String,
    pub rest: BTreeMap<String, String>,
}

impl Props {
    /// `head_keys` are the names under which the head may also be written.
    pub fn parse(text: &str, head_keys: &[&str]) -> Self {
        let mut props = Self::default();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            match part.split_once('=') {
                Some((key, value)) if head_keys.contains(&key) => props.head = value.to_owned(),
                Some((key, value)) => props.set(key, value),
                None => props.head = part.to_owned(),
            }
        }
        props
    }

    pub fn drive(text: &str) -> Self {
        Self::parse(text, &["file", "volume"]).with_plain_booleans(&[
            "backup",
            "detect_zeroes",
            "iothread",
            "pre-enrolled-keys",
            "replicate",
            "ro",
            "scsiblock",
            "shared",
            "snapshot",
            "ssd",
        ])
    }

    fn with_plain_booleans(mut self, keys: &[&str]) -> Self {
        for key in keys {
            if let Some(value) = self.get(key).and_then(boolean) {
                self.set(key, u8::from(value));
            }
        }
        self
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.rest.get(key).map(String::as_str)
    }

    pub fn flag(&self, key: &str) -> bool {
        self.get(key).and_then(boolean).unwrap_or(false)
    }

    pub fn set(&mut self, key: &str, value: impl ToString) {
        self.rest.insert(key.to_owned(), value.to_string());
    }

    pub fn size(&self) -> Option<u64> {
        units::parse_size(self.get("size")?)
    }

    pub fn set_size(&mut self, bytes: u64) {
        self.set("size", units::format_size(bytes));
    }

    pub fn is_cloudinit(&self) -> bool {
        let name = self.head.rsplit([':', '/']).next().unwrap_or_default();
        let stem = name.split('.').next().unwrap_or_default();
        stem == "cloudinit" || stem.starts_with("vm-") && stem.ends_with("-cloudinit")
    }

    /// A CD drive, which the cloud-init drive is too.
    pub fn is_cdrom(&self) -> bool {
        self.get("media") == Some("cdrom")
    }

    /// A CD drive that holds no disk of the VM's own.
    pub fn is_removable(&self) -> bool {
        self.is_cdrom() && !self.is_cloudinit()
    }

    /// Whether the head is a volume id, not a host path or `none`.
    pub fn is_volume(&self) -> bool {
        !self.head.starts_with('/') && self.head.contains(':')
    }
}

impl fmt::Display for Props {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let head = Some(self.head.clone()).filter(|head| !head.is_empty());
        let rest = self.rest.iter().map(|(key, value)| format!("{key}={value}"));
        out.write_str(&head.into_iter().chain(rest).collect::<Vec<_>>().join(","))
    }
}

/// A `netN` value.
pub struct Nic {
    pub mac: Option<String>,
    /// The model is the head.
    pub props: Props,
}

impl Nic {
    pub fn parse(text: &str) -> Self {
        let mut props = Props::parse(text, &["model"]).with_plain_booleans(&[
            "firewall",
            "host-tunnel",
            "link_down",
        ]);
        let mut mac = props.rest.remove("macaddr");
        for model in NIC_MODELS.split(' ') {
            if let Some(address) = props.rest.remove(model) {
                (props.head, mac) = (model.to_owned(), Some(address));
            }
        }
        Self { mac, props }
    }

    /// The value as it is stored, with a new MAC if it has none.
    pub fn print(mut self) -> Result<String> {
        let [a, b, c] = files::random()?;
        let mac = self.mac.unwrap_or_else(|| format!("BC:24:11:{a:02X}:{b:02X}:{c:02X}"));
        self.props.head = format!("{}={mac}", self.props.head);
        Ok(self.props.to_string())
    }
}

/// The items of a list separated by commas, semicolons or spaces.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c == ';' || c.is_whitespace()).filter(|item| !item.is_empty())
}
