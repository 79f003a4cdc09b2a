//! The steps that each kind of guest and operation goes through.
//!
//! ```text
//! base     Fetch ─ Import ─────────── Template
//! replica  Clone ─ Migrate ┄┄┄┄┄┄┄┄┄┄ Template                      ┄ another node may take over
//! preset   Clone ─ Configure ─ Grow ─ Template
//! VM       Clone ┄ Snippets ─ Configure ─ Record ─ Grow ─ Start ─ Ready ─ Pool ─ Ha
//! scratch  Clone ┄ Configure
//! baking   Clone ┄ Snippets ─ Configure ─ Grow ─ Start ─ Bake ─ Export
//!
//! update   Snippets ─ Configure ─ Record ─ Grow ─ Shutdown ─ Start ─ Ready ─ Discard ─ Record ─ Pool ─ Ha
//! replace  Shutdown ─ DeleteSnapshots ─ Restore ─ Detach ─ Move ─ Fit ─ as update
//! revert   Shutdown ─ DeleteSnapshots ─ Restore ─ as update
//! power    Shutdown ─ Start ─ Ready ─ Discard ─ Record
//! restart  as power
//! move     Record ─ Shutdown ─ MoveDisk ─ MoveVm ┄ MoveDisk ─ Snippets ─ Start ─ Ready ─ Record, or then as update
//! recover  Claim ─ Record ─ Snippets ─ CloudInit ─ Start ─ Ready ─ Record, or then as replace
//! adopt    Mark ─ Record
//! release  Unmark
//! delete   LeaveHa ─ Stop ─ Destroy
//! ```
//!
//! With `ha: {rules: true}`, `HaRules` follows `Ha`, and precedes `LeaveHa`, `Unmark` and a move.
//! With `firewall`, that step precedes `Grow`. With `replicate`, that step precedes `Ha` and `Destroy`.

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
    let (to, only_moves) = (order.destination(), order.is(OperationKind::Move));
    let (moves, recovers) = (to.is_some_and(|to| !to.lost), order.operation.recovering().is_some());
    let has_ha_rules = configures && (settings.ha_rules || order.removals.ha_rules);
    let keeps_data = configures && !order.is_disposable();
    let stops_replicating = order.removals.replication && settings.replication.is_none();
    let steps = [
        (Step::Mark, adopts),
        (Step::Claim, recovers),
        // The ledger is what the copies of its disks will be known by.
        (Step::Record, to.is_some()),
        // HA would take it back to a node that its old rule names.
        (Step::HaRules, moves && has_ha_rules),
        (Step::Shutdown, to.is_some_and(|to| to.stop)),
        // Proxmox gives a replicated VM no disk that it cannot replicate.
        (Step::Replicate, keeps_data && stops_replicating),
        (Step::MoveDisk, moves),
        (Step::MoveVm, moves),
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
        (Step::Snippets, (configures || only_moves) && spec.snippets().next().is_some()),
        (Step::Configure, configures),
        (Step::Record, configures),
        (Step::Firewall, keeps_data && (settings.firewall.is_some() || order.removals.firewall)),
        (Step::CloudInit, recovers),
        (Step::Grow, configures && has_sizes),
        (Step::Template, spec.template),
        // Settings go in first, so that one which Proxmox refuses costs no downtime.
        (Step::Shutdown, runs && !builds),
        (Step::Start, runs || order.bakes()),
        (Step::Ready, runs),
        (Step::Bake, order.bakes()),
        (Step::Export, order.bakes()),
        (Step::Discard, runs && !builds && !only_moves),
        (Step::Record, !builds),
        (Step::Pool, configures && settings.pool.is_some()),
        (Step::Replicate, keeps_data && replicates(order) && !stops_replicating),
        (Step::HaRules, has_ha_rules && order.removals.ha),
        (Step::LeaveHa, configures && order.removals.ha),
        (Step::Ha, configures && settings.ha),
        (Step::HaRules, has_ha_rules && !order.removals.ha),
    ];
    steps.into_iter().filter_map(|(step, taken)| taken.then_some(step)).collect()
}

/// For an order whose guest is to be absent.
pub fn steps_to_delete(order: &Order) -> Vec<Step> {
    let claim = order.operation.recovering().map(|_| Step::Claim);
    claim
        .into_iter()
        .chain(leaving_rules(order))
        .chain([Step::LeaveHa, Step::Stop])
        .chain(replicates(order).then_some(Step::Replicate))
        .chain([Step::Destroy])
        .collect()
}

pub fn steps_to_release(order: &Order) -> Vec<Step> {
    leaving_rules(order).into_iter().chain([Step::Unmark]).collect()
}

/// The order of a guest that is leaving names no rule, so this step takes it out of all.
fn leaving_rules(order: &Order) -> Option<Step> {
    (order.settings.ha_rules || order.removals.ha_rules).then_some(Step::HaRules)
}

fn replicates(order: &Order) -> bool {
    order.settings.replication.is_some() || order.removals.replication
}
