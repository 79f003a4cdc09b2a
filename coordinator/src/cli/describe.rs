//! The command's own words for plans, failures and errors, for a program that shows them elsewhere.
//! They are for people, and may change from one release to the next.

use std::path::Path;

use drover_client::{RenewalNotice, RenewalOutcome};
use drover_proto::pb;

use super::commands::report;
pub use super::render::text::printable;
use super::render::text::timestamp;
use super::{Error, Reply, render};

/// One line, without the node, VMID and free space that another plan of the same file may see otherwise.
pub fn action(action: &pb::Action) -> String {
    render::plan::brief(action)
}

/// Every action with its volumes, and what is disruptive about them.
pub fn actions(actions: &[pb::Action]) -> String {
    render::plan::actions(actions, true)
}

/// Who is at work on a fleet.
pub fn holder(fleet: &str, holder: &pb::Holder) -> String {
    printable(&render::plan::holder(fleet, holder))
}

/// Why rollouts halted and VMs are not healthy, with the remedies.
pub fn failures(vms: &[pb::VmStatus], halts: &[pb::Failure]) -> String {
    report::halts(halts) + &render::failures::report(vms)
}

/// The message, and under it the remedy.
pub fn error(error: drover_client::Error) -> String {
    Reply::from(Error::from(error)).note
}

/// What became of the certificate in the config file at `path`.
pub fn renewal(notice: &RenewalNotice, path: &Path) -> String {
    let (file, at) = (path.display(), timestamp(notice.expires_ms));
    match &notice.outcome {
        // A pipeline's file is often a writable copy that is thrown away.
        RenewalOutcome::Renewed => {
            format!("renewed the certificate in {file}; earlier copies of that file expire at {at}")
        }
        RenewalOutcome::ReadOnly => format!(
            "the certificate in {file} expires at {at}, and that file is read-only; \
             run `drover operator renew` on a writable copy, and use that from then on"
        ),
        RenewalOutcome::Failed(why) => {
            format!("the certificate in {file} expires at {at}, and renewing it failed: {why}")
        }
    }
}
