//! From one file to a running fleet, and back to nothing.

use drover_e2e::Bed;

#[test]
fn a_fleet_comes_and_goes_without_a_trace() {
    let bed = Bed::up(&[]);
    bed.image("a.qcow2", 64);
    let fleet = "version: 1\nfleet: f\ngroups:\n  web: { count: 3, image: ./a.qcow2, storage: local-lvm, disk: 2G }\n";
    let vms = bed.apply(fleet, &[]).ok().vms();
    assert_eq!(vms.iter().map(|vm| vm.phase.as_str()).collect::<Vec<_>>(), ["Ready"; 3]);
    assert_eq!(bed.leftovers(), [""; 0]);
    bed.plan(fleet, &["--check"]).ok();

    bed.drover(&["destroy", "f", "--yes"]).ok();
    bed.drover(&["image", "prune", "--yes"]).ok();
    assert_eq!((bed.guests().len(), bed.volumes().len()), (0, 0));
}
