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
fn a_peer_of_any_release_but_the_first_works_and_that_one_is_told_why_not() {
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

    let (first, own) = (Version::FIRST.to_string(), Version::own());
    let why = format!("is 0.1.0 and the coordinator is {own}: release 0.1 works with none after");
    for (refusal, remedy) in [
        (attach(first.clone()).unwrap_err(), "upgrade its agent"),
        (ask(first).unwrap_err(), "upgrade the command"),
    ] {
        assert_eq!(refusal.code(), Code::FailedPrecondition);
        assert!(refusal.message().contains(&why), "{refusal}");
        assert!(refusal.message().ends_with(remedy), "{refusal}");
    }
    assert!(!connected());
    drover(&bed, "nodes").ok().says(&format!("error: pve1: its agent {why}"));
    drover(&bed, "doctor").exits(1).says(&why).says("upgrade its agent");

    for version in ["0.2.0".to_owned(), later(1), later(5)] {
        let told = own.told_to(Version::of_peer(&version));
        let attached = attach(version.clone()).unwrap();
        assert_eq!(Version::of_header(attached.metadata()), told);
        let reply = ask(version.clone()).unwrap().into_inner();
        assert_eq!(reply.version, told.to_string());
        let agent = &reply.agents[0];
        assert_eq!(agent.version, version);
        assert!(!agent.refused && agent.remark.contains("they work together"), "{agent:?}");
    }
}
