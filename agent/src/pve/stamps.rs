//! Stamps: what storages know volumes by. Proxmox gives a freed volume's name to the next, so a name proves nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use drover_proto::{pb, unix_ms};
use parking_lot::Mutex;

use super::drive::{file_name, owner};
use super::{Call, Runner, Storage};

/// By volume id. One that is left out is not on its storage; an empty stamp says that nothing is known.
pub type Stamps = BTreeMap<String, pb::Stamp>;

/// As printed: most who ask want a few lines of hundreds.
type Listing = Result<Arc<str>, String>;
/// With the time it began.
type LastListing = tokio::sync::Mutex<Option<(Instant, Listing)>>;

/// The latest listing of each LVM or ZFS storage, which all who asked before it began share.
#[derive(Default)]
pub struct Listings(Mutex<HashMap<String, Arc<LastListing>>>);

impl Listings {
    /// By volume name. `None` for a storage that has no such listing.
    pub async fn of(
        &self,
        runner: &Runner,
        storage: &Storage,
        since: Instant,
        limit: Duration,
    ) -> Option<Result<Arc<Stamps>, String>> {
        let text = self.text(runner, storage, since, limit).await?;
        Some(text.map(|text| Arc::new(parse_listing(&text))))
    }

    pub(super) async fn text(
        &self,
        runner: &Runner,
        storage: &Storage,
        since: Instant,
        limit: Duration,
    ) -> Option<Listing> {
        let call = listing_call(storage)?;
        let last = self.0.lock().entry(storage.id.clone()).or_default().clone();
        let mut last = last.lock().await;
        if let Some((_, listing)) = last.as_ref().filter(|(began, _)| *began >= since) {
            return Some(listing.clone());
        }
        let began = Instant::now();
        let listing = (runner.query(&call, limit).await)
            .map(Arc::from)
            .map_err(|error| format!("storage {}: {error}", storage.id));
        Some(last.insert((began, listing)).1.clone())
    }
}

fn listing_call(storage: &Storage) -> Option<Call> {
    match storage.kind.as_str() {
        "lvm" | "lvmthin" => storage.get("vgname").map(Call::list_logical_volumes),
        "zfspool" => storage.get("pool").map(Call::list_zvols),
        _ => None,
    }
}

/// Lines of name, token and seconds since the epoch, as `lvs` and `zfs list` print them.
fn parse_listing(text: &str) -> Stamps {
    let row = |line: &str| {
        let [name, token, born] = line.trim().split([',', '\t']).collect::<Vec<_>>()[..] else {
            return None;
        };
        let born_ms = born.parse::<i64>().map_or(0, |seconds| seconds.saturating_mul(1000));
        Some((file_name(name).to_owned(), pb::Stamp { token: token.to_owned(), born_ms }))
    };
    text.lines().filter_map(row).collect()
}

pub(super) fn find_in(listing: &str, volume: &str) -> Option<pb::Stamp> {
    let name = file_name(volume);
    let mut lines = listing.lines().rev().filter(|line| line.contains(name));
    lines.find_map(|line| parse_listing(line).remove(name))
}

/// `images` is the folder of a storage whose disks are files.
pub fn of_files(images: &Path, volumes: BTreeSet<String>) -> io::Result<Stamps> {
    // An empty mount point says nothing of what is on the share.
    fs::metadata(images)
        .map_err(|error| io::Error::other(format!("cannot read {}: {error}", images.display())))?;
    let mut stamps = Stamps::new();
    for volume in volumes {
        let Some(vmid) = owner(&volume) else { continue };
        let path = images.join(vmid.to_string()).join(file_name(&volume));
        if let Some(file) = super::files::absent_is_none(fs::metadata(&path), &path)? {
            let born_ms = file.created().map_or(0, unix_ms);
            stamps.insert(volume, pb::Stamp { token: file.ino().to_string(), born_ms });
        }
    }
    Ok(stamps)
}

/// For a storage that knows a volume by nothing else.
pub fn by_name(volume: &str) -> pb::Stamp {
    pb::Stamp { token: file_name(volume).to_owned(), born_ms: 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lvm_and_zfs_listings_read_alike() {
        let stamps = parse_listing(
            "  WARNING: one, two\n  vm-100-disk-0,Xy1-aB,1735000000\nrpool/data/vm-101-disk-0\t99\t7\n",
        );
        let stamp = |token: &str, born_ms| pb::Stamp { token: token.into(), born_ms };
        let expected = [
            ("vm-100-disk-0".to_owned(), stamp("Xy1-aB", 1_735_000_000_000)),
            ("vm-101-disk-0".to_owned(), stamp("99", 7000)),
        ];
        assert_eq!(stamps, expected.into());
    }

    #[test]
    fn a_volume_is_found_by_its_whole_name() {
        let listing =
            "  vm-100-disk-1,one,1\n  vm-100-disk-10,ten,2\n  snap_vm-100-disk-2_a,snap,3\n";
        let token = |volume| find_in(listing, volume).map(|stamp| stamp.token);
        assert_eq!(token("s:vm-100-disk-1").as_deref(), Some("one"));
        assert_eq!(token("s:vm-100-disk-2"), None);
    }

    #[test]
    fn a_file_keeps_its_stamp_when_renamed_and_an_unmounted_share_is_unknown() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join("100").join(name);
        let stamp = |name: &str| {
            let volume = format!("s:100/{name}");
            of_files(dir.path(), [volume.clone()].into()).unwrap().remove(&volume)
        };
        fs::create_dir(path("")).unwrap();
        fs::write(path("a.raw"), "").unwrap();
        let first = stamp("a.raw").unwrap();
        fs::rename(path("a.raw"), path("b.raw")).unwrap();
        assert_eq!(stamp("a.raw"), None);
        fs::write(path("a.raw"), "").unwrap();
        assert!(
            stamp("b.raw").unwrap().matches(&first) && !stamp("a.raw").unwrap().matches(&first)
        );
        assert!(of_files(&dir.path().join("away"), BTreeSet::new()).is_err());
    }
}
