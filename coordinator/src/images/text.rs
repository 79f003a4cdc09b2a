//! Text as servers and editors encode it.

/// Reads UTF-8, or the UTF-16 that PowerShell writes, without its byte-order mark.
pub fn decode_text(bytes: &[u8]) -> String {
    match bytes {
        [0xff, 0xfe, rest @ ..] if rest.get(1) == Some(&0) => {
            let units: Vec<u16> =
                rest.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect();
            String::from_utf16_lossy(&units)
        }
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}
