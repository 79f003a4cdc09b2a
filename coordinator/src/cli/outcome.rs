//! How a command ends.

use std::process::ExitCode;

use drover_proto::pb;
use serde_json::{Value, json};
use tonic::Code;

use super::{json, render};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Exit {
    #[default]
    Done = 0,
    Failed = 1,
    Usage = 2,
    Changes = 3,
    Unreachable = 4,
    /// Consent is missing, the plan went stale, or the fleet is busy.
    Held = 5,
    Interrupted = 130,
}

impl Exit {
    pub fn failed_if(failed: bool) -> Self {
        if failed { Self::Failed } else { Self::Done }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

pub type Outcome = Result<Reply, Error>;

#[derive(Default)]
pub struct Reply {
    /// For stdout without `--json`.
    pub text: String,
    /// For stdout with `--json`. Null prints nothing.
    pub json: Value,
    /// For stderr, last: the next move.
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
}

#[derive(Debug)]
pub struct Error {
    pub exit: Exit,
    text: String,
    json: Box<Value>,
}

impl Error {
    /// `reason` is the stable name that scripts match on.
    pub fn new(exit: Exit, reason: &str, message: impl AsRef<str>, hint: impl AsRef<str>) -> Self {
        let (message, hint) = (message.as_ref(), hint.as_ref());
        let json = json!({"errors": [json::error(reason, message, hint)]});
        Self { exit, text: render::error(message, hint), json: json.into() }
    }

    pub fn failed(message: impl AsRef<str>) -> Self {
        Self::new(Exit::Failed, "Failed", message, "")
    }

    pub fn unreachable(message: impl AsRef<str>, hint: impl AsRef<str>) -> Self {
        Self::new(Exit::Unreachable, "Unreachable", message, hint)
    }

    pub fn unknown_answer() -> Self {
        let hint = "use the same release of drover here and on the coordinator";
        Self::new(Exit::Failed, "Failed", "the coordinator's answer is not understood", hint)
    }

    pub fn from_parser(error: &clap::Error) -> Self {
        let text = error.to_string();
        let (message, hint) = text.split_once("\n\n").unwrap_or((&text, ""));
        let message = message.strip_prefix("error: ").unwrap_or(message);
        Self::new(Exit::Usage, "Usage", message, hint.trim()).worded(text)
    }

    /// A fleet file was refused.
    pub fn refused(
        source: &pb::FleetSource,
        errors: &[pb::Problem],
        warnings: &[pb::Problem],
    ) -> Self {
        let json = json!({"errors": json::problems(errors), "warnings": json::problems(warnings)});
        let text = render::problems::refusal(source, errors, warnings);
        Self { exit: Exit::Usage, text, json: json.into() }
    }

    /// A command on existing VMs was refused.
    pub fn refusals(refusals: &[pb::Failure]) -> Self {
        let errors: Vec<Value> = refusals
            .iter()
            .map(|it| json::error(&it.reason().to_string(), &it.message, &it.hint))
            .collect();
        let text = render::trouble::refusals(refusals);
        Self { exit: Exit::Failed, text, json: json!({"errors": errors}).into() }
    }

    /// Keeps the JSON and gives people other words.
    pub fn worded(self, text: String) -> Self {
        Self { text, ..self }
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        Self { text: String::new(), json: *error.json, note: error.text, exit: error.exit }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::failed(format!("{error:#}"))
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        // A status that the coordinator sent has no cause; one made by the transport does.
        let first = std::error::Error::source(&status);
        let cause = std::iter::successors(first, |cause| cause.source()).last();
        let message = status.message();
        match (status.code(), cause.map(ToString::to_string)) {
            // TLS 1.3 tells a client of its rejection only after the handshake.
            (_, Some(cause)) if cause.contains("fatal alert") => Self::new(
                Exit::Failed,
                "PermissionDenied",
                format!("the coordinator refused this certificate: {cause}"),
                "use a config file of this coordinator; `drover operator add` and `operator rescue` make one",
            ),
            (_, Some(cause)) => Self::unreachable(
                format!("lost the coordinator: {cause}"),
                "once it is back, `drover status` shows what it had taken on",
            ),
            (Code::Unavailable, _) => Self::unreachable(message, ""),
            (Code::NotFound, _) => Self::new(Exit::Usage, "NotFound", message, ""),
            (Code::InvalidArgument, _) => Self::new(Exit::Usage, "Usage", message, ""),
            (Code::PermissionDenied | Code::Unauthenticated, _) => {
                Self::new(Exit::Failed, "PermissionDenied", message, "")
            }
            (Code::Unimplemented, _) => Self::unknown_answer(),
            _ => Self::failed(message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_status_has_its_exit_code() {
        for (code, exit) in [
            (Code::NotFound, Exit::Usage),
            (Code::InvalidArgument, Exit::Usage),
            (Code::PermissionDenied, Exit::Failed),
            (Code::Unauthenticated, Exit::Failed),
            (Code::Internal, Exit::Failed),
            (Code::Unavailable, Exit::Unreachable),
        ] {
            assert_eq!(Error::from(tonic::Status::new(code, "no")).exit, exit, "{code:?}");
        }
    }

    #[test]
    fn a_broken_connection_is_unreachable_whatever_its_code() {
        let broken = std::io::Error::from(std::io::ErrorKind::BrokenPipe);
        assert_eq!(Error::from(tonic::Status::from_error(broken.into())).exit, Exit::Unreachable);
    }
}
