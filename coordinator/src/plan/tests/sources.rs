//! Bases, replicas, clone modes and guest specs.

use drover_proto::pb::action::Kind;
use drover_proto::pb::readiness::Kind as Ready;
use drover_proto::pb::report::State;
use drover_proto::{Size, pb};

use super::testbed::*;
use crate::plan::users_of;

#[test]
fn an_image_is_imported_once_per_local_storage() {
    let plan = Testbed::new(3).plan(&cloud("count: 7"));
    let bases = plan.copies();
    assert_eq!(bases.iter().map(|b| b.vmid.get()).collect::<Vec<_>>(), [90_000, 90_001, 90_002]);
    assert_eq!(plan.kinds()[..4], [Kind::Import, Kind::Import, Kind::Import, Kind::Create]);
    for vm in plan.vms() {
        let base = bases.iter().find(|base| Some(base.uid.as_str()) == vm.source_uid()).unwrap();
        assert_eq!(
            (base.node(), base.driver.as_str(), vm.driver.as_str()),
            (vm.node(), vm.node(), vm.node())
        );
        assert!(base.recipe.template && base.recipe.settings.is_none());
        assert!(base.name.starts_with("drover-base-cloud"), "{}", base.name);
    }
}

#[test]
fn a_vm_from_an_image_boots_with_nothing_more_said() {
    let plan = Testbed::new(1).plan(&web(IMAGE));
    let expected = pb::Settings {
        nics: Some(pb::Nics {
            implied: true,
            list: vec![pb::Nic { bridge: "vmbr0".into(), ..Default::default() }],
        }),
        cloud_init: Some(pb::CloudInit { upgrade: Some(false), ..Default::default() }),
        ..Default::default()
    };
    assert_eq!(plan.settings(), &expected);
    assert_eq!(plan.vm("web-1").promise.memory, Size::from_gib(2));
}

#[test]
fn without_storage_an_image_goes_to_the_one_with_most_free_space() {
    let mut bed = Testbed::new(1);
    bed.storage("pve1", "local-zfs").total_bytes *= 2;
    assert_eq!(bed.plan(&web(IMAGE)).copies()[0].recipe.from_image().unwrap().storage, "local-zfs");
}

#[test]
fn on_shared_storage_one_base_serves_all_and_its_node_drives() {
    let mut bed = Testbed::new(3);
    let file = |count| web(&format!("{IMAGE}, storage: nfs, count: {count}"));
    let plan = bed.apply(&file(3));
    assert_eq!(plan.copies().len(), 1);
    assert_eq!(plan.nodes(), ["pve1", "pve2", "pve3"]);
    assert!(plan.vms().all(|vm| vm.driver.as_str() == "pve1"));

    assert_eq!(bed.plan(&file(4)).kinds(), [Kind::Create]);
    bed.disconnect("pve1");
    let plan = bed.plan(&file(4));
    assert_eq!(plan.kinds(), [Kind::Import, Kind::Create]);
    assert_eq!(plan.vm("web-4").driver.as_str(), "pve2");
}

#[test]
fn a_base_is_reused_revived_or_passed_over() {
    let mut built = Testbed::new(1);
    let base = built.apply(&cloud("count: 1")).copies()[0].clone();
    let grown = cloud("count: 2");
    assert_eq!(built.plan(&grown).vm("web-2").source_uid(), Some(base.uid.as_str()));
    assert_eq!(built.plan(&grown).kinds(), [Kind::Create]);

    let mishaps: [fn(&mut Testbed); 4] = [
        |bed| bed.report("drover-base", State::Failed, Some(pb::Reason::TaskFailed)),
        |bed| bed.report("drover-base", State::Missing, None),
        |bed| bed.record("drover-base").goal = pb::Goal::Cancelled,
        |bed| drop(bed.remove(90_000)),
    ];
    for mishap in mishaps {
        let mut bed = built.clone();
        mishap(&mut bed);
        let plan = bed.plan(&grown);
        let revived = plan.copies()[0];
        assert_eq!((&revived.uid, revived.vmid), (&base.uid, base.vmid));
        assert_eq!((revived.revision, revived.goal), (2, pb::Goal::Present));
    }

    built.record("drover-base").revise(pb::Goal::Absent);
    let plan = built.plan(&grown);
    assert_eq!(plan.copies()[0].vmid.get(), 90_001);
    assert_eq!(plan.vm("web-2").source_uid(), Some(plan.copies()[0].uid.as_str()));
}

