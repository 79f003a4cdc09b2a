//! Rollouts that meet a migration, a cancel, or another group.

use drover_e2e::{Bed, eventually};

use crate::from_image;
use crate::scene::*;

fn rolling<'a>(bed: &'a Bed, file: &str, consent: &str) -> Background<'a> {
    bed.write("next.yaml", file);
    let args = ["apply", "next.yaml", "--yes", "--json", "--allow", consent];
    Background::of(bed, "rollout", &mut bed.drover_command(&args))
}

fn first_byte(bed: &Bed, vmid: u32) -> String {
    let guest = bed.guest(vmid);
    let disk = bed.volume_path(&guest.node, guest.volume("scsi0"));
    let mut read = std::process::Command::new("qemu-io");
    let dump = drover_e2e::Ran::of(read.args(["-rU", "-c", "read -v 0 16"]).arg(disk)).ok();
    dump.stdout.lines().next().unwrap().to_owned()
}

#[test]
fn a_vm_that_is_migrated_while_it_waits_is_replaced_where_it_is() {
    let bed = Bed::up(&["--nodes", "2"]);
    let group = "web: { count: 2, storage: local-lvm, nodes: [pve1], rollout: { canary: 1 } }";
    let file = from_image(&bed, group);
    bed.apply(&file, &[]).ok();
    let old = first_byte(&bed, 701);
    bed.image("b.qcow2", 64);
    fault(&bed, "pause shutdown begin");
    let rollout = rolling(&bed, &file.replace("a.qcow2", "b.qcow2"), "replace");
    fault(&bed, "wait shutdown begin");
    admin(&bed, "qm migrate 701 pve2 --online --with-local-disks");
    fault(&bed, "resume shutdown begin");
    let vms = rollout.end().ok().vms();
    assert_eq!([&vms[1].node, &vms[1].phase], ["pve2", "Ready"]);
    assert_eq!(first_byte(&bed, 701), first_byte(&bed, 700));
    assert_ne!(first_byte(&bed, 701), old);
    assert!(bed.guests().iter().all(|(vmid, it)| *vmid < 800 || it.get("template").is_some()));
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn a_vm_that_is_migrated_just_as_its_turn_comes_is_replaced_too() {
    let bed = Bed::up(&["--nodes", "2"]);
    let file = from_image(&bed, "web: { storage: local-lvm, nodes: [pve1] }");
    bed.apply(&file, &[]).ok();
    let old = first_byte(&bed, 700);
    bed.image("b.qcow2", 64);
    fault(&bed, "pause clone end");
    let rollout = rolling(&bed, &file.replace("a.qcow2", "b.qcow2"), "replace");
    fault(&bed, "wait clone end");
    fault(&bed, "pause migrate stub");
    let line = ["pve1", "migrate", "700", "pve2", "--online", "--with-local-disks"];
    let migration = Background::of(&bed, "migrate", &mut bed.sandbox_command("qm", &line));
    fault(&bed, "wait migrate stub");
    fault(&bed, "resume clone end");
    bed.await_vm("web-1", |vm| detail(vm).contains("lock: migrate"));
    fault(&bed, "resume migrate stub");
    migration.end().ok();
    assert_eq!(rollout.end().ok().vms()[0].node, "pve2");
    assert_ne!(first_byte(&bed, 700), old);
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn a_cancelled_restart_starts_what_it_had_shut_down() {
    let bed = built(&[]);
    fault(&bed, "pause shutdown end");
    let rollout = rolling(&bed, &fleet("cores: 2"), "restart");
    fault(&bed, "wait shutdown end");
    drover(&bed, "cancel f --yes --detach").ok();
    let journal = bed.on("pve1", "var/lib/drover-agent/journal/assignment.json");
    eventually("the cancel on the node", || {
        std::fs::read_to_string(&journal).ok()?.contains(r#""goal":3"#).then_some(())
    });
    fault(&bed, "resume shutdown end");
    assert_failed(&rollout.end().exits(1).vms()[0], "Cancelled", "started again");
    assert!(bed.process_of(700).is_some());
}

fn tiers(bed: &Bed) -> String {
    let groups = "control: { count: 2, storage: local-lvm }\n  \
                  workers: { count: 2, storage: local-lvm, after: [control] }";
    bed.apply(&from_image(bed, groups), &[]).ok();
    bed.image("b.qcow2", 64);
    from_image(bed, groups).replace("a.qcow2", "b.qcow2")
}

#[test]
fn a_group_rolls_only_when_those_it_comes_after_are_done() {
    let bed = Bed::up(&["--nodes", "1"]);
    let next = tiers(&bed);
    fault(&bed, "pause start begin --vmid 701");
    let rollout = rolling(&bed, &next, "replace");
    fault(&bed, "wait start begin");
    bed.await_vm("workers-1", |vm| detail(vm) == "untouched until group control is done");
    assert_eq!(calls(&bed, "shutdown").len(), 2);
    fault(&bed, "resume start begin");
    assert!(rollout.end().ok().vms().iter().all(|vm| vm.phase == "Ready"));
    assert_eq!(calls(&bed, "shutdown").len(), 4);
}

#[test]
fn a_halt_leaves_the_groups_after_it_untouched() {
    let bed = Bed::up(&["--nodes", "1"]);
    let next = tiers(&bed);
    let workers = [702, 703].map(|vmid| Likeness::of(&bed, vmid));
    fault(&bed, "fail start broken --vmid 701");
    rolling(&bed, &next, "replace").end().exits(1).says("2 VMs are untouched");
    workers.iter().for_each(|worker| worker.assert_untouched(&bed));
}
