//! The options of NICs, drives and SMBIOS, from the file to the config and back through `adopt`.

use std::fs;

use drover_e2e::Bed;

use crate::{HEAD, one_node};

const TUNED: &str = "
networks:
  lan: {bridge: vmbr0, subnet: 192.0.2.0/24, gateway: 192.0.2.1, range: 192.0.2.50-192.0.2.99, subnet6: auto, rate: 100M}
  wan: {bridge: vmbr0, subnet: 203.0.113.7/32, gateway: 203.0.113.1, model: e1000}
groups:
  db:
    vmid: 200
    image: ./a.qcow2
    storage: local-lvm
    networks: [lan, wan]
    smbios: {serial: 'ds=nocloud,h=db', manufacturer: Acme Ltd}
    disk_options: {cache: writeback, mbps_wr: 200}
    data_disks: [{name: data, size: 1G, slot: scsi7, options: {backup: false, cache: null}}]
    overrides: {db-1: {mac: ['BC:24:11:00:00:01', 'BC:24:11:00:00:02']}}
";

fn kinds(bed: &Bed, fleet: &str) -> String {
    let plan = bed.plan(fleet, &[]).json();
    Vec::from_iter(
        plan["actions"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()),
    )
    .join(" ")
}

#[test]
fn each_option_reaches_the_config_changes_live_where_it_can_and_is_watched() {
    let bed = one_node();
    bed.image("a.qcow2", 64);
    let fleet = format!("{HEAD}{TUNED}");
    bed.apply(&fleet, &[]).ok();
    let has = |key: &str, part: &str| {
        let vm = bed.guest(200);
        assert!(vm.get(key).unwrap().contains(part), "no {part} in {key} of\n{}", vm.text);
    };
    has("net0", "virtio=BC:24:11:00:00:01,bridge=vmbr0,rate=100");
    has("net1", "e1000=BC:24:11:00:00:02");
    has("ipconfig0", "gw=192.0.2.1,ip=192.0.2.50/24,ip6=auto");
    assert_eq!(bed.guest(200).get("ipconfig1"), Some("ip=203.0.113.7/32"));
    has("scsi0", "cache=writeback");
    has("scsi7", "backup=0,mbps_wr=200,serial=data");
    has("smbios1", "serial=ZHM9bm9jbG91ZCxoPWRi");
    has("smbios1", "uuid=");
    assert_eq!(kinds(&bed, &fleet), "");

    let slower = fleet.replace("100M", "12.5").replace("mbps_wr: 200", "mbps_wr: 50");
    bed.apply(&slower, &[]).ok();
    has("net0", "rate=12.5");
    has("scsi7", "mbps_wr=50");
    assert_eq!((bed.boots(200), kinds(&bed, &slower)), (1, String::new()));

    // Proxmox writes this one at once, although only a new QEMU process has it.
    let stricter = slower.replace("cache: writeback", "cache: writeback, werror: stop");
    assert_eq!(kinds(&bed, &stricter), "restart");
    bed.apply(&stricter, &["--allow", "restart"]).ok();
    assert_eq!((bed.boots(200), kinds(&bed, &stricter)), (2, String::new()));

    let line = bed.guest(200).get("scsi0").unwrap().replace("mbps_wr=50", "mbps_wr=999");
    bed.qm("pve1", &["set", "200", "--scsi0", &line]).ok();
    assert_eq!(kinds(&bed, &stricter), "change");
    bed.apply(&stricter, &[]).ok();
    has("scsi0", "mbps_wr=50");
}

#[test]
fn adopt_writes_nics_disks_and_cpu_and_knows_a_disk_without_a_serial_after_a_move() {
    let bed = Bed::up(&["--nodes", "2"]);
    let options = "create 300 --name old --cpu x86-64-v3,flags=+aes --machine q35 --scsi0 local-lvm:1,cache=writeback,discard=on \
                   --scsi1 local-lvm:2,iops=500 --ide2 local-lvm:cloudinit --boot order=scsi0 \
                   --net0 virtio,bridge=vmbr0,tag=7,queues=2 --net2 e1000,bridge=vmbr0,firewall=1 --net3 virtio,bridge=vmbr0 \
                   --ipconfig0 ip=192.0.2.9/24,gw=192.0.2.1,ip6=auto --ipconfig2 ip=198.51.100.9/32,gw=198.51.100.1";
    bed.qm("pve1", &Vec::from_iter(options.split_whitespace())).ok();
    let before = bed.guest(300);
    bed.drover(&["adopt", "--fleet", "old", "--vmid", "300", "--out", "old.yaml", "--yes"]).ok();
    let file = fs::read_to_string(bed.path("old.yaml")).unwrap();
    for part in [
        "cpu: \"x86-64-v3,flags=+aes\"",
        "networks: [vmbr0-vlan7, vmbr0, vmbr0-2]",
        "slot: scsi1",
        "iops: 500",
        "cache: writeback",
    ] {
        assert!(file.contains(part), "no {part} in\n{file}");
    }
    assert_eq!((kinds(&bed, &file), bed.guest(300).values()), (String::new(), before.values()));

    bed.drover(&["move", "old", "--node", "pve2", "--yes"]).ok();
    assert_eq!(kinds(&bed, &file), "");
    let larger = file.replace("size: 2G", "size: 3G").replace("protect: true", "protect: false");
    bed.apply(&larger, &[]).ok();
    assert!(
        bed.guest(300)
            .get("scsi1")
            .is_some_and(|it| it.contains("size=3G") && !it.contains("serial"))
    );
    bed.plan(&larger.replace("name: scsi1", "name: data"), &[]).exits(2).says("cannot be renamed");
    let refused = bed.drover(&["destroy", "old", "--yes"]).says("--allow delete-data");
    assert_ne!(refused.code, Some(0));
}

#[test]
fn the_node_s_own_qm_judges_options() {
    let bed = one_node();
    bed.image("a.qcow2", 64);
    let with = |options: &str| {
        format!("{HEAD}groups:\n  a:\n    image: ./a.qcow2\n    options:\n      {options}\n")
    };
    let refused = bed
        .plan(&with("ostype: bogus\n      turbo-boost: 1\n      tablet: false"), &[])
        .exits(2)
        .json();
    let errors = refused["errors"].as_array().unwrap();
    let said = Vec::from_iter(errors.iter().map(|it| format!("{} {}", it["line"], it["hint"])));
    assert!(
        matches!(&said[..], [a, b] if a.starts_with('7') && a.contains("l26") && b.starts_with('8') && b.contains("no such option")),
        "{said:?}"
    );
    assert_eq!(kinds(&bed, &with("ostype: l24")), "import create");
    assert!(bed.guests().is_empty());
}
