//! What tells a block volume from another of its name.
//!
//! A volume's identity comes from its file's inode and birth time. So it outlives a rename and a
//! resize, and a later volume of the same name has another.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use sha1::{Digest, Sha1};

pub struct Identity {
    digest: [u8; 20],
    /// Seconds since the epoch.
    pub created: u64,
}

impl Identity {
    /// `None` if the file is gone.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        let Ok(meta) = path.metadata() else { return Ok(None) };
        let born = meta.created().with_context(|| {
            format!("{} has no birth time; put the sandbox on ext4, XFS or tmpfs", path.display())
        })?;
        let born = born.duration_since(UNIX_EPOCH)?;
        let digest = Sha1::digest(format!("{} {}", meta.ino(), born.as_nanos())).into();
        Ok(Some(Self { digest, created: born.as_secs() }))
    }

    pub fn lv_uuid(&self) -> String {
        let digits = hex::encode(self.digest);
        [0..6, 6..10, 10..14, 14..18, 18..22, 22..26, 26..32].map(|part| &digits[part]).join("-")
    }

    pub fn guid(&self) -> u64 {
        self.digest.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte))
    }
}
