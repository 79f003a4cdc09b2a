//! What the file says of cloud-init reaches the VM's config and snippets.

use std::fs;

use drover_e2e::{Bed, Ran, Vm, eventually};

use crate::{HEAD, named, one_node, template};

const KEY: &str =
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIPv7+/v7+/v7+/v7+/v7+/v7+/v7+/v7+/v7+/v7+/v7 cardno:1 2";

fn snippet(bed: &Bed, vm: &Vm, part: &str) -> Vec<u8> {
    let guest = bed.guest(vm.vmid);
    let custom = guest.get("cicustom").unwrap();
    let volume = custom.strip_prefix(&format!("{part}=")).unwrap_or_else(|| panic!("{custom}"));
    fs::read(bed.volume_path(&vm.node, volume)).unwrap()
}

fn decoded(text: &str) -> String {
    let mut pieces = text.split('%');
    let first = pieces.next().unwrap().to_owned();
    pieces.fold(first, |text, piece| {
        format!("{text}{}{}", char::from(u8::from_str_radix(&piece[..2], 16).unwrap()), &piece[2..])
    })
}

#[test]
fn keys_password_dns_and_both_families_reach_the_config() {
    let bed = one_node();
    template(&bed, 900, &[]);
    template(&bed, 901, &["ostype: win11"]);
    bed.write("keys.pub", format!("\u{feff}# ours\r\n\r\n   {KEY}  \r\n"));
    bed.write("setup.ps1", "\u{feff}#ps1_sysnative\r\nEnable-PSRemoting\r\n");
    bed.write("password", "s3 'cret\"\n");
    let fleet = format!(
        "{HEAD}networks:
  lan: {{bridge: vmbr0, subnet: 192.0.2.0/24, gateway: 192.0.2.1, range: 192.0.2.9-192.0.2.20,
        subnet6: '2001:db8::/64', gateway6: 'fe80::1', range6: '2001:db8::9-2001:db8::20',
        dns: [192.0.2.2, '2001:db8::2'], search: [example.org]}}
  side: {{bridge: vmbr1}}
defaults:
  cloud_init: {{user: ops, ssh_keys: [./keys.pub], password: {{file: password}}}}
groups:
  linux: {{template: 900, networks: [lan, side]}}
  windows: {{template: 901}}
  scripted: {{template: 901, cloud_init: {{user_data: ./setup.ps1}}}}"
    );
    let ran = bed.apply(&fleet, &[]).ok();
    let vms = ran.vms();
    let guest = bed.guest(named(&vms, "linux-1").vmid);
    assert_eq!(decoded(guest.get("sshkeys").unwrap()).trim(), KEY);
    assert!(guest.get("cipassword").unwrap().starts_with("$6$"));
    let mut addresses: Vec<_> = guest.get("ipconfig0").unwrap().split(',').collect();
    addresses.sort_unstable();
    assert_eq!(addresses, ["gw6=fe80::1", "gw=192.0.2.1", "ip6=2001:db8::9/64", "ip=192.0.2.9/24"]);
    assert_eq!(
        ["ciuser", "nameserver", "searchdomain", "ipconfig1"].map(|key| guest.get(key).unwrap()),
        ["ops", "192.0.2.2 2001:db8::2", "example.org", "ip=dhcp"]
    );
    assert_eq!(named(&vms, "linux-1").ips, ["192.0.2.9", "2001:db8::9"]);
    assert_eq!(bed.guest(named(&vms, "windows-1").vmid).get("cipassword"), Some("s3 'cret\""));
    let scripted = named(&vms, "scripted-1");
    assert_eq!(bed.guest(scripted.vmid).get("cipassword"), Some("s3 'cret\""));
    let sent = String::from_utf8(snippet(&bed, scripted, "user")).unwrap();
    assert!(sent.contains("\n#ps1_sysnative\nEnable-PSRemoting\n") && !sent.contains("cret"));
    assert!(!format!("{ran:?}{:?}", bed.calls("pve1")).contains("cret"));
    bed.plan(&fleet, &["--check"]).ok();

    let private =
        "-----BEGIN OPENSSH PRIVATE KEY-----\nc2VjcmV0\n-----END OPENSSH PRIVATE KEY-----\n";
    bed.write("keys.pub", private);
    let refused = bed.plan(&fleet, &[]).exits(2).says("private key");
    assert!(!format!("{refused:?}").contains("c2VjcmV0"));
}

