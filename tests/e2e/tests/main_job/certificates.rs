//! Certificates that last seconds: renewal, expiry, and the ways back.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use drover_e2e::{Bed, Ran, binary, eventually};
use drover_proto::pb::operators_client::OperatorsClient;
use drover_proto::pb::renewal_client::RenewalClient;
use drover_proto::{Certificate, Credentials, NewKey, SERVER_NAME, now_ms, pb};
use futures_util::{StreamExt, stream};
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::rustls::{self, ClientConfig, ClientConnection, RootCertStore};

use crate::fleet;
use crate::trust::{agent, config, joins, log, token};

/// Restarts the coordinator with these lines as its `[certificates]`.
fn set_lifetimes(bed: &Bed, lines: &str) {
    let path = bed.dir().join("coordinator/coordinator.toml");
    let text = fs::read_to_string(&path).unwrap();
    let others = text.split("\n[certificates]").next().unwrap();
    fs::write(path, format!("{others}\n[certificates]\n{lines}\n")).unwrap();
    bed.sandbox("kill", &["coordinator"]).ok();
    bed.sandbox("start", &["coordinator"]).ok();
}

fn held(credentials: &Credentials) -> Certificate {
    Certificate::from_pem(&credentials.certificate).unwrap()
}

fn await_end(certificate: &Certificate) {
    eventually("the certificate's end", || {
        (now_ms() > certificate.expires_ms + 1000).then_some(())
    });
}

/// What the coordinator shows in a handshake, verified against the CA.
fn coordinator_s(credentials: &Credentials) -> Certificate {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(credentials.ca.as_bytes()).unwrap()).unwrap();
    #[expect(deprecated, reason = "ring is our one provider")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let name = SERVER_NAME.try_into().unwrap();
    let mut tls = ClientConnection::new(Arc::new(config.with_no_client_auth()), name).unwrap();
    tls.complete_io(&mut std::net::TcpStream::connect(&credentials.addresses[0]).unwrap()).unwrap();
    Certificate::from_der(&tls.peer_certificates().unwrap()[0]).unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_apply_and_an_upload_run_across_several_renewals() {
    let bed = Bed::up(&["--nodes", "2", "--no-agent", "pve2"]);
    bed.image("a.qcow2", 64);
    let other = bed.image("b.qcow2", 64);
    let sum = Ran::of(Command::new("sha256sum").arg(&other)).ok().stdout;
    bed.write("fleet.yaml", fleet("web: { count: 4, image: ./a.qcow2, storage: local-lvm }"));
    bed.fault(&["pause", "create", "begin"]);
    set_lifetimes(&bed, "node = '6s'\noperator = '6s'\ncoordinator = '6s'");
    // Unlike pve1, this one connects with a certificate that ends while it works.
    bed.sandbox("start", &["pve2"]).ok();
    bed.await_agents();
    let connections =
        || ["pve1", "pve2"].map(|node| log(&bed, node).matches("connected to the").count());
    let before = connections();

    bed.drover(&["operator", "add", "ci"]).ok();
    let first = config(&bed, "ci.toml");
    let mut client = OperatorsClient::new(first.connect().await.unwrap());
    let mut apply =
        bed.drover_command(&["--config", "ci.toml", "apply", "fleet.yaml", "--yes", "--json"]);
    let apply = apply.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let bytes = fs::read(other).unwrap();
    let chunk = |data: &[u8]| pb::UploadChunk {
        key: sum[..64].to_owned(),
        total_bytes: bytes.len() as u64,
        data: data.to_vec(),
    };
    let (rest, later) = tokio::sync::oneshot::channel();
    let chunks =
        stream::iter([chunk(&bytes[..4096])]).chain(stream::once(async { later.await.unwrap() }));
    let upload = tokio::spawn(async move { client.upload(chunks).await });
    bed.fault(&["wait", "create", "begin"]);

    let mut serials: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    eventually("three renewals of every certificate", || {
        let now = [
            ("pve1", held(&agent(&bed, "pve1"))),
            ("pve2", held(&agent(&bed, "pve2"))),
            ("ci", held(&config(&bed, "ci.toml"))),
            ("coordinator", coordinator_s(&first)),
        ];
        for (whose, certificate) in now {
            serials.entry(whose).or_default().insert(certificate.serial);
        }
        serials.values().all(|seen| seen.len() > 3).then_some(())
    });
    await_end(&held(&first));
    bed.fault(&["resume", "create", "begin"]);
    rest.send(chunk(&bytes[4096..])).unwrap();

    upload.await.unwrap().unwrap();
    let applied = Ran::from(apply.wait_with_output().unwrap()).ok();
    let ready = applied.vms().into_iter().filter(|vm| vm.phase == "Ready").map(|vm| vm.node);
    let mut nodes = Vec::from_iter(ready);
    nodes.sort();
    assert_eq!(nodes, ["pve1", "pve1", "pve2", "pve2"]);
    assert!(!applied.stderr.contains("lost the coordinator"), "{}", applied.stderr);
    assert_eq!(connections(), before);
    assert_ne!(config(&bed, "ci.toml").key, first.key);
}

