//! Values that come from outside the fleet file, and the lines of it that must not be quoted.

use std::collections::BTreeSet;
use std::rc::Rc;

use drover_proto::pb;

use super::reader::{Field, Reader};
use super::text::{self, has_credentials, has_password, has_private_key, nearest, quoted};
use super::tree::{Kind, Mark, Node};
use super::{Place, keys, limits};

/// Where `parse` gets files and variables. An error completes a sentence about the file or variable.
pub trait Resolver {
    fn file(&mut self, written: &str, purpose: Purpose) -> Result<Vec<u8>, String>;
    fn env(&mut self, name: &str, purpose: Purpose) -> Result<Vec<u8>, String>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    PublicKeys,
    Other,
}

pub const PRIVATE_KEY: &str = "holds a private key";

/// Answers from what `load` recorded.
impl Resolver for &pb::FleetSource {
    fn file(&mut self, written: &str, _: Purpose) -> Result<Vec<u8>, String> {
        outcome(self.files.get(written))
    }

    fn env(&mut self, name: &str, _: Purpose) -> Result<Vec<u8>, String> {
        outcome(self.env.get(name))
    }
}

pub fn outcome(recorded: Option<&pb::LocalValue>) -> Result<Vec<u8>, String> {
    match recorded.and_then(|value| value.outcome.as_ref()) {
        Some(pb::local_value::Outcome::Value(bytes))
            if bytes.len() > limits::REFERENCED_FILE_BYTES =>
        {
            Err(too_large())
        }
        Some(pb::local_value::Outcome::Value(bytes)) => Ok(bytes.clone()),
        Some(pb::local_value::Outcome::Error(error)) => Err(error.clone()),
        None => Err("was not sent with the fleet file".into()),
    }
}

pub fn too_large() -> String {
    format!("is larger than {}", limits::mib(limits::REFERENCED_FILE_BYTES))
}

/// Text given in place, or read from a file or a variable.
pub struct Content {
    /// Without byte-order mark, and with Unix line endings.
    pub text: String,
    /// As it was saved; unset when that is UTF-16 or has a byte-order mark.
    pub exact: Option<String>,
    /// Such as "file `x`", for messages.
    pub origin: String,
}

impl Reader<'_> {
    /// Reads `{file: PATH}`, `{env: NAME}` or a scalar, which `is_path` may take for a file's name.
    pub fn content(
        &mut self,
        field: &Field<'_>,
        purpose: Purpose,
        is_path: fn(&str) -> bool,
    ) -> Option<Content> {
        if !matches!(field.node.kind, Kind::Map(_)) {
            let text = self.text(field)?;
            if is_path(text) {
                return self.file(field, text, purpose);
            }
            let origin = "the text".into();
            return Some(Content { text: text.into(), exact: Some(text.into()), origin });
        }
        // Its keys go unnamed: `{hunter2}` is a map too.
        let only = match field.node.entries() {
            [(key, _)] => key.text().filter(|key| keys::REFERENCE.contains(key)),
            _ => None,
        };
        let Some(kind) = only else {
            let message =
                format!("{} is a map, but not `{{env: NAME}}` or `{{file: PATH}}`", field.path);
            return self.refuse(
                field,
                message,
                "write one of those; put text in quotes, or under `|`",
            );
        };
        let inner = self.entries(field)?.pop()?.1;
        let name = self.text(&inner)?;
        if kind == "file" {
            return self.file(&inner, name, purpose);
        }
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            let message = format!("{} is not the name of a variable", inner.path);
            return self.refuse(
                &inner,
                message,
                "write the name alone, without `$`, as in `{env: TOKEN}`",
            );
        }
        let bytes = self.resolver.env(name, purpose);
        let origin = format!("environment variable {}", quoted(name));
        self.decoded(&inner, origin, bytes, "export it where you run drover")
    }

    fn file(&mut self, field: &Field<'_>, written: &str, purpose: Purpose) -> Option<Content> {
        self.spend(&self.place(field), 0)?;
        let bytes = self.resolver.file(written, purpose);
        let hint =
            "name a text file by a path that is absolute, relative to the fleet file, or under `~`";
        self.decoded(field, format!("file {}", quoted(written)), bytes, hint)
    }

    fn decoded(
        &mut self,
        field: &Field<'_>,
        origin: String,
        bytes: Result<Vec<u8>, String>,
        hint: &str,
    ) -> Option<Content> {
        let path = &field.path;
        let bytes = match bytes {
            Ok(bytes) => bytes,
            Err(why) => {
                let hint = if why == PRIVATE_KEY { super::ssh_keys::USE_PUBLIC } else { hint };
                return self.refuse(field, format!("{path}: {origin} {why}"), hint);
            }
        };
        self.spend(&self.place(field), bytes.len())?;
        match text::decode(&bytes) {
            Ok(text) if text.trim().is_empty() => {
                self.refuse(field, format!("{path}: {origin} is empty"), "give it a value")
            }
            Ok(text) => {
                let exact = String::from_utf8(bytes).ok();
                let exact = exact.filter(|it| !it.starts_with('\u{FEFF}') && !it.contains('\0'));
                Some(Content { text, exact, origin })
            }
            Err(why) => {
                self.refuse(field, format!("{path}: {origin} {why}"), "save it as UTF-8 text")
            }
        }
    }

    /// A value, `{env: NAME}` or `{file: PATH}`. The line ending that closes a file is not part of it.
    pub fn secret(&mut self, field: &Field<'_>) -> Option<String> {
        let text = self.content(field, Purpose::Other, |_| false)?.text;
        let written_here = field.node.text().is_some();
        Some(if written_here { text } else { text.trim_end_matches('\n').to_owned() })
    }
}

