//! `render: true`: fills in `{{variables}}` so that no value can change a document's structure.

use super::{Context, Lookup, Scope, emit, too_large, yaml};
use crate::fleet::limits;
use crate::fleet::text::{quoted, suggest};
use crate::fleet::values::{Bad, Checked, bad, is_digits, made_of};

#[derive(Clone, Copy)]
pub enum Variable<'a> {
    Name,
    Fleet,
    Group,
    Vmid,
    N,
    Index,
    Ip,
    Var(&'a str),
    GroupIp(&'a str, usize),
}

impl<'a> Variable<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        Some(match text {
            "name" => Self::Name,
            "fleet" => Self::Fleet,
            "group" => Self::Group,
            "vmid" => Self::Vmid,
            "n" => Self::N,
            "index" => Self::Index,
            "ip" => Self::Ip,
            _ if text.starts_with("vars.") => Self::Var(text.strip_prefix("vars.")?),
            _ => {
                let (group, index) =
                    text.strip_prefix("groups.")?.strip_suffix(']')?.rsplit_once(".ips[")?;
                Self::GroupIp(group, index.parse().ok().filter(|_| is_digits(index))?)
            }
        })
    }

    fn is_number(self) -> bool {
        matches!(self, Self::Vmid | Self::N | Self::Index)
    }

    /// What is wrong with it, if the file alone can tell.
    fn fault(self, scope: &Scope) -> Option<String> {
        match self {
            Self::Var(name) if !scope.vars.contains(name) => {
                Some(suggest(name, "`vars`", scope.vars.iter().map(String::as_str)))
            }
            Self::GroupIp(group, index) => match scope.groups.get(group) {
                None => Some(suggest(group, "groups", scope.groups.keys().map(String::as_str))),
                Some(Some(count)) if index >= *count as usize => Some(format!(
                    "`{group}` has a count of {count}, and the first address is `ips[0]`"
                )),
                Some(_) => None,
            },
            _ => None,
        }
    }

    pub fn value(self, context: &Context<'_>) -> Checked<String> {
        let no_address = |whose: String| {
            let hint =
                "give it a network with a `subnet`; an address from DHCP is not known in advance";
            bad(format!("needs the address of {whose}, which has no static one"), hint)
        };
        Ok(match self {
            Self::Name => context.vm.name.to_string(),
            Self::Fleet => context.fleet.name.to_string(),
            Self::Group => context.group.name.to_string(),
            Self::Vmid => context.vmid.to_string(),
            Self::N => context.vm.index.saturating_add(1).to_string(),
            Self::Index => context.vm.index.to_string(),
            Self::Ip => {
                let whose = || no_address(format!("a VM of group {}", context.group.name.value));
                context.ips.first().ok_or_else(whose)?.to_string()
            }
            Self::Var(name) => {
                let unknown = || {
                    bad(format!("uses the unknown variable {}", quoted(name)), "add it to `vars`")
                };
                context.fleet.vars.get(name).ok_or_else(unknown)?.expose().to_owned()
            }
            Self::GroupIp(group, index) => {
                let ip = context.group_ips.get(group).and_then(|ips| *ips.get(index)?);
                ip.ok_or_else(|| no_address(format!("VM {index} of group {group}")))?.to_string()
            }
        })
    }
}

enum Piece<'a> {
    Text(&'a str),
    /// What stands between the braces; `None` when they are not closed on their line.
    Braces(Option<&'a str>),
}

/// Each piece, with the line it begins on.
fn pieces(text: &str) -> impl Iterator<Item = (Piece<'_>, usize)> {
    let (mut rest, mut line) = (text, 1);
    std::iter::from_fn(move || {
        let begins = line;
        let (piece, after) = if let Some(after) = rest.strip_prefix("{{{{") {
            (Piece::Text("{{"), after)
        } else if let Some(after) = rest.strip_prefix('{').filter(|after| after.starts_with("{{")) {
            (Piece::Text("{"), after)
        } else if let Some(opened) = rest.strip_prefix("{{") {
            let (inside, end) =
                opened.split_at(opened.find(['{', '}', '\n']).unwrap_or(opened.len()));
            match end.strip_prefix("}}") {
                Some(after) => (Piece::Braces(Some(inside.trim())), after),
                None => (Piece::Braces(None), opened),
            }
        } else if rest.is_empty() {
            return None;
        } else {
            let (text, after) = rest.split_at(rest.find("{{").unwrap_or(rest.len()));
            line += text.matches('\n').count();
            (Piece::Text(text), after)
        };
        rest = after;
        Some((piece, begins))
    })
}

fn variable(inside: Option<&str>, line: usize) -> Checked<Variable<'_>> {
    inside.and_then(Variable::parse).ok_or_else(|| {
        let hint = "use name, fleet, group, vmid, n, index, ip, vars.NAME or groups.GROUP.ips[0]; \
                    write `{{{{` for a literal `{{`";
        unknown(inside, line, hint.into())
    })
}

