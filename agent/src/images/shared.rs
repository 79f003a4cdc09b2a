//! Takes an image from a coordinator on this very machine, as a second link to its file.
//!
//! The coordinator runs as another user, and is trusted no more than a remote one. So the file is
//! first made unchangeable for it, and only then checked.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use drover_proto::{ImageKey, pb, sparse};
use nix::libc;
use nix::unistd::geteuid;
use tokio::task::spawn_blocking;

use super::{CONVERTING, ImageCache, ORDER_TIME, remove_if_present};

/// A file that grows sends no event that could be told from its end.
const POLL: Duration = Duration::from_millis(10);

/// The digest of as much of a file as the coordinator had written.
pub(super) struct Followed {
    file: File,
    digest: sparse::Digest,
    since: Instant,
}

fn open_regular(path: &Path) -> io::Result<File> {
    let not_regular = || io::Error::other("it is not a regular file");
    // Opening a device could have effects of its own.
    path.symlink_metadata()?.is_file().then_some(()).ok_or_else(not_regular)?;
    let file =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    file.metadata()?.is_file().then_some(file).ok_or_else(not_regular)
}

/// Linux grants a read lease only on a file that nobody has open for writing.
#[expect(unsafe_code, reason = "neither nix nor rustix has F_SETLEASE")]
fn expect_no_writer(file: &File) -> io::Result<()> {
    [libc::F_RDLCK, libc::F_UNLCK].into_iter().try_for_each(|lease| {
        // SAFETY: the descriptor is open, and the command takes an integer.
        let result = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, lease) };
        Ok(nix::errno::Errno::result(result).map(drop)?)
    })
}

/// Links a file of an image store to `link`, and leaves the store able only to read and remove it.
fn take(stored: &Path, key: &ImageKey, bytes: u64, link: &Path) -> io::Result<File> {
    let record = stored.with_extension("json").symlink_metadata()?;
    remove_if_present(link)?;
    fs::hard_link(stored, link)?;
    let file = open_regular(link)?;
    let held = file.metadata()?;
    let is_taken = held.uid() == geteuid().as_raw() && held.mode() & 0o222 == 0;
    let is_in_a_store =
        stored.ends_with(key.as_str()) && held.uid() == record.uid() && held.nlink() == 2;
    if held.len() != bytes || !(is_taken || is_in_a_store) {
        return Err(io::Error::other("it is not that image's file in a store"));
    }
    if !is_taken {
        fchown(&file, Some(geteuid().as_raw()), None)?;
        file.set_permissions(Permissions::from_mode(0o440))?;
    }
    expect_no_writer(&file).map(|()| file)
}

impl ImageCache {
    /// Takes the digest of a file for as long as it is being written. False if it is not on the cache's file system.
    pub async fn follow_here(&self, key: &ImageKey, arriving: &Path) -> io::Result<bool> {
        let device = self.dir.metadata()?.dev();
        let is_beside = |file: &File| file.metadata().is_ok_and(|it| it.dev() == device);
        let Some(file) = open_regular(arriving).ok().filter(is_beside) else { return Ok(false) };
        let _guard = self.writer_lock(key).lock_owned().await;
        let mut followed = Followed { file, digest: Default::default(), since: Instant::now() };
        // It is renamed once it is whole, and removed if it fails.
        while arriving.exists() {
            let read =
                move || followed.digest.catch_up(&followed.file).map(|grew| (followed, grew));
            let grew;
            (followed, grew) = spawn_blocking(read).await??;
            if !grew {
                tokio::time::sleep(POLL).await;
            }
        }
        self.followed.lock().insert(key.clone(), Followed { since: Instant::now(), ..followed });
        Ok(true)
    }

    /// Closes the files that no order has come for.
    pub(super) fn forget_followed(&self) {
        self.followed.lock().retain(|_, it| it.since.elapsed() < ORDER_TIME);
    }

    /// Makes `stored` the blob's file in the cache, if it is here and passes the digest. Safe to drop.
    pub async fn link(&self, blob: &pb::Blob, stored: &Path) -> io::Result<PathBuf> {
        let (key, path) = self.path_of(blob).map_err(io::Error::other)?;
        stored.symlink_metadata()?;
        let guard = self.writer_lock(&key).lock_owned().await;
        let (followed, blob, stored) =
            (self.followed.lock().remove(&key), blob.clone(), stored.to_owned());
        let link_and_check = move || {
            let (_guard, link) = (guard, path.with_extension(CONVERTING));
            let checked = take(&stored, &key, blob.bytes, &link).and_then(|file| {
                let inode = file.metadata()?.ino();
                let followed =
                    followed.filter(|it| it.file.metadata().is_ok_and(|it| it.ino() == inode));
                // What was followed may have been cut off since, as a fixed VHD's footer is.
                for digest in followed.map(|it| it.digest).into_iter().chain([Default::default()]) {
                    if digest.read_rest(&file)?.digest == blob.digest {
                        return fs::rename(&link, &path);
                    }
                }
                Err(io::Error::other("it fails its digest"))
            });
            remove_if_present(&link).and(checked).map(|()| path)
        };
        spawn_blocking(link_and_check).await?
    }
}
