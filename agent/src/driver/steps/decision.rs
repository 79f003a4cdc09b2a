//! What a step decides.

use super::Question;
use crate::driver::{Failure, Halt, Reason, Wait};
use crate::journal::Footprint;
use crate::pve::{Call, Config};
use crate::queue::Weight;

pub type Decision<T = Need> = Result<T, Undecided>;

#[derive(Debug)]
pub enum Undecided {
    /// Call again with this answered.
    Ask(Question),
    Halt(Halt),
}

impl From<Question> for Undecided {
    fn from(question: Question) -> Self {
        Self::Ask(question)
    }
}

impl From<Halt> for Undecided {
    fn from(halt: Halt) -> Self {
        Self::Halt(halt)
    }
}

pub enum Need {
    Done,
    /// `on_timeout` is reported if the wait outlasts `lock_timeout`. Without it, the coordinator ends the wait.
    Wait {
        kind: Wait,
        detail: String,
        on_timeout: Option<Failure>,
    },
    Run(Box<Action>),
}

impl Need {
    pub fn wait(detail: impl Into<String>) -> Self {
        Self::Wait { kind: Wait::Other, detail: detail.into(), on_timeout: None }
    }

    pub fn wait_or_fail(detail: impl Into<String>, on_timeout: Failure) -> Self {
        Self::Wait { kind: Wait::Other, detail: detail.into(), on_timeout: Some(on_timeout) }
    }

    pub fn wait_for_lock(what: String, hint: &str) -> Self {
        Self::wait_or_fail(format!("waiting: {what}"), Failure::new(Reason::Locked, what, hint))
    }
}

/// A command to run.
#[derive(Default)]
pub struct Action {
    pub call: Call,
    /// What it does, in words.
    pub detail: String,
    /// The storage in whose queue it waits.
    pub storage: Option<String>,
    pub weight: Weight,
    pub footprint: Footprint,
    /// How much it will copy, when that is known better than its log tells.
    pub total_bytes: u64,
    /// Tells apart the commands of a step that needs several.
    pub part: String,
    /// The text of an error that only shows there was nothing to do.
    pub harmless_error: Option<&'static str>,
}

impl Action {
    pub fn new(call: Call, detail: impl Into<String>, storage: Option<&str>) -> Self {
        Self { call, detail: detail.into(), storage: storage.map(str::to_owned), ..Self::default() }
    }

    /// A light command on an existing guest, queued on the storage of its boot disk.
    pub fn on(config: &Config, call: Call, detail: impl Into<String>) -> Self {
        Self::new(call, detail, config.boot_disk().as_ref().and_then(|disk| disk.storage()))
    }

    #[must_use]
    pub fn part(self, part: &str) -> Self {
        Self { part: part.to_owned(), ..self }
    }

    /// Names the storages on which it may make volumes.
    #[must_use]
    pub fn allocating(mut self, storages: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.footprint.storages = storages.into_iter().map(Into::into).collect();
        self
    }

    pub fn needed(self) -> Decision {
        Ok(Need::Run(Box::new(self)))
    }
}
