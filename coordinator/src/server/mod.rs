//! `drover serve`: the one writer of the store, between operators and agents.
//!
//! A command arrives in `rpc`, passes `auth`, and becomes changed records in `operations`. `reconcile`
//! turns the records into assignments and takes in the agents' reports, and `status` shows the result.
//! `hooks` and `expiry` are work that the coordinator does itself.

mod admin;
mod agents;
mod auth;
mod data_dir;
mod expiry;
mod hooks;
mod images;
mod monitor;
mod operations;
mod pki;
mod prelude;
mod process;
mod reconcile;
mod rpc;
mod serve;
mod standby;
mod state;
mod status;
mod target;
mod timeline;

pub use admin::backup;
pub use admin::init::{InitOptions, Initialised, init, owner_credentials};
pub use admin::move_store::{Moved, move_store};
pub use data_dir::stores::{Location, open_store};
pub use serve::serve;
pub use standby::setup::{export_standby, join_standby};
