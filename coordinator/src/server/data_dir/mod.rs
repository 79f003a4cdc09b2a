//! The coordinator's folder: its files, its settings, and opening the store that they name.

mod files;
pub mod hook_settings;
pub mod settings;
pub mod stores;

pub use files::*;
pub use settings::{Settings, with_setting};
pub use stores::Location;
