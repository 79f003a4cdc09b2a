//! What Prometheus and health probes are told.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::process::Command;

use drover_e2e::{Bed, Ran, eventually, repository};
use drover_proto::{Credentials, SERVER_NAME};
use tonic::Request;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::{Running, find, fleet, http};

/// Prometheus's own strict parser, from Debian's python3-prometheus-client.
const PARSE: &str = "import sys, prometheus_client.openmetrics.parser as parser
list(parser.text_string_to_metric_families(open(sys.argv[1]).read()))";

/// Each series, as it is written, with its value.
fn scrape(bed: &Bed, address: &str) -> BTreeMap<String, f64> {
    let (status, answer) = http(address, "GET /metrics", &[]);
    assert!(status == 200 && answer.contains("content-type: application/openmetrics-text"));
    let text = answer.split_once("\r\n\r\n").unwrap().1;
    bed.write("metrics.txt", text);
    let samples = text.lines().filter(|line| !line.starts_with('#'));
    let samples = samples.map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
}

fn log(bed: &Bed) -> String {
    fs::read_to_string(bed.dir().join("logs/coordinator.log")).unwrap()
}

/// Gives their address.
fn restart_with_metrics(bed: &Bed, setting: &str) -> (Running, String) {
    let file = bed.dir().join("coordinator/coordinator.toml");
    let before = fs::read_to_string(&file).unwrap();
    fs::write(file, format!("{setting}\n{before}\n[metrics]\nlisten = '127.0.0.1:0'\n")).unwrap();
    bed.sandbox("kill", &["coordinator"]).ok();
    let output = fs::File::create(bed.dir().join("logs/coordinator.log")).unwrap();
    let mut serve = bed.drover_command(&["serve", "--dir", "sandbox/coordinator"]);
    let running = Running(serve.stderr(output).spawn().unwrap());
    let said = eventually("metrics", || Some(log(bed)).filter(|log| log.contains("/metrics\n")));
    (running, find(r"metrics at http://(\S+)/metrics", &said))
}

#[test]
fn metrics_are_off_until_asked_for_and_then_follow_a_fleet() {
    let bed = Bed::up(&["--nodes", "1"]);
    assert!(!log(&bed).contains("metrics at"));
    let (_coordinator, address) = restart_with_metrics(&bed, "");
    let shows = |wanted: &[(&str, u8)]| {
        eventually(&format!("{wanted:?}"), || {
            let now = scrape(&bed, &address);
            let holds = |(series, value): &(&str, u8)| {
                now.get(&format!("drover_{series}")) == Some(&f64::from(*value))
            };
            wanted.iter().all(holds).then_some(now)
        })
    };
    let (failures, connected) = (
        r#"vm_failures_total{reason="TaskFailed"}"#,
        r#"node_connected{cluster="main",node="pve1"}"#,
    );
    shows(&[("leader", 1), (connected, 1), (failures, 0), ("imports", 0)]);
    let (status, health) = http(&address, "GET /healthz", &[]);
    assert!(status == 200 && health.ends_with("leader\n"), "{health}");

    bed.image("a.qcow2", 64);
    bed.fault(&["pause", "create", "begin"]);
    bed.fault(&["fail", "start", "no", "--vmid", "701"]);
    bed.apply(&fleet("f", "web: { count: 2, vmid: 700, image: ./a.qcow2 }"), &["--detach"]).ok();
    shows(&[(r#"vms{fleet="f",phase="Pending"}"#, 2), ("imports", 1)]);
    bed.fault(&["resume", "create", "begin"]);
    let all = shows(&[
        (r#"vms{fleet="f",phase="Pending"}"#, 0),
        (r#"vms{fleet="f",phase="Ready"}"#, 1),
        (r#"vms_failed{fleet="f",reason="TaskFailed"}"#, 1),
        (failures, 1),
        ("imports", 0),
        ("import_seconds_count", 1),
        ("vm_work_seconds_count", 1),
        (r#"vm_stage_seconds_count{stage="image"}"#, 1),
    ]);
    Ran::of(Command::new("/usr/bin/python3").args(["-c", PARSE]).arg(bed.path("metrics.txt"))).ok();
    assert!(all.keys().all(|series| !series.contains("web")), "{all:?}");

    // The manual names every metric, and no other.
    let manual = fs::read_to_string(repository().join("docs/monitoring.md")).unwrap();
    let names = |text: &str| {
        let name = regex::Regex::new(r"(drover_\w+?)(_bucket|_sum|_count)?\b").unwrap();
        std::collections::BTreeSet::from_iter(name.captures_iter(text).map(|it| it[1].to_owned()))
    };
    assert_eq!(names(&manual), names(&Vec::from_iter(all.into_keys()).join(" ")));

    let misplaced = r#"vms_misplaced{fleet="f"}"#;
    shows(&[(misplaced, 0)]);
    bed.apply(&fleet("f", "web: { count: 2, vmid: 700, image: ./a.qcow2, spread: node }"), &[])
        .ok();
    shows(&[(misplaced, 2)]);

    bed.drover(&["destroy", "f", "--yes"]).ok();
    bed.sandbox("kill", &["pve1"]).ok();
    let left = shows(&[(connected, 0), (failures, 1)]);
    assert!(left.keys().all(|series| !series.contains("fleet=")), "{left:?}");
}

/// What the standard gRPC check answers. Unlike the CLI, it does not look for the leader.
async fn health(bed: &Bed) -> i32 {
    let Credentials { addresses, ca, certificate, key, .. } =
        Credentials::load(&bed.dir().join("drover.toml")).unwrap();
    let tls = ClientTlsConfig::new()
        .domain_name(SERVER_NAME)
        .ca_certificate(Certificate::from_pem(ca))
        .identity(Identity::from_pem(certificate, key));
    let endpoint = Endpoint::from_shared(format!("https://{}", addresses[0])).unwrap();
    let channel = endpoint.tls_config(tls).unwrap().connect().await.unwrap();
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    // The answer's one field reads as a bare number.
    let codec = tonic_prost::ProstCodec::<(), i32>::default();
    let check = "/grpc.health.v1.Health/Check".parse().unwrap();
    client.unary(Request::new(()), check, codec).await.unwrap().into_inner()
}

#[tokio::test]
async fn only_the_leader_passes_the_health_checks() {
    const SERVING: i32 = 1;
    const NOT_SERVING: i32 = 2;
    let bed = Bed::up(&["--nodes", "1"]);
    assert_eq!(health(&bed).await, SERVING);

    // A database that never answers leaves a coordinator standing by.
    let database = TcpListener::bind("127.0.0.1:0").unwrap();
    let store = format!("store = 'postgres://drover@{}/drover'", database.local_addr().unwrap());
    let (_coordinator, address) = restart_with_metrics(&bed, &store);
    assert_eq!(health(&bed).await, NOT_SERVING);
    let (status, answer) = http(&address, "GET /healthz", &[]);
    assert!(status == 503 && answer.ends_with("standby\n"), "{answer}");
    let series = scrape(&bed, &address);
    assert_eq!(series["drover_leader"], 0.);
    assert!(series.keys().all(|name| !name.starts_with("drover_node")), "{series:?}");
}
