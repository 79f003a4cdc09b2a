//! drover's coordinator and command line.

pub mod fleet;
pub mod plan;
pub mod store;
