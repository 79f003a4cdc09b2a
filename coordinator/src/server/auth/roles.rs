//! Roles. TLS has shown that the certificate is ours; every RPC then checks which role it has.
//!
//! An RPC for operators begins with one of [`reader`], [`operator`] and [`admin`]. The first two
//! also admit those who are limited to some fleets, so what follows must heed [`Caller::scope`].

use std::sync::{Arc, Weak};
use std::time::Duration;

use drover_proto::{Certificate, Identity};
use futures_util::FutureExt;
use tonic::Request;

use super::listener::Peer;
use crate::server::prelude::*;

/// Lets the answer reach an operator who has revoked itself.
const SELF_REVOKE_DELAY: Duration = Duration::from_secs(1);

pub fn check_operator_name(name: &str) -> Result<(), String> {
    name.parse::<FleetName>().map(drop).map_err(|error| {
        format!("`{}` is not a valid operator name; {}", name.escape_debug(), error.rule)
    })
}

/// An operator or a viewer.
#[cfg_attr(test, derive(Default))]
pub struct Caller {
    pub name: String,
    /// The fleets it may see, and if it is no viewer, change.
    pub scope: Scope,
    pub quota: Option<pb::Quota>,
    viewer: bool,
}

impl Caller {
    pub fn expect_all_fleets(&self) -> Result<()> {
        let Self { name, scope, .. } = self;
        if scope.is_unlimited() {
            return self.expect_no_quota("this");
        }
        Err(Status::permission_denied(format!(
            "this needs access to all fleets, and {name} is limited to {scope}"
        )))
    }

    /// For what would be a way round a quota.
    pub fn expect_no_quota(&self, what: &str) -> Result<()> {
        let refusal = || {
            Status::permission_denied(format!(
                "{what} needs an operator without a quota, and {} has one",
                self.name
            ))
        };
        self.quota.as_ref().map_or(Ok(()), |_| Err(refusal()))
    }
}

fn peer<T>(request: &Request<T>) -> Result<(&Arc<Peer>, &Identity)> {
    let peer = (request.extensions().get::<Arc<Peer>>())
        .ok_or_else(|| Status::unauthenticated("a client certificate is needed"))?;
    let identity = (peer.certificate.identity.as_ref())
        .ok_or_else(|| Status::unauthenticated("this certificate names no role"))?;
    Ok((peer, identity))
}

fn denied(identity: &Identity, needed: &str) -> Status {
    let message = format!("this needs {needed}, and the certificate is that of {identity}");
    Status::permission_denied(message)
}

fn caller<T>(request: &Request<T>, needed: &str) -> Result<Caller> {
    let (peer, identity) = peer(request)?;
    let (Identity::Operator(name) | Identity::Viewer(name)) = identity else {
        return Err(denied(identity, needed));
    };
    let viewer = matches!(identity, Identity::Viewer(_));
    if !viewer && peer.certificate.lineage.is_none() {
        record_first_operator(peer, name)?;
    }
    let state = peer.coordinator.read();
    let record = operator_record(&state.records, name, &peer.certificate)?;
    Ok(Caller {
        name: name.clone(),
        scope: record.scope.clone(),
        quota: record.quota.clone(),
        viewer: viewer || record.viewer,
    })
}

/// `drover init` writes no record, so its operator gets one with its first call.
fn record_first_operator(Peer { coordinator, certificate, .. }: &Peer, name: &str) -> Result<()> {
    if !coordinator.read().records.operators.is_empty() {
        return Ok(());
    }
    let (name, expires_ms) = (name.to_owned(), certificate.expires_ms);
    let first = Change::PutOperator(OperatorRecord { name, expires_ms, ..Default::default() });
    coordinator.edit(|state| {
        let is_first = state.records.operators.is_empty();
        if is_first { state.commit(vec![first]) } else { Ok(()) }
    })
}

