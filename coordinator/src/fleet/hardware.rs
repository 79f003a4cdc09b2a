//! The keys that describe a VM's hardware in more than a word.

use std::collections::BTreeMap;

use drover_proto::options::{self, Class};
use drover_proto::pb;

use super::reader::{Field, Reader, Setting};
use super::text::{nearest, quoted, suggest};
use super::values::{self, Checked, bad, is_digits, made_of};
use super::{At, DataDisk, keys};

/// Proxmox's CPU models, without suffixes such as `-v2` or `-noTSX`.
#[rustfmt::skip]
const CPU_FAMILIES: &[&str] = &[
    "486", "athlon", "Broadwell", "Cascadelake-Server", "ClearwaterForest", "Conroe", "Cooperlake", "core2duo",
    "coreduo", "DiamondRapids", "EPYC", "EPYC-Genoa", "EPYC-Milan", "EPYC-Rome", "EPYC-Turin", "GraniteRapids",
    "Haswell", "host", "Icelake-Client", "Icelake-Server", "IvyBridge", "KnightsMill", "kvm32", "kvm64", "max",
    "Nehalem", "Opteron_G1", "Opteron_G2", "Opteron_G3", "Opteron_G4", "Opteron_G5", "Penryn", "pentium",
    "pentium2", "pentium3", "phenom", "qemu32", "qemu64", "SandyBridge", "SapphireRapids", "SierraForest",
    "Skylake-Client", "Skylake-Server", "Westmere",
];
const CPU_LEVELS: &[&str] = &["x86-64-v2", "x86-64-v2-AES", "x86-64-v3", "x86-64-v4"];
const CPU_PROPERTIES: &[&str] =
    &["flags", "hidden", "hv-vendor-id", "phys-bits", "guest-phys-bits", "reported-model", "level"];

/// Splits `host,flags=+aes` into its type and the rest, which must be `known` properties.
fn properties<'a>(text: &'a str, type_key: &str, known: &[&str]) -> Checked<(&'a str, &'a str)> {
    let (first, rest) = text.split_at(text.find(',').unwrap_or(text.len()));
    for part in rest.split(',').skip(1) {
        let (key, value) = part.split_once('=').unwrap_or((part, ""));
        if !known.contains(&key) {
            let why = format!("has an unknown property {}", quoted(key));
            return Err(bad(why, suggest(key, "properties", known.iter().copied())));
        }
        if !made_of(value, "+-_.;") {
            let hint = "write `key=value` without spaces, and join flags with `;`";
            return Err(bad(format!("gives `{key}` no valid value"), hint));
        }
    }
    Ok((first.strip_prefix(type_key).unwrap_or(first), rest))
}

/// The model in Proxmox's spelling, or `None` for one that a later Proxmox may have.
fn cpu_model(model: &str) -> Checked<Option<String>> {
    if !made_of(model, "-_.") || model.starts_with('-') {
        return Err(bad("is not a CPU type", "name one such as host or x86-64-v2-AES"));
    }
    let all = || CPU_LEVELS.iter().chain(CPU_FAMILIES).copied();
    if let Some(known) = all().find(|known| known.eq_ignore_ascii_case(model)) {
        return Ok(Some(known.to_owned()));
    }
    let is_suffix = |part: &str| {
        ["IBRS", "IBPB", "noTSX"].contains(&part) || part.strip_prefix('v').is_some_and(is_digits)
    };
    let suffixes = |family: &&str| model.strip_prefix(*family)?.strip_prefix('-');
    let mut variants = CPU_FAMILIES.iter().filter_map(suffixes);
    if model.starts_with("custom-") || variants.any(|rest| rest.split('-').all(is_suffix)) {
        return Ok(Some(model.to_owned()));
    }
    match nearest(model, all()) {
        Some(near) => Err(bad("is not a CPU type of Proxmox", format!("did you mean `{near}`?"))),
        None => Ok(None),
    }
}

pub fn cpu(r: &mut Reader<'_>, field: &Field<'_>) -> Option<At<String>> {
    let (cpu, known) = r.bare(field, |text| {
        let (model, rest) = properties(text, "cputype=", CPU_PROPERTIES)?;
        let known = cpu_model(model)?;
        Ok((format!("{}{rest}", known.as_deref().unwrap_or(model)), known.is_some()))
    })?;
    if !known {
        let message =
            format!("{} is {}, a CPU type drover does not know", field.path, quoted(&cpu));
        r.warn(
            &r.place(field),
            message,
            "check that your Proxmox has it; a custom one begins `custom-`",
        );
    }
    Some(r.at(field, cpu))
}

