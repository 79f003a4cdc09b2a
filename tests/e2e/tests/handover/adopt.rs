//! Which VMs `adopt` takes, and when it takes none.

use std::fs;

use drover_e2e::{Bed, Ran};
use serde_json::{Value, json};

use crate::{bed, by_hand};

fn site() -> Bed {
    let bed = bed();
    for (vmid, name, more) in [
        (100, "web-1", "tags: prod;edge\n"),
        (101, "web-2", ""),
        (200, "db", "tags: prod\n"),
        (205, "no", ""),
        (207, "waiting", "\n[PENDING]\ncores: 4\n"),
        (210, "web-3", "lock: backup\n"),
    ] {
        bed.place("pve1", vmid, by_hand(vmid, name, more));
    }
    bed
}

fn adopt(bed: &Bed, line: &str) -> Ran {
    bed.drover(&Vec::from_iter(["adopt"].into_iter().chain(line.split(' '))))
}

fn vmids(list: &Value) -> Vec<u64> {
    let mut vmids =
        Vec::from_iter(list.as_array().unwrap().iter().map(|it| it["vmid"].as_u64().unwrap()));
    vmids.sort_unstable();
    vmids
}

#[test]
fn each_selector_adopts_what_it_names_and_leaves_an_empty_plan() {
    let bed = site();
    bed.sandbox("run", &["pve1", "pvesh", "create", "/pools", "--poolid", "old"]).ok();
    bed.sandbox("run", &["pve1", "pvesh", "set", "/pools", "--poolid", "old", "--vms", "101,205"])
        .ok();
    for (selector, adopted, skipped) in [
        ("--vmid 100,200-9000", &[100, 200, 205][..], &[207, 210, 9000][..]),
        ("--name web-*", &[100, 101], &[210]),
        ("--tag prod", &[100, 200], &[]),
        ("--pool old --cluster main", &[101, 205], &[]),
        ("--tag prod --name web-? --name no", &[100], &[]),
    ] {
        let done = adopt(&bed, &format!("--fleet old --yes --json {selector}")).ok().json();
        assert_eq!(vmids(&done["vms"]), adopted, "{selector}");
        assert_eq!(vmids(&done["skipped"]), skipped, "{selector}");
        bed.plan(done["file"].as_str().unwrap(), &["--check"]).ok();
        bed.drover(&["release", "old", "--yes"]).ok();
    }
}

#[test]
fn nothing_is_adopted_by_accident_and_nothing_adopted_is_deleted() {
    let bed = site();
    let untouched = bed.guests();
    let dry = adopt(&bed, "--fleet old --name web-* --dry-run").ok();
    let file = dry.says("skipped 210 (web-3): it is locked (backup)").says("2 to adopt").stdout;
    assert_eq!(adopt(&bed, "--fleet old --name web-* --out old.yaml").exits(5).stdout, "");
    assert!(!bed.path("old.yaml").exists());
    bed.write("taken.yaml", "mine");
    for (line, complaint) in [
        ("--fleet old --yes", "--vmid"),
        ("--fleet old --yes --vmid 9000", "it is a template"),
        ("--fleet old --yes --vmid 102", "no such VM"),
        ("--fleet old --yes --tag absent", "no VM of cluster main matches"),
        ("--fleet old --yes --vmid 100 --cluster far", "one of main"),
        ("--fleet old --yes --vmid 100 --out taken.yaml", "it exists"),
        ("--fleet old --yes --vmid 100 --out absent/old.yaml", "cannot write"),
    ] {
        adopt(&bed, line).exits(2).says(complaint);
    }
    assert_eq!((bed.guests(), bed.status().len()), (untouched, 0));

    assert_eq!(adopt(&bed, "--fleet old --name web-* --yes --out old.yaml").ok().stdout, "");
    assert_eq!(fs::read_to_string(bed.path("old.yaml")).unwrap(), file);
    bed.drover(&["destroy", "old", "--yes"]).exits(1).says("protect");
    adopt(&bed, "--fleet new --vmid 100 --yes").exits(2).says("as old/web-1");
    adopt(&bed, "--fleet old --vmid 200 --yes").exits(2).says("copy the groups it prints");

    // The way that the refusal describes.
    let more = adopt(&bed, "--fleet more --vmid 200 --dry-run").ok().stdout;
    let grown = bed.apply(&(file + more.split_once("groups:\n").unwrap().1), &[]).ok().json();
    assert_eq!(vmids(&grown["vms"]), [100, 101, 200]);
    assert_eq!(
        (vmids(&grown["actions"]), &grown["actions"][0]["kind"]),
        (vec![200], &json!("adopt"))
    );
}
