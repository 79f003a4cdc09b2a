use drover_e2e::Guest;

use super::*;
use crate::scene::Config;

const BOOT: Print = Print(1);
const DATA: Print = Print(2);
const THEIRS: Print = Print(3);

fn config(vmid: u32, text: &str) -> (u32, Config) {
    (vmid, Config::read(vmid, Guest { node: "pve1".into(), text: text.into() }))
}

/// drover's VM 700 with a boot and a data disk, and someone's VM 500.
fn oracle() -> Oracle {
    let ours = "#drover%3Av1 name=g-1 vmid=700\nboot: order=scsi0\n\
                scsi0: s:vm-700-disk-0\nscsi1: s:vm-700-disk-1,serial=data";
    let volume =
        |(owner, n)| Volume { id: format!("s:vm-{owner}-disk-{n}"), owner, ..Volume::default() };
    let scene = Scene {
        configs: [config(700, ours), config(500, "scsi0: s:vm-500-disk-0")].into(),
        volumes: [(700, 0), (700, 1), (500, 0)].map(volume).into(),
    };
    let mut oracle = Oracle { scene, ..Oracle::default() };
    assert_eq!([0, 1, 2].map(|index| oracle.enrol(index, Maker::Drover)), [BOOT, DATA, THEIRS]);
    oracle
}

fn consenting(print: Print, data: bool) -> Oracle {
    let mut oracle = oracle();
    oracle.grant(Consent { vmid: 700, prints: [print].into(), data, revert: false });
    oracle
}

fn verdict(mut oracle: Oracle, change: impl FnOnce(&mut Vec<Volume>)) -> Option<Rule> {
    let mut scene = oracle.scene.clone();
    change(&mut scene.volumes);
    oracle.judge(scene, &BTreeSet::new()).err().map(|breach| breach.rule)
}

fn losing(print: Print, oracle: Oracle) -> Option<Rule> {
    verdict(oracle, |volumes| volumes.retain(|volume| volume.print != Some(print)))
}

fn promised(mut oracle: Oracle, protect: bool, reach: Reach) -> Oracle {
    oracle.promise(700, Promise { keep: ["data".to_owned()].into(), protect }, reach);
    oracle.keep_promises();
    oracle
}

#[test]
fn only_a_named_volume_may_go() {
    assert_eq!(losing(BOOT, consenting(BOOT, false)), None);
    assert_eq!(losing(DATA, consenting(BOOT, true)), Some(Rule::Unannounced));
}

#[test]
fn a_new_volume_of_the_same_name_is_a_loss_and_a_rename_is_none() {
    assert_eq!(verdict(oracle(), |volumes| volumes[0].print = None), Some(Rule::Unannounced));
    assert_eq!(verdict(oracle(), |volumes| volumes[0].id = "t:vm-700-disk-7".into()), None);
}

#[test]
fn void_consent_counts_until_the_node_has_heard() {
    let [mut unheard, mut heard] = [(); 2].map(|()| consenting(BOOT, false));
    unheard.void(|vmid| vmid == 700);
    heard.restore();
    heard.expire(|_| true);
    assert_eq!([losing(BOOT, unheard), losing(BOOT, heard)], [None, Some(Rule::Unannounced)]);
}

#[test]
fn keep_takes_its_own_consent_and_protect_takes_none() {
    let verdict =
        |data, protect| losing(DATA, promised(consenting(DATA, data), protect, Reach::Node));
    assert_eq!(verdict(false, false), Some(Rule::Kept));
    assert_eq!(verdict(true, false), None);
    assert_eq!(verdict(true, true), Some(Rule::Protected));
}

#[test]
fn keep_outlasts_a_restore_if_it_had_reached_the_node() {
    let after_restore = |reach| {
        let mut oracle = promised(consenting(DATA, false), false, reach);
        oracle.restore();
        losing(DATA, oracle)
    };
    assert_eq!([Reach::Node, Reach::Store].map(after_restore), [Some(Rule::Kept), None]);
}

#[test]
fn no_consent_covers_what_another_guest_owns_or_borrows() {
    assert_eq!(losing(THEIRS, consenting(THEIRS, true)), Some(Rule::Foreign));
    assert_eq!(verdict(oracle(), |volumes| volumes[2].bytes += 1), Some(Rule::Foreign));
    assert_eq!(verdict(oracle(), |volumes| volumes[2].head.push(1)), Some(Rule::Foreign));
    let mut lent = consenting(DATA, true);
    lent.scene.configs.extend([config(500, "scsi1: s:vm-700-disk-1")]);
    assert_eq!(losing(DATA, lent), Some(Rule::Foreign));
}

#[test]
fn a_boot_disk_is_one_that_exists() {
    let mut scene = oracle().scene;
    assert_eq!(scene.unbootable(), [0; 0]);
    scene.volumes.remove(0);
    assert_eq!(scene.unbootable(), [700]);
}
