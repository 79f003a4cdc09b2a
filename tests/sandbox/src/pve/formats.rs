//! Proxmox's named string formats.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::schema::Kind;
use crate::node::Vmid;
use crate::units::{is_digits, parse_size};

pub const NIC_MODELS: &str = "e1000 e1000-82540em e1000-82544gc e1000-82545em e1000e i82551 i82557b \
    i82559er ne2k_isa ne2k_pci pcnet rtl8139 virtio vmxnet3";

pub const VMID: Kind = Kind::Format(is_vmid, "value does not look like a valid VM ID");
pub const DNS_NAME: Kind = Kind::Format(is_dns_name, "value does not look like a valid DNS name");
pub const NODE: Kind = Kind::Format(is_label, "value does not look like a valid node name");
pub const STORAGE: Kind =
    Kind::Format(is_storage_id, "storage ID '{}' contains illegal characters");
pub const POOL: Kind = Kind::Format(is_pool, "pool name '{}' contains invalid characters");
pub const CONFIG_ID: Kind = Kind::Format(is_config_id, "invalid configuration ID '{}'");
pub const VOLUME: Kind = Kind::Format(is_volume_id, "unable to parse volume ID '{}'");
pub const SIZE: Kind =
    Kind::Format(|text| parse_size(text).is_some(), "value does not look like a valid disk size");
pub const URL_ENCODED: Kind =
    Kind::Format(|text| made_of(text, "-%_.!~*'()"), "invalid urlencoded string: {}");
pub const IMAGE_FORMAT: Kind = Kind::OneOf("raw qcow2 vmdk");

pub fn boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    }
}

/// Whether the text has only ASCII letters, digits and `others`.
pub fn made_of(text: &str, others: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

pub fn is_vmid(text: &str) -> bool {
    is_digits(text)
        && !text.starts_with('0')
        && text.parse().is_ok_and(|vmid: Vmid| (100..=999_999_999).contains(&vmid))
}

pub fn is_label(text: &str) -> bool {
    !text.is_empty() && made_of(text, "-") && !text.starts_with('-') && !text.ends_with('-')
}

pub fn is_dns_name(text: &str) -> bool {
    text.split('.').all(is_label)
}

pub fn is_config_id(text: &str) -> bool {
    text.len() > 1 && text.starts_with(|c: char| c.is_ascii_alphabetic()) && made_of(text, "_-")
}

pub fn is_storage_id(text: &str) -> bool {
    is_config_id(&text.replace('.', "-")) && text.ends_with(|c: char| c.is_ascii_alphanumeric())
}

fn is_pool(text: &str) -> bool {
    text.split('/').count() <= 3
        && text.split('/').all(|part| !part.is_empty() && made_of(part, "._-"))
}

pub fn is_volume_id(text: &str) -> bool {
    text.split_once(':').is_some_and(|(storage, name)| is_storage_id(storage) && !name.is_empty())
}

pub fn is_volume_or_path(text: &str) -> bool {
    text.starts_with('/') || is_volume_id(text)
}

pub fn is_tag(text: &str) -> bool {
    made_of(text, "_+.-") && !text.starts_with(['+', '.', '-'])
}

pub fn is_bridge(text: &str) -> bool {
    !text.is_empty() && made_of(text, "-_.")
}

fn is_hex_groups(text: &str, separator: char, lengths: &[usize]) -> bool {
    text.split(separator).map(str::len).eq(lengths.iter().copied())
        && text.chars().all(|c| c == separator || c.is_ascii_hexdigit())
}

pub fn is_uuid(text: &str) -> bool {
    is_hex_groups(text, '-', &[8, 4, 4, 4, 12])
}

pub fn is_unicast_mac(text: &str) -> bool {
    is_hex_groups(text, ':', &[2; 6])
        && text.chars().nth(1).and_then(|c| c.to_digit(16)).is_some_and(|digit| digit % 2 == 0)
}

/// An address and its prefix length.
pub fn cidr(text: &str) -> Option<(IpAddr, u8)> {
    let (address, prefix) = text.split_once('/')?;
    let (address, prefix): (IpAddr, u8) = (address.parse().ok()?, prefix.parse().ok()?);
    (8..=if address.is_ipv4() { 32 } else { 128 }).contains(&prefix).then_some((address, prefix))
}

pub fn is_ipv4_config(text: &str) -> bool {
    matches!(text, "dhcp" | "manual") || cidr(text).is_some_and(|(address, _)| address.is_ipv4())
}

pub fn is_ipv6_config(text: &str) -> bool {
    matches!(text, "dhcp" | "manual" | "auto")
        || cidr(text).is_some_and(|(address, _)| address.is_ipv6())
}

pub fn is_ipv4(text: &str) -> bool {
    text.parse::<Ipv4Addr>().is_ok()
}

pub fn is_ipv6(text: &str) -> bool {
    text.parse::<Ipv6Addr>().is_ok()
}

/// Numbers and ranges such as `1;4-7`, or `1,4-7`.
pub fn is_ranges(text: &str) -> bool {
    text.split([';', ',']).all(|range| range.splitn(2, '-').all(is_digits))
}

/// Numbers and ranges such as `1;4-7`.
pub fn is_range_list(text: &str) -> bool {
    !text.contains(',') && is_ranges(text)
}

pub fn is_hex_number(text: &str, digits: usize) -> bool {
    text.strip_prefix("0x").is_some_and(|number| is_hex_groups(number, ' ', &[digits]))
}

pub fn is_base64(text: &str) -> bool {
    let data = text.trim_end_matches('=');
    !data.is_empty() && text.len() - data.len() <= 2 && made_of(data, "+/")
}

/// Devices such as `0000:01:00.0;02:00`.
pub fn is_pci_addresses(text: &str) -> bool {
    let is_address = |address: &str| {
        let (device, function) = address.split_once('.').unwrap_or((address, "0"));
        let domain = device.find(':').unwrap_or(0);
        (is_hex_groups(device, ':', &[2, 2]) || is_hex_groups(device, ':', &[domain.max(4), 2, 2]))
            && is_hex_groups(function, ' ', &[1])
    };
    text == text.to_lowercase() && text.split(';').all(is_address)
}

pub fn is_startup(text: &str) -> bool {
    let is_part = |part: &str| {
        let (key, number) = part.split_once('=').unwrap_or(("order", part));
        matches!(key, "order" | "up" | "down") && is_digits(number)
    };
    !matches!(text, "" | "0") && text.split(',').filter(|part| !part.trim().is_empty()).all(is_part)
}

pub fn is_machine(text: &str) -> bool {
    let text = text.strip_suffix(".pxe").unwrap_or(text);
    let (text, revision) = text.split_once("+pve").unwrap_or((text, "0"));
    let version = ["pc-i440fx-", "pc-q35-", "pc-", "virt-"]
        .iter()
        .find_map(|family| text.strip_prefix(family));
    let versioned =
        version.is_some_and(|version| version.contains('.') && version.split('.').all(is_digits));
    is_digits(revision) && (versioned || matches!(text, "pc" | "q35" | "virt"))
}
