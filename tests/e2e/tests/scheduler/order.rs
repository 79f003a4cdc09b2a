//! `after` gates starting, and nothing else.

use drover_e2e::{Bed, Vm, eventually, shared};

use crate::{HEAD, named, spread};

const KUBERNETES: &str = "vmids: 300-349
defaults: {image: ./os.qcow2, storage: local-lvm, cloud_init: {packages: [qemu-guest-agent]}}
groups:
  worker: {count: 4, disk: 8G, data_disks: [{name: data, size: 10G}], after: [control]}
  control: {count: 3, vmid: 300, spread: node}";

fn group<'a>(vms: &'a [Vm], name: &'a str) -> impl Iterator<Item = &'a Vm> {
    vms.iter().filter(move |vm| vm.group == name)
}

fn since<'a>(vm: &'a Vm, condition: &str) -> &'a str {
    let conditions = vm.more["conditions"].as_array().unwrap();
    conditions.iter().find(|it| it["type"] == condition).unwrap()["since"].as_str().unwrap()
}

fn assert_ordered(vms: &[Vm]) {
    assert!(vms.iter().all(|vm| vm.phase == "Ready"), "{vms:#?}");
    assert_eq!(spread(group(vms, "control")), [("pve1", 1), ("pve2", 1), ("pve3", 1)]);
    let ready = group(vms, "control").map(|vm| since(vm, "Ready")).max().unwrap();
    assert!(group(vms, "worker").all(|vm| since(vm, "Started") >= ready), "{vms:#?}");
}

#[test]
fn workers_are_prepared_meanwhile_and_start_after_the_last_control_plane() {
    let bed = Bed::up(&[]);
    bed.image("os.qcow2", 4);
    bed.fault(&["pause", "start", "begin", "--vmid", "302"]);
    bed.apply(&format!("{HEAD}{KUBERNETES}"), &["--detach"]).ok();
    let waits = |vm: &Vm| vm.more["detail"] == "waiting for control to be ready";
    let vms = eventually("all but one control plane ready, and the workers waiting", || {
        let vms = bed.status();
        let ready = group(&vms, "control").filter(|vm| vm.phase == "Ready").count();
        (ready == 2 && group(&vms, "worker").all(waits)).then_some(vms)
    });
    for worker in group(&vms, "worker") {
        let text = bed.guest(worker.vmid).text;
        assert!(text.contains("size=8G") && text.contains("serial=data"), "{text}");
        assert_eq!(bed.process_of(worker.vmid), None);
    }
    bed.drover(&["explain", "lab/worker-1"]).ok().says("waiting for control");
    bed.fault(&["wait", "start", "begin"]);
    bed.fault(&["resume", "start", "begin"]);
    bed.drover(&["watch", "lab"]).ok();
    assert_ordered(&bed.status());
}

#[test]
fn a_failed_control_plane_fails_the_workers_and_retry_recovers_all() {
    let bed = Bed::up(&[]);
    bed.image("os.qcow2", 4);
    bed.fault(&["fail", "start", "start failed: QEMU exited with code 1", "--vmid", "301"]);
    let vms = bed.apply(&format!("{HEAD}{KUBERNETES}"), &[]).exits(1).vms();
    assert_eq!(named(&vms, "control-2").reason.as_deref(), Some("TaskFailed"));
    for worker in group(&vms, "worker") {
        assert_eq!(worker.reason.as_deref(), Some("DependencyFailed"), "{worker:#?}");
        assert!(worker.message.as_ref().unwrap().contains("control-2"));
        assert_eq!(bed.process_of(worker.vmid), None);
    }
    bed.drover(&["retry", "lab", "--yes"]).ok();
    assert_ordered(&bed.status());
    assert_eq!(bed.leftovers(), [""; 0]);

    let cycle = format!("{HEAD}{}", KUBERNETES.replace("spread: node", "after: [worker]"));
    bed.plan(&cycle, &[]).exits(2).says("cycle");
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_kubernetes_fleet_starts_in_order() {
    let file = shared("fleets/kubernetes.yaml");
    let bed = Bed::up(&[]);
    bed.image("debian.qcow2", 4);
    assert_ordered(&bed.apply(&std::fs::read_to_string(file).unwrap(), &[]).ok().vms());
}
