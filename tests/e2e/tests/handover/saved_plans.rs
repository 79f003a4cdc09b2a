//! `plan --out` and `apply --plan`.

use std::fs;

use drover_e2e::{Bed, Ran};

use crate::bed;

const FLEET: &str = "version: 1
fleet: lab
vars: { inline: SECRET-var, token: { env: TOKEN }, key: { file: key.txt } }
groups:
  web:
    template: base
    cloud_init:
      password: SECRET-password
      render: true
      user_data: |
        #cloud-config
        runcmd: [echo SECRET-data {{vars.inline}} {{vars.token}} {{vars.key}}]
";

fn run(bed: &Bed, line: &str, token: &str) -> Ran {
    Ran::of(bed.drover_command(&Vec::from_iter(line.split(' '))).env("TOKEN", token))
}

#[test]
fn a_saved_plan_is_applied_once_as_reviewed_and_holds_no_secret() {
    let bed = bed();
    let drover = |line| run(&bed, line, "SECRET-env");
    let saved = || fs::read_to_string(bed.path("out/plan.json")).unwrap();
    bed.write("fleet.yaml", FLEET);
    bed.write("key.txt", "SECRET-file");
    fs::create_dir(bed.path("out")).unwrap();
    drover("plan fleet.yaml --count web=2 --out out/plan.json")
        .ok()
        .says("Next: drover apply --plan out/plan.json\n");
    assert!(saved().contains("web-2") && !saved().contains("SECRET"), "{}", saved());
    drover("apply --plan out/plan.json").exits(5).says("add --yes");
    assert_eq!(drover("apply --plan out/plan.json --yes --json").ok().vms().len(), 2);
    drover("apply --plan out/plan.json --yes").exits(5).says("stale");

    // Old and new values are shown for a change, but not those of secrets.
    bed.write(
        "fleet.yaml",
        FLEET.replace("SECRET-", "SECRET-new-") + "    replace_on: [cloud_init]\n",
    );
    drover("plan fleet.yaml --out out/plan.json").ok().says("plan.json --allow replace,delete\n");
    assert!(saved().contains("cloud_init") && !saved().contains("SECRET"), "{}", saved());
    drover("apply --plan out/plan.json --yes").exits(5).says("add --allow replace,delete");
    let applied = drover("apply --plan out/plan.json --yes --allow replace,delete --json").ok();
    assert_eq!(applied.vms().len(), 1);
    assert!(!drover("history --json").ok().stdout.contains("SECRET"));
}

#[test]
fn a_plan_goes_stale_with_anything_it_was_made_from() {
    let bed = bed();
    let fleet = format!("{FLEET}  db: {{ image: ./disk.qcow2, storage: local-lvm }}\n");
    bed.image("disk.qcow2", 4);
    bed.image("other.qcow2", 4);
    bed.write("fleet.yaml", &fleet);
    bed.write("key.txt", "one");
    run(&bed, "plan fleet.yaml --out plan.json", "one").ok();
    let apply = |token| run(&bed, "apply --plan plan.json --yes --json", token);
    let is_stale = |token| assert_eq!(apply(token).exits(5).json()["errors"][0]["reason"], "Stale");

    is_stale("two");
    let read = |name| fs::read(bed.path(name)).unwrap();
    let misleading = String::from_utf8(read("plan.json")).unwrap().replace("db-1", "db-9");
    for (name, changed) in [
        ("key.txt", b"two".to_vec()),
        ("fleet.yaml", fleet.replace("SECRET-password", "another-password").into_bytes()),
        ("disk.qcow2", read("other.qcow2")),
        ("plan.json", misleading.into_bytes()),
    ] {
        let before = read(name);
        bed.write(name, changed);
        is_stale("one");
        bed.write(name, before);
    }
    bed.qm("pve1", &["create", "100"]).ok();
    is_stale("one");
    bed.qm("pve1", &["destroy", "100"]).ok();
    assert_eq!(Vec::from_iter(bed.guests().into_keys()), [9000]);

    fs::rename(bed.path("fleet.yaml"), bed.path("moved.yaml")).unwrap();
    apply("one").exits(2).says("drover apply FILE --plan plan.json");
    assert_eq!(
        run(&bed, "apply moved.yaml --plan plan.json --yes --json", "one").ok().vms().len(),
        2
    );
}

#[test]
fn only_a_plan_is_read_or_overwritten_as_one() {
    let bed = bed();
    let fleet = "version: 1\nfleet: lab\ngroups:\n  web: { template: base }\n";
    bed.plan(fleet, &["--out", "fleet.yaml"]).exits(2).says("exists and is no plan");
    assert_eq!(fs::read_to_string(bed.path("fleet.yaml")).unwrap(), fleet);
    for (text, complaint) in [
        (fleet, "is not a saved plan"),
        (r#"{"format": "drover-plan", "version": 2}"#, "version 2"),
        (r#"{"format": "drover-plan", "version": 1}"#, "damaged"),
    ] {
        bed.write("plan.json", text);
        bed.drover(&["apply", "--plan", "plan.json", "--yes"]).exits(2).says(complaint);
    }
}