#[test]
fn a_base_on_its_way_is_waited_for() {
    let mut bed = Testbed::new(1);
    bed.store(&cloud("count: 1"));
    assert_eq!(bed.plan(&format!("fleet: other\n{}", cloud("count: 1"))).kinds(), [Kind::Create]);
}

#[test]
fn auto_links_only_where_the_vm_can_still_migrate() {
    for (nodes, storage, full) in [
        (3, "local-lvm", false),
        (3, "nfs", false),
        (3, "local-zfs", true),
        (1, "local-zfs", false),
        (1, "thick", true),
    ] {
        let bed = Testbed::new(nodes).with("pve1", template(storage));
        for keys in [format!("{IMAGE}, storage: {storage}"), "template: gold".to_owned()] {
            let plan = bed.plan(&web(&keys));
            assert_eq!(plan.origin().full, full, "{nodes} nodes, {storage}, {keys}");
            assert!(full || plan.origin().storage.is_empty());
        }
    }
}

#[test]
fn another_storage_forces_a_full_clone() {
    let bed = Testbed::new(1).with("pve1", template("local-lvm"));
    let plan = bed.plan(&web("template: gold, storage: local-zfs"));
    assert_eq!((plan.origin().full, plan.origin().storage.as_str()), (true, "local-zfs"));
    let plan = bed.plan(&web("template: gold, storage: local-lvm"));
    assert_eq!((plan.origin().full, plan.origin().storage.as_str()), (false, ""));
    assert_eq!(
        bed.error(&web("template: gold, storage: local-zfs, clone: linked")).path,
        "groups.web.storage"
    );
}

#[test]
fn a_clone_is_its_template() {
    let bed =
        Testbed::new(1).with("pve1", pb::Guest { guest_agent: true, ..template("local-lvm") });
    let plan = bed.plan(&web("template: 9000, cores: 4"));
    assert_eq!(plan.settings(), &pb::Settings { cores: Some(4), ..Default::default() });
    let vm = plan.vm("web-1");
    assert_eq!(vm.recipe.ready.as_ref().unwrap().kind(), Ready::Agent);
    assert_eq!((vm.promise.memory, vm.promise.vcpus), (Size::from_gib(4), 4));
    assert_eq!(vm.promise.disks["local-lvm"], Size::from_gib(32));
}

#[test]
fn a_template_gets_cloud_init_only_for_what_needs_it() {
    let bed = Testbed::new(1).with("pve1", template("local-lvm"));
    let init = |network: &str| {
        let file = format!(
            "networks:\n  lan: {{ {network} }}\n{}",
            web("template: gold, networks: [lan]")
        );
        bed.plan(&file).settings().cloud_init.clone()
    };
    assert_eq!(init("bridge: vmbr1"), None);
    assert_eq!(
        init("bridge: vmbr1, subnet: 10.0.0.0/24, range: 10.0.0.5-10.0.0.9"),
        Some(pb::CloudInit::default())
    );
    assert_eq!(init("bridge: vmbr1, dns: [10.0.0.1]").unwrap().nameservers, ["10.0.0.1"]);
}

#[test]
fn thirty_clones_of_a_local_template_land_ten_per_node_with_two_replicas() {
    let plan =
        Testbed::new(3).with("pve1", template("local-lvm")).plan(&web("template: gold, count: 30"));
    for node in ["pve1", "pve2", "pve3"] {
        assert_eq!(plan.nodes().iter().filter(|n| **n == node).count(), 10);
    }
    let replicas = plan.copies();
    assert_eq!(
        replicas.iter().map(|r| (r.driver.as_str(), r.node())).collect::<Vec<_>>(),
        [("pve1", "pve2"), ("pve1", "pve3")]
    );
    let expected = pb::FromTemplate {
        vmid: 9000,
        full: true,
        migrate: true,
        storage: "local-lvm".into(),
        ..Default::default()
    };
    assert!(
        replicas.iter().all(|r| r.recipe.template && r.recipe.from_template() == Some(&expected))
    );
    for vm in plan.vms() {
        let replica = replicas.iter().find(|replica| replica.node() == vm.node());
        assert_eq!(vm.source_uid(), replica.map(|replica| replica.uid.as_str()));
        assert_eq!(
            vm.recipe.from_template().unwrap().vmid,
            if replica.is_some() { 0 } else { 9000 }
        );
        assert_eq!(vm.driver.as_str(), vm.node());
    }
}

