//! Wrong input fails first, and what turns wrong later fails once.

use std::fs;
use std::process::Command;

use drover_e2e::{Ran, binary, shared};

use crate::{HEAD, assert_errors, assert_failed, errors, named, one_node, sh, template};

#[test]
fn six_mistakes_come_in_one_plan_and_nothing_is_made() {
    let bed = one_node();
    template(&bed, 900, &[]);
    sh(
        &bed,
        "mkdir -p root/etc root/usr root/var; echo ID=x >root/etc/os-release; ln -s usr/bin root/bin
         tar --zstd -cf \"$ISO/../cache/ct.tar.zst\" -C root .",
    );
    let fleet = format!(
        "{HEAD}groups:
  a: {{image: 'local:vztmpl/ct.tar.zst'}}
  b: {{image: 'local:iso/nothing.img'}}
  c: {{template: t900, disk: 512M}}
  d: {{template: t900, coers: 2}}
  e: {{template: t900, storage: local-zsf}}
  f: {{template: t900, name: 'f_{{n}}'}}
  sound: {{template: t900}}"
    );
    let six = [
        ("groups.a.image", "a container template"),
        ("groups.b.image", "has local:iso/nothing.img"),
        ("groups.c.disk", "needs 1G"),
        ("groups.d.coers", "unknown key `coers`"),
        ("groups.e.storage", "no storage `local-zsf`"),
        ("groups.f.name", "no valid VM name"),
    ];
    assert_errors(bed.plan(&fleet, &[]), &six);
    assert_errors(bed.apply(&fleet, &[]), &six);
    let shown = bed.drover(&["plan", "fleet.yaml"]).exits(2);
    shown.says("fleet.yaml:7:").says("^^^^^").says("did you mean `cores`?").says("6 errors");
    let absent = fleet.replace("ct.tar.zst", "other.tar.zst");
    assert_errors(bed.plan(&absent, &[]), &six);
    assert!(bed.status().is_empty());
    assert_eq!(Vec::from_iter(bed.guests().into_keys()), [900]);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_file_with_six_mistakes_gives_six_errors() {
    let (bed, fleets) = (one_node(), shared("fleets"));
    bed.place("pve1", 9000, fs::read(fleets.join("WS-template.conf")).unwrap());
    let found =
        errors(bed.plan(&fs::read_to_string(fleets.join("six-mistakes.yaml")).unwrap(), &[]));
    assert_eq!(found.len(), 6, "{found:#?}");
}

#[test]
fn what_goes_away_after_the_plan_fails_its_vm_without_a_retry() {
    let bed = one_node();
    bed.image("os.qcow2", 4);
    sh(&bed, "cp os.qcow2 \"$ISO/os.img\"");
    (900..903).for_each(|vmid| template(&bed, vmid, &[]));
    let fleet = format!(
        "{HEAD}networks:\n  side: {{bridge: vmbr1}}\ngroups:
  template: {{template: t900}}
  bridge: {{template: t901, networks: [side]}}
  storage: {{template: t901, storage: thick}}
  data: {{template: t901, data_disks: [{{name: d, size: 1G, storage: thick}}]}}
  base: {{image: ./os.qcow2, storage: thick}}
  volume: {{image: 'local:iso/os.img', storage: local-lvm}}
  inherited: {{template: t903}}
  well: {{template: t902}}"
    );
    template(&bed, 903, &["net0: virtio=BC:24:11:00:00:01,bridge=vmbr1"]);
    // The agent accepts its work, and waits for these locks.
    let holders = ["900", "901", "903", "90000", "90001"];
    for vmid in holders {
        bed.fault(&["hold", "vm", vmid]);
    }
    bed.apply(&fleet, &["--detach"]).ok();

    fs::remove_file(bed.config_path("pve1", 900)).unwrap();
    fs::remove_dir_all(bed.on("pve1", "sys/class/net/vmbr1")).unwrap();
    bed.sandbox("run", &["pve1", "pvesm", "set", "thick", "--disable", "1"]).ok();
    sh(&bed, "rm \"$ISO/os.img\"");
    for vmid in holders {
        bed.fault(&["release", "vm", vmid]);
    }
    let vms = bed.drover(&["watch", "lab", "--json"]).exits(1);
    assert!(!vms.stdout.contains("retry 1 of"), "{}", vms.stdout);
    let vms = bed.status();
    for (name, words) in [
        ("template-1", "VM 900 is no longer that template"),
        ("bridge-1", "no bridge `vmbr1`"),
        ("inherited-1", "vmbr1"),
        ("storage-1", "thick"),
        ("data-1", "thick"),
        ("base-1", "thick"),
        ("volume-1", "iso/os.img"),
    ] {
        assert_failed(named(&vms, name), "InvalidConfiguration", words);
        assert!(!named(&vms, name).message.as_ref().unwrap().contains("tried"), "{name}");
    }
    assert_eq!(named(&vms, "well-1").phase, "Ready");
}

#[test]
fn a_huge_count_and_an_alias_bomb_are_refused_under_a_memory_cap() {
    let bed = one_node();
    let aliases: String =
        (1..40).map(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    for (body, words) in [
        ("groups: {a: {template: t, count: 1000000000}}".to_owned(), "from 0 to 10000"),
        (format!("x-0: &a0 a\n{aliases}groups: {{}}"), "aliases written out"),
    ] {
        let file = bed.write("fleet.yaml", format!("{HEAD}{body}"));
        for verb in ["validate", "plan"] {
            let mut command = Command::new("sh");
            command.args(["-c", "ulimit -v 262144 && exec \"$@\"", "sh"]);
            command.arg(binary("drover")).arg(verb).arg(&file);
            Ran::of(command.env("DROVER_CONFIG", bed.dir().join("drover.toml")))
                .exits(2)
                .says(words);
        }
    }
}
