//! The `[images]` table of the coordinator's settings.

use std::path::PathBuf;

use drover_proto::Size;
use serde::{Deserialize, Deserializer, de};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// PEM certificates to trust beside the system's.
    pub ca_file: Option<PathBuf>,
    /// The longest a file may be once unpacked, holes included.
    #[serde(deserialize_with = "size")]
    pub max_size: Size,
    /// The largest xz dictionary or zstd window, which unpacking holds in memory.
    #[serde(deserialize_with = "size")]
    pub max_window: Size,
    /// Left free on the store's file system, which the coordinator's database may share.
    #[serde(deserialize_with = "size")]
    pub keep_free: Size,
    /// How long a server may send nothing before its connection counts as broken.
    pub silence_seconds: u32,
    /// Further tries after a download breaks. Progress resets the count.
    pub retries: u8,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            ca_file: None,
            max_size: Size::from_gib(256),
            max_window: Size::from_mib(64),
            keep_free: Size::from_mib(256),
            silence_seconds: 30,
            retries: 5,
        }
    }
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Size, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    let with_unit = value.as_str().filter(|text| text.contains(char::is_alphabetic));
    let text = with_unit.ok_or_else(|| {
        de::Error::custom(format!("{value} has no unit; write a size such as \"512M\" or \"64G\""))
    })?;
    Size::parse(text, Size::BYTE).map_err(de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_a_unit_and_keys_must_be_known() {
        let read = toml::from_str::<Settings>;
        let expected = Settings { max_size: Size::TIB, ..Settings::default() };
        assert_eq!(read("max_size = '1 TiB'").unwrap(), expected);
        assert!(read("max_size = 64").unwrap_err().to_string().contains("64 has no unit"));
        assert!(read("maxsize = '1G'").unwrap_err().to_string().contains("max_size"));
    }
}
