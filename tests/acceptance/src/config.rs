//! What `qm config` prints. It shares no parser with the agent, whose work it checks.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config(BTreeMap<String, String>);

impl Config {
    pub fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once(": "));
        Self(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect())
    }

    pub fn get(&self, key: &str) -> Result<&str> {
        self.0.get(key).map(String::as_str).with_context(|| format!("there is no `{key}`"))
    }

    /// For `description` and `sshkeys`.
    pub fn decoded(&self, key: &str) -> Result<String> {
        Ok(percent_decode_str(self.get(key)?).decode_utf8_lossy().into_owned())
    }

    pub fn expect(&self, key: &str, expected: &str) -> Result<()> {
        let value = self.get(key)?;
        ensure!(value == expected, "`{key}` is `{value}`, not `{expected}`");
        Ok(())
    }

    /// One item of a list such as `local:vm-1-disk-0,size=2G`.
    pub fn expect_part(&self, key: &str, part: &str) -> Result<()> {
        let value = self.get(key)?;
        ensure!(has_part(value, part), "`{key}` is `{value}`, without `{part}`");
        Ok(())
    }

    pub fn expect_on(&self, key: &str, storage: &str) -> Result<()> {
        let value = self.get(key)?;
        ensure!(
            value.starts_with(&format!("{storage}:")),
            "`{key}` is `{value}`, not on {storage}"
        );
        Ok(())
    }

    pub fn expect_marker_and_no_lock(&self) -> Result<()> {
        let description = self.decoded("description")?;
        let count = |prefix| description.lines().filter(|line| line.starts_with(prefix)).count();
        let lists = count("drover:v1 disks ");
        let markers = count("drover:v1 ") - lists;
        ensure!(markers == 1, "its description has {markers} markers");
        ensure!(lists == 1, "its description has {lists} lists of disks");
        ensure!(!self.0.contains_key("lock"), "it has `lock: {}`", self.get("lock")?);
        Ok(())
    }

    /// The key of the one drive whose value passes `test`.
    pub fn only_drive(&self, test: impl Fn(&str) -> bool) -> Result<&str> {
        let drives = self.0.iter().filter(|(key, value)| is_drive(key) && test(value));
        match drives.map(|(key, _)| key.as_str()).collect::<Vec<_>>().as_slice() {
            [key] => Ok(key),
            keys => anyhow::bail!("there are {} such drives {keys:?}", keys.len()),
        }
    }

    pub fn expect_same(&self, before: &Self) -> Result<()> {
        let keys: BTreeSet<&String> = self.0.keys().chain(before.0.keys()).collect();
        let changed =
            keys.into_iter().filter(|key| self.0.get(*key) != before.0.get(*key)).map(|key| {
                let [was, is] = [before, self].map(|config| config.get(key).unwrap_or("unset"));
                format!("`{key}` is `{is}`, not `{was}`")
            });
        let changed: Vec<String> = changed.collect();
        ensure!(changed.is_empty(), "{}", changed.join("; "));
        Ok(())
    }

    /// What a clone must share with its template: all but `named`, its identity, its volumes' names
    /// and sizes, and its MACs.
    pub fn inherited(&self, named: &[&str]) -> Self {
        const OWN: [&str; 7] =
            ["name", "description", "tags", "smbios1", "vmgenid", "template", "meta"];
        let shared =
            self.0.iter().filter(|(key, _)| !OWN.iter().chain(named).any(|own| own == key));
        let shared = shared.map(|(key, value)| {
            let (first, rest) = value.split_once(',').unwrap_or((value, ""));
            let first = match first.split_once(if is_drive(key) { ':' } else { '=' }) {
                Some((storage_or_model, _)) if is_drive(key) || key.starts_with("net") => {
                    storage_or_model
                }
                _ => first,
            };
            let own = |part: &str| {
                is_drive(key) && ["size=", "format="].iter().any(|it| part.starts_with(it))
            };
            let rest = rest.split(',').filter(|part| !part.is_empty() && !own(part));
            (key.clone(), std::iter::once(first).chain(rest).collect::<Vec<_>>().join(","))
        });
        Self(shared.collect())
    }
}

pub fn has_part(value: &str, part: &str) -> bool {
    value.split([',', ';']).any(|it| it == part)
}

fn is_drive(key: &str) -> bool {
    ["ide", "sata", "scsi", "virtio"].contains(&key.trim_end_matches(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEMPLATE: &str = "name: t\ntemplate: 1\ncores: 1\nscsihw: megasas\nstartup: order=7\n\
                            net0: e1000=BC:24:11:00:00:01,bridge=vmbr0\nsata0: s:base-1-disk-0,ssd=1,size=1G\n";
    const CLONE: &str = "name: c\ncores: 2\nscsihw: megasas\nstartup: order=7\n\
                         net0: e1000=BC:24:11:00:00:02,bridge=vmbr0\nsata0: s:vm-2-disk-0,ssd=1,size=3G\n";

    fn inherits(clone: &str) -> bool {
        let [clone, template] =
            [clone, TEMPLATE].map(|text| Config::parse(text).inherited(&["cores"]));
        clone.expect_same(&template).is_ok()
    }

    #[test]
    fn a_clone_may_differ_only_in_identity_and_what_is_named() {
        assert!(inherits(CLONE));
        for (from, to) in [
            ("e1000", "virtio"),
            ("vmbr0", "vmbr1"),
            (",ssd=1", ""),
            ("order=7", "order=1"),
            ("scsihw: megasas\n", ""),
            ("s:vm", "other:vm"),
            ("cores", "agent: 1\ncores"),
        ] {
            assert!(!inherits(&CLONE.replace(from, to)), "{from} -> {to}");
        }
    }

    #[test]
    fn a_marker_begins_a_line_and_is_alone() {
        let passes = |text: &str| Config::parse(text).expect_marker_and_no_lock().is_ok();
        let marked = |text: &str| passes(&text.replace(" x", " x%0Adrover%3Av1 disks {}"));
        assert!(marked("description: mine%0Adrover%3Av1 x"));
        assert!(!passes("description: mine%0Adrover%3Av1 x"));
        assert!(!marked("description: not drover%3Av1 x"));
        assert!(!marked("description: drover%3Av1 x%0Adrover%3Av1 y"));
        assert!(!marked("description: drover%3Av1 x\nlock: clone"));
    }
}
