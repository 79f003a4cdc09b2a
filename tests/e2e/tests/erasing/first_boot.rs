//! A plan says when cloud-init will repeat its first-boot setup, which may format a disk.

use drover_e2e::Bed;

use crate::lab::*;

const REPEATS: &str = "first-boot setup runs again";

fn file() -> String {
    fleet(&format!("cores: 1, networks: [lan], {KEPT_DISK}"))
        + "networks:\n  other: { bridge: vmbr1 }\n  lan: { bridge: vmbr0, subnet: 192.0.2.0/24, \
           gateway: 192.0.2.1, range: 192.0.2.10-192.0.2.20, dns: [192.0.2.2], search: [a.example] }\n"
}

fn built_with_address() -> Bed {
    let bed = one_node();
    bed.apply(&file(), &[]).ok();
    bed
}

/// Why the plan changes `web-1`.
#[track_caller]
fn why(bed: &Bed, file: &str) -> String {
    let plan = bed.plan(file, &[]).ok().json();
    let action = plan["actions"].as_array().unwrap().iter().find(|it| it["name"] == "web-1");
    action.unwrap()["why"].as_str().unwrap().to_owned()
}

#[test]
fn a_plan_that_changes_the_instance_id_says_what_follows() {
    let bed = built_with_address();
    for (old, new) in [
        ("192.0.2.2]", "192.0.2.3]"),
        ("a.example", "b.example"),
        ("gateway: 192.0.2.1", "gateway: 192.0.2.254"),
        ("0/24", "0/25"),
        ("[lan]", "[lan, other]"),
        ("[lan]", "[lan], overrides: { web-1: { ip: 192.0.2.15 } }"),
        ("[lan]", "[lan], overrides: { web-1: { mac: '02:00:00:00:00:01' } }"),
        ("[lan]", "[lan], options: { citype: configdrive2 }"),
    ] {
        let why = why(&bed, &file().replace(old, new));
        for words in [REPEATS, "new SSH host keys", "user data", "`keep` disk data"] {
            assert!(why.contains(words), "{new}: no `{words}` in: {why}");
        }
        drover(&bed, "plan fleet.yaml").ok().says(REPEATS).says("ssh_deletekeys");
    }

    // A stopped VM takes the change without consent, so the plan's words are the only warning.
    drover(&bed, "stop f --yes").ok();
    assert!(why(&bed, &file().replace("a.example", "b.example")).contains(REPEATS));
    qm(&bed, "set 100 --name renamed");
    assert!(why(&bed, &file()).contains("first-boot setup may run again"));
}

#[test]
fn a_plan_that_keeps_the_instance_id_says_nothing_of_first_boot() {
    let bed = built_with_address();
    for (old, new) in [
        ("cores: 1", "cores: 2"),
        ("bridge: vmbr0", "bridge: vmbr1, vlan: 7, mtu: 1400"),
        ("dns: [192.0.2.2], ", ""),
    ] {
        let why = why(&bed, &file().replace(old, new));
        assert!(!why.contains("first-boot"), "{new}: {why}");
    }
    qm(&bed, "set 100 --cicustom meta=local:snippets/meta.yaml");
    assert!(!why(&bed, &file().replace("a.example", "b.example")).contains("first-boot"));
}
