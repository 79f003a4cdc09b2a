//! Takes user data of any form apart into its parts.

use super::config::HEADER;
use super::part::{self, ARCHIVE, Part, in_part};
use super::{archive, mime};
use crate::fleet::read::values::{Checked, ValueError, invalid};
use crate::fleet::{CloudInit, limits};

const CONVERT_BUTANE: &str = "convert it with `butane`, and give the JSON with `mode: raw`";

/// Whether it is one cloud-config or `#!` script, or nothing. That is sent as a single document.
pub fn is_plain(init: &CloudInit) -> bool {
    let start = init.user_data.as_ref().map_or(HEADER, |data| data.expose().trim_start());
    start.starts_with("#!") || start.lines().next().is_some_and(|line| line.trim_end() == HEADER)
}

/// Whether it has a script that only Cloudbase-Init runs.
pub fn needs_windows(init: &CloudInit) -> bool {
    let has_script = |parts: Vec<Part>| parts.iter().any(|part| part.windows_script().is_some());
    !init.raw && !is_plain(init) && parts_of(init).is_ok_and(has_script)
}

pub fn parts_of(init: &CloudInit) -> Checked<Vec<Part>> {
    init.user_data.as_ref().map_or(Ok(Vec::new()), |data| split(data.expose()))
}

/// An archive or MIME message as one with its text decoded. Whatever looks for variables in user
/// data then finds them, and a new boundary or encoding is no change.
pub fn readable(data: &str) -> Option<String> {
    let is_packed = part::type_of(data).is_none_or(|found| found == ARCHIVE);
    let parts = is_packed.then(|| split(data))?.ok().filter(|parts| !parts.is_empty())?;
    Some(mime::write_readable(&parts))
}

fn split(data: &str) -> Checked<Vec<Part>> {
    let data = data.trim_start();
    match part::type_of(data) {
        Some(ARCHIVE) => archive::read(data),
        Some(found) => Ok(vec![Part::new(found, data)]),
        None if mime::is_mime(data) => open_archives(mime::read(data)?),
        None => Err(butane(data).unwrap_or_else(|| {
            let why = "begins with neither `#cloud-config` nor `#!`, nor any other line that \
                       cloud-init or Cloudbase-Init knows";
            invalid(why, "add one as its first line; for any other format, set `mode: raw`")
        })),
    }
}

fn open_archives(packed: Vec<Part>) -> Checked<Vec<Part>> {
    let (mut parts, mut bytes) = (Vec::new(), 0);
    for (index, part) in packed.into_iter().enumerate() {
        let inner = match part.text().filter(|_| part.content_type == ARCHIVE) {
            Some(text) => archive::read(text).map_err(|error| in_part(index, error))?,
            None => vec![part],
        };
        bytes += inner.iter().map(|part| part.bytes().len()).sum::<usize>();
        parts.extend(inner);
        if bytes > limits::REFERENCED_FILE_BYTES {
            return Err(super::yaml::too_large());
        }
        if parts.len() > limits::USER_DATA_PARTS {
            return Err(mime::too_many_parts());
        }
    }
    Ok(parts)
}

/// What is wrong with `data`, if it is the YAML that Ignition's JSON is compiled from.
pub fn butane(data: &str) -> Option<ValueError> {
    let has = |key: &str| data.lines().any(|line| line.starts_with(key));
    let is_other = part::type_of(data).is_some() || mime::is_mime(data);
    (has("variant:") && has("version:") && !is_other)
        .then(|| invalid("is Butane, but the guest reads only Ignition", CONVERT_BUTANE))
}
