//! Operators who are added, limited and revoked, and nodes that are revoked.

use std::process::{Command, Stdio};
use std::time::Duration;

use drover_e2e::{Bed, Ran, eventually};
use drover_proto::pb;
use drover_proto::pb::agent_message::Body as Up;
use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::pb::monitor_client::MonitorClient;
use drover_proto::pb::operators_client::OperatorsClient;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tonic::Streaming;

use crate::fleet;
use crate::trust::{agent, config, joins, log, token};

const WEB: &str = "web: { image: ./a.qcow2, storage: local-lvm }";

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_revoked_operator_s_watch_and_upload_end_at_once() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.drover(&["operator", "revoke", "admin"]).exits(2).says("the last operator");
    bed.drover(&["operator", "add", "eye", "--viewer"]).ok();
    bed.drover(&["operator", "revoke", "admin"]).exits(2).says("the last operator");
    bed.drover(&["operator", "add", "admin", "--viewer", "--replace"]).exits(2);
    bed.drover(&["operator", "add", "ann"]).ok();
    bed.drover(&["operator", "add", "ann"]).exits(2).says("it exists");
    bed.drover(&["operator", "add", "ann", "--out", "x"]).exits(2).says("--replace");
    let as_ann = |words: &[&str]| bed.drover(&[&["--config", "ann.toml"], words].concat());

    // The first operator's certificate is as 0.1 made them.
    bed.image("a.qcow2", 64);
    bed.fault(&["pause", "create", "begin"]);
    bed.apply(&fleet(WEB), &["--detach"]).ok();
    let kept = token(&bed);
    let mut command = bed.drover_command(&["watch", "--json"]);
    let mut command = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(command.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let mut client =
        OperatorsClient::new(config(&bed, "sandbox/drover.toml").connect().await.unwrap());
    let chunk = pb::UploadChunk { key: "0".repeat(64), total_bytes: 1 << 20, data: vec![1] };
    let (mut uploader, chunks) = (client.clone(), stream::iter([chunk]).chain(stream::pending()));
    let upload = tokio::spawn(async move { uploader.upload(chunks).await });
    let mut watch = client.watch(pb::Target::default()).await.unwrap().into_inner();
    watch.message().await.unwrap().unwrap();
    assert!(!upload.is_finished());

    as_ann(&["operator", "revoke", "admin"]).ok();
    eventually("the end of the upload", || upload.is_finished().then_some(()));
    assert!(upload.await.unwrap().is_err());
    assert!(breaks(watch).await);
    Ran::from(command.wait_with_output().unwrap()).exits(1).says("was revoked by ann");
    joins(&bed, "pve1", &kept).exits(1).says("withdrawn");

    // A name that is used again does not bring its old certificates back.
    as_ann(&["operator", "add", "admin"]).ok();
    bed.drover(&["status"]).exits(1).says("has been replaced");
    as_ann(&["operator", "revoke", "ann"]).ok();
    bed.sandbox("kill", &["coordinator"]).ok();
    std::fs::rename(bed.path("admin.toml"), bed.dir().join("drover.toml")).unwrap();
    bed.sandbox("start", &["coordinator"]).ok();
    as_ann(&["status"]).exits(1).says("was revoked by ann");
    let listed = bed.drover(&["operator", "list", "--json"]).ok().json();
    let listed = listed["operators"].as_array().unwrap().iter();
    assert_eq!(
        json!(Vec::from_iter(listed.map(|it| [&it["name"], &it["role"], &it["revoked"]]))),
        json!([["admin", "operator", false], ["ann", "operator", true], ["eye", "viewer", false]])
    );
}

#[tokio::test]
async fn a_revoked_agent_is_out_at_once_and_its_vms_stay_on_record() {
    let bed = Bed::up(&["--nodes", "2"]);
    bed.image("a.qcow2", 64);
    let file = fleet("web: { image: ./a.qcow2, storage: local-lvm, nodes: [pve1] }");
    let vmid = bed.apply(&file, &[]).ok().vms()[0].vmid;
    let process = bed.process_of(vmid).unwrap();

    bed.drover(&["node", "revoke", "pve1"]).ok();
    eventually("the agent turned away", || {
        log(&bed, "pve1").contains("is no longer valid for").then_some(())
    });
    assert_eq!(bed.status()[0].phase, "Unknown");
    let node = bed.drover(&["nodes", "--json"]).json()["nodes"][0].take();
    assert_eq!((&node["connected"], &node["revoked"]), (&json!(false), &json!(true)));
    bed.drover(&["doctor"]).exits(1).says("its certificate is revoked");
    joins(&bed, "pve1", &token(&bed)).ok();
    bed.await_vm("web-1", |vm| vm.phase == "Ready");
    assert_eq!(bed.process_of(vmid), Some(process));

    // An agent that would not hang up by itself, in the middle of more than a connection can buffer.
    let sum = Ran::of(Command::new("sha256sum").arg(bed.image("b.qcow2", 12 << 10))).ok().stdout;
    bed.fault(&["pause", "create", "begin"]);
    let other = "version: 1\nfleet: g\ngroups:\n  b: { image: ./b.qcow2, nodes: [pve2] }\n";
    bed.apply(other, &["--detach"]).ok();
    bed.fault(&["wait", "create", "begin"]);
    bed.sandbox("kill", &["pve2"]).ok();
    let hello = pb::AgentMessage { body: Some(Up::Hello(drover_e2e::hello())) };
    let mut client = AgentsClient::new(agent(&bed, "pve2").connect().await.unwrap());
    let said = stream::iter([hello]).chain(stream::pending());
    let heard = client.attach(said).await.unwrap().into_inner();
    let request = pb::PullImageRequest { key: sum[..64].to_owned(), ..Default::default() };
    let mut pulled = client.pull_image(request).await.unwrap().into_inner();
    pulled.message().await.unwrap().unwrap();
    bed.drover(&["node", "revoke", "pve2"]).ok();
    assert!(breaks(heard).await && breaks(pulled).await);
}

