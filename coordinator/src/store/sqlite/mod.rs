//! The default store: one SQLite file.

pub mod damage;
pub mod database;
