//! Passwords and snippet bodies. They rest in files of mode 0600, apart from the records that name them.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::{fs, io};

use crate::files::{create_private_dir, write_private};

pub struct SecretFiles {
    dir: PathBuf,
}

impl SecretFiles {
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        create_private_dir(&dir)?;
        Ok(Self { dir })
    }

    fn path(&self, digest: &str) -> io::Result<PathBuf> {
        let valid = !digest.is_empty() && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
        valid
            .then(|| self.dir.join(digest))
            .ok_or_else(|| io::Error::other("a secret's name is not a digest"))
    }

    /// A digest always has the same value, so an existing file is kept.
    pub fn put(&self, digest: &str, value: &[u8]) -> io::Result<()> {
        let path = self.path(digest)?;
        if path.exists() { Ok(()) } else { write_private(&path, value) }
    }

    /// As `put`, but with one wait for the disk however many there are.
    pub fn put_all<'a>(
        &self,
        secrets: impl IntoIterator<Item = (&'a String, &'a Vec<u8>)>,
    ) -> io::Result<()> {
        let mut drafts = Vec::new();
        for (digest, value) in secrets {
            let path = self.path(digest)?;
            if !path.exists() {
                let mut draft = tempfile::NamedTempFile::new_in(&self.dir)?;
                draft.write_all(value)?;
                drafts.push((draft.into_temp_path(), path));
            }
        }
        if drafts.is_empty() {
            return Ok(());
        }
        let dir = fs::File::open(&self.dir)?;
        nix::unistd::syncfs(&dir)?;
        drafts.into_iter().try_for_each(|(draft, path)| draft.persist(path))?;
        dir.sync_all()
    }

    pub fn get(&self, digest: &str) -> io::Result<Vec<u8>> {
        fs::read(self.path(digest)?)
            .map_err(|error| io::Error::other(format!("cannot read secret {digest}: {error}")))
    }

    pub fn keep_only(&self, digests: &BTreeSet<&str>) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            if entry.file_name().to_str().is_none_or(|name| !digests.contains(name)) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}
