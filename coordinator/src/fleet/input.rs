//! The inputs of a fleet: its files in order, then each `--set` by name. A `Span` has the number of one.

use drover_proto::pb;

#[derive(Clone, Copy)]
pub enum Input<'a> {
    File { name: &'a str, text: &'a str, folder: &'a str },
    Set { name: &'a str, value: &'a str, folder: &'a str },
}

impl<'a> Input<'a> {
    pub fn all(source: &'a pb::FleetSource) -> impl Iterator<Item = Self> {
        let only = Self::File { name: &source.file_name, text: &source.text, folder: "" };
        let layers = source.layers.iter().map(|layer| Self::File {
            name: &layer.file_name,
            text: &layer.text,
            folder: &layer.folder,
        });
        let folder = &source.set_folder;
        let set = source.set.iter().map(|(name, value)| Self::Set { name, value, folder });
        source.layers.is_empty().then_some(only).into_iter().chain(layers).chain(set)
    }

    /// The input that a problem is about, unless it is about no one place.
    pub fn of(source: &'a pb::FleetSource, problem: &pb::Problem) -> Option<Self> {
        let input = Self::all(source).nth(problem.input as usize)?;
        (problem.line > 0 || matches!(input, Self::Set { .. })).then_some(input)
    }

    pub(super) fn text(self) -> &'a str {
        let (Self::File { text, .. } | Self::Set { value: text, .. }) = self;
        text
    }

    /// Where its relative paths begin, from the first file's folder.
    pub(super) fn folder(self) -> &'a str {
        let (Self::File { folder, .. } | Self::Set { folder, .. }) = self;
        folder
    }
}
