//! Images are told by their content, whatever they are called and however they arrive.

use std::process::Command;

use drover_e2e::{Bed, Ran};

use crate::web::Web;
use crate::{HEAD, assert_errors, assert_failed, assert_holds, named, one_node, raw_disk, sh};

const FORMS: [(&str, &str); 7] = [
    ("raw", "raw"),
    ("qcow2", "qcow2"),
    ("vmdk", "vmdk -o subformat=streamOptimized"),
    ("vhd", "vpc -o force_size=on"),
    ("fixed", "vpc -o force_size=on,subformat=fixed"),
    ("vhdx", "vhdx -o block_size=1M"),
    ("vdi", "vdi"),
];

const PACKINGS: [(&str, &str); 7] = [
    ("plain", "cat d"),
    ("gz", "gzip -1 <d"),
    ("xz", "xz -0 <d"),
    ("zst", "zstd -q <d"),
    ("bz2", "bzip2 -1 <d"),
    ("tar", "tar -czf - d"),
    ("ova", "tar --format=ustar -cf - vm.ovf d"),
];

const BARE: &str = "defaults: {storage: local-lvm, memory: 64M, cores: 1, start: false}\ngroups:\n";

#[test]
fn every_form_in_every_packing_gives_the_original_disk() {
    let (bed, web) = (one_node(), Web::start());
    let mut fleet = format!("{HEAD}{BARE}");
    sh(&bed, "echo '<Envelope/>' >vm.ovf");
    for (row, (form, options)) in FORMS.iter().enumerate() {
        for (column, (packing, command)) in PACKINGS.iter().enumerate() {
            let name = format!("{form}-{packing}");
            let file = format!("{name}.img");
            raw_disk(&bed, &name, &name);
            sh(&bed, &format!("qemu-img convert -f raw -O {options} {name} d; {command} >{file}"));
            // Each form and each packing comes once by URL and once as a volume.
            let source = match (row + column) % FORMS.len() {
                0 => web.put(&file, bed.path(&file)),
                1 => {
                    sh(&bed, &format!("mv {file} \"$ISO\""));
                    format!("local:iso/{file}")
                }
                _ => format!("./{file}"),
            };
            fleet += &format!("  {name}: {{image: '{source}'}}\n");
        }
    }
    let vms = bed.apply(&fleet, &[]).ok().vms();
    assert_eq!(vms.len(), FORMS.len() * PACKINGS.len());
    vms.iter().for_each(|vm| assert_holds(&bed, vm, &vm.group));
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn what_is_no_usable_disk_is_named_and_nothing_is_made() {
    let (bed, web) = (one_node(), Web::start());
    bed.image("whole.qcow2", 256);
    let mut iso = vec![0; 1 << 17];
    iso[0x8000..0x8007].copy_from_slice(b"\x01CD001\x01");
    bed.write("iso.img", iso);
    sh(
        &bed,
        "qemu-img create -q -f qcow2 -F qcow2 -b whole.qcow2 child.img
         mkdir -p root/etc root/usr/bin root/var; echo ID=x >root/etc/os-release; ln -s usr/bin root/bin
         tar --zstd -cf container.img -C root .
         echo '<!DOCTYPE html><title>Sign in</title>' >page.img
         head -c 400000 whole.qcow2 >cut.img; xz -0 <whole.qcow2 | head -c 100000 >cutxz.img
         cp ./*.img \"$ISO\"",
    );
    let kinds = [
        ("child", "a backing file"),
        ("container", "a container template"),
        ("iso", "an installer ISO"),
        ("page", "an HTML page"),
        ("cut", "truncated"),
        ("cutxz", "truncated"),
    ];
    let (mut fleet, mut expected) = (format!("{HEAD}{BARE}"), Vec::new());
    for (name, words) in kinds {
        let file = format!("{name}.img");
        let sources =
            [format!("./{file}"), web.put(&file, bed.path(&file)), format!("local:iso/{file}")];
        // Of a download, a plan reads too little to miss the end of an uncompressed disk.
        for (way, source) in
            sources.iter().enumerate().filter(|(way, _)| (name, *way) != ("cut", 1))
        {
            fleet += &format!("  {name}{way}: {{image: '{source}'}}\n");
            expected.push((format!("groups.{name}{way}.image"), words));
        }
    }
    fleet += &format!("  dated: {{image: '{}'}}\n", web.url("2019/disk.img"));
    fleet += "  small: {image: ./whole.qcow2, disk: 512M}\n";
    expected
        .extend([("groups.dated.image".into(), "404"), ("groups.small.disk".into(), "needs 1G")]);
    let expected: Vec<_> = expected.iter().map(|(path, words)| (path.as_str(), *words)).collect();
    assert_errors(bed.apply(&fleet, &[]), &expected);
    assert!(bed.status().is_empty() && bed.guests().is_empty());
}

#[test]
fn what_only_the_whole_image_shows_fails_its_vms_once() {
    let (bed, web) = (one_node(), Web::start());
    bed.image("long.qcow2", 6000);
    raw_disk(&bed, "disk.raw", "a");
    // The table that shows a cut lies at the file's end, past any head that a plan may have read.
    sh(
        &bed,
        "cp disk.raw \"$ISO/disk.img\"; cp disk.raw large; truncate -s 64M large; zstd -q large
         gzip -1 <long.qcow2 | head -c 5500000 >cut.gz
         qemu-io -c 'write -P 7 900M 1M' long.qcow2; head -c -200000 long.qcow2 >cut.qcow2
         head -c -100000 long.qcow2 >\"$ISO/late.img\"",
    );
    let wrong = "0".repeat(64);
    let fleet = format!(
        "{HEAD}images:
  forged: {{url: '{}', checksum: 'sha256:{wrong}'}}
  volume: {{volume: 'local:iso/disk.img', checksum: 'sha256:{wrong}'}}
{BARE}  large: {{image: '{}', disk: 32M}}
  cut: {{image: '{}'}}
  bare: {{image: '{}'}}
  late: {{image: 'local:iso/late.img'}}
  forged: {{image: forged, count: 2}}
  volume: {{image: volume}}
  well: {{image: ./disk.raw}}",
        web.put("forged", bed.path("disk.raw")),
        web.put("large", bed.path("large.zst")),
        web.put("cut", bed.path("cut.gz")),
        web.put("bare", bed.path("cut.qcow2")),
    );
    let vms = bed.apply(&fleet, &[]).exits(1).vms();
    let mismatch = format!("expected sha256:{wrong}, found sha256:");
    for (name, words) in [
        ("large-1", "disk is 32M, but image large needs 64M"),
        ("cut-1", "is truncated"),
        ("bare-1", "is truncated"),
        ("late-1", "is truncated"),
        ("forged-1", &mismatch),
        ("forged-2", &mismatch),
        ("volume-1", &mismatch),
    ] {
        assert_failed(named(&vms, name), "InvalidConfiguration", words);
        assert!(!bed.guests().contains_key(&named(&vms, name).vmid));
    }
    assert_eq!(named(&vms, "well-1").phase, "Stopped");
    assert_eq!(["forged", "large", "cut"].map(|name| web.downloads(name)), [1; 3]);
    assert_eq!(bed.leftovers(), [""; 0]);

    // The size is known now, so the plan says it.
    assert_errors(bed.plan(&fleet, &[]), &[("groups.large.disk", "needs 64M")]);
}

#[test]
fn every_kind_of_checksum_holds_for_every_kind_of_source() {
    let (bed, web) = (one_node(), Web::start());
    raw_disk(&bed, "disk.img", "a");
    raw_disk(&bed, "other", "b");
    sh(
        &bed,
        "cp disk.img \"$ISO\"; sha512sum --tag other disk.img >right
         sha512sum other | sed s/other/disk.img/ >wrong",
    );
    let (right, wrong) = (web.put("right", bed.path("right")), web.put("wrong", bed.path("wrong")));
    let file = |checksum: &str| {
        let images =
            format!("images:\n  a: {{file: disk.img, checksum: '{checksum}'}}\n  b: disk.img");
        bed.plan(&format!("{HEAD}{images}\n{BARE}  a: {{image: a}}\n  b: {{image: b}}"), &[])
    };
    for checksum in [wrong, "0".repeat(64), "0".repeat(128)] {
        file(&checksum).exits(2).says("disk.img fails its checksum: expected sha");
    }
    let url = web.put("disk.img", bed.path("disk.img"));
    let fleet = format!(
        "{HEAD}images:
  a: {{file: disk.img, checksum: '{right}'}}
  b: {{url: '{url}', checksum: '{right}'}}
  c: {{volume: 'local:iso/disk.img', checksum: '{right}'}}
{BARE}  a: {{image: a}}\n  b: {{image: b}}\n  c: {{image: c}}"
    );
    let vms = bed.apply(&fleet, &[]).ok().vms();
    ["a-1", "b-1", "c-1"].iter().for_each(|name| assert_holds(&bed, named(&vms, name), "disk.img"));
}

#[test]
fn a_node_that_shares_the_coordinator_s_machine_imports_its_very_file() {
    use std::os::unix::fs::MetadataExt;
    let bed = Bed::up(&["--nodes", "2", "--coordinator-on", "pve1"]);
    raw_disk(&bed, "disk.raw", "one");
    let fleet = format!(
        "{HEAD}groups:\n  web: {{image: ./disk.raw, count: 2, spread: node, start: false}}"
    );
    bed.fault(&["pause", "create", "begin", "--node", "pve1"]);
    bed.apply(&fleet, &["--detach"]).ok();
    let inodes = |folder: std::path::PathBuf| {
        let files = std::fs::read_dir(folder)
            .unwrap()
            .flatten()
            .filter(|it| it.path().extension().is_none());
        Vec::from_iter(files.map(|it| it.metadata().unwrap().ino()))
    };
    let arrival = bed.dir().join("faults/arrived/create.begin");
    drover_e2e::eventually("the import", || arrival.exists().then_some(()));
    let stored = inodes(bed.dir().join("coordinator/images"));
    assert_eq!((stored.len(), inodes(bed.on("pve1", "var/lib/drover-agent/images"))), (1, stored));
    std::fs::remove_file(arrival).unwrap();
    bed.drover(&["watch", "lab"]).ok();
    bed.status().iter().for_each(|vm| assert_holds(&bed, vm, "disk.raw"));
}

#[test]
fn an_upload_that_begins_before_its_checksum_is_kept_only_under_that_checksum() {
    use drover_client::{Client, EarlyUpload};
    let bed = one_node();
    raw_disk(&bed, "one.raw", "one");
    raw_disk(&bed, "two.raw", "two");
    let sum =
        |name: &str| Ran::of(Command::new("sha256sum").arg(bed.path(name))).stdout[..64].to_owned();
    let files = || std::fs::read_dir(bed.dir().join("coordinator/images")).unwrap().count();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(Client::connect(&bed.dir().join("drover.toml"))).unwrap();
    let send = |name: &str, key: &str| {
        runtime.block_on(async {
            EarlyUpload::begin(&client, bed.path(name)).finish(key, |_| ()).await
        })
    };
    assert!(!send("one.raw", &sum("two.raw")));
    assert_eq!(files(), 0);
    assert!(send("one.raw", &sum("one.raw")));
    // Of that length the coordinator has one, so this goes the usual way.
    assert!(!send("two.raw", &sum("two.raw")));
    let vms = bed.apply(&format!("{HEAD}groups: {{web: {{image: ./two.raw}}}}"), &[]).ok().vms();
    assert_holds(&bed, &vms[0], "two.raw");

    // A refused plan stores nothing.
    sh(&bed, "cat one.raw two.raw >both.raw");
    bed.apply(&format!("{HEAD}groups: {{db: {{image: ./both.raw, pool: none}}}}"), &[]).exits(2);
    drover_e2e::eventually("no file but those of two images", || (files() == 4).then_some(()));
}
