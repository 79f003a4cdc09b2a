//! What a correct file means.

use std::time::Duration;

use drover::fleet::{self, CloneMode, ImageOrigin, Probe, Source, TemplateRef};
use drover_proto::{Size, pb};

use crate::*;

#[test]
fn scalars_keep_their_written_text() {
    let fleet = accepted(parse(
        "vmids: 700-799
networks: {lan: {bridge: vmbr0, vlan: 010}}
groups:
  web:
    image: ./a.img
    networks: lan
    tags: [007, no, 1e3, 0x1F, 1.10, null]
    cloud_init: {password: 01234}
    options: {tablet: false, numa: yes, keyboard: no, cpulimit: 0.50}
    overrides: {web-1: {mac: 12:34:56:00:10:ab}}
",
    ));
    let vm = &fleet.groups[0].vms[0];
    assert_eq!(fleet.vmids.as_ref().unwrap().to_string(), "700-799");
    assert_eq!(vm.spec.tags, ["007", "no", "1e3", "0x1F", "1.10", "null"]);
    assert_eq!(vm.spec.networks.as_ref().unwrap()[0].vlan, Some(10));
    assert_eq!(vm.spec.cloud_init.as_ref().unwrap().password.as_ref().unwrap().expose(), "01234");
    assert_eq!(vm.mac.as_ref().unwrap().value, "12:34:56:00:10:AB");
    let options: Vec<_> =
        vm.spec.options.iter().map(|(key, it)| format!("{key}={}", it.value)).collect();
    assert_eq!(options, ["cpulimit=0.50", "keyboard=no", "numa=1", "tablet=0"]);
}

#[test]
fn spellings_of_one_value_are_equal() {
    let loose = spec(
        "cores: '4'\nmemory: 4 gb\ndisk: 20\nclone: Full\nonboot: On\ntags: a\nbios: OVMF\ncpu: HOST\nstop_timeout: 90",
    );
    let strict = spec(
        "cores: 4\nmemory: 4096\ndisk: 20G\nclone: full\nonboot: true\ntags: [a]\nbios: ovmf\ncpu: host\nstop_timeout: 1m30s",
    );
    assert_eq!(loose, strict);
    assert_eq!(strict.memory.unwrap().value, Size::from_gib(4));
    assert_eq!(strict.disk.unwrap().value, Size::from_gib(20));
    assert_eq!(strict.clone.value, CloneMode::Full);
    assert_eq!(strict.stop_timeout, Duration::from_secs(90));
}

#[test]
fn proxmox_s_longer_forms_pass_unchanged() {
    for cpu in ["host,flags=+aes;-pcid", "Skylake-Server-noTSX-IBRS", "EPYC-Rome-v2", "custom-fast"]
    {
        assert_eq!(spec(&format!("cpu: {cpu}")).cpu.unwrap().value, cpu);
    }
    for machine in ["q35", "pc-q35-9.0+pve1", "pc-i440fx-8.1", "q35,viommu=intel"] {
        assert_eq!(spec(&format!("machine: {machine}")).machine.unwrap().value, machine);
    }
}

#[test]
fn the_main_property_may_stand_anywhere() {
    for cpu in ["flags=+aes,cputype=host", "flags=+aes,host", "cputype=host,flags=+aes"] {
        assert_eq!(spec(&format!("cpu: {cpu}")).cpu.unwrap().value, "host,flags=+aes");
    }
    let vga = spec("vga: memory=32,type=qxl").other_plain.into_values().next().unwrap();
    assert_eq!(vga.value.for_qm(), "qxl,memory=32");
}