/// Rather than ending as it should, or not at all.
async fn breaks<T>(stream: Streaming<T>) -> bool {
    let broken = stream.any(|message| std::future::ready(message.is_err()));
    tokio::time::timeout(Duration::from_secs(60), broken).await == Ok(true)
}

#[tokio::test]
async fn a_limited_operator_neither_sees_nor_changes_another_fleet() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.image("a.qcow2", 64);
    bed.image("hidden.qcow2", 64);
    let of = |name: &str, group: &str| fleet(group).replace("fleet: f", &format!("fleet: {name}"));
    let theirs = of(
        "hidden",
        "hidden-a: { image: ./a.qcow2, storage: local-lvm, vmid: 700 }\n  \
         hidden-b: { image: ./hidden.qcow2, storage: local-lvm }",
    );
    bed.drover(&["operator", "add", "ci", "--fleets", "ci-*,lab"]).ok();
    let run = |line: &str| {
        bed.drover(&Vec::from_iter(
            ["--config", "ci.toml", "--json"].into_iter().chain(line.split(' ')),
        ))
    };
    bed.write("own.yaml", of("ci-1", WEB));
    run("apply own.yaml --yes").ok();
    bed.apply(&theirs, &[]).ok();
    bed.qm("pve1", &["create", "800", "--name", "hidden-mail"]).ok();
    bed.write("clash.yaml", of("lab", "web: { image: ./a.qcow2, storage: local-lvm, vmid: 700 }"));
    bed.write("take.yaml", of("lab", "web: { adopted: true, vmid: 800 }"));
    let before = bed.guests();

    for (line, code, shown) in [
        ("status", 0, "web-1"),
        ("watch", 0, "web-1"),
        ("inventory", 0, "web-1"),
        ("history --limit 1", 0, "ci-1"),
        ("nodes", 0, "web-1"),
        ("image list", 0, "ci-1/web-1"),
        ("doctor", 0, "quorum"),
        ("logs web-1", 0, "web-1"),
        ("explain web-1", 0, "web-1"),
        ("status nothing", 2, "there is ci-1"),
        ("status 700", 2, "NotFound"),
        ("logs 700", 2, "did you mean ci-1/web-1"),
        ("explain 700", 2, "NotFound"),
        ("destroy nothing --yes", 2, "there is ci-1"),
        ("plan clash.yaml", 2, "VMID 700 for web-1 is taken"),
        ("apply clash.yaml --yes", 2, "VMID 700 for web-1 is taken"),
        ("apply take.yaml --yes", 1, "adopting web-1 needs access to all fleets"),
        ("adopt --fleet lab --vmid 700,800 --yes", 2, "NotFound"),
        ("doctor --fix", 1, "access to all fleets"),
    ] {
        let ran = run(line).exits(code).says(shown);
        assert!(!(ran.stdout + &ran.stderr).contains("hidden"), "{line}");
    }
    // The answer does not tell whether there is such a fleet.
    for line in ["status X", "watch X", "history X", "logs X/hidden-a-1", "explain X/hidden-a-1"]
        .map(str::to_owned)
        .into_iter()
        .chain(["destroy", "stop", "replace", "release"].map(|verb| format!("{verb} X --yes")))
    {
        let answer = |name| run(&line.replace('X', name)).exits(2).stdout;
        assert_eq!(answer("hidden"), answer("nobody").replace("nobody", "hidden"), "{line}");
    }
    for line in ["plan fleet.yaml", "apply fleet.yaml --yes --count hidden-a=0 --allow delete"] {
        run(line).exits(1).says("is limited to the fleets ci-*, lab");
    }
    let mut monitor = MonitorClient::new(config(&bed, "ci.toml").connect().await.unwrap());
    let told = monitor.timelines(pb::TimelinesRequest::default()).await.unwrap().into_inner();
    assert_eq!(Vec::from_iter(told.timelines.iter().map(|it| it.fleet.as_str())), ["ci-1"]);
    assert_eq!(bed.guests(), before);
    run("destroy ci-1 --yes").ok();
}
