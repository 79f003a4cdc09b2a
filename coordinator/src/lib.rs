//! drover's coordinator and command line.

pub mod cli;
pub mod fleet;
pub mod images;
mod pattern;
mod period;
pub mod plan;
pub mod server;
pub mod store;
mod vm_document;
