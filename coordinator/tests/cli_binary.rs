//! The `drover` binary without a coordinator: what it prints where, and how it exits.
#![allow(clippy::unwrap_used)]

use std::process::{Command, Stdio};

use drover_proto::Credentials;
use serde_json::Value;
use tempfile::TempDir;

const GOOD: &str = "version: 1\nfleet: lab\ngroups:\n  web:\n    count: 2\n    template: base\n";

struct Home(TempDir);

struct Ran {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Home {
    fn new() -> Self {
        let home = TempDir::new().unwrap();
        std::fs::write(home.path().join("good.yaml"), GOOD).unwrap();
        std::fs::write(home.path().join("bad.yaml"), format!("{GOOD}    memroy: 4G\n")).unwrap();
        Self(home)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_drover"));
        command.args(shlex::split(line).unwrap()).current_dir(self.0.path());
        command.env_clear().env("HOME", self.0.path());
        command
    }

    fn run(&self, line: &str) -> Ran {
        let output = self.command(line).output().unwrap();
        Ran {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// The exit code and the first error, of a command whose stdout must be one document.
    fn error(&self, line: &str) -> (Option<i32>, Value) {
        let ran = self.run(&format!("{line} --json"));
        (ran.code, serde_json::from_str::<Value>(&ran.stdout).unwrap()["errors"][0].take())
    }
}

#[test]
fn a_good_file_is_counted() {
    let ran = Home::new().run("validate good.yaml --count web=5");
    assert_eq!(
        (ran.code, ran.stdout.as_str()),
        (Some(0), "Fleet lab is valid: 5 VMs in 1 group.\n")
    );
}

#[test]
fn a_bad_file_is_quoted_on_stderr_even_with_no_coordinator() {
    for verb in ["validate", "plan", "apply"] {
        let ran = Home::new().run(&format!("{verb} bad.yaml"));
        assert_eq!((ran.code, ran.stdout.as_str()), (Some(2), ""));
        for part in ["bad.yaml:7:5", "7 |     memroy: 4G", "`memory`", "Nothing was changed."] {
            assert!(ran.stderr.contains(part), "{part} is not in {}", ran.stderr);
        }
    }
}

/// The only sign of this secret is the wording of the parser's hint, so that is pinned here.
#[test]
fn a_password_under_a_misspelt_key_is_not_quoted() {
    let home = Home::new();
    let text = format!("{GOOD}    cloud_init:\n      pssword: hunter2\n");
    std::fs::write(home.0.path().join("typo.yaml"), text).unwrap();
    let ran = home.run("validate typo.yaml");
    assert!(
        ran.stderr.contains("typo.yaml:8") && !ran.stderr.contains("hunter2"),
        "{}",
        ran.stderr
    );
}

#[test]
fn errors_are_one_json_document() {
    let home = Home::new();
    assert_eq!(home.error("validate bad.yaml").1["line"], 7);
    for (line, reason) in [
        ("validate bad.yaml", "InvalidConfiguration"),
        ("validate absent.yaml", "InvalidConfiguration"),
        ("status", "NoConfig"),
        ("apply good.yaml --allow everything", "Usage"),
        ("destroy '' --yes", "Usage"),
        ("frobnicate", "Usage"),
    ] {
        let (code, error) = home.error(line);
        assert_eq!((code, error["reason"].as_str()), (Some(2), Some(reason)), "{line}");
    }
}

#[test]
fn an_absent_coordinator_is_exit_4() {
    let home = Home::new();
    let made = rcgen::generate_simple_self_signed(["operator".to_owned()]).unwrap();
    let credentials = Credentials {
        // Nothing can listen on port 0.
        addresses: vec!["127.0.0.1:0".into()],
        ca: made.cert.pem(),
        certificate: made.cert.pem(),
        key: made.signing_key.serialize_pem(),
    };
    credentials.save(&home.0.path().join("config.toml")).unwrap();
    for line in ["status", "watch", "plan good.yaml", "destroy lab --yes"] {
        let (code, error) = home.error(&format!("{line} --config config.toml"));
        assert_eq!((code, error["reason"].as_str()), (Some(4), Some("Unreachable")), "{line}");
    }
    let from_env = home.command("nodes").env("DROVER_CONFIG", "config.toml").output().unwrap();
    assert_eq!(from_env.status.code(), Some(4));
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let home = Home::new();
    let output = home.command("schema").stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
}

#[test]
fn no_mistake_around_a_param_shows_its_value() {
    let home = Home::new();
    std::fs::write(
        home.0.path().join("torn.yaml"),
        "params:\n  a: 1\n  b: 2\n  c: 3\n  d: 'x' hunter2\n",
    )
    .unwrap();
    for (line, words) in [
        ("validate good.yaml --set hunter2", "is not NAME=VALUE"),
        ("validate good.yaml --set pw=hunter2", "`pw`, which is no param"),
        ("validate good.yaml torn.yaml", "torn.yaml:5"),
    ] {
        let Ran { code, stderr, .. } = home.run(line);
        assert!(
            code == Some(2) && stderr.contains(words) && !stderr.contains("hunter2"),
            "{stderr}"
        );
    }
}
