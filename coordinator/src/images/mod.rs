//! Disk images: telling what a file is from its content, fetching it, and keeping it unpacked.
//!
//! ```text
//! download or upload ─▶ ingest: hash ─▶ unpack ─▶ write sparse ─▶ check tables ─▶ store
//! the head of a file ─▶ probe:          unpack ─────────────────▶ read headers
//! ```

mod archive;
mod checksum;
mod checksum_list;
mod disk;
mod download;
mod error;
mod http;
mod ingest;
mod partial;
mod probe;
mod settings;
mod sniff;
mod store;
mod unpack;

pub use checksum::{Checksum, resolve_checksum, verify_local};
pub(crate) use http::cause;
pub use http::{Http, shown_url};
pub use probe::{Probe, probe_file, probe_file_with_sha512, probe_peek, probe_url};
pub use settings::Settings;
pub use store::{ImageStore, StoredImage};

pub type Result<T, E = drover_proto::pb::Failure> = std::result::Result<T, E>;
