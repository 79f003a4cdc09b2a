//! Every path that the crate has released. This file stops compiling when one is lost.

#![allow(unused_imports)]

use std::any::TypeId;

use drover::cli::main as _;
use drover::fleet::cloud_init::{Context as _, Documents as _, documents as _};
use drover::fleet::limits::{
    DEPTH as _, EXPANDED_BYTES as _, FILE_BYTES as _, GROUPS as _, NODES as _, PROBLEMS as _,
    REFERENCED_BYTES as _, REFERENCED_FILE_BYTES as _, SETTINGS_BYTES as _, VMS as _,
};
use drover::fleet::{
    AddressPool as _, At as _, ChecksumSpec as _, CloneMode as _, CloudInit as _, DataDisk as _,
    Fleet as _, Group as _, Image as _, ImageOrigin as _, Network as _, Parsed as _, Place as _,
    Probe as _, ReplaceOn as _, Rollout as _, Secret as _, Source as _, Spread as _,
    TemplateRef as _, Vm as _, VmSpec as _, load as _, local_path as _, parse as _, schema as _,
};
use drover::images::{
    Checksum as _, Http as _, ImageStore as _, Probe as _, Result as _, Settings as _,
    StoredImage as _, probe_file as _, probe_file_with_sha512 as _, probe_peek as _,
    probe_url as _, resolve_checksum as _, shown_url as _, verify_local as _,
};
use drover::plan::{
    Erasure as _, ImageFacts as _, ImageLookups as _, Input as _, Inventories as _, Joined as _,
    NodePolicy as _, Plan as _, Policy as _, Ratio as _, Recovered as _, Recovery as _,
    Refusal as _, SecretKey as _, Snapshots as _, Unseen as _, action as _, another_vmid as _,
    check_old_agent_power as _, delete_action as _, delete_now as _, follow_vm as _, plan as _,
    plan_with as _, promised_memory as _, protected as _, protection_of as _, recover as _,
    replace_now as _, replacement as _, retry_erasure as _, retry_may_erase as _, users_of as _,
    volumes_of as _,
};
use drover::server::backup::{
    Error as _, Summary as _, Survivor as _, backup as _, check as _, restore as _,
    start_empty as _,
};
use drover::server::{
    InitOptions as _, Initialised as _, Location as _, Moved as _, export_standby as _, init as _,
    join_standby as _, move_store as _, open_store as _, owner_credentials as _, serve as _,
};
use drover::store::{
    Candidate as _, Change as _, Contents as _, Damage as _, Dump as _, FleetRecord as _,
    GuestRecord as _, ImageRecord as _, ImageSource as _, Lease as _, Member as _, NodeRecord as _,
    OperatorRecord as _, Postgres as _, PostgresUrl as _, Promise as _, Queued as _, Records as _,
    Role as _, Row as _, Scope as _, SealedSecret as _, Sealing as _, Sqlite as _, Store as _,
    TokenReach as _, TokenRecord as _, UrlKey as _, Version as _, VmRole as _, is_passing as _,
};

#[test]
fn a_former_name_is_the_same_type() {
    use drover::{fleet, store};
    for (former, current) in [
        (TypeId::of::<fleet::At<u32>>(), TypeId::of::<fleet::Spanned<u32>>()),
        (TypeId::of::<fleet::Place>(), TypeId::of::<fleet::Span>()),
        (TypeId::of::<store::Member>(), TypeId::of::<store::RosterEntry>()),
        (TypeId::of::<store::Promise>(), TypeId::of::<store::Reservation>()),
        (TypeId::of::<store::Queued>(), TypeId::of::<store::QueuedChange>()),
        (TypeId::of::<store::TokenReach>(), TypeId::of::<store::TokenScope>()),
        (TypeId::of::<store::Version>(), TypeId::of::<store::VmVersion>()),
    ] {
        assert_eq!(former, current);
    }
}
