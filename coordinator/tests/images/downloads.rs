//! Downloads and probes over HTTP.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use drover::fleet::ChecksumSpec;
use drover::images::{Checksum, Http, Probe, Settings, probe_url, resolve_checksum, verify_local};
use drover_proto::Size;
use drover_proto::pb::Reason::{ImageUnavailable, InvalidConfiguration};

use crate::bench::{Bench, assert_fails, noise, sha256};
use crate::server::{Request, Server, cut, file, reply};

const TAG: &str = "\"1\"";

fn image(version: u8) -> Vec<u8> {
    noise(version, 300_000)
}

fn serving(data: Vec<u8>) -> Server {
    Server::start(move |request, _| file(request, &data, TAG))
}

fn impatient() -> Bench {
    Bench::with(Settings { retries: 1, ..Settings::default() })
}

#[tokio::test]
async fn a_redirect_is_followed_without_the_credentials() {
    let (bench, mirror) = (Bench::new(), serving(image(1)));
    let location = format!("location: {}\r\n", mirror.url());
    let front = Server::start(move |_, _| reply("302 Found", &location, b""));
    let url = front.url().replace("://", "://user:hunter2@") + "?token=hunter2";
    assert_eq!(bench.download(&url).await.unwrap().sha256, sha256(&image(1)));
    assert!(front.requests()[0].header("authorization").is_some());
    let passed_on = &mirror.requests()[0];
    assert_eq!((passed_on.header("authorization"), passed_on.header("referer")), (None, None));
    let progress = *bench.progress.borrow();
    assert_eq!((progress.done_bytes, progress.total_bytes), (300_000, 300_000));
}

#[tokio::test]
async fn concurrent_and_later_calls_share_one_download() {
    let (bench, server) = (Bench::new(), serving(image(1)));
    let url = server.url();
    let (first, second) = tokio::join!(bench.download(&url), bench.download(&url));
    assert_eq!(first.clone().unwrap(), second.unwrap());
    assert_eq!(bench.download(&url).await, first);
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn failures_name_their_cause_and_no_credentials() {
    for (answer, words, tries) in [
        (reply("404 Not Found", "", b"<html>"), "404 Not Found", 1),
        (reply("403 Forbidden", "", b""), "403 Forbidden", 1),
        (reply("503 Service Unavailable", "", b""), "503 Service Unavailable", 2),
        (reply("302 Found", "location: /x?hunter2\r\n", b""), "too many redirects", 11),
        (vec![], "connection closed", 2),
    ] {
        let (bench, server) = (impatient(), Server::start(move |_, _| answer.clone()));
        let url = server.url().replace("://", "://user:hunter2@") + "?token=hunter2";
        let failure = bench.download(&url).await.unwrap_err();
        assert_eq!((server.requests().len(), bench.files_in_store()), (tries, 0), "{failure}");
        for failure in [failure, probe_url(&bench.http(), &url).await.unwrap_err()] {
            assert!(failure.message.contains(&server.url()), "{failure}");
            assert!(!format!("{failure:?}").contains("hunter2"), "{failure}");
            assert_fails::<()>(Err(failure), ImageUnavailable, words);
        }
    }
    let unparsed = Bench::new().download("http://user:hunter2@[bad/x?hunter2").await;
    assert_fails(unparsed, InvalidConfiguration, "`[bad/x` is not an http");
}

#[tokio::test]
async fn a_connection_that_keeps_breaking_resumes_while_it_makes_progress() {
    let bench = impatient();
    let data = bench.make("gzip <disk.raw >img");
    let expected = sha256(&data);
    let server = Server::start(move |request, _| cut(file(request, &data, TAG), 100_000));
    assert_eq!(bench.download(&server.url()).await.unwrap().sha256, expected);
    let requests = server.requests();
    assert_eq!(requests.len(), 4);
    assert!(requests[1..].iter().all(|request| request.header("if-range") == Some(TAG)));
}

#[tokio::test]
async fn a_file_that_changes_midway_is_never_spliced() {
    type Answer = fn(&Request, &[u8]) -> Vec<u8>;
    let ignoring_if_range: Answer =
        |request, data| file(&Request(request.0.replace("if-range", "x")), data, "\"2\"");
    let without_ranges: Answer = |_, data| reply("200 OK", "", data);
    for answer in [|request, data| file(request, data, "\"2\""), ignoring_if_range, without_ranges]
        as [Answer; 3]
    {
        let server = Server::start(move |request, earlier| match earlier {
            0 => cut(file(request, &image(1), TAG), 100_000),
            _ => answer(request, &image(2)),
        });
        let bench = Bench::new();
        assert_eq!(bench.download(&server.url()).await.unwrap().sha256, sha256(&image(2)));
        assert_eq!(std::fs::read(bench.stored()).unwrap(), image(2));
    }
}

#[tokio::test]
async fn a_server_that_never_finishes_is_given_up_on() {
    let (bench, server) =
        (impatient(), Server::start(|_, _| cut(reply("200 OK", "", &image(1)), 100_000)));
    assert_fails(bench.download(&server.url()).await, ImageUnavailable, "cannot fetch");
    assert_eq!((server.requests().len(), bench.files_in_store()), (2, 0));
}

#[tokio::test]
async fn silence_ends_a_download() {
    let bench = Bench::with(Settings { retries: 0, silence_seconds: 1, ..Settings::default() });
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/x", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut socket, _) = listener.accept()?;
        socket.read_exact(&mut [0])?;
        socket.write_all(&cut(reply("200 OK", "", &image(1)), 1000))?;
        socket.read_to_end(&mut Vec::new())
    });
    assert_fails(bench.download(&url).await, ImageUnavailable, "went silent");
}

