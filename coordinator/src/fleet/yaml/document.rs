//! Finds the one YAML document of a fleet file, or says in plain words what keeps it from being one.

use std::rc::Rc;

use drover_proto::pb;

use super::secret_lines::SecretLines;
use super::tree::{self, Cause, ExpandedSize, Kind, Node};
use crate::fleet::text::{has_private_key, lookalike, may_hold_secret};
use crate::fleet::{Span, limits};

const RETYPE: &str = "retype it with plain spaces, dashes and straight quotes; \
                      to keep it in a value, put the value in straight quotes";

/// No root for a text that is empty or only comments. `total` is the size of the fleet's files so far.
pub fn read(
    text: &str,
    input: u32,
    total: &mut ExpandedSize,
) -> Result<(Option<Rc<Node>>, SecretLines), Vec<pb::Problem>> {
    let documents = tree::parse_input(text, input, total)
        .map_err(|error| vec![pb::Problem { input, ..explain(text, &error) }])?;
    let secret = SecretLines::of(text, &documents);
    match documents.as_slice() {
        [] => Ok((None, secret)),
        [root] => {
            let problems = misleading(root, &secret);
            if problems.is_empty() { Ok((Some(root.clone()), secret)) } else { Err(problems) }
        }
        [_, second, ..] => Err(vec![
            secret
                .span("", second.position)
                .problem("a second YAML document begins here")
                .hint("a file holds one fleet: remove the `---` above, or split the file"),
        ]),
    }
}

/// Finds text that is valid YAML but does not mean what its author sees: lookalike characters and tags.
fn misleading(root: &Node, secret: &SecretLines) -> Vec<pb::Problem> {
    let mut found = std::collections::BTreeMap::new();
    root.walk(&mut |node| {
        if found.len() >= limits::PROBLEMS {
            return;
        }
        let at = |message: String| secret.span("", node.position).problem(message);
        let problem = if let Some(what) = node.plain().and_then(structural_lookalike) {
            at(format!("line {} has {what}, which YAML takes for text", node.position.line)).hint(RETYPE)
        } else if node.tag.as_deref().is_some_and(|tag| !is_harmless(tag, &node.kind)) {
            at(format!("line {} has a YAML tag, and drover knows none", node.position.line)).hint(
                "quote a value that begins with `!`; read a secret with `{env: NAME}` or `{file: PATH}`",
            )
        } else {
            return;
        };
        found.entry(node.position.line).or_insert(problem);
    });
    found.into_values().collect()
}

fn is_harmless(tag: &str, kind: &Kind) -> bool {
    match kind {
        Kind::Scalar { .. } => matches!(tag, "!!str" | "!!int" | "!!float" | "!!bool" | "!!null"),
        _ => matches!(tag, "!!map" | "!!seq"),
    }
}

/// A lookalike where indentation, a quote, a list's dash or the space after a colon belongs.
fn structural_lookalike(text: &str) -> Option<&'static str> {
    let is_blank = |c: &char| !matches!(c, '\u{2010}'..='\u{201F}' | '\u{2212}');
    let first = text.chars().next();
    let last = text.chars().next_back().filter(is_blank);
    let pairs = text.chars().zip(text.chars().skip(1));
    let separators = pairs.filter_map(|pair| match pair {
        (':' | '-', after) => Some(after).filter(is_blank),
        (before, '#') => Some(before).filter(is_blank),
        _ => None,
    });
    first.into_iter().chain(last).chain(separators).find_map(lookalike)
}

fn explain(text: &str, error: &tree::Error) -> pb::Problem {
    let lines = Lines(text);
    let line = error.position.line.min(lines.count()).max(1);
    let detail = match &error.cause {
        Cause::Syntax(detail) => detail,
        Cause::Limit(what) => {
            let problem = lines.span(line).problem(format!("the fleet file {what}"));
            return problem
                .hint("use `count` and `defaults` to say things once, or split the fleet");
        }
    };
    // The parser often notices a line or so after the cause.
    let near =
        || (line.saturating_sub(2).max(1)..=line + 1).filter_map(|n| Some((n, lines.get(n)?.1)));
    let cause = near().find_map(|(number, line)| Some((number, cause_in(line)?)));
    match cause {
        Some((number, (what, hint))) => {
            lines.span(number).problem(format!("line {number} has {what}")).hint(hint)
        }
        None => lines.span(line).problem(format!("line {line} is not valid YAML: {detail}")).hint(
            "check the indentation, brackets and quotes here and just above; quote a value \
                   that holds `: ` or ` #`, or begins with one of `{[*&!%@`",
        ),
    }
}

fn cause_in(line: &str) -> Option<(&'static str, &'static str)> {
    let content = line.trim_start_matches([' ', '\t']);
    if content.is_empty() || content.starts_with('#') {
        None
    } else if line.trim_start_matches(' ').starts_with('\t') {
        Some(("a tab in its indentation", "YAML is indented with spaces only"))
    } else if content.starts_with("<<<<<<<") || content.starts_with(">>>>>>>") {
        Some(("a merge conflict marker", "resolve the conflict"))
    } else if content.starts_with("//") {
        Some(("a comment that begins with `//`", "begin it with `#`, or remove it"))
    } else if line.starts_with("```") {
        Some(("a Markdown code fence", "remove it, and the one at the end"))
    } else {
        let code = content.split(" #").next().unwrap_or(content);
        if has_bare_param_in_brackets(code) {
            let hint = r#"there YAML needs it in quotes, as in `{ count: "${replicas}" }`"#;
            return Some(("a `${…}` inside `{ }` or `[ ]`", hint));
        }
        code.split(' ').find_map(structural_lookalike).map(|what| (what, RETYPE))
    }
}

fn has_bare_param_in_brackets(code: &str) -> bool {
    let unquoted: String = code.split(['"', '\'']).step_by(2).collect();
    let opens = |before: &str| {
        before.starts_with(['{', '['])
            || [": {", ": [", "- {", "- ["].iter().any(|it| before.contains(it))
    };
    unquoted.split_once("${").is_some_and(|(before, _)| opens(before))
}

struct Lines<'a>(&'a str);

impl<'a> Lines<'a> {
    fn count(&self) -> u32 {
        u32::try_from(self.0.lines().count()).unwrap_or(u32::MAX - 1)
    }

    /// Line `number`, and its offset.
    fn get(&self, number: u32) -> Option<(usize, &'a str)> {
        let mut offset = 0;
        let mut lines = self.0.split_inclusive('\n').map(|line| {
            offset += line.len();
            (offset - line.len(), line.trim_end_matches(['\r', '\n']))
        });
        lines.nth(usize::try_from(number.checked_sub(1)?).ok()?)
    }

    /// With no tree to tell where a secret ends, any line near the mention of one goes unquoted.
    fn span(&self, line: u32) -> Span {
        let mut nearby = (line.saturating_sub(2)..=line).filter_map(|number| self.get(number));
        let hidden = has_private_key(self.0) || nearby.any(|(_, text)| may_hold_secret(text));
        let (start, end) = match self.get(line) {
            Some((offset, text)) if !hidden && text.len() <= limits::QUOTED_LINE_BYTES => {
                (offset, offset + text.len())
            }
            _ => (0, 0),
        };
        let narrow = |offset| u32::try_from(offset).unwrap_or(0);
        Span { line, start: narrow(start), end: narrow(end), ..Span::default() }
    }
}
