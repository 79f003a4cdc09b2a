//! Which node, and why.

use std::fs;

use drover_e2e::Bed;

use crate::{container, fleet, named, spread, template, template_config};

#[test]
fn unequal_nodes_fill_by_what_they_have_and_a_refusal_counts_them() {
    let nodes =
        ["--node", "pve1:memory=18G", "--node", "pve2:memory=34G", "--node", "pve3:bridges=vmbr0"];
    let bed = Bed::up(&nodes);
    // A template holds no memory, and a container that starts on boot does.
    bed.place("pve1", 900, template_config(900, "nfs").replace("memory: 1024", "memory: 65536"));
    container(&bed, "pve2", 100, "hostname: ct\nmemory: 8192\nonboot: 1\n");
    let file = |count| {
        fleet(&format!("a: {{count: {count}, memory: 8G, networks: [side]}}"))
            + "networks: {side: {bridge: vmbr1}}"
    };
    bed.plan(&file(7), &[]).exits(2);
    let refusal = bed.drover(&["plan", "fleet.yaml"]).exits(2).says("5 of 7 in groups.a fit");
    refusal.says("3 nodes ruled out").says("2  memory").says("1  bridge");

    bed.plan(&file(5), &[]).ok();
    bed.drover(&["node", "cordon", "pve3"]).ok();
    bed.drover(&["plan", "fleet.yaml"]).ok().says("8G -> 32G").says("would not survive");
    bed.drover(&["node", "uncordon", "pve3"]).ok();
    let vms = bed.apply(&file(5), &[]).ok().vms();
    assert_eq!(spread(&vms), [("pve1", 2), ("pve2", 3)]);
    assert_eq!(Vec::from_iter(vms.iter().map(|vm| vm.vmid)), [101, 102, 103, 104, 105]);
    let why = bed.drover(&["explain", "lab/a-1", "--json"]).ok().json();
    let why = why["placement"].as_str().unwrap();
    assert!(
        why.starts_with("Of 2 nodes that suit it, pve1") && why.contains("8G of the 16G"),
        "{why}"
    );
    bed.plan(&fleet("b: {vmid: 100, memory: 1G}").replace("lab", "other"), &[])
        .exits(2)
        .says("container");
}

#[test]
fn two_vms_never_get_one_pci_device() {
    let bed = Bed::up(&[]);
    template(&bed, 900, "nfs");
    let map = |node, slot| format!("\tmap id=10de:2204,node={node},path=0000:0{slot}:00.0\n");
    let mapping = format!("gpu\n{}{}{}", map("pve2", 1), map("pve2", 2), map("pve3", 1));
    fs::write(bed.on("pve1", "etc/pve/mapping/pci.cfg"), mapping).unwrap();
    bed.place("pve2", 100, "hostpci0: mapping=gpu\nname: theirs\n");
    let file = |count| fleet(&format!("a: {{count: {count}, pci: [{{mapping: gpu}}]}}"));
    let vms = bed.apply(&file(2), &[]).ok().vms();
    assert_eq!(spread(&vms), [("pve2", 1), ("pve3", 1)]);
    assert!(vms.iter().all(|vm| bed.guest(vm.vmid).get("hostpci0") == Some("mapping=gpu")));
    bed.plan(&file(3), &[]).exits(2).says("gpu");
    bed.plan(&file(1).replace("lab", "other"), &[]).exits(2).says("gpu");
}

#[test]
fn a_cordoned_node_gets_nothing_new_and_a_removed_one_is_forgotten() {
    let bed = Bed::up(&["--nodes", "2"]);
    template(&bed, 900, "nfs");
    let file = |count| fleet(&format!("a: {{count: {count}}}"));
    bed.drover(&["node", "cordon", "pve2"]).ok();
    bed.drover(&["nodes"]).ok().says("cordoned");
    assert_eq!(spread(&bed.apply(&file(2), &[]).ok().vms()), [("pve1", 2)]);
    bed.plan(&fleet("a: {count: 3, nodes: [pve2]}"), &[])
        .exits(2)
        .says("drover node uncordon pve2");
    bed.drover(&["node", "uncordon", "pve2"]).ok();
    let vms = bed.apply(&file(3), &[]).ok().vms();
    assert_eq!(spread(&vms), [("pve1", 2), ("pve2", 1)]);

    let far = named(&vms, "a-3").vmid;
    let before = (bed.guest(far), bed.process_of(far));
    bed.drover(&["node", "remove", "pve2"]).exits(2).says("still holds lab/a-3");
    bed.drover(&["node", "remove", "pve2", "--force"]).ok().says("Forgot 1 VM");
    assert_eq!(bed.drover(&["nodes", "--json"]).ok().json()["nodes"].as_array().unwrap().len(), 1);
    assert_eq!(spread(&bed.status()), [("pve1", 2)]);
    bed.drover(&["destroy", "lab", "--yes"]).ok();
    assert_eq!((bed.guest(far), bed.process_of(far)), before);
}

