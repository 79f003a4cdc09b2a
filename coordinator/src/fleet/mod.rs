//! From a fleet file to a typed spec.

mod place;
mod spec;

pub use place::{At, Place};
pub use spec::*;
