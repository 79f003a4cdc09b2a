//! Sizes and durations as text.

use std::time::Duration;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

const SUFFIXES: [(char, u64); 4] = [('T', TIB), ('G', GIB), ('M', MIB), ('K', KIB)];

pub fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// A decimal number of `unit`s, rounded down.
pub fn scaled(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
    if !is_digits(whole) || !is_digits(fraction) {
        return None;
    }
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(unit.into())? / divisor).try_into().ok()
}

/// A size as Proxmox reads it: bytes, or a number with K, M, G or T.
pub fn parse_size(text: &str) -> Option<u64> {
    let suffixed =
        SUFFIXES.iter().find_map(|&(letter, unit)| Some((text.strip_suffix(letter)?, unit)));
    let (number, unit) = suffixed.unwrap_or((text, 1));
    scaled(number, unit)
}

/// A size as Proxmox writes it: in the largest unit that divides it.
pub fn format_size(bytes: u64) -> String {
    match SUFFIXES.iter().find(|(_, unit)| bytes.is_multiple_of(*unit)) {
        Some((letter, unit)) => format!("{}{letter}", bytes / unit),
        None => bytes.to_string(),
    }
}

/// A size as progress lines show it, such as `1.5 GiB`.
pub fn render_bytes(bytes: u64) -> String {
    match SUFFIXES.iter().find(|(_, unit)| bytes >= *unit) {
        Some((letter, unit)) => format!("{:.1} {letter}iB", bytes as f64 / *unit as f64),
        None => format!("{bytes}.0 B"),
    }
}

/// A size on the `drover-sandbox` command line.
pub fn size_argument(text: &str) -> Result<u64, String> {
    parse_size(text.to_uppercase().trim_end_matches('B').trim_end_matches('I'))
        .ok_or_else(|| format!("`{text}` is not a size; write it like 50M or 256G"))
}

/// A duration on the `drover-sandbox` command line.
pub fn duration_argument(text: &str) -> Result<Duration, String> {
    [("ms", 1), ("s", 1000), ("m", 60_000)]
        .iter()
        .find_map(|&(suffix, unit)| scaled(text.strip_suffix(suffix)?, unit))
        .or((text == "0").then_some(0))
        .filter(|&millis| millis <= 86_400_000)
        .map(Duration::from_millis)
        .ok_or_else(|| {
            format!("`{text}` is not a duration of up to a day; write it like 300ms or 5s")
        })
}

/// Seconds since the epoch as a date and a time in UTC, with `separator` between them.
pub fn render_time(seconds: u64, separator: char) -> String {
    let time = time::OffsetDateTime::UNIX_EPOCH
        .saturating_add(time::Duration::seconds(seconds.try_into().unwrap_or(i64::MAX)));
    format!(
        "{}{separator}{:02}:{:02}:{:02}",
        time.date(),
        time.hour(),
        time.minute(),
        time.second()
    )
}
