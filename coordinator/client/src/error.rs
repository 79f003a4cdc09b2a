//! Why a call failed.

use std::path::PathBuf;

use drover_proto::pb;
use drover_proto::pb::apply_reply::Outcome;
use tonic::{Code, Status};

use crate::{Consent, Consents};

/// The result of every call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The config file cannot be read or parsed.
    #[error("{0}")]
    Config(String),
    /// The config file at this path cannot take a renewed certificate.
    #[error("{} is read-only, so a new certificate could not be saved", .0.display())]
    ReadOnlyConfig(PathBuf),
    /// The certificate in this config file expired at this time, in Unix milliseconds.
    #[error("the certificate in {} has expired", .0.display())]
    CertificateExpired(PathBuf, i64),
    /// The coordinator ended the TLS session with this alert.
    #[error("the coordinator refused this certificate: {0}")]
    CertificateRefused(String),
    /// The coordinator's release cannot work with this one.
    #[error("{0}")]
    VersionMismatch(String),
    /// No coordinator could be reached.
    #[error("{0}")]
    Connect(String),
    /// The connection broke. The call may have taken effect.
    #[error("lost the coordinator: {0}")]
    Disconnected(String),
    /// The coordinator is stopping, or is no longer the leader.
    #[error("{0}")]
    Unavailable(String),
    /// The watch of this target could not reconnect in time. The work goes on.
    #[error("the coordinator has been unreachable for {}s", .1.as_secs())]
    ReconnectTimeout(String, std::time::Duration),
    /// There is no such fleet, VM, node or operator.
    #[error("{0}")]
    NotFound(String),
    /// The request is wrong, and the message says what would work.
    #[error("{0}")]
    InvalidArgument(String),
    /// The certificate's role or fleets do not allow the call.
    #[error("{0}")]
    PermissionDenied(String),
    /// The coordinator's release lacks the call.
    #[error("the coordinator's release does not support this")]
    Unsupported,
    /// The reply lacks a part, or has an outcome that this release does not know.
    #[error("the coordinator's answer is not understood")]
    UnknownReply,
    /// The fleet file was refused.
    #[error("the fleet file was refused: {}", errors.first().map_or("", |it| &it.message))]
    FleetRefused {
        /// Each with its place in the file.
        errors: Vec<pb::Problem>,
        /// Found along with the errors.
        warnings: Vec<pb::Problem>,
    },
    /// An operation was refused, for these reasons.
    #[error("the operation was refused: {}", .0.first().map_or("", |it| &it.message))]
    OperationRefused(Vec<pb::Failure>),
    /// The plan is no longer what the coordinator would do. Plan again.
    #[error("what was shown is out of date; nothing was changed")]
    Stale,
    /// The actions need these consents, and not all were given.
    #[error("this needs consent to {}; nothing was changed", Consent::names(.0).join(", "))]
    ConsentMissing(Consents),
    /// An earlier command on this target is still running. An apply also learns whose it is.
    #[error("{0} is busy; nothing was changed")]
    Busy(String, Option<pb::Holder>),
    /// A local image could not be read for its upload.
    #[error("cannot read {}: {}; nothing was changed", .0.display(), .1)]
    ImageUnreadable(PathBuf, std::io::Error),
    /// An image was pruned twice between its upload and the apply.
    #[error("the coordinator still lacks an image that was just sent; nothing was changed")]
    ImageMissing,
    /// Anything else.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// For a command without a fleet file.
    pub(crate) fn not_applied(
        outcome: Outcome,
        actions: &[pb::Action],
        refusals: Vec<pb::Failure>,
    ) -> Self {
        match outcome {
            Outcome::Stale => Self::Stale,
            Outcome::Refused => Self::OperationRefused(refusals),
            Outcome::NeedsConsent => Self::ConsentMissing(Consent::needed_by(actions)),
            _ => Self::UnknownReply,
        }
    }

    /// Whether connecting again may help.
    pub fn is_unreachable(&self) -> bool {
        use Error::{Connect, Disconnected, ReconnectTimeout, Unavailable};
        matches!(self, Connect(_) | Disconnected(_) | Unavailable(_) | ReconnectTimeout(..))
    }

    pub(crate) fn other(error: anyhow::Error) -> Self {
        error.downcast::<Status>().map_or_else(|it| Self::Failed(format!("{it:#}")), Self::from)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        // A status that the coordinator sent has no cause; one made by the transport does.
        let first = std::error::Error::source(&status);
        let cause = std::iter::successors(first, |cause| cause.source()).last();
        let message = status.message().to_owned();
        match (status.code(), cause.map(ToString::to_string)) {
            // TLS 1.3 rejects a client only after the handshake, and h2 passes the alert on as text.
            (_, Some(cause)) if cause.contains("fatal alert") => Self::CertificateRefused(cause),
            (_, Some(cause)) => Self::Disconnected(cause),
            (Code::Unavailable, _) => Self::Unavailable(message),
            (Code::NotFound, _) => Self::NotFound(message),
            (Code::InvalidArgument, _) => Self::InvalidArgument(message),
            (Code::PermissionDenied | Code::Unauthenticated, _) => Self::PermissionDenied(message),
            (Code::Unimplemented, _) => Self::Unsupported,
            _ => Self::Failed(message),
        }
    }
}
