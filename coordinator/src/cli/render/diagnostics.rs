//! Errors and warnings about a fleet file, with its source underlined.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use drover_proto::pb;

use super::text::{counted, printable};
use crate::fleet::Input;

/// A line with any of these in it may hold a secret, also under a misspelt key.
const SECRET_WORDS: [&str; 13] = [
    "passw",
    "pasw",
    "passo",
    "pwd",
    "secret",
    "token",
    "private key",
    " aaaa",
    "user_data",
    "vars:",
    "\"vars\"",
    "params:",
    "\"params\"",
];

/// Every line nested under one of these keys may hold a secret.
const SECRET_KEYS: [&str; 5] = ["params", "password", "ssh_keys", "user_data", "vars"];

pub fn refusal(
    source: &pb::FleetSource,
    errors: &[pb::Problem],
    warnings: &[pb::Problem],
) -> String {
    let rendered: String =
        errors.iter().map(|error| diagnostic(source, Level::ERROR, error)).collect();
    let count = counted(errors.len(), "error");
    format!("{}{rendered}{count}. Nothing was changed.\n", self::warnings(source, warnings))
}

pub fn warnings(source: &pb::FleetSource, warnings: &[pb::Problem]) -> String {
    warnings.iter().map(|warning| diagnostic(source, Level::WARNING, warning)).collect()
}

fn diagnostic(source: &pb::FleetSource, level: Level<'_>, problem: &pb::Problem) -> String {
    let (file, text) = match Input::of(source, problem) {
        Some(Input::File { name, text, .. }) => (printable(name), text),
        Some(Input::Set { name, .. }) => (format!("--set {}", printable(name)), ""),
        None => (String::new(), ""),
    };
    let line = problem.line as usize;
    let mut group = Group::with_title(level.primary_title(printable(&problem.message)));
    if let Some((text, span)) = quotable(text, problem) {
        let snippet = Snippet::source(text).path(&file).line_start(line);
        group = group.element(snippet.annotation(AnnotationKind::Primary.span(span)));
    } else if line > 0 {
        group = group.element(Origin::path(&file).line(line));
    } else if !file.is_empty() {
        group = group.element(Origin::path(&file));
    }
    if !problem.notes.is_empty() {
        let notes: Vec<String> = problem.notes.iter().map(|note| printable(note)).collect();
        group = group.element(Level::NOTE.message(notes.join("\n")));
    }
    if !problem.hint.is_empty() {
        group = group.element(Level::HELP.with_name("hint").message(printable(&problem.hint)));
    }
    format!("{}\n\n", Renderer::plain().term_width(100).render(&[group]))
}

/// The first line of the problem's span, and the span within it.
fn quotable<'a>(text: &'a str, problem: &pb::Problem) -> Option<(&'a str, Range<usize>)> {
    let (start, end) = (problem.start as usize, problem.end as usize);
    text.get(start..end).filter(|spanned| !spanned.is_empty() && problem.line > 0)?;
    let line_start = text.get(..start)?.rfind(['\n', '\r']).map_or(0, |at| at + 1);
    let (before, rest) = text.split_at_checked(line_start)?;
    let line = rest.split(['\n', '\r']).next()?;
    let span = start - line_start..(end - line_start).min(line.len());
    (!span.is_empty() && !may_be_secret(before, line, problem)).then_some((line, span))
}

/// When in doubt, the line is not quoted: the file and line are still named.
fn may_be_secret(before: &str, line: &str, problem: &pb::Problem) -> bool {
    let lower = line.to_lowercase();
    let in_pem = before.rfind("-----BEGIN") > before.rfind("-----END");
    SECRET_WORDS.iter().any(|word| lower.contains(word))
        || crate::fleet::has_credentials(line)
        || in_pem
        // Such as "did you mean `password`?", for a key misspelt beyond the words above.
        || problem.hint.contains("`password`")
        || problem.path.split(['.', '[']).any(|key| key != "ssh_keys" && SECRET_KEYS.contains(&key))
        || parents(before, line).any(|parent| {
            let mut words = parent.split(|c: char| !c.is_alphanumeric() && c != '_');
            words.any(|word| SECRET_KEYS.contains(&word))
        })
}

/// The lines that `line` is nested under, innermost first.
fn parents<'a>(before: &'a str, line: &str) -> impl Iterator<Item = &'a str> {
    // A list's dash counts as indentation, since its items may stand level with their key.
    let indent = |line: &str| line.len() - line.trim_start_matches([' ', '\t', '-']).len();
    let mut depth = indent(line);
    let lines = before.rsplit(['\n', '\r']).filter(|line| !line.trim().is_empty());
    lines.filter(|line| !line.trim_start().starts_with('#')).filter(move |line| {
        let outer = indent(line) < depth;
        depth = depth.min(indent(line));
        outer
    })
}
