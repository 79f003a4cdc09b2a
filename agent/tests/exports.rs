//! Every path that `drover_proto` and `drover_agent` have released. This file stops compiling when one is lost.

#![allow(unused_imports)]

use std::any::TypeId;

use drover_agent::images::{FetchError as _, ImageCache as _, peek as _, push as _};
use drover_agent::journal::{
    CallRecord as _, Entry as _, Footprint as _, Journal as _, Line as _, OpenStep as _,
    Target as _,
};
use drover_agent::pve::borrowers::Borrowers as _;
use drover_agent::pve::call::{
    Call as _, CloneOptions as _, IMPORTED_DISK as _, LOCALE as _, TAG as _,
};
use drover_agent::pve::cluster::{Holder as _, Listed as _, Member as _, Members as _};
use drover_agent::pve::config::{
    Config as _, LEDGER_PREFIX as _, Values as _, decode as _, mac_of as _,
};
use drover_agent::pve::configure::{Changes as _, Extras as _, changes as _};
use drover_agent::pve::drift::{
    differences as _, is_read_at_boot as _, replugs_nic as _, too_small as _, too_small_in as _,
};
use drover_agent::pve::drive::{
    BUSES as _, DataSlot as _, Drive as _, Slots as _, file_name as _, owner as _,
    same_volume as _, storage_of as _,
};
use drover_agent::pve::effects::Effects as _;
use drover_agent::pve::facts::{clone_obstacles as _, describe as _};
use drover_agent::pve::failures::{
    Remedy as _, STORAGE_HINT as _, VMID_HINT as _, classify as _, is_lock_timeout as _,
    no_quorum as _,
};
use drover_agent::pve::guest_agent::GuestAgent as _;
use drover_agent::pve::locks::Flock as _;
use drover_agent::pve::plugins::Plugins as _;
use drover_agent::pve::process::{ProcessId as _, Stat as _, all as _, arguments as _, stat as _};
use drover_agent::pve::props::{Props as _, is_true as _};
use drover_agent::pve::remote::{is_safe_to_name as _, volumes as _};
use drover_agent::pve::runner::{Output as _, Runner as _, Running as _, read_tail as _};
use drover_agent::pve::stamps::{Listings as _, Stamps as _, by_name as _, of_files as _};
use drover_agent::pve::storage::{Abilities as _, IMAGE_CONTENT as _, Storage as _, parse as _};
use drover_agent::pve::swap::{
    boot_key as _, disks as _, disks_in as _, is_old as _, is_old_by_name as _, prepare as _,
    still_to_set as _, unused as _, vacated as _,
};
use drover_agent::pve::task::{LogReader as _, Upid as _, Verdict as _};
use drover_agent::pve::usage::{FileSystem as _, Space as _, Usage as _, parse_status as _};
use drover_agent::pve::volumes::Census as _;
use drover_agent::pve::{Node as _, file_names as _};
use drover_agent::{Join as _, Paths as _, Step as _, join as _, run as _};
use drover_proto::commented::faults as _;
use drover_proto::files::{
    create_private_dir as _, read_settings as _, read_text as _, write_private as _,
};
use drover_proto::logging::{Guest as _, init as _};
use drover_proto::manual::write_if_asked as _;
use drover_proto::options::{Class as _, PLAIN as _, classify as _, is_new_disk as _};
use drover_proto::renewal::{Checked as _, is_renewable as _, renew as _};
use drover_proto::service::{Watchdog as _, ready as _, status as _, take_environment as _};
use drover_proto::sparse::{
    CHUNK as _, Chunks as _, Summary as _, Writer as _, free_bytes as _, is_full as _,
};
use drover_proto::units::{AGENT as _, COORDINATOR as _, enable as _, is_installed as _};
use drover_proto::web_url::{
    WebUrl as _, hide_credentials as _, read_without_credentials as _, without_credentials as _,
};
use drover_proto::{
    BACKDATED_MS as _, BadName as _, BadSize as _, BadVmid as _, Certificate as _,
    ClusterName as _, Credentials as _, FleetName as _, GroupName as _, Identity as _,
    ImageKey as _, MAX_MESSAGE_BYTES as _, NewKey as _, NodeId as _, NodeName as _,
    SERVER_NAME as _, SecretFiles as _, Size as _, StorageId as _, Uid as _, Version as _,
    VmName as _, Vmid as _, VmidRange as _, WebUrl as _, is_near_its_end as _,
    is_snapshot_file as _, new_key_pair as _, now_ms as _, unix_ms as _,
};

#[test]
fn a_former_name_is_the_same_type() {
    use drover_agent::pve::{borrowers::Borrowers, volume_users::VolumeUsers};
    assert_eq!(TypeId::of::<Borrowers>(), TypeId::of::<VolumeUsers>());
}
