//! What the reader must know of each input: its name, its folder, and what of it may not be quoted.

use std::path::Path;

use crate::fleet::text::excerpt;
use crate::fleet::yaml::secret_lines::SecretLines;
use crate::fleet::yaml::tree::Position;
use crate::fleet::{Input, Span};

pub struct SourceMap<'a> {
    inputs: Vec<(Input<'a>, SecretLines)>,
}

impl<'a> SourceMap<'a> {
    pub fn new(inputs: Vec<(Input<'a>, SecretLines)>) -> Self {
        Self { inputs }
    }

    pub fn span(&self, path: &str, position: Position) -> Span {
        match self.inputs.get(position.input as usize) {
            Some((_, secret_lines)) => secret_lines.span(path, position),
            None => Span { path: path.to_owned(), ..Span::default() },
        }
    }

    pub fn is_secret_line(&self, position: Position) -> bool {
        let input = self.inputs.get(position.input as usize);
        input.is_some_and(|(_, secret_lines)| secret_lines.contains(position.line))
    }

    /// A place in words, for a message that points elsewhere: `line 3`, `line 3 of a.yaml` or `--set a`.
    pub fn describe(&self, place: &Span) -> String {
        let is_layered = matches!(self.inputs.get(1), Some((Input::File { .. }, _)));
        match self.inputs.get(place.input as usize) {
            Some((Input::Set { name, .. }, _)) => format!("--set {}", excerpt(name)),
            Some((Input::File { name, .. }, _)) if is_layered => {
                format!("line {} of {}", place.line, excerpt(name))
            }
            _ => format!("line {}", place.line),
        }
    }

    /// A path that is `written` at `position`, as the first file would write it.
    pub fn rebase(&self, position: Position, written: &str) -> String {
        let folder = self.inputs.get(position.input as usize).map_or("", |(it, _)| it.folder());
        if folder.is_empty() || Path::new(written).starts_with("~") {
            return written.to_owned();
        }
        let path = Path::new(folder).join(written.strip_prefix("./").unwrap_or(written));
        path.to_string_lossy().into_owned()
    }
}
