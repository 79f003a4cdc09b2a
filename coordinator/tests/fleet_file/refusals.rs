//! One mistake gives one error, at its place, with a remedy.

use drover_proto::pb::Reason;

use crate::*;

#[test]
fn a_bad_key_is_reported_and_its_group_kept() {
    let long = format!("description: {}", "x".repeat(7793));
    #[rustfmt::skip]
    let cases = [
        ("memroy: 4G", "memroy", "did you mean `memory`"),
        ("ip: 192.0.2.5", "ip", "under `overrides`"),
        ("ssh_keys: []", "ssh_keys", "under `cloud_init`"),
        ("memory: 4", "4", "did you mean 4G"),
        ("memory: lots", "lots", "not a size"),
        ("memory:", "memory", "has no value"),
        ("disk: 2.2G", "2.2G", "use 2253M"),
        ("disk: 0", "0", "out of range"),
        ("cores: 0", "0", "from 1 to"),
        ("cores: 0x10", "0x10", "not a whole number"),
        ("cores: [1, 2]", "cores", "takes a single value"),
        ("count: 1000000000", "1000000000", "from 0 to 10000"),
        ("vmid: 99", "99", "not a VMID"),
        ("cpu: hots", "hots", "did you mean `host`"),
        ("cpu: host,flag=+aes", "host,flag=+aes", "did you mean `flags`"),
        ("bios: uefi", "uefi", "seabios, ovmf"),
        ("machine: i440fx", "i440fx", "pc (for i440fx)"),
        ("tags: [a, b c]", "b c", "not a tag"),
        ("pool: a/b/c/d", "a/b/c/d", "three levels"),
        ("storage: a,b", "a,b", "storage name"),
        ("start: maybe", "maybe", "neither true nor false"),
        ("stop_timeout: -5m", "-5m", "not a time"),
        ("nodes: []", "nodes", "allows no node"),
        ("networks: [wan]", "wan", "defines no networks"),
        ("data_disks: [{name: abcdefghijklmnopqrstu, size: 1}]", "abcdefghijklmnopqrstu", "up to 20"),
        ("data_disks: [{name: a, size: 1}, {name: a, size: 2}]", "a", "two data disks"),
        ("data_disks: [{name: a}]", "name", "has no `size`"),
        ("pci: [{mapping: gpu, mdev: 'a,b'}]", "'a,b'", "mediated device"),
        ("ready: {tcp: 70000}", "70000", "not a port"),
        ("ready: {tcp: 22, agent: true}", "true", "both `tcp` and `agent`"),
        ("ready: {http: 'http://{host}/'}", "'http://{host}/'", "only `{ip}`"),
        ("options: {baloon: 0}", "baloon", "did you mean `balloon`"),
        ("options: {net0: virtio}", "net0", "use `networks`"),
        ("options: {vga: \"a\\nb\"}", "\"a\\nb\"", "on one line"),
        ("vga: qlx", "qlx", "did you mean `qxl`"),
        ("vga: 'qxl,memory=1024'", "'qxl,memory=1024'", "from 4 to 512"),
        ("vga: 'qxl,heads=2'", "'qxl,heads=2'", "unknown property `heads`"),
        ("options: {vga: qxl}\nvga: std", "qxl", "keep one"),
        ("cloud_init: {user: no}", "no", "user name"),
        ("cloud_init: {packages: git curl}", "git curl", "one package per item"),
        ("rollout: {canary: some}", "some", "not a whole number"),
        ("replace_on: [imgae]", "imgae", "did you mean `image`"),
        ("on_storage_change: migrate", "migrate", "replace, move"),
        ("ha: {rule: true}", "rule", "did you mean `rules`"),
        ("overrides: {web-2: {cores: 1}}", "web-2", "names no VM"),
        ("overrides: {web-1: {count: 1}}", "count", "for a whole group"),
        ("overrides: {web-1: {mac: '01:00:00:00:00:01'}}", "'01:00:00:00:00:01'", "unicast"),
        ("overrides: {web-1: {ip: 192.0.2.5}}", "192.0.2.5", "in no subnet"),
        ("after: [db]", "db", "no group"),
        ("after: [web]", "web", "cycle: web after web"),
        ("apart_from: [web]", "web", "spread: node"),
        (&long, &long[13..], "shorten it to 7792"),
    ];
    for (keys, underlined, words) in cases {
        let text = format!("{HEAD}{}", group(keys));
        let parsed = fleet::parse(&source(&text));
        let error = only(&parsed.errors, words);
        assert_eq!((error.line, &text[error.start as usize..error.end as usize]), (6, underlined));
        assert!(error.path.starts_with("groups.web."), "{error:?}");
        assert_eq!(error.reason(), Reason::InvalidConfiguration);
        assert_eq!(parsed.fleet.unwrap().groups.len(), 1, "{keys}");
    }
}

