//! What the store keeps, and what it never leaves behind.

use drover::images::{Checksum, ImageStore};
use drover_proto::pb::Reason::{ImageUnavailable, InvalidConfiguration};
use drover_proto::sparse;
use futures_util::{StreamExt, TryStreamExt, stream};
use ring::digest::{SHA512, digest};

use crate::bench::{Bench, assert_fails, key, noise, sha256};

#[tokio::test]
async fn a_checksum_is_of_the_bytes_as_published() {
    let bench = Bench::new();
    let data = bench.make("xz <disk.raw >img");
    let wrong = Checksum::Sha256("0".repeat(64));
    let both = format!("expected {wrong}, found sha256:{}", sha256(&data));
    assert_fails(bench.upload(&data, Some(&wrong)).await, InvalidConfiguration, &both);
    assert_eq!(bench.files_in_store(), 0);

    let right = Checksum::Sha512(hex::encode(digest(&SHA512, &data)));
    let image = bench.upload(&data, Some(&right)).await.unwrap();
    assert_fails(bench.upload(&data, Some(&wrong)).await, InvalidConfiguration, &both);
    assert_eq!(bench.store.list(), [image]);
}

#[tokio::test]
async fn damage_in_transit_fails_the_checksum_of_the_whole_file() {
    let bench = Bench::new();
    bench.write("long", &noise(5, 3 << 20));
    let mut data = bench.make("gzip -1 <long >img");
    let published = Checksum::Sha256(sha256(&data));
    data[10..14].fill(0xff);
    let found = format!("found sha256:{}", sha256(&data));
    assert_fails(bench.upload(&data, Some(&published)).await, InvalidConfiguration, &found);
}

#[tokio::test]
async fn an_upload_must_be_as_long_as_announced() {
    let bench = Bench::new();
    let data = || Ok(noise(1, 4096));
    for (chunks, words) in [
        (vec![data()], "ended after 4096 of 8192 bytes"),
        (vec![data(), data(), data()], "longer than the 8192 bytes"),
        (
            vec![data(), Err(tonic::Status::cancelled("gone"))],
            "broke after 4096 of 8192 bytes: gone",
        ),
    ] {
        let received = bench
            .store
            .receive(&key(), "x", 8192, stream::iter(chunks), None, &bench.progress)
            .await;
        assert_fails(received, ImageUnavailable, words);
        assert_eq!(bench.files_in_store(), 0);
    }
}

#[tokio::test]
async fn a_dropped_call_leaves_nothing_and_blocks_nobody() {
    let (bench, key) = (Bench::new(), key());
    let stalled = stream::iter([Ok(noise(1, 1 << 20))]).chain(stream::pending());
    let mut progress = bench.progress.subscribe();
    let mut call =
        Box::pin(bench.store.receive(&key, "x", 2 << 20, stalled, None, &bench.progress));
    tokio::select! {
        ended = &mut call => panic!("{ended:?}"),
        _ = progress.wait_for(|progress| progress.done_bytes > 0) => assert_eq!(bench.files_in_store(), 1),
    }
    drop(call);
    assert_eq!(bench.files_in_store(), 0);
    bench.upload(&noise(1, 4096), None).await.unwrap();
}

#[tokio::test]
async fn an_image_can_be_followed_while_it_arrives_and_no_longer() {
    let (bench, key, data) = (Bench::new(), key(), noise(1, 1 << 20));
    let stalled = stream::iter([Ok(data.clone())]).chain(stream::pending());
    let mut progress = bench.progress.subscribe();
    let mut call =
        Box::pin(bench.store.receive(&key, "x", 2 << 20, stalled, None, &bench.progress));
    let followed = async {
        progress.wait_for(|progress| progress.done_bytes > 0).await.unwrap();
        let (mut chunks, mut seen) = (bench.store.follow(&key).boxed(), Vec::new());
        while seen.len() < data.len() {
            seen.extend(chunks.try_next().await.unwrap().unwrap().data);
        }
        (chunks, seen)
    };
    let (mut chunks, seen) = tokio::select! {
        ended = &mut call => panic!("{ended:?}"),
        followed = followed => followed,
    };
    assert!(seen == data);
    drop(call);
    assert_eq!(chunks.try_next().await.unwrap(), None);
    assert_eq!(bench.store.follow(&key).count().await, 0);
}

#[tokio::test]
async fn a_restart_keeps_images_and_clears_leftovers() {
    let bench = Bench::new();
    let image = bench.upload(&noise(1, 5000), None).await.unwrap();
    bench.sh(&format!(
        "cd store; touch .tmpAb3dEf {} {}.json notes",
        "a".repeat(64),
        "b".repeat(64)
    ));
    let reopened = ImageStore::open(&bench.path("store"), &bench.settings).unwrap();
    assert_eq!(reopened.list(), [image]);
    assert_eq!(bench.files_in_store(), 3);
    reopened.remove(&key()).unwrap();
    assert_eq!((reopened.get(&key()), bench.files_in_store()), (None, 1));
    assert_fails(reopened.read(&key(), 0).map(drop), ImageUnavailable, "does not hold image");
}

#[tokio::test]
async fn reading_sends_only_data_and_resumes() {
    let bench = Bench::new();
    let blob = bench.upload(&bench.make("as raw"), None).await.unwrap().blob;
    let read = async |offset| -> Vec<_> {
        bench.store.read(&key(), offset).unwrap().try_collect().await.unwrap()
    };
    let mut copy = sparse::Writer::resume(tempfile::tempfile().unwrap()).unwrap();
    let first = read(0).await.remove(0);
    copy.write_at(first.offset, &first.data[..8192]).unwrap();
    let mut sent = 8192;
    for chunk in read(8192).await {
        sent += chunk.data.len() as u64;
        copy.write_at(chunk.offset, &chunk.data).unwrap();
    }
    assert_eq!((copy.finish(blob.bytes).unwrap().digest, sent), (blob.digest, blob.data_bytes));
    assert!(sent < 320_000, "{sent}");
    assert_eq!(read(u64::MAX).await, []);
}
