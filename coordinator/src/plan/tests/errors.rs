//! What is refused before anything is made, and in which words.

use drover_proto::pb;

use super::testbed::*;

#[test]
fn every_group_s_errors_come_at_once_and_once_each() {
    let bed = Testbed::new(3).with("pve1", template("local-lvm"));
    let file = groups(
        "absent: { count: 9, image: 'local:iso/absent.img', pool: prd }
         small: { count: 9, template: gold, disk: 20G }
         typo: { count: 9, template: gold, memroy: 8G }
         nowhere: { count: 9, template: gold, storage: local-lmv, cores: 64 }
         huge: { count: 9, template: gold, memory: 1T }
         empty: { count: 0, template: glod }",
    );
    let parsed = parse(&file);
    assert_eq!(parsed.errors.len(), 1);
    let errors = bed.plan_fleet(&parsed.fleet.unwrap()).unwrap_err();
    let paths: Vec<_> =
        errors.iter().map(|error| error.path.trim_start_matches("groups.")).collect();
    assert_eq!(
        paths,
        [
            "absent.image",
            "absent.pool",
            "small.disk",
            "nowhere.cores",
            "nowhere.storage",
            "huge.memory",
            "empty.template"
        ]
    );
    assert_eq!(errors[0].reason(), pb::Reason::ImageUnavailable);
    assert_eq!(errors[1].hint, "did you mean `prod`?");
    assert_eq!(errors[6].hint, "did you mean `gold`?");
}

#[test]
fn a_missing_storage_is_told_with_what_would_work() {
    let error = Testbed::new(2).error(&web(&format!("{IMAGE}, storage: local-lmv, nodes: [pve2]")));
    assert_eq!(
        error.message,
        "no storage `local-lmv` on pve2; it has local-lvm, local-zfs, nfs, thick"
    );
    assert_eq!(error.hint, "did you mean `local-lvm`?");
}

#[test]
fn a_bad_default_is_one_error() {
    let file = format!(
        "defaults: {{ {IMAGE}, storage: tank }}\n{}",
        groups("a: { count: 2 }\nb: { count: 2 }")
    );
    assert_eq!(Testbed::new(3).error(&file).path, "defaults.storage");
}

#[test]
fn each_key_is_checked_against_the_nodes() {
    let mut bed = Testbed::new(2).with("pve1", template("local-lvm"));
    bed.storages("local-zfs").for_each(|storage| storage.trouble = "pool is offline".into());
    for (keys, path, words) in [
        ("storage: local", "groups.web.storage", "takes no VM disks"),
        ("storage: local-zfs", "groups.web.storage", "pool is offline"),
        ("storage: thick, clone: linked", "groups.web.clone", "no linked clones"),
        ("disk: 2G", "groups.web.disk", "is 2G, but image cloud"),
        ("cores: 17, sockets: 2", "groups.web.cores", "34 vCPUs"),
        (
            "networks: [dmz]",
            "networks.dmz.bridge",
            "no bridge `vmbr7` on pve1, pve2; pve1 has vmbr0, vmbr1",
        ),
        ("nodes: [pve9]", "groups.web.nodes", "no node `pve9`"),
        (
            "overrides: { web-1: { node: pve9 } }",
            "groups.web.overrides.web-1.node",
            "no node `pve9`",
        ),
        ("pci: [{ mapping: gpu }]", "groups.web.pci", "no PCI mapping `gpu`"),
        ("storage: local-lvm, ha: true", "groups.web.ha", "`local-lvm` is local"),
        ("options: { args: -S }", "groups.web.options.args", "reaches the host"),
        ("options: { scsi3: 'tank:8' }", "groups.web.options.scsi3", "no storage `tank`"),
        (
            "data_disks: [{ name: d, size: 1G, storage: tank }]",
            "groups.web.data_disks",
            "no storage `tank`",
        ),
        (
            "cloud_init: { packages: [git], storage: nfs }",
            "groups.web.cloud_init.storage",
            "takes no snippets",
        ),
        ("cluster: west", "groups.web.cluster", "no cluster `west`"),
    ] {
        let error = bed.error(&format!(
            "networks:\n  dmz: {{ bridge: vmbr7 }}\n{}",
            web(&format!("{IMAGE}, {keys}"))
        ));
        says(&error.path, path);
        says(&error.message, words);
        assert!(error.line > 0 && !error.hint.is_empty(), "{error:?}");
    }
}

