//! The keys `disk_options`, `data_disks`, `pci` and `options`.

use std::collections::BTreeMap;

use drover_proto::options::{self, Class};
use drover_proto::pb;

use crate::fleet::read::values::{self, Checked, invalid};
use crate::fleet::read::{Field, Layered, Reader};
use crate::fleet::text::{nearest, quoted};
use crate::fleet::{DataDisk, Spanned, known_keys};

#[derive(Clone)]
pub struct DiskOptions([Layered<bool>; 4]);

impl DiskOptions {
    pub fn read(r: &mut Reader, field: &Field) -> Option<Spanned<Self>> {
        let fields = r.map(field, known_keys::DISK_OPTIONS)?;
        let flags = ["discard", "ssd", "iothread", "backup"]
            .map(|key| fields.read(key, |flag| r.unspanned(flag, values::boolean)));
        Some(r.spanned(field, Self(flags)))
    }

    pub fn over(&self, lower: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].over(&lower.0[index])))
    }

    pub fn finish(&self) -> pb::DiskOptions {
        let [discard, ssd, iothread, backup] = self.0.each_ref().map(Layered::cloned);
        pb::DiskOptions { discard, ssd, iothread, backup }
    }
}

pub fn data_disks(r: &mut Reader, field: &Field) -> Option<Vec<Spanned<DataDisk>>> {
    let mut lines = BTreeMap::new();
    // A SCSI controller has 31 places; the boot disk and the cloud-init drive take two.
    r.list(field, 29, |r, item| {
        let fields = r.map(item, known_keys::DATA_DISK)?;
        let name =
            r.required(item, &fields, "name", "data").and_then(|it| r.value(it, values::serial));
        let size =
            r.required(item, &fields, "size", "100G").and_then(|it| r.unspanned(it, values::disk));
        let storage = fields.read("storage", |it| r.value(it, values::name)).into_option();
        let keep = fields.read("keep", |it| r.unspanned(it, values::boolean)).into_option();
        let Spanned { value: name, place } = name?;
        if let Some(first) = lines.insert(name.clone(), place.line) {
            let message =
                format!("two data disks are named `{name}`, on lines {first} and {}", place.line);
            r.error(&place, message, "the name tells a disk from the others; change one");
            return None;
        }
        Some(r.spanned(item, DataDisk { name, size: size?, storage, keep: keep.unwrap_or(false) }))
    })
}

pub fn pci(r: &mut Reader, field: &Field) -> Option<Vec<Spanned<pb::PciDevice>>> {
    r.list(field, 16, |r, item| {
        let fields = r.map(item, known_keys::PCI)?;
        let mdev = fields.read("mdev", |it| r.unspanned(it, values::mdev)).into_option();
        let mapping = r.required(item, &fields, "mapping", "gpu")?;
        let Spanned { value: mapping, place } = r.value(mapping, values::mapping)?;
        Some(Spanned { value: pb::PciDevice { mapping, mdev }, place })
    })
}

pub type Options = BTreeMap<String, Layered<Spanned<String>>>;

pub fn options(r: &mut Reader, field: &Field) -> Option<Options> {
    let mut all = Options::new();
    for (key, entry) in r.entries(field)? {
        let value = if entry.node.is_null() {
            Layered::Cleared
        } else {
            r.value(&entry, |text| option_value(key, text)).map_or(Layered::Invalid, Layered::Set)
        };
        let place = r.key_span(&entry);
        match options::classify(key, value.get().map_or("", |it| it.as_str())) {
            Class::Plain | Class::ReachesHost => drop(all.insert(key.to_owned(), value)),
            Class::Managed(remedy) => {
                r.error(&place, format!("{} is an option drover sets", entry.path), remedy)
            }
            Class::Unknown => {
                let message = format!("unknown option {} in {}", quoted(key), field.path);
                r.error(&place, message, unknown_option_hint(key));
            }
        }
    }
    Some(all)
}

fn unknown_option_hint(key: &str) -> String {
    let numbered = ["serial0", "usb0", "numa0", "ide0", "sata0", "scsi1", "efidisk0", "tpmstate0"];
    let known = options::PLAIN.iter().copied().chain(numbered).chain(["args", "hookscript"]);
    match nearest(key, known) {
        Some(near) => format!("did you mean `{near}`?"),
        None => "use an option's full name from `man qm`, without dashes before it".into(),
    }
}

fn option_value(key: &str, text: &str) -> Checked<String> {
    if text.is_empty() || text.len() > 4096 || text.contains(char::is_control) {
        let hint = "write it as `qm set` takes it, on one line of up to 4096 characters";
        return Err(invalid("cannot stand in a VM's config", hint));
    }
    Ok(match values::boolean(text) {
        // The keyboard `no` is Norwegian.
        Ok(flag) if key != "keyboard" => u8::from(flag).to_string(),
        _ => text.to_owned(),
    })
}
