//! A watcher or an agent that does not read holds up nobody, and nobody is sent what it knows.

use std::fs;

use drover_e2e::{Bed, eventually};
use drover_proto::pb::agent_message::Body as Up;
use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::pb::coordinator_message::Body as Down;
use drover_proto::pb::operators_client::OperatorsClient;
use drover_proto::{Credentials, SERVER_NAME, pb};
use futures_util::{StreamExt, stream};
use tonic::Streaming;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::scene::{drover, one_node};

/// Less than any message, so that the coordinator cannot be rid of even its first.
const NARROW: u32 = 16;
const WIDE: u32 = 1 << 20;

async fn connect(credentials: &std::path::Path, window: u32) -> Channel {
    let Credentials { addresses, ca, certificate, key, .. } =
        Credentials::load(credentials).unwrap();
    let tls = ClientTlsConfig::new()
        .domain_name(SERVER_NAME)
        .ca_certificate(Certificate::from_pem(ca))
        .identity(Identity::from_pem(certificate, key));
    let endpoint = Endpoint::from_shared(format!("https://{}", addresses[0])).unwrap();
    endpoint.tls_config(tls).unwrap().initial_stream_window_size(window).connect().await.unwrap()
}

fn on(node: &str, count: u32) -> String {
    format!(
        "version: 1\nfleet: {node}\ngroups:\n  \
         {node}: {{ count: {count}, image: ./a.qcow2, storage: local-lvm, nodes: [{node}] }}\n"
    )
}

/// Two nodes with a VM each. The stream is that of an agent of pve2 which never answers.
async fn with_mute_agent(window: u32) -> (Bed, Streaming<pb::CoordinatorMessage>) {
    let bed = Bed::up(&["--nodes", "2"]);
    bed.image("a.qcow2", 64);
    for node in ["pve1", "pve2"] {
        bed.apply(&on(node, 1), &[]).ok();
    }
    let settings = bed.dir().join("coordinator/coordinator.toml");
    let text = fs::read_to_string(&settings).unwrap();
    fs::write(settings, format!("answer_seconds = 4\n{text}")).unwrap();
    for (verb, who) in [("kill", "pve2"), ("kill", "coordinator"), ("start", "coordinator")] {
        bed.sandbox(verb, &[who]).ok();
    }
    bed.await_vm("pve1-1", |vm| vm.phase == "Ready");

    let channel = connect(&bed.on("pve2", "var/lib/drover-agent/credentials.toml"), window).await;
    let said = stream::iter([pb::AgentMessage { body: Some(Up::Hello(drover_e2e::hello())) }]);
    let attached = AgentsClient::new(channel).attach(said.chain(stream::pending())).await;
    (bed, attached.unwrap().into_inner())
}

