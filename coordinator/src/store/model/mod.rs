//! The kinds of record. Each is stored whole as JSON, so its field names are stored keys, and a field
//! added later needs a default.

pub mod clock;
pub mod expiry;
pub mod fleet;
pub mod guest;
pub mod hooks;
pub mod image;
pub mod node;
pub mod operator;
pub mod url_key;
