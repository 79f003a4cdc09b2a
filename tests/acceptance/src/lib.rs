//! What the acceptance suite shares with the benchmark on a node.

pub mod config;
pub mod drover;
pub mod proxmox;
pub mod samples;
pub mod tally;