#[test]
fn a_shared_template_is_not_copied() {
    let bed = Testbed::new(3).with("pve2", template("nfs"));
    let plan = bed.plan(&web("template: gold, count: 3"));
    assert_eq!(plan.nodes(), ["pve2", "pve1", "pve3"]);
    assert_eq!(plan.kinds(), [Kind::Create; 3]);
    assert!(
        plan.vms()
            .all(|vm| vm.driver.as_str() == "pve2" && !vm.recipe.from_template().unwrap().migrate)
    );
    // `--target` cannot reach a local storage.
    assert_eq!(bed.plan(&web("template: gold, count: 3, storage: local-lvm")).copies().len(), 2);
}

#[test]
fn a_changed_template_gets_new_replicas_for_new_vms_only() {
    let mut bed = Testbed::new(2).with("pve1", template("local-lvm"));
    bed.apply(&web("template: gold, count: 2"));
    assert_eq!(bed.plan(&web("template: gold, count: 4")).kinds(), [Kind::Create; 2]);
    bed.guest(9000).digest = "def456".into();
    assert_eq!(bed.plan(&web("template: gold, count: 2")).kinds(), []);
    assert_eq!(
        bed.plan(&web("template: gold, count: 4")).kinds(),
        [Kind::Replicate, Kind::Create, Kind::Create]
    );
}

#[test]
fn a_replica_travels_only_between_storages_that_can_migrate() {
    let mut bed = Testbed::new(2).with("pve1", template("local-lvm"));
    bed.storage("pve2", "local-zfs").id = "tank".into();
    bed.storage("pve2", "thick").id = "san".into();
    let file = |storage| web(&format!("template: gold, nodes: [pve2], storage: {storage}"));
    for (target, stage) in [("tank", "local-zfs"), ("san", "local-lvm")] {
        let plan = bed.plan(&file(target));
        let origin = plan.copies()[0].recipe.from_template().unwrap();
        assert_eq!((origin.storage.as_str(), origin.migrate_storage.as_str()), (stage, target));
    }
    bed.node("pve1").storages.retain(|storage| storage.id != "local-zfs");
    says(&bed.error(&file("tank")).hint, "ZFS");
}

#[test]
fn a_template_that_cannot_migrate_serves_its_own_node() {
    let stuck =
        pb::Guest { migrate_obstacles: vec!["local cdrom image".into()], ..template("local-lvm") };
    let bed = Testbed::new(2).with("pve2", stuck);
    assert_eq!(bed.plan(&web("template: gold, count: 2")).nodes(), ["pve2", "pve2"]);
    says(&bed.error(&web("template: gold, nodes: [pve1]")).message, "local cdrom image");
}

#[test]
fn templates_of_one_name_each_serve_their_own_node() {
    let mut bed = Testbed::new(3)
        .with("pve1", template("local-lvm"))
        .with("pve2", pb::Guest { vmid: 9001, ..template("local-lvm") });
    let plan = bed.plan(&web("template: gold, count: 3"));
    let sources: Vec<_> =
        plan.vms().map(|vm| (vm.node(), vm.recipe.from_template().unwrap().vmid)).collect();
    assert_eq!(sources, [("pve1", 9000), ("pve2", 9001), ("pve1", 9000)]);
    says(
        &bed.error(&web("template: gold, nodes: [pve3]")).message,
        "(9000 on pve1, 9001 on pve2), so it is ambiguous",
    );

    bed.node("pve2").quorate = false;
    assert_eq!(bed.plan(&web("template: gold, count: 2")).nodes(), ["pve1", "pve1"]);
}

