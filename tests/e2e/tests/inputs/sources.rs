//! Images that move or vanish after their first use.

use drover_e2e::Bed;

use crate::web::Web;
use crate::{HEAD, assert_errors, assert_holds, named, one_node, raw_disk, sh};

fn fleet(name: &str, image: &str, group: &str) -> String {
    format!(
        "version: 1\nfleet: {name}\nimages:\n  os: {image}\n\
         groups:\n  {name}: {{image: os, storage: local-lvm, start: false, {group}}}"
    )
}

#[test]
fn a_url_is_downloaded_once_and_means_those_bytes_until_updated() {
    let (bed, web) = (Bed::up(&["--nodes", "2"]), Web::start());
    raw_disk(&bed, "old", "old");
    raw_disk(&bed, "new", "new");
    let url = web.put("latest", bed.path("old"));
    let image = format!("'{url}'");
    let vms = bed.apply(&fleet("a", &image, "count: 2"), &[]).ok().vms();
    assert_ne!(vms[0].node, vms[1].node);

    web.put("latest", bed.path("new"));
    let vms = bed.apply(&fleet("a", &image, "count: 3"), &[]).ok().vms();
    assert_holds(&bed, named(&vms, "a-3"), "old");
    web.remove("latest");
    let vms =
        bed.apply(&fleet("b", &image, "count: 1").replace("local-lvm", "nfs"), &[]).ok().vms();
    assert_holds(&bed, named(&vms, "b-1"), "old");

    // Writing down the checksum of the pinned bytes changes nothing.
    sh(&bed, "sha256sum old | head -c 64 >sum");
    let sum = std::fs::read_to_string(bed.path("sum")).unwrap();
    let checked = format!("{{url: '{url}', checksum: 'sha256:{sum}'}}");
    let vms = bed.apply(&fleet("a", &checked, "count: 4"), &[]).ok().vms();
    assert_holds(&bed, named(&vms, "a-4"), "old");
    assert_eq!((web.downloads("latest"), bed.tasks("qmcreate").len()), (1, 3));

    web.put("latest", bed.path("new"));
    bed.drover(&["image", "update"]).ok().says(&url);
    let vms = bed.apply(&fleet("c", &image, "count: 1"), &[]).ok().vms();
    assert_holds(&bed, named(&vms, "c-1"), "new");
    assert_holds(&bed, named(&bed.status(), "a-1"), "old");

    web.put("latest", bed.path("old"));
    let vms = bed.apply(&fleet("c", &image, "count: 2"), &[]).ok().vms();
    assert_holds(&bed, named(&vms, "c-2"), "new");
    assert_eq!(web.downloads("latest"), 2);
}

#[test]
fn a_fleet_grows_after_its_volume_is_gone() {
    let bed = one_node();
    raw_disk(&bed, "disk", "a");
    sh(&bed, "cp disk \"$ISO/plain.img\"; gzip <disk >\"$ISO/packed.img\"");
    let fleet = |more: &str| {
        format!(
            "{HEAD}defaults: {{storage: local-lvm, start: false}}\ngroups:
  plain: {{image: 'local:iso/plain.img', count: 1}}
  packed: {{image: 'local:iso/packed.img', count: 1}}\n{more}"
        )
    };
    bed.apply(&fleet(""), &[]).ok();
    sh(&bed, "rm \"$ISO\"/*.img");
    bed.plan(&fleet(""), &["--check"]).ok();

    // The first has only its base; the second went through the store, so it can go anywhere.
    let more = |image| format!("  more: {{image: 'local:iso/{image}.img', storage: nfs}}");
    assert_errors(bed.plan(&fleet(&more("plain")), &[]), &[("groups.plain.image", "any more")]);
    let vms = bed.apply(&fleet(&more("packed")), &["--count", "plain=2"]).ok().vms();
    ["plain-2", "more-1"].iter().for_each(|name| assert_holds(&bed, named(&vms, name), "disk"));
}
