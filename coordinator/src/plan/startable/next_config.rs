//! The config that a VM will start with: the file's keys over those that it has or inherits.

use std::borrow::Cow;

use drover_proto::vm_settings::{Key, Plain};
use drover_proto::{pb, tuning};

use crate::fleet::{Span, VmSpec};
use crate::plan::cluster::Obstacle;
use crate::plan::diff::Field;
use crate::plan::model::join;

/// What the agent gives a base, and so a VM made from an image.
const OF_IMAGE: [(&str, &str); 8] = [
    ("cores", "2"),
    ("cpu", "x86-64-v2-AES"),
    ("memory", "2048"),
    ("ostype", "l26"),
    ("scsihw", "virtio-scsi-single"),
    ("serial0", "socket"),
    ("scsi0", "discard=on,iothread=1"),
    ("boot", "order=scsi0"),
];

/// What a replace takes from the new source, besides the disks.
const OF_NEW_SOURCE: [&str; 8] =
    ["arch", "bios", "boot", "cpu", "machine", "ostype", "scsihw", "serial0"];

#[derive(Clone, Copy)]
pub struct NextConfig<'a, 'g> {
    pub spec: &'a VmSpec,
    /// Unset for an image, and for a VM that keeps its disks.
    template: Option<&'g pb::Guest>,
    vm: Option<&'g pb::Guest>,
    gets_disks: bool,
}

/// One reason why a VM would not start.
pub struct Finding<'a> {
    /// What a change of the file would have to touch to be its cause.
    pub fields: Vec<Field<'static>>,
    pub place: &'a Span,
    pub what: String,
    pub hint: String,
}

impl<'a, 'g> NextConfig<'a, 'g> {
    /// For a VM that is cloned from `template` or else an image, or that gets new disks from it.
    pub fn of_source(
        spec: &'a VmSpec,
        template: Option<&'g pb::Guest>,
        replaced: Option<&'g pb::Guest>,
    ) -> Self {
        Self { spec, template, vm: replaced, gets_disks: true }
    }

    pub fn of_vm(spec: &'a VmSpec, vm: &'g pb::Guest) -> Self {
        Self { spec, template: None, vm: Some(vm), gets_disks: false }
    }

    /// An old agent does not send configs, and a key with an error has fallen back to its default.
    pub fn is_known(&self) -> bool {
        self.spec.broken.is_empty()
            && self.template.iter().chain(&self.vm).all(|it| !it.config.is_empty())
    }

    /// The guest whose NICs and other devices it has. Unset for a new VM from an image.
    pub(super) fn basis(&self) -> Option<&'g pb::Guest> {
        self.vm.or(self.template)
    }

    /// The guest that a key is inherited from. Unset where that is an image.
    fn giver(&self, key: &str) -> Option<&'g pb::Guest> {
        let is_new = self.gets_disks && (OF_NEW_SOURCE.contains(&key) || key == self.boot_disk());
        if is_new { self.template } else { self.basis() }
    }

    pub(super) fn boot_disk(&self) -> &'g str {
        let guest = if self.gets_disks { self.template } else { self.vm };
        guest.map_or("scsi0", |guest| &guest.boot_disk)
    }

    pub(super) fn inherited(&self, key: &str) -> Option<&'g str> {
        match self.giver(key) {
            Some(guest) => guest.setting(key),
            None => OF_IMAGE.iter().find(|(held, _)| *held == key).map(|(_, value)| *value),
        }
    }

    fn written(&self, key: &str) -> Option<(Cow<'a, str>, &'a Span)> {
        let spec = self.spec;
        if let Some(option) = spec.options.get(key) {
            return Some((option.as_str().into(), &option.place));
        }
        if key == Key::Memory.name() {
            return spec.memory.as_ref().map(|size| (size.mib().to_string().into(), &size.place));
        }
        let plain = Plain::ALL.iter().find(|plain| plain.setting().name == key)?;
        spec.plain(*plain).map(|(value, place)| (value.for_qm().into(), place))
    }

    pub(super) fn get(&self, key: &str) -> Option<String> {
        self.written(key)
            .map(|(value, _)| value.into_owned())
            .or_else(|| self.inherited(key).map(str::to_owned))
    }

    pub(super) fn is_on(&self, key: &str) -> Option<bool> {
        self.get(key).map(|value| tuning::is_true(&value))
    }

    pub(super) fn number(&self, key: &str) -> Option<u64> {
        self.get(key)?.parse().ok()
    }

    /// One property of `cpu`, `machine`, `vga` or `memory`, which keeps its value unless the file
    /// names it. `is_main` says that it may be written without its name.
    pub(super) fn property(&self, key: &str, name: &str, is_main: bool) -> Option<String> {
        let of = |text: &str| {
            let bare = text.split(',').find(|part| is_main && !part.contains('='));
            bare.or_else(|| tuning::value_in(text, name)).map(str::to_owned)
        };
        self.written(key).and_then(|(text, _)| of(&text)).or_else(|| of(self.inherited(key)?))
    }

    pub(super) fn cpu(&self) -> String {
        self.property("cpu", "cputype", true).unwrap_or_default()
    }

    pub(super) fn machine(&self) -> String {
        self.property("machine", "type", true).unwrap_or_default()
    }

    /// The keys `<stem>N` that it has, with their values.
    pub(super) fn numbered(&self, stem: &str) -> Vec<(String, String)> {
        let is_of = |key: &&str| key.strip_prefix(stem).is_some_and(|it| it.parse::<u8>().is_ok());
        let held = self.basis().into_iter().flat_map(|guest| guest.settings().map(|(key, _)| key));
        let keys = held.chain(self.spec.options.keys().map(String::as_str)).filter(is_of);
        let keys = std::collections::BTreeSet::from_iter(keys);
        keys.into_iter().filter_map(|key| Some((key.to_owned(), self.get(key)?))).collect()
    }

    /// Points at the first of `keys` that the file sets, and says where the others come from.
    pub(super) fn finding(
        &self,
        keys: &[&str],
        what: impl Into<String>,
        hint: impl Into<String>,
    ) -> Finding<'a> {
        let origin = |key: &&str| {
            let (guest, value) = (self.giver(key)?, self.inherited(key)?);
            let kind = if guest.template { "template" } else { "VM" };
            self.written(key)
                .is_none()
                .then(|| format!("{kind} {} has `{key}: {value}`", guest.vmid))
        };
        let origins = join(keys.iter().filter_map(origin), ", ");
        let place = keys.iter().find_map(|key| Some(self.written(key)?.1));
        let field = |key: &&str| Key::governing(key).unwrap_or(Key::Options).into();
        Finding {
            fields: keys.iter().map(field).collect(),
            place: place.unwrap_or(&self.spec.source.place),
            what: what.into() + &if origins.is_empty() { origins } else { format!(" ({origins})") },
            hint: hint.into(),
        }
    }
}

impl<'a> Finding<'a> {
    /// For a cause that is written under `key`, at `place`.
    pub(super) fn at(mut self, key: Key, place: &'a Span) -> Self {
        self.fields.push(key.into());
        Self { place, ..self }
    }

    /// Whether a change to a VM that exists has brought it about, or now starts that VM.
    pub fn follows_from(&self, spec: &VmSpec, changed: impl Fn(Field) -> bool) -> bool {
        self.fields.iter().any(|field| changed(*field))
            || (spec.start && changed(Key::Start.into()))
    }

    pub fn problem(self) -> pb::Problem {
        self.place.problem(self.what).hint(self.hint)
    }

    pub fn obstacle(self) -> Obstacle<'a> {
        Obstacle::new("start", self.place, self.what).hint(self.hint)
    }
}
