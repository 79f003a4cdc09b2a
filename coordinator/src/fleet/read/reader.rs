//! Reads the tree's values into types, noting each error and going on.
//!
//! A method that returns `None` has reported an error.

use std::collections::{HashMap, HashSet};

use drover_proto::pb;
use drover_proto::vm_settings::{Key, Level, Shape};

use super::layered::Layered;
use super::resolver::Resolver;
use super::source_map::SourceMap;
use super::values::{self, Checked};
use crate::fleet::known_keys::{self, MapKey};
use crate::fleet::text::{excerpt, lookalike, nearest, quoted, suggest};
use crate::fleet::yaml::tree::{Kind, Node, Position};
use crate::fleet::{Span, Spanned, limits};

/// A YAML node, and where in the file it is.
#[derive(Clone)]
pub struct Field<'a> {
    pub node: &'a Node,
    /// Its key, or the value itself in a list.
    pub key: Position,
    pub path: String,
    /// What its key takes, or each item of that key's list.
    pub shape: Shape,
}

/// The known keys of one map.
#[derive(Default)]
pub struct Fields<'a> {
    found: Vec<(&'a str, Field<'a>)>,
    /// Known keys that an unknown one is probably a typo of. Their absence is no further error.
    misspelt: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    pub fn get(&self, key: &str) -> Option<&Field<'a>> {
        self.found.iter().find(|(name, _)| *name == key).map(|(_, field)| field)
    }

    /// Those of `keys` that have a value other than `null`.
    pub fn any_of(&self, keys: &[&str]) -> Vec<(&'a str, &Field<'a>)> {
        let wanted = self.found.iter().filter(|(key, it)| keys.contains(key) && !it.node.is_null());
        wanted.map(|(key, field)| (*key, field)).collect()
    }

    pub fn is_misspelt(&self, key: &str) -> bool {
        self.misspelt.contains(&key)
    }

    pub fn read<T>(
        &self,
        key: impl AsRef<str>,
        read: impl FnOnce(&Field<'a>) -> Option<T>,
    ) -> Layered<T> {
        let key = key.as_ref();
        match self.get(key) {
            None if self.is_misspelt(key) => Layered::Invalid,
            None => Layered::Unset,
            Some(field) if field.node.is_null() => Layered::Cleared,
            Some(field) => read(field).map_or(Layered::Invalid, Layered::Set),
        }
    }
}

/// Problems in the order met, each once however many groups inherit its cause.
#[derive(Default)]
pub struct Problems {
    list: Vec<pb::Problem>,
    seen: HashSet<(String, u32, u32, String)>,
    more: bool,
}

impl Problems {
    pub fn add(&mut self, problem: pb::Problem) {
        let identity = (problem.path.clone(), problem.input, problem.line, problem.message.clone());
        if self.is_full() {
            self.more |= !self.seen.contains(&identity);
        } else if self.seen.insert(identity) {
            self.list.push(problem);
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        // Those past the limit could be anywhere.
        self.list.iter().map(|problem| problem.path.as_str()).chain(self.more.then_some(""))
    }

    pub fn is_full(&self) -> bool {
        self.list.len() >= limits::PROBLEMS
    }

    pub fn in_file_order(mut self) -> Vec<pb::Problem> {
        self.list.sort_by_key(|problem| (problem.input, problem.line, problem.start));
        if self.more {
            let message = format!("only the first {} problems are listed", limits::PROBLEMS);
            self.list.push(Span::default().problem(message).hint("fix these, then run again"));
        }
        self.list
    }
}

pub struct Reader<'r> {
    pub errors: Problems,
    pub warnings: Problems,
    pub resolver: &'r mut dyn Resolver,
    /// Set when the file itself holds a private key where a public one belongs.
    pub private_key: Option<pb::Problem>,
    pub sources: SourceMap<'r>,
    charged: usize,
}

impl<'r> Reader<'r> {
    pub fn new(resolver: &'r mut dyn Resolver, sources: SourceMap<'r>) -> Self {
        let (errors, warnings) = Default::default();
        Self { errors, warnings, resolver, private_key: None, sources, charged: 0 }
    }

    /// Where to point for a field: at a one-line value or one from another input, or else at its key.
    pub fn span(&self, field: &Field) -> Span {
        let Node { position, .. } = field.node;
        let short = field.node.text().is_some_and(|it| !it.is_empty())
            && position.line == position.last_line;
        let at_value = short || position.input != field.key.input;
        self.sources.span(&field.path, if at_value { *position } else { field.key })
    }

    pub fn key_span(&self, field: &Field) -> Span {
        self.sources.span(&field.path, field.key)
    }

