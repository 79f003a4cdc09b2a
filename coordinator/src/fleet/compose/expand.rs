//! Fills in `${name}`. It works on the tree, so no value can become structure.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use super::params::{NAME_MARKS, Param, Params};
use crate::fleet::read::Reader;
use crate::fleet::text::{
    excerpt, has_credentials, has_password, has_private_key, may_hold_secret, nearest,
};
use crate::fleet::yaml::secret_lines::is_reference;
use crate::fleet::yaml::tree::{Entry, Kind, Node};
use crate::fleet::{Redactions, Span, known_keys, limits};

#[derive(Default)]
pub struct Secrets {
    /// The params whose values must not be shown or saved.
    pub params: BTreeSet<String>,
    pub redactions: Redactions,
}

pub fn files(
    r: &mut Reader,
    roots: &[Rc<Node>],
    params: &Params,
) -> Option<(Vec<Rc<Node>>, Secrets)> {
    if params.is_empty() {
        return Some((roots.to_vec(), Secrets::default()));
    }
    let mut expander = Expander { r, params, state: State::default() };
    let roots = Vec::from_iter(roots.iter().map(|root| expander.node(root, Usage::Open)));
    let secrets = expander.secrets()?;
    Some((roots.into_iter().collect::<Option<_>>()?, secrets))
}

/// What a value is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Usage {
    /// Plans and messages may show it.
    Open,
    Secret,
    /// A secret whose params may stand in no open value.
    Password,
    /// The guest's own text, in which `${name}` belongs to its shell.
    Verbatim,
}

enum Step<'a> {
    Key(&'a str),
    Item(usize),
}

enum Piece<'a> {
    Text(&'a str),
    Param(&'a str, &'a Param),
}

struct Expander<'a, 'b, 'r> {
    r: &'b mut Reader<'r>,
    params: &'a Params,
    state: State<'a>,
}

#[derive(Default)]
struct State<'a> {
    path: Vec<Step<'a>>,
    /// The params whose defaults are being filled in, outermost first.
    nested: Vec<&'a str>,
    nodes: usize,
    bytes: usize,
    over_limit: bool,
    undeclared: usize,
    /// Each param that was filled in, in order.
    filled: Vec<&'a str>,
    /// Each open value that holds params: its path, itself, and its part of `filled`.
    open_values: Vec<(String, Rc<Node>, Range<usize>)>,
    first_open_use: BTreeMap<&'a str, Span>,
    strictest_usage: BTreeMap<&'a str, Usage>,
}

impl<'a> Expander<'a, '_, '_> {
    /// Goes on after an error, so that one run reports them all.
    fn node(&mut self, node: &'a Node, usage: Usage) -> Option<Rc<Node>> {
        self.charge(node, node.text().map_or(0, str::len))?;
        let kind = match &node.kind {
            Kind::Scalar { text, .. } if usage != Usage::Verbatim && text.contains("${") => {
                return self.scalar(node, text, usage);
            }
            Kind::Scalar { .. } => return Some(Rc::new(node.clone())),
            Kind::List(items) => {
                let item = |(index, item): (usize, &'a Rc<Node>)| {
                    self.at(Step::Item(index), |it| it.node(item, usage))
                };
                let items = Vec::from_iter(items.iter().enumerate().map(item));
                Kind::List(items.into_iter().collect::<Option<_>>()?)
            }
            Kind::Map(entries) => {
                let entries = Vec::from_iter(entries.iter().map(|it| self.entry(node, it, usage)));
                Kind::Map(entries.into_iter().collect::<Option<_>>()?)
            }
        };
        Some(node.with(kind))
    }

    fn at<T>(&mut self, step: Step<'a>, work: impl FnOnce(&mut Self) -> T) -> T {
        self.state.path.push(step);
        let done = work(self);
        self.state.path.pop();
        done
    }

