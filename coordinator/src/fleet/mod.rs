//! From a fleet file to a typed spec.
//!
//! `load` runs on the operator's machine and gathers the file and all it refers to. `parse` is pure:
//! text becomes a `tree`, each of `defaults`, the groups and their overrides becomes a `layer`, and
//! the layers are folded into groups. Every step notes its errors in the `reader` and goes on.

pub mod cloud_init;
mod cloud_init_layer;
mod group;
mod hardware;
mod images;
mod keys;
mod layer;
pub mod limits;
mod load;
mod networks;
mod parse;
mod place;
mod reader;
mod relations;
mod schema;
mod secrets;
mod spec;
mod ssh_keys;
mod syntax;
mod text;
mod tree;
mod values;
mod vm_spec;

pub use load::{load, local_path};
pub use parse::{Parsed, parse};
pub use place::{At, Place};
pub use schema::schema;
pub use spec::*;
pub(crate) use text::has_credentials;