fn operator_record<'a>(
    records: &'a Records,
    name: &str,
    certificate: &Certificate,
) -> Result<&'a OperatorRecord> {
    let why = match records.operators.get(name) {
        Some(record) if record.lineage != certificate.lineage => "has been replaced".to_owned(),
        Some(OperatorRecord { revoked_by: Some(by), .. }) => format!("was revoked by {by}"),
        Some(record) => return Ok(record),
        None => "is not on record".to_owned(),
    };
    Err(Status::permission_denied(format!(
        "this certificate of {name} {why}; another operator can issue one with `drover operator add`, or root on the coordinator's machine with `drover operator rescue`"
    )))
}

/// A node's first certificate begins the lineage of its renewals.
fn node_lineage(certificate: &Certificate) -> &String {
    certificate.lineage.as_ref().unwrap_or(&certificate.fingerprint)
}

/// Expiry is not checked: the handshake did that, and a connection outlives its certificate.
fn check_not_revoked(records: &Records, certificate: &Certificate) -> Result<()> {
    match &certificate.identity {
        Some(Identity::Operator(name) | Identity::Viewer(name)) => {
            operator_record(records, name, certificate).map(drop)
        }
        Some(Identity::Agent(node))
            if (records.nodes.get(node))
                .is_none_or(|record| record.certificate != *node_lineage(certificate)) =>
        {
            Err(Status::permission_denied(format!(
                "this certificate is no longer valid for {node}; join again with a new token"
            )))
        }
        _ => Ok(()),
    }
}

pub fn reader<T>(request: &Request<T>) -> Result<Caller> {
    caller(request, "an operator or a viewer")
}

pub fn operator<T>(request: &Request<T>) -> Result<Caller> {
    match caller(request, "an operator")? {
        Caller { name, viewer: true, .. } => Err(denied(&Identity::Viewer(name), "an operator")),
        caller => Ok(caller),
    }
}

/// An operator of all fleets, for what cannot be shown or done fleet by fleet. Gives its name.
pub fn admin<T>(request: &Request<T>) -> Result<String> {
    let caller = operator(request)?;
    caller.expect_all_fleets().map(|()| caller.name)
}

/// An [`admin`], or whoever holds the CA's key.
pub fn admin_or_owner<T>(request: &Request<T>) -> Result<String> {
    match peer(request)? {
        (_, owner @ Identity::Owner) => Ok(owner.to_string()),
        _ => admin(request),
    }
}

/// Gives the token's id.
pub fn joiner<T>(request: &Request<T>) -> Result<String> {
    match peer(request)?.1 {
        Identity::Joiner(token) => Ok(token.clone()),
        other => Err(denied(other, "a join token")),
    }
}

pub fn agent<T>(request: &Request<T>) -> Result<NodeId> {
    let (peer, identity) = peer(request)?;
    let Identity::Agent(node) = identity else { return Err(denied(identity, "a node's agent")) };
    check_not_revoked(&peer.coordinator.read().records, &peer.certificate).map(|()| node.clone())
}

/// An agent, an operator or a viewer. Gives what its next certificate is to say.
pub fn certificate_holder<T>(request: &Request<T>) -> Result<(Identity, Option<String>)> {
    let (peer, identity) = peer(request)?;
    let lineage = match identity {
        Identity::Agent(_) => agent(request).map(|_| Some(node_lineage(&peer.certificate).clone())),
        _ => caller(request, "an agent, an operator or a viewer")
            .map(|_| peer.certificate.lineage.clone()),
    };
    Ok((identity.clone(), lineage?))
}

/// Ends the connections of all whom this request has revoked, with every stream on them.
pub fn disconnect_revoked<T>(request: &Request<T>) {
    let Ok((own, _)) = peer(request) else { return };
    let mut revoked = Vec::from_iter(own.all.lock().iter().filter_map(Weak::upgrade));
    let state = own.coordinator.lock();
    revoked.retain(|peer| check_not_revoked(&state.records, &peer.certificate).is_err());
    for peer in revoked {
        if Arc::ptr_eq(&peer, own) {
            tokio::spawn(
                tokio::time::sleep(SELF_REVOKE_DELAY).map(move |()| peer.revoked.cancel()),
            );
        } else {
            peer.revoked.cancel();
        }
    }
}
