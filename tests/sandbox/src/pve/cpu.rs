//! The `cpu` option: QEMU's models, and the custom ones of `virtual-guest/cpu-models.conf`.

use super::formats::made_of;
use super::props::Props;
use super::{cfs, sections};
use crate::files;
use crate::node::Node;
use crate::units::is_digits;

const FAMILIES: &str = "486 Broadwell Cascadelake-Server ClearwaterForest Conroe Cooperlake EPYC EPYC-Genoa \
    EPYC-Milan EPYC-Rome EPYC-Turin GraniteRapids Haswell Icelake-Client Icelake-Server IvyBridge KnightsMill \
    Nehalem Opteron_G1 Opteron_G2 Opteron_G3 Opteron_G4 Opteron_G5 Penryn SandyBridge SapphireRapids \
    SierraForest Skylake-Client Skylake-Server Westmere athlon core2duo coreduo host kvm32 kvm64 max pentium \
    pentium2 pentium3 phenom qemu32 qemu64";

/// The flags that a VM may set for itself. VE 8 lacks the first.
const FLAGS: &str = "nested-virt md-clear pcid spec-ctrl ssbd ibpb virt-ssbd amd-ssbd amd-no-ssb pdpe1gb \
    hv-tlbflush hv-evmcs aes";

/// A model of a family that QEMU knows, with any of the usual variants.
fn is_built_in(model: &str) -> bool {
    let is_variant = |part: &&str| {
        matches!(*part, "IBRS" | "IBPB" | "noTSX") || part.strip_prefix('v').is_some_and(is_digits)
    };
    let family: Vec<&str> = model.split('-').filter(|part| !is_variant(part)).collect();
    matches!(model, "x86-64-v2" | "x86-64-v2-AES" | "x86-64-v3" | "x86-64-v4")
        || FAMILIES.split(' ').any(|known| known == family.join("-"))
}

pub fn is_flags(text: &str) -> bool {
    let is_name = |name: &str| !name.is_empty() && made_of(name, "-_.");
    text.split(';').all(|flag| flag.strip_prefix(['+', '-']).is_some_and(is_name))
}

/// The built-in model that the guest sees, given the option's value.
pub fn reported_model(node: &Node, value: &str) -> Result<String, String> {
    let model = Props::parse(value, &["cputype"]).head;
    match model.strip_prefix("custom-") {
        Some(name) => {
            let file = files::text(&cfs::path(node, "virtual-guest/cpu-models.conf"));
            let custom = sections::parse(&file).into_iter().find(|entry| entry.id == name);
            let custom = custom.ok_or_else(|| format!("Custom cputype '{name}' not found"))?;
            Ok(custom.get("reported-model").unwrap_or("kvm64").to_owned())
        }
        None if model.is_empty() => Err("CPU is missing cputype".to_owned()),
        None if is_built_in(&model) => Ok(model),
        None => {
            Err(format!("Built-in cputype '{model}' is not defined (missing 'custom-' prefix?)"))
        }
    }
}

pub fn check(node: &Node, value: &str) -> Result<(), String> {
    reported_model(node, value)?;
    let cpu = Props::parse(value, &["cputype"]);
    let allowed = Vec::from_iter(FLAGS.split(' ').skip(usize::from(!node.is_pve9())));
    let mut flags = cpu.get("flags").into_iter().flat_map(|flags| flags.split(';'));
    if !flags.all(|flag| flag.get(1..).is_some_and(|name| allowed.contains(&name))) {
        return Err(format!("VM-specific CPU flags must be a subset of: {}", allowed.join(", ")));
    }
    if cpu.get("reported-model").is_some() {
        return Err("Property 'reported-model' not allowed in VM-specific CPU config.".to_owned());
    }
    Ok(())
}
