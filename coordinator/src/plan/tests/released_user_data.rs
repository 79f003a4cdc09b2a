//! What released fleet files give their VMs. A change here repeats first boots, or plans a change.

use drover_proto::pb;

use super::testbed::*;

const KEY: &str =
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIPv7+/v7+/v7+/v7+/v7+/v7+/v7+/v7+/v7+/v7+/v7";
const CONFIG: &str = "\n#cloud-config  \n# mine\npackages: [git, [vim, '9.0']]\nruncmd:\n\
    write_files:\n  - {path: /etc/é, permissions: '0644', append: yes}\nmerge_how: list(append)\n";
const SCRIPT: &str = "#!/bin/sh\necho '{{name}} {{vars.x}} {{{{'\n";
const RENDERED: &str = "#cloud-config\n# mine\nbootcmd: [{{vmid}}, 'a {{vars.x}}'] # gone\n";
const JINJA: &str = "## template: jinja\n#cloud-config\na: '{{{{ v1.region }} {{name}}'\n";
const MIME: &str = "Content-Type: multipart/mixed; boundary=b\nMIME-Version: 1.0\n\n--b\n\
    Content-Transfer-Encoding: base64\n\nIyF7e3ZhcnMueH19\n--b\n\n#!{{name}}\n--b--\n";
const AGENT: &str = "packages: [qemu-guest-agent, git]";

#[test]
fn snippets_and_applied_configs_stay_byte_for_byte() {
    let login = format!("user: ops, password: secret, ssh_keys: ['{KEY}'], upgrade: true");
    let render = format!("render: true, {AGENT}");
    let windows_image = format!("{IMAGE}, options: {{ ostype: win11 }}");
    let cases = [
        (IMAGE, login.as_str(), ""),
        (IMAGE, AGENT, ""),
        (IMAGE, &login, CONFIG),
        (IMAGE, AGENT, CONFIG),
        (IMAGE, "storage: local", SCRIPT),
        (IMAGE, &render, SCRIPT),
        (IMAGE, "render: true", RENDERED),
        (IMAGE, &render, RENDERED),
        (IMAGE, "user: root", "#cloud-config\nusers: [{name: a}]\n"),
        (IMAGE, "user: root, packages: [git]", "#cloud-config\nusers: a,b\n"),
        (IMAGE, "user: ops", "#cloud-config\nusers: [default]\nssh_authorized_keys: [a]\n"),
        (IMAGE, "packages: [git]", "#cloud-config\nusers: default\npassword: a\n"),
        (IMAGE, "mode: raw", MIME),
        (IMAGE, "mode: raw, render: true", MIME),
        (IMAGE, "mode: raw, render: true", JINJA),
        (IMAGE, "mode: raw, render: true", "{\"a\": {{vars.x}}, \"b\": {{n}}}"),
        (IMAGE, "mode: raw", "variant: flatcar\r\nversion: 1.0.0\r\n"),
        (&windows_image, "password: secret", SCRIPT),
        (&windows_image, AGENT, CONFIG),
        ("template: gold", &login, ""),
        ("template: gold", "mode: raw, render: true", "#ps1\necho {{name}}\n"),
        ("template: gold, options: { citype: nocloud }", AGENT, SCRIPT),
        ("template: gold, options: { citype: nocloud }", "password: secret", CONFIG),
        ("adopted: true, vmid: 500", "password: secret", CONFIG),
    ];
    let bed = Testbed::new(1)
        .with("pve1", pb::Guest { windows: true, ..template("nfs") })
        .with("pve1", pb::Guest { windows: true, name: "web-1".into(), ..foreign_vm(500, 1) });
    let mut seen = String::new();
    for (source, keys, data) in cases {
        let data = (!data.is_empty()).then(|| format!(", user_data: {data:?}"));
        let keys = format!("{source}, cloud_init: {{ {keys}{} }}", data.unwrap_or_default());
        let plan = bed.plan(&format!("version: 1\nvars: {{ x: 'a \"b\": c' }}\n{}", web(&keys)));
        let record = plan.vm("web-1");
        let applied = &record.vm().unwrap().asked["cloud_init"];
        seen += &format!("{keys}\n  applied: {applied}\n");
        let init = record.recipe.cloud_init().unwrap();
        let pb::CloudInit { user, password, ssh_keys, upgrade, .. } = init;
        seen += &format!("  config: {user:?} {password:?} {} {upgrade:?}\n", ssh_keys.len());
        for (part, snippet) in [("vendor", &init.vendor_data), ("user", &init.user_data)] {
            let Some(pb::Snippet { storage, content }) = snippet else { continue };
            seen +=
                &format!("  {part}={storage}:{content}\n  {:?}\n", plan.secrets[content].expose());
        }
    }
    insta::assert_snapshot!(seen);
}
