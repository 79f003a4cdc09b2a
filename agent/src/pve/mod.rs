//! The only code that knows Proxmox. State is read from its files; only its own commands change it.

pub mod call;
pub mod config;
pub mod configure;
pub mod drift;
pub mod drive;
pub mod facts;
pub mod failures;
mod files;
pub mod guest_agent;
mod node;
pub mod process;
pub mod props;
pub mod remote;
mod slots;
pub mod stamps;
pub mod storage;
mod storage_access;
pub mod swap;
pub mod task;
#[cfg(test)]
mod tests;
pub mod volume_users;
pub mod volumes;

pub use self::call::effects;
pub use self::files::file_names;
pub use self::node::{Node, cluster, locks, plugins, runner, usage};
pub(crate) use self::{
    call::Call, cluster::Holder, config::Config, drive::Drive, process::ProcessId, props::Props,
    runner::Runner, stamps::Stamps, storage::Storage, storage_access::StorageAccess, task::Upid,
};

/// The former name of `volume_users`.
pub mod borrowers {
    pub use super::volume_users::VolumeUsers as Borrowers;
}

#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
