//! An image's way from a fleet file to the nodes that import it. `crate::images` keeps the bytes.

mod bakes;
pub mod fetch;
pub mod lookup;
pub mod supply;
