//! `replicate`, through a migration, the loss of a node, and the VM's end.

use std::fs;

use drover_e2e::{Bed, eventually};

use crate::lost::lose;
use crate::{assert_tidy, drover, fleet, found, label};

const DB: &str = "db: {vmid: 200, storage: local-zfs, replicate: {to: 1, schedule: '*/5'}, data_disks: [{name: data, size: 8M, keep: true}]}";

/// Runs Proxmox's scheduler on the VM's node, and gives the target of its one job.
fn replicate(bed: &Bed) -> String {
    bed.sandbox("run", &[&bed.guest(200).node, "pvesr", "run"]).ok();
    let jobs = fs::read_to_string(bed.on("pve1", "etc/pve/replication.cfg")).unwrap();
    let targets = Vec::from_iter(jobs.lines().filter_map(|line| line.strip_prefix("\ttarget ")));
    assert_eq!(targets.len(), 1, "{jobs}");
    targets[0].to_owned()
}

fn holders(bed: &Bed) -> Vec<String> {
    let of_vm = bed.volumes().into_iter().filter(|(_, volume)| volume.ends_with("vm-200-disk-1"));
    of_vm.map(|(node, _)| node).collect()
}

#[test]
fn a_replicated_vm_moves_between_its_holders_and_takes_its_replica_with_it_when_it_goes() {
    let bed = Bed::with_template(&["--nodes", "3"]);
    bed.apply(&fleet(DB), &[]).ok();
    let (home, target) = (bed.guest(200).node, replicate(&bed));
    let third = bed.nodes().into_iter().find(|it| ![&home, &target].contains(&it)).unwrap();
    drover(&bed, &format!("move lab --node {third} --yes"))
        .exits(1)
        .says(&format!("it is replicated to {target}"));
    drover(&bed, &format!("node drain {home} --yes")).ok();
    assert_eq!((bed.guest(200).node, bed.boots(200), holders(&bed).len()), (target, 1, 2));
    assert_eq!(replicate(&bed), home);
    drover(&bed, "plan fleet.yaml").ok().says("nothing to change");

    bed.sandbox("run", &["pve1", "pvesr", "disable", "200-0"]).ok();
    drover(&bed, "apply fleet.yaml --yes").ok().says("replicate");
    drover(&bed, "plan fleet.yaml").ok().says("nothing to change");
    // The new disk gets the name of the one that has just gone.
    bed.apply(
        &fleet(&DB.replace("{name: data, size: 8M, keep: true}", "")),
        &["--allow", "delete,delete-data"],
    )
    .ok();
    bed.apply(&fleet(&DB.replace("name: data", "name: logs")), &[]).ok();
    replicate(&bed);
    assert!(!drover(&bed, "plan fleet.yaml").ok().stderr.contains("fails"));
    assert_eq!(holders(&bed).len(), 2);
    drover(&bed, "destroy lab --yes --allow delete-data").ok();
    assert_tidy(&bed);
}

#[test]
fn a_lost_node_s_vm_runs_from_its_replica_and_no_disk_is_asked_for() {
    let bed = Bed::with_template(&["--nodes", "3"]);
    bed.apply(&fleet(&DB.replace("vmid", "nodes: [pve2, pve3], protect: true, vmid")), &[]).ok();
    label(&bed, 200, "scsi1", "replicated");
    let (home, target) = (bed.guest(200).node, replicate(&bed));
    label(&bed, 200, "scsi1", "written since");
    lose(&bed, "node-down", &home);
    drover(&bed, &format!("node lost {home} --powered-off --yes"))
        .ok()
        .says("runs from its replica of 20");
    assert_eq!(found(&bed, 200, "scsi1"), format!("{target} local-zfs replicated"));
    eventually("an empty plan", || {
        drover(&bed, "plan fleet.yaml").stdout.contains("nothing to change").then_some(())
    });
}

#[test]
fn a_kept_disk_comes_from_its_replica_when_the_system_disk_has_none_and_a_failing_job_is_a_warning()
{
    let bed = Bed::with_template(&["--nodes", "3"]);
    bed.apply(&fleet(&DB.replace("vmid", "nodes: [pve2, pve3], vmid")), &[]).ok();
    label(&bed, 200, "scsi1", "accounts");
    let (home, target) = (bed.guest(200).node, replicate(&bed));
    let system = bed.guest(200).volume("scsi0").to_owned();
    for words in [
        &["pvesm", "free", &system][..],
        &["pvesm", "alloc", "local-zfs", "200", "vm-200-disk-0", "8M"],
    ] {
        bed.sandbox("run", &[&[&*target], words].concat()).ok();
    }
    replicate(&bed);
    drover(&bed, "plan fleet.yaml")
        .says(&format!("the replication of db-1 to {target} fails: No common base"));
    bed.sandbox("run", &[&target, "pvesm", "free", &system]).ok();

    lose(&bed, "node-down", &home);
    drover(&bed, &format!("node lost {home} --powered-off --yes --allow replace"))
        .ok()
        .says("has its `keep` disks from its replica");
    assert_eq!(found(&bed, 200, "scsi1"), format!("{target} local-zfs accounts"));
}
