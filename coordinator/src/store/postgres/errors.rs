//! Describes a session's errors, and tells which may pass.

/// The driver keeps what matters in the error's causes.
pub fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(said), _) => said.message().to_owned(),
        (None, Some(cause)) => cause.to_string(),
        (None, None) => error.to_string(),
    }
}

/// Whether the database is down or busy, so waiting may help.
pub fn is_transient(error: &anyhow::Error) -> bool {
    let Some(error) = error.downcast_ref::<tokio_postgres::Error>() else {
        return error.is::<TimedOut>();
    };
    if let Some(code) = error.code() {
        // Connection, resources, and an operator's intervention such as a restart.
        return ["08", "53", "57"].iter().any(|class| code.code().starts_with(class));
    }
    let cause = std::error::Error::source(error).and_then(|it| it.downcast_ref::<std::io::Error>());
    // TLS reports a bad certificate as invalid data.
    error.is_closed() || cause.is_some_and(|it| it.kind() != std::io::ErrorKind::InvalidData)
}

#[derive(Debug, thiserror::Error)]
#[error("the database did not answer in time")]
pub struct TimedOut;
