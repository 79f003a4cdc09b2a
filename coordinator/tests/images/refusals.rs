//! What is no usable disk is named as what it is.

use drover::images::{Settings, probe_file};
use drover_proto::Size;
use drover_proto::pb::Reason::{ImageUnavailable, InvalidConfiguration};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::bench::{Bench, assert_fails, noise, peek};
use crate::forms::FORMATS;

async fn refused_everywhere(bench: &Bench, data: &[u8], words: &str) {
    bench.write("img", data);
    assert_fails(
        probe_file(&bench.path("img")).failure.map_or(Ok(()), Err),
        InvalidConfiguration,
        words,
    );
    assert_fails(peek(data, 4 << 20), InvalidConfiguration, words);
    assert_fails(bench.upload(data, None).await, InvalidConfiguration, words);
    assert_eq!(bench.files_in_store(), 0, "{words}");
}

fn patched(mut data: Vec<u8>, patches: &[(usize, &[u8])]) -> Vec<u8> {
    for (at, bytes) in patches {
        data[*at..at + bytes.len()].copy_from_slice(bytes);
    }
    data
}

/// One partition of the given type, from sector 1 to the end of the first MiB.
fn mbr(kind: u8) -> Vec<u8> {
    let entry = [0x80, 0, 0, 0, kind, 0, 0, 0, 1, 0, 0, 0, 0xff, 7, 0, 0];
    patched(vec![0; 1 << 20], &[(446, &entry), (510, &[0x55, 0xaa])])
}

