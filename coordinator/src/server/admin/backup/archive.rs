//! The backup file: a gzipped tar of `manifest.json`, `store.json` and the folder's own files.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use anyhow::{Context, ensure};
use drover_proto::{Version, now_ms};
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::store::Dump;

const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const STORE: &str = "store.json";
/// Far beyond any real store; it bounds what a wrong file can make us hold in memory.
const MAX_BYTES: u64 = 2 << 30;
const MAX_MANIFEST_BYTES: u64 = 64 << 20;

#[derive(Debug, PartialEq)]
pub struct Archive {
    /// The release that made it.
    pub version: String,
    pub made_ms: i64,
    pub store: Dump,
    pub files: Files,
}

/// By their paths within the coordinator's folder.
pub type Files = BTreeMap<String, Vec<u8>>;

/// Every later format keeps the first two fields.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Manifest {
    format: u32,
    version: String,
    made_ms: i64,
    sha256: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is not a drover backup")]
    Foreign,
    #[error("it was made by drover {0}, which is newer than this one")]
    Newer(String),
    #[error("it is damaged or cut short ({0:#})")]
    Damaged(anyhow::Error),
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

impl Archive {
    pub fn new(store: Dump, files: Files) -> Self {
        Self { version: Version::own().to_string(), made_ms: now_ms(), store, files }
    }

    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let store = serde_json::to_vec(&self.store)?;
        let files = self.files.iter().map(|(name, bytes)| (name.as_str(), bytes));
        let parts: Vec<_> = files.chain([(STORE, &store)]).collect();
        let manifest = serde_json::to_vec_pretty(&Manifest {
            format: FORMAT,
            version: self.version.clone(),
            made_ms: self.made_ms,
            sha256: parts.iter().map(|(name, bytes)| ((*name).to_owned(), sha256(bytes))).collect(),
        })?;
        let mut tar = tar::Builder::new(GzEncoder::new(out, Compression::fast()));
        for (name, bytes) in [(MANIFEST, &manifest)].into_iter().chain(parts) {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o600);
            header.set_mtime(self.made_ms.unsigned_abs() / 1000);
            header.set_size(bytes.len() as u64);
            tar.append_data(&mut header, name, bytes.as_slice())?;
        }
        tar.into_inner()?.finish().map(drop)
    }

    pub fn read(input: impl Read) -> Result<Self, Unreadable> {
        let mut tar = tar::Archive::new(MultiGzDecoder::new(input).take(MAX_BYTES));
        let mut entries = tar.entries().map_err(|_| Unreadable::Foreign)?;
        let first = entries.next().and_then(Result::ok);
        let first = first.filter(|entry| *entry.path_bytes() == *MANIFEST.as_bytes());
        let first = first.ok_or(Unreadable::Foreign)?.take(MAX_MANIFEST_BYTES);
        let manifest: Manifest =
            serde_json::from_reader(first).map_err(|error| Unreadable::Damaged(error.into()))?;
        let (theirs, own) = (Version::of_peer(&manifest.version), Version::own());
        match manifest.format {
            0 => return Err(Unreadable::Foreign),
            1..=FORMAT if theirs <= own || theirs.is_same_release(own) => {}
            _ => return Err(Unreadable::Newer(theirs.to_string())),
        }
        let files = entries.map(|entry| {
            let (mut entry, mut bytes) = (entry?, Vec::new());
            entry.read_to_end(&mut bytes)?;
            Ok((String::from_utf8_lossy(&entry.path_bytes()).into_owned(), bytes))
        });
        let files = files.collect::<io::Result<_>>();
        // The gzip trailer vouches for the manifest.
        let files =
            files.and_then(|files| io::copy(&mut tar.into_inner(), &mut io::sink()).map(|_| files));
        files
            .map_err(Into::into)
            .and_then(|files| Self::verify(manifest, files))
            .map_err(Unreadable::Damaged)
    }

    fn verify(manifest: Manifest, mut files: Files) -> anyhow::Result<Self> {
        for name in manifest.sha256.keys().chain(files.keys()) {
            let found = files.get(name).map(|bytes| sha256(bytes));
            ensure!(
                found.as_ref() == manifest.sha256.get(name),
                "{} does not match its checksum",
                name.escape_debug()
            );
        }
        let store = files.remove(STORE).context("it holds no store")?;
        let store = serde_json::from_slice(&store)?;
        Ok(Self { version: manifest.version, made_ms: manifest.made_ms, store, files })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Row;

    fn sample() -> Archive {
        let row = Row { kind: "epoch".into(), key: String::new(), body: "7".into() };
        let files = [("ca.key".to_owned(), b"key".to_vec())].into();
        Archive::new(Dump { rows: vec![row], ..Dump::default() }, files)
    }

    fn bytes(archive: &Archive) -> Vec<u8> {
        let mut bytes = Vec::new();
        archive.write(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_file_cut_or_changed_anywhere_is_refused_or_reads_the_same() {
        let sample = sample();
        let whole = bytes(&sample);
        assert_eq!(Archive::read(whole.as_slice()).unwrap(), sample);
        for at in 0..whole.len() {
            assert!(Archive::read(&whole[..at]).is_err(), "cut at {at}");
            let mut changed = whole.clone();
            changed[at] ^= 0x10;
            // Gzip's own header has bytes that mean nothing.
            assert!(Archive::read(changed.as_slice()).ok().is_none_or(|it| it == sample), "{at}");
        }
    }

    #[test]
    fn a_part_that_was_edited_and_packed_again_fails_its_checksum() {
        let mut tar = Vec::new();
        MultiGzDecoder::new(bytes(&sample()).as_slice()).read_to_end(&mut tar).unwrap();
        let at = tar.windows(3).rposition(|window| window == b"\"7\"").unwrap();
        tar[at + 1] = b'8';
        let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
        packed.write_all(&tar).unwrap();
        let error = Archive::read(packed.finish().unwrap().as_slice()).unwrap_err();
        assert!(error.to_string().contains("store.json does not match"), "{error}");
    }

    #[test]
    fn a_newer_release_s_backup_is_refused() {
        let newer = bytes(&Archive { version: "99.0.0".into(), ..sample() });
        assert!(matches!(Archive::read(newer.as_slice()), Err(Unreadable::Newer(_))));
    }
}
