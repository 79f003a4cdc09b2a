//! Why work on a revision stops early.

use drover_proto::pb::{Failure, Reason};

use crate::pve::failures::{INVALID_HINT, STORAGE_HINT};

pub type Result<T = (), E = Halt> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Halt {
    Failed(Failure),
    /// Worth another try, after a pause.
    Retryable(Failure),
    /// There is a newer order, or none.
    Superseded,
    /// The guest is on another node, or gone; observing it says which.
    Lost,
}

impl Halt {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Failed(Failure::new(Reason::InvalidConfiguration, message, INVALID_HINT))
    }

    pub fn storage_unavailable(message: String) -> Self {
        Self::Retryable(Failure::new(Reason::StorageUnavailable, message, STORAGE_HINT))
    }
}

impl From<std::io::Error> for Halt {
    fn from(error: std::io::Error) -> Self {
        Self::Retryable(agent_error(&error))
    }
}

/// The hint names the node and the guest, and so is added when the failure ends the revision.
pub fn agent_error(error: &std::io::Error) -> Failure {
    Failure::new(Reason::AgentError, error.to_string(), "")
}

pub fn fail<T, E: From<Halt>>(reason: Reason, message: &str, hint: &str) -> Result<T, E> {
    Err(Halt::Failed(Failure::new(reason, message, hint)).into())
}

/// Fails only once the retries are used up.
pub fn retry<T, E: From<Halt>>(reason: Reason, message: &str, hint: &str) -> Result<T, E> {
    Err(Halt::Retryable(Failure::new(reason, message, hint)).into())
}

pub fn invalid<T, E: From<Halt>>(message: &str) -> Result<T, E> {
    Err(Halt::invalid(message).into())
}
