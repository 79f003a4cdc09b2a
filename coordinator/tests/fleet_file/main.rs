//! Fleet files, from the bytes on disk to the spec and its cloud-init documents.
#![cfg(test)]

mod cloud_init;
mod devices;
mod examples;
mod layers;
mod params;
mod refusals;
mod saving;
mod secrets;
mod user_data_forms;
mod values;

use base64::Engine;
use drover::fleet::{self, Fleet, Parsed, VmSpec};
use drover_proto::pb;
use proptest::test_runner::{Config, RngSeed};

const HEAD: &str = "version: 1\nfleet: lab\n";
const LAN: &str = "networks:\n  lan: {bridge: vmbr0, subnet: 192.0.2.0/24, gateway: 192.0.2.1}\n";

fn source(text: &str) -> pb::FleetSource {
    pb::FleetSource { text: text.into(), ..Default::default() }
}

fn local(text: &str) -> pb::LocalValue {
    pb::LocalValue { outcome: Some(pb::local_value::Outcome::Value(text.into())) }
}

/// `body` begins on line 3.
fn parse(body: &str) -> Parsed {
    fleet::parse(&source(&format!("{HEAD}{body}")))
}

/// A group `web` from an image, with `keys` beginning on line 6.
fn group(keys: &str) -> String {
    format!("groups:\n  web:\n    image: ./a.img\n{}", indented(keys, 4))
}

fn indented(text: &str, spaces: usize) -> String {
    text.lines().map(|line| format!("{:spaces$}{line}\n", "")).collect()
}

#[track_caller]
fn accepted(parsed: Parsed) -> Fleet {
    assert_eq!(parsed.errors, []);
    parsed.fleet.unwrap()
}

#[track_caller]
fn spec(keys: &str) -> VmSpec {
    VmSpec::clone(&accepted(parse(&group(keys))).groups[0].spec)
}

#[track_caller]
fn only(problems: &[pb::Problem], words: &str) -> pb::Problem {
    let [problem] = problems else { panic!("not one problem about {words}: {problems:#?}") };
    let said = format!("{}; {}", problem.message, problem.hint);
    assert!(said.contains(words), "no {words:?} in {said:?}");
    assert!(!problem.hint.is_empty(), "{problem:?}");
    problem.clone()
}

/// Saves the files, and loads the first as the fleet file.
fn load(files: &[(&str, &[u8])]) -> Result<pb::FleetSource, pb::Problem> {
    let dir = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(dir.path().join(name), bytes).unwrap();
    }
    fleet::load(&dir.path().join(files[0].0), Default::default())
}

/// The Base64 of a made-up Ed25519 key, with `+` and `/` in it.
fn key_data() -> String {
    let blob = [b"\0\0\0\x0bssh-ed25519\0\0\0\x20".as_slice(), &[0xFB; 32]].concat();
    base64::prelude::BASE64_STANDARD.encode(blob)
}

fn public_key() -> String {
    format!("ssh-ed25519 {}", key_data())
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
