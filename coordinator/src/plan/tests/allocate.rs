//! VMIDs and addresses.

use drover_proto::pb;

use super::testbed::*;
use crate::plan::another_vmid;

fn on(network: &str, keys: &str) -> String {
    format!(
        "networks:\n  lan: {{ bridge: vmbr0, {network} }}\n{}",
        cloud(&format!("networks: [lan], {keys}"))
    )
}

const LAN: &str = "subnet: 10.0.0.0/24, gateway: 10.0.0.1, range: 10.0.0.1-10.0.0.8";

fn crowded() -> Testbed {
    let mut bed = Testbed::new(2)
        .with("pve1", foreign_vm(100, 1))
        .with("pve2", pb::Guest { container: true, ..foreign_vm(101, 1) });
    bed.node("pve1").vmids.insert(102, "pve9".into());
    bed.storage("pve2", "thick").volumes.push(pb::Volume {
        id: "thick:vm-103-disk-0".into(),
        vmid: 103,
        bytes: GIB,
        ..Default::default()
    });
    bed.store(&format!("fleet: other\n{}", cloud("vmid: 104")));
    bed
}

#[test]
fn the_lowest_vmids_that_nothing_holds_come_after_the_fixed_ones() {
    let file = format!(
        "base_vmids: 106-109\n{}",
        groups(&format!("a: {{ {IMAGE}, count: 2 }}\nb: {{ {IMAGE}, vmid: 110 }}"))
    );
    let plan = crowded().plan(&file);
    assert_eq!(plan.vmids(), [105, 111, 110]);
    assert!(plan.copies().iter().all(|base| (106..=109).contains(&base.vmid.get())));
    assert_eq!((plan.vm("a-1").vmids.is_some(), plan.vm("b-1").vmids), (true, None));
}

#[test]
fn a_fixed_vmid_that_is_taken_names_its_holder() {
    let holders = [
        "VM 100 (other-100) on pve1",
        "container 101",
        "a guest on pve9",
        "volume thick:vm-103-disk-0",
        "other/web-1",
    ];
    for (vmid, holder) in (100..).zip(holders) {
        let error = crowded().error(&cloud(&format!("vmid: {vmid}")));
        says(&error.message, holder);
        assert_eq!(
            (error.path.as_str(), error.reason()),
            ("groups.web.vmid", pb::Reason::VmidTaken)
        );
    }
    assert_eq!(crowded().error(&cloud("vmid: 100, count: 3")).notes, ["likewise web-2, web-3"]);
}

#[test]
fn a_range_that_runs_out_is_an_error() {
    let error = crowded().error(&format!("vmids: 100-106\n{}", cloud("count: 5")));
    assert_eq!(
        (error.path.as_str(), error.message.as_str()),
        ("vmids", "100-106 is 3 free VMIDs short on cluster main")
    );
    assert_eq!(
        Testbed::new(3).error(&format!("base_vmids: 500-501\n{}", cloud("count: 3"))).path,
        "base_vmids"
    );
}

#[test]
fn after_a_collision_only_a_vmid_that_the_file_left_open_is_replaced() {
    let mut bed = crowded();
    let plan = bed.store(&groups(&format!("a: {{ {IMAGE} }}\nb: {{ {IMAGE}, vmid: 106 }}")));
    let another = |name| another_vmid(plan.vm(name), &bed.records, &bed.inventories).map(u32::from);
    assert_eq!((another("a-1"), another("b-1")), (Some(107), None));
}

#[test]
fn clusters_have_their_own_vmids_and_share_addresses() {
    let mut bed = Testbed::new(1);
    bed.join("west/pve1");
    let network = format!(
        "networks:\n  lan: {{ bridge: vmbr0, {LAN} }}\ndefaults: {{ {IMAGE}, networks: [lan] }}\n"
    );
    let plan =
        bed.plan(&format!("{network}{}", groups("a: { cluster: main }\nb: { cluster: west }")));
    assert_eq!((plan.vmids(), plan.ips()), (vec![100, 100], vec!["10.0.0.2", "10.0.0.3"]));
    assert_eq!((plan.copies().len(), plan.loads.len()), (2, 2));
    assert_ne!(plan.vm("a-1").uid, plan.vm("b-1").uid);
}

#[test]
fn an_address_in_use_is_never_given_out() {
    let mut bed = Testbed::new(1)
        .with("pve1", pb::Guest { addresses: vec!["10.0.0.3".into()], ..foreign_vm(500, 1) });
    assert_eq!(bed.store(&format!("fleet: other\n{}", on(LAN, "count: 1"))).ips(), ["10.0.0.2"]);
    let network = format!("{LAN}, exclude: [10.0.0.5-10.0.0.6]");
    let plan = bed.plan(&on(&network, "count: 3, overrides: { web-3: { ip: 10.0.0.4 } }"));
    assert_eq!(plan.ips(), ["10.0.0.7", "10.0.0.8", "10.0.0.4"]);
    let nic = &plan.vm("web-1").recipe.nics()[0];
    assert_eq!((nic.ipv4(), nic.gateway4()), ("10.0.0.7/24", "10.0.0.1"));

    let error = bed.error(&on(&network, "count: 5"));
    assert_eq!(error.message, "network lan has no free address for 2 VMs in 10.0.0.1-10.0.0.8");
    assert_eq!(error.path, "networks.lan.range");
    for (ip, holder) in [("10.0.0.2", "other/web-1"), ("10.0.0.3", "VM 500")] {
        says(
            &bed.error(&on(LAN, &format!("overrides: {{ web-1: {{ ip: {ip} }} }}"))).message,
            holder,
        );
    }
}

#[test]
fn ipv6_steps_over_a_vast_exclusion_and_knows_every_spelling() {
    let held = vec!["2001:DB8:0:0:1:0:0:0".into()];
    let bed = Testbed::new(1).with("pve1", pb::Guest { addresses: held, ..foreign_vm(500, 1) });
    let network = "subnet: '2001:db8::/64', range: '2001:db8::1-2001:db8::ffff:0:0:0', exclude: ['2001:db8::2-2001:db8::ffff:ffff:ffff']";
    let plan = bed.plan(&on(network, "count: 2"));
    assert_eq!(plan.ips(), ["2001:db8::1", "2001:db8::1:0:0:1"]);
    assert_eq!(plan.vm("web-1").recipe.nics()[0].ipv6(), "2001:db8::1/64");
}

#[test]
fn a_mac_goes_to_the_first_nic_unless_a_guest_has_it() {
    let file = cloud("overrides: { web-1: { mac: 'bc:24:11:00:00:01' } }");
    assert_eq!(Testbed::new(1).plan(&file).vm("web-1").recipe.nics()[0].mac(), "BC:24:11:00:00:01");
    let bed = Testbed::new(1)
        .with("pve1", pb::Guest { macs: vec!["bc:24:11:00:00:01".into()], ..foreign_vm(500, 1) });
    says(&bed.error(&file).message, "VM 500");
}
