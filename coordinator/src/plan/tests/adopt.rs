//! Taking over VMs that drover did not make.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::report::State;

use super::testbed::*;

fn found() -> Testbed {
    let guest = pb::Guest {
        name: String::new(),
        digest: "d1".into(),
        addresses: vec!["10.0.0.200".into()],
        disks: vec![disk("scsi0", "local-lvm", "vm-300-disk-0", 8)],
        boot_disk: "scsi0".into(),
        ..foreign_vm(300, 4)
    };
    Testbed::new(2).with("pve2", guest)
}

fn file(keys: &str) -> String {
    web(&format!("adopted: true, vmid: 300, {keys}"))
}

#[test]
fn an_adoption_manages_only_what_the_file_names() {
    let mut bed = found();
    let plan = bed.store(&file("memory: 4G"));
    let vm = plan.vm("web-1");
    assert_eq!((plan.kinds(), vm.driver.as_str(), vm.vmids), (vec![Kind::Adopt], "pve2", None));
    assert_eq!(
        (vm.errand.digest.as_str(), &vm.recipe.origin, vm.recipe.adopted),
        ("d1", &None, true)
    );
    assert_eq!(*plan.settings(), pb::Settings { memory_mib: Some(4096), ..Default::default() });
    assert_eq!(bed.plan(&file("memory: 4G")).guests, []);
    bed.settle();
    assert_eq!(bed.plan(&file("memory: 4G")).guests, []);
    assert_eq!(bed.plan(&file("memory: 8G")).kinds(), [Kind::Restart]);
    assert_eq!(bed.plan(&file("memory: 4G, storage: local-lvm")).kinds(), [Kind::Amend]);
    says(&bed.error(&file("storage: nfs")).hint, "on_storage_change: move");
    assert_eq!(bed.plan(&file(&format!("{IMAGE}, replace_on: []"))).action().kind(), Kind::Replace);
}

#[test]
fn an_adopted_vm_keeps_its_address() {
    let lan = "networks:\n  lan: { bridge: vmbr0, subnet: 10.0.0.0/24 }\n";
    for keys in ["", "overrides: { web-1: { ip: 10.0.0.200 } }"] {
        let text = format!("{lan}{}", file(&format!("networks: [lan], {keys}")));
        assert_eq!(found().plan(&text).ips(), ["10.0.0.200"]);
    }
}

#[test]
fn only_a_plain_idle_reachable_foreign_vm_is_adopted() {
    type Edit = fn(&mut Testbed);
    let cases: [(Edit, &str); 6] = [
        (|bed| drop(bed.remove(300)), "has no VM 300"),
        (|bed| bed.guest(300).template = true, "not a plain VM"),
        (|bed| bed.guest(300).container = true, "not a plain VM"),
        (|bed| bed.guest(300).lock = "backup".into(), "locked (backup)"),
        (|bed| drop(bed.store(&format!("fleet: other\n{}", file("")))), "on record as other/web-1"),
        (
            |bed| {
                bed.disconnect("pve2");
                bed.node("pve1").vmids.insert(300, "pve2".into());
            },
            "no connected agent",
        ),
    ];
    for (edit, words) in cases {
        let mut bed = found();
        edit(&mut bed);
        says(&bed.error(&file("")).message, words);
    }
}

#[test]
fn a_failed_adoption_is_tried_again_with_the_config_as_it_is_now() {
    let mut bed = found();
    bed.store(&file(""));
    bed.report("web-1", State::Failed, Some(pb::Reason::NotOurs));
    bed.guest(300).digest = "d2".into();
    let plan = bed.plan(&file(""));
    let vm = plan.vm("web-1");
    assert_eq!(
        (plan.kinds(), vm.revision, vm.errand.digest.as_str()),
        (vec![Kind::Adopt], 2, "d2")
    );
}

#[test]
fn an_adopted_vm_is_deleted_like_any_other_but_never_made_again() {
    let mut bed = found();
    bed.apply(&file("protect: true"));
    says(&bed.error("groups: {}").hint, "`drover release lab/web-1`");
    bed.apply(&file(""));
    assert_eq!(bed.plan("groups: {}").action().needs, ["delete"]);

    bed.remove(300);
    bed.report("web-1", State::Missing, None);
    let plan = bed.plan(&file(""));
    assert_eq!(plan.guests, []);
    says(&plan.warning().message, "is missing");
}
