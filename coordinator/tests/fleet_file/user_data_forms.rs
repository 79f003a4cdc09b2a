//! Every form of user data, beside `user`, `password`, `ssh_keys` and `packages`.

use std::fs;
use std::io::Write;
use std::process::Command;

use base64::prelude::BASE64_STANDARD;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::cloud_init::{document, for_first_vm, parsed_with, real_cloud_init_path};
use crate::*;

const USERS: &str = "#cloud-config
users:
  - name: ada
    ssh_authorized_keys: [key-of-ada]
ssh_authorized_keys: [key-of-theirs]
packages: [vim]
runcmd: [echo é]
";
const SCRIPT: &str = "#!/bin/sh\necho é\n";
const JINJA: &str = "## template: jinja\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Each part is its content type, with any further headers, and its body.
fn mime(boundary: &str, parts: &[(&str, &str)]) -> String {
    let parts =
        parts.iter().map(|(kind, body)| format!("--{boundary}\nContent-Type: {kind}\n\n{body}\n"));
    let head = format!("Content-Type: multipart/mixed; boundary=\"{boundary}\"\nMIME-Version: 1.0");
    format!("{head}\n\n{}--{boundary}--\n", parts.collect::<String>())
}

fn base64_part(kind: &str, body: &[u8]) -> (String, String) {
    (format!("{kind}\nContent-Transfer-Encoding: base64"), BASE64_STANDARD.encode(body))
}

fn with_login(keys: &str, data: impl Into<Vec<u8>>) -> Parsed {
    let login = format!("user: ops, password: hunter2, ssh_keys: ['{}']", public_key());
    let init = format!("{login}, packages: [qemu-guest-agent], user_data: data, {keys}");
    let body = group(&format!("cloud_init: {{{init}}}"));
    let mut source = source(&format!("{HEAD}vars: {{x: abc.123}}\n{body}"));
    let outcome = Some(pb::local_value::Outcome::Value(data.into()));
    source.files.insert("data".into(), pb::LocalValue { outcome });
    fleet::parse(&source)
}

/// What Proxmox generates for the login of `with_login`.
fn proxmox_user_data() -> String {
    format!(
        "#cloud-config\nhostname: web-1\nmanage_etc_hosts: true\nfqdn: web-1\nuser: ops\n\
         password: $6$salt$hash\nssh_authorized_keys:\n  - {}\nchpasswd:\n  expire: False\n\
         users:\n  - default\n",
        public_key()
    )
}

