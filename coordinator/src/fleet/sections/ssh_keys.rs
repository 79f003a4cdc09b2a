//! Public keys, from a file or written in place, as lines that reach the guest intact.

use base64::Engine;
use ssh_key::PublicKey;

use crate::fleet::Span;
use crate::fleet::read::resolver::{PRIVATE_KEY, Purpose, USE_PUBLIC_KEY};
use crate::fleet::read::values::{Checked, ValueError, invalid};
use crate::fleet::read::{Field, Reader, references};
use crate::fleet::text::has_private_key;

const RFC_4716_BEGIN: &str = "---- BEGIN SSH2 PUBLIC KEY";
const RFC_4716_END: &str = "---- END SSH2 PUBLIC KEY";

pub fn read(r: &mut Reader, field: &Field) -> Option<Vec<String>> {
    let mut keys: Vec<String> = r.list(field, 1000, item)?.into_iter().flatten().collect();
    let mut seen = std::collections::HashSet::new();
    keys.retain(|key| seen.insert(key.clone()));
    Some(keys)
}

/// Every key's Base64 begins `AAAA`, and every OpenSSH private key's has it early on.
fn is_path(text: &str) -> bool {
    let has_key = text.contains("AAAA") || text.contains(' ') && is_key_type(first_word(text).0);
    !(has_key || text.contains('\n') || text.contains("://") || has_private_key(text))
}

fn item(r: &mut Reader, field: &Field) -> Option<Vec<String>> {
    let content = references::content(r, field, Purpose::PublicKeys, is_path)?;
    let written_here = field.node.text().is_some_and(|text| !is_path(text));
    let subject = format!("{}: {}", field.path, content.origin);
    // What is not a public key may be a private one, so it is never quoted.
    let unquoted = match written_here {
        true => Span { start: 0, end: 0, ..r.span(field) },
        false => r.span(field),
    };
    if has_private_key(&content.text) {
        let problem = unquoted.problem(format!("{subject} {PRIVATE_KEY}")).hint(USE_PUBLIC_KEY);
        if written_here {
            r.private_key.get_or_insert_with(|| problem.clone());
        }
        r.errors.add(problem);
        return None;
    }
    let keys = match parse(&content.text) {
        Ok(keys) if !keys.is_empty() => keys,
        Ok(_) => return r.refuse(field, format!("{subject} holds no key"), USE_PUBLIC_KEY),
        Err((line, ValueError { why, hint })) => {
            r.error(&unquoted, format!("{subject} {why}, on its line {line}"), hint);
            return None;
        }
    };
    if keys.iter().any(|key| key.lost_comment) {
        let message = format!("{subject} has a key whose comment is left out");
        let hint =
            "Proxmox copies keys into YAML unquoted, where `: ` in a comment would lose the key";
        r.warn(&r.span(field), message, hint);
    }
    Some(keys.into_iter().map(|key| key.line).collect())
}

struct Key {
    line: String,
    lost_comment: bool,
}

fn damaged<E>(_: E) -> ValueError {
    invalid("has a key that is damaged or cut short", "copy it again, whole and on one line")
}

/// The error comes with its line number.
fn parse(text: &str) -> Result<Vec<Key>, (usize, ValueError)> {
    let mut keys = Vec::new();
    let mut lines = text.lines().map(str::trim).zip(1..);
    while let Some((line, number)) = lines.next() {
        let key = if line.is_empty() || line.starts_with('#') {
            continue;
        } else if line.starts_with(RFC_4716_BEGIN) {
            let block = lines.by_ref().map(|(line, _)| line);
            rfc_4716(block.take_while(|line| !line.starts_with(RFC_4716_END)))
        } else {
            openssh(line)
        };
        keys.push(key.map_err(|error| (number, error))?);
    }
    Ok(keys)
}

fn is_key_type(word: &str) -> bool {
    ["ssh-", "ecdsa-sha2-", "sk-"].iter().any(|start| word.starts_with(start))
}

/// Splits at the first space outside double quotes.
fn first_word(text: &str) -> (&str, &str) {
    let (mut quoted, mut escaped) = (false, false);
    let end = text.find(|c: char| {
        quoted ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        c.is_whitespace() && !quoted
    });
    let (word, rest) = text.split_at(end.unwrap_or(text.len()));
    (word, rest.trim_start())
}

fn openssh(line: &str) -> Checked<Key> {
    let (first, after_first) = first_word(line);
    let (options, key) = if is_key_type(first) { ("", line) } else { (first, after_first) };
    let (kind, rest) = first_word(key);
    let (data, comment) = first_word(rest);
    if !is_key_type(kind) || !line.starts_with(|c: char| c.is_ascii_alphabetic()) {
        let hint = "give a path, or a line such as `ssh-ed25519 AAAA… name`; download a URL first";
        return Err(invalid("is not an SSH public key", hint));
    }
    let key = format!("{kind} {data}");
    PublicKey::from_openssh(&key).map_err(damaged)?;
    if breaks_yaml(options) || options.contains(" #") {
        let hint = "Proxmox copies keys into YAML unquoted, where these break; reword the options";
        return Err(invalid("has key options that hold `: ` or ` #`", hint));
    }
    Ok(with_comment(format!("{options} {key}").trim_start(), comment))
}

fn rfc_4716<'a>(lines: impl Iterator<Item = &'a str>) -> Checked<Key> {
    let (mut headers, mut data, mut continued) = (String::new(), String::new(), false);
    for line in lines {
        if continued || line.contains(':') {
            continued = line.ends_with('\\');
            headers += line.trim_end_matches('\\');
            headers += if continued { "" } else { "\n" };
        } else {
            data += line;
        }
    }
    let bytes = base64::prelude::BASE64_STANDARD.decode(data).map_err(damaged)?;
    let key = PublicKey::from_bytes(&bytes).and_then(|key| key.to_openssh());
    let comment = headers.lines().find_map(|header| header.strip_prefix("Comment:"));
    let comment = comment.unwrap_or_default().trim().trim_matches('"');
    Ok(with_comment(&key.map_err(damaged)?, comment))
}

fn breaks_yaml(text: &str) -> bool {
    let is_break =
        |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{FFFE}' | '\u{FFFF}');
    text.contains(": ") || text.ends_with(':') || text.contains(is_break)
}

fn with_comment(key: &str, comment: &str) -> Key {
    let lost_comment = breaks_yaml(comment);
    let kept = if lost_comment { "" } else { comment };
    Key { line: format!("{key} {kept}").trim_end().to_owned(), lost_comment }
}