#[tokio::test]
async fn other_kinds_of_file() {
    let bench = Bench::new();
    let iso = |data| patched(data, &[(0x8000, b"\x01CD001\x01")]);
    for (data, words) in [
        (vec![], "an empty file"),
        (noise(3, 100), "less than one sector"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><p>Not found".to_vec(), "an HTML page"),
        (b"<HTML><BODY>Acc\xe8s refus\xe9 par le serveur".to_vec(), "an HTML page"),
        (b"<?xml version='1.0'?><Error>AccessDenied</Error>".to_vec(), "an XML document"),
        (b"{\"message\": \"Not Found\"}".to_vec(), "a JSON document"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n".to_vec(), "a Git LFS pointer"),
        (b"Not Found\n".repeat(1000), "a text file"),
        (iso(vec![0; 1 << 20]), "an installer ISO"),
        (iso(mbr(0x17)), "an installer ISO"),
        (patched(noise(3, 9000), &[(0, b"PK\x03\x04")]), "a zip archive"),
        (patched(noise(3, 9000), &[(0, b"7z\xbc\xaf\x27\x1c")]), "a 7z archive"),
    ] {
        refused_everywhere(&bench, &data, words).await;
        bench.write("plain", &data);
        refused_everywhere(&bench, &bench.make("gzip <plain >img"), words).await;
    }
}

#[tokio::test]
async fn images_and_archives_that_cannot_be_used() {
    let bench = Bench::new();
    bench.write("cd.iso", &patched(vec![0; 1 << 20], &[(0x8000, b"\x01CD001\x01")]));
    let backed = "qemu-img create -f qcow2 -b disk.raw -F raw img";
    let secret = "--object secret,id=s,data=x -o encrypt.format=aes,encrypt.key-secret=s";
    for (script, words) in [
        (backed, "a backing file"),
        (&format!("{backed}; mv img d; tar -cJf img d"), "a backing file"),
        ("qemu-img create -f qcow2 -o data_file=data img 1M", "an external data file"),
        (
            "as vmdk; mv img base.vmdk; qemu-img create -f vmdk -b base.vmdk -F vmdk img",
            "a parent disk",
        ),
        ("as vmdk -o subformat=monolithicFlat", "a vmdk descriptor without its data"),
        ("as vmdk -o subformat=twoGbMaxExtentSparse; mv img-s001* img", "a split vmdk"),
        (&format!("qemu-img create -f qcow2 {secret} img 1M"), "an encrypted image"),
        ("as qed", "a QED image"),
        (
            "as qcow2; cp img one; mv img two; tar -cf img one two",
            "several disks, among them `one` and `two`",
        ),
        ("echo hello >README; tar -czf img README a", "an archive with no disk in it"),
        ("tar -cf img cd.iso", "an installer ISO"),
        ("as qcow2; gzip <img | gzip | gzip | gzip | gzip >z; mv z img", "more than four layers"),
    ] {
        refused_everywhere(&bench, &bench.make(script), words).await;
    }
}

#[tokio::test]
async fn a_child_disk_of_any_format() {
    let bench = Bench::new();
    for (script, at) in [("as vpc", 63), ("as vdi", 76)] {
        refused_everywhere(&bench, &patched(bench.make(script), &[(at, &[4])]), "a parent disk")
            .await;
    }
    let vhdx = patched(bench.make("as vhdx"), &[((3 << 20) + (64 << 10) + 4, &[2])]);
    refused_everywhere(&bench, &vhdx, "a parent disk").await;
}

#[tokio::test]
async fn a_container_template_even_from_its_head() {
    let bench = Bench::new();
    bench.write("shell", &noise(4, 2 << 20));
    bench.sh("mkdir -p fs/bin fs/etc fs/usr; cp shell fs/bin/sh; echo x >fs/etc/hostname");
    for script in ["tar -C fs --sort=name --zstd -cf img .", "tar -C fs -czf img etc usr bin"] {
        let data = bench.make(script);
        refused_everywhere(&bench, &data, "a container template").await;
        assert_fails(peek(&data, 200_000), InvalidConfiguration, "a container template");
    }
}

#[tokio::test]
async fn a_file_cut_off_anywhere() {
    let bench = Bench::new();
    // With data to its very end, no format has slack to lose.
    bench.sh("truncate -s $((8 * 1024 * 1024 - 100000)) disk.raw; cat b >>disk.raw");
    let formats =
        FORMATS.into_iter().filter(|script| *script != "as raw" && !script.ends_with("fixed"));
    let packed =
        ["gzip <disk.raw >img", "xz <disk.raw >img", "zstd <disk.raw >img", "bzip2 <disk.raw >img"];
    let archived = [
        "tar -b1 -cf img disk.raw",
        "tar -b1 -Scf img disk.raw",
        "tar -b1 --posix -Scf img disk.raw",
    ];
    for script in formats.chain(packed).chain(archived) {
        let data = bench.make(script);
        for length in [2000, data.len() / 2, data.len() - 2000] {
            let cut = &data[..length];
            let failure =
                bench.upload(cut, None).await.expect_err(&format!("{script} at {length}"));
            assert!(failure.message.contains("is truncated"), "{script} at {length}: {failure}");
            bench.write("img", cut);
            assert_eq!(
                probe_file(&bench.path("img")).failure.map(|found| found.reason),
                Some(failure.reason),
                "{script}"
            );
        }
    }
    assert_eq!(bench.files_in_store(), 0);
}

#[tokio::test]
async fn raw_data_that_ends_inside_a_partition() {
    let bench = Bench::new();
    let gpt = [
        (512, &b"EFI PART"[..]),
        (584, &[2]),
        (592, &[1]),
        (596, &[128]),
        (1024, &[1]),
        (1064, &[0xff, 7]),
    ];
    for disk in [mbr(0x83), patched(mbr(0xee), &gpt)] {
        assert_eq!(peek(&disk, 4096).unwrap().virtual_size, Some(Size::MIB));
        refused_everywhere(&bench, &disk[..disk.len() - 4096], "needs at least 1048576").await;
    }
}

#[tokio::test]
async fn damage_that_only_a_compressors_checksum_shows() {
    let bench = Bench::new();
    let mut data = bench.make("tar -czf img disk.raw");
    let crc = data.len() - 8;
    data[crc] ^= 1;
    assert_fails(bench.upload(&data, None).await, InvalidConfiguration, "is damaged");
}

#[tokio::test]
async fn past_a_limit() {
    let bench = Bench::with(Settings { max_size: Size::from_mib(4), ..Settings::default() });
    for script in [
        "as raw",
        "zstd <disk.raw >img",
        "tar -Scf img disk.raw",
        "yes | head -c 5M >log; tar -czf img log",
    ] {
        assert_fails(
            bench.upload(&bench.make(script), None).await,
            InvalidConfiguration,
            "the limit of 4M",
        );
    }
    let bench = Bench::with(Settings { max_window: Size::MIB, ..Settings::default() });
    for script in ["xz <disk.raw >img", "zstd --long=23 <disk.raw >img"] {
        let data = bench.make(script);
        assert_fails(
            bench.upload(&data, None).await,
            InvalidConfiguration,
            "a window above the limit of 1M",
        );
    }
    let bench = Bench::with(Settings { keep_free: Size(1 << 60), ..Settings::default() });
    assert_fails(
        bench.upload(&bench.make("as qcow2"), None).await,
        ImageUnavailable,
        "of space is left",
    );
    assert_eq!(bench.files_in_store(), 0);
}

#[test]
fn a_path_that_is_no_file() {
    let bench = Bench::new();
    bench.sh("mkfifo pipe");
    for (name, words) in [
        ("absent", "No such file"),
        ("store", "not a regular file"),
        ("pipe", "not a regular file"),
    ] {
        assert_fails(
            probe_file(&bench.path(name)).failure.map_or(Ok(()), Err),
            ImageUnavailable,
            words,
        );
    }
}

#[test]
fn any_damage_to_headers_gives_a_size_or_a_named_refusal() {
    let bench = Bench::new();
    let archives = ["tar -Scf img disk.raw", "tar --posix -Scf img disk.raw", "tar -cJf img a"];
    let seeds = FORMATS.iter().chain(&archives).map(|script| bench.make(script));
    let seeds: Vec<Vec<u8>> = seeds.chain([mbr(0xee)]).collect();
    // Where the formats keep their headers and first tables.
    let place = prop::sample::select(vec![
        0,
        0,
        0,
        0,
        320,
        440,
        512,
        1536,
        0x30000,
        0x40000,
        2 << 20,
        3 << 20,
        0x31_0000,
    ]);
    let bytes = prop_oneof![
        Just(vec![0xff; 8]),
        Just(vec![0; 8]),
        prop::collection::vec(any::<u8>(), 1..8)
    ];
    let damage = prop::collection::vec((place, 0_usize..104, bytes), 1..5);
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&(any::<Index>(), damage), |(seed, damage)| {
        let mut data = seed.get(&seeds).clone();
        for (place, offset, bytes) in damage {
            data.iter_mut().skip(place + offset).zip(bytes).for_each(|(old, new)| *old = new);
        }
        match peek(&data, 4 << 20) {
            Ok(probe) => {
                prop_assert!(probe.virtual_size.is_none_or(|size| size.0 > 0 && size.0 % 512 == 0))
            }
            Err(failure) => prop_assert_eq!(failure.reason(), InvalidConfiguration, "{}", failure),
        }
        Ok(())
    });
    outcome.unwrap();
}
