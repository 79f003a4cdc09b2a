//! `operator add`, `list` and `revoke`.

use drover_proto::Identity;
use drover_proto::pb::access_server::Access;
use tonic::{Request, Response};

use super::{Reply, Service};
use crate::plan::quota;
use crate::server::auth::{self, join_tokens};
use crate::server::prelude::*;

fn entry(records: &Records, record: &OperatorRecord) -> pb::OperatorEntry {
    pb::OperatorEntry {
        quota: record.quota.clone(),
        used: record.quota.as_ref().map(|_| quota::used(records, &record.scope)),
        name: record.name.clone(),
        viewer: record.viewer,
        fleets: record.scope.patterns().to_vec(),
        expires_ms: record.expires_ms,
        added_by: record.added_by.clone().unwrap_or_default(),
        revoked_by: record.revoked_by.clone().unwrap_or_default(),
    }
}

/// Stores a record, which invalidates the certificates of any earlier operator of that name.
fn supersede(state: &mut State, record: &OperatorRecord) -> Result<()> {
    let (operators, name) = (&state.records.operators, &record.name);
    let mut changes = vec![Change::PutOperator(record.clone())];
    if operators.get(name).is_some_and(OperatorRecord::is_full) {
        let mut after = operators.values().filter(|other| other.name != *name).chain([record]);
        if !after.any(|it| it.is_full() && it.expires_ms > now_ms()) {
            return Err(Status::invalid_argument(format!(
                "{name} is the last operator who may administer; first run `drover operator add NAME`"
            )));
        }
        // The earlier operator may have kept a join token.
        changes.extend(join_tokens::revoke(&state.records, |_| true));
    }
    state.commit(changes)
}

#[tonic::async_trait]
impl Access for Service {
    async fn add_operator(
        &self,
        request: Request<pb::AddOperatorRequest>,
    ) -> Reply<pb::AddOperatorReply> {
        let (coordinator, by) = (&self.0, auth::admin_or_owner(&request)?);
        let pb::AddOperatorRequest { name, viewer, fleets, csr_pem, replace, quota } =
            request.get_ref().clone();
        auth::check_operator_name(&name).map_err(Status::invalid_argument)?;
        let scope = Scope::new(fleets).map_err(Status::invalid_argument)?;
        let identity = if viewer { Identity::Viewer } else { Identity::Operator }(name.clone());
        let lineage = hex::encode(random::<16>().map_err(internal)?);
        let life = coordinator.settings.certificates.operator;
        let issued = coordinator.authority.sign(&identity, Some(&lineage), life, &csr_pem)?;
        let record = OperatorRecord {
            name: name.clone(),
            lineage: Some(lineage),
            viewer,
            scope,
            quota: quota.filter(|it| *it != pb::Quota::default()),
            expires_ms: issued.certificate.expires_ms,
            added_by: Some(by.clone()),
            revoked_by: None,
        };
        coordinator.edit(|state| match state.records.operators.get(&name) {
            Some(held) if held.revoked_by.is_none() && !replace => {
                Err(Status::invalid_argument(format!(
                    "there is an operator {name}; choose another name, or pass --replace, which revokes its certificates"
                )))
            }
            _ => supersede(state, &record),
        })?;
        auth::disconnect_revoked(&request);
        tracing::info!("{by} has added {identity}");
        Ok(Response::new(pb::AddOperatorReply {
            operator: Some(entry(&coordinator.read().records, &record)),
            certificate_pem: issued.pem,
            addresses: coordinator.addresses(),
        }))
    }

    async fn list_operators(
        &self,
        request: Request<pb::ListOperatorsRequest>,
    ) -> Reply<pb::ListOperatorsReply> {
        auth::admin(&request)?;
        let records = &self.0.read().records;
        let operators = records.operators.values().map(|it| entry(records, it)).collect();
        Ok(Response::new(pb::ListOperatorsReply { operators }))
    }

    async fn revoke_operator(
        &self,
        request: Request<pb::RevokeOperatorRequest>,
    ) -> Reply<pb::OperatorEntry> {
        let (by, name) = (auth::admin(&request)?, &request.get_ref().name);
        let record = self.0.edit(|state| {
            let mut record = state.records.operators.get(name).cloned().ok_or_else(|| {
                Status::not_found(format!(
                    "there is no operator `{name}`; `drover operator list` shows them"
                ))
            })?;
            record.revoked_by.get_or_insert_with(|| by.clone());
            supersede(state, &record).map(|()| record)
        })?;
        auth::disconnect_revoked(&request);
        tracing::info!("{by} has revoked operator {name}");
        Ok(Response::new(entry(&self.0.read().records, &record)))
    }
}
