//! How a command fails: the `reason`, exit code, message and hint for each error.

use drover_client::{Consent, Consents, Error as ClientError};
use drover_proto::pb::{FleetSource, Problem};
use serde_json::{Value, json};

use super::render::text::{shell_quoted, timestamp};
use super::render::vms::reattach_hint;
use super::render::{self, json};
use super::reply::{Exit, Reply};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The stable name that scripts match on, and the exit code that goes with it.
#[derive(Clone, Copy)]
pub struct Reason(pub &'static str, pub Exit);

impl Reason {
    pub const FAILED: Self = Self("Failed", Exit::Failed);
    pub const IMAGE_UNAVAILABLE: Self = Self("ImageUnavailable", Exit::Failed);
    pub const PERMISSION_DENIED: Self = Self("PermissionDenied", Exit::Failed);
    pub const VERSION_MISMATCH: Self = Self("VersionMismatch", Exit::Failed);
    pub const USAGE: Self = Self("Usage", Exit::Usage);
    pub const FLEET_EXISTS: Self = Self("FleetExists", Exit::Usage);
    pub const NO_CONFIG: Self = Self("NoConfig", Exit::Usage);
    pub const NOT_FOUND: Self = Self("NotFound", Exit::Usage);
    pub const NOT_SUPPORTED: Self = Self("NotSupported", Exit::Usage);
    pub const UNREACHABLE: Self = Self("Unreachable", Exit::Unreachable);
    pub const BUSY: Self = Self("Busy", Exit::Blocked);
    pub const CONSENT_MISSING: Self = Self("ConsentMissing", Exit::Blocked);
    pub const STALE: Self = Self("Stale", Exit::Blocked);
    pub const INTERRUPTED: Self = Self("Interrupted", Exit::Interrupted);
}

#[derive(Debug)]
pub struct Error {
    pub exit: Exit,
    /// The cause alone, without hint. Empty for a list of refusals.
    pub message: String,
    /// For stderr.
    text: String,
    json: Box<Value>,
}

impl Error {
    pub fn new(Reason(name, exit): Reason, message: impl ToString, hint: impl AsRef<str>) -> Self {
        let (message, hint) = (message.to_string(), hint.as_ref());
        let json = json!({"errors": [json::error(name, &message, hint)]}).into();
        Self { exit, text: render::text::error(&message, hint), json, message }
    }

    pub fn failed(message: impl ToString) -> Self {
        Self::new(Reason::FAILED, message, "")
    }

    pub fn usage(message: impl ToString, hint: impl AsRef<str>) -> Self {
        Self::new(Reason::USAGE, message, hint)
    }

    pub fn unwritable(path: &std::path::Path, why: impl std::fmt::Display, hint: &str) -> Self {
        let path = shell_quoted(path);
        Self::usage(format!("cannot write {path}: {why}; nothing was changed"), hint)
    }

    /// clap gives its message and its hint only as one text.
    pub fn from_parser(error: &clap::Error) -> Self {
        let text = error.to_string();
        let (message, hint) = text.split_once("\n\n").unwrap_or((&text, ""));
        Self::usage(message.strip_prefix("error: ").unwrap_or(message), hint.trim()).with_text(text)
    }

    /// A fleet file was refused.
    pub fn refused(source: &FleetSource, errors: &[Problem], warnings: &[Problem]) -> Self {
        let json = json!({"errors": json::problems(source, errors), "warnings": json::problems(source, warnings)});
        let text = render::diagnostics::refusal(source, errors, warnings);
        Self { exit: Exit::Usage, message: String::new(), text, json: json.into() }
    }

    /// For the error of a call that sent `source`, so that a refusal quotes its lines.
    pub fn in_file(source: &FleetSource, error: ClientError) -> Self {
        let ClientError::FleetRefused { errors, warnings } = error else { return error.into() };
        Self::refused(source, &errors, &warnings)
    }

    pub fn consent_missing(missing: Consents, needs_yes: bool) -> Self {
        let yes = if needs_yes { "--yes " } else { "" };
        let hint = format!("add {yes}--allow {}", Consent::names(&missing).join(","));
        Self::new(Reason::CONSENT_MISSING, ClientError::ConsentMissing(missing), hint)
    }

    /// Keeps the JSON, and replaces the text for people.
    pub fn with_text(self, text: String) -> Self {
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

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        use ClientError as E;
        let mut message = error.to_string();
        let (reason, hint) = match &error {
            E::FleetRefused { .. } => return Self::in_file(&FleetSource::default(), error),
            E::ConsentMissing(needs) => return Self::consent_missing(needs.clone(), false),
            E::OperationRefused(refusals) => {
                let json = json!({"errors": json::failures(refusals)}).into();
                let text = render::failures::refusals(refusals);
                return Self { json, text, ..Self::failed("") };
            }
            E::Config(_) => (Reason::NO_CONFIG, GET_A_CONFIG),
            E::ReadOnlyConfig(_) => (Reason::USAGE, "run this on a writable copy"),
            E::CertificateExpired(path, ms) => {
                message =
                    format!("the certificate in {} expired at {}", path.display(), timestamp(*ms));
                (Reason::PERMISSION_DENIED, GET_A_CERTIFICATE)
            }
            E::CertificateRefused(_) => (Reason::PERMISSION_DENIED, USE_ANOTHER_CONFIG),
            E::PermissionDenied(_) => (Reason::PERMISSION_DENIED, ""),
            E::VersionMismatch(_) => (Reason::VERSION_MISMATCH, UPGRADE_IN_ORDER),
            E::Unsupported | E::UnknownReply => (Reason::FAILED, USE_ONE_RELEASE),
            E::Connect(_) => (Reason::UNREACHABLE, "check that `drover serve` runs there"),
            E::Disconnected(_) => (Reason::UNREACHABLE, CHECK_STATUS),
            E::Unavailable(_) => (Reason::UNREACHABLE, ""),
            E::ReconnectTimeout(target, _) => (Reason::UNREACHABLE, &*reattach_hint(target)),
            E::NotFound(_) => (Reason::NOT_FOUND, ""),
            E::InvalidArgument(_) => (Reason::USAGE, ""),
            E::Stale => (Reason::STALE, "run the command again to see what it would do now"),
            E::Busy(target, holder) => {
                let mut hint = format!("`drover watch {target}` waits for that work");
                if let Some(holder) = holder {
                    message = render::plan::holder(target, holder) + "; nothing was changed";
                    hint += &format!("; `drover cancel {target}` ends it");
                }
                return Self::new(Reason::BUSY, message, hint);
            }
            E::ImageUnreadable(..) => (Reason::IMAGE_UNAVAILABLE, ""),
            E::ImageMissing => (Reason::IMAGE_UNAVAILABLE, "run the command again"),
            E::Failed(_) => (Reason::FAILED, ""),
        };
        Self::new(reason, message, hint)
    }
}

const GET_A_CONFIG: &str = "`drover init` and `drover operator add` write this file; \
    copy it here, or name it with --config or DROVER_CONFIG";
const GET_A_CERTIFICATE: &str = "another operator can issue one with `drover operator add NAME --replace`; \
    or, as root on the coordinator's machine, run `drover operator rescue`";
const USE_ANOTHER_CONFIG: &str =
    "use a config file of this coordinator; `drover operator add` and `operator rescue` make one";
const UPGRADE_IN_ORDER: &str = "upgrade the coordinator first, then agents and commands";
const USE_ONE_RELEASE: &str = "use the same release of drover here and on the coordinator";
const CHECK_STATUS: &str = "once it is back, `drover status` shows what work it accepted";

#[cfg(test)]
mod tests {
    use drover_proto::pb;
    use tonic::{Code, Status};

    use super::*;

    fn reason_and_exit(error: impl Into<ClientError>) -> (Value, u8) {
        let mut error = Error::from(error.into());
        (error.json["errors"][0]["reason"].take(), error.exit as u8)
    }

    #[test]
    fn each_status_has_its_reason_and_exit_code() {
        for (code, reason, exit) in [
            (Code::NotFound, "NotFound", 2),
            (Code::InvalidArgument, "Usage", 2),
            (Code::PermissionDenied, "PermissionDenied", 1),
            (Code::Unauthenticated, "PermissionDenied", 1),
            (Code::Internal, "Failed", 1),
            (Code::Unimplemented, "Failed", 1),
            (Code::Unavailable, "Unreachable", 4),
        ] {
            assert_eq!(reason_and_exit(Status::new(code, "no")), (reason.into(), exit), "{code:?}");
        }
    }

    #[test]
    fn each_error_of_the_client_has_its_reason_and_exit_code() {
        let text = String::new;
        let locked = pb::Failure::new(pb::Reason::Locked, "", "");
        for (error, reason, exit) in [
            (ClientError::Config(text()), "NoConfig", 2),
            (ClientError::ReadOnlyConfig("a".into()), "Usage", 2),
            (ClientError::CertificateExpired("a".into(), 0), "PermissionDenied", 1),
            (ClientError::CertificateRefused(text()), "PermissionDenied", 1),
            (ClientError::VersionMismatch(text()), "VersionMismatch", 1),
            (ClientError::Connect(text()), "Unreachable", 4),
            (ClientError::ReconnectTimeout(text(), Default::default()), "Unreachable", 4),
            (ClientError::UnknownReply, "Failed", 1),
            (ClientError::OperationRefused(vec![locked]), "Locked", 1),
            (ClientError::Stale, "Stale", 5),
            (ClientError::ConsentMissing(Consents::new()), "ConsentMissing", 5),
            (ClientError::Busy(text(), None), "Busy", 5),
            (ClientError::Busy(text(), Some(Default::default())), "Busy", 5),
            (ClientError::ImageMissing, "ImageUnavailable", 1),
        ] {
            assert_eq!(reason_and_exit(error), (reason.into(), exit));
        }
    }

    #[test]
    fn a_broken_connection_is_unreachable_whatever_its_code() {
        let broken = std::io::Error::from(std::io::ErrorKind::BrokenPipe);
        assert_eq!(reason_and_exit(Status::from_error(broken.into())), ("Unreachable".into(), 4));
    }
}
