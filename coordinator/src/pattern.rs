//! Names with wildcards.

use std::collections::BTreeSet;

/// `*` and `?` as in a shell, in time proportional to both lengths.
pub fn matches(pattern: &str, name: &str) -> bool {
    // Most names are ruled out by what comes before the first wildcard.
    if !name.starts_with(pattern.split(['*', '?']).next().unwrap_or_default()) {
        return false;
    }
    let name = Vec::from_iter(name.chars());
    let mut ends = BTreeSet::from([0]);
    for part in pattern.chars() {
        let fits = |end: &&usize| name.get(**end).is_some_and(|c| part == '?' || *c == part);
        ends = match (part, ends.first()) {
            ('*', Some(&shortest)) => (shortest..=name.len()).collect(),
            _ => ends.iter().filter(fits).map(|end| end + 1).collect(),
        };
    }
    ends.contains(&name.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_covers_the_whole_name() {
        for (pattern, name) in
            [("web-*", "web-"), ("*", ""), ("w?b*1", "web-11"), ("*-*-a", "x-y-z-a")]
        {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in
            [("web", "web-1"), ("eb*", "web"), ("?", ""), ("a.c", "abc"), ("x*", "")]
        {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }
}
