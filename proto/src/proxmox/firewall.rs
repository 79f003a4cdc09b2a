//! A rule of Proxmox's firewall as a line of its files, and the names that drover has there.

use sha2::{Digest, Sha256};

use crate::pb;

/// Begins the comment of each rule of drover's, and the name of each of its IP sets.
pub const MARK: &str = "drover";

/// The options of a VM's firewall that a fleet file may set.
pub const OPTIONS: [&str; 8] = [
    "policy_in",
    "policy_out",
    "dhcp",
    "ndp",
    "radv",
    "macfilter",
    "log_level_in",
    "log_level_out",
];

/// The IP set that holds a group's addresses. Proxmox takes fewer characters than a group's name may
/// have, and ignores their case.
pub fn set_name(group: &str) -> String {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    if group.len() <= 40 && group.chars().all(is_plain) {
        return format!("{MARK}-{group}");
    }
    let start = String::from_iter(group.to_lowercase().chars().filter(|c| is_plain(*c)).take(32));
    format!("{MARK}-{start}-{}", hex::encode(&Sha256::digest(group)[..4]))
}

/// A group's key in `Assignment.address_sets`.
pub fn set_key(fleet: &str, group: &str) -> String {
    format!("{fleet}/{group}")
}

impl pb::FirewallRule {
    /// In Proxmox's own order, so that it reads the same after Proxmox has written the file anew.
    pub fn line(&self, nic: Option<&str>) -> String {
        let parts = [
            ("i", nic.unwrap_or_default()),
            ("source", &self.source),
            ("dest", &self.dest),
            ("p", &self.proto),
            ("dport", &self.dport),
            ("sport", &self.sport),
            ("log", &self.log),
        ];
        let parts = parts.into_iter().filter(|(_, value)| !value.is_empty());
        let parts = String::from_iter(parts.map(|(flag, value)| format!(" -{flag} {value}")));
        let comment = if self.comment.is_empty() { "" } else { &format!(": {}", self.comment) };
        format!("{} {}{parts} # {MARK}{comment}", self.r#type, self.action)
    }
}

impl pb::Firewall {
    /// A value that would not stay in its place in the file.
    pub fn stray_value(&self) -> Option<&str> {
        let is_word =
            |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "+/.:,_-".contains(c));
        let words = self.rules.iter().flat_map(|it| {
            [&it.r#type, &it.action, &it.source, &it.dest, &it.proto, &it.dport, &it.sport, &it.log]
        });
        let mut comments = self.rules.iter().map(|rule| &rule.comment);
        (words.chain(self.options.values()).find(|it| !is_word(it)))
            .or_else(|| self.options.keys().find(|key| !OPTIONS.contains(&key.as_str())))
            .or_else(|| comments.find(|it| it.contains(char::is_control)))
            .map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_that_proxmox_would_confuse_get_different_sets() {
        let long = "a".repeat(63);
        let names = ["web", "Web", "we.b", &long, &long[1..]].map(set_name);
        assert_eq!(names[0], "drover-web");
        assert_eq!(std::collections::BTreeSet::from_iter(&names).len(), 5);
        assert!(names.iter().all(|name| name.len() <= 58 && *name == name.to_lowercase()));
    }
}
