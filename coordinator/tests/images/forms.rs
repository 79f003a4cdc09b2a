//! Every accepted form gives the original disk.

use std::os::unix::fs::MetadataExt;

use drover::images::probe_file;

use crate::bench::{Bench, DISK, key, peek, sha256};

pub const FORMATS: [&str; 15] = [
    "as raw",
    "as qcow2",
    "as qcow2 -c",
    "as qcow2 -c -o compression_type=zstd",
    "as qcow2 -o compat=0.10,cluster_size=512",
    "as qcow2 -o extended_l2=on",
    "as qcow2 -o preallocation=metadata",
    "as vmdk",
    "as vmdk -o subformat=streamOptimized",
    "as vpc -o force_size=on",
    "as vpc -o force_size=on,subformat=fixed",
    "as vhdx -o block_size=1M",
    "as vhdx",
    "as vdi",
    "as vdi -o static=on",
];

/// `sized` is whether a probe can tell the disk's size.
async fn check(bench: &Bench, script: &str, packed: bool, sized: bool) {
    let data = bench.make(script);
    let local = probe_file(&bench.path("img"));
    assert_eq!((local.failure, local.virtual_bytes), (None, sized.then_some(DISK.0)), "{script}");
    assert_eq!((local.sha256, local.bytes), (sha256(&data), data.len() as u64), "{script}");
    let probe = peek(&data, 4 << 20).expect(script);
    assert_eq!((probe.packed, probe.virtual_size), (packed, sized.then_some(DISK)), "{script}");
    for head in [0, 3, 600, 70_000, 150_000] {
        let size = peek(&data, head).expect(script).virtual_size;
        assert!(size.is_none_or(|size| size == DISK), "{script}: {size:?} from {head} bytes");
    }

    let image = bench.upload(&data, None).await.expect(script);
    assert_eq!((image.virtual_size, image.sha256), (DISK, sha256(&data)), "{script}");
    // As Proxmox does, qemu-img is left to tell the format.
    bench.sh(&format!("qemu-img compare -f raw disk.raw store/{} # {script}", key()));
    let room = bench.stored().metadata().unwrap().blocks() * 512;
    assert!(room < 1 << 20, "{script} takes {room} bytes");
    bench.store.remove(&key()).unwrap();
}

#[tokio::test]
async fn every_disk_format() {
    let bench = Bench::new();
    for script in FORMATS {
        check(&bench, script, false, true).await;
    }
}

#[tokio::test]
async fn every_disk_format_compressed() {
    let bench = Bench::new();
    for script in FORMATS {
        let sized = script != "as raw" && !script.ends_with("fixed");
        check(&bench, &format!("{script}; zstd -qf img -o z; mv z img"), true, sized).await;
    }
}

#[tokio::test]
async fn every_compressor_in_one_member_and_in_several() {
    let bench = Bench::new();
    for tool in ["gzip", "xz", "zstd", "bzip2"] {
        check(&bench, &format!("as qcow2; {tool} <img >z; mv z img"), true, true).await;
        let members = format!(
            "head -c 100000 disk.raw | {tool} >img; tail -c +100001 disk.raw | {tool} -1 >>img"
        );
        check(&bench, &members, true, false).await;
    }
    check(&bench, "as qcow2; xz -9 <img >z; mv z img", true, true).await;
    check(&bench, "gzip <disk.raw >img; echo signature >>img", true, false).await;
}

#[tokio::test]
async fn a_disk_in_an_archive() {
    let bench = Bench::new();
    bench.sh("echo '<Envelope/>' >vm.ovf; echo 'SHA256(x)= 0' >vm.mf; head -c 8684 a >vm.nvram; cp b ._disk.raw");
    let ova = "as vmdk -o subformat=streamOptimized; mv img d.vmdk";
    for script in [
        "tar -cf img ._disk.raw disk.raw",
        "tar -cJf img disk.raw",
        "tar --format=oldgnu -Sczf img disk.raw",
        "tar --format=posix -Scf img disk.raw",
        "cp disk.raw unnamed; tar -cf img vm.nvram unnamed",
        "as qcow2; mkdir -p var/lib; mv img var/lib/system; tar --zstd -cf img var",
        "as vmdk -o subformat=monolithicFlat; mv img flat.vmdk; tar -cf img flat.vmdk img-flat*",
        &format!("{ova}; tar --format=ustar -cf img vm.ovf vm.mf d.vmdk vm.nvram"),
        &format!("{ova}; gzip d.vmdk; tar -cjf img vm.ovf d.vmdk.gz"),
    ] {
        check(&bench, script, true, true).await;
    }
}

/// VMware and VirtualBox put the table's place in a footer, where qemu-img puts it in the header.
#[tokio::test]
async fn a_streamed_vmdk_with_a_footer() {
    let bench = Bench::new();
    let mut data = bench.make("as vmdk -o subformat=streamOptimized");
    let mut marker = [0; 512];
    (marker[0], marker[12]) = (1, 3);
    let footer = [&marker, &data[..512], &[0; 512]].concat();
    data[56..64].fill(0xff);
    assert!(bench.upload(&data, None).await.unwrap_err().message.contains("footer is missing"));
    bench.write("streamed", &[data, footer].concat());
    check(&bench, "cp streamed img", false, true).await;
}

#[tokio::test]
async fn a_vhd_is_as_large_as_qemu_reads_it() {
    let bench = Bench::new();
    let image = bench.upload(&bench.make("as vpc"), None).await.unwrap();
    assert_ne!(image.virtual_size, DISK);
    bench.sh(&format!("qemu-img info img | grep -F '({} bytes)'", image.virtual_size.0));
}

#[tokio::test]
async fn a_fixed_vhd_is_stored_as_its_raw_data() {
    let bench = Bench::new();
    let raw = bench.upload(&bench.make("as raw"), None).await.unwrap();
    bench.store.remove(&key()).unwrap();
    let vhd = bench.make("as vpc -o force_size=on,subformat=fixed");
    assert_eq!(bench.upload(&vhd, None).await.unwrap().blob, raw.blob);
    assert_eq!(peek(&vhd, 0).unwrap().virtual_size, None);
}