#[test]
fn maps_merge_and_lists_replace() {
    let fleet = accepted(parse(
        "defaults:
  image: ./a.img
  cores: 2
  pool: all
  tags: [a, b]
  options: {balloon: 0, tablet: 0}
  disk_options: {ssd: true}
  ready: {tcp: 22, timeout: 1m}
  cloud_init: {user: ops, packages: [git]}
groups:
  web:
    count: 3
    template: 9000
    pool: null
    tags: [c]
    options: {numa: 1, tablet: null}
    disk_options: {discard: true}
    ready: agent
    cloud_init: {packages: [curl]}
    overrides:
      web-2: {cores: 8, image: ./b.img, cloud_init: {upgrade: no}}
      web-3: {node: pve2, vmid: 555, name: spare}
",
    ));
    let web = &fleet.groups[0];
    assert_eq!(web.spec.source.value, Source::Template(TemplateRef::Vmid("9000".parse().unwrap())));
    assert_eq!(web.spec.cores.as_ref().unwrap().place.path, "defaults.cores");
    assert_eq!(web.spec.pool, None);
    assert_eq!(web.spec.tags, ["c"]);
    assert_eq!(web.spec.options.keys().collect::<Vec<_>>(), ["balloon", "numa"]);
    let both = pb::DiskOptions { ssd: Some(true), discard: Some(true), ..Default::default() };
    assert_eq!(web.spec.disk_options.as_ref().unwrap().value, both);
    assert_eq!(web.spec.ready.as_ref().unwrap().value, Probe::Agent);
    assert_eq!(web.spec.ready_timeout, Duration::from_secs(60));

    let [first, second, third] = &web.vms[..] else { panic!() };
    assert_eq!(first.spec, web.spec);
    assert_eq!(second.spec.cores.as_ref().unwrap().value, 8);
    let init = second.spec.cloud_init.as_ref().unwrap();
    assert_eq!((init.user.as_deref(), init.upgrade), (Some("ops"), Some(false)));
    assert_eq!(init.packages, ["curl"]);
    assert_eq!((third.name.as_str(), third.vmid.as_ref().unwrap().get()), ("spare", 555));
    assert_eq!(fleet.images().map(|(_, image)| image.name.as_str()).collect::<Vec<_>>(), ["b.img"]);
}

#[test]
fn anchors_and_merge_keys_are_written_out() {
    let merged = "x-small: &small {cores: 1, memory: 1G}
x-large: &large {cores: 8, disk: 9G}
groups:
  web: {memory: 2G, <<: [*small, *large], image: ./a.img}
";
    assert_eq!(accepted(parse(merged)), accepted(parse(&group("cores: 1\nmemory: 2G\ndisk: 9G"))));
}

#[test]
fn names_and_vmids_count_up() {
    let fleet =
        accepted(parse(&group("count: 2\nvmid: 780\nname: '{fleet}-{group}{n:02}-{index}'")));
    let vms =
        fleet.groups[0].vms.iter().map(|vm| (vm.name.as_str(), vm.vmid.as_ref().unwrap().get()));
    assert_eq!(vms.collect::<Vec<_>>(), [("lab-web01-0", 780), ("lab-web02-1", 781)]);
}

#[test]
fn a_count_from_the_command_line_wins_and_orphans_no_override() {
    let with = |name: &str, count| {
        let mut source =
            source(&format!("{HEAD}{}", group("count: 3\noverrides: {web-3: {cores: 1}}")));
        source.counts.insert(name.into(), count);
        fleet::parse(&source)
    };
    assert_eq!(accepted(with("web", 1)).groups[0].vms.len(), 1);
    assert_eq!(accepted(with("web", 5)).groups[0].vms.len(), 5);
    only(&with("wbe", 1).errors, "did you mean `web`");
    only(&with("web", u32::MAX).errors, "at most 10000");
}

#[test]
fn an_image_in_place_is_told_by_its_form() {
    let url = "https://example.org/v1/a.img?x=1";
    for (written, name, origin) in [
        ("key-1.0", "key-1.0", ImageOrigin::File("k.raw".into())),
        (url, "a.img", ImageOrigin::Url(url.into())),
        ("local:iso/a.img", "a.img", ImageOrigin::Volume("local:iso/a.img".into())),
        ("a.qcow2", "a.qcow2", ImageOrigin::File("a.qcow2".into())),
        ("~/my disk", "my disk", ImageOrigin::File("~/my disk".into())),
    ] {
        let body = format!(
            "images: {{key-1.0: {{file: k.raw}}}}\ngroups: {{web: {{image: '{written}'}}}}"
        );
        let fleet = accepted(parse(&body));
        let (_, image) = fleet.images().next().unwrap();
        assert_eq!((image.name.as_str(), &image.origin.value), (name, &origin));
    }
}

