//! Images made by the real tools, through the probes and the store.
#![cfg(test)]

mod bench;
mod downloads;
mod forms;
mod refusals;
mod server;
mod store;
