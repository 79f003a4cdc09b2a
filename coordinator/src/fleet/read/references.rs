//! Values that may come from outside the fleet file: `{file: PATH}` and `{env: NAME}`.

use super::gzip;
use super::reader::{Field, Reader};
use super::resolver::{PRIVATE_KEY, Purpose, USE_PUBLIC_KEY};
use super::values::Checked;
use crate::fleet::text::{self, quoted};
use crate::fleet::yaml::tree::Kind;
use crate::fleet::{Spanned, known_keys};

/// Text given in place, or read from a file or a variable.
pub struct Content {
    /// Without byte-order mark, and with Unix line endings.
    pub text: String,
    /// As it was saved; unset when that is UTF-16 or has a byte-order mark.
    pub exact: Option<String>,
    /// Such as "file `x`", for messages.
    pub origin: String,
}

/// Reads `{file: PATH}`, `{env: NAME}` or a scalar, which `is_path` may take for a file's name.
pub fn content(
    r: &mut Reader,
    field: &Field,
    purpose: Purpose,
    is_path: fn(&str) -> bool,
) -> Option<Content> {
    if !matches!(field.node.kind, Kind::Map(_)) {
        let text = r.text(field)?;
        if is_path(text) {
            return file(r, field, text, purpose);
        }
        let origin = "the text".into();
        return Some(Content { text: text.into(), exact: Some(text.into()), origin });
    }
    // Its keys go unnamed: `{hunter2}` is a map too.
    let only = match field.node.entries() {
        [(key, _)] => key.text().filter(|key| known_keys::has(known_keys::REFERENCE, key)),
        _ => None,
    };
    let Some(kind) = only else {
        let message =
            format!("{} is a map, but not `{{env: NAME}}` or `{{file: PATH}}`", field.path);
        return r.refuse(field, message, "write one of those; put text in quotes, or under `|`");
    };
    let inner = r.entries(field)?.pop()?.1;
    let name = r.text(&inner)?;
    if kind == "file" {
        return file(r, &inner, name, purpose);
    }
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        let message = format!("{} is not the name of a variable", inner.path);
        let hint = "write the name alone, without `$`, as in `{env: TOKEN}`";
        return r.refuse(&inner, message, hint);
    }
    let bytes = r.resolver.env(name, purpose);
    let origin = format!("environment variable {}", quoted(name));
    decoded(r, &inner, origin, bytes, "export it where you run drover")
}

fn file(r: &mut Reader, field: &Field, written: &str, purpose: Purpose) -> Option<Content> {
    r.charge(&r.span(field), 0)?;
    let path = r.sources.rebase(field.node.position, written);
    let mut bytes = r.resolver.file(&path, purpose);
    if purpose == Purpose::UserData {
        bytes = bytes.and_then(gzip::unpacked);
    }
    let hint = if written.contains("${") && field.path.contains(".user_data") {
        "`user_data` takes no params; name each environment's file in a fleet file of its own"
    } else {
        "name a text file by a path that is absolute, relative to the fleet file, or under `~`"
    };
    decoded(r, field, format!("file {}", quoted(written)), bytes, hint)
}

fn decoded(
    r: &mut Reader,
    field: &Field,
    origin: String,
    bytes: Result<Vec<u8>, String>,
    hint: &str,
) -> Option<Content> {
    let path = &field.path;
    let bytes = match bytes {
        Ok(bytes) => bytes,
        Err(why) => {
            let hint = if why == PRIVATE_KEY { USE_PUBLIC_KEY } else { hint };
            return r.refuse(field, format!("{path}: {origin} {why}"), hint);
        }
    };
    r.charge(&r.span(field), bytes.len())?;
    match text::decode(&bytes) {
        Ok(text) if text.trim().is_empty() => {
            r.refuse(field, format!("{path}: {origin} is empty"), "give it a value")
        }
        Ok(text) => {
            let exact = String::from_utf8(bytes).ok();
            let exact = exact.filter(|it| !it.starts_with('\u{FEFF}') && !it.contains('\0'));
            Some(Content { text, exact, origin })
        }
        Err(why) => r.refuse(field, format!("{path}: {origin} {why}"), "save it as UTF-8 text"),
    }
}

/// A value, `{env: NAME}` or `{file: PATH}`. The line ending that closes a file is not part of it.
pub fn secret(r: &mut Reader, field: &Field) -> Option<String> {
    let text = content(r, field, Purpose::Other, |_| false)?.text;
    let written_here = field.node.text().is_some();
    Some(if written_here { text } else { text.trim_end_matches('\n').to_owned() })
}

/// A URL, or `{env: NAME}` or `{file: PATH}` for one with credentials.
pub fn url<T>(r: &mut Reader, field: &Field, check: fn(&str) -> Checked<T>) -> Option<Spanned<T>> {
    if !matches!(field.node.kind, Kind::Map(_)) {
        return r.value(field, check);
    }
    let Content { text, origin, .. } = content(r, field, Purpose::Other, |_| false)?;
    match check(text.trim()) {
        Ok(value) => Some(r.spanned(field, value)),
        Err(it) => r.refuse(field, format!("{}: {origin} {}", field.path, it.why), it.hint),
    }
}
