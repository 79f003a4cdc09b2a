//! Names, checked once on arrival. None can pass for a path, an option or a second list item.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{}` is not a valid {what}; {rule}", .value.escape_debug())]
pub struct BadName {
    pub value: String,
    pub what: &'static str,
    pub rule: &'static str,
}

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $what:literal, $valid:expr, $rule:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $type(String);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $type {
            type Error = BadName;

            fn try_from(value: String) -> Result<Self, BadName> {
                if $valid(&value) { Ok(Self(value)) } else { Err(BadName { value, what: $what, rule: $rule }) }
            }
        }

        impl FromStr for $type {
            type Err = BadName;

            fn from_str(value: &str) -> Result<Self, BadName> {
                value.to_owned().try_into()
            }
        }

        impl Deref for $type {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $type {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

const WORD: &str =
    "use up to 63 letters, digits, `-`, `_` or `.`, beginning with a letter or digit";
const DNS: &str =
    "Proxmox needs a DNS name: letters, digits and `-` (not first or last), up to 63 between dots";
const HEX: &str = "it is lower-case hexadecimal";

fn is_word(text: &str) -> bool {
    text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_dns_name(text: &str) -> bool {
    let is_label = |label: &str| is_word(label) && !label.contains('_') && !label.ends_with('-');
    text.len() <= 253 && text.split('.').all(is_label)
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

name!(FleetName, "fleet name", is_word, WORD);
name!(GroupName, "group name", is_word, WORD);
name!(ClusterName, "cluster name", is_word, WORD);
name!(NodeName, "node name", is_word, WORD);
name!(StorageId, "storage name", is_word, WORD);
name!(VmName, "VM name", is_dns_name, DNS);
name!(
    /// Tells one guest from every other that ever had its name or VMID.
    Uid, "guest id", |text| is_hex(text, 32), HEX
);
name!(
    /// Names an image's content in the coordinator's store.
    ImageKey, "image key", |text| is_hex(text, 64), HEX
);

impl From<[u8; 16]> for Uid {
    fn from(bytes: [u8; 16]) -> Self {
        Self(hex::encode(bytes))
    }
}

impl From<[u8; 32]> for ImageKey {
    fn from(bytes: [u8; 32]) -> Self {
        Self(hex::encode(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_name_is_a_dns_name() {
        for good in ["web-1", "WindowsTofu-0", "db.example.org", "7"] {
            assert_eq!(good.parse::<VmName>().unwrap().as_str(), good);
        }
        for bad in ["", "win_1", "-a", "a-", "a..b", "a b", "é", &"a".repeat(64)] {
            assert!(bad.parse::<VmName>().is_err(), "{bad}");
        }
    }

    #[test]
    fn no_name_can_leave_a_folder_or_pass_for_an_option() {
        for bad in ["..", "a/b", "--skiplock", "a,b", "a:b", "a\n"] {
            assert!(bad.parse::<StorageId>().is_err(), "{bad}");
            assert!(bad.parse::<Uid>().is_err(), "{bad}");
        }
    }
}
