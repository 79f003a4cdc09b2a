//! What cloud-init needs outside a VM's config: snippet files, and the password's hash.

pub mod bake_report;
mod password;
pub mod snippets;

pub use self::password::hash_password;
