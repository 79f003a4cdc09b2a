//! The keys `disk_options`, `data_disks`, `pci` and `smbios`.

use std::collections::BTreeMap;

use drover_proto::pb;
use drover_proto::tuning::{DRIVE, PCI, SMBIOS, Tuning, bus_of, find};

use super::tuning::{self, OptionsLayer};
use crate::fleet::known_keys::{self, MapKey};
use crate::fleet::read::values::{self, invalid};
use crate::fleet::read::{Field, Fields, Layered, Reader};
use crate::fleet::{DataDisk, Options, Spanned};

/// Those of `pb::DiskOptions`, which the agent itself gives to every disk.
const FLAGS: [&str; 4] = ["discard", "ssd", "iothread", "backup"];

/// Proxmox's options that a fleet file may not set, with what to do instead.
const REFUSED: [(&[&str], &str); 7] = [
    (
        &["file", "volume", "import-from", "media", "format"],
        "drover chooses a disk's volume; `image`, `template` and `storage` guide it",
    ),
    (&["snapshot"], "it would drop every write, unasked, whenever the VM stops; remove it"),
    (&["size"], "use `disk`, or the `size` of a data disk"),
    (&["serial"], "a data disk's `name` is its serial"),
    (
        &["shared", "scsiblock"],
        "it is for a device of the host; write the whole drive under the group's `options`",
    ),
    (&["host", "mapping"], "name a resource mapping in `mapping`, beside `options`"),
    (&["uuid"], "remove it; drover tells a VM from its copies by the UUID that Proxmox makes"),
];

/// The map without its refused keys, each of which is an error of its own.
fn allowed_keys<'a>(r: &mut Reader, field: &Field<'a>, known: &[MapKey]) -> Option<Fields<'a>> {
    let mut keys = known.to_vec();
    let refused =
        || REFUSED.iter().flat_map(|(names, hint)| names.iter().map(move |name| (*name, *hint)));
    let is_written =
        |name: &str| field.node.entries().iter().any(|(key, _)| key.text() == Some(name));
    let written = Vec::from_iter(
        refused().filter(|(name, _)| !known_keys::has(known, name) && is_written(name)),
    );
    keys.extend(written.iter().map(|(name, _)| (*name, "", field.shape)));
    let fields = r.map(field, &keys)?;
    for (entry, hint) in written.iter().filter_map(|(name, hint)| Some((fields.get(name)?, *hint)))
    {
        r.error(&r.key_span(entry), format!("{} cannot be set", entry.path), hint);
    }
    Some(fields)
}

fn options(
    r: &mut Reader,
    field: &Field,
    known: &[MapKey],
    table: &[Tuning],
) -> Option<OptionsLayer> {
    let fields = allowed_keys(r, field, known)?;
    Some(tuning::read(r, &fields, table))
}

pub fn disk_options(r: &mut Reader, field: &Field) -> Option<Spanned<OptionsLayer>> {
    let layer = options(r, field, &known_keys::DISK_OPTIONS, DRIVE)?;
    Some(r.spanned(field, layer))
}

/// The four flags, and the rest.
pub fn finish_disk_options(layer: &OptionsLayer) -> (pb::DiskOptions, Options) {
    let mut rest = tuning::finish(layer);
    let [discard, ssd, iothread, backup] =
        FLAGS.map(|name| rest.0.remove(name).map(|on| on.value == "1"));
    (pb::DiskOptions { discard, ssd, iothread, backup }, rest)
}

/// A data disk, before it has taken on the options that all disks share.
#[derive(Clone)]
pub struct DiskLayer(Spanned<DataDisk>, OptionsLayer);

