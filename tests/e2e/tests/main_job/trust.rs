//! Who may call what. The calls are read from the protocol, so a new one is covered the day it is added.

use std::fs;
use std::process::Command;

use drover_e2e::{Bed, Ran, binary, eventually, repository};
use drover_proto::pb::agent_message::Body as Up;
use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::pb::coordinator_message::Body as Down;
use drover_proto::pb::operators_client::OperatorsClient;
use drover_proto::{Credentials, Identity, SERVER_NAME, pb};
use futures_util::{StreamExt, stream};
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, Issuer, KeyPair, SanType};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Status};

use crate::fleet;

/// Who may make each call: `O`perator, `L`imited operator, `V`iewer, `A`gent, `J`oin token, the `C`A's owner,
/// and `-` for an operator who was revoked.
const CALLERS: &[(&str, &str)] = &[
    ("Access/AddOperator", "OC"),
    ("Access/", "O"),
    ("Agents/", "A"),
    ("Enrolment/", "J"),
    ("Leadership/", "OLVAJC-"),
    ("Monitor/", "OLV"),
    ("Moves/", "O"),
    ("Scaling/", "OLV"),
    ("Upkeep/Versions", "OLV"),
    ("Upkeep/Recover", "O"),
    ("Renewal/", "OLVA"),
    ("Operators/Apply", "OL"),
    ("Operators/Upload", "OL"),
    ("Operators/Act", "OL"),
    ("Operators/ChangeNode", "O"),
    ("Operators/PruneImages", "O"),
    ("Operators/UpdateImages", "O"),
    ("Operators/Token", "O"),
    ("Operators/Plan", "OLV"),
    ("Operators/Status", "OLV"),
    ("Operators/Watch", "OLV"),
    ("Operators/Logs", "OLV"),
    ("Operators/Explain", "OLV"),
    ("Operators/Nodes", "OLV"),
    ("Operators/Images", "OLV"),
    ("Operators/Doctor", "OLV"),
    ("Operators/History", "OLV"),
];

/// The path of every call of every service.
fn calls() -> Vec<String> {
    let (mut calls, mut service) = (Vec::new(), String::new());
    for file in fs::read_dir(repository().join("proto/drover/v1")).unwrap() {
        for line in fs::read_to_string(file.unwrap().path()).unwrap().lines() {
            match line.trim().split([' ', '(']).collect::<Vec<_>>()[..] {
                ["service", name, ..] => name.clone_into(&mut service),
                ["rpc", name, ..] => calls.push(format!("/drover.v1.{service}/{name}")),
                _ => {}
            }
        }
    }
    assert!(calls.len() >= 19, "{calls:?}");
    calls
}

/// Sends one empty message.
async fn call(channel: Channel, path: &str) -> Result<(), Status> {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    client.streaming(Request::new(stream::iter([()])), path.parse().unwrap(), codec).await.map(drop)
}

pub fn config(bed: &Bed, name: &str) -> Credentials {
    Credentials::load(&bed.path(name)).unwrap()
}

fn operator(bed: &Bed) -> Credentials {
    config(bed, "sandbox/drover.toml")
}

pub fn agent(bed: &Bed, node: &str) -> Credentials {
    Credentials::load(&bed.on(node, "var/lib/drover-agent/credentials.toml")).unwrap()
}

pub fn token(bed: &Bed) -> String {
    bed.drover(&["token"]).ok().stdout.trim().to_owned()
}

pub fn joins(bed: &Bed, node: &str, token: &str) -> Ran {
    Ran::of(
        Command::new(binary("drover-agent")).args(["join", token, "--root"]).arg(bed.on(node, "")),
    )
}

pub fn log(bed: &Bed, who: &str) -> String {
    fs::read_to_string(bed.dir().join(format!("logs/{who}.log"))).unwrap()
}

/// A certificate for `bed`'s coordinator, signed by the CA in the folder `ca`.
fn issue(bed: &Bed, ca: &str, identity: &Identity) -> Credentials {
    let read = |name| fs::read_to_string(bed.path(ca).join(name)).unwrap();
    let ca_key = KeyPair::from_pem(&read("ca.key")).unwrap();
    let issuer = Issuer::from_ca_cert_pem(&read("ca.pem"), ca_key).unwrap();
    let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::default());
    params.subject_alt_names = vec![SanType::URI(identity.uri().try_into().unwrap())];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    let certificate = params.signed_by(&key, &issuer).unwrap().pem();
    Credentials { certificate, key: key.serialize_pem(), ..operator(bed) }
}

#[tokio::test]
async fn only_a_certificate_of_this_ca_gets_past_the_handshake() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.drover(&["init", "--dir", "other", "--config", "other.toml", "--listen", "127.0.0.1:1"])
        .ok();
    let nodes = async |channel: Option<Channel>| {
        let reply = OperatorsClient::new(channel?).nodes(pb::NodesRequest::default()).await;
        // Had the handshake passed, the refusal would be the service's.
        let code = reply.as_ref().err().map(Status::code);
        assert!(!matches!(code, Some(Code::Unauthenticated | Code::PermissionDenied)));
        reply.ok().map(drop)
    };
    let admin = Identity::Operator("admin".into());
    for (ca, outcome) in [("sandbox/coordinator", Some(())), ("other", None)] {
        assert_eq!(nodes(issue(&bed, ca, &admin).connect().await.ok()).await, outcome, "{ca}");
    }

    let Credentials { addresses, ca, .. } = operator(&bed);
    let endpoint = |scheme| Endpoint::from_shared(format!("{scheme}://{}", addresses[0])).unwrap();
    let tls =
        ClientTlsConfig::new().domain_name(SERVER_NAME).ca_certificate(Certificate::from_pem(ca));
    for endpoint in [endpoint("https").tls_config(tls).unwrap(), endpoint("http")] {
        assert_eq!(nodes(endpoint.connect().await.ok()).await, None, "{}", endpoint.uri());
    }

    // The client checks the coordinator too.
    let stranger = Credentials::load(&bed.path("other.toml")).unwrap();
    assert!(Credentials { ca: stranger.ca, ..operator(&bed) }.connect().await.is_err());
}

