//! Roles. TLS has shown that the certificate is ours; every RPC then asks what it is good for.

use drover_proto::{Identity, NodeId};
use tonic::{Request, Status};

use super::hub::Hub;
use super::pki::fingerprint;

struct Peer {
    identity: Identity,
    fingerprint: String,
}

fn peer<T>(request: &Request<T>) -> Result<Peer, Status> {
    let certificates = request
        .peer_certs()
        .ok_or_else(|| Status::unauthenticated("a client certificate is needed"))?;
    let peer = certificates.first().and_then(|der| {
        Some(Peer { identity: Identity::from_certificate(der)?, fingerprint: fingerprint(der) })
    });
    peer.ok_or_else(|| Status::unauthenticated("this certificate names no role"))
}

fn denied(identity: &Identity, needed: &str) -> Status {
    Status::permission_denied(format!(
        "this needs {needed}, and the certificate is that of {identity}"
    ))
}

/// Gives the operator's name.
pub fn operator<T>(request: &Request<T>) -> Result<String, Status> {
    match peer(request)?.identity {
        Identity::Operator(name) => Ok(name),
        other => Err(denied(&other, "an operator")),
    }
}

pub fn reader<T>(request: &Request<T>) -> Result<(), Status> {
    match peer(request)?.identity {
        Identity::Operator(_) | Identity::Viewer(_) => Ok(()),
        other => Err(denied(&other, "an operator or a viewer")),
    }
}

/// Gives the token's id.
pub fn joiner<T>(request: &Request<T>) -> Result<String, Status> {
    match peer(request)?.identity {
        Identity::Joiner(token) => Ok(token),
        other => Err(denied(&other, "a join token")),
    }
}

pub fn agent<T>(hub: &Hub, request: &Request<T>) -> Result<NodeId, Status> {
    let Peer { identity, fingerprint } = peer(request)?;
    let Identity::Agent(node) = identity else { return Err(denied(&identity, "a node's agent")) };
    if hub.state().records.nodes.get(&node).is_some_and(|record| record.certificate == fingerprint)
    {
        return Ok(node);
    }
    Err(Status::permission_denied(format!(
        "this certificate no longer speaks for {node}; join again with a new token"
    )))
}