impl DiskLayer {
    /// A worldwide name is one disk's alone. `null` gives a flag that the others have its default.
    pub fn finish(&self, flags: pb::DiskOptions, shared: &Options) -> Spanned<DataDisk> {
        let (Self(disk, own), mut options) = (self, shared.clone());
        options.0.retain(|name, _| *name != "wwn" && !own.contains_key(name));
        options.0.extend(tuning::finish(own).0);
        let set = FLAGS.into_iter().zip([flags.discard, flags.ssd, flags.iothread, flags.backup]);
        for (name, _) in
            set.filter(|(name, on)| on.is_some() && matches!(own.get(name), Some(Layered::Cleared)))
        {
            options.0.extend(
                find(DRIVE, name)
                    .and_then(|it| it.default)
                    .map(|it| (name, disk.with(it.to_owned()))),
            );
        }
        disk.with(DataDisk { options, ..disk.value.clone() })
    }
}

pub fn data_disks(r: &mut Reader, field: &Field) -> Option<Vec<DiskLayer>> {
    let (mut lines, mut slots) = (BTreeMap::new(), BTreeMap::new());
    // A SCSI controller has 31 places; the boot disk and the cloud-init drive take two.
    r.list(field, 29, |r, item| {
        let fields = r.map(item, known_keys::DATA_DISK)?;
        let name =
            r.required(item, &fields, "name", "data").and_then(|it| r.value(it, values::serial));
        let size =
            r.required(item, &fields, "size", "100G").and_then(|it| r.unspanned(it, values::disk));
        let storage = fields.read("storage", |it| r.value(it, values::name)).into_option();
        let keep = fields.read("keep", |it| r.unspanned(it, values::boolean)).into_option();
        let own = fields.read("options", |it| Some(disk_options(r, it)?.value)).into_option();
        let slot = fields.read("slot", |it| {
            r.value(it, |text| {
                let hint = "write a bus and a number, such as scsi1, virtio2 or sata0";
                bus_of(text).ok_or_else(|| invalid("is not a slot for a disk", hint))?;
                match slots.insert(text.to_owned(), item.path.clone()) {
                    Some(first) => {
                        Err(invalid(format!("is the slot of {first} too"), "change one"))
                    }
                    None => Ok(text.to_owned()),
                }
            })
        });
        let Spanned { value: name, place } = name?;
        if let Some(first) = lines.insert(name.clone(), place.line) {
            let message =
                format!("two data disks are named `{name}`, on lines {first} and {}", place.line);
            r.error(&place, message, "the name tells a disk from the others; change one");
            return None;
        }
        let (keep, slot) = (keep.unwrap_or(false), slot.into_option());
        let disk = DataDisk { name, size: size?, storage, keep, slot, options: Options::default() };
        Some(DiskLayer(r.spanned(item, disk), own.unwrap_or_default()))
    })
}

pub fn pci(r: &mut Reader, field: &Field) -> Option<Vec<Spanned<pb::PciDevice>>> {
    r.list(field, 16, |r, item| {
        let fields = r.map(item, known_keys::PCI)?;
        let mdev = fields.read("mdev", |it| r.unspanned(it, values::mdev)).into_option();
        let own = fields.read("options", |it| options(r, it, &known_keys::PCI_OPTIONS, PCI));
        let options = tuning::finish(&own.into_option().unwrap_or_default()).to_string();
        let mapping = r.required(item, &fields, "mapping", "gpu")?;
        let Spanned { value: mapping, place } = r.value(mapping, values::mapping)?;
        Some(Spanned { value: pb::PciDevice { mapping, mdev, options }, place })
    })
}

pub type Smbios = BTreeMap<&'static str, Layered<Spanned<String>>>;

pub fn smbios(r: &mut Reader, field: &Field) -> Option<Smbios> {
    let fields = allowed_keys(r, field, known_keys::SMBIOS)?;
    let text = |text: &str| match text.is_empty() || text.contains(char::is_control) {
        true => Err(invalid("cannot stand in SMBIOS", "write one line of text")),
        false => Ok(text.to_owned()),
    };
    let all = SMBIOS.map(|name| (name, fields.read(name, |it| r.value(it, text))));
    Some(all.into_iter().filter(|(_, value)| !value.is_unset()).collect())
}