#[test]
fn a_group_without_a_usable_source_or_name_is_set_aside() {
    for (group, words) in [
        ("{}", "neither `image` nor `template`"),
        ("{imgae: ./a.img}", "did you mean `image`"),
        ("{image: ubunto}", "did you mean `ubuntu`"),
        ("{image: ubuntu, template: t}", "remove one"),
        ("{image: 'ftp://example.org/a.img'}", "not an HTTP URL"),
        ("{image: 'local:iso/../a.img'}", "not a volume"),
        ("{template: 7}", "not a VMID"),
        ("{template: t, count: 50, name: 'win_{n}'}", "DNS name"),
        ("{template: t, count: 50, name: same}", "add {n}"),
        ("{template: t, name: 'a{i}'}", "unknown placeholder `{i}`"),
        ("{template: t, count: 50, name: 'OK-{n}'}", "and so does group ok"),
        ("[a]", "takes a map"),
    ] {
        let parsed = parse(&format!(
            "images: {{ubuntu: ./u.img}}\ngroups:\n  ok: {{template: t, count: 9, after: bad}}\n  bad: {group}\n"
        ));
        assert_eq!(only(&parsed.errors, words).line, 6);
        let fleet = parsed.fleet.unwrap();
        assert_eq!((fleet.groups.len(), fleet.groups[0].after.len()), (1, 0));
        assert_eq!(Vec::from_iter(fleet.broken_groups), ["bad"]);
    }
}

#[test]
fn a_shared_mistake_is_reported_once() {
    let network = |keys: &str| {
        format!(
            "networks: {{lan: {{bridge: b, {keys}}}}}\ndefaults: {{template: t, networks: lan}}"
        )
    };
    let image = |keys: &str| format!("images: {{a: {{{keys}}}}}\ndefaults: {{image: a}}");
    for (shared, words) in [
        ("defaults: {template: t, memory: x}".to_owned(), "not a size"),
        ("defaults: {template: t, name: '{group}_{n}'}".into(), "no valid VM name"),
        ("defaults: {template: t, after: nobody}".into(), "no group"),
        ("defaults: {template: t, overrides: {c-1: {cores: 1}}}".into(), "names no VM"),
        ("defaults: {template: t, cloud_init: {mode: raw}}".into(), "no `user_data`"),
        ("defaults: [a]".into(), "takes a map"),
        (image("url: 'http://example.org/a', file: b"), "exactly one"),
        (image("file: b, checksum: 'md5:00'"), "sha256:"),
        (network("subnet: 192.0.2.0/24, gateway: 198.51.100.1"), "not a host of the subnet"),
        (network("subnet: 192.0.2.0/24, range: 192.0.2.9-192.0.3.9"), "outside the subnet"),
        (network("subnet: 192.0.2.0/24, range: 192.0.2.9-20"), "both ends in full"),
        (network("subnet: 192.0.2.0/24, exclude: 198.51.100.1"), "in no subnet"),
        (network("subnet: 192.0.2.5/24"), "write 192.0.2.0/24"),
        (network("subnet: 010.0.0.0/8"), "not a subnet"),
        (network("subnet6: 192.0.2.0/24"), "is IPv4"),
        (network("gateway: 192.0.2.1"), "needs a `subnet`"),
        (network("vlan: 4095"), "from 1 to 4094"),
    ] {
        let parsed = parse(&format!("{shared}\ngroups: {{a: {{count: 2}}, b: {{count: 2}}}}"));
        assert_eq!(only(&parsed.errors, words).line, 3);
    }
}

