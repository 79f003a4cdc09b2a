//! The store in PostgreSQL, which several coordinators can share.

mod election;
mod errors;
mod session;
mod tables;
mod tls;
mod url;

pub use election::{Candidate, RosterEntry};
pub use errors::is_transient;
pub use session::Postgres;
pub use tables::Contents;
pub use url::PostgresUrl;
