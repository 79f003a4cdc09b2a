//! User data may be gzipped, whole or part by part.

use std::io::Read;

use flate2::read::MultiGzDecoder;

use crate::fleet::limits;

/// Unpacks `bytes` if they are gzipped. The error completes "the file …".
pub fn unpacked(bytes: Vec<u8>) -> Result<Vec<u8>, String> {
    if !bytes.starts_with(&[0x1F, 0x8B]) {
        return Ok(bytes);
    }
    let (mut out, limit) = (Vec::new(), limits::REFERENCED_FILE_BYTES);
    match MultiGzDecoder::new(bytes.as_slice()).take(limit as u64 + 1).read_to_end(&mut out) {
        Err(_) => Err("is damaged gzip data".into()),
        Ok(length) if length > limit => Err(format!("unpacks to more than {}", limits::mib(limit))),
        Ok(_) => Ok(out),
    }
}
