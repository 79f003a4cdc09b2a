//! Reads a `#cloud-config-archive`: parts as a YAML list.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::part::{self, CONFIG, Part, in_part};
use super::{mime, yaml};
use crate::fleet::limits;
use crate::fleet::read::values::{Checked, invalid};
use crate::fleet::yaml::tree::{Kind, Node};

const SHAPE: &str = "write each part as `- {type: …, content: …}`, or as its text alone";

pub fn read(text: &str) -> Checked<Vec<Part>> {
    let documents = yaml::parse(text)?;
    let entries = match documents.as_slice() {
        [root] if let Kind::List(entries) = &root.kind => entries,
        _ => return Err(invalid("is an archive, but not one YAML list", SHAPE)),
    };
    if entries.len() > limits::USER_DATA_PARTS {
        return Err(mime::too_many_parts());
    }
    let (mut parts, mut bytes) = (Vec::new(), 0);
    for entry in entries {
        let part = read_entry(entry).map_err(|error| in_part(parts.len(), error))?;
        bytes += part.bytes().len();
        if bytes > limits::REFERENCED_FILE_BYTES {
            return Err(yaml::too_large());
        }
        parts.push(part);
    }
    Ok(parts)
}

fn read_entry(entry: &Node) -> Checked<Part> {
    let content = entry.get("content").unwrap_or(entry);
    let text = content.text().ok_or_else(|| invalid("has no text as its `content`", SHAPE))?;
    let (bytes, implied) = if content.tag.as_deref() == Some("!!binary") {
        let bytes = BASE64_STANDARD.decode(text.replace(char::is_whitespace, ""));
        let bytes = bytes.map_err(|_| invalid("is not valid Base64", "encode it again"))?;
        let implied = str::from_utf8(&bytes).ok().and_then(part::type_of);
        (bytes, implied.unwrap_or("application/octet-stream"))
    } else {
        (text.into(), part::type_of(text).unwrap_or(CONFIG))
    };
    let field = |key| entry.get(key).and_then(Node::text).filter(|text| !text.is_empty());
    let mut part = mime::typed_part(&field("type").unwrap_or(implied).to_lowercase(), bytes)?;
    let fields = entry.entries().iter().filter_map(|(key, value)| key.text().zip(value.text()));
    for (key, value) in fields.filter(|(key, _)| !["content", "type", "filename"].contains(key)) {
        part.add_header(key, value);
    }
    Ok(part.named(field("filename")))
}
