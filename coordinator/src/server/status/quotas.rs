//! Operators' quotas, and how much of each is in use.

use crate::plan::quota;
use crate::server::auth::Caller;
use crate::server::prelude::*;

/// A quota names fleets and sums their VMs, so a caller who is limited to some fleets gets only its own.
pub fn quotas(records: &Records, caller: &Caller) -> Vec<pb::QuotaStatus> {
    let is_shown = |operator: &&OperatorRecord| {
        operator.revoked_by.is_none()
            && (caller.scope.is_unlimited() || operator.name == caller.name)
    };
    let status = |operator: &OperatorRecord| {
        Some(pb::QuotaStatus {
            quota: Some(operator.quota.clone()?),
            operator: operator.name.clone(),
            fleets: operator.scope.patterns().to_vec(),
            used: Some(quota::used(records, &operator.scope)),
        })
    };
    records.operators.values().filter(is_shown).filter_map(status).collect()
}
