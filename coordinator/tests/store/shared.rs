//! What only a store in PostgreSQL does: one leader among several, and TLS.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

use drover::store::{Postgres, Store, is_transient};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::{Database, assert_refused, candidate, connect, database, lead, token, tokens};

#[test]
fn one_leads_and_a_deposed_leader_writes_nothing() {
    let database = database();
    let (mut first, mut second) = (lead(&database.url()), connect(&database.url()));
    let standby = candidate("b:1");
    assert!(!second.try_to_lead(&standby).unwrap());
    assert_refused(second.commit(&[token("standby")]), "only the leader");
    let roster = standby.roster.borrow().clone();
    let roles = Vec::from_iter(roster.iter().map(|it| (it.addresses[0].as_str(), it.leads)));
    assert_eq!(roles, [("a:1", true), ("b:1", false)]);

    // Its session lives on, as it would behind a pooler, so only the term can stop it.
    first.commit(&[token("early")]).unwrap();
    database.sql("UPDATE drover.state SET term = term + 1");
    assert!(first.commit(&[token("late")]).is_err());
    assert!(!first.lease().holds());
    assert_eq!(tokens(&mut second), ["early"]);

    let stranger = Postgres::connect(&database.url().parse().unwrap(), "stranger").unwrap();
    assert_refused(stranger.contents(), "other keys");
    second.retire().unwrap();
    assert_refused(second.try_to_lead(&standby), "were moved");
}

#[test]
fn a_leader_that_the_servers_timers_miss_is_ousted() {
    let database = database();
    let mut psql = database.psql("drover", "drover");
    let psql = psql.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut stuck = psql.spawn().unwrap();
    let take = "UPDATE drover.state SET pid = pg_backend_pid(), beat = now();
                SELECT pg_try_advisory_lock(x'64726f766572'::bigint);";
    writeln!(stuck.stdin.as_ref().unwrap(), "{take}").unwrap();
    assert_eq!(BufReader::new(stuck.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "t");

    assert!(!connect(&database.url()).try_to_lead(&candidate("b:1")).unwrap());
    assert_eq!(database.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"), "1");
    database.sql("UPDATE drover.state SET beat = now() - interval '1 minute'");
    lead(&database.url());
    stuck.wait().unwrap();
}

#[test]
fn a_commit_whose_answer_is_lost_ends_the_lead() {
    static ARMED: AtomicBool = AtomicBool::new(false);
    let (database, proxy) = (database(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (port, proxy_port) = (database.port, proxy.local_addr().unwrap().port());
    std::thread::spawn(move || {
        let (client, server) =
            (proxy.accept().unwrap().0, TcpStream::connect(("127.0.0.1", port)).unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &client, &mut &server));
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = (&server).read(&mut buffer) {
                let committed = buffer[..length].windows(6).any(|word| word == b"COMMIT");
                if committed && ARMED.load(Ordering::SeqCst) {
                    break;
                }
                _ = (&client).write_all(&buffer[..length]);
            }
            _ = (client.shutdown(Shutdown::Both), server.shutdown(Shutdown::Both));
        });
    });
    let mut first = lead(&database.url().replace(&format!(":{port}/"), &format!(":{proxy_port}/")));
    ARMED.store(true, Ordering::SeqCst);
    assert!(first.commit(&[token("stored")]).is_err());
    assert!(!first.lease().holds());
    assert_eq!(tokens(&mut lead(&database.url())), ["stored"]);
}

#[test]
fn tls_is_checked_as_far_as_the_url_asks() {
    let database = Database::up();
    let attempt = |host: &str, query: &str| {
        let url = database.url().replace("@127.0.0.1", &format!("@{host}"));
        Postgres::connect(&format!("{url}?hostaddr=127.0.0.1&{query}").parse()?, "owner")
    };
    assert_refused(attempt("db.test", "sslmode=require"), "does not support TLS");
    let wrong = attempt("db.test", "password=guess").err().unwrap();
    assert!(!is_transient(&wrong), "{wrong:#}");
    database.stop();
    assert!(is_transient(&attempt("db.test", "").err().unwrap()));

    let authority = |file: &str| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        (database.write(file, &issuer.pem()).display().to_string(), issuer)
    };
    let ((ours, issuer), (theirs, _)) = (authority("ours.pem"), authority("theirs.pem"));
    let (key, params) = (KeyPair::generate().unwrap(), CertificateParams::new(["db.test".into()]));
    database.write("server.crt", &params.unwrap().signed_by(&key, &issuer).unwrap().pem());
    database.write("server.key", &key.serialize_pem());
    database.write("pg_hba.conf", "hostssl all all 127.0.0.1/32 scram-sha-256\n");
    database.start("-c ssl=on");

    let verify = |mode: &str, roots: &str| format!("sslmode={mode}&sslrootcert={roots}");
    attempt("db.test", "").unwrap();
    attempt("db.test", &verify("verify-full", &ours)).unwrap();
    attempt("other.test", &verify("verify-ca", &ours)).unwrap();
    assert_refused(attempt("db.test", "sslmode=disable"), "no encryption");
    assert_refused(attempt("other.test", &verify("verify-full", &ours)), "not valid for name");
    for mode in ["require", "verify-ca", "verify-full"] {
        assert_refused(attempt("db.test", &verify(mode, &theirs)), "invalid peer certificate");
    }
    assert!(attempt("db.test", "sslmode=verify-full").is_err());
}

/// A key and a self-signed certificate, made as the PostgreSQL manual says.
fn self_signed(options: &[&str]) -> Option<String> {
    let mut openssl = std::process::Command::new("openssl");
    openssl.args("req -new -x509 -nodes -subj /CN=db.test -keyout /dev/stdout".split(' '));
    let output = openssl.args(options).output().unwrap();
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
}

#[test]
fn old_and_self_signed_certificates_are_taken_as_psql_takes_them() {
    let database = Database::up();
    database.write("pg_hba.conf", "hostssl all all 127.0.0.1/32 scram-sha-256\n");
    let serve = |pem: &str, protocol: &str| {
        database.stop();
        database.write("server.key", pem);
        let certificate = database.write("server.crt", pem);
        database.start(&format!("-c ssl=on -c ssl_max_protocol_version={protocol}"));
        certificate.display().to_string()
    };
    let attempt = |query: &str| {
        let url = database.url().replace("@127.0.0.1", "@db.test");
        Postgres::connect(&format!("{url}?hostaddr=127.0.0.1&{query}").parse()?, "owner")
    };
    let named = self_signed(&["-addext", "subjectAltName=DNS:db.test"]).unwrap();
    let other = database.write("other.pem", &named).display().to_string();
    // OpenSSL 3.2 and later write version 1 only when told to.
    let bare = ["-x509v1", "-config", "/dev/null"];
    let old = self_signed(&bare).or_else(|| self_signed(&bare[1..])).unwrap();
    for protocol in ["TLSv1.2", "TLSv1.3"] {
        let own = serve(&old, protocol);
        attempt("").unwrap();
        attempt(&format!("sslmode=verify-ca&sslrootcert={own}")).unwrap();
        assert_refused(attempt(&format!("sslmode=verify-full&sslrootcert={own}")), "verify-ca");
        assert_refused(attempt(&format!("sslrootcert={other}")), "X.509 version 1");
    }
    let own = serve(&named, "TLSv1.3");
    attempt(&format!("sslmode=verify-full&sslrootcert={own}")).unwrap();
    serve(&self_signed(&["-addext", "subjectAltName=DNS:db.test"]).unwrap(), "TLSv1.3");
    assert_refused(attempt(&format!("sslrootcert={other}")), "invalid peer certificate");
}