#[test]
fn a_node_that_lacks_something_is_passed_over() {
    let mut bed = Testbed::new(3);
    bed.node("pve1").bridges.clear();
    bed.node("pve2").host_options = true;
    assert_eq!(bed.plan(&cloud("count: 2")).nodes(), ["pve2", "pve3"]);
    assert_eq!(bed.plan(&cloud("count: 2, options: { args: -S }")).nodes(), ["pve2", "pve2"]);
    says(
        &bed.error(&cloud("overrides: { web-1: { node: pve1 } }")).message,
        "no bridge `vmbr0` on pve1",
    );
}

#[test]
fn ha_picks_shared_storage_by_itself() {
    let plan = Testbed::new(2).plan(&web(&format!("{IMAGE}, ha: true")));
    assert_eq!(plan.copies()[0].recipe.from_image().unwrap().storage, "nfs");
}

#[test]
fn what_is_no_usable_template_is_named_as_what_it_is() {
    let gold = || template("local-lvm");
    let unconverted =
        vec![pb::Disk { linkable: false, ..disk("sata0", "local-lvm", "vm-9000-disk-0", 8) }];
    for (guest, keys, words) in [
        (
            pb::Guest { container: true, ..gold() },
            "",
            "container 9000 (gold) on pve1 is not a VM template",
        ),
        (pb::Guest { template: false, ..gold() }, "", "VM 9000 (gold) on pve1 is not a template"),
        (
            pb::Guest { clone_obstacles: vec!["scsi1 is /dev/sdb".into()], ..gold() },
            "",
            "scsi1 is /dev/sdb",
        ),
        (pb::Guest { lock: "backup".into(), ..gold() }, "", "locked (backup)"),
        (pb::Guest { boot_disk: String::new(), ..gold() }, ", disk: 50G", "no boot disk"),
        (
            pb::Guest { disks: unconverted, ..gold() },
            ", clone: linked",
            "cannot have linked clones",
        ),
        (pb::Guest { node: "pve7".into(), ..gold() }, "", "pve7 has no connected agent"),
    ] {
        let mut bed = Testbed::new(2);
        let node = if guest.node.is_empty() { "pve1".into() } else { guest.node.clone() };
        bed.node("pve1").guests.push(pb::Guest { node, ..guest });
        says(&bed.error(&web(&format!("template: gold{keys}"))).message, words);
    }
}

#[test]
fn a_template_s_own_snippets_clash_with_the_file() {
    let bed = |part: &str| {
        let snippets = [(part.to_owned(), "local:snippets/own.yaml".to_owned())].into();
        Testbed::new(2).with("pve1", pb::Guest { snippets, ..template("local-lvm") })
    };
    let file = |keys: &str| {
        let network =
            "networks:\n  lan: { bridge: vmbr0, subnet: 10.0.0.0/24, range: 10.0.0.5-10.0.0.9 }\n";
        format!("{network}{}", web(&format!("template: gold, {keys}")))
    };
    says(&bed("user").error(&file("cloud_init: { user: ops }")).message, "never see `user`");
    says(&bed("network").error(&file("networks: [lan]")).message, "cicustom network=");
    says(
        &bed("vendor").plan(&file("cloud_init: { packages: [git] }")).warning().message,
        "replaces the `cicustom vendor=",
    );
    assert_eq!(bed("vendor").plan(&file("cloud_init: { user: ops }")).warnings, []);
    says(
        &bed("vendor").plan(&file("count: 2")).warning().message,
        "only if pve2 has its own local:snippets/own.yaml",
    );
}

#[test]
fn an_address_that_several_clones_would_inherit_is_a_warning() {
    let bed = Testbed::new(1)
        .with("pve1", pb::Guest { addresses: vec!["10.0.0.9".into()], ..template("local-lvm") });
    assert_eq!(bed.plan(&web("template: gold")).warnings, []);
    says(
        &bed.plan(&web("template: gold, count: 2")).warning().message,
        "inherits the address 10.0.0.9",
    );
}