#[tokio::test]
async fn a_renewal_whose_answer_is_lost_takes_nothing_away() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.sandbox("kill", &["pve1"]).ok();
    let own = agent(&bed, "pve1");
    let mut client = RenewalClient::new(own.connect().await.unwrap());
    for _ in 0..3 {
        let csr_pem = NewKey::generate().unwrap().csr_pem;
        let request = pb::RenewRequest { csr_pem, held_pem: own.certificate.clone(), now: true };
        assert_ne!(client.renew(request).await.unwrap().into_inner().certificate_pem, "");
    }
    // Returns only once the agent is connected.
    bed.sandbox("up", &[]).ok();
    assert_eq!(agent(&bed, "pve1").certificate, own.certificate);
}

#[test]
fn a_node_that_was_off_past_its_certificate_s_end_comes_back_with_its_vms() {
    let bed = Bed::up(&["--nodes", "1", "--no-agent", "pve1"]);
    let mut join = Command::new(binary("drover-agent"));
    Ran::of(
        join.args(["join", &token(&bed), "--cluster", "east", "--root"]).arg(bed.on("pve1", "")),
    )
    .ok();
    bed.write("sandbox/run/pve1.joined", "");
    bed.sandbox("start", &["pve1"]).ok();
    eventually("the agent", || log(&bed, "pve1").contains("connected to the").then_some(()));
    bed.image("a.qcow2", 64);
    let file = fleet("web: { image: ./a.qcow2, storage: local-lvm }");
    let vmid = bed.apply(&file, &[]).ok().vms()[0].vmid;
    let vm = || (bed.guest(vmid), bed.process_of(vmid).unwrap());
    let before = vm();

    set_lifetimes(&bed, "node = '3s'");
    eventually("a short certificate, on record", || {
        let found = bed.drover(&["doctor", "--json"]).json()["findings"].take();
        let message = found[0]["message"].as_str()?;
        (message.starts_with("its certificate") && !message.contains("days")).then_some(())
    });
    bed.sandbox("kill", &["pve1"]).ok();
    set_lifetimes(&bed, "");
    await_end(&held(&agent(&bed, "pve1")));
    bed.sandbox("start", &["pve1"]).ok();
    let said = eventually("the agent's word", || {
        Some(log(&bed, "pve1")).filter(|log| log.contains("expired at"))
    });
    assert!(said.contains("`drover token`"), "{said}");
    bed.drover(&["doctor"]).exits(1).says("its certificate has expired").says("drover token");

    // With neither a restart nor `--cluster`.
    joins(&bed, "pve1", &token(&bed)).ok().says("Joined as east/pve1");
    bed.await_vm("web-1", |vm| vm.phase == "Ready");
    assert_eq!(vm(), before);
    bed.plan(&file, &["--check"]).ok();
}

#[test]
fn a_read_only_config_works_to_its_end_and_a_locked_out_operator_is_rescued() {
    let bed = Bed::up(&["--nodes", "1"]);
    set_lifetimes(&bed, "operator = '9s'");
    let run = |config: &str, words: &[&str]| bed.drover(&[&["--config", config], words].concat());
    let secret = bed.drover(&["operator", "add", "ci", "--out", "-"]).ok().stdout;
    bed.write("copy.toml", &secret);
    fs::set_permissions(bed.write("secret.toml", &secret), PermissionsExt::from_mode(0o400))
        .unwrap();
    run("copy.toml", &["operator", "renew"]).ok();
    assert_ne!(config(&bed, "copy.toml").key, config(&bed, "secret.toml").key);

    eventually("a warning", || {
        run("secret.toml", &["status"]).ok().stderr.contains("read-only").then_some(())
    });
    assert_eq!(fs::read_to_string(bed.path("secret.toml")).unwrap(), secret);
    await_end(&held(&config(&bed, "secret.toml")));
    run("secret.toml", &["status"]).exits(1).says("expired at").says("drover operator rescue");
    bed.drover(&["doctor"]).ok().says("operator ci's certificate");

    set_lifetimes(&bed, "");
    let rescue = ["operator", "rescue", "--dir", "sandbox/coordinator"];
    bed.write("notes.toml", "mine");
    run("notes.toml", &rescue).exits(2).says("is no config for this coordinator");
    run("secret.toml", &rescue).ok();
    run("secret.toml", &["operator", "list"]).ok().says("the CA's owner");
    bed.drover(&["status"]).exits(1).says("has been replaced");
}
