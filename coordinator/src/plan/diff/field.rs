//! What a change is a change of, and where the file says so.

use std::fmt;

use drover_proto::vm_settings::Key;

use crate::fleet::{Group, Span, Vm};

/// Displays as in plans and in a stored applied config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field<'a> {
    Key(Key),
    /// One part of a key, such as `options.agent`.
    Part(Key, &'a str),
    /// Not a key of the file, such as a VM's `index`.
    Other(&'a str),
}

impl<'a> Field<'a> {
    pub fn parse(text: &'a str) -> Self {
        let parsed = match text.split_once('.') {
            Some((key, part)) => Key::named(key).map(|key| Self::Part(key, part)),
            None => Key::named(text).map(Self::Key),
        };
        parsed.unwrap_or(Self::Other(text))
    }

    pub fn key(self) -> Option<Key> {
        if let Self::Key(key) | Self::Part(key, _) = self { Some(key) } else { None }
    }

    /// Where the file sets this field, or else where it names the VM's group.
    pub fn span<'f>(self, group: &'f Group, vm: &'f Vm) -> &'f Span {
        let spec = &*vm.spec;
        let span = match self.key() {
            _ if let Self::Part(Key::Options, option) = self => {
                spec.place_of(spec.options.get(option))
            }
            Some(Key::Plain(plain)) if let Some((_, span)) = spec.plain(plain) => span,
            Some(Key::Cluster) => spec.place_of(group.cluster.as_ref()),
            Some(Key::Image | Key::Template) => &spec.source.place,
            Some(Key::Clone) => &spec.clone.place,
            Some(Key::Memory) => spec.place_of(spec.memory.as_ref()),
            Some(Key::Disk) => spec.place_of(spec.disk.as_ref()),
            Some(Key::Storage) => spec.place_of(spec.storage.as_ref()),
            Some(Key::DiskOptions) => spec.place_of(spec.disk_options.as_ref()),
            Some(Key::DataDisks) => spec.place_of(spec.data_disks.first()),
            Some(Key::Networks) => spec.place_of(spec.networks.iter().flatten().next()),
            Some(Key::Pci) => spec.place_of(spec.pci.first()),
            Some(Key::CloudInit) => spec.place_of(spec.cloud_init.as_ref()),
            Some(Key::Pool) => spec.place_of(spec.pool.as_ref()),
            Some(Key::Ha) => spec.place_of(spec.ha.as_ref()),
            Some(Key::Replicate) => spec.place_of(spec.replicate.as_ref()),
            Some(Key::Firewall) => spec.place_of(spec.firewall.as_ref()),
            Some(Key::Smbios) => spec.place_of(spec.smbios.values().next()),
            Some(Key::Vmid) => spec.place_of(vm.vmid.as_ref()),
            Some(Key::Node) => spec.place_of(vm.node.as_ref()),
            Some(Key::Ip) => spec.place_of(vm.ips.first()),
            Some(Key::Mac) => spec.place_of(vm.mac.as_ref()),
            _ => &spec.place.place,
        };
        if span.path.is_empty() { &group.name.place } else { span }
    }
}

impl From<Key> for Field<'_> {
    fn from(key: Key) -> Self {
        Self::Key(key)
    }
}

impl fmt::Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(key) => key.fmt(f),
            Self::Part(key, part) => write!(f, "{key}.{part}"),
            Self::Other(text) => text.fmt(f),
        }
    }
}
