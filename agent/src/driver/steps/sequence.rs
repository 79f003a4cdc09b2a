//! The steps that each kind of guest and operation goes through.
//!
//! ```text
//! base     Fetch ─ Import ─────────── Template
//! replica  Clone ─ Migrate ┄┄┄┄┄┄┄┄┄┄ Template                      ┄ another node may take over
//! preset   Clone ─ Configure ─ Grow ─ Template
//! VM       Clone ┄ Snippets ─ Configure ─ Record ─ Grow ─ Start ─ Ready ─ Pool ─ Ha
//! scratch  Clone ┄ Configure
//!
//! update   Snippets ─ Configure ─ Record ─ Grow ─ Shutdown ─ Start ─ Ready ─ Discard ─ Record ─ Pool ─ Ha
//! replace  Shutdown ─ DeleteSnapshots ─ Restore ─ Detach ─ Move ─ Fit ─ as update
//! revert   Shutdown ─ DeleteSnapshots ─ Restore ─ as update
//! power    Shutdown ─ Start ─ Ready ─ Discard ─ Record
//! adopt    Mark ─ Record
//! release  Unmark
//! delete   LeaveHa ─ Stop ─ Destroy
//! ```

use crate::driver::{OperationKind, Order, Step};

/// For an order whose guest is to be present.
pub fn steps_for(order: &Order) -> Vec<Step> {
    let Order { spec, settings, .. } = order;
    let (builds, imports) = (order.is(OperationKind::Build), spec.from_image().is_some());
    let (replaces, swaps) = (order.is(OperationKind::Replace), order.swaps_disks());
    let adopts = order.is(OperationKind::Adopt);
    let configures = (!spec.template || spec.settings.is_some())
        && (builds || swaps || order.is(OperationKind::Update));
    let has_sizes = settings.disk_bytes.is_some() || !settings.data_disks.is_empty();
    let runs = if builds { spec.start && !order.is_disposable() } else { !adopts };
    let steps = [
        (Step::Mark, adopts),
        (Step::Fetch, builds && imports),
        (Step::Import, builds && imports),
        (Step::Clone, builds && !imports),
        (Step::Migrate, builds && order.migrates()),
        (Step::Shutdown, swaps),
        (Step::DeleteSnapshots, swaps),
        (Step::Restore, swaps),
        (Step::Detach, replaces),
        (Step::Move, replaces),
        (Step::Fit, replaces),
        (Step::Snippets, configures && spec.snippets().next().is_some()),
        (Step::Configure, configures),
        (Step::Record, configures),
        (Step::Grow, configures && has_sizes),
        (Step::Template, spec.template),
        // Settings go in first, so that one which Proxmox refuses costs no downtime.
        (Step::Shutdown, runs && !builds),
        (Step::Start, runs),
        (Step::Ready, runs),
        (Step::Discard, runs && !builds),
        (Step::Record, !builds),
        (Step::Pool, configures && settings.pool.is_some()),
        (Step::LeaveHa, configures && order.removals.ha),
        (Step::Ha, configures && settings.ha),
    ];
    steps.into_iter().filter_map(|(step, taken)| taken.then_some(step)).collect()
}
