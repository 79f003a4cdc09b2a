//! Parsers for the values of options. An error says what to write instead.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use drover_proto::{Allow, FleetName, Size, Vmid};

pub fn allow() -> impl TypedValueParser<Value = Allow> {
    PossibleValuesParser::new(Allow::ALL.iter().chain([&Allow::SkipHooks]).map(|it| it.name()))
        .try_map(|name| name.parse())
}

pub fn target(text: &str) -> Result<String, &'static str> {
    let is_valid = text.split('/').all(|part| !part.trim().is_empty());
    is_valid.then(|| text.to_owned()).ok_or("write FLEET, FLEET/GROUP or FLEET/VM")
}

pub fn group(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('/').filter(|_| target(text).is_ok());
    parts.map(|(fleet, group)| (fleet.to_owned(), group.to_owned())).ok_or("write FLEET/GROUP")
}

/// A bare number could be meant as MiB or as GiB.
pub fn size(text: &str) -> Result<Size, &'static str> {
    let size = Size::parse(text, Size::BYTE)
        .ok()
        .filter(|size| size.0 == 0 || text.contains(char::is_alphabetic));
    size.ok_or("write a number and a unit, such as 128G or 2T")
}

pub fn vmids(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let vmid = |text: &str| Some(Vmid::try_from(text.trim().parse::<u32>().ok()?).ok()?.get());
    (vmid(first).zip(vmid(last)).map(|(first, last)| first..=last))
        .filter(|range| !range.is_empty())
        .ok_or("write VMIDs from 100 up and rising ranges, as in 100,200-210")
}

pub fn count(text: &str) -> Result<(String, u32), &'static str> {
    text.split_once('=')
        .filter(|(group, _)| !group.is_empty())
        .and_then(|(group, number)| Some((group.to_owned(), number.parse().ok()?)))
        .ok_or("write a group and a whole number, as in web=6")
}

pub fn address(text: &str) -> Result<String, &'static str> {
    let is_name = |host: &str| {
        !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let is_named = |(host, port): (&str, &str)| is_name(host) && port.parse::<u16>().is_ok();
    (text.rsplit_once(':').is_some_and(is_named) || text.parse::<SocketAddr>().is_ok())
        .then(|| text.to_owned())
        .ok_or("write a host and a port, as in drover.example.com:7443 or [2001:db8::1]:7443")
}

pub fn seconds(text: &str) -> Result<u32, &'static str> {
    crate::period::seconds_in(text).ok_or("write a number and a unit, such as 30m, 1h or 2d")
}

pub fn fingerprint(text: &str) -> Result<String, &'static str> {
    let is_valid = text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid
        .then(|| text.to_lowercase())
        .ok_or("write the 16 characters after `ca=` in a VM's notes")
}

pub fn operator_name(text: &str) -> Result<String, &'static str> {
    text.parse::<FleetName>().map(|_| text.to_owned()).map_err(|error| error.rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lifetime_has_a_unit_and_is_positive() {
        assert_eq!(["90s", "1h30m", "2d"].map(seconds), [Ok(90), Ok(5400), Ok(172_800)]);
        for bad in ["", "60", "0s", "-1h", "999999d", "soon"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_target_with_an_empty_part_is_refused() {
        assert!(["", " ", "/", "prod/", "/web"].iter().all(|bad| target(bad).is_err()));
        assert_eq!(target("prod/web").as_deref(), Ok("prod/web"));
    }

    #[test]
    fn vmids_come_alone_or_as_rising_ranges() {
        assert_eq!(["100", " 200-210"].map(vmids), [Ok(100..=100), Ok(200..=210)]);
        for bad in ["", "99", "210-200", "100-", "-100", "100-200-300", "web", "4294967296"] {
            assert!(vmids(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn an_address_needs_its_port() {
        assert!(["pve1:7443", "127.0.0.1:1", "[::1]:7443"].iter().all(|ok| address(ok).is_ok()));
        for bad in ["pve1", "::1", ":7443", "https://pve1:7443", "pve1:70000"] {
            assert!(address(bad).is_err(), "{bad}");
        }
    }
}
