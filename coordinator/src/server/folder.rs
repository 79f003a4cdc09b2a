//! Changing a coordinator's folder from outside the service.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;
use std::{fs, io};

use anyhow::anyhow;
use toml::de::DeTable;

/// The settings with one top-level key set, and every other line as it was.
pub fn with_setting(text: &str, key: &str, value: toml::Value) -> anyhow::Result<String> {
    let table = DeTable::parse(text).map_err(|error| anyhow!("{}", error.message()))?;
    let held = table.get_ref().iter().find(|(name, _)| *name.get_ref() == key);
    let mut text = text.to_owned();
    match held {
        Some((_, old)) => text.replace_range(old.span(), &value.to_string()),
        None => text.insert_str(0, &format!("{key} = {value}\n")),
    }
    Ok(text)
}

/// Gives what root has made in the folder to the folder's owner, as whom the service runs.
pub fn hand_over(dir: &Path) -> io::Result<()> {
    let owner = fs::metadata(dir)?;
    if !nix::unistd::geteuid().is_root() || owner.uid() == 0 {
        return Ok(());
    }
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        lchown(entry.path(), Some(owner.uid()), Some(owner.gid()))?;
        // The type is the entry's own, so a link is not followed.
        if entry.file_type()?.is_dir() {
            hand_over(&entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_replaced_or_put_above_every_table() {
        let set = |text| with_setting(text, "store", "new".into()).unwrap();
        let others = "# store = \"a\"\r\n[images]\r\nstore = \"b\"\r\n";
        assert_eq!(set(others), format!("store = \"new\"\n{others}"));
        assert_eq!(
            set(&format!("'store'='old' # why\r\n{others}")),
            format!("'store'=\"new\" # why\r\n{others}")
        );
    }
}
