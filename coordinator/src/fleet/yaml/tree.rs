//! YAML as a tree that knows where each value stood and keeps every scalar as written.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde_saphyr::granit_parser::{ErrorKind, Event, Parser, ScanError, Span as ParserSpan, Tag};

use crate::fleet::limits;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Position {
    /// As in `Span`.
    pub input: u32,
    pub line: u32,
    pub last_line: u32,
    pub start: u32,
    pub end: u32,
}

#[derive(Clone)]
pub struct Node {
    /// Of a list or map, only where it opens.
    pub position: Position,
    pub tag: Option<String>,
    pub kind: Kind,
}

#[derive(Clone)]
pub enum Kind {
    /// `plain` is without quotes.
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<Rc<Node>>),
    /// With `<<` folded in. Keys are scalars; one written twice is here twice.
    Map(Vec<Entry>),
}

pub type Entry = (Rc<Node>, Rc<Node>);

pub struct Error {
    pub position: Position,
    pub cause: Cause,
}

pub enum Cause {
    Syntax(String),
    Limit(String),
}

impl Node {
    pub fn new(kind: Kind) -> Rc<Self> {
        Rc::new(Self { position: Position::default(), tag: None, kind })
    }

    /// Another value at the same place.
    pub fn with(&self, kind: Kind) -> Rc<Self> {
        Rc::new(Self { position: self.position, tag: None, kind })
    }

    pub fn text(&self) -> Option<&str> {
        match &self.kind {
            Kind::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    /// Its text, when YAML would give that a type.
    pub fn plain(&self) -> Option<&str> {
        match &self.kind {
            Kind::Scalar { text, plain: true } if self.tag.as_deref() != Some("!!str") => {
                Some(text)
            }
            _ => None,
        }
    }

    /// Nothing follows the key.
    pub fn is_blank(&self) -> bool {
        self.plain() == Some("")
    }

    pub fn is_null(&self) -> bool {
        matches!(self.plain(), Some("~" | "null" | "Null" | "NULL"))
    }

    pub fn entries(&self) -> &[Entry] {
        match &self.kind {
            Kind::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().find(|(name, _)| name.text() == Some(key)).map(|(_, value)| &**value)
    }

    /// Calls `visit` on itself and all below it, keys included.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Node)) {
        visit(self);
        match &self.kind {
            Kind::Scalar { .. } => {}
            Kind::List(items) => items.iter().for_each(|item| item.walk(visit)),
            Kind::Map(entries) => entries.iter().for_each(|(key, value)| {
                key.walk(visit);
                value.walk(visit);
            }),
        }
    }
}

/// The documents of `text` that are not empty.
pub fn parse(text: &str) -> Result<Vec<Rc<Node>>, Error> {
    parse_input(text, 0, &mut ExpandedSize::default())
}

/// As `parse`, for one of several inputs, whose `total` the limits hold for.
pub fn parse_input(
    text: &str,
    input: u32,
    total: &mut ExpandedSize,
) -> Result<Vec<Rc<Node>>, Error> {
    let (open, anchors, documents) = Default::default();
    let mut builder = Builder { open, anchors, total, documents };
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| scan_error(&error))?;
        let position = Position { input, ..position_of(&span) };
        builder.take(event, position).map_err(|cause| Error { position, cause })?;
    }
    builder.documents.retain(|root| !root.is_blank());
    Ok(builder.documents)
}

fn narrow(number: usize) -> u32 {
    u32::try_from(number).unwrap_or(u32::MAX)
}

fn position_of(span: &ParserSpan) -> Position {
    let bytes = span.byte_range().unwrap_or_default();
    let (line, last_line) = (narrow(span.start.line()), narrow(span.end.line()));
    Position { input: 0, line, last_line, start: narrow(bytes.start), end: narrow(bytes.end) }
}

fn scan_error(error: &ScanError) -> Error {
    let cause = match error.kind() {
        ErrorKind::RecursionLimitExceeded => too_deep(),
        _ => Cause::Syntax(error.info()),
    };
    Error { position: position_of(&ParserSpan::empty(*error.marker())), cause }
}

fn too_deep() -> Cause {
    Cause::Limit(format!("is nested more than {} levels deep", limits::DEPTH))
}

/// What a value would come to with its aliases written out.
#[derive(Clone, Copy, Default)]
pub struct ExpandedSize {
    nodes: usize,
    bytes: usize,
    depth: usize,
}

impl ExpandedSize {
    pub fn exceeds_limits(self) -> bool {
        self.nodes > limits::NODES || self.bytes > limits::EXPANDED_BYTES
    }
}

