//! Property strings: `local:vm-1-disk-0,discard=on,size=4G`.

use std::collections::BTreeMap;
use std::fmt;

pub use drover_proto::tuning::is_true;

/// Equal whatever the order of their parts, since `qm` rewrites them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Props {
    /// The one part that may omit its key.
    pub head: Option<String>,
    parts: BTreeMap<String, String>,
}

impl Props {
    pub fn parse(text: &str) -> Self {
        let mut props = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            match part.split_once('=') {
                Some((key, value)) => props.set(key, value),
                None => props.head = Some(part.to_owned()),
            }
        }
        props
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.parts.get(key).map(String::as_str)
    }

    /// The value of the key that may be omitted.
    pub fn main(&self, key: &str) -> Option<&str> {
        self.head.as_deref().or_else(|| self.get(key))
    }

    pub fn set(&mut self, key: &str, value: impl fmt::Display) {
        self.parts.insert(key.to_owned(), value.to_string());
    }

    pub fn remove(&mut self, key: &str) -> Option<String> {
        self.parts.remove(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.parts.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl fmt::Display for Props {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.iter().map(|(key, value)| format!("{key}={value}"));
        f.write_str(&Vec::from_iter(self.head.iter().cloned().chain(pairs)).join(","))
    }
}

pub fn decode(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn order_does_not_matter_and_the_key_may_be_omitted() {
        assert_eq!(Props::parse("a:b,size=4G,ssd=1"), Props::parse("ssd=1,a:b,size=4G"));
        assert_eq!(Props::parse("enabled=1,type=isa").main("enabled"), Some("1"));
        assert_eq!(Props::parse("1,type=isa").main("enabled"), Some("1"));
    }

    proptest! {
        #![proptest_config(crate::pve::seeded())]

        #[test]
        fn printing_loses_nothing(text in "[a-c=,: ]{0,24}") {
            let props = Props::parse(&text);
            prop_assert_eq!(Props::parse(&props.to_string()), props);
        }
    }
}
