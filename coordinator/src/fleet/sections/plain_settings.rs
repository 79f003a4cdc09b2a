//! Reads the plain settings, each as its row in the table of settings says.

use drover_proto::vm_settings::{Plain, Shape, Value};

use crate::fleet::Spanned;
use crate::fleet::read::values::{self, Checked, invalid, is_digits, made_of};
use crate::fleet::read::{Field, Reader};
use crate::fleet::text::{nearest, quoted, suggest};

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

pub fn read(r: &mut Reader, field: &Field, key: Plain) -> Option<Spanned<Value>> {
    match key {
        Plain::Cpu => cpu(r, field),
        Plain::Machine => r.value(field, |text| machine(text, field.shape)),
        _ => r.value(field, |text| value(text, field.shape)),
    }
}

fn value(text: &str, shape: Shape) -> Checked<Value> {
    Ok(match shape {
        Shape::Flag => values::boolean(text)?.into(),
        Shape::Number(..) => values::number(text, shape)?.into(),
        Shape::Words(_) => values::word(text, shape)?.to_owned().into(),
        Shape::Properties([(_, main), ..]) => {
            let (first, rest) = properties(text, shape)?;
            match first {
                "" if !rest.is_empty() => rest.trim_start_matches(',').to_owned().into(),
                _ => format!("{}{rest}", value(first, *main)?).into(),
            }
        }
        _ => text.to_owned().into(),
    })
}

/// Splits `host,flags=+aes` into its main value and the other properties, which it checks.
fn properties(text: &str, shape: Shape) -> Checked<(&str, String)> {
    let Shape::Properties([(main, _), known @ ..]) = shape else {
        return Ok((text, String::new()));
    };
    let (mut parts, named) = (Vec::from_iter(text.split(',')), format!("{main}="));
    let main_at = parts.iter().position(|part| !part.contains('=') || part.starts_with(&named));
    let (first, mut rest) = (main_at.map_or("", |at| parts.remove(at)), String::new());
    for part in parts {
        let (key, text) = part.split_once('=').unwrap_or((part, ""));
        let Some((_, shape)) = known.iter().find(|(name, _)| *name == key) else {
            let why = format!("has an unknown property {}", quoted(key));
            let names = known.iter().map(|(name, _)| *name);
            return Err(invalid(why, suggest(key, "properties", names)));
        };
        let refused = |hint: &str| invalid(format!("gives `{key}` no valid value"), hint);
        if !made_of(text, "+-_.;") {
            return Err(refused("write `key=value` without spaces, and join flags with `;`"));
        }
        let value = value(text, *shape).map_err(|it| refused(&it.hint))?;
        rest += &format!(",{key}={}", value.for_qm());
    }
    Ok((first.strip_prefix(&named).unwrap_or(first), rest))
}

/// The model in Proxmox's spelling, or `None` for one that a later Proxmox may have.
fn cpu_model(model: &str) -> Checked<Option<String>> {
    if !made_of(model, "-_.") || model.starts_with('-') {
        return Err(invalid("is not a CPU type", "name one such as host or x86-64-v2-AES"));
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
    let Some(near) = nearest(model, all()) else { return Ok(None) };
    Err(invalid("is not a CPU type of Proxmox", format!("did you mean `{near}`?")))
}

fn cpu(r: &mut Reader, field: &Field) -> Option<Spanned<Value>> {
    let (cpu, known) = r.unspanned(field, |text| {
        let (model, rest) = properties(text, field.shape)?;
        let known = cpu_model(model)?;
        Ok((format!("{}{rest}", known.as_deref().unwrap_or(model)), known.is_some()))
    })?;
    if !known {
        let message =
            format!("{} is {}, a CPU type drover does not know", field.path, quoted(&cpu));
        let hint = "check that your Proxmox has it; a custom one begins `custom-`";
        r.warn(&r.span(field), message, hint);
    }
    Some(r.spanned(field, cpu.into()))
}

fn machine(text: &str, shape: Shape) -> Checked<Value> {
    let text = text.to_ascii_lowercase();
    let (kind, rest) = properties(&text, shape)?;
    let is_version = |version: &str| {
        let version = version.strip_suffix(".pxe").unwrap_or(version);
        let (version, revision) = version.split_once("+pve").unwrap_or((version, "0"));
        version.contains('.') && version.split('.').all(is_digits) && is_digits(revision)
    };
    let mut versions = ["pc-q35-", "pc-i440fx-", "pc-", "virt-"]
        .into_iter()
        .filter_map(|it| kind.strip_prefix(it));
    if kind.len() <= 40 && (matches!(kind, "pc" | "q35" | "virt") || versions.any(is_version)) {
        return Ok(format!("{kind}{rest}").into());
    }
    let hint = "use q35, pc (for i440fx), or a version such as pc-q35-9.0";
    Err(invalid("is not a machine type", hint))
}