/// A list or map whose end has not come yet.
struct Open {
    position: Position,
    tag: Option<String>,
    anchor: usize,
    children: Vec<Rc<Node>>,
    size: ExpandedSize,
}

struct Builder<'a> {
    open: Vec<Open>,
    anchors: HashMap<usize, (Rc<Node>, ExpandedSize)>,
    total: &'a mut ExpandedSize,
    documents: Vec<Rc<Node>>,
}

impl Builder<'_> {
    fn take(&mut self, event: Event<'_>, position: Position) -> Result<(), Cause> {
        let tag = event.tag().map(tag_name);
        match event {
            Event::Scalar { value, style, anchor_id, .. } => {
                let text = if style.is_omitted() { String::new() } else { value.into_owned() };
                let size = ExpandedSize { nodes: 1, bytes: text.len(), depth: 0 };
                self.count(size)?;
                let kind = Kind::Scalar { text, plain: style.is_plain() };
                self.attach(Rc::new(Node { position, tag, kind }), size, anchor_id);
            }
            Event::Alias { anchor_id, .. } => {
                let inside = || Cause::Syntax("an alias stands inside its own anchor".into());
                let (node, size) = self.anchors.get(&anchor_id).cloned().ok_or_else(inside)?;
                self.count(size)?;
                self.attach(node, size, 0);
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                let size = ExpandedSize { nodes: 1, bytes: 0, depth: 1 };
                self.count(size)?;
                self.open.push(Open {
                    position,
                    tag,
                    anchor: anchor_id,
                    children: Vec::new(),
                    size,
                });
            }
            Event::SequenceEnd { .. } => self.close(|items| Ok(Kind::List(items)))?,
            Event::MappingEnd { .. } => self.close(|children| fold(&children).map(Kind::Map))?,
            _ => {}
        }
        Ok(())
    }

    fn count(&mut self, size: ExpandedSize) -> Result<(), Cause> {
        self.total.nodes += size.nodes;
        self.total.bytes += size.bytes;
        if self.open.len() + size.depth > limits::DEPTH {
            return Err(too_deep());
        }
        if self.total.exceeds_limits() {
            return Err(Cause::Limit(format!(
                "comes to more than {} values or {} with its aliases written out",
                limits::NODES,
                limits::mib(limits::EXPANDED_BYTES)
            )));
        }
        Ok(())
    }

    fn close(&mut self, kind: fn(Vec<Rc<Node>>) -> Result<Kind, Cause>) -> Result<(), Cause> {
        if let Some(Open { position, tag, anchor, children, size }) = self.open.pop() {
            self.attach(Rc::new(Node { position, tag, kind: kind(children)? }), size, anchor);
        }
        Ok(())
    }

    fn attach(&mut self, node: Rc<Node>, size: ExpandedSize, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), size));
        }
        let Some(parent) = self.open.last_mut() else { return self.documents.push(node) };
        parent.children.push(node);
        parent.size.nodes += size.nodes;
        parent.size.bytes += size.bytes;
        parent.size.depth = parent.size.depth.max(size.depth + 1);
    }
}

fn tag_name(tag: &Tag) -> String {
    match tag.suffix_in_namespace("tag:yaml.org,2002:") {
        Some(suffix) => format!("!!{suffix}"),
        None => tag.original(),
    }
}

/// Pairs keys with values. A map's own keys win over merged ones, and earlier merges over later.
fn fold(children: &[Rc<Node>]) -> Result<Vec<Entry>, Cause> {
    let mut entries = Vec::new();
    let mut merged = Vec::new();
    for [key, value] in children.as_chunks::<2>().0 {
        match (key.plain(), &value.kind) {
            (Some("<<"), Kind::List(maps)) => merged.extend(maps),
            (Some("<<"), _) => merged.push(value),
            _ if key.text().is_some() => entries.push((key.clone(), value.clone())),
            _ => {
                let why = "a list or map stands where a key belongs, as `{{` does outside quotes";
                return Err(Cause::Syntax(why.into()));
            }
        }
    }
    if merged.is_empty() {
        return Ok(entries);
    }
    let mut taken: HashSet<_> = children.iter().step_by(2).map(|key| key.text()).collect();
    for map in merged {
        let Kind::Map(offered) = &map.kind else {
            return Err(Cause::Syntax("`<<` takes a map, or a list of maps".into()));
        };
        entries.extend(offered.iter().filter(|(key, _)| !taken.contains(&key.text())).cloned());
        taken.extend(offered.iter().map(|(key, _)| key.text()));
    }
    Ok(entries)
}