#[test]
fn no_quorum_is_an_error_only_when_there_is_something_to_do() {
    let mut bed = Testbed::new(2);
    bed.apply(&cloud("count: 2"));
    bed.node("pve1").quorate = false;
    assert_eq!(bed.plan(&cloud("count: 3")).nodes(), ["pve2"]);
    bed.node("pve2").quorate = false;
    assert_eq!(bed.plan(&cloud("count: 2")).unchanged, 2);
    for count in ["count: 1", "count: 3"] {
        assert_eq!(bed.error(&cloud(count)).reason(), pb::Reason::NoQuorum);
    }
}

#[test]
fn a_fleet_needs_one_cluster_with_an_agent() {
    let two = groups(&format!("a: {{ {IMAGE} }}\nb: {{ {IMAGE} }}"));
    says(&Testbed::new(0).error(&two).message, "no node has joined");
    let mut bed = Testbed::new(1);
    bed.disconnect("pve1");
    says(&bed.error(&two).message, "no agent of cluster main");
    bed.join("west/pve1");
    says(&bed.error(&web(IMAGE)).hint, "main, west");
}

#[test]
fn a_limited_operator_is_not_told_which_vm_of_another_fleet_is_in_the_way() {
    let file = |fleet: &str, groups: &str| {
        let lan = "lan: { bridge: vmbr0, subnet: 10.0.0.0/24 }";
        format!("version: 1\nfleet: {fleet}\nnetworks: {{ {lan} }}\ngroups:\n{groups}")
    };
    let claims = |vm: &str| {
        let own = "{ vmid: 700, ip: 10.0.0.7, mac: 'BC:24:11:00:00:07' }";
        format!("  {vm}: {{ image: ./a.img, networks: [lan], overrides: {{ {vm}-1: {own} }} }}\n")
    };
    let mut bed = Testbed::new(1);
    bed.apply(&file("prod", &claims("vault")));
    let groups = claims("web") + "  copy: { template: 700 }\n";
    let fleet = parse(&file("ci", &groups)).fleet.unwrap();
    for (patterns, named) in [(vec![], 4), (vec!["ci".to_owned()], 0)] {
        let scope = crate::store::Scope::new(patterns).unwrap();
        let snapshots = crate::plan::Snapshots::SkipVm;
        let errors = bed.with_input(&fleet, |it| crate::plan::plan_within(it, snapshots, &scope));
        let errors = Vec::from_iter(errors.unwrap_err().iter().map(|it| format!("{it:?}")));
        assert_eq!(errors.len(), 4, "{errors:?}");
        let names = |text: &&String| text.contains("vault") || text.contains("prod");
        assert_eq!(errors.iter().filter(names).count(), named, "{errors:?}");
    }
}

#[test]
fn a_limited_operator_is_not_told_which_other_fleet_a_marker_names() {
    let mark = pb::Mark { fleet: "prod".into(), name: "vault".into(), ..Default::default() };
    let guest = pb::Guest { name: "vault".into(), mark: Some(mark), ..foreign_vm(300, 4) };
    let bed = Testbed::new(1).with("pve1", guest);
    let text = web("adopted: true, vmid: 300");
    says(&bed.error(&text).message, "VM 300 (vault) on pve1 is marked as prod/vault");

    let scope = crate::store::Scope::new(vec!["lab".to_owned()]).unwrap();
    let (fleet, snapshots) = (parse(&text).fleet.unwrap(), crate::plan::Snapshots::SkipVm);
    let errors = bed.with_input(&fleet, |it| crate::plan::plan_within(it, snapshots, &scope));
    let hidden = "VM 300 (of another fleet) on pve1 is marked as OTHER-FLEET/VM";
    says(&errors.unwrap_err()[0].message, hidden);
}

#[test]
fn only_a_broken_key_that_placement_reads_hides_a_lack_of_room() {
    let lacks_room = |broken: &str| {
        let fleet = parse(&cloud(&format!("memory: 900G, {broken}"))).fleet.unwrap();
        let errors = Testbed::new(1).plan_fleet(&fleet).err().unwrap_or_default();
        errors.iter().any(|it| it.message.starts_with("no node can take"))
    };
    assert_eq!(["bios: x", "onboot: x", "cores: x"].map(lacks_room), [true, true, false]);
}