    fn entry(&mut self, map: &Node, (key, value): &'a Entry, usage: Usage) -> Option<Entry> {
        let name = key.text().unwrap_or_default();
        let parent = if let Some(Step::Key(parent)) = self.state.path.last() { parent } else { "" };
        let depth = self.state.path.len();
        let of_value = match (parent, name) {
            // These are filled in where they are used.
            _ if depth == 0 && (name == "params" || name.starts_with(known_keys::EXTENSION)) => {
                return Some((key.clone(), value.clone()));
            }
            _ if usage == Usage::Verbatim => usage,
            ("cloud_init", "user_data") | ("bake", "run") => Usage::Verbatim,
            ("cloud_init", "password") => Usage::Password,
            (_, "vars") if depth == 0 => Usage::Secret,
            ("vars", _) if depth == 1 && may_hold_secret(name) => Usage::Password,
            ("vars", _) if depth == 1 => Usage::Secret,
            // The name of a file or variable is no secret.
            _ if is_reference(map) => Usage::Open,
            _ if value.text().is_some() && may_hold_secret(name) => usage.max(Usage::Secret),
            _ => usage,
        };
        // A VM's name may hold a param, so the key that names that VM may too.
        let names_vm = parent == "overrides" && usage != Usage::Verbatim;
        self.at(Step::Key(name), |it| {
            let filled = it.node(key, if names_vm { usage } else { Usage::Verbatim })?;
            let Some(text) = filled.text() else {
                return it.refuse(
                    key,
                    "has a list or map for its name",
                    "use a param of one value",
                );
            };
            let key = key.with(Kind::Scalar { text: text.into(), plain: false });
            Some((key, it.node(value, of_value)?))
        })
    }

    fn scalar(&mut self, node: &'a Node, text: &'a str, usage: Usage) -> Option<Rc<Node>> {
        let usage = if has_credentials(text) { usage.max(Usage::Secret) } else { usage };
        let first = self.state.filled.len();
        let filled = match self.split(node, text).as_slice() {
            // The value keeps the place where it was given, so that errors point there.
            [Piece::Param(name, param)] => self.param(node, name, param, usage)?,
            [Piece::Text(same)] if *same == text => Rc::new(node.clone()),
            pieces => {
                let text = self.join(node, pieces, usage)?;
                node.with(Kind::Scalar { text, plain: false })
            }
        };
        if usage == Usage::Open && filled.text().is_some() {
            let path = self.span(node).path;
            self.state.bytes += path.len();
            self.state.open_values.push((path, filled.clone(), first..self.state.filled.len()));
        }
        Some(filled)
    }

