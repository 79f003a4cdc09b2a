//! The parts of Proxmox VE that its commands share.

pub mod allocate;
pub mod args;
pub mod cfs;
pub mod config;
pub mod copier;
pub mod copy;
pub mod formats;
pub mod ha;
pub mod image;
pub mod lock;
pub mod mapping;
pub mod mirror;
pub mod options;
pub mod pools;
pub mod props;
pub mod rrd;
pub mod schema;
pub mod sections;
pub mod storage;
pub mod task;
pub mod volume;
