//! The documents that reach the guest.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;

use drover::fleet::cloud_init::{Context, Documents, documents};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::examples::{EXAMPLES, with_locals};
use crate::*;

const AGENT: &str = "packages: [qemu-guest-agent, git]";
const CONFIG: &str = "#cloud-config
packages: [git, [vim, '9.0']]
runcmd:
  - [touch, /run/a b]
write_files:
  - path: /etc/a
    permissions: '0644'
    append: yes
    content: |
      one: \"1\"
        two
";

/// `user_data` is in a file, and `{{vars.x}}` is `x`.
pub fn parsed_with(keys: &str, user_data: &str, x: &str) -> Parsed {
    let keys = format!("cloud_init:\n  user_data: data\n{}", indented(keys, 2));
    let mut source = source(&format!("{HEAD}vars: {{x: {{env: X}}}}\n{}", group(&keys)));
    source.files.insert("data".into(), local(user_data));
    source.env.insert("X".into(), local(x));
    fleet::parse(&source)
}

pub fn for_first_vm(fleet: &Fleet, ips: &[IpAddr]) -> Result<Documents, pb::Problem> {
    let group = &fleet.groups[0];
    let group_ips = &[(group.name.value.clone(), vec![ips.first().copied()])].into();
    let context =
        Context { fleet, vm: &group.vms[0], group, vmid: "700".parse().unwrap(), ips, group_ips };
    documents(group.spec.cloud_init.as_ref().unwrap(), &context)
}

/// The one document there is, which `raw` decides the kind of.
pub fn document(parsed: Parsed) -> String {
    let fleet = accepted(parsed);
    let Documents { vendor, user } = for_first_vm(&fleet, &["192.0.2.7".parse().unwrap()]).unwrap();
    let raw = fleet.groups[0].spec.cloud_init.as_ref().unwrap().raw;
    assert_eq!((user.is_some(), vendor.is_some()), (raw, !raw));
    user.or(vendor).unwrap().expose().to_owned()
}

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

#[test]
fn a_user_and_keys_alone_need_no_snippet() {
    let fleet = accepted(parse(&group("cloud_init: {user: ops, packages: []}")));
    assert_eq!(for_first_vm(&fleet, &[]), Ok(Documents::default()));
}

#[test]
fn packages_join_the_user_s_own_and_the_agent_starts_first() {
    let text = document(parsed_with(AGENT, CONFIG, "x"));
    let config = yaml(&text);
    assert!(text.starts_with("#cloud-config\n"));
    assert_eq!(config["packages"], json!(["qemu-guest-agent", "git", ["vim", "9.0"]]));
    assert!(config["runcmd"][0].as_str().unwrap().contains("--now qemu-guest-agent"));
    assert_eq!(config["runcmd"][1], json!(["touch", "/run/a b"]));
    assert_eq!(config["write_files"], yaml(CONFIG)["write_files"]);

    let alone = document(parse(&group("cloud_init: {packages: [007, no]}")));
    assert_eq!(yaml(&alone), json!({ "packages": ["007", "no"] }));
    assert_eq!(document(parsed_with("", CONFIG, "x")), CONFIG);
}

#[test]
fn a_script_arrives_with_or_without_packages() {
    let script = "#!/bin/sh\necho \"$HOME\"\n";
    assert_eq!(document(parsed_with("", script, "x")), script);
    let file = &yaml(&document(parsed_with(AGENT, script, "x")))["write_files"][0];
    assert_eq!((&file["content"], &file["permissions"]), (&json!(script), &json!("0700")));
}

#[test]
fn raw_data_is_untouched() {
    let data = "\r\n# mine\r\nmachine:   {a: '{{ .Go }}'}\r\n\r\n";
    assert_eq!(document(parsed_with("mode: raw", data, "x")), data);
    only(&parsed_with("mode: raw", "\u{FEFF}a: 1", "x").errors, "byte-order mark");
    for key in [
        "user: ops",
        "password: x",
        "packages: git",
        "upgrade: no",
        &format!("ssh_keys: {}", public_key()),
    ] {
        only(
            &parsed_with(&format!("mode: raw\n{key}"), "a: 1", "x").errors,
            "would have no effect",
        );
    }
}

#[test]
fn a_key_that_would_be_lost_is_reported() {
    for (ours, theirs, words) in [
        ("", "hostname: a", "`hostname`"),
        ("", "manage_etc_hosts: false", "`manage_etc_hosts`"),
        ("", "chpasswd: {expire: true}", "`chpasswd.expire`"),
        ("", "package_upgrade: false", "`cloud_init.upgrade: false`"),
        ("upgrade: false", "package_upgrade: true", "keep one"),
        ("user: root", "disable_root: true", "`disable_root`"),
        ("password: a", "password: b", "`cloud_init.password`"),
        ("", "runcmd: [a]\nruncmd: [b]", "`runcmd` twice"),
        (AGENT, "runcmd: a", "not a list"),
        ("", "a: 1\n b: 2", "not valid YAML on its line 3"),
    ] {
        let parsed = parsed_with(ours, &format!("#cloud-config\n{theirs}\n"), "x");
        assert_eq!(only(&parsed.errors, words).path, "groups.web.cloud_init.user_data");
    }
    only(&parsed_with("", "runcmd: [a]", "x").errors, "neither `#cloud-config` nor `#!`");
    only(
        &parsed_with("", "#cloud-config\npassword: a", "x").warnings,
        "if the template has its own",
    );
    for (ours, theirs) in
        [("user: root", "users: [{name: a}]"), ("", "users: [default]\npackage_upgrade: true")]
    {
        assert!(
            document(parsed_with(ours, &format!("#cloud-config\n{theirs}"), "x")).ends_with(theirs)
        );
    }
}

