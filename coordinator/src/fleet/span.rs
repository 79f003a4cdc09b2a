//! Where in a fleet file a value was written.

use std::ops::Deref;

use drover_proto::pb;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// Such as `groups.web.disk`, or `defaults.disk` when the group inherits it.
    pub path: String,
    /// Which file or `--set`, as `Input::all` counts them.
    pub input: u32,
    pub line: u32,
    /// Byte offsets into the file's text.
    pub start: u32,
    pub end: u32,
}

impl Span {
    /// An error or warning about this place; its reason is `InvalidConfiguration` until told otherwise.
    pub fn problem(&self, message: impl Into<String>) -> pb::Problem {
        pb::Problem {
            path: self.path.clone(),
            input: self.input,
            line: self.line,
            start: self.start,
            end: self.end,
            reason: pb::Reason::InvalidConfiguration.into(),
            message: message.into(),
            ..Default::default()
        }
    }
}

/// A value and where it was written, so that a later check can point at it.
#[derive(Clone, Debug)]
pub struct Spanned<T> {
    pub value: T,
    pub place: Span,
}

impl<T> Spanned<T> {
    /// A value that is not written in the file.
    pub fn nowhere(value: T) -> Self {
        Self { value, place: Span::default() }
    }

    /// Another value at the same place.
    pub fn with<U>(&self, value: U) -> Spanned<U> {
        Spanned { value, place: self.place.clone() }
    }
}

impl<T> Deref for Spanned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// Moving a value to another line does not change it.
impl<T: PartialEq> PartialEq for Spanned<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}
