//! From a fleet file to a typed spec.
//!
//! `load` runs on the operator's machine and gathers the files and all they refer to. `parse` is pure:
//! `yaml` turns each text into a tree, `compose` makes one tree of them, `sections` reads `defaults`,
//! each group and each override as a layer, and the layers are merged into one `VmSpec` per VM. Every
//! step notes its errors in the `Reader` and goes on.

pub mod bake;
pub mod firewall;
mod input;
mod known_keys;
pub mod limits;
mod load;
mod parse;
mod placeholders;
mod redaction;
mod schema;
mod span;
mod spec;
mod text;
mod written_secrets;

/// The user data and vendor data that each VM gets.
pub mod cloud_init {
    mod archive;
    mod config;
    mod conflicts;
    mod documents;
    mod inspect;
    mod jinja;
    mod mime;
    mod part;
    mod render;
    mod split;
    mod template;
    mod variables;
    mod vendor;
    mod windows;
    mod yaml;

    pub(super) use documents::check;
    pub(crate) use documents::documents_for;
    pub use documents::{Documents, documents};
    pub(super) use split::readable;
    pub(crate) use split::{is_plain, needs_windows};
    pub use variables::Context;
    pub(super) use variables::Scope;
}

/// From several files and `--set` to one tree.
mod compose {
    pub mod documents;
    pub mod expand;
    pub mod merge;
    pub mod params;
}

/// From YAML nodes to checked values.
mod read {
    pub mod gzip;
    mod layered;
    mod reader;
    pub mod references;
    pub mod resolver;
    mod source_map;
    pub mod values;

    pub use layered::Layered;
    pub use reader::{Field, Fields, Reader};
    pub use source_map::SourceMap;
}

/// The parts of a fleet file, and how they combine.
mod sections {
    mod availability;
    pub mod bakes;
    pub mod cloud_init;
    pub mod cross_checks;
    mod firewall;
    pub mod group;
    mod hardware;
    pub mod images;
    pub mod layers;
    pub mod networks;
    pub mod operating;
    mod options;
    mod plain_settings;
    mod ssh_keys;
    mod tuning;
    mod vm_spec;
}

/// From text to a tree that knows where each value stood.
mod yaml {
    pub mod document;
    pub mod secret_lines;
    pub mod tree;
}

pub use input::Input;
pub use load::{Definition, load, load_text, local_path};
pub(crate) use load::{folder_of, path_between};
pub(crate) use parse::parse_reaching;
pub use parse::{Parsed, parse};
pub use redaction::Redactions;
pub use schema::schema;
// `Place` and `At` are released names.
pub use span::{Span, Span as Place, Spanned, Spanned as At};
pub use spec::*;
pub(crate) use text::has_credentials;
pub use written_secrets::written_secrets;
