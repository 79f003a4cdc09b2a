//! Reads and writes user data as a MIME message.

use base64::prelude::{BASE64_STANDARD, Engine};
use mailparse::ParsedMail;
use sha2::{Digest, Sha256};

use super::part::{self, Body, PLAIN, Part, SCRIPT, in_part};
use super::yaml::too_large;
use crate::fleet::read::gzip;
use crate::fleet::read::values::{Checked, ValueError, invalid, made_of};
use crate::fleet::{limits, text};

pub fn is_mime(text: &str) -> bool {
    let mut headers = text.lines().take_while(|line| !line.is_empty()).map(str::to_ascii_lowercase);
    headers.any(|line| line.starts_with("content-type:") || line.starts_with("mime-version:"))
}

pub fn too_many_parts() -> ValueError {
    invalid(format!("has more than {} parts", limits::USER_DATA_PARTS), "join some of them")
}

/// The parts of `message` that hold data, however deep they are nested.
pub fn read(message: &str) -> Checked<Vec<Part>> {
    // The parser recurses once for each level, and every level has such a header.
    let lower = message.to_ascii_lowercase();
    let typed = lower.lines().filter(|line| line.starts_with("content-type"));
    if typed.count() > limits::USER_DATA_PARTS + 1 {
        return Err(too_many_parts());
    }
    let malformed = |why: &str| invalid(why, "make it with `cloud-init devel make-mime`");
    let mail = mailparse::parse_mail(message.as_bytes())
        .map_err(|_| malformed("is not a valid MIME message"))?;
    let (mut parts, mut bytes) = (Vec::new(), 0);
    for leaf in mail.parts().filter(|it| it.subparts.is_empty()) {
        if leaf.ctype.mimetype.starts_with("multipart/") {
            return Err(malformed("is a MIME message in which no line has its `boundary`"));
        }
        let part = read_part(leaf).map_err(|error| in_part(parts.len(), error))?;
        bytes += part.bytes().len();
        parts.push(part);
        if bytes > limits::REFERENCED_FILE_BYTES {
            return Err(too_large());
        }
        if parts.len() > limits::USER_DATA_PARTS {
            return Err(too_many_parts());
        }
    }
    Ok(parts)
}

fn read_part(leaf: &ParsedMail) -> Checked<Part> {
    let bytes = leaf.get_body_raw();
    let bytes = bytes.map_err(|_| invalid("is not valid Base64", "encode it again"))?;
    let mut part = typed_part(&leaf.ctype.mimetype, bytes)?;
    leaf.headers.iter().for_each(|it| part.add_header(&it.get_key(), &it.get_value()));
    let disposition = leaf.get_content_disposition();
    let name = disposition.params.get("filename").or(leaf.ctype.params.get("name"));
    Ok(part.named(name.map(String::as_str)))
}

/// As cloud-init does, unpacks a gzipped part, and tells a vague type from how the text begins.
pub fn typed_part(declared: &str, bytes: Vec<u8>) -> Checked<Part> {
    if !(declared.contains('/') && made_of(declared, "/.+-_")) {
        return Err(invalid("has no valid content type", "write one such as `text/cloud-config`"));
    }
    let unreadable = |why| invalid(why, "save it as UTF-8 text");
    let is_gzip = declared.starts_with("application/")
        && ["gzip", "gunzip", "x-compress"].iter().any(|word| declared.contains(word));
    let (declared, bytes) = match is_gzip {
        true => (PLAIN, gzip::unpacked(bytes).map_err(unreadable)?),
        false => (declared, bytes),
    };
    if !declared.starts_with("text/") {
        return Ok(Part { body: Body::Binary(bytes), ..Part::new(declared, "") });
    }
    let text = text::decode(&bytes).map_err(unreadable)?;
    let is_vague = [PLAIN, SCRIPT, "text/x-not-multipart"].contains(&declared);
    Ok(match part::type_of(&text) {
        Some(found) if is_vague || found == declared => Part::new(found, text.trim_start()),
        _ => Part::new(declared, text),
    })
}

/// For the guest. Python's MIME parser would garble text that is not ASCII.
pub fn write(parts: &[Part]) -> String {
    write_with(parts, |text| text.is_ascii() && !text.contains('\r'))
}

/// With all text in the clear, so that the variables in it can be seen.
pub fn write_readable(parts: &[Part]) -> String {
    write_with(parts, |_| true)
}

fn write_with(parts: &[Part], stays_text: fn(&str) -> bool) -> String {
    // No part can hold its own hash.
    let hash = parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part.bytes()));
    let boundary = hex::encode(&hash.finalize()[..16]);
    let mut out =
        format!("Content-Type: multipart/mixed; boundary=\"{boundary}\"\nMIME-Version: 1.0\n");
    for part in parts {
        out += &format!("\n--{boundary}\nContent-Type: {}\n", part.content_type);
        if let Some(name) = &part.filename {
            out += &format!("Content-Disposition: attachment; filename=\"{name}\"\n");
        }
        out.extend(part.headers.iter().map(|(name, value)| format!("{name}: {value}\n")));
        if let Some(text) = part.text().filter(|text| stays_text(text)) {
            out += &format!("\n{text}");
        } else {
            out += "Content-Transfer-Encoding: base64\n\n";
            // 57 bytes make a line of 76 characters.
            out.extend(part.bytes().chunks(57).map(|line| BASE64_STANDARD.encode(line) + "\n"));
        }
    }
    out + &format!("\n--{boundary}--\n")
}
