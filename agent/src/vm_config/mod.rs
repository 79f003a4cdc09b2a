//! What drover expects in a VM's config: its marker, and its settings.

mod expected;
mod marker;

pub use self::expected::{ExpectedConfig, process_key};
pub use self::marker::{MAX_DESCRIPTION, Marker};
