//! Looking after the installation. `init`, `backup` and `move_store` work on the folder, without an RPC.

pub mod backup;
pub mod cleanup;
pub mod doctor;
pub mod images;
pub mod init;
pub mod move_store;
pub mod nodes;
