//! What cloud-init needs outside a VM's config: snippet files, and the password's hash.

mod password;
pub mod snippets;

pub use self::password::hash_password;
