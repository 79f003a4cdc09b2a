//! How two applied configs differ.

use std::collections::BTreeSet;

use drover_proto::vm_settings::Key;

use super::applied_config::{AppliedConfig, source_entries};
use super::field::Field;
use crate::store::UrlKey;

/// Stands for a URL that differs from the one before only in what is not shown.
pub const OTHER_CREDENTIALS: &str = "(other credentials or query)";

#[derive(Clone, Copy)]
pub struct ConfigChange<'a> {
    pub field: Field<'a>,
    pub old: Option<&'a str>,
    pub new: Option<&'a str>,
}

/// The fields that differ, except the `source_entries`.
pub fn config_changes<'a>(old: &'a AppliedConfig, new: &'a AppliedConfig) -> Vec<ConfigChange<'a>> {
    if old == new {
        return Vec::new();
    }
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).map(String::as_str).collect();
    let change = |key: &'a str| {
        let values = |key| (old.get(key).map(String::as_str), new.get(key).map(String::as_str));
        let (old, new) = values(key);
        if key == UrlKey::PROBE.digest_key {
            let (was, is) = values(UrlKey::PROBE.key);
            let change =
                ConfigChange { field: Key::Ready.into(), old: was, new: Some(OTHER_CREDENTIALS) };
            return (old != new && was == is).then_some(change);
        }
        // The order of an option's properties means nothing.
        let parts = |value: Option<&'a str>| value.map(|v| v.split(',').collect::<BTreeSet<_>>());
        let field = Field::parse(key);
        let same = old == new || (field.key() == Some(Key::Options) && parts(old) == parts(new));
        (!same && !source_entries().any(|it| it == key)).then_some(ConfigChange { field, old, new })
    };
    keys.into_iter().filter_map(change).collect()
}
