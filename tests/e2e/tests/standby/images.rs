//! Images are not in the store, so a new leader starts without them.

use std::fs;

use drover_e2e::{Bed, Ran, eventually};

use crate::pair::Pair;
use crate::web::Web;

fn fleet(name: &str, image: &str) -> String {
    format!(
        "version: 1\nfleet: {name}\ngroups:\n  {name}: {{image: '{image}', storage: local-lvm, start: false}}"
    )
}

fn phase(bed: &Bed, fleet: &str) -> String {
    bed.drover(&["watch", fleet]);
    bed.drover(&["status", fleet, "--json"]).vms().remove(0).phase
}

#[test]
fn an_import_under_way_needs_no_image_from_the_new_leader() {
    let pair = Pair::up("1");
    let bed = &pair.bed;
    bed.image("a.qcow2", 256);
    bed.fault(&["pause", "create", "copying"]);
    bed.apply(&fleet("file", "./a.qcow2"), &["--detach"]).ok();
    bed.fault(&["wait", "create", "copying"]);
    bed.sandbox("kill", &["coordinator"]).ok();
    pair.bed.await_agents();
    bed.fault(&["resume", "create", "copying"]);
    assert_eq!((phase(bed, "file"), bed.tasks("qmcreate").len()), ("Stopped".into(), 1));
}

#[test]
fn a_new_leader_fetches_again_what_it_can_and_asks_for_the_rest() {
    let (pair, web) = (Pair::up("1"), Web::start());
    let bed = &pair.bed;
    let url = web.put("os", bed.image("url.qcow2", 64));
    let packed = bed.on("pve1", "var/lib/vz/template/iso/packed.img");
    let gzip = Ran::of(std::process::Command::new("gzip").arg(bed.image("volume.qcow2", 64)));
    gzip.ok();
    fs::copy(bed.path("volume.qcow2.gz"), packed).unwrap();
    bed.image("file.qcow2", 64);

    // The first leader gets all three, and the node loses them before it has imported any.
    bed.fault(&["copy-rate", "0"]);
    let images = [("url", &*url), ("volume", "local:iso/packed.img"), ("file", "./file.qcow2")];
    images.iter().for_each(|(name, image)| _ = bed.apply(&fleet(name, image), &["--detach"]).ok());
    eventually("three images", || {
        let held = "SELECT count(*) FROM drover.records WHERE kind = 'image' AND body ~ 'digest'";
        (pair.database.sql(held) == "3").then_some(())
    });
    bed.sandbox("kill", &["coordinator"]).ok();
    bed.fault(&["power-cut", "--node", "pve1"]);
    fs::remove_dir_all(bed.on("pve1", "var/lib/drover-agent/images")).unwrap();
    bed.fault(&["clear"]);
    bed.sandbox("start", &["pve1"]).ok();
    pair.bed.await_agents();

    assert_eq!(images.map(|(name, _)| phase(bed, name)), ["Stopped", "Stopped", "Failed"]);
    assert_eq!(web.downloads("os"), 2);
    bed.drover(&["explain", "file/file-1"]).says("./file.qcow2").says("uploads it");
    assert_eq!(bed.apply(&fleet("file", "./file.qcow2"), &[]).ok().vms()[0].phase, "Stopped");
    assert_eq!((bed.leftovers(), bed.guests().len()), (vec![], 6));
}