/// The revision of the VM in the next assignment.
async fn next_revision(heard: &mut Streaming<pb::CoordinatorMessage>) -> u64 {
    loop {
        if let Some(Down::Assignment(work)) = heard.message().await.unwrap().unwrap().body {
            return work.orders.iter().find(|order| order.fleet == "pve2").unwrap().revision;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_agent_that_never_reads_is_waited_for_once_and_holds_up_no_other() {
    let (bed, mut heard) = with_mute_agent(NARROW).await;
    drover(&bed, "stop pve2 --yes --detach").ok();
    let vms = bed.apply(&on("pve1", 2), &[]).ok().vms();
    assert_eq!(Vec::from_iter(vms.iter().map(|vm| vm.phase.as_str())), ["Ready"; 2]);

    let log = fs::read_to_string(bed.dir().join("logs/coordinator.log")).unwrap();
    let times = |words| log.matches(&format!("main/pve2: its agent {words}")).count();
    assert_eq!((times("did not answer in 4 s"), times("still does not answer")), (1, 1), "{log}");
    // It has lost nothing by not reading.
    while next_revision(&mut heard).await < 2 {}
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_is_sent_its_assignment_only_when_that_has_changed() {
    let (bed, mut heard) = with_mute_agent(WIDE).await;
    assert_eq!(next_revision(&mut heard).await, 1);
    drover(&bed, "stop pve1 --yes").ok();
    drover(&bed, "start pve1 --yes").ok();
    drover(&bed, "stop pve2 --yes --detach").ok();
    assert_eq!(next_revision(&mut heard).await, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_watcher_that_never_reads_holds_up_nobody_and_later_gets_only_what_changed() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.image("a.qcow2", 64);
    bed.apply(&on("pve1", 1), &[]).ok();
    let mut client = OperatorsClient::new(connect(&bed.dir().join("drover.toml"), NARROW).await);
    let mut updates = client.watch(pb::Target::default()).await.unwrap().into_inner();

    bed.apply(&on("pve1", 3), &[]).ok();
    drover(&bed, "stop pve1/pve1-3 --yes").ok();

    let mut told = Vec::new();
    while !told.contains(&"pve1-3 Stopped".to_owned()) {
        let vms = updates.message().await.unwrap().unwrap().vms;
        told.extend(vms.iter().map(|vm| format!("{} {}", vm.name, vm.phase())));
    }
    assert_eq!(told.iter().filter(|line| line.starts_with("pve1-1")).count(), 1, "{told:?}");
    assert!(told.contains(&"pve1-2 Ready".to_owned()), "{told:?}");
}

#[test]
fn the_launcher_exits_when_idle_and_returns_with_the_next_work() {
    let bed = one_node(&["preload_idle = \"100ms\""]);
    let agent = crate::scene::agent_pid(&bed);
    let launchers = || {
        let threads = fs::read_dir(format!("/proc/{agent}/task")).unwrap().flatten();
        let children = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
        children.map(|pids| pids.split_whitespace().count()).sum::<usize>()
    };
    eventually("the launcher", || {
        (drover(&bed, "nodes").code == Some(0) && launchers() > 0).then_some(())
    });
    eventually("the launcher's end", || (launchers() == 0).then_some(()));
    bed.apply(&crate::scene::fleet(""), &[]).ok();
    assert_eq!(crate::scene::calls(&bed, "clone")[0]["preloaded"], true);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_sighting_does_not_bring_back_a_vm_that_its_node_has_reported_moved() {
    let bed = Bed::up(&["--nodes", "2"]);
    bed.image("a.qcow2", 64);
    bed.apply(&on("pve2", 1), &[]).ok();
    for node in ["pve1", "pve2"] {
        bed.sandbox("kill", &[node]).ok();
    }
    let channel = connect(&bed.on("pve2", "var/lib/drover-agent/credentials.toml"), WIDE).await;
    let (say, said) = tokio::sync::mpsc::unbounded_channel();
    let said = stream::unfold(said, |mut said| async { Some((said.recv().await?, said)) });
    let say = |body| say.send(pb::AgentMessage { body: Some(body) }).unwrap();
    say(Up::Hello(drover_e2e::hello()));
    let mut heard = AgentsClient::new(channel).attach(said).await.unwrap().into_inner();
    let mut next_vm = async || match heard.message().await.unwrap().unwrap().body {
        Some(Down::Assignment(it)) => it.orders.into_iter().find(|it| !it.fleet.is_empty()),
        other => panic!("{other:?}"),
    };
    let known = next_vm().await.unwrap().known.unwrap();
    say(Up::Sightings(pb::Sightings { uids: vec![known.uid.clone()] }));
    let moved = pb::Report { state: pb::report::State::Moved.into(), node: "pve1".into(), ..known };
    say(Up::Reports(pb::Reports { list: vec![moved] }));
    let withdrawn = tokio::time::timeout(std::time::Duration::from_secs(60), next_vm()).await;
    assert_eq!(withdrawn.unwrap(), None);
    assert_eq!(bed.status()[0].node, "pve1");
}