#[test]
fn snippets_are_on_every_node_for_as_long_as_their_vm_exists() {
    let bed = Bed::up(&[]);
    bed.image("os.img", 4);
    let folder = |node: &str| bed.on(node, "var/lib/vz/snippets");
    let counts =
        || ["pve1", "pve2", "pve3"].map(|node| fs::read_dir(folder(node)).unwrap().count());
    fs::write(folder("pve2").join("drover-of-the-user.yaml"), "kept").unwrap();
    let fleet = format!(
        "{HEAD}groups:
  web:
    image: ./os.img
    storage: nfs
    nodes: [pve1]
    cloud_init:
      user: ops
      storage: local
      packages: [qemu-guest-agent]
      user_data: \"#cloud-config\\nruncmd: [touch /hello]\""
    );
    let vm = bed.apply(&fleet, &[]).ok().vms().remove(0);
    let text = String::from_utf8(snippet(&bed, &vm, "vendor")).unwrap();
    assert!(text.contains("qemu-guest-agent") && text.contains("touch /hello"), "{text}");
    assert_eq!(bed.guest(vm.vmid).get("ciuser"), Some("ops"));
    eventually("the snippet on every node", || (counts() == [1, 2, 1]).then_some(()));

    let vmid = vm.vmid.to_string();
    bed.qm("pve1", &["stop", &vmid]).ok();
    bed.qm("pve1", &["migrate", &vmid, "pve3"]).ok();
    bed.qm("pve3", &["start", &vmid]).ok();
    let moved = bed.await_vm("web-1", |vm| vm.node == "pve3" && vm.phase == "Ready");
    assert_eq!(snippet(&bed, &moved, "vendor"), text.as_bytes());

    bed.drover(&["destroy", "lab", "--yes"]).ok();
    eventually("only the user's snippet", || (counts() == [0, 1, 0]).then_some(()));
    assert!(folder("pve2").join("drover-of-the-user.yaml").exists());

    let vm = bed.apply(&fleet, &[]).ok().vms().remove(0);
    eventually("the snippet on every node", || (counts() == [1, 2, 1]).then_some(()));
    // An unused one shows when an agent has tidied up after the release.
    let name = fs::read_dir(folder("pve1")).unwrap().next().unwrap().unwrap().file_name();
    let unused = name.to_str().unwrap().replace("-main.yaml", "0-main.yaml");
    fs::write(folder("pve3").join(unused), "").unwrap();
    assert_eq!(counts(), [1, 2, 2]);
    bed.drover(&["release", "lab", "--yes"]).ok();
    eventually("the released VM's snippet alone", || (counts() == [1, 2, 1]).then_some(()));
    bed.qm("pve1", &["stop", &vm.vmid.to_string()]).ok();
    bed.qm("pve1", &["destroy", &vm.vmid.to_string()]).ok();
    eventually("its snippet to follow it", || (counts() == [0, 1, 0]).then_some(()));
}

#[test]
fn raw_data_arrives_byte_for_byte_and_rendered_data_per_vm() {
    let bed = one_node();
    template(&bed, 900, &[]);
    let raw = "{\"ignition\": {\"note\": \"{{name}} é\"}}\r\n\r\n";
    bed.write("raw.ign", raw);
    bed.write(
        "fleet.yaml",
        format!(
            "{HEAD}vars: {{token: {{env: JOIN_TOKEN}}}}
networks:
  lan: {{bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.9-192.0.2.20}}
defaults: {{template: 900, networks: [lan]}}
groups:
  control: {{cloud_init: {{mode: raw, user_data: ./raw.ign}}}}
  worker:
    count: 2
    cloud_init:
      mode: raw
      render: true
      user_data: |
        #!/bin/sh
        join {{{{groups.control.ips[0]}}}} {{{{vars.token}}}} {{{{name}}}} {{{{ip}}}} {{{{vmid}}}}
"
        ),
    );
    let mut apply = bed.drover_command(&["apply", "fleet.yaml", "--yes", "--json"]);
    let ran = Ran::of(apply.env("JOIN_TOKEN", "abc.123")).ok();
    assert!(!format!("{ran:?}").contains("abc.123"));
    let vms = ran.vms();
    assert_eq!(snippet(&bed, named(&vms, "control-1"), "user"), raw.as_bytes());
    for (name, ip) in [("worker-1", "192.0.2.10"), ("worker-2", "192.0.2.11")] {
        let vm = named(&vms, name);
        let expected = format!("#!/bin/sh\njoin 192.0.2.9 abc.123 {name} {ip} {}\n", vm.vmid);
        assert_eq!(String::from_utf8(snippet(&bed, vm, "user")).unwrap(), expected);
    }
}
