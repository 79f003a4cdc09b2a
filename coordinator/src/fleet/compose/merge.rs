//! Lays each file over those before it. Maps merge key by key, and all else replaces.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use crate::fleet::read::Reader;
use crate::fleet::text::excerpt;
use crate::fleet::yaml::secret_lines::is_reference;
use crate::fleet::yaml::tree::{Entry, Kind, Node};

const PROBES: &[&str] = &["started", "agent", "cloud-init", "tcp", "http"];

/// What a map stands for, where that changes how it merges.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Top,
    Params,
    /// Entries under names of the user's choice, each of this part.
    Named(&'static Part),
    /// A group, `defaults` or an override.
    Group,
    Image,
    Ready,
    Other,
}

impl Part {
    fn of_value(self, key: &str) -> Self {
        match (self, key) {
            (Self::Named(part), _) => *part,
            (Self::Top, "params") => Self::Params,
            (Self::Top, "groups") | (Self::Group, "overrides") => Self::Named(&Self::Group),
            (Self::Top, "images") => Self::Named(&Self::Image),
            (Self::Top, "networks" | "vars") => Self::Named(&Self::Other),
            (Self::Top, "defaults") => Self::Group,
            (Self::Group, "ready") => Self::Ready,
            _ => Self::Other,
        }
    }

    /// Keys of which the map takes only one, so that a later one replaces an earlier one.
    fn alternatives(self) -> &'static [&'static str] {
        match self {
            Self::Group => &["image", "template"],
            Self::Image => &["url", "file", "volume", "from"],
            Self::Ready => PROBES,
            _ => &[],
        }
    }
}

/// `roots` are maps, unless there is only one.
pub fn files(r: &mut Reader, roots: impl IntoIterator<Item = Rc<Node>>) -> Option<Rc<Node>> {
    roots.into_iter().reduce(|lower, upper| maps(r, &lower, &upper, Part::Top, ""))
}

fn name(key: &Node) -> &str {
    key.text().unwrap_or_default()
}

fn is_map(node: &Node) -> bool {
    matches!(node.kind, Kind::Map(_))
}

fn join(path: &str, key: &Node) -> String {
    let dot = if path.is_empty() { "" } else { "." };
    format!("{path}{dot}{}", excerpt(name(key)))
}

fn maps(r: &mut Reader, lower: &Node, upper: &Node, part: Part, path: &str) -> Rc<Node> {
    let (mut merged, later) = (distinct(r, lower, path), distinct(r, upper, path));
    let is_alternative =
        |(key, value): &Entry| part.alternatives().contains(&name(key)) && !value.is_null();
    if later.iter().any(is_alternative) {
        let is_replaced = |it: &Entry| is_alternative(it) && upper.get(name(&it.0)).is_none();
        // An image of another kind is another image, to which the checksum does not belong.
        if part == Part::Image && merged.iter().any(is_replaced) {
            merged.clear();
        }
        merged.retain(|entry| !is_replaced(entry));
    }
    let places: HashMap<String, usize> =
        merged.iter().enumerate().map(|(at, (key, _))| (name(key).to_owned(), at)).collect();
    let mut removed = HashSet::new();
    for (key, value) in later {
        let path = join(path, &key);
        let removes = matches!(part, Part::Named(_)) && value.is_null();
        match places.get(name(&key)) {
            Some(_) if removes => drop(removed.insert(name(&key).to_owned())),
            Some(&at) => merged[at] = entry(r, &merged[at], (key, value), part, &path),
            None if removes => {
                let message = format!("{path} is null, but no earlier file has it to remove");
                let hint = "check its name; to add one without keys, write `{}`";
                r.warn(&r.sources.span(&path, key.position), message, hint);
            }
            None => merged.push((key, value)),
        }
    }
    merged.retain(|(key, _)| !removed.contains(name(key)));
    lower.with(Kind::Map(merged))
}

/// One key of a map of `parent` that both files have.
fn entry(r: &mut Reader, lower: &Entry, upper: Entry, parent: Part, path: &str) -> Entry {
    let ((lower_key, earlier), (key, later)) = (lower, &upper);
    let part = parent.of_value(name(key));
    // A file that was cut short after a key must neither erase that key nor pass for whole.
    if later.is_blank() && !earlier.is_blank() || later.is_null() && part == Part::Params {
        let hint = "give it one, or remove the key to keep what the earlier file says";
        r.error(&r.sources.span(path, key.position), format!("{path} has no value"), hint);
        return lower.clone();
    }
    // No file's `version` hides that an earlier one is of another format.
    if path == "version" && earlier.text().is_some_and(|it| it.trim().parse() != Ok(1_u32)) {
        return lower.clone();
    }
    let (earlier, later) = match part {
        Part::Ready if is_map(earlier) || is_map(later) => (as_probe(earlier), as_probe(later)),
        _ => (earlier.clone(), later.clone()),
    };
    let are_references = part == Part::Other && is_reference(&earlier) && is_reference(&later);
    if is_map(&earlier) && is_map(&later) && !are_references {
        (lower_key.clone(), maps(r, &earlier, &later, part, path))
    } else {
        upper
    }
}

/// `ready: agent` as `{agent: true}`, so that it merges with a `timeout` as it does in one file.
fn as_probe(node: &Rc<Node>) -> Rc<Node> {
    let scalar = |text: &str| node.with(Kind::Scalar { text: text.into(), plain: true });
    let word = node.text().map(|text| text.trim().to_lowercase().replace('_', "-"));
    match word.filter(|word| PROBES.contains(&word.as_str())) {
        Some(word) => node.with(Kind::Map(vec![(scalar(&word), scalar("true"))])),
        None => node.clone(),
    }
}

/// Reports the keys that one file has twice, which merging would hide.
fn distinct(r: &mut Reader, map: &Node, path: &str) -> Vec<Entry> {
    let mut lines = HashMap::new();
    let mut entries = Vec::new();
    for (key, value) in map.entries() {
        if let Some(first) = lines.get(name(key)) {
            r.duplicate_key(&join(path, key), *first, key.position);
        } else {
            lines.insert(name(key), key.position.line);
            entries.push((key.clone(), value.clone()));
        }
    }
    entries
}