pub fn machine(text: &str) -> Checked<String> {
    let text = text.to_ascii_lowercase();
    let known = ["viommu", "aw-bits", "enable-s3", "enable-s4"];
    let (kind, rest) = properties(&text, "type=", &known)?;
    let is_version = |version: &str| {
        let version = version.strip_suffix(".pxe").unwrap_or(version);
        let (version, revision) = version.split_once("+pve").unwrap_or((version, "0"));
        version.contains('.') && version.split('.').all(is_digits) && is_digits(revision)
    };
    let mut versions = ["pc-q35-", "pc-i440fx-", "pc-", "virt-"]
        .into_iter()
        .filter_map(|it| kind.strip_prefix(it));
    if kind.len() <= 40 && (matches!(kind, "pc" | "q35" | "virt") || versions.any(is_version)) {
        return Ok(format!("{kind}{rest}"));
    }
    Err(bad("is not a machine type", "use q35, pc (for i440fx), or a version such as pc-q35-9.0"))
}

#[derive(Clone)]
pub struct DiskOptions([Setting<bool>; 4]);

impl DiskOptions {
    pub fn read(r: &mut Reader<'_>, field: &Field<'_>) -> Option<At<Self>> {
        let fields = r.map(field, keys::DISK_OPTIONS)?;
        let flags = ["discard", "ssd", "iothread", "backup"]
            .map(|key| fields.setting(key, |flag| r.bare(flag, values::boolean)));
        Some(r.at(field, Self(flags)))
    }

    pub fn over(&self, lower: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].over(&lower.0[index])))
    }

    pub fn finish(&self) -> pb::DiskOptions {
        let [discard, ssd, iothread, backup] = self.0.each_ref().map(Setting::cloned);
        pb::DiskOptions { discard, ssd, iothread, backup }
    }
}

pub fn data_disks(r: &mut Reader<'_>, field: &Field<'_>) -> Option<Vec<At<DataDisk>>> {
    let mut lines = BTreeMap::new();
    // A SCSI controller has 31 places; the boot disk and the cloud-init drive take two.
    r.list(field, 29, |r, item| {
        let fields = r.map(item, keys::DATA_DISK)?;
        let name =
            r.required(item, &fields, "name", "data").and_then(|it| r.value(it, values::serial));
        let size =
            r.required(item, &fields, "size", "100G").and_then(|it| r.bare(it, values::disk));
        let storage = fields.setting("storage", |it| r.value(it, values::name)).into_option();
        let keep = fields.setting("keep", |it| r.bare(it, values::boolean)).into_option();
        let At { value: name, place } = name?;
        if let Some(first) = lines.insert(name.clone(), place.line) {
            let message =
                format!("two data disks are named `{name}`, on lines {first} and {}", place.line);
            r.error(&place, message, "the name tells a disk from the others; change one");
            return None;
        }
        Some(r.at(item, DataDisk { name, size: size?, storage, keep: keep.unwrap_or(false) }))
    })
}

pub fn pci(r: &mut Reader<'_>, field: &Field<'_>) -> Option<Vec<At<pb::PciDevice>>> {
    r.list(field, 16, |r, item| {
        let fields = r.map(item, keys::PCI)?;
        let mdev = fields.setting("mdev", |it| r.bare(it, values::mdev)).into_option();
        let mapping = r.required(item, &fields, "mapping", "gpu")?;
        let At { value: mapping, place } = r.value(mapping, values::mapping)?;
        Some(At { value: pb::PciDevice { mapping, mdev }, place })
    })
}

pub type Options = BTreeMap<String, Setting<At<String>>>;

pub fn options(r: &mut Reader<'_>, field: &Field<'_>) -> Option<Options> {
    let mut all = Options::new();
    for (key, entry) in r.entries(field)? {
        let value = if entry.node.is_null() {
            Setting::Cleared
        } else {
            r.value(&entry, |text| option_value(key, text)).map_or(Setting::Bad, Setting::Is)
        };
        let (message, hint) = match options::classify(key, value.get().map_or("", |it| it.as_str()))
        {
            Class::Plain | Class::ReachesHost => {
                all.insert(key.to_owned(), value);
                continue;
            }
            Class::Managed(remedy) => {
                (format!("{} is an option drover sets", entry.path), remedy.into())
            }
            Class::Unknown => {
                let numbered =
                    ["serial0", "usb0", "numa0", "ide0", "sata0", "scsi1", "efidisk0", "tpmstate0"];
                let known =
                    options::PLAIN.iter().copied().chain(numbered).chain(["args", "hookscript"]);
                let hint = match nearest(key, known) {
                    Some(near) => format!("did you mean `{near}`?"),
                    None => {
                        "use an option's full name from `man qm`, without dashes before it".into()
                    }
                };
                (format!("unknown option {} in {}", quoted(key), field.path), hint)
            }
        };
        r.error(&r.key_place(&entry), message, hint);
    }
    Some(all)
}

fn option_value(key: &str, text: &str) -> Checked<String> {
    if text.is_empty() || text.len() > 4096 || text.contains(char::is_control) {
        let hint = "write it as `qm set` takes it, on one line of up to 4096 characters";
        return Err(bad("cannot stand in a VM's config", hint));
    }
    Ok(match values::boolean(text) {
        // The keyboard `no` is Norwegian.
        Ok(flag) if key != "keyboard" => u8::from(flag).to_string(),
        _ => text.to_owned(),
    })
}