/// Lines of the fleet file that hold a secret, or are very long.
/// A problem on one has no span, so it is not quoted.
#[derive(Default)]
pub struct SecretLines(BTreeSet<u32>);

impl SecretLines {
    pub fn of(text: &str, documents: &[Rc<Node>]) -> Self {
        let mut marks = BTreeSet::new();
        let mut hide = |node: &Node| {
            node.walk(&mut |part| {
                // A block of text ends on the line after its last.
                let ends_early = part.text().is_some_and(|text| text.ends_with('\n'));
                let last = part.mark.last_line.saturating_sub(ends_early.into());
                marks.insert((part.mark.line, last.max(part.mark.line)));
            });
        };
        for root in documents {
            root.walk(&mut |node| {
                let tests = [has_private_key, has_credentials, has_password];
                if node.text().is_some_and(|text| tests.iter().any(|has| has(text))) {
                    hide(node);
                }
                let secrets = node.entries().iter().filter(|(key, value)| is_secret(key, value));
                secrets.for_each(|(_, value)| hide(value));
            });
            let vars = root.get("vars").map_or(&[][..], Node::entries);
            vars.iter()
                .filter(|(_, value)| !is_reference(value))
                .for_each(|(_, value)| hide(value));
        }
        let long = text.lines().zip(1..).filter(|(line, _)| line.len() > limits::QUOTED_LINE_BYTES);
        marks.extend(long.map(|(_, number)| (number, number)));
        Self(marks.into_iter().flat_map(|(first, last)| first..=last).collect())
    }

    pub fn contains(&self, line: u32) -> bool {
        self.0.contains(&line)
    }

    pub fn place(&self, path: &str, mark: Mark) -> Place {
        let hidden = self.0.range(mark.line..=mark.last_line.max(mark.line)).next().is_some();
        let (start, end) = if hidden { (0, 0) } else { (mark.start, mark.end) };
        Place { path: path.to_owned(), line: mark.line, start, end }
    }
}

fn is_reference(node: &Node) -> bool {
    matches!(node.entries(), [(key, _)] if key.text().is_some_and(|key| keys::REFERENCE.contains(&key)))
}

/// A misspelt key hides its value too, since that is the very line an error will point at.
fn is_secret(key: &Node, value: &Node) -> bool {
    let key = key.text().unwrap_or_default();
    match nearest(key, ["password", "user_data"]) {
        _ if is_reference(value) => false,
        Some("user_data") => !value.text().is_some_and(super::cloud_init_layer::is_path),
        Some(_) => true,
        None => value.text().is_some() && may_hold_secret(key),
    }
}

pub fn may_hold_secret(text: &str) -> bool {
    let lower = text.to_lowercase();
    ["passw", "pasw", "secret", "token"].iter().any(|word| lower.contains(word))
        || has_credentials(text)
}
