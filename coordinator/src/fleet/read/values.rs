//! Single values, checked against what Proxmox accepts.

use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use drover_proto::vm_settings::Shape;
use drover_proto::{BadName, Size, Vmid, VmidRange};

use crate::fleet::text::{quoted, suggest};

pub struct ValueError {
    /// Completes "KEY is VALUE, which …".
    pub why: String,
    pub hint: String,
}

pub type Checked<T> = Result<T, ValueError>;

pub fn invalid(why: impl Into<String>, hint: impl Into<String>) -> ValueError {
    ValueError { why: why.into(), hint: hint.into() }
}

/// Whether `text` is ASCII letters, digits and the characters of `extra`, and not empty.
pub fn made_of(text: &str, extra: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
}

pub fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn text_if(valid: bool, text: &str, what: &str, rule: &str) -> Checked<String> {
    if valid { Ok(text.to_owned()) } else { Err(invalid(format!("is not {what}"), rule)) }
}

pub fn name<T: FromStr<Err = BadName>>(text: &str) -> Checked<T> {
    text.parse()
        .map_err(|error: BadName| invalid(format!("is not a valid {}", error.what), error.rule))
}

pub fn boolean(text: &str) -> Checked<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "y" | "1" => Ok(true),
        "false" | "no" | "off" | "n" | "0" => Ok(false),
        _ => Err(invalid("is neither true nor false", "write `true` or `false`")),
    }
}

/// Always decimal: `010` is ten. A program that writes JSON may give `2.0`.
pub fn number(text: &str, shape: Shape) -> Checked<u32> {
    let (least, most) =
        if let Shape::Number(least, most) = shape { (least, most) } else { (0, u32::MAX) };
    let digits = text.strip_suffix(".0").unwrap_or(text);
    let why = if is_digits(digits) { "is out of range" } else { "is not a whole number" };
    let number = digits.parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| invalid(why, format!("use a whole number from {least} to {most}")))
}

/// Ignores case, and takes `_` and `-` for each other.
pub fn word(text: &str, shape: Shape) -> Checked<&'static str> {
    let (Shape::Words(words) | Shape::Either(&Shape::Words(words), _)) = shape else {
        return Err(invalid("is not one of its choices", "remove it"));
    };
    let same = |word: &&str| word.replace('_', "-") == text.to_ascii_lowercase().replace('_', "-");
    let hint = || suggest(text, "choices", words.iter().copied());
    words.iter().copied().find(same).ok_or_else(|| invalid("is not one of its choices", hint()))
}

pub fn vmid(text: &str) -> Checked<Vmid> {
    text.parse().map_err(|_| invalid("is not a VMID", "use a whole number from 100 to 999999999"))
}

pub fn vmid_range(text: &str) -> Checked<VmidRange> {
    let hint = "write two numbers from 100 to 999999999, the lower first, as in 700-799";
    text.parse().map_err(|_| invalid("is not a range of VMIDs", hint))
}

fn size(text: &str, bare: Size, most: Size) -> Checked<Size> {
    let size = Size::parse(text, bare).map_err(|_| {
        invalid("is not a size", "write a number and a unit, such as 512M, 4G or 1.5T")
    })?;
    if size == Size(0) || size > most {
        Err(invalid("is out of range", format!("use a size above zero, up to {most}")))
    } else if !size.0.is_multiple_of(Size::MIB.0) {
        Err(invalid("is not a whole number of MiB", format!("use {}M", size.mib())))
    } else {
        Ok(size)
    }
}

pub fn memory(text: &str) -> Checked<Size> {
    let size = size(text, Size::MIB, Size::from_gib(64 << 10))?;
    if size < Size::from_mib(16) {
        let hint = format!("a bare number counts in MiB; did you mean {}G?", size.mib());
        return Err(invalid("is less than the 16M that Proxmox needs", hint));
    }
    Ok(size)
}

pub fn disk(text: &str) -> Checked<Size> {
    size(text, Size::GIB, Size::from_gib(1 << 20))
}

pub fn duration(text: &str) -> Checked<Duration> {
    let with_unit = if is_digits(text) { format!("{text}s") } else { text.to_ascii_lowercase() };
    let seconds = with_unit.parse::<jiff::SignedDuration>().ok().map(|time| time.as_secs());
    match seconds {
        Some(seconds @ 1..=86_400) => Ok(Duration::from_secs(seconds.unsigned_abs())),
        _ => Err(invalid("is not a time from 1s to 24h", "write it as 90s, 5m or 1h30m")),
    }
}

