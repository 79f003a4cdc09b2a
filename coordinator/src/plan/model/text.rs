//! Pieces of messages.

use std::fmt::Display;

/// `a, b, c`, cut short so that a thousand nodes still give one line.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match (shown.len(), items.count()) {
        (0, _) => "none".to_owned(),
        (_, 0) => shown.join(", "),
        (_, more) => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Every item, for values that are compared and lists that must be complete.
pub fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Suggests the known name that `written` is probably a typo of.
pub fn typo_or<'a>(
    written: &str,
    known: impl IntoIterator<Item = &'a str>,
    otherwise: &str,
) -> String {
    let lower = written.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&lower, &name.to_lowercase());
    match known.into_iter().map(|name| (distance(name), name)).min() {
        Some((distance, name)) if distance <= (written.len() / 3).max(1) => {
            format!("did you mean `{name}`?")
        }
        _ => otherwise.to_owned(),
    }
}