#[test]
fn every_form_of_ready_is_read() {
    for (written, probe, seconds) in [
        ("started", Some(Probe::Started), 600),
        ("cloud-init", Some(Probe::CloudInit), 600),
        ("{agent: true, timeout: 2m}", Some(Probe::Agent), 120),
        ("{timeout: 1H}", None, 3600),
        ("{tcp: 22}", Some(Probe::Tcp(22)), 600),
        ("{http: 'http://{ip}:80/up'}", Some(Probe::Http("http://{ip}:80/up".into())), 600),
    ] {
        let spec = spec(&format!("ready: {written}"));
        assert_eq!((spec.ready.map(|it| it.value), spec.ready_timeout.as_secs()), (probe, seconds));
    }
}

#[test]
fn a_network_has_a_pool_per_family() {
    let networks = "networks:
  lan:
    bridge: vmbr0
    subnet: 192.0.2.0/24
    range: 192.0.2.10 - 192.0.2.20
    subnet6: 2001:db8::/64
    gateway6: fe80::1
    range6: 2001:db8::100/120
    exclude: [192.0.2.11, 192.0.2.12-192.0.2.13, 192.0.2.16/30, '2001:db8::101']
";
    let keys = "networks: [lan]\noverrides: {web-1: {ip: [192.0.2.5, '2001:db8::5']}}";
    let fleet = accepted(parse(&format!("{networks}{}", group(keys))));
    let vm = &fleet.groups[0].vms[0];
    let [v4, v6] = &vm.spec.networks.as_ref().unwrap()[0].pools[..] else { panic!() };
    assert_eq!(
        format!("{:?}", v4.exclude),
        "[192.0.2.11..=192.0.2.11, 192.0.2.12..=192.0.2.13, 192.0.2.16..=192.0.2.19]"
    );
    assert_eq!(format!("{:?}", v6.range.as_ref().unwrap().value), "2001:db8::100..=2001:db8::1ff");
    assert_eq!((v6.exclude.len(), vm.ips.len()), (1, 2));
}

#[test]
fn a_group_does_not_wait_for_itself_by_default() {
    let fleet = accepted(parse("defaults: {image: ./a.img, after: db}\ngroups:\n  db:\n  web:\n"));
    assert_eq!(fleet.groups.iter().map(|it| it.after.len()).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn what_is_probably_a_slip_is_warned_of() {
    for (keys, words) in [("memory: 32", "write 32G or 32M"), ("cpu: FutureLake", "does not know")]
    {
        let parsed = parse(&group(keys));
        assert_eq!(only(&parsed.warnings, words).line, 6);
        accepted(parsed);
    }
}

#[test]
fn paths_start_from_the_fleet_file_or_home() {
    let path = |written| fleet::local_path("fleets/a.yaml".as_ref(), written);
    assert_eq!(path("./x.img").to_str(), Some("fleets/x.img"));
    assert_eq!(path("/srv/x.img").to_str(), Some("/srv/x.img"));
    assert_eq!(path("~x.img").to_str(), Some("fleets/~x.img"));
    assert_eq!(path("~/x.img"), std::env::home_dir().unwrap().join("x.img"));
}

#[test]
fn rollouts_merge_and_causes_of_a_replace_do_not() {
    let fleet = accepted(parse(
        "defaults: {template: t}\ngroups:\n  a:\n  b: {rollout: all, replace_on: []}\n  c:\n    \
         rollout: {canary: 0}\n    replace_on: [cloud_init, template]\n    \
         overrides: {c-1: {rollout: {max_unavailable: 3}}}\n",
    ));
    let read = fleet.groups.iter().map(|group| {
        let fleet::VmSpec { rollout, replace_on: on, .. } = *group.vms[0].spec;
        (rollout.canary, rollout.max_unavailable, [on.image, on.template, on.cloud_init])
    });
    assert_eq!(
        read.collect::<Vec<_>>(),
        [
            (1, 1, [true, false, false]),
            (u32::MAX, u32::MAX, [false; 3]),
            (0, 3, [false, true, true])
        ]
    );
}
