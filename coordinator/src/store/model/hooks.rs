//! The hooks that a VM has yet to run, and what became of its latest.

use drover_proto::pb::errand::{Kind, Power};
use drover_proto::{now_ms, pb};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::fleet::HookEvent;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HookState {
    /// The `after_` hooks that it owes. Each runs once the VM is in the state that its event names.
    pub after: Vec<HookCall>,
    /// One of `after` has failed or was cancelled. None runs until a command on the VM clears this.
    pub failure: Option<pb::Failure>,
    /// Why a `before_` hook has left the VM as it is, until the next command on it.
    pub refusal: Option<String>,
    /// Its `before_stop` hooks have passed, and the work that they were for has not ended.
    pub drained: bool,
    /// The last command on it was given `--allow skip-hooks`.
    pub skipped: bool,
    /// The latest few, oldest first.
    pub runs: Vec<pb::HookRun>,
}

impl HookState {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// One hook for one event. It is stored before it runs, and until it has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HookCall {
    pub event: HookEvent,
    pub hook: String,
    pub cause: Cause,
    pub id: String,
}

impl HookCall {
    pub fn new(vm: &str, event: HookEvent, hook: &str, cause: Cause) -> Self {
        let hash = Sha256::digest(format!("{vm} {event} {hook} {}", now_ms()));
        Self { event, hook: hook.to_owned(), cause, id: hex::encode(&hash[..16]) }
    }
}

/// The work that an event is part of. Hooks are told its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Create,
    Start,
    Stop,
    Restart,
    Replace,
    Move,
    Delete,
    Expire,
}

impl Cause {
    pub fn of(operation: &pb::Errand) -> Self {
        match operation.kind() {
            Kind::Build | Kind::Adopt => Self::Create,
            Kind::Replace | Kind::Revert => Self::Replace,
            _ if operation.power() == Power::Off => Self::Stop,
            _ if operation.moving().is_some() => Self::Move,
            _ if operation.may_restart => Self::Restart,
            _ => Self::Start,
        }
    }
}
