//! Checksums, and the lists that publishers put them in.

use std::collections::BTreeSet;
use std::fmt;

use super::sniff::decode_text;

/// In lower-case hex.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Checksum {
    Sha256(String),
    Sha512(String),
}

impl Checksum {
    pub(super) fn from_hex(hex: &str) -> Option<Self> {
        match hex.len() {
            64 if is_hex(hex) => Some(Self::Sha256(hex.to_ascii_lowercase())),
            128 if is_hex(hex) => Some(Self::Sha512(hex.to_ascii_lowercase())),
            _ => None,
        }
    }

    /// Reads `sha256:HEX` or `sha512:HEX`.
    pub(super) fn from_tagged(text: &str) -> Option<Self> {
        let sum = Self::from_hex(text.split_once(':')?.1)?;
        sum.to_string().eq_ignore_ascii_case(text).then_some(sum)
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sha256(hex) => write!(f, "sha256:{hex}"),
            Self::Sha512(hex) => write!(f, "sha512:{hex}"),
        }
    }
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

struct Line<'a> {
    /// Empty for a checksum that stands alone.
    path: &'a str,
    /// Unset for an algorithm such as MD5.
    sum: Option<Checksum>,
}

/// Reads `HEX  name`, `HEX *name`, `SHA256 (name) = HEX` or `HEX`. PGP armour fits none of them.
fn read_line(line: &str) -> Option<Line<'_>> {
    let line = line.trim();
    let (first, rest) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    let (path, sum) = if first.len() >= 32 && is_hex(first) {
        let name = rest.trim_start();
        (name.strip_prefix('*').unwrap_or(name), Checksum::from_hex(first))
    } else {
        let (tag, rest) = line.split_once('(')?;
        let (name, hex) = rest.rsplit_once('=')?;
        let algorithm =
            tag.trim().to_ascii_lowercase().replace("sha2-", "sha").replace("sha-", "sha");
        let sum = Checksum::from_tagged(&format!("{algorithm}:{}", hex.trim()));
        (name.trim_end().strip_suffix(')')?, sum)
    };
    // `sha256sum` calls its standard input `-`.
    Some(Line { path: if path == "-" { "" } else { path.trim_start_matches("./") }, sum })
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether a list's name says that it is for one file, as `IMAGE.sha256` does.
pub fn is_for_one_file(list_path: &str) -> bool {
    let suffix = list_path.rsplit_once('.').map(|(_, suffix)| suffix.to_ascii_lowercase());
    matches!(suffix.as_deref(), Some("sha256" | "sha512" | "sha256sum" | "sha512sum"))
}

/// The name in a list that has only one.
pub fn only_path(list: &[u8]) -> Option<String> {
    let text = decode_text(list);
    let mut paths = text.split(['\n', '\r']).filter_map(read_line).map(|line| line.path);
    paths.next().filter(|first| paths.all(|path| path == *first)).map(str::to_owned)
}

/// The error completes a sentence that begins with the list's URL.
pub fn find(list: &[u8], image_path: &str) -> Result<Checksum, String> {
    let text = decode_text(list);
    let lines: Vec<Line> = text.split(['\n', '\r']).filter_map(read_line).collect();
    if lines.is_empty() {
        return Err("holds no checksums".into());
    }
    let name = file_name(image_path);
    let all_bare = lines.iter().all(|line| line.path.is_empty());
    let mut named: Vec<&Line> =
        lines.iter().filter(|line| all_bare || file_name(line.path) == name).collect();
    // Among files of that name in several folders, the one that shares most of the image's path.
    let shared =
        |line: &Line| image_path.ends_with(&format!("/{}", line.path)).then_some(line.path.len());
    let best = named.iter().filter_map(|line| shared(line)).max();
    named.retain(|line| shared(line) == best);

    let sums: BTreeSet<&Checksum> = named.iter().filter_map(|line| line.sum.as_ref()).collect();
    let name = name.escape_debug();
    match Vec::from_iter(sums).as_slice() {
        [sum] | [sum @ Checksum::Sha256(_), Checksum::Sha512(_)] => Ok((*sum).clone()),
        [] if named.is_empty() => {
            let closest = lines.iter().map(|line| line.path).filter(|path| path.len() < 256);
            let closest =
                closest.min_by_key(|path| strsim::levenshtein(path, file_name(image_path)));
            let closest = closest.map(|path| format!("; the closest is `{}`", path.escape_debug()));
            Err(format!("has no checksum for `{name}`{}", closest.unwrap_or_default()))
        }
        [] => Err(format!("has neither a SHA-256 nor a SHA-512 for `{name}`")),
        _ => Err(format!("has several different checksums for `{name}`")),
    }
}