#[test]
fn every_variable_is_filled_in() {
    let data =
        "a: {{name}} {{ fleet }}/{{group}} {{n}}.{{index}}\nb: [{{vmid}}, '{{vmid}}', {{vars.x}}]
c: http://{{groups.web.ips[0]}}:1\nd: '{{{{.Id}}'\n{{ip}}: 0644\n---\ne: !!binary AA==\n";
    let text = document(parsed_with("mode: raw\nrender: true", data, "007"));
    let (first, second) = text.split_once("---\n").unwrap();
    let first = yaml(first);
    assert_eq!(first["a"], "web-1 lab/web 1.0");
    assert_eq!(first["b"], json!([700, "700", "007"]));
    assert_eq!((&first["c"], &first["d"]), (&json!("http://192.0.2.7:1"), &json!("{{.Id}}")));
    assert!(text.contains("\"192.0.2.7\": 0644\n"));
    assert_eq!(second, "e: !!binary AA==\n");
    assert_eq!(
        document(parsed_with("render: true", "#!/bin/sh\necho '{{vars.x}}'", "a b")),
        "#!/bin/sh\necho 'a b'"
    );

    let talos = yaml(&document(fleet::parse(&with_locals(EXAMPLES[3]))));
    assert_eq!(talos["machine"]["token"], "012345.6789");
    assert_eq!(talos["cluster"]["controlPlane"]["endpoint"], "https://192.0.2.7:6443");
}

#[test]
fn a_variable_without_a_value_is_reported() {
    for (variable, words) in [
        ("{{nmae}}", "unknown variable `nmae` on its line 2"),
        ("{{vars.y}}", "did you mean `x`"),
        ("{{groups.db.ips[0]}}", "the groups are web"),
        ("{{groups.web.ips[1]}}", "a count of 1"),
        ("{{name", "begins no variable"),
    ] {
        only(&parsed_with("render: true", &format!("#!/bin/sh\n{variable}\n"), "x").errors, words);
    }
    only(&parsed_with("", "#!/bin/sh\n{{name}}", "x").warnings, "render: true");
    let fleet = accepted(parsed_with("render: true", "#!/bin/sh\n{{ip}}", "x"));
    only(&[for_first_vm(&fleet, &[]).unwrap_err()], "no static one");
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_value_changes_a_document_s_structure(x in "[-\"' :#{}\\[\\]\\\\\n\t&*!|>%é\u{85}\u{2028}Qz0]{0,12}[a-z0-9]") {
        let expected = json!({ "a": x, "b": format!("<{x}>"), "c": [x], "d": format!("{x}\n") });
        for (keys, data) in [
            ("", "#cloud-config\na: {{vars.x}}\nb: '<{{vars.x}}>'\nc: [\"{{vars.x}}\"]\nd: |\n  {{vars.x}}\n"),
            ("mode: raw", r#"{"a": {{vars.x}}, "b": "<{{vars.x}}>", "c": ["{{vars.x}}"], "d": "{{vars.x}}\n"}"#),
        ] {
            let text = document(parsed_with(&format!("render: true\n{keys}"), data, &x));
            let read = if keys.is_empty() { yaml(&text) } else { serde_json::from_str(&text).unwrap() };
            prop_assert_eq!(&read, &expected);
        }
    }
}

/// The copy that `packaging/test` unpacks, or else an installed one.
fn real_cloud_init_root() -> PathBuf {
    std::env::var_os("DROVER_TEST_CLOUD_INIT").unwrap_or("/".into()).into()
}

pub fn real_cloud_init_path() -> PathBuf {
    real_cloud_init_root().join("usr/lib/python3/dist-packages")
}

fn real_cloud_init() -> Command {
    let mut command = Command::new(real_cloud_init_root().join("usr/bin/cloud-init"));
    command.env("PYTHONPATH", real_cloud_init_path());
    command
}

#[test]
#[ignore = "needs the cloud-init that packaging/test unpacks"]
fn real_cloud_init_accepts_the_documents() {
    let check = |text: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        real_cloud_init().args(["schema", "--config-file"]).arg(file.path()).output().unwrap()
    };
    let wrong = check("#cloud-config\npackages: 7\n");
    assert!(!wrong.status.success(), "{wrong:?}");
    let rendered = format!("{CONFIG}final_message: {{{{vars.x}}}}\n");
    for parsed in [
        parse(&group(&format!("cloud_init: {{{AGENT}}}"))),
        parsed_with(AGENT, CONFIG, "x"),
        parsed_with(AGENT, "#!/bin/sh\ntrue\n", "x"),
        parsed_with("", "#cloud-config\nusers: [{name: a}]\n", "x"),
        parsed_with("render: true", &rendered, "\"'\nruncmd: 7 \u{85}\u{7F}é😀"),
        fleet::parse(&with_locals(EXAMPLES[1])),
    ] {
        let text = document(parsed);
        let output = check(&text);
        assert!(output.status.success(), "{text}\n{output:?}");
    }
}
