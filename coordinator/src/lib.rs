//! drover's coordinator and command line.

pub mod cli;
pub mod fleet;
pub mod images;
mod pattern;
pub mod plan;
pub mod server;
pub mod store;
