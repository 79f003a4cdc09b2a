//! Agents and commands of other releases, played by the test over the real protocol.

use drover_e2e::{Bed, eventually};
use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::pb::upkeep_client::UpkeepClient;
use drover_proto::{Credentials, Version, pb};
use futures_util::{StreamExt, stream};
use tonic::Code;

use crate::scene::*;

/// So many releases after this one.
fn later(releases: u32) -> String {
    let minor: u32 = env!("CARGO_PKG_VERSION_MINOR").parse().unwrap();
    format!("{}.{}.0", env!("CARGO_PKG_VERSION_MAJOR"), minor + releases)
}

#[test]
fn a_peer_works_one_release_apart_and_is_told_why_not_at_two() {
    let bed = Bed::up(&["--nodes", "1"]);
    assert_eq!(drover(&bed, "nodes").ok().stderr, "");
    bed.sandbox("kill", &["pve1"]).ok();
    let connected = || drover(&bed, "nodes --json").json()["nodes"][0]["connected"] == true;
    eventually("the agent gone", || (!connected()).then_some(()));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let channel = |file: &str| {
        runtime.block_on(Credentials::load(&bed.dir().join(file)).unwrap().connect()).unwrap()
    };
    let mut agent = AgentsClient::new(channel("pve1/var/lib/drover-agent/credentials.toml"));
    let mut operator = UpkeepClient::new(channel("drover.toml"));
    let mut attach = |version: String| {
        let hello = pb::Hello { version, ..Default::default() };
        let first = pb::AgentMessage { body: Some(pb::agent_message::Body::Hello(hello)) };
        runtime.block_on(agent.attach(stream::iter([first]).chain(stream::pending())))
    };
    let mut ask = |version: String| {
        runtime.block_on(operator.versions(pb::VersionsRequest { version, agents: true }))
    };

    let (far, own) = (later(2), Version::own());
    let why = format!("is {far} and the coordinator is {own}: they work only one release apart");
    for refusal in [attach(later(2)).unwrap_err(), ask(later(2)).unwrap_err()] {
        assert_eq!(refusal.code(), Code::FailedPrecondition);
        assert!(refusal.message().contains(&why), "{refusal}");
    }
    assert!(!connected());
    drover(&bed, "nodes").ok().says(&format!("error: pve1: its agent {why}"));
    drover(&bed, "doctor").exits(1).says(&why).says("upgrade the coordinator");

    let attached = attach(later(1)).unwrap();
    assert_eq!(Version::of_header(attached.metadata()), own);
    let agent = ask(later(1)).unwrap().into_inner().agents.remove(0);
    assert!(!agent.refused && agent.remark.contains("they work together"), "{agent:?}");
}
