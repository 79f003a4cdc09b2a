//! Lets tests check a commented settings file against the type that reads it.
//!
//! In such a file `#key = value` states a default, unless the line ends in `# example`.

use std::fmt::Debug;

use serde::de::DeserializeOwned;
use toml::{Table, Value};

/// Says which settings the file lacks, and which of its defaults are not the real ones.
pub fn faults<T: Debug + Default + DeserializeOwned>(text: &str) -> anyhow::Result<Vec<String>> {
    let mut faults = Vec::new();
    let stated: T = toml::from_str(&uncomment(text, |line| !line.ends_with("# example")))?;
    let (stated, real) = (format!("{stated:#?}"), format!("{:#?}", T::default()));
    if stated != real {
        faults.push(format!("it states {stated}, but the defaults are {real}"));
    }
    let all: Table = toml::from_str(&uncomment(text, |_| true))?;
    all.clone().try_into::<T>()?;
    find_missing::<T>(&all, &[], &mut faults);
    Ok(faults)
}

fn uncomment(text: &str, wanted: impl Fn(&str) -> bool) -> String {
    let lines = text.lines().map(|line| line.strip_prefix('#').unwrap_or(line));
    let settings = lines.filter(|line| !line.starts_with(' ') && wanted(line));
    Vec::from_iter(settings).join("\n")
}

fn find_missing<T: DeserializeOwned>(table: &Table, path: &[&str], faults: &mut Vec<String>) {
    for key in known_keys::<T>(path).into_iter().filter(|key| !table.contains_key(key)) {
        faults.push(format!("it lacks {}", [path, &[key.as_str()]].concat().join(".")));
    }
    for (key, value) in table {
        if let Value::Table(inner) = value {
            find_missing::<T>(inner, &[path, &[key.as_str()]].concat(), faults);
        }
    }
}

/// serde lists a table's keys when it refuses an unknown one.
fn known_keys<T: DeserializeOwned>(path: &[&str]) -> Vec<String> {
    let nest =
        |value: Value, key: &&str| Value::Table(Table::from_iter([((*key).to_owned(), value)]));
    let probe = path.iter().rev().fold(nest(Value::Integer(0), &"?"), nest);
    let refusal = probe.try_into::<T>().err().map(|error| error.to_string()).unwrap_or_default();
    let listed = refusal.lines().find_map(|line| line.split_once("unknown field `?`"));
    let listed = listed.map_or("", |(_, listed)| listed);
    listed.split('`').skip(1).step_by(2).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Settings {
        retries: u8,
        inner: Option<Box<Settings>>,
    }

    #[test]
    fn wrong_defaults_and_missing_keys_are_found() {
        let faults = |text| faults::<Settings>(text).unwrap();
        assert_eq!(faults("# Prose.\n#retries = 0"), ["it lacks inner"]);
        assert!(faults("#retries = 1")[0].starts_with("it states"));
        assert_eq!(
            faults("#[inner] # example\n#retries = 1 # example"),
            ["it lacks retries", "it lacks inner.inner"]
        );
    }
}
