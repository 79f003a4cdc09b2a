//! Writes values as YAML, and asks the parser whether it takes them.

use drover_proto::pb;
use drover_proto::tuning::{self, Form, Tuning};

use crate::cli::json;
use crate::cli::render::text::joined;
use crate::fleet;

/// Quotes `text` unless every YAML reader would take it for a string.
pub fn yaml(text: &str) -> String {
    const KEYWORDS: [&str; 9] = ["true", "false", "yes", "no", "y", "n", "on", "off", "null"];
    let plain = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && !KEYWORDS.iter().any(|word| word.eq_ignore_ascii_case(text));
    if plain { text.to_owned() } else { json::text(&text.into(), true) }
}

/// The values are YAML already.
pub fn map(entries: impl IntoIterator<Item = (&'static str, String)>) -> String {
    format!("{{ {} }}", joined(entries.into_iter().map(|(key, value)| format!("{key}: {value}"))))
}

/// The options of `table` in a line of a config that a fleet file can say exactly.
pub fn options(table: &'static [Tuning], line: &str) -> Vec<(&'static str, String)> {
    let written = |(option, value): (&'static Tuning, &str)| {
        let text = match option.form {
            Form::Flag => tuning::is_true(value).to_string(),
            form if !form.accepts(value) => return None,
            Form::Megabytes
                if value.split_once('.').is_some_and(|(_, decimals)| decimals.len() > 3) =>
            {
                return None;
            }
            Form::Whole(..) | Form::Megabytes => value.to_owned(),
            Form::Vlans => format!("[{}]", joined(value.split(';'))),
            Form::HexId | Form::Wwn if value != value.to_ascii_lowercase() => return None,
            Form::Words(_) | Form::Name(_) | Form::HexId | Form::Wwn => yaml(value),
        };
        Some((option.name, text))
    };
    tuning::read(table, line).filter_map(written).collect()
}

/// Whether a file has no error with these `networks` and these keys for an adopted VM.
pub fn is_accepted(networks: &str, keys: &str) -> bool {
    let text = format!(
        "version: 1\nfleet: a\nnetworks: {{ {networks} }}\ngroups:\n  a: {{ adopted: true, vmid: 100, overrides: {{ a-1: {{ {keys} }} }} }}\n"
    );
    fleet::parse(&pb::FleetSource { text, ..Default::default() }).errors.is_empty()
}