#[tokio::test]
async fn each_role_is_refused_every_call_but_its_own() {
    let bed = Bed::up(&["--nodes", "1"]);
    for added in [&["eye", "--viewer"][..], &["ci", "--fleets", "ci-*"], &["gone"]] {
        bed.drover(&[&["operator", "add"], added].concat()).ok();
    }
    bed.drover(&["operator", "revoke", "gone"]).ok();
    let roles = [
        ('O', operator(&bed)),
        ('L', config(&bed, "ci.toml")),
        ('V', config(&bed, "eye.toml")),
        ('A', agent(&bed, "pve1")),
        ('J', Credentials::from_token(&token(&bed)).unwrap()),
        ('C', issue(&bed, "sandbox/coordinator", &Identity::Owner)),
        ('-', config(&bed, "gone.toml")),
    ];
    for (role, credentials) in roles {
        for path in calls() {
            let listed = CALLERS.iter().find(|(name, _)| path.contains(name));
            let (_, callers) = listed.unwrap_or_else(|| panic!("add {path} to CALLERS"));
            let answer = call(credentials.connect().await.unwrap(), &path).await;
            let refused = answer.as_ref().is_err_and(|status| {
                status.code() == Code::PermissionDenied
                    && ["this needs", "was revoked"]
                        .iter()
                        .any(|why| status.message().contains(why))
            });
            assert_eq!(refused, !callers.contains(role), "{path} for {role}: {answer:?}");
        }
    }
    bed.drover(&["--config", "eye.toml", "doctor", "--fix"]).exits(1).says("needs an operator");
    // An empty `Scale` only looks.
    bed.drover(&["--config", "eye.toml", "scale", "f/web", "2", "--yes"])
        .exits(1)
        .says("needs an operator");
}

#[tokio::test]
async fn an_agent_reads_and_reports_only_its_own_node_s_work() {
    let bed = Bed::up(&["--nodes", "2"]);
    bed.image("a.qcow2", 64);
    let file = fleet("web: { count: 2, spread: node, image: ./a.qcow2, storage: local-lvm }");
    bed.apply(&file, &[]).ok();
    let uid_on = |node: &str| {
        let vm = bed.status().into_iter().find(|vm| vm.node == node);
        vm.map(|vm| vm.more["uid"].as_str().unwrap().to_owned())
    };
    let (theirs, own) = (uid_on("pve1").unwrap(), uid_on("pve2").unwrap());

    // An import that only pve1 has to do.
    let image = bed.image("b.qcow2", 64);
    let sum = Ran::of(Command::new("sha256sum").arg(image)).ok().stdout;
    bed.fault(&["pause", "create", "begin"]);
    let other = "version: 1\nfleet: g\ngroups:\n  b: { image: ./b.qcow2, nodes: [pve1] }\n";
    bed.apply(other, &["--detach"]).ok();
    bed.fault(&["wait", "create", "begin"]);
    for (node, outcome) in [("pve1", Ok(())), ("pve2", Err(Code::PermissionDenied))] {
        let mut client = AgentsClient::new(agent(&bed, node).connect().await.unwrap());
        let request = pb::PullImageRequest { key: sum[..64].to_owned(), ..Default::default() };
        let pulled = client.pull_image(request).await;
        assert_eq!(pulled.map(drop).map_err(|status| status.code()), outcome, "{node}");
    }

    bed.sandbox("kill", &["pve2"]).ok();
    let gone = |uid: &String| pb::Report {
        uid: uid.clone(),
        revision: 99,
        state: pb::report::State::Gone.into(),
        ..Default::default()
    };
    let said = [
        Up::Hello(drover_e2e::hello()),
        Up::Reports(pb::Reports { list: vec![gone(&theirs), gone(&own)] }),
    ];
    let said = stream::iter(said.map(|body| pb::AgentMessage { body: Some(body) }));
    let mut client = AgentsClient::new(agent(&bed, "pve2").connect().await.unwrap());
    let mut heard = client.attach(said.chain(stream::pending())).await.unwrap().into_inner();
    loop {
        let Some(Down::Assignment(work)) = heard.message().await.unwrap().unwrap().body else {
            continue;
        };
        assert!(work.orders.iter().all(|order| order.uid != theirs && order.fleet != "g"));
        // Reports are taken in order, so the other has been weighed by now.
        if work.orders.iter().all(|order| order.uid != own) {
            break;
        }
    }
    assert_eq!((uid_on("pve1"), uid_on("pve2")), (Some(theirs), None));
}

#[tokio::test]
async fn a_used_token_and_a_removed_node_are_refused() {
    let bed = Bed::up(&["--nodes", "3", "--no-agent", "pve2", "--no-agent", "pve3"]);
    let token = token(&bed);
    joins(&bed, "pve2", &token).ok();
    joins(&bed, "pve3", &token).exits(1).says("used up");

    bed.drover(&["node", "remove", "pve1"]).ok();
    let channel = agent(&bed, "pve1").connect().await.unwrap();
    for path in calls().iter().filter(|path| path.contains("Agents/")) {
        let refusal = call(channel.clone(), path).await.unwrap_err();
        assert!(refusal.message().contains("is no longer valid for"), "{path}: {refusal}");
    }
    eventually("the running agent turned away", || {
        log(&bed, "pve1").contains("is no longer valid for").then_some(())
    });
}
