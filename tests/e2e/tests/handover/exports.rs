//! `inventory`, read by the real `ansible-inventory` and `ssh`.

use std::process::Command;

use drover_e2e::{Bed, Ran};
use serde_json::json;

use crate::bed;

const PROD: &str = r#"version: 1
fleet: prod
networks:
  lan: { bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.10-192.0.2.99 }
defaults: { template: base, networks: [lan], cloud_init: { user: ops.team } }
groups:
  a-b: { name: "web-1", tags: [x-y, "no"] }
  a_b: { name: "1e3", tags: [x_y, "1e3"] }
  a.b: { name: "all", tags: [x.y, x+y] }
  z: { name: "null" }
"#;

const OTHER: &str = r#"version: 1
fleet: "007"
networks:
  lan: { bridge: vmbr0, subnet: "2001:db8::/64", range: "2001:db8::10-2001:db8::99" }
groups:
  web: { template: base, networks: [lan] }
  dhcp: { template: base }
"#;

fn export(bed: &Bed, format: &str) -> String {
    let ran = bed.drover(&["inventory", "--format", format]).ok();
    ran.says("no address is known for 1 VM (dhcp-1)").stdout
}

#[test]
fn the_next_tool_reads_each_vm_under_a_name_of_its_own() {
    let bed = bed();
    let mut vms = bed.apply(PROD, &[]).ok().vms();
    vms.extend(bed.apply(OTHER, &[]).ok().vms());
    let hosts = [
        ("web-1_prod", "prod", "web-1"),
        ("1e3", "prod", "1e3"),
        ("all_prod", "prod", "all"),
        ("null", "prod", "null"),
        ("web-1_007", "007", "web-1"),
    ]
    .map(|(host, fleet, name)| {
        (host, vms.iter().find(|vm| vm.fleet == fleet && vm.name == name).unwrap())
    });

    let file = bed.write("hosts.yaml", export(&bed, "ansible"));
    let mut ansible = Command::new("ansible-inventory");
    ansible.args(["--list", "-i"]).arg(file).env("HOME", bed.path("")).env("LC_ALL", "C.UTF-8");
    let read = Ran::of(ansible.env("ANSIBLE_INVENTORY_UNPARSED_FAILED", "true")).ok();
    assert_eq!(read.stderr, "");
    let read = read.json();
    for (group, members) in [
        ("fleet_007", json!(["dhcp-1", "web-1_007"])),
        ("group_a_b", json!(["web-1_prod"])),
        ("group_a__5fb", json!(["1e3"])),
        ("group_a__2eb", json!(["all_prod"])),
        ("tag_x_y", json!(["web-1_prod"])),
        ("tag_x__5fy", json!(["1e3"])),
        ("tag_x__2by", json!(["all_prod"])),
        ("tag_no", json!(["web-1_prod"])),
        ("no_address", json!(["dhcp-1"])),
    ] {
        assert_eq!(read[group]["hosts"], members, "{group}");
    }
    let vars = &read["_meta"]["hostvars"];
    assert_eq!(vars.as_object().unwrap().len(), vms.len());
    assert_eq!(vars["1e3"]["drover_tags"], json!(["x_y", "1e3"]));
    assert_eq!(vars["null"]["ansible_user"], "ops.team");
    assert_eq!(vars["dhcp-1"].get("ansible_host"), None);
    for (host, vm) in hosts {
        let keys = ["ansible_host", "drover_fleet", "drover_name", "drover_node", "drover_vmid"];
        let expected = json!([vm.ips[0], vm.fleet, vm.name, vm.node, vm.vmid]);
        assert_eq!(json!(keys.map(|key| &vars[host][key])), expected);
    }

    // With -G, ssh prints what it would use and connects to nothing.
    let file = bed.write("ssh_config", export(&bed, "ssh"));
    let ssh = |host| Ran::of(Command::new("ssh").arg("-GF").arg(&file).arg(host)).ok();
    for (host, vm) in hosts {
        ssh(host).says(&format!("\nhostname {}\n", vm.ips[0]));
    }
    ssh("null_prod").says("\nuser ops.team\n");
    for unlisted in ["web-1", "dhcp-1"] {
        ssh(unlisted).says(&format!("\nhostname {unlisted}\n"));
    }

    let csv = export(&bed, "csv");
    assert_eq!(Vec::from_iter(csv.lines().map(|line| line.split(',').count())), [12; 7]);
    let (_, vm) = hosts[3];
    let row =
        format!("\nnull,prod,z,null,{0},ops.team,main,pve1,{1},Ready,{0},\n", vm.ips[0], vm.vmid);
    assert!(csv.contains(&row), "{csv}");

    let one = bed.drover(&["inventory", "prod/a-b", "--format", "json"]).ok().json();
    assert_eq!(one["groups"]["fleet_prod"], json!(["web-1"]));
}
