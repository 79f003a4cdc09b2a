//! `render: true`: fills in `{{variables}}` so that no value can change a document's structure.

use super::variables::{Lookup, Scope, Variable};
use super::yaml::{self, too_large};
use crate::fleet::limits;
use crate::fleet::placeholders::{Piece, pieces};
use crate::fleet::read::values::{Checked, ValueError, invalid, made_of};
use crate::fleet::text::quoted;

/// How the other formats of user data begin.
const NOT_YAML: &[&str] =
    &["#!", "#ps1", "#include", "#cloud-boothook", "<", "rem ", "Content-Type:", "MIME-Version:"];

fn variable(inside: Option<&str>, line: usize) -> Checked<Variable<'_>> {
    inside.and_then(Variable::parse).ok_or_else(|| {
        let hint = "use name, fleet, group, vmid, n, index, ip, vars.NAME or groups.GROUP.ips[0]; \
                    write `{{{{` for a literal `{{`";
        unknown(inside, line, hint.into())
    })
}

fn unknown(inside: Option<&str>, line: usize, hint: String) -> ValueError {
    // Only what looks like a name is quoted: the rest of the data may be secret.
    match inside.filter(|inside| made_of(inside, "._-[]")) {
        Some(name) => {
            invalid(format!("uses the unknown variable {} on its line {line}", quoted(name)), hint)
        }
        None => invalid(format!("has a `{{{{` that begins no variable on its line {line}"), hint),
    }
}

enum Part<'a> {
    Text(&'a str),
    Variable(Variable<'a>),
}

pub struct Template<'a> {
    source: &'a str,
    parts: Vec<Part<'a>>,
}

impl<'a> Template<'a> {
    pub fn parse(source: &'a str) -> Checked<Self> {
        Self::of_pieces(source, pieces(source))
    }

    pub fn of_pieces(
        source: &'a str,
        pieces: impl Iterator<Item = (Piece<'a>, usize)>,
    ) -> Checked<Self> {
        let part = |(piece, line)| match piece {
            Piece::Text(text) => Ok(Part::Text(text)),
            Piece::Braces(inside) => variable(inside, line).map(Part::Variable),
        };
        Ok(Self { source, parts: pieces.map(part).collect::<Checked<_>>()? })
    }

    pub fn errors(
        pieces: impl Iterator<Item = (Piece<'a>, usize)>,
        scope: &Scope,
    ) -> Vec<ValueError> {
        let error = |(piece, line)| {
            let Piece::Braces(inside) = piece else { return None };
            match variable(inside, line) {
                Ok(variable) => variable.check(scope).map(|hint| unknown(inside, line, hint)),
                Err(error) => Some(error),
            }
        };
        pieces.filter_map(error).take(limits::PROBLEMS).collect()
    }

    /// The first `{{…}}` that names one of drover's variables.
    pub fn first_variable(source: &'a str, scope: &Scope) -> Option<&'a str> {
        let mut names = pieces(source).filter_map(|(piece, _)| match piece {
            Piece::Braces(inside) => inside,
            Piece::Text(_) => None,
        });
        names.find(|name| match Variable::parse(name) {
            Some(Variable::Var(name)) => scope.vars.contains(name),
            Some(Variable::GroupIp(group, _)) => scope.groups.contains_key(group),
            other => other.is_some(),
        })
    }

    pub fn render(&self, lookup: &Lookup<'_>) -> Checked<String> {
        let start = self.source.trim_start();
        let is_json =
            start.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
        let is_static = self.parts.iter().all(|part| matches!(part, Part::Text(_)));
        if is_static || NOT_YAML.iter().any(|prefix| start.starts_with(prefix)) {
            self.text(lookup)
        } else if is_json {
            self.json(lookup)
        } else {
            self.yaml(lookup)
        }
    }

    /// Inserts each value as it is.
    pub fn text(&self, lookup: &Lookup<'_>) -> Checked<String> {
        self.join(|_, variable| lookup(&variable))
    }

    /// `fill` is given the text since the last variable, and the next one.
    fn join(&self, mut fill: impl FnMut(&str, Variable<'a>) -> Checked<String>) -> Checked<String> {
        let (mut out, mut since) = (String::new(), 0);
        for part in &self.parts {
            match part {
                Part::Text(text) => out += text,
                Part::Variable(variable) => {
                    let value = fill(&out[since..], *variable)?;
                    out += &value;
                    since = out.len();
                }
            }
            if out.len() > 4 * limits::REFERENCED_FILE_BYTES {
                return Err(too_large());
            }
        }
        Ok(out)
    }

    pub fn json(&self, lookup: &Lookup<'_>) -> Checked<String> {
        let (mut in_string, mut escaped) = (false, false);
        let text = self.join(|before, variable| {
            for c in before.chars() {
                in_string ^= c == '"' && !escaped;
                escaped = c == '\\' && !escaped;
            }
            if std::mem::take(&mut escaped) {
                let hint = "write it as `\\\\`";
                return Err(invalid("has a lone backslash before a variable", hint));
            }
            let value = yaml::escape(&lookup(&variable)?);
            Ok(if in_string || variable.is_number() { value } else { format!("\"{value}\"") })
        })?;
        let why = |line| format!("is not valid JSON on its line {line}");
        let parsed = serde_json::from_str::<serde::de::IgnoredAny>(&text);
        parsed.map(|_| text).map_err(|error| invalid(why(error.line()), "correct it"))
    }

    /// Parses the document with a word in place of each variable, then fills in the parsed scalars.
    fn yaml(&self, lookup: &Lookup<'_>) -> Checked<String> {
        let longest_run = self.source.split(|c| c != 'z').map(str::len).max().unwrap_or(0);
        let delimiter = format!("Q{}Q", "z".repeat(longest_run + 1));
        let mut variables = Vec::new();
        let masked = self.join(|_, variable| {
            variables.push(variable);
            Ok(format!("{delimiter}{}{delimiter}", variables.len() - 1))
        })?;
        let variable = |digits: &str| variables.get(digits.parse::<usize>().ok()?);
        let fill = |text: &str, plain: bool| {
            if !text.contains(&delimiter) {
                return Ok((text.to_owned(), plain));
            }
            let parts: Vec<_> = text.split(&delimiter).collect();
            let is_number = matches!(parts[..], ["", only, ""] if variable(only).is_some_and(|it| it.is_number()));
            let mut filled = String::new();
            for (index, part) in parts.into_iter().enumerate() {
                match variable(part).filter(|_| index % 2 == 1) {
                    Some(variable) => filled += &lookup(variable)?,
                    None => filled += part,
                }
                if filled.len() > limits::REFERENCED_FILE_BYTES {
                    return Err(too_large());
                }
            }
            Ok((filled, plain && is_number))
        };
        // Comments are lost, but the first ones may name the format, as `#cloud-config` does.
        let comments = self.source.trim_start().lines().take_while(|line| line.starts_with('#'));
        let mut out: String = comments.map(|line| format!("{line}\n")).collect();
        for (index, root) in yaml::parse(&masked)?.iter().enumerate() {
            out += if index > 0 { "---\n" } else { "" };
            out += &yaml::write(root, &fill)?;
            if out.len() > limits::REFERENCED_FILE_BYTES {
                return Err(too_large());
            }
        }
        Ok(out)
    }
}