pub fn tag(text: &str) -> Checked<String> {
    let valid = made_of(text, "_-+.") && !text.starts_with(['-', '+', '.']);
    let rule = "use letters, digits and `_`, and after the first also `-`, `+` or `.`; \
                write several as a list";
    text_if(valid, text, "a tag that Proxmox accepts", rule)
}

pub fn pool(text: &str) -> Checked<String> {
    let valid = text.split('/').count() <= 3 && text.split('/').all(|part| made_of(part, "._-"));
    let rule = "use letters, digits, `.`, `_` and `-`, in up to three levels joined by `/`";
    text_if(valid && !text.starts_with('-'), text, "a pool name", rule)
}

pub fn bridge(text: &str) -> Checked<String> {
    let rule = "name a bridge or VNet, such as vmbr0, in up to 15 letters, digits, `.`, `_` or `-`";
    text_if(made_of(text, "._-") && text.len() <= 15, text, "a bridge name", rule)
}

pub fn serial(text: &str) -> Checked<String> {
    let rule = "the name is the disk's serial: use up to 20 letters, digits, `_` or `-`";
    text_if(made_of(text, "_-") && text.len() <= 20, text, "a disk name", rule)
}

pub fn mapping(text: &str) -> Checked<String> {
    let valid = made_of(text, "_-") && text.len() >= 2 && text.starts_with(char::is_alphabetic);
    let rule = "use the name of a resource mapping, from Datacenter > Resource Mappings";
    text_if(valid, text, "a mapping's name", rule)
}

pub fn mdev(text: &str) -> Checked<String> {
    let rule = "use letters, digits, `_` and `-`, as in nvidia-63";
    text_if(made_of(text, "_-"), text, "a type of mediated device", rule)
}

pub fn domain(text: &str) -> Checked<String> {
    let text = text.strip_suffix('.').unwrap_or(text);
    let valid = text.parse::<drover_proto::VmName>().is_ok();
    text_if(valid, text, "a domain", "write one like example.org, and several as a list")
}

/// Proxmox writes the name into YAML without quotes, where these words would stop being text.
pub fn user(text: &str) -> Checked<String> {
    let words = ["true", "false", "yes", "no", "on", "off", "null"];
    let valid = made_of(text, "._-")
        && text.len() <= 32
        && text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && !words.contains(&text.to_ascii_lowercase().as_str());
    let rule = "use up to 32 letters, digits, `.`, `_` or `-`, beginning with a letter; \
                not a word such as `no` or `null`";
    text_if(valid, text, "a user name that reaches the guest", rule)
}

pub fn package(text: &str) -> Checked<String> {
    let valid = made_of(text, "._-+:=~/@*^()") && !text.starts_with('-');
    text_if(valid, text, "a package name", "write one package per item, as in [curl, git]")
}

/// The rest of Proxmox's 8,192 characters is kept for drover's marker.
pub const LONGEST_DESCRIPTION: usize = 8192 - 400;

pub fn description(text: &str) -> Checked<String> {
    if text.len() > LONGEST_DESCRIPTION {
        let why = format!("is {} bytes long", text.len());
        Err(invalid(why, format!("shorten it to {LONGEST_DESCRIPTION}")))
    } else if text.chars().any(|c| c.is_control() && c != '\n' && c != '\t') {
        Err(invalid("holds a control character", "remove it"))
    } else {
        Ok(text.to_owned())
    }
}

pub fn mac(text: &str) -> Checked<String> {
    let upper = text.to_ascii_uppercase().replace('-', ":");
    let is_octet =
        |part: &str| part.len() == 2 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    if upper.split(':').count() != 6 || !upper.split(':').all(is_octet) {
        return Err(invalid("is not a MAC address", "write six pairs, as in BC:24:11:00:00:01"));
    }
    let unicast = upper.chars().nth(1).is_some_and(|digit| "02468ACE".contains(digit));
    if !unicast || upper == "00:00:00:00:00:00" {
        let hint = "begin it with an even pair, such as BC or 02";
        return Err(invalid("is not a unicast MAC address", hint));
    }
    Ok(upper)
}

pub fn address(text: &str) -> Checked<IpAddr> {
    let hint = match text.split_once('/') {
        Some((address, _)) => {
            format!("write {}; the network's `subnet` gives the prefix", quoted(address))
        }
        None => "write one like 192.0.2.10 or 2001:db8::10, with no leading zeros".into(),
    };
    text.parse().map_err(|_| invalid("is not an IP address", hint))
}

pub fn url(text: &str) -> Checked<reqwest::Url> {
    let url = reqwest::Url::parse(text).ok().filter(|_| !text.contains(char::is_whitespace));
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https") && text.contains("://"));
    let hint = "begin it with http:// or https://, and write a space as %20";
    url.ok_or_else(|| invalid("is not an HTTP URL", hint))
}