#[tokio::test]
async fn a_probe_tells_the_virtual_size_from_the_head() {
    let bench = Bench::new();
    let large = "as qcow2; qemu-img resize img 10G";
    for (script, packed) in [
        (large, false),
        ("qemu-img create -f vhdx img 10G", false),
        (&format!("{large}; bzip2 <img >z; mv z img"), true),
    ] {
        let data = bench.make(script);
        let expected = Probe {
            packed,
            virtual_size: Some(Size::from_gib(10)),
            download_size: Some(Size(data.len() as u64)),
        };
        let whole = reply("200 OK", "", &data);
        for server in [serving(data), Server::start(move |_, _| whole.clone())] {
            assert_eq!(
                probe_url(&bench.http(), &server.url()).await.as_ref(),
                Ok(&expected),
                "{script}"
            );
            assert_eq!(server.requests().len(), 1);
        }
    }
}

#[tokio::test]
async fn a_page_served_with_success_is_still_named() {
    let (bench, server) = (Bench::new(), serving(b"<html>Sign in</html>".to_vec()));
    assert_fails(
        probe_url(&bench.http(), &server.url()).await,
        InvalidConfiguration,
        "an HTML page",
    );
    assert_fails(bench.download(&server.url()).await, InvalidConfiguration, "an HTML page");
}

#[tokio::test]
async fn a_list_made_by_sha256sum_gives_the_checksum() {
    let bench = Bench::new();
    for options in ["", "--binary", "--tag"] {
        let server = serving(bench.make(&format!("sha256sum {options} a ./b >img")));
        let (spec, url) = (ChecksumSpec::List(server.url()), format!("{}/v1/b?x=a", server.origin));
        let found = resolve_checksum(&bench.http(), &spec, &url).await;
        assert_eq!(found, Ok(Checksum::Sha256(sha256(&noise(2, 100_000)))));
    }
    let server = serving(vec![b'a'; 5 << 20]);
    let found = resolve_checksum(&bench.http(), &ChecksumSpec::List(server.url()), "b").await;
    assert_fails(found, InvalidConfiguration, "too long for a checksum list");
}

#[tokio::test]
async fn the_one_entry_of_an_image_s_own_list_counts_whatever_build_it_names() {
    let bench = Bench::new();
    let resolve = async |list: &str, name: &str| {
        let server = serving(list.into());
        let spec = ChecksumSpec::List(format!("{}/{name}", server.origin));
        resolve_checksum(&bench.http(), &spec, &format!("{}/os-Current.img", server.origin)).await
    };
    let (sum, other) = (sha256(&image(1)), sha256(&image(2)));
    let list = format!("{sum}  os-Build7.3.img\n");
    let found = resolve(&list, "os-Current.img.sha256").await.unwrap();
    assert_eq!(found, Checksum::Sha256(sum));
    let replaced = drover_proto::pb::LocalImage { sha256: other.clone(), ..Default::default() };
    assert_fails(verify_local(&replaced, &found, "os"), InvalidConfiguration, "fails its checksum");

    let two = format!("{list}{other}  os-Build7.4.img\n");
    for (list, name) in [(&two, "os-Current.img.sha256"), (&list, "SHA256SUMS")] {
        assert_fails(
            resolve(list, name).await,
            InvalidConfiguration,
            "no checksum for `os-Current",
        );
    }
}

#[tokio::test]
async fn https_with_a_private_ca() {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "private");
    let (ca_key, key) = (rcgen::KeyPair::generate().unwrap(), rcgen::KeyPair::generate().unwrap());
    let ca = authority.self_signed(&ca_key).unwrap();
    let leaf = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    let leaf = leaf.signed_by(&key, &rcgen::Issuer::new(authority, ca_key)).unwrap();
    let key = key.serialize_der().try_into().unwrap();
    // Making a client installs the process's crypto provider.
    let mut bench = Bench::new();
    bench.http();
    let provider = Arc::clone(rustls::crypto::CryptoProvider::get_default().unwrap());
    let tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![leaf.der().clone()], key);
    let server =
        Server::with_tls(Some(Arc::new(tls.unwrap())), |request, _| file(request, &image(1), TAG));

    let failure = bench.download(&server.url()).await.unwrap_err();
    assert!(failure.hint.contains("ca_file"), "{failure:?}");
    bench.settings.ca_file = Some(bench.path("ca.pem"));
    bench.write("ca.pem", b"not a certificate");
    assert_fails(
        Http::new(&bench.settings).map(drop),
        InvalidConfiguration,
        "holds no PEM certificate",
    );
    bench.write("ca.pem", ca.pem().as_bytes());
    assert_eq!(bench.download(&server.url()).await.unwrap().sha256, sha256(&image(1)));
}

/// Runs itself again, since a process cannot safely change its own environment.
#[tokio::test]
async fn proxy_variables_are_honoured() {
    const CHILD: &str = "DROVER_TEST_URL";
    if let Ok(url) = std::env::var(CHILD) {
        Bench::new().download(&url).await.unwrap();
        return;
    }
    let (origin, proxy) = (serving(image(1)), serving(image(1)));
    for (no_proxy, requests) in [("", (0, 1)), ("127.0.0.1", (1, 1))] {
        let output = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "downloads::proxy_variables_are_honoured"])
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "TMPDIR"))
            .envs([
                (CHILD, origin.url().as_str()),
                ("http_proxy", &proxy.origin),
                ("no_proxy", no_proxy),
            ])
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!((origin.requests().len(), proxy.requests().len()), requests);
    }
    assert!(proxy.requests()[0].0.starts_with(&format!("get {} ", origin.url())));
}