fn unknown(inside: Option<&str>, line: usize, hint: String) -> Bad {
    // Only what looks like a name is quoted: the rest of the data may be secret.
    match inside.filter(|inside| made_of(inside, "._-[]")) {
        Some(name) => {
            bad(format!("uses the unknown variable {} on its line {line}", quoted(name)), hint)
        }
        None => bad(format!("has a `{{{{` that begins no variable on its line {line}"), hint),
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
        let part = |(piece, line)| match piece {
            Piece::Text(text) => Ok(Part::Text(text)),
            Piece::Braces(inside) => variable(inside, line).map(Part::Variable),
        };
        Ok(Self { source, parts: pieces(source).map(part).collect::<Checked<_>>()? })
    }

    pub fn faults(source: &str, scope: &Scope) -> Vec<Bad> {
        let fault = |(piece, line)| {
            let Piece::Braces(inside) = piece else { return None };
            match variable(inside, line) {
                Ok(variable) => variable.fault(scope).map(|hint| unknown(inside, line, hint)),
                Err(bad) => Some(bad),
            }
        };
        pieces(source).filter_map(fault).take(limits::PROBLEMS).collect()
    }

    pub fn uses_vmid(source: &str) -> bool {
        pieces(source).any(|(piece, _)| matches!(piece, Piece::Braces(Some("vmid"))))
    }

    /// One that only drover could be meant to fill in.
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
        let not_yaml = [
            "#!",
            "#ps1",
            "#include",
            "#cloud-boothook",
            "<",
            "rem ",
            "Content-Type:",
            "MIME-Version:",
        ];
        let is_json =
            start.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
        let is_static = self.parts.iter().all(|part| matches!(part, Part::Text(_)));
        if is_static || not_yaml.iter().any(|prefix| start.starts_with(prefix)) {
            self.join(|_, variable| lookup(&variable))
        } else if is_json {
            self.json(lookup)
        } else {
            self.yaml(lookup)
        }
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

    fn json(&self, lookup: &Lookup<'_>) -> Checked<String> {
        let (mut in_string, mut escaped) = (false, false);
        let text = self.join(|before, variable| {
            for c in before.chars() {
                in_string ^= c == '"' && !escaped;
                escaped = c == '\\' && !escaped;
            }
            if std::mem::take(&mut escaped) {
                return Err(bad("has a lone backslash before a variable", "write it as `\\\\`"));
            }
            let value = emit::escape(&lookup(&variable)?);
            Ok(if in_string || variable.is_number() { value } else { format!("\"{value}\"") })
        })?;
        match serde_json::from_str::<serde::de::IgnoredAny>(&text) {
            Ok(_) => Ok(text),
            Err(error) => {
                Err(bad(format!("is not valid JSON on its line {}", error.line()), "correct it"))
            }
        }
    }

    /// Parses the document with a word in place of each variable, then fills in the parsed scalars.
    fn yaml(&self, lookup: &Lookup<'_>) -> Checked<String> {
        let longest_run = self.source.split(|c| c != 'z').map(str::len).max().unwrap_or(0);
        let fence = format!("Q{}Q", "z".repeat(longest_run + 1));
        let mut variables = Vec::new();
        let masked = self.join(|_, variable| {
            variables.push(variable);
            Ok(format!("{fence}{}{fence}", variables.len() - 1))
        })?;
        let variable = |digits: &str| variables.get(digits.parse::<usize>().ok()?);
        let fill = |text: &str, plain: bool| {
            if !text.contains(&fence) {
                return Ok((text.to_owned(), plain));
            }
            let parts: Vec<_> = text.split(&fence).collect();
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
        for (index, root) in yaml(&masked)?.iter().enumerate() {
            out += if index > 0 { "---\n" } else { "" };
            out += &emit::document(root, &fill)?;
            if out.len() > limits::REFERENCED_FILE_BYTES {
                return Err(too_large());
            }
        }
        Ok(out)
    }
}
