//! Words, numbers and columns.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use comfy_table::{Table, presets};
use drover_proto::{Size, pb};

pub use crate::vm_document::timestamp;

/// A list longer than this is folded by group.
pub const FOLD_ABOVE: usize = 40;

/// Whether a terminal would act on it, or reorder the text around it.
pub fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line, with unsafe characters escaped.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\t' | '\n' => safe.push(' '),
            c if is_unsafe(c) => safe.extend(c.escape_default()),
            c => safe.push(c),
        }
    }
    safe
}

/// Quotes a path for pasting into a shell.
pub fn shell_quoted(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}

pub fn error(message: &str, hint: &str) -> String {
    let hint = if hint.is_empty() { String::new() } else { format!("hint: {hint}\n") };
    format!("error: {message}\n{hint}")
}

/// A phase's name as a word in a sentence, and as a CSS class.
pub fn phase_word(phase: pb::Phase) -> String {
    phase.name().to_lowercase()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The first three, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let first = joined(items.by_ref().take(3));
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// A setting's value, short enough for a line.
pub fn setting_value(text: &str) -> String {
    match text {
        "" => "(none)".into(),
        text => console::truncate_str(&printable(text), 100, "..").into_owned(),
    }
}

/// Such as `700-739, 750`.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut numbers: Vec<u32> = numbers.into_iter().collect();
    numbers.sort_unstable();
    let runs = numbers.chunk_by(|a, b| b.saturating_sub(*a) <= 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        alone => joined(alone),
    });
    some_of(runs)
}

/// Names the nodes if they are few.
pub fn node_list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names = std::collections::BTreeSet::from_iter(names);
    if names.len() <= 3 { joined(names) } else { counted(names.len(), "node") }
}

/// Groups in the order of their first members. No group is empty.
pub fn grouped<T, K: Ord + Clone>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let mut groups: BTreeMap<K, (usize, Vec<T>)> = BTreeMap::new();
    for (position, item) in items.into_iter().enumerate() {
        groups.entry(key(&item)).or_insert((position, Vec::new())).1.push(item);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, (first, _))| *first);
    groups.into_iter().map(|(key, (_, members))| (key, members)).collect()
}

pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
    }
}

/// How many of `parts` are done; `None` when the total is unknown.
pub fn share(progress: pb::Progress, parts: usize) -> Option<usize> {
    let done = u128::from(progress.done_bytes.min(progress.total_bytes));
    usize::try_from((done * parts as u128).checked_div(progress.total_bytes.into())?).ok()
}

/// Such as `1.3G/2.2G  48M/s  19s left`.
pub fn amounts(progress: pb::Progress, rate: Option<u64>) -> String {
    let pb::Progress { done_bytes, total_bytes } = progress;
    let mut text = Size(done_bytes).to_string();
    if total_bytes > 0 {
        text += &format!("/{}", Size(total_bytes));
    }
    if let Some(rate) = rate {
        text += &format!("  {}/s", Size(rate));
        if total_bytes > done_bytes {
            let left = Duration::from_secs((total_bytes - done_bytes).div_ceil(rate.max(1)));
            text += &format!("  {} left", duration(left));
        }
    }
    text
}

pub fn row<const N: usize>(cells: [&dyn Display; N]) -> Vec<String> {
    cells.iter().map(ToString::to_string).collect()
}

/// Aligned columns, each line ended. A column that is empty below the header is left out.
pub fn table(indent: &str, header: &[&str], rows: Vec<Vec<String>>) -> String {
    let used =
        |column| rows.iter().any(|row| row.get(column).is_some_and(|c: &String| !c.is_empty()));
    let used: Vec<bool> = (0..rows.first().map_or(0, Vec::len)).map(used).collect();
    let header = Some(header.iter().map(ToString::to_string).collect::<Vec<_>>());
    let mut table = Table::new();
    table.load_style(presets::NOTHING).force_no_tty();
    for row in header.filter(|header| !header.is_empty() && !rows.is_empty()).iter().chain(&rows) {
        let cells = row.iter().zip(&used).filter(|(_, used)| **used);
        table.add_row(cells.map(|(cell, _)| printable(cell)).collect::<Vec<_>>());
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.lines().map(|line| format!("{indent}{}\n", line.trim_end())).collect()
}