/// What real cloud-init makes of each vendor data, beside Proxmox's user data.
fn first_boots<'a>(vendor_data: impl Iterator<Item = &'a String>) -> Vec<Value> {
    let (dir, mut command) = (tempfile::tempdir().unwrap(), Command::new("/usr/bin/python3"));
    command
        .args(["-B", "tests/fleet_file/first_boot.py"])
        .env("PYTHONPATH", real_cloud_init_path());
    for (index, data) in vendor_data.enumerate() {
        let seed = dir.path().join(index.to_string());
        fs::create_dir(&seed).unwrap();
        fs::write(seed.join("user-data"), proxmox_user_data()).unwrap();
        fs::write(seed.join("vendor-data"), data).unwrap();
        command.arg(seed);
    }
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
#[ignore = "needs the cloud-init that packaging/test unpacks"]
fn real_cloud_init_yields_every_user_key_package_and_script_of_each_form() {
    let dir = tempfile::tempdir().unwrap();
    let url = |name: &str, text: &str| {
        fs::write(dir.path().join(name), text).unwrap();
        format!("file://{}/{name}\n", dir.path().display())
    };
    let urls = url("users", USERS) + &url("script", SCRIPT);
    let looped = "{% for name in ['vim'] %}\npackages: [{{ name }}]\n{% endfor %}";
    let template = format!("{JINJA}{}", USERS.replace("packages: [vim]", looped));
    let both = mime("a", &[("text/cloud-config", USERS), ("text/x-shellscript", SCRIPT)]);
    let archive = json!([{ "type": "text/cloud-config", "content": USERS }, SCRIPT]);
    let archive = format!("#cloud-config-archive\n{archive}");
    let config: serde_json::Map<_, _> = serde_saphyr::from_str(USERS).unwrap();
    let add = |(key, value)| json!({ "op": "add", "path": format!("/{key}"), "value": value });
    let patch = format!("#cloud-config-jsonp\n{}", Value::from_iter(config.into_iter().map(add)));
    let (zipped, encoded) = (
        base64_part("application/x-gzip", &gzip(USERS.as_bytes())),
        base64_part("text/plain", SCRIPT.as_bytes()),
    );
    let encoded = mime("b", &[(&zipped.0, &zipped.1), (&encoded.0, &encoded.1)]);
    let nested = format!("Content-Type: multipart/mixed; boundary=c\n\n--c\n{both}\n--c--\n");
    let appended = "text/cloud-config\nMerge-Type: list(append)+dict(recurse_list)+str()";
    let (first, second) = USERS
        .replace("[vim]", "[]")
        .split_once("runcmd")
        .map(|(a, b)| (a.to_owned(), format!("packages: [vim]\nruncmd{b}")))
        .unwrap();
    let handler = "#part-handler
import os
def list_types():
    return ['text/x-mine']
def handle_part(cloud, kind, name, payload):
    if payload:
        folder = cloud.paths.get_ipath_cur('vendor_scripts')
        os.makedirs(folder)
        open(folder + '/mine', 'w', encoding='utf-8').write(payload)
";

    // Whether it has all that `USERS` does, and its script.
    let forms: Vec<(&str, Vec<u8>, bool, Option<&str>)> = vec![
        ("", USERS.into(), true, None),
        ("", USERS.replace("#cloud-config", "#Cloud-Config for web").into(), true, None),
        ("", SCRIPT.into(), false, Some(SCRIPT)),
        ("", template.clone().into(), true, None),
        ("render: true", template.replace("{{ name", "{{{{ name").into(), true, None),
        (
            "render: true",
            format!(
                "{JINJA}#!/bin/sh\necho {{{{ v1.instance_id }}}} {{{{name}}}} {{{{ vars.x }}}}"
            )
            .into(),
            false,
            Some("#!/bin/sh\necho i-1 web-1 abc.123"),
        ),
        ("", both.clone().into(), true, Some(SCRIPT)),
        ("", both.replace('\n', "\r\n").into(), true, Some(SCRIPT)),
        ("", encoded.into(), true, Some(SCRIPT)),
        ("", nested.into(), true, Some(SCRIPT)),
        ("", mime("a", &[("text/cloud-config", &first), (appended, &second)]).into(), true, None),
        ("", archive.clone().into(), true, Some(SCRIPT)),
        ("", mime("a", &[("text/cloud-config-archive", &archive)]).into(), true, Some(SCRIPT)),
        ("", format!("#include\n{urls}").into(), true, Some(SCRIPT)),
        ("", format!("#include-once\n{urls}").into(), true, Some(SCRIPT)),
        ("", "#cloud-boothook\n#!/bin/sh\n: é\n".into(), false, Some("#!/bin/sh\n: é\n")),
        (
            "",
            mime("a", &[("text/plain", handler), ("text/x-mine", SCRIPT)]).into(),
            false,
            Some(SCRIPT),
        ),
        ("", patch.clone().into(), true, None),
        ("render: true", patch.into(), true, None),
        ("", gzip(USERS.as_bytes()), true, None),
        ("", gzip(both.as_bytes()), true, Some(SCRIPT)),
        ("", mime("a", &[("text/x-shellscript-per-boot", SCRIPT)]).into(), false, Some(SCRIPT)),
        ("", mime("a", &[("text/x-shellscript-per-once", SCRIPT)]).into(), false, Some(SCRIPT)),
    ];
    let documents: Vec<_> =
        forms.iter().map(|(keys, data, ..)| document(with_login(keys, data.clone()))).collect();
    let boots = first_boots(documents.iter());
    assert_eq!(boots.len(), forms.len());
    for ((boot, sent), (_, _, has_users, script)) in boots.iter().zip(&documents).zip(forms) {
        let (config, theirs) = (&boot["config"], |item| has_users.then_some(item));
        let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let ours_then =
            |ours: &str, theirs: Option<&str>| Value::from_iter([ours].into_iter().chain(theirs));
        let start_agent = config["runcmd"][0].as_str().filter(|it| it.contains("qemu-guest-agent"));
        // cloud-init runs these folders too, once it has written the files.
        let written = items(&config["write_files"]).into_iter().filter(|file| {
            file["path"].as_str().unwrap().starts_with("/var/lib/cloud/scripts/per-")
        });
        let scripts =
            items(&boot["scripts"]).into_iter().chain(written.map(|it| it["content"].clone()));
        let seen = json!({
            "warnings": boot["warnings"],
            "login": [config["hostname"], boot["users"]["ops"]["default"], config["password"]],
            "keys": config["ssh_authorized_keys"],
            "ada": boot["users"]["ada"]["ssh_authorized_keys"][0],
            "packages": config["packages"],
            "runcmd": config["runcmd"],
            "scripts": Value::from_iter(scripts),
        });
        let wanted = json!({
            "warnings": [],
            "login": ["web-1", true, "$6$salt$hash"],
            "keys": ours_then(&public_key(), theirs("key-of-theirs")),
            "ada": theirs("key-of-ada"),
            "packages": ours_then("qemu-guest-agent", theirs("vim")),
            "runcmd": ours_then(start_agent.unwrap_or("the agent's start"), theirs("echo é")),
            "scripts": Value::from_iter(script),
        });
        assert_eq!(seen, wanted, "{sent}");
        assert!(!sent.contains("hunter2"));
    }
}

#[test]
fn users_and_jinja_are_accepted_beside_a_user_and_keys() {
    for data in [USERS.to_owned(), format!("{JINJA}{USERS}a: {{{{ v1.region }}}}\n")] {
        let parsed = with_login("", data);
        assert_eq!(parsed.warnings, []);
        assert!(document(parsed).contains("merge_type: \"list(append)"));
    }
    let preset = "#cloud-config\nusers: [{name: ops, shell: /bin/zsh}]";
    only(&with_login("", preset).warnings, "sets `shell` for `cloud_init.user`");
}

#[test]
fn what_cannot_merge_is_refused_with_its_cause() {
    let second = |kind, body| mime("a", &[("text/plain", SCRIPT), (kind, body)]).into_bytes();
    let nested = |depth| "Content-Type: multipart/mixed; boundary=a\n\n--a\n".repeat(depth);
    let cases: Vec<(Vec<u8>, &str)> = vec![
        ("#cloud-config\nusers: ada".into(), "`users` that is not a list"),
        ("#cloud-config\nssh_authorized_keys: a".into(), "`ssh_authorized_keys` that is not"),
        (format!("{JINJA}#cloud-config\n{{{{ a }}}}\nfqdn: {{{{ b }}}}").into(), "sets `fqdn`"),
        (format!("{JINJA}runcmd: []").into(), "neither a cloud-config nor a script"),
        (second("text/cloud-config", "password: a"), "has a part 2 that sets `password`"),
        (second("text/cloud-config", "packages:"), "`packages` that is not a list"),
        (second("text/cloud-config", "a: [\n"), "part 2 that is not valid YAML"),
        (second("text/plain\nContent-Transfer-Encoding: base64", "*"), "not valid Base64"),
        (mime("a", &[]).replace("--a", "--b").into(), "no line has its `boundary`"),
        (nested(5000).into(), "more than 200 parts"),
        ("#cloud-config-archive\na: b".into(), "not one YAML list"),
        ("#cloud-config-archive\n- content: {a: b}".into(), "no text as its `content`"),
        ("#cloud-config-archive\n- 'hostname: a'".into(), "sets `hostname`"),
        ("#cloud-config-jsonp\n{}".into(), "not a JSON list"),
        (r#"#cloud-config-jsonp [{"op": "add", "path": "/user", "value": 1}]"#.into(), "`user`"),
        ("#ps1\necho 1".into(), "installs no `packages`"),
        (gzip(SCRIPT.as_bytes())[..20].into(), "damaged gzip"),
        (gzip(&vec![b'#'; 2 << 20]), "unpacks to more than 1 MiB"),
    ];
    for (data, words) in cases {
        only(&with_login("", data).errors, words);
    }
    only(&with_login("", second("text/x-mine", "a")).warnings, "which cloud-init skips");
}

#[test]
fn variables_are_filled_in_part_by_part_however_it_is_encoded() {
    let config = base64_part("text/cloud-config", b"a: {{vars.x}}\nb: {{vmid}}\n");
    let message =
        |boundary| mime(boundary, &[(&config.0, &config.1), ("text/plain", "#!{{vars.x}}")]);
    let init = |boundary| {
        let fleet = accepted(parsed_with("render: true", &message(boundary), "x"));
        fleet.groups[0].spec.cloud_init.clone().unwrap().value
    };
    assert!(init("a").uses_vmid());
    assert_eq!(init("a"), init("b"));
    let sent = document(parsed_with("render: true", &message("a"), "it: \"is\""));
    assert!(sent.contains("a: \"it: \\\"is\\\"\"\nb: 700\n") && sent.contains("#!it: \"is\"\n"));
    let unknown = mime("a", &[("text/plain", SCRIPT), ("text/plain", "#!\n{{nmae}}")]);
    only(&parsed_with("render: true", &unknown, "x").errors, "part 2 that uses the unknown");
}

#[test]
fn braces_that_name_no_variable_are_left_to_jinja() {
    let theirs = "{{- v1.region | upper -}} {{ {'a': 1}.a }} {% if a %}{{  b  }}{% endif %}";
    let data = format!("{JINJA}#!/bin/sh\n{theirs} {{{{ vars.x }}}} {{{{{{{{ name }}}}\n");
    let sent = document(parsed_with("render: true", &data, "it's"));
    assert!(sent.contains(&format!("{theirs} it's {{{{ name }}}}\n")), "{sent}");
    only(&parsed_with("render: true", &data.replace("vars.x", "vars.y"), "x").errors, "`vars.y`");

    let config = format!("{JINJA}#cloud-config\na: '{{{{vars.x}}}}'\n");
    for (data, value) in [(&data, "{{ 7 * 7 }}"), (&config, "it's"), (&config, "a\nb: c")] {
        let fleet = accepted(parsed_with("render: true", data, value));
        only(&[for_first_vm(&fleet, &[]).unwrap_err()], "characters that could change it");
    }
}

#[test]
fn butane_is_named_where_ignition_is_needed() {
    let butane = "# mine\nvariant: flatcar\nversion: 1.0.0\npasswd: {users: [{name: core}]}\n";
    let parsed = parsed_with("mode: raw", butane, "x");
    only(&parsed.warnings, "is Butane, but the guest reads only Ignition");
    assert_eq!(document(parsed), butane);
    only(&parsed_with("", butane, "x").errors, "convert it with `butane`");
    let script = format!("#!/bin/sh\ncat <<EOF\n{butane}EOF\n");
    for other in [r#"{"ignition": {"version": "3.3.0"}}"#, "version: v1alpha1\n", &script] {
        assert_eq!(parsed_with("mode: raw", other, "x").warnings, []);
    }
}