    pub fn spanned<T>(&self, field: &Field, value: T) -> Spanned<T> {
        Spanned { value, place: self.span(field) }
    }

    pub fn error(&mut self, place: &Span, message: impl Into<String>, hint: impl Into<String>) {
        self.errors.add(place.problem(message).hint(hint));
    }

    pub fn warn(&mut self, place: &Span, message: impl Into<String>, hint: impl Into<String>) {
        self.warnings.add(place.problem(message).hint(hint));
    }

    pub fn refuse<T>(
        &mut self,
        field: &Field,
        message: impl Into<String>,
        hint: impl Into<String>,
    ) -> Option<T> {
        self.error(&self.span(field), message, hint);
        None
    }

    /// Counts memory or work that a short file can multiply against the limit, and refuses past it.
    pub fn charge(&mut self, place: &Span, bytes: usize) -> Option<()> {
        let was_within = self.charged <= limits::SETTINGS_BYTES;
        self.charged = self.charged.saturating_add(bytes);
        let within = self.charged <= limits::SETTINGS_BYTES;
        if was_within && !within {
            let limit = limits::mib(limits::SETTINGS_BYTES);
            let message =
                format!("with {}, the fleet's settings and files exceed {limit}", place.path);
            let hint = "they count once per group or override that uses them, and rendered user \
                        data once per VM; shorten them, or split the fleet";
            self.error(place, message, hint);
        }
        within.then_some(())
    }

