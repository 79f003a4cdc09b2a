//! The coordinator's folder: its files, its settings, and opening the store that they name.

pub mod files;
pub mod settings;
pub mod stores;
