//! A coordinator that has lost its store, or all it had, takes its fleets up again from the markers.

use std::collections::BTreeMap;
use std::fs;

use drover_e2e::{Bed, Ran};
use serde_json::Value;

use crate::scene::*;

/// Clones of an image and of a template on both nodes, so with bases and a replica.
const FLEET: &str = "version: 1
fleet: f
vmids: 700-799
networks:
  lan: { bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.50-192.0.2.99 }
groups:
  app: { count: 2, template: tpl, networks: [], description: kept }
  dhcp: { image: ./a.qcow2, storage: local-lvm, cloud_init: { packages: [qemu-guest-agent] } }
  web:
    count: 2
    image: ./a.qcow2
    storage: local-lvm
    networks: [lan]
    cloud_init: { password: hunter2, render: true, user_data: \"#cloud-config\\nruncmd: [echo {{ip}}]\" }
";

fn built_on_two_nodes() -> Bed {
    let bed = with_template(&["--nodes", "2"], "local-lvm:base-9000-disk-0");
    bed.image("a.qcow2", 64);
    bed.apply(FLEET, &[]).ok();
    assert_eq!(bed.await_vm("dhcp-1", |_| true).ips.len(), 1);
    drover(&bed, "stop f/app-2 --yes").ok();
    bed
}

/// Each guest's config and process.
fn cluster_now(bed: &Bed) -> BTreeMap<u32, (String, Option<u32>)> {
    bed.guests().into_iter().map(|(vmid, it)| (vmid, (it.text, bed.process_of(vmid)))).collect()
}

fn fleet_now(bed: &Bed) -> Vec<(String, u32, String, String, Vec<String>)> {
    bed.status().into_iter().map(|vm| (vm.name, vm.vmid, vm.node, vm.phase, vm.ips)).collect()
}

/// Stops everything, and has the sandbox join each node anew at the next `up`.
fn stop_for_good(bed: &Bed) {
    bed.sandbox("kill", &["coordinator"]).ok();
    for node in bed.nodes() {
        bed.sandbox("kill", &[&node]).ok();
        fs::remove_file(bed.dir().join(format!("run/{node}.joined"))).unwrap();
    }
}

/// The fingerprint in a guest's marker.
pub fn ca_of(bed: &Bed, vmid: u32) -> String {
    bed.guest(vmid).text.split_once(" ca=").unwrap().1[..16].to_owned()
}

fn kinds(ran: &Ran) -> Vec<String> {
    let kind = |action: &Value| action["kind"].as_str().unwrap().to_owned();
    ran.json()["actions"].as_array().unwrap().iter().map(kind).collect()
}

/// Day two goes on as if nothing had been lost. VM 600 is someone's clone.
fn assert_fleet_is_in_hand(bed: &Bed) {
    drover(bed, "plan fleet.yaml --check").ok();
    assert_eq!(kinds(&drover(bed, "recover fleet.yaml --json").ok()), NOTHING);
    drover(bed, "image prune --yes").says("Nothing to prune");

    let grown = bed.apply(FLEET, &["--count", "web=3", "--count", "app=4"]).ok();
    assert_eq!(kinds(&grown), ["create"; 3], "bases and the replica are used again");
    let web = grown.vms().into_iter().find(|vm| vm.name == "web-3").unwrap();
    assert_eq!((web.vmid, web.ips), (707, vec!["192.0.2.52".to_owned()]));

    let (disk, snippets) = (bed.guest(703).volume("scsi0").to_owned(), bed.guest(703).text);
    drover(bed, "replace f/web-1 --yes").ok();
    assert_ne!(bed.guest(703).volume("scsi0"), disk);
    assert!(snippets.contains(bed.guest(703).get("cicustom").unwrap()));
    drover(bed, "start f/app-2 --yes").ok();
    assert!(bed.process_of(701).is_some());

    drover(bed, "destroy f --yes").ok();
    drover(bed, "image prune --yes").ok();
    assert_eq!(vmids(bed), [600, TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}

fn clone_by_hand(bed: &Bed) {
    let source = bed.guest(703);
    bed.qm(&source.node, &["clone", "703", "600", "--name", "web-1", "--full", "1"]).ok();
    assert!(bed.guest(600).text.contains("fleet=f name=web-1"));
}

#[test]
fn without_its_database_a_coordinator_recovers_a_fleet_untouched() {
    let bed = built_on_two_nodes();
    clone_by_hand(&bed);
    let (cluster, fleet) = (cluster_now(&bed), fleet_now(&bed));
    stop_for_good(&bed);
    fs::remove_file(bed.dir().join("coordinator/drover.db")).unwrap();
    let serve = drover(&bed, "serve --dir sandbox/coordinator").exits(1);
    serve.says("`drover restore FILE`").says("`drover recover");
    drover(&bed, "restore --empty --dir sandbox/coordinator").ok();
    bed.sandbox("up", &[]).ok();

    bed.apply(FLEET, &[]).exits(2).says("`drover recover FILE`");
    drover(&bed, "recover fleet.yaml").exits(5).says("8 to adopt").says("add --yes");
    drover(&bed, "recover fleet.yaml --dry-run").ok().says("stays off");
    assert_eq!(fleet_now(&bed), []);
    let part = drover(&bed, "recover fleet.yaml --yes --json --count web=1").exits(1);
    assert_eq!(part.json()["left"], serde_json::json!([704]));
    drover(&bed, "recover fleet.yaml --yes").ok();

    assert_eq!((cluster_now(&bed), fleet_now(&bed)), (cluster, fleet));
    drover(&bed, "history f").says("recover");
    assert_fleet_is_in_hand(&bed);
}

#[test]
fn a_vm_that_was_cloned_but_never_configured_is_not_taken_for_finished() {
    let bed = Bed::up(&["--nodes", "1"]);
    let fleet = "version: 1\nfleet: f\ngroups:\n  a: {image: ./a.qcow2, vmid: 700}\n";
    bed.image("a.qcow2", 64);
    bed.fault(&["fail", "set", "no such option", "--count", "99"]);
    bed.apply(fleet, &[]).exits(1);
    stop_for_good(&bed);
    fs::remove_file(bed.dir().join("coordinator/drover.db")).unwrap();
    drover(&bed, "restore --empty --dir sandbox/coordinator").ok();
    bed.sandbox("up", &[]).ok();
    drover(&bed, "recover fleet.yaml --yes").exits(1).says("`qm destroy 700`");
    assert_eq!(fleet_now(&bed), []);
}

#[test]
fn a_new_coordinator_takes_over_from_a_lost_one_when_told_which() {
    let bed = built_on_two_nodes();
    clone_by_hand(&bed);
    let (mut cluster, fleet, lost) = (cluster_now(&bed), fleet_now(&bed), ca_of(&bed, 700));
    stop_for_good(&bed);
    fs::remove_dir_all(bed.dir().join("coordinator")).unwrap();
    fs::remove_file(bed.dir().join("drover.toml")).unwrap();
    for node in bed.nodes() {
        fs::remove_dir_all(bed.on(&node, "var/lib/drover-agent")).unwrap();
    }
    bed.sandbox("up", &[]).ok();

    let remedy = format!("`drover recover FILE --from {lost}`");
    bed.apply(FLEET, &[]).exits(2).says(&remedy);
    drover(&bed, "recover fleet.yaml --yes").exits(2).says(&remedy);
    drover(&bed, "recover fleet.yaml --yes --from 0123456789abcdef").exits(2).says(&remedy);
    assert_eq!(cluster_now(&bed), cluster);
    drover(&bed, &format!("recover fleet.yaml --yes --from {lost}")).ok();

    let heir = ca_of(&bed, 700);
    assert_ne!(heir, lost);
    for (_, (config, _)) in cluster.iter_mut().filter(|(vmid, _)| **vmid != 600) {
        *config = config.replace(&format!("ca={lost}"), &format!("ca={heir}"));
    }
    drover_e2e::eventually("only markers changed", || (cluster_now(&bed) == cluster).then_some(()));
    assert_eq!(fleet_now(&bed), fleet);
    assert_fleet_is_in_hand(&bed);
}

#[test]
fn a_vm_that_was_destroyed_and_put_back_from_a_proxmox_backup_is_recovered() {
    let bed = built(&[]);
    let config = bed.guest(700).text;
    drover(&bed, "destroy f --yes").ok();
    bed.place("pve1", 700, config);

    assert_eq!(drover(&bed, "recover fleet.yaml --yes --json").ok().vms()[0].phase, "Stopped");
    drover(&bed, "destroy f --yes").ok();
    assert_eq!(vmids(&bed), [TEMPLATE]);
}

#[test]
fn linked_clones_keep_their_base_and_preset_from_being_pruned() {
    let bed = one_node(&[]);
    let text = image_fleet(&bed).replace("local-lvm", "nfs, count: 16, disk: 2G, start: false");
    bed.apply(&text, &[]).ok();
    let users = || {
        let images = drover(&bed, "image list --json").json()["images"].take();
        let entry = |it: &Value| (it["vmid"].as_u64(), it["used_by"].as_array().unwrap().len());
        Vec::from_iter(images.as_array().unwrap().iter().map(entry))
    };
    let before = users();
    assert_eq!(before[1..], [(Some(90000), 16), (Some(90001), 16)]);
    stop_for_good(&bed);
    fs::remove_file(bed.dir().join("coordinator/drover.db")).unwrap();
    drover(&bed, "restore --empty --dir sandbox/coordinator").ok();
    bed.sandbox("up", &[]).ok();

    let recovered = drover(&bed, "recover fleet.yaml --yes --json").ok();
    assert_eq!((users(), &recovered.json()["warnings"]), (before, &serde_json::json!([])));
    drover(&bed, "plan fleet.yaml --check").ok();
}