    pub fn text<'a>(&mut self, field: &Field<'a>) -> Option<&'a str> {
        let (what, hint) = match &field.node.kind {
            _ if field.node.is_blank() => return self.blank(field),
            Kind::Scalar { text, .. } => return Some(text),
            Kind::List(_) => ("list", "write one value, without `[` or `-`"),
            Kind::Map(_) => {
                ("map", "write one value; quote it if it begins with `{` or holds `: `")
            }
        };
        self.refuse(field, format!("{} is a {what}, but takes a single value", field.path), hint)
    }

    fn blank<T>(&mut self, field: &Field) -> Option<T> {
        let hint = "give it one (in quotes if it begins with `#` or `&`), or remove it";
        self.refuse(field, format!("{} has no value", field.path), hint)
    }

    pub fn value<T>(
        &mut self,
        field: &Field,
        check: impl FnOnce(&str) -> Checked<T>,
    ) -> Option<Spanned<T>> {
        let text = self.text(field)?;
        match check(text.trim()) {
            Ok(value) => Some(self.spanned(field, value)),
            Err(error) => {
                let message = format!("{} is {}, which {}", field.path, quoted(text), error.why);
                let hint = match text.chars().find_map(lookalike) {
                    Some(what) => format!("it holds {what}; {}", error.hint),
                    None => error.hint,
                };
                self.refuse(field, message, hint)
            }
        }
    }

    /// As `value`, for a value that no later error points at.
    pub fn unspanned<T>(
        &mut self,
        field: &Field,
        check: impl FnOnce(&str) -> Checked<T>,
    ) -> Option<T> {
        self.value(field, check).map(|at| at.value)
    }

    /// A number within the range of its key.
    pub fn number(&mut self, field: &Field) -> Option<Spanned<u32>> {
        self.value(field, |text| values::number(text, field.shape))
    }

    /// One of the words of its key.
    pub fn word(&mut self, field: &Field) -> Option<Spanned<&'static str>> {
        self.value(field, |text| values::word(text, field.shape))
    }

    /// Each item of a list of up to `most`; one value counts as a list of one. A bad item is `None`.
    pub fn items<T>(
        &mut self,
        field: &Field,
        most: usize,
        mut read: impl FnMut(&mut Self, &Field) -> Option<T>,
    ) -> Option<Vec<Option<T>>> {
        let shape = if let Shape::List(item) = field.shape { *item } else { field.shape };
        let Kind::List(items) = &field.node.kind else {
            return if field.node.is_blank() {
                self.blank(field)
            } else {
                Some(vec![read(self, &Field { shape, ..field.clone() })])
            };
        };
        if items.len() > most {
            let message = format!("{} has {} items", field.path, items.len());
            return self.refuse(field, message, format!("it takes up to {most}"));
        }
        let item = |(index, node): (usize, &std::rc::Rc<Node>)| {
            let key = Position { last_line: node.position.line, ..node.position };
            let key = match node.entries().first() {
                Some((first, _)) => first.position,
                None if node.position.line == node.position.last_line => key,
                None => field.key,
            };
            read(self, &Field { node, key, path: format!("{}[{index}]", field.path), shape })
        };
        Some(items.iter().enumerate().map(item).collect())
    }

    /// As `items`, but one bad item fails the whole list.
    pub fn list<T>(
        &mut self,
        field: &Field,
        most: usize,
        read: impl FnMut(&mut Self, &Field) -> Option<T>,
    ) -> Option<Vec<T>> {
        self.items(field, most, read)?.into_iter().collect()
    }

    /// The entries of a map with any keys. Of a key written twice, the first.
    pub fn entries<'a>(&mut self, field: &Field<'a>) -> Option<Vec<(&'a str, Field<'a>)>> {
        let node = field.node;
        if !(matches!(node.kind, Kind::Map(_)) || node.is_blank() || node.is_null()) {
            let what = if node.text().is_some() { "a single value" } else { "a list" };
            let message = format!("{} is {what}, but takes a map", subject(&field.path));
            let hint = "write `key: value` lines, with a space after each colon and no `-` before";
            return self.refuse(field, message, hint);
        }
        let mut lines = HashMap::new();
        let mut entries = Vec::new();
        for (key, node) in node.entries() {
            let name = key.text().unwrap_or_default();
            let path = match field.path.as_str() {
                "" => excerpt(name),
                parent => format!("{parent}.{}", excerpt(name)),
            };
            let entry = Field { node, key: key.position, path, shape: Shape::Text };
            if let Some(first) = lines.get(name) {
                self.duplicate_key(&entry.path, *first, key.position);
            } else {
                lines.insert(name, key.position.line);
                entries.push((name, entry));
            }
        }
        Some(entries)
    }

    pub fn duplicate_key(&mut self, path: &str, first_line: u32, second: Position) {
        let message = format!("duplicate key {path}, on lines {first_line} and {}", second.line);
        self.error(&self.sources.span(path, second), message, "keep one of them");
    }

    /// A map that takes only the `known` keys.
    pub fn map<'a>(&mut self, field: &Field<'a>, known: &[MapKey]) -> Option<Fields<'a>> {
        let mut fields = Fields::default();
        for (name, entry) in self.entries(field)? {
            if let Some((_, _, shape)) = known.iter().find(|(key, ..)| *key == name) {
                fields.found.push((name, Field { shape: *shape, ..entry }));
            } else if field.path.is_empty() && name.starts_with(known_keys::EXTENSION) {
                continue;
            } else if self.errors.is_full() {
                self.errors.more = true;
            } else if entry.node.is_blank() && self.sources.is_secret_line(entry.key) {
                // In `{password: a,b}` the unknown key is the end of the password.
                let place = Span { path: field.path.clone(), ..self.key_span(&entry) };
                let message = format!("{} has an unknown key with no value", subject(&field.path));
                self.error(&place, message, "quote a value that holds a comma");
            } else {
                fields.misspelt.extend(nearest(name, known_keys::names(known)));
                let message = format!("unknown key {} in {}", quoted(name), subject(&field.path));
                let hint = key_hint(name, known, field.path.is_empty());
                self.error(&self.key_span(&entry), message, hint);
            }
        }
        Some(fields)
    }

    pub fn required<'f, 'a>(
        &mut self,
        parent: &Field,
        fields: &'f Fields<'a>,
        key: &str,
        example: &str,
    ) -> Option<&'f Field<'a>> {
        let field = fields.get(key).filter(|field| !field.node.is_null());
        if field.is_none() && !fields.is_misspelt(key) {
            let message = format!("{} has no `{key}`", subject(&parent.path));
            let hint = format!("add one, as in `{key}: {example}`");
            self.error(&self.key_span(parent), message, hint);
        }
        field
    }
}

fn subject(path: &str) -> &str {
    if path.is_empty() { "the fleet file" } else { path }
}

fn key_hint(name: &str, known: &[MapKey], at_top: bool) -> String {
    let in_group = known_keys::has(known, Key::Template.name());
    let level = Key::named(name).map(|key| key.setting().level);
    if name.contains(':') || name.contains('=') {
        "write `key: value`, with a space after the colon".into()
    } else if in_group && level == Some(Level::Override) {
        let or_nodes = if name == "node" { ", or use `nodes`" } else { "" };
        format!("`{name}` is for one VM: put it under `overrides` and the VM's name{or_nodes}")
    } else if in_group && level == Some(Level::Group) {
        format!("`{name}` is for a whole group: give this VM a group of its own")
    } else if in_group && known_keys::has(known_keys::CLOUD_INIT, name) {
        "it belongs under `cloud_init`".into()
    } else if in_group && name != "agent" && drover_proto::options::PLAIN.contains(&name) {
        "it belongs under `options`".into()
    } else if at_top && level == Some(Level::Anywhere) && name != "image" && name != "name" {
        "it belongs in a group or under `defaults`; check its indentation".into()
    } else {
        suggest(name, "keys here", known_keys::names(known))
    }
}
