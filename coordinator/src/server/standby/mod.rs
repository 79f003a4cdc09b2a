//! Several coordinators on one PostgreSQL store, of which one leads.

pub mod election;
pub mod setup;
