//! Section files such as `storage.cfg`: a `type: id` header, then indented `key value` lines.

use std::collections::BTreeMap;

#[derive(Clone)]
pub struct Entry {
    pub kind: String,
    pub id: String,
    pub values: BTreeMap<String, String>,
}

impl Entry {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    /// A flag may be written with no value.
    pub fn flag(&self, key: &str) -> bool {
        matches!(self.get(key), Some("" | "1"))
    }
}

pub fn parse(text: &str) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    for line in text.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#'))
    {
        if !line.starts_with(char::is_whitespace) {
            let (kind, id) = line.split_once(':').unwrap_or(("", line));
            entries.push(Entry {
                kind: kind.into(),
                id: id.trim().into(),
                values: BTreeMap::new(),
            });
        } else if let Some(entry) = entries.last_mut() {
            let line = line.trim();
            let (key, value) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
            entry.values.insert(key.into(), value.trim().into());
        }
    }
    entries
}

pub fn print(entries: &[Entry]) -> String {
    let section = |entry: &Entry| {
        let mut values = Vec::from_iter(&entry.values);
        values.sort_by_key(|(key, _)| !matches!(key.as_str(), "comment" | "disable"));
        let lines = values.into_iter().map(|(key, value)| match key.as_str() {
            "disable" => "\tdisable\n".to_owned(),
            _ => format!("\t{key} {value}\n"),
        });
        format!("{}: {}\n{}\n", entry.kind, entry.id, lines.collect::<String>())
    };
    entries.iter().map(section).collect()
}
