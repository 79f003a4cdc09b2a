//! User data that the guest renders with jinja, whose braces are also drover's.

use std::rc::Rc;

use super::part::{self, CONFIG};
use super::variables::Variable;
use super::yaml;
use crate::fleet::placeholders::{self, Piece};
use crate::fleet::read::values::{Checked, invalid};
use crate::fleet::yaml::tree::{Kind, Node};

/// Stands for what only the guest can work out.
pub const EXPRESSION: &str = "JINJA_EXPRESSION";

/// As `placeholders::pieces`, but braces that name none of drover's variables are text.
pub fn pieces(text: &str) -> impl Iterator<Item = (Piece<'_>, usize)> {
    let (mut rest, mut line) = (text, 1);
    std::iter::from_fn(move || {
        let (piece, length) = match placeholders::pieces(rest).next()?.0 {
            Piece::Braces(Some(name)) if Variable::parse(name).is_some() => {
                (Piece::Braces(Some(name)), rest.find("}}")? + 2)
            }
            Piece::Braces(_) => (Piece::Text("{{"), 2),
            escape if rest.starts_with("{{{{") => (escape, 4),
            Piece::Text(text) => (Piece::Text(text), text.len()),
        };
        let (begins, (taken, after)) = (line, rest.split_at(length));
        (rest, line) = (after, line + taken.matches('\n').count());
        Some((piece, begins))
    })
}

/// Refuses a value that jinja, or the YAML that it yields, could take for more than text. A
/// template is not YAML until the guest has rendered it, so a value cannot be quoted to suit.
pub fn inert(value: String, yields_config: bool) -> Checked<String> {
    let is_tame = |c: char| c.is_alphanumeric() || " ._-/+=@:$".contains(c);
    let upsets_yaml = !value.chars().all(is_tame) || value.contains(": ");
    if value.contains('{') || (yields_config && upsets_yaml) {
        let why = "is a jinja template, and a variable's value has characters that could change it";
        let hint = "use that variable in a part without jinja, or give its value in Base64";
        return Err(invalid(why, hint));
    }
    Ok(value)
}

/// What the template yields if every branch is taken and every loop runs once.
pub fn outline(template: &str) -> String {
    let mut rest = template.split_once('\n').map_or("", |(_, body)| body);
    let mut out = String::new();
    while let Some((before, opened)) = rest.split_once('{') {
        out += before;
        let (closing, stand_in) = match opened.chars().next() {
            Some('{') => ("}}", EXPRESSION),
            Some('%') => ("%}", ""),
            Some('#') => ("#}", ""),
            _ => ("", "{"),
        };
        out += stand_in;
        rest = opened.split_once(closing).map_or("", |(_, after)| after);
    }
    out + rest
}

pub fn yields_config(template: &str) -> bool {
    part::type_of(&outline(template)) == Some(CONFIG)
}

/// The keys of an outlined cloud-config, each read alone. What is not YAML yet is left out.
pub fn keys(outline: &str) -> Rc<Node> {
    let mut sections: Vec<String> = Vec::new();
    for line in outline.split_inclusive('\n') {
        match sections.last_mut() {
            Some(section) if !line.starts_with(char::is_alphabetic) => *section += line,
            _ => sections.push(line.to_owned()),
        }
    }
    let roots = sections.iter().filter_map(|section| yaml::parse(section).ok()).flatten();
    Node::new(Kind::Map(roots.flat_map(|root| root.entries().to_vec()).collect()))
}
