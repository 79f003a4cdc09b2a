//! drover's coordinator and command line.

pub mod cli;
pub mod fleet;
pub mod images;
pub mod plan;
pub mod server;
pub mod store;
