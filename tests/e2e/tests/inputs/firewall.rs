//! The firewall, on the example that makes staging and production from one definition.

use std::fs;

use drover_e2e::{Bed, Ran, eventually, repository};

fn cluster() -> Bed {
    let bed = Bed::up(&["--nodes", "3", "--pve", "9"]);
    let template = "boot: order=scsi0\nname: debian\nnet0: virtio=BC:24:11:00:00:01,bridge=vmbr0\n\
                    scsi0: nfs:900/base-900-disk-0.raw,size=8M\ntags: debian;stable\ntemplate: 1\n";
    bed.place("pve1", 900, template);
    for name in ["shop.yaml", "production.yaml"] {
        fs::copy(repository().join("examples/environments").join(name), bed.path(name)).unwrap();
    }
    bed
}

fn drover(bed: &Bed, line: &str) -> Ran {
    bed.drover(&Vec::from_iter(line.split(' ')))
}

fn path(bed: &Bed, owner: impl std::fmt::Display) -> std::path::PathBuf {
    bed.on("pve1", format!("etc/pve/firewall/{owner}.fw"))
}

fn firewall(bed: &Bed, vmid: u32) -> String {
    fs::read_to_string(path(bed, vmid)).unwrap().replace("\n\n", "\n").replace('\n', "|")
}

#[test]
fn only_an_environment_s_own_web_vms_reach_its_database_as_they_come_and_go() {
    const PROD: &str = "shop.yaml production.yaml";
    let bed = cluster();
    drover(&bed, "apply shop.yaml --yes").exits(2).says("the firewall of cluster main is off");
    assert!(!path(&bed, "cluster").exists());
    fs::write(path(&bed, "cluster"), "[OPTIONS]\nenable: 1\n").unwrap();
    fs::write(path(&bed, 900), "[RULES]\nIN ACCEPT -p icmp # from the template\n").unwrap();

    let arrival = bed.fault(&["pause", "start", "begin"]).stdout;
    drover(&bed, "apply shop.yaml --set web_count=0 --yes --detach").ok();
    eventually("the first start", || fs::metadata(arrival.trim()).ok());
    let staging = bed.await_vm("staging-db-1", |_| true).vmid;
    assert!(firewall(&bed, staging).contains("-dport 5432 # drover|"));
    bed.fault(&["clear"]);
    drover(&bed, "watch shop-staging").ok();

    drover(&bed, "apply shop.yaml --yes").ok();
    drover(&bed, &format!("apply {PROD} --yes")).ok();
    let db = bed.await_vm("prod-db-1", |_| true).vmid;
    let web_set = |vmid| {
        let text = firewall(&bed, vmid);
        text.split("[IPSET drover-web]|").nth(1).unwrap().split('[').next().unwrap().to_owned()
    };
    let has_web = |vmid, fleet: &str| {
        let web = bed.status().into_iter().filter(|vm| vm.fleet == fleet && vm.group == "web");
        let mut ips = Vec::from_iter(web.flat_map(|vm| vm.ips).filter(|ip| ip.contains('.')));
        ips.sort();
        eventually("the addresses of web", || {
            (web_set(vmid) == ips.join("|") + "|").then_some(ips.len())
        })
    };
    assert_eq!([has_web(staging, "shop-staging"), has_web(db, "shop-prod")], [2, 6]);
    assert!(bed.guest(db).get("net0").unwrap().contains("firewall=1"));
    let ha = fs::read_to_string(bed.on("pve1", "etc/pve/ha/resources.cfg")).unwrap();
    assert!(ha.contains(&format!("vm: {db}")) && ha.contains("max_restart 2"), "{ha}");
    drover(&bed, &format!("plan {PROD}")).ok().says("nothing to change");

    // The database's own settings do not change, so it has no action.
    let grown = drover(&bed, &format!("apply {PROD} --set web_count=4 --yes --json")).ok();
    assert_eq!(grown.json()["actions"].as_array().unwrap().len(), 1);
    assert_eq!(has_web(db, "shop-prod"), 8);
    drover(&bed, "destroy shop-prod/prod-web-4 --yes").ok();
    assert_eq!(has_web(db, "shop-prod"), 6);

    let text = fs::read_to_string(path(&bed, db)).unwrap();
    fs::write(
        path(&bed, db),
        text.replace("-dport 5432 # drover", "# drover\nOUT DROP -dest 203.0.113.9"),
    )
    .unwrap();
    drover(&bed, &format!("apply {PROD} --yes")).ok().says("firewall.rules");
    let rules = "IN ACCEPT -p icmp # from the template|IN ACCEPT -source +guest/drover-web -p tcp -dport 5432 # drover|OUT DROP -dest 203.0.113.9|";
    assert!(firewall(&bed, db).contains(rules), "{}", firewall(&bed, db));
    assert_eq!(bed.boots(db), 1);

    bed.write("open.yaml", "groups: {db: {firewall: false}}");
    drover(&bed, &format!("apply {PROD} open.yaml --yes")).ok();
    assert!(!firewall(&bed, db).contains("drover") && firewall(&bed, db).contains("OUT DROP"));
    assert!(firewall(&bed, db).contains("enable: 0"));
    assert!(!firewall(&bed, db).contains("policy_in"));
}