#[test]
fn fleets_share_a_pool_and_skip_what_other_guests_hold() {
    let bed = Bed::up(&["--nodes", "2", "--no-agent", "pve2"]);
    template(&bed, 900, "local-lvm");
    bed.place("pve2", 100, "ipconfig0: ip=192.0.2.3/24,ip6=2001:DB8:0::2/64\nname: theirs\n");
    container(&bed, "pve1", 101, "hostname: ct\nnet0: name=eth0,bridge=vmbr0,ip=192.0.2.5/24\n");
    let file = |name: &str, count| {
        fleet(&format!("{name}: {{count: {count}, networks: [lan]}}")).replace("lab", name)
            + "networks:\n  lan: {bridge: vmbr0, subnet: 192.0.2.0/24, gateway: 192.0.2.1,
               range: 192.0.2.1-192.0.2.8, exclude: [192.0.2.4],
               subnet6: '2001:db8::/64', range6: '2001:db8::1-2001:db8::ff'}"
    };
    let applies = ["a", "b"].map(|name| {
        bed.write(name, file(name, 2));
        bed.drover_command(&["apply", name, "--yes"])
    });
    std::thread::scope(|scope| {
        for mut apply in applies {
            scope.spawn(move || drover_e2e::Ran::of(&mut apply).ok());
        }
    });
    let mut ips = Vec::from_iter(bed.status().into_iter().flat_map(|vm| vm.ips));
    ips.sort();
    let (v4, v6) = (
        [2, 6, 7, 8].map(|n| format!("192.0.2.{n}")),
        [1, 3, 4, 5].map(|n| format!("2001:db8::{n}")),
    );
    assert_eq!(ips, [v4, v6].concat());
    bed.plan(&file("c", 1), &[]).exits(2).says("192.0.2.1-192.0.2.8");
    bed.drover(&["destroy", "a", "--yes"]).ok();
    bed.plan(&file("c", 2), &[]).ok();
}

#[test]
fn ha_pool_onboot_and_tags_work_on_both_versions() {
    for version in ["8", "9"] {
        let bed = Bed::up(&["--nodes", "2", "--pve", version]);
        template(&bed, 900, "nfs");
        fs::write(bed.on("pve1", "etc/pve/user.cfg"), "pool:shop::::\n").unwrap();
        let read = |name: &str| fs::read_to_string(bed.on("pve1", "etc/pve").join(name)).unwrap();
        let file =
            fleet("a: {count: 2, vmid: 200, ha: true, pool: shop, onboot: true, tags: [web, DB]}");
        bed.plan(&file.replace("pool: shop", "pool: shoq"), &[])
            .exits(2)
            .says("did you mean `shop`");
        bed.plan(&file.replace("ha: true", "ha: true, storage: thick"), &[])
            .exits(2)
            .says("shared");
        for vm in bed.apply(&file, &[]).ok().vms() {
            let guest = bed.guest(vm.vmid);
            assert_eq!(guest.get("onboot"), Some("1"));
            assert_eq!(guest.get("tags").unwrap().to_lowercase(), "db;drover;web");
            assert!(read("ha/resources.cfg").contains(&format!("vm: {}", vm.vmid)));
        }
        assert!(read("user.cfg").contains("200,201"), "{}", read("user.cfg"));
        bed.plan(&file, &["--check"]).ok();
        bed.drover(&["destroy", "lab", "--yes"]).ok();
        assert!(!(read("user.cfg") + &read("ha/resources.cfg")).contains("20"));
    }
}
