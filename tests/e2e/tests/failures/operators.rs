//! Several operators at once.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::Command;

use drover_e2e::{Bed, Ran, binary};

use crate::scene::*;

#[test]
fn fleets_applied_at_once_share_no_vmid_or_address() {
    let bed = one_node(&[]);
    let network =
        "networks:\n  lan: { bridge: vmbr0, subnet: 10.0.0.0/24, range: 10.0.0.10-10.0.0.99 }\n";
    let applies = ["a", "b", "c"].map(|name| {
        let file = fleet("count: 3, networks: [lan], name: \"{fleet}-{n}\"") + network;
        Background::apply(&bed, name, &file.replace("fleet: f", &format!("fleet: {name}")))
    });
    let vms: Vec<_> = applies.into_iter().flat_map(|apply| apply.end().ok().vms()).collect();
    assert_eq!(vms.iter().map(|vm| vm.vmid).collect::<BTreeSet<_>>().len(), 9);
    assert_eq!(vms.iter().flat_map(|vm| &vm.ips).collect::<BTreeSet<_>>().len(), 9);
    assert_eq!(calls(&bed, "clone").len(), 9, "no clone lost a race for its VMID");
}

#[test]
fn the_second_to_apply_a_fleet_is_told_who_holds_it() {
    let bed = one_node(&[]);
    fault(&bed, "pause clone begin");
    let first = Background::apply(&bed, "first", &fleet("count: 1"));
    fault(&bed, "wait clone begin");
    let busy = bed.plan(&fleet("count: 2"), &[]).json()["busy"].clone();
    let holder = format!("{} has held fleet f since", busy["operator"].as_str().unwrap());
    bed.apply(&fleet("count: 2"), &[]).exits(5).says("Busy").says(&holder);
    fault(&bed, "resume clone begin");
    first.end().ok();
    assert_eq!(vmids(&bed), [700, TEMPLATE]);
}

/// Runs `drover` on a terminal, and says yes once its prompt has waited for `meanwhile`.
fn agree_after(bed: &Bed, words: &str, meanwhile: impl FnOnce()) -> Ran {
    let mut script = Command::new("script");
    script
        .args(["-qefc", &format!("\"$DROVER\" {words}"), "/dev/null"])
        .current_dir(bed.path(""))
        .env("SHELL", "/bin/sh")
        .env("DROVER", binary("drover"))
        .env("DROVER_CONFIG", bed.dir().join("drover.toml"));
    let mut asked = Background::of(bed, "asked", &mut script);
    asked.await_text(" ahead");
    meanwhile();
    asked.child.stdin.as_ref().unwrap().write_all(b"yes\n").unwrap();
    asked.child.stdin.as_mut().unwrap().flush().unwrap();
    asked.end()
}

#[test]
fn a_plan_that_went_stale_at_its_prompt_is_not_applied() {
    let bed = one_node(&[]);
    bed.write("asked.yaml", fleet("count: 1"));
    agree_after(&bed, "apply asked.yaml", || drop(stranger(&bed, 700)))
        .exits(5)
        .says("out of date");
    assert_eq!(vmids(&bed), [700, TEMPLATE]);
    agree_after(&bed, "apply asked.yaml", || ()).ok();

    // What was agreed to was the end of one VM, not of two.
    let grow = || drop(bed.apply(&fleet("count: 2"), &[]).ok());
    agree_after(&bed, "destroy f", grow).exits(5).says("out of date");
    assert_eq!(vmids(&bed), [700, 701, 702, TEMPLATE]);
}
