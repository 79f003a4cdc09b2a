//! A folder to make images in, and a store to put them through.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use drover::images::{self, Checksum, Http, ImageStore, Probe, Result, Settings, StoredImage};
use drover_proto::{ImageKey, Size, pb};
use futures_util::stream;
use ring::digest::{SHA256, digest};
use tokio::sync::watch;

pub const DISK: Size = Size::from_mib(8);

pub fn key() -> ImageKey {
    [7; 32].into()
}

/// Bytes that do not compress, and are the same in every run.
pub fn noise(seed: u8, bytes: usize) -> Vec<u8> {
    let blocks = (0_u64..).map(|n| digest(&SHA256, &(n << 8 | u64::from(seed)).to_le_bytes()));
    let mut data = Vec::with_capacity(bytes + 32);
    blocks.take(bytes.div_ceil(32)).for_each(|block| data.extend_from_slice(block.as_ref()));
    data.truncate(bytes);
    data
}

pub fn sha256(data: &[u8]) -> String {
    hex::encode(digest(&SHA256, data))
}

pub fn peek(data: &[u8], head: usize) -> Result<Probe> {
    images::probe_peek(&pb::Peek {
        file: Some(pb::VolumeFile { volume: "x".into(), bytes: data.len() as u64, modified_ms: 0 }),
        head: data[..head.min(data.len())].to_vec(),
        tail: data[data.len().saturating_sub(4096)..].to_vec(),
    })
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, reason: pb::Reason, words: &str) {
    let failure = result.expect_err(words);
    assert!(failure.message.contains(words), "`{words}` is not in: {failure}");
    assert_eq!(failure.reason(), reason, "{failure}");
    assert_ne!(failure.hint, "", "{failure}");
}

pub struct Bench {
    dir: tempfile::TempDir,
    pub store: ImageStore,
    pub settings: Settings,
    pub progress: watch::Sender<pb::Progress>,
}

impl Bench {
    pub fn new() -> Self {
        Self::with(Settings::default())
    }

    /// Its folder starts with `disk.raw`: some data, a hole, more data, and a hole.
    pub fn with(settings: Settings) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let store = ImageStore::open(&dir.path().join("store"), &settings).unwrap();
        let bench = Self { dir, store, settings, progress: watch::Sender::default() };
        bench.write("a", &noise(1, 200_000));
        bench.write("b", &noise(2, 100_000));
        bench.sh(
            "cp a disk.raw; truncate -s 5M disk.raw; cat b >>disk.raw; truncate -s 8M disk.raw",
        );
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, data: &[u8]) {
        fs::write(self.path(name), data).unwrap();
    }

    /// Runs a script in which `as FORMAT [OPTION]...` converts `disk.raw` to `img`.
    pub fn sh(&self, script: &str) {
        let prelude = "as() { qemu-img convert -f raw -O \"$@\" disk.raw img; }";
        let mut command = Command::new("sh");
        let output = command
            .arg("-ec")
            .arg(format!("{prelude}\n{script}"))
            .current_dir(&self.dir)
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    /// What a script leaves in the file `img`.
    pub fn make(&self, script: &str) -> Vec<u8> {
        self.sh(&format!("rm -f img; {script}"));
        fs::read(self.path("img")).unwrap()
    }

    pub async fn upload(&self, data: &[u8], checksum: Option<&Checksum>) -> Result<StoredImage> {
        let chunks = stream::iter(data.chunks(70_001).map(|chunk| Ok(chunk.to_vec())));
        self.store.receive(&key(), "x", data.len() as u64, chunks, checksum, &self.progress).await
    }

    pub async fn download(&self, url: &str) -> Result<StoredImage> {
        self.store.download(&self.http(), &key(), url, None, &self.progress).await
    }

    pub fn http(&self) -> Http {
        Http::new(&self.settings).unwrap()
    }

    pub fn stored(&self) -> PathBuf {
        self.path("store").join(key().as_str())
    }

    pub fn files_in_store(&self) -> usize {
        fs::read_dir(self.path("store")).unwrap().count()
    }
}