#[test]
fn clashes_between_groups_name_both_sides() {
    for (a, b, words) in [
        ("count: 5, vmid: 700", "count: 5, vmid: 702", "VMID 702 goes to both b-1 and a-3"),
        ("after: b", "after: a", "cycle: a after b after a"),
        ("start: false", "after: a", "has `start: false`"),
        ("", "count: 2, vmid: 999999999", "run past"),
        (
            "overrides: {a-1: {ip: 192.0.2.5}}",
            "overrides: {b-1: {ip: 192.0.2.5}}",
            "both b-1 and a-1",
        ),
        ("", "overrides: {b-1: {ip: 192.0.2.1}}", "is the gateway"),
        ("", "overrides: {b-1: {ip: 192.0.2.255}}", "broadcast"),
        ("", "overrides: {b-1: {ip: [192.0.2.5, 192.0.2.6]}}", "second address"),
        (
            "overrides: {a-1: {mac: '02:00:00:00:00:0a'}}",
            "overrides: {b-1: {mac: 02-00-00-00-00-0A}}",
            "MAC 02:00:00:00:00:0A goes to both",
        ),
    ] {
        let body = format!(
            "{LAN}defaults: {{template: t, networks: lan}}\ngroups:\n  a: {{{a}}}\n  b: {{{b}}}\n"
        );
        assert_eq!(only(&parse(&body).errors, words).line, 8);
    }
    let apart = "defaults: {template: t, vmid: 700}\ngroups: {a: {cluster: x}, b: {cluster: y}}";
    assert_eq!(accepted(parse(apart)).groups.len(), 2);
}

#[test]
fn all_errors_come_at_once_in_the_file_s_order() {
    let parsed =
        parse(&format!("{}vmids: 9-1\n", group("cores: 2\nmemory: x\ncores: 4\ndisk: 20G")));
    let found: Vec<_> = parsed.errors.iter().map(|it| (it.path.as_str(), it.line)).collect();
    assert_eq!(found, [("groups.web.memory", 7), ("groups.web.cores", 8), ("vmids", 10)]);
    assert!(parsed.errors[1].message.contains("on lines 6 and 8"));
    let fleet = parsed.fleet.unwrap();
    assert!(fleet.groups[0].spec.memory.is_none() && fleet.groups[0].spec.disk.is_some());
}

#[test]
fn a_bad_fleet_name_orphans_no_override() {
    let group = group("name: '{fleet}-db'\noverrides: {shop-db: {cores: 1}}");
    only(
        &fleet::parse(&source(&format!("version: 1\nfleet: sh op\n{group}"))).errors,
        "fleet name",
    );
}

#[test]
fn a_very_long_line_is_not_quoted() {
    let long = "x".repeat(20_000);
    for (keys, words) in
        [(format!("cores: 0 # {long}"), "from 1 to"), (format!("a: ]{long}"), "not valid YAML")]
    {
        let error = only(&parse(&group(&keys)).errors, words);
        assert_eq!((error.line, error.end), (6, 0));
    }
}

#[test]
fn what_would_not_do_as_it_says_is_refused_with_the_remedy() {
    for (text, words) in [
        (group("cloud_init: {password: $y$j9T$salt$hash}"), "openssl passwd -6"),
        ("groups: {web: {adopted: true}}".into(), "which VM web-1 is"),
        ("groups: {a: {adopted: true, count: 2, overrides: {a-1: {vmid: 100}}}}".into(), "VM a-2"),
        ("groups: {web: {adopted: true, vmid: 7}}".into(), "`7`"),
        ("groups: {web: {adopted: perhaps}}".into(), "perhaps"),
    ] {
        only(&parse(&text).errors, words);
    }
}

#[test]
fn a_file_cut_short_is_no_empty_fleet() {
    for (text, words) in [
        ("", "is empty"),
        ("# soon\n---\n", "is empty"),
        (HEAD, "has no `groups`"),
        ("version: 1\nfleet: lab\ngroups:\n", "groups: {}"),
        ("version: 1\ngroups: {}", "has no `fleet`"),
    ] {
        let parsed = fleet::parse(&source(text));
        only(&parsed.errors, words);
        assert!(parsed.fleet.is_none());
    }
    assert_eq!(accepted(parse("groups: {}")).groups, []);
    only(&fleet::parse(&source("version: 2\nfleet: a\ngroups: {}")).errors, "reads version 1");
}
