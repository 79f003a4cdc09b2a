//! Which program in the guest reads merged user data, and whether the cloud-init drive can carry it.
//!
//! `source` is a VM's template or, when it is adopted or recovered, the VM itself.

use drover_proto::pb;

use crate::fleet::cloud_init::{is_plain, needs_windows};
use crate::fleet::{CloudInit, Group, Spanned, VmSpec, limits};
use crate::plan::model::Problems;

const NOCLOUD: &str = "nocloud";
const CONFIG_DRIVE: &str = "configdrive2";

pub fn is_windows(spec: &VmSpec, source: Option<&pb::Guest>) -> bool {
    let inherited = source.is_some_and(|guest| guest.windows);
    spec.options.get("ostype").map_or(inherited, |os| os.starts_with('w'))
}

fn drive_format<'a>(spec: &'a VmSpec, source: Option<&'a pb::Guest>) -> &'a str {
    let inherited = source.map(|guest| guest.citype.as_str()).filter(|it| !it.is_empty());
    let named = spec.options.get("citype").map(|format| format.as_str()).or(inherited);
    named.unwrap_or(if is_windows(spec, source) { CONFIG_DRIVE } else { NOCLOUD })
}

fn merged(spec: &VmSpec) -> Option<&Spanned<CloudInit>> {
    spec.cloud_init.as_ref().filter(|init| init.needs_snippet() && !init.raw)
}

/// Released versions sent a cloud-config or `#!` script as vendor data unless the file's `citype` or
/// a template spoke against it. Such files keep that, since other data would repeat a first boot.
fn keeps_vendor_data(init: &CloudInit, spec: &VmSpec, source: Option<&pb::Guest>) -> bool {
    let objects = |guest: &pb::Guest| match guest.citype.as_str() {
        _ if !guest.template => {
            guest.snippets.get("user").is_some_and(|it| it.contains("/drover-"))
        }
        "" => guest.windows,
        named => named != NOCLOUD,
    };
    is_plain(init) && !spec.options.contains_key("citype") && !source.is_some_and(objects)
}

/// Whether merged user data is written for Cloudbase-Init, and takes the place of Proxmox's.
pub fn is_for_cloudbase(spec: &VmSpec, source: Option<&pb::Guest>) -> bool {
    is_windows(spec, source)
        && drive_format(spec, source) == CONFIG_DRIVE
        && merged(spec).is_some_and(|init| !keeps_vendor_data(init, spec, source))
}

/// The part of `cicustom` that drover sets.
pub fn snippet_part(spec: &VmSpec, source: Option<&pb::Guest>) -> Option<&'static str> {
    let init = spec.cloud_init.as_ref().filter(|init| init.needs_snippet())?;
    Some(if init.raw || is_for_cloudbase(spec, source) { "user" } else { "vendor" })
}

/// `label` names the source.
pub fn check_delivery(
    group: &Group,
    spec: &VmSpec,
    (source, label): (Option<&pb::Guest>, &str),
    problems: &mut Problems,
) {
    let Some(init) = merged(spec) else { return };
    if is_for_cloudbase(spec, source) {
        return check_cloudbase(group, init, (source, label), problems);
    }
    let (format, windows) = (drive_format(spec, source), is_windows(spec, source));
    let needs_windows = needs_windows(init);
    if needs_windows && !windows {
        let message =
            format!("`user_data` is a script for Windows, but {label} has no such `ostype`");
        let hint = "set it, as in `options: {ostype: win11}`";
        return problems.errors.add(init.place.problem(message).hint(hint));
    }
    // The parser has already checked the file's own `citype`.
    if spec.options.contains_key("citype") || (format == NOCLOUD && !needs_windows) {
        return;
    }
    let hint = match windows {
        true => "set `options: {citype: configdrive2}`, with an `ostype` of Windows",
        false => "set `options: {citype: nocloud}`, or `mode: raw` in `cloud_init`",
    };
    let message = format!(
        "`packages` and merged `user_data` would miss the guest: {label} gives it `citype: {format}`"
    );
    let is_released = keeps_vendor_data(init, spec, source);
    let list = if is_released { &mut problems.warnings } else { &mut problems.errors };
    list.add(init.place.problem(message).hint(hint));
}

fn check_cloudbase(
    group: &Group,
    init: &Spanned<CloudInit>,
    (source, label): (Option<&pb::Guest>, &str),
    problems: &mut Problems,
) {
    if let Some(meta) = source.and_then(|guest| guest.snippets.get("meta"))
        && (init.password.is_some() || !init.ssh_keys.is_empty())
    {
        let message = format!(
            "Windows gets `password` and `ssh_keys` in the metadata, which the `cicustom meta={meta}` \
             of {label} replaces"
        );
        let hint = "remove `meta=` from that `cicustom`, or put them in that snippet";
        problems.errors.add(init.place.problem(message).hint(hint));
    }
    if init.user.is_some() {
        let message = "Cloudbase-Init ignores `user`, and sets up the account in its own settings";
        let hint = "set `username` in the guest's cloudbase-init.conf, and write `user: null` here";
        problems.warnings.add(init.place.problem(message).hint(hint));
    }
    // Each VM has a copy, with its own hostname.
    let bytes = init.user_data.as_ref().map_or(0, |data| data.expose().len());
    if bytes.saturating_mul(group.vms.len()) > limits::SETTINGS_BYTES {
        let message = format!("`user_data` is too long for {} Windows VMs", group.vms.len());
        problems.errors.add(init.place.problem(message).hint("have the guest download the rest"));
    }
}
