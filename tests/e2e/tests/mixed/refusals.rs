//! What an agent of 0.2.0 cannot do safely is refused in the plan, and works once it is upgraded.

use drover_e2e::Release::Old;
use drover_e2e::{Bed, Mix, eventually};

use crate::scene::*;

const OLD_AGENT: Mix = Mix { agent: Old, ..Mix::TODAY };
const UPGRADE: &str = "upgrade drover-agent on pve1";

fn upgrade(bed: &Bed, vmid: u32) {
    let process = bed.process_of(vmid);
    bed.switch_to(Mix::TODAY);
    eventually("its list of disks", || bed.guest(vmid).text.contains("v1 disks ").then_some(()));
    assert_eq!(bed.process_of(vmid), process);
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn only_a_new_agent_moves_a_disk() {
    let bed = built(OLD_AGENT);
    let command = "move f/db-1 --storage nfs --yes";
    drover(&bed, command).exits(1).says("the agent on pve1 is too old");
    upgrade(&bed, DB);
    drover(&bed, command).ok();
    assert!(data_disk(&bed, DB, "data").starts_with("nfs:"));
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn a_data_disk_is_removed_only_by_a_new_agent() {
    let bed = built(OLD_AGENT);
    let (cache, without) =
        (data_disk(&bed, DB, "cache"), FLEET.replace(", { name: cache, size: 2G }", ""));
    bed.apply(&without, &["--allow", "delete"]).exits(2).says(UPGRADE);
    assert!(volumes_of(&bed, DB).contains(&cache));
    upgrade(&bed, DB);
    bed.apply(&without, &["--allow", "delete"]).ok().says(&cache);
    assert!(!volumes_of(&bed, DB).contains(&cache));
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn a_tpm_added_under_an_old_agent_outlasts_a_replace() {
    let bed = built(OLD_AGENT);
    drover(&bed, "stop f/db --yes").ok();
    bed.qm("pve1", &["set", "701", "--tpmstate0", "local-lvm:1"]).ok();
    let tpm = bed.guest(DB).volume("tpmstate0").to_owned();
    bed.label("pve1", &tpm, "sealed keys");
    drover(&bed, "replace f/db --yes").exits(1).says(UPGRADE).says("tpmstate0");
    upgrade(&bed, DB);
    drover(&bed, "replace f/db --yes").ok();
    assert_eq!(bed.label_of("pve1", bed.guest(DB).volume("tpmstate0")), "sealed keys");
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn a_plan_names_exactly_what_an_old_agent_then_erases() {
    let bed = built(OLD_AGENT);
    for verb in ["replace f/uefi", "destroy f/uefi --allow delete-data"] {
        let before = volumes_of(&bed, UEFI);
        let printed = drover(&bed, &format!("{verb} --yes --json")).ok().json();
        let erases = printed["actions"][0]["erases"].as_array().unwrap().iter();
        let mut named = Vec::from_iter(erases.map(|it| it["volume"].as_str().unwrap().to_owned()));
        named.sort();
        let after = volumes_of(&bed, UEFI);
        assert_eq!(named, Vec::from_iter(before.into_iter().filter(|it| !after.contains(it))));
    }
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn an_old_agent_is_not_made_to_carry_out_a_forced_delete_that_is_pending() {
    let bed = built(OLD_AGENT);
    let (data, guest) = (data_disk(&bed, DB, "data"), bed.guest(DB));
    let (key, _) = guest.values().into_iter().find(|(_, it)| it.starts_with(&data)).unwrap();
    bed.qm("pve1", &["set", "701", "--hotplug", "network"]).ok();
    bed.qm("pve1", &["set", "701", "--delete", key, "--force", "1"]).ok();
    assert!(bed.guest(DB).text.contains(&format!("delete: !{key}")));
    drover(&bed, "stop f/db --yes").exits(1).says(UPGRADE).says(key);
    assert!(volumes_of(&bed, DB).contains(&data));
    drover(&bed, "stop f/plain --yes").ok();
}
