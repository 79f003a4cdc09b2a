//! Text as editors save it, and as messages quote it.

/// Reads UTF-8 or UTF-16 with any line ending. The error completes "the file …".
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let text = match bytes {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => return Err("is UTF-32 text".into()),
        [0xFF, 0xFE, ..] | [1..=0x7F, 0, _, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] | [0, 1..=0x7F, 0, _, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => utf8(bytes)?,
    };
    if text.contains('\0') {
        return Err(BINARY.into());
    }
    Ok(unix_lines(text.trim_start_matches('\u{FEFF}')))
}

const BINARY: &str = "holds binary data, not text";

fn unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, rest) = bytes.as_chunks::<2>();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
    text.ok().filter(|_| rest.is_empty()).ok_or_else(|| "is damaged UTF-16 text".into())
}

fn utf8(bytes: &[u8]) -> Result<String, String> {
    let Some(chunk) = bytes.utf8_chunks().next() else { return Ok(String::new()) };
    if chunk.invalid().is_empty() {
        return Ok(chunk.valid().to_owned());
    }
    if bytes.contains(&0) {
        return Err(BINARY.into());
    }
    // Guessing the code page would silently change a password or a description.
    let line = unix_lines(chunk.valid()).matches('\n').count() + 1;
    Err(format!("is not UTF-8 at line {line}; its encoding may be Latin-1 or Windows-1252"))
}

/// Names a character that passes for a space, a quote or a dash, or cannot be seen at all.
pub fn lookalike(c: char) -> Option<&'static str> {
    match c {
        '\u{A0}' | '\u{2007}' | '\u{202F}' => Some("a non-breaking space"),
        '\u{2000}'..='\u{200A}' | '\u{3000}' => Some("a typographic space"),
        '\u{200B}' | '\u{2060}' | '\u{FEFF}' => Some("a zero-width space or byte-order mark"),
        '\u{2018}'..='\u{201F}' => Some("a curly quote"),
        '\u{2010}'..='\u{2015}' | '\u{2212}' => Some("a typographic dash"),
        _ => None,
    }
}

pub fn has_private_key(text: &str) -> bool {
    text.contains("PRIVATE KEY-")
        || text.contains("PRIVATE KEY -")
        || text.contains("PuTTY-User-Key")
}

/// Whether it may hold a URL with a user, password, query or fragment. The URL may be malformed, as
/// when it lacks its scheme or its password holds a space or a slash.
pub fn has_credentials(text: &str) -> bool {
    let in_url = |rest: &str| {
        rest.contains(['@', '?']) || rest.split(' ').next().is_some_and(|url| url.contains('#'))
    };
    let has_query = |word: &str| word.split_once('?').is_some_and(|(_, query)| query.contains('='));
    text.lines().filter_map(|line| line.split_once(":/")).any(|(_, rest)| in_url(rest))
        || text.split_whitespace().any(|word| has_login(word) || has_query(word))
}

/// Whether it begins as `USER:PASSWORD@HOST` does.
pub fn has_login(text: &str) -> bool {
    let authority = text.split(['/', '\\']).next().unwrap_or_default();
    authority.split_once(':').is_some_and(|(_, rest)| rest.contains('@'))
}

/// Whether a typo such as `password:x` has made a password part of some other text.
pub fn has_password(text: &str) -> bool {
    let lower = text.to_ascii_lowercase();
    lower.split("password").skip(1).any(|rest| rest.len() > 1 && rest.starts_with([':', '=', ' ']))
}

pub fn may_hold_secret(text: &str) -> bool {
    let lower = text.to_lowercase();
    ["passw", "pasw", "secret", "token"].iter().any(|word| lower.contains(word))
        || has_credentials(text)
}

/// Whether a `user_data` scalar names a file rather than being the data.
pub fn is_user_data_path(text: &str) -> bool {
    !(text.contains('\n') || text.contains(": ") || text.trim_start().starts_with(['#', '{']))
}

/// The start of `text`, on one line and with nothing in it that a terminal would act on or hide.
pub fn excerpt(text: &str) -> String {
    const LONGEST: usize = 100;
    if has_private_key(text) {
        return "<private key>".into();
    }
    if has_credentials(text) {
        return "<URL with credentials>".into();
    }
    if has_password(text) {
        return "<text with a password>".into();
    }
    let mut shown = String::new();
    for (index, c) in text.chars().enumerate() {
        match c {
            _ if index == LONGEST => return shown + "…",
            '\'' | '"' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

pub fn quoted(text: &str) -> String {
    format!("`{}`", excerpt(text))
}

/// The one of `known` that `text` is most likely a typo of.
pub fn nearest<'a>(text: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if text.len() > 100 {
        return None;
    }
    let text = text.to_lowercase().replace('-', "_");
    let allowed = (text.len() / 3).clamp(1, 3);
    let candidates = known.into_iter().filter(|it| it.len().abs_diff(text.len()) <= allowed);
    let scored = candidates
        .take(200)
        .map(|it| (strsim::osa_distance(&text, &it.to_lowercase().replace('-', "_")), it));
    scored.filter(|(distance, _)| *distance <= allowed).min().map(|(_, it)| it)
}

/// A hint for a name that is none of `known`, which are `what`.
pub fn suggest<'a>(text: &str, what: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    const LISTED: usize = 40;
    if let Some(near) = nearest(text, known.clone()) {
        return format!("did you mean {}?", quoted(near));
    }
    let mut names: Vec<_> = known.take(LISTED + 1).map(excerpt).collect();
    if let Some(last) = names.get_mut(LISTED) {
        *last = "…".into();
    }
    if names.is_empty() {
        format!("the file defines no {what}")
    } else {
        format!("the {what} are {}", names.join(", "))
    }
}
