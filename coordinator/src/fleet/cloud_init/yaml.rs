//! Reads user data as YAML, and writes a tree as YAML again.
//!
//! A serialiser would have to give `0644` or `no` a type, and YAML's versions disagree on which.
//! Here what was written without quotes stays as it was, and all other text is quoted.

use std::rc::Rc;

use crate::fleet::limits;
use crate::fleet::read::values::{Checked, ValueError, invalid};
use crate::fleet::yaml::tree::{self, Cause, Kind, Node};

pub fn too_large() -> ValueError {
    let limit = limits::mib(limits::REFERENCED_FILE_BYTES);
    let hint = "have the guest download large files";
    invalid(format!("comes to more than the {limit} that Proxmox reads"), hint)
}

pub fn parse(text: &str) -> Checked<Vec<Rc<Node>>> {
    tree::parse(text).map_err(|error| match error.cause {
        Cause::Limit(what) => invalid(what, "simplify it"),
        Cause::Syntax(detail) => invalid(
            format!("is not valid YAML on its line {}: {detail}", error.position.line),
            "check the indentation and quotes there; `{{variables}}` need `render: true`",
        ),
    })
}

/// Given a scalar's text and whether it is plain, gives what to write instead.
pub type Rewrite<'a> = dyn Fn(&str, bool) -> Checked<(String, bool)> + 'a;

pub fn unchanged(text: &str, plain: bool) -> Checked<(String, bool)> {
    Ok((text.to_owned(), plain))
}

pub fn write(root: &Node, rewrite: &Rewrite<'_>) -> Checked<String> {
    let mut writer = Writer { out: String::new(), rewrite };
    writer.value(root, 0)?;
    Ok(format!("{}\n", writer.out.trim_start()))
}

struct Writer<'a> {
    out: String,
    rewrite: &'a Rewrite<'a>,
}

impl Writer<'_> {
    /// Continues a line that ends in `:` or `-`.
    fn value(&mut self, node: &Node, indent: usize) -> Checked<()> {
        if self.out.len() > limits::REFERENCED_FILE_BYTES {
            return Err(too_large());
        }
        if let Some(tag) = &node.tag {
            self.out += &format!(" {tag}");
        }
        match &node.kind {
            Kind::Scalar { .. } if node.is_blank() => {}
            Kind::Scalar { text, plain } => self.out += &format!(" {}", self.scalar(text, *plain)?),
            Kind::List(items) if items.is_empty() => self.out += " []",
            Kind::Map(entries) if entries.is_empty() => self.out += " {}",
            Kind::List(items) => {
                for item in items {
                    self.out += &format!("\n{:indent$}-", "");
                    self.value(item, indent + 2)?;
                }
            }
            Kind::Map(entries) => {
                for (key, value) in entries {
                    let key = self.scalar(key.text().unwrap_or_default(), key.plain().is_some())?;
                    self.out += &format!("\n{:indent$}{key}:", "");
                    self.value(value, indent + 2)?;
                }
            }
        }
        Ok(())
    }

    fn scalar(&self, text: &str, plain: bool) -> Checked<String> {
        let (text, plain) = (self.rewrite)(text, plain)?;
        let stands_alone = !(text.is_empty() || text == "-" || text == "?" || text.ends_with(':'));
        let stays_plain = plain && stands_alone && !text.contains(needs_escape);
        Ok(if stays_plain { text } else { format!("\"{}\"", escape(&text)) })
    }
}

/// YAML 1.1 takes some of these for line breaks, and refuses the others.
fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{FEFF}' | '\u{FFFE}' | '\u{FFFF}')
}

/// `text` as it stands between double quotes, in YAML and in JSON.
pub fn escape(text: &str) -> String {
    let mut out = String::new();
    for c in text.chars() {
        match c {
            '"' | '\\' => out.extend(['\\', c]),
            '\n' => out += "\\n",
            _ if needs_escape(c) => out += &format!("\\u{:04x}", u32::from(c)),
            _ => out.push(c),
        }
    }
    out
}
