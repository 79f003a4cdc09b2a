//! What a command prints when it ends, and its exit code.

use serde_json::Value;

use super::render::json;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Exit {
    #[default]
    Done = 0,
    Failed = 1,
    Usage = 2,
    Changes = 3,
    Unreachable = 4,
    /// Consent is missing, the plan went stale, or the fleet is busy.
    Blocked = 5,
    Interrupted = 130,
}

impl Exit {
    pub fn failed_if(failed: bool) -> Self {
        if failed { Self::Failed } else { Self::Done }
    }
}

#[derive(Debug, Default)]
pub struct Reply {
    /// For stdout without `--json`.
    pub text: String,
    /// For stdout with `--json`. Null prints nothing.
    pub json: Value,
    /// For stderr, printed last: errors and the next step.
    pub note: String,
    pub exit: Exit,
}

impl Reply {
    pub fn new(text: impl Into<String>, json: Value) -> Self {
        Self { text: text.into(), json, ..Self::default() }
    }

    pub fn note(self, note: impl Into<String>) -> Self {
        Self { note: note.into(), ..self }
    }

    pub fn exit(self, exit: Exit) -> Self {
        Self { exit, ..self }
    }

    /// Adds fields to the JSON document.
    pub fn with_fields(self, fields: Value) -> Self {
        Self { json: json::merged(self.json, fields), ..self }
    }
}
