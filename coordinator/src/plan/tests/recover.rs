//! Recovering marked guests when the records are gone.

use drover_proto::pb;
use drover_proto::pb::action::Kind;

use super::testbed::*;
use crate::plan::Recovered;
use crate::store::Role;

const LOST: &str = "0123456789abcdef";

/// Two nodes with two VMs, 100 and 101, and a base each, of which nothing is on record.
fn forgotten() -> Testbed {
    let mut bed = built(2, "count: 2");
    bed.records.guests.clear();
    bed
}

fn orphaned() -> Testbed {
    let mut bed = forgotten();
    for guest in bed.inventories.values_mut().flat_map(|inventory| &mut inventory.guests) {
        (guest.other_mark, guest.other_ca) = (guest.mark.take(), LOST.into());
    }
    bed
}

fn recover(bed: &mut Testbed, text: &str, from: &[String]) -> Recovered {
    let recovered = bed.try_recover(text, from).unwrap();
    recovered.forgotten.iter().for_each(|uid| _ = bed.records.guests.remove(uid));
    let records = recovered.plan.guests.iter().map(|it| (it.uid.clone(), it.clone()));
    bed.records.guests.extend(records);
    bed.settle();
    recovered
}

#[test]
fn what_cannot_be_told_apart_or_reached_is_left_and_the_rest_is_taken() {
    type Edit = fn(&mut Testbed);
    let cases: [(Edit, &str, &[u32]); 4] = [
        (|bed| bed.guest(101).lock = "backup".into(), "locked (backup)", &[101]),
        (|bed| bed.guest(101).template = true, "become a template", &[101]),
        (|bed| bed.guest(101).mark.as_mut().unwrap().uid = "x".into(), "damaged", &[101]),
        (
            |bed| {
                let twin = pb::Guest { vmid: 500, ..bed.guest(101).clone() };
                bed.add("pve1", twin);
            },
            "marked alike",
            &[101, 500],
        ),
    ];
    for (edit, words, left) in cases {
        let mut bed = forgotten();
        edit(&mut bed);
        let recovered = recover(&mut bed, &cloud("count: 2"), &[]);
        says(&recovered.plan.warning().message, words);
        assert_eq!((recovered.left.as_slice(), recovered.plan.vmids()), (left, vec![100]));
        says(&bed.error(&cloud("count: 2")).hint, "drover recover");
    }
}

#[test]
fn a_recovered_base_has_no_image_until_a_file_names_it() {
    let mut bed = forgotten();
    let other = format!("fleet: other\n{}", web("image: local:iso/b.img, storage: local-lvm"));
    assert_eq!(recover(&mut bed, &other, &[]).plan.kinds(), [Kind::Adopt; 2]);
    assert!(bed.records.guests.values().all(|record| matches!(record.role, Role::Base { .. })));
    assert_eq!(bed.plan(&other).kinds(), [Kind::Import, Kind::Create]);

    let kinds = recover(&mut bed, &cloud("count: 2"), &[]).plan.kinds();
    assert_eq!(kinds, [Kind::Amend, Kind::Amend, Kind::Adopt, Kind::Adopt]);
    assert_eq!(bed.plan(&cloud("count: 4")).kinds(), [Kind::Create; 2]);
}

#[test]
fn another_coordinator_s_vms_are_taken_only_if_it_is_named_and_gone() {
    let (text, from) = (cloud("count: 2"), [LOST.to_owned()]);
    let refusal =
        |bed: &Testbed, from: &[String]| bed.try_recover(&text, from).unwrap_err().remove(0);
    let mut bed = orphaned();
    says(&bed.error(&text).hint, &format!("--from {LOST}"));
    says(&refusal(&bed, &[]).hint, &format!("--from {LOST}"));

    bed.node("pve2").live_cas = from.to_vec();
    says(&refusal(&bed, &from).message, "is not lost");
    assert_eq!(bed.try_recover(&text, &[]).unwrap().plan.kinds(), []);
    assert_eq!(bed.plan(&text).vmids(), [102, 103]);

    let mut bed = orphaned();
    bed.node("pve2").agent_version.clear();
    says(&refusal(&bed, &from).message, "agent of pve2 is older than 0.2.0");

    let mut bed = orphaned();
    let plan = recover(&mut bed, &text, &from).plan;
    assert!(plan.guests.len() == 4 && plan.guests.iter().all(|it| it.errand.former_ca == LOST));
    assert_eq!(bed.plan(&text).guests, []);
}

#[test]
fn only_a_disk_like_the_template_s_counts_as_a_system_disk() {
    let mut gold = template("nfs");
    gold.disks.extend([disk("scsi1", "nfs", "b", 8), disk("scsi2", "nfs", "c", 8)]);
    let mut bed = Testbed::new(1).with("pve1", gold);
    bed.apply(&web("template: gold"));
    bed.records.guests.clear();
    bed.guest(100).disks.extend([disk("scsi1", "nfs", "d", 8), disk("scsi2", "nfs", "e", 9)]);

    let plan = bed.try_recover(&web("template: gold"), &[]).unwrap().plan;
    says(&plan.action().why, "a replace will erase scsi1 with");
    assert_eq!(plan.vm("web-1").report.as_ref().unwrap().system_disks, ["scsi1", "scsi0"]);
}

#[test]
fn an_agent_of_the_first_release_is_ordered_no_preset() {
    let (mut bed, text) = (Testbed::new(1), cloud("count: 16, disk: 8G"));
    assert_eq!(bed.plan(&text).copies().len(), 2);
    bed.node("pve1").agent_version.clear();
    assert_eq!(bed.plan(&text).copies().len(), 1);
}