#[test]
fn records_hold_only_digests_of_secrets() {
    let keys = r##"cloud_init: { password: hunter22, user_data: "#cloud-config\nruncmd: [join-s3cret]\n" }"##;
    let plan = Testbed::new(1).plan(&cloud(keys));
    let stored = serde_json::to_string(&plan.guests).unwrap();
    assert!(!stored.contains("hunter22") && !stored.contains("s3cret"));
    let values: Vec<_> =
        plan.vm("web-1").recipe.secrets().map(|digest| plan.secrets[digest].expose()).collect();
    assert_eq!(values[0], "hunter22");
    says(values[1], "join-s3cret");
}

#[test]
fn each_vm_s_snippet_is_rendered_with_the_addresses_of_the_plan() {
    let network =
        "networks:\n  lan: { bridge: vmbr0, subnet: 10.0.0.0/24, range: 10.0.0.5-10.0.0.9 }\n";
    let init = r#"cloud_init: { mode: raw, render: true, user_data: "me: {{ip}}\nfirst: {{groups.web.ips[0]}}" }"#;
    let file =
        |count| format!("{network}{}", cloud(&format!("count: {count}, networks: [lan], {init}")));
    let mut bed = Testbed::new(1);
    bed.apply(&file(1));
    let plan = bed.plan(&file(2));
    let snippet = plan.vm("web-2").recipe.cloud_init().unwrap().user_data.as_ref().unwrap();
    let body = plan.secrets[&snippet.content].expose().replace('"', "");
    assert_eq!(body.trim(), "me: 10.0.0.6\nfirst: 10.0.0.5");
}

#[test]
fn snippets_prefer_shared_storage_and_say_how_to_allow_them() {
    let mut bed = Testbed::new(2);
    let file = cloud("cloud_init: { packages: [qemu-guest-agent] }");
    let storage = |bed: &Testbed| {
        bed.plan(&file).vm("web-1").recipe.snippets().next().unwrap().storage.clone()
    };
    assert_eq!(storage(&bed), "local");
    bed.storages("local").for_each(|storage| storage.content.truncate(1));
    assert_eq!(bed.error(&file).hint, "run `pvesm set nfs --content images,snippets`");
    bed.storages("local").for_each(|storage| storage.content.push("snippets".into()));
    bed.storages("nfs").for_each(|storage| storage.content.push("snippets".into()));
    assert_eq!(storage(&bed), "nfs");
}

#[test]
fn ready_waits_for_the_guest_agent_only_when_there_is_one() {
    let bed = Testbed::new(1);
    for (keys, kind, channel) in [
        ("count: 1", Ready::Started, false),
        ("cloud_init: { packages: [qemu-guest-agent] }", Ready::Agent, true),
        ("ready: cloud-init", Ready::CloudInit, true),
        ("ready: { tcp: 22 }", Ready::Tcp, true),
    ] {
        let plan = bed.plan(&cloud(keys));
        assert_eq!(
            (plan.vm("web-1").recipe.ready.as_ref().unwrap().kind(), plan.settings().guest_agent),
            (kind, channel),
            "{keys}"
        );
    }
    says(&bed.plan(&cloud("ready: { tcp: 22 }")).warning().message, "only the guest agent");
}

#[test]
fn a_base_is_needed_by_linked_clones_and_by_clones_not_yet_made() {
    let mut bed = Testbed::new(1);
    let file = groups(&format!(
        "copy: {{ {IMAGE}, storage: nfs, clone: full }}\nlink: {{ {IMAGE}, storage: nfs }}"
    ));
    let base = bed.store(&file).copies()[0].clone();
    assert_eq!(users_of(&base, &bed.records, &bed.inventories), ["lab/copy-1", "lab/link-1"]);
    bed.settle();
    let by_hand = vec!["nfs:90000/base-90000-disk-0.qcow2/555/vm-555-disk-0.qcow2".to_owned()];
    bed.add("pve1", pb::Guest { volumes: by_hand, ..foreign_vm(555, 1) });
    assert_eq!(
        users_of(&base, &bed.records, &bed.inventories),
        ["VM 555 (other-555) on pve1", "lab/link-1"]
    );
}