    fn split(&mut self, node: &Node, text: &'a str) -> Vec<Piece<'a>> {
        let in_name = |c: char| c.is_ascii_alphanumeric() || c == ' ' || NAME_MARKS.contains(c);
        let (mut pieces, mut taken) = (Vec::new(), 0);
        for (start, _) in text.match_indices("${") {
            let inside = &text[start + 2..];
            let (name, rest) =
                inside.split_at(inside.find(|c| !in_name(c)).unwrap_or(inside.len()));
            let Some(rest) = rest.strip_prefix('}') else { continue };
            let end = text.len() - rest.len();
            let Some((name, param)) = self.params.get_key_value(name) else {
                self.warn_of_undeclared(node, name, end - start == text.len());
                continue;
            };
            pieces.extend(match text[taken..start].strip_suffix('$') {
                Some(before) => [Piece::Text(before), Piece::Text(&text[start..end])],
                None => [Piece::Text(&text[taken..start]), Piece::Param(name, param)],
            });
            taken = end;
        }
        pieces.push(Piece::Text(&text[taken..]));
        pieces.retain(|piece| !matches!(piece, Piece::Text("")));
        pieces
    }

    fn join(&mut self, node: &Node, pieces: &[Piece<'a>], usage: Usage) -> Option<String> {
        let mut joined = String::new();
        for piece in pieces {
            match *piece {
                Piece::Text(text) => joined += text,
                Piece::Param(name, param) => {
                    let value = self.param(node, name, param, usage)?;
                    let Some(text) = value.text() else {
                        let what =
                            format!("has `${{{name}}}` inside text, but that is a list or map");
                        return self.refuse(node, &what, "use it as the whole value");
                    };
                    joined += text;
                }
            }
        }
        Some(joined)
    }

    /// The value of a param that `user` names.
    fn param(
        &mut self,
        user: &Node,
        name: &'a str,
        param: &'a Param,
        usage: Usage,
    ) -> Option<Rc<Node>> {
        if self.state.nested.contains(&name) {
            let what = format!("needs the param `{name}`, whose default needs itself");
            return self.refuse(user, &what, "give it a value of its own");
        }
        self.state.filled.push(name);
        let strictest = self.state.strictest_usage.entry(name).or_insert(usage);
        *strictest = usage.max(*strictest);
        if usage == Usage::Open && !self.state.first_open_use.contains_key(name) {
            self.state.first_open_use.insert(name, self.span(user));
        }
        self.state.nested.push(name);
        let value = self.node(&param.value, if param.is_set { Usage::Verbatim } else { usage });
        self.state.nested.pop();
        value
    }

    /// Counts one value against the limits that hold for aliases too.
    fn charge(&mut self, node: &Node, bytes: usize) -> Option<()> {
        let state = &mut self.state;
        if state.over_limit {
            return None;
        }
        state.nodes += 1;
        state.bytes += bytes;
        let what = if state.path.len() + state.nested.len() > limits::DEPTH {
            format!("is nested more than {} levels deep", limits::DEPTH)
        } else if state.nodes > limits::NODES || state.bytes > limits::EXPANDED_BYTES {
            let size = limits::mib(limits::EXPANDED_BYTES);
            format!("brings the fleet to more than {} values or {size}", limits::NODES)
        } else {
            return Some(());
        };
        state.over_limit = true;
        let hint = "use `count` and `defaults` to say things once, or split the fleet";
        self.refuse(node, &format!("{what} with its params filled in"), hint)
    }

    /// Another `${…}` stays as it is, and gets a warning only where it looks meant as a param.
    fn warn_of_undeclared(&mut self, node: &Node, name: &str, is_whole_value: bool) {
        self.state.undeclared += 1;
        if self.state.undeclared > limits::PROBLEMS {
            return;
        }
        let hint = match nearest(name.trim(), self.params.keys().map(String::as_str)) {
            Some(near) => format!("did you mean `${{{near}}}`?"),
            None if is_whole_value => "if it is meant as one, declare it under `params`".into(),
            None => return,
        };
        let place = self.span(node);
        let message =
            format!("{} has a `${{…}}` that is no param, and stays as written", place.path);
        self.r.warn(&place, message, hint);
    }

    /// Refuses an open value that holds part of a password or token.
    fn secrets(&mut self) -> Option<Secrets> {
        let State { strictest_usage, first_open_use, open_values, filled, .. } = &self.state;
        let is_secret = |(name, param): &(&String, &Param)| {
            let holds = |has: fn(&str) -> bool| param.value.text().is_some_and(has);
            strictest_usage.get(name.as_str()).is_some_and(|usage| *usage != Usage::Open)
                || may_hold_secret(name)
                || [has_credentials, has_password, has_private_key].into_iter().any(holds)
        };
        let secret: BTreeSet<_> =
            self.params.iter().filter(is_secret).map(|it| it.0.clone()).collect();
        let mut redactions = Redactions::default();
        for (path, value, params) in open_values {
            let mut held = BTreeSet::from_iter(filled[params.clone()].iter().copied());
            held.retain(|name| secret.contains(*name));
            if !held.is_empty() {
                redactions.add(path, value.text().unwrap_or_default());
            }
            let parts = held.into_iter().filter_map(|name| self.params.get(name)?.value.text());
            parts.for_each(|part| redactions.add(path, part));
        }
        let mut is_safe = true;
        for (name, place) in first_open_use {
            if strictest_usage.get(name) == Some(&Usage::Password) {
                let message = format!(
                    "{} would show `${{{name}}}`, which is in a password or token",
                    place.path
                );
                self.r.error(place, message, "give that a param of its own");
                is_safe = false;
            }
        }
        is_safe.then_some(Secrets { params: secret, redactions })
    }

    fn span(&self, node: &Node) -> Span {
        let step = |step: &Step| match step {
            Step::Key(key) => format!(".{}", excerpt(key)),
            Step::Item(index) => format!("[{index}]"),
        };
        let path: String = self.state.path.iter().map(step).collect();
        self.r.sources.span(path.strip_prefix('.').unwrap_or(&path), node.position)
    }

    /// `what` completes a sentence about the value.
    fn refuse<T>(&mut self, node: &Node, what: &str, hint: &str) -> Option<T> {
        if !self.r.errors.is_full() {
            let place = self.span(node);
            self.r.error(&place, format!("{} {what}", place.path), hint);
        }
        None
    }
}
