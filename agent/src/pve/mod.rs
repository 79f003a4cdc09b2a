//! The only code that knows Proxmox. State is read from its files, and its own commands change it.
//! `config_edit` has the two repairs for which there is no command.

pub mod call;
pub mod config;
pub(crate) mod config_edit;
pub mod configure;
pub mod disk_swap;
pub mod drift;
pub mod drive;
pub mod facts;
pub mod failures;
mod files;
pub mod firewall;
pub mod guest_agent;
pub(crate) mod ha_rules;
pub(crate) mod monitor;
mod node;
pub mod process;
pub mod props;
pub mod remote;
pub(crate) mod replication;
pub(crate) mod schema;
mod section_config;
mod slots;
pub mod stamps;
pub mod storage;
mod storage_access;
pub mod task;
#[cfg(test)]
mod tests;
pub mod volume_users;
pub mod volumes;

pub use self::call::effects;
// `swap` is a released name.
pub use self::disk_swap as swap;
pub use self::files::file_names;
pub use self::node::{Node, cluster, locks, plugins, runner, usage};

pub(crate) use self::cluster::{Holder, Listed, pool_of};
pub(crate) use self::configure::{Changes, Extras};
pub(crate) use self::drive::{Drive, Slots, file_name, is_among, same_volume, storage_of};
pub(crate) use self::failures::{Remedy, no_quorum};
pub(crate) use self::runner::{Output, Runner, Running};
pub(crate) use self::task::{Upid, Verdict};
pub(crate) use self::{
    call::Call, config::Config, effects::Effects, guest_agent::GuestAgent, process::ProcessId,
    props::Props, stamps::Stamps, storage::Storage, storage_access::StorageAccess,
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
