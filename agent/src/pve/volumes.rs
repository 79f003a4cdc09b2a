//! What is on a storage. Any storage may hang, so every read has a time limit and holds up only those who need it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use drover_proto::{Vmid, is_snapshot_file, pb, unix_ms};
use parking_lot::Mutex;

use super::files::{file_names, names_in};
use super::storage::{IMAGE_CONTENT, Storage};
use super::{Call, Node, Runner};

const DISK_SUFFIXES: [&str; 4] = [".raw", ".qcow2", ".vmdk", ".subvol"];

type Listing = Result<Arc<Vec<pb::Volume>>, String>;

/// The former name of `VolumeCache`.
pub use VolumeCache as Census;

#[derive(Default)]
pub struct VolumeCache {
    storages: Mutex<HashMap<String, Arc<PerStorage>>>,
}

#[derive(Default)]
struct PerStorage {
    /// With the time it began.
    last: tokio::sync::Mutex<Option<(Instant, Listing)>>,
    /// A thread stuck on a dead mount cannot be ended; this keeps more from joining it.
    thread: Arc<tokio::sync::Mutex<()>>,
}

impl VolumeCache {
    fn of(&self, storage: &str) -> Arc<PerStorage> {
        self.storages.lock().entry(storage.to_owned()).or_default().clone()
    }

    /// Runs file operations on a storage's folder.
    pub async fn visit<T: Send + 'static>(
        &self,
        storage: &str,
        limit: Duration,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let thread = self.of(storage).thread.clone();
        let visit = async {
            let guard = thread.lock_owned().await;
            tokio::task::spawn_blocking(move || (work(), drop(guard)).0).await?
        };
        match tokio::time::timeout(limit, visit).await {
            Ok(result) => result.map_err(|error| format!("storage {storage}: {error}")),
            Err(_) => Err(format!("storage {storage} did not answer in {} s", limit.as_secs())),
        }
    }

    /// The guests' volumes, from a listing that began no earlier than `since`; many callers share one.
    pub async fn volumes(
        &self,
        (node, runner): (&Node, &Runner),
        storage: &Storage,
        since: Instant,
        limit: Duration,
    ) -> Result<Arc<Vec<pb::Volume>>, String> {
        let (asked, cached) = (Instant::now(), self.of(&storage.id));
        let mut last = cached.last.lock().await;
        match &*last {
            Some((began, Ok(volumes))) if *began >= since => return Ok(volumes.clone()),
            Some((began, Err(error))) if *began >= asked => return Err(error.clone()),
            _ => {}
        }
        let began = Instant::now();
        let list = async {
            if let Some(folder) = storage.folder("images").filter(|_| storage.is_file_based()) {
                let (id, folder) = (storage.id.clone(), node.path(folder));
                let read = move || disk_files(&id, &folder);
                if let Some(files) = self.visit(&storage.id, limit, read).await? {
                    return Ok(files);
                }
            }
            // A storage that is not mounted has no folder either; `pvesm` mounts it, or fails.
            let call = Call::list_volumes(&storage.id);
            let text = runner.query(&call, limit).await?;
            parse_list(&text).ok_or_else(|| format!("`{call}` printed an incomplete list"))
        };
        let result = list.await;
        last.insert((began, result.map(Arc::new))).1.clone()
    }

    /// ISO, import and container-template files.
    pub async fn files(
        &self,
        node: &Node,
        storage: &Storage,
        limit: Duration,
    ) -> Result<Vec<pb::VolumeFile>, String> {
        let folder = |it| Some((format!("{}:{it}", storage.id), node.path(storage.folder(it)?)));
        let held = IMAGE_CONTENT.into_iter().filter(|content| storage.holds(content));
        let folders = Vec::from_iter(held.filter_map(folder));
        let list = move || {
            let mut files = Vec::new();
            for (prefix, folder) in folders {
                for name in file_names(&folder)? {
                    if let Some(file) =
                        fs::metadata(folder.join(&name)).ok().filter(|it| it.is_file())
                    {
                        let (volume, modified_ms) =
                            (format!("{prefix}/{name}"), unix_ms(file.modified()?));
                        files.push(pb::VolumeFile { volume, bytes: file.len(), modified_ms });
                    }
                }
            }
            Ok(files)
        };
        self.visit(&storage.id, limit, list).await
    }
}

/// Reading the folders is far quicker than `pvesm list`, which opens every disk.
/// `None` when there is no such folder.
fn disk_files(storage: &str, folder: &Path) -> io::Result<Option<Vec<pb::Volume>>> {
    let Some(owners) = names_in(folder)? else { return Ok(None) };
    let mut volumes = Vec::new();
    for vmid in owners.iter().filter_map(|name| name.parse::<Vmid>().ok()) {
        let mut names = match file_names(&folder.join(vmid.to_string())) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => continue,
            names => names?,
        };
        let is_disk = |name: &str| DISK_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        names.retain(|name| is_disk(name) && !is_snapshot_file(name));
        let ids = names.iter().map(|name| format!("{storage}:{vmid}/{name}"));
        volumes.extend(ids.map(|id| pb::Volume {
            id,
            vmid: vmid.get(),
            bytes: 0,
            ..Default::default()
        }));
    }
    Ok(Some(volumes))
}

/// `None` without the heading, which even an empty list has: the output was lost or truncated.
fn parse_list(text: &str) -> Option<Vec<pb::Volume>> {
    let row = |line: &str| {
        let [id, _, "images" | "rootdir", bytes, vmid] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (vmid, bytes) = (vmid.parse().ok()?, bytes.parse().unwrap_or_default());
        Some(pb::Volume { id: id.to_owned(), vmid, bytes, ..Default::default() })
    };
    let mut lines = text.lines();
    lines.find(|line| line.starts_with("Volid "))?;
    Some(lines.filter_map(row).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_with_its_heading_says_what_is_not_there() {
        let (heading, row) =
            ("Volid Format Type Size VMID\n", "s:vm-100-disk-0 raw images ~8 100\n");
        let count = |text: &str| parse_list(text).map(|volumes| volumes.len());
        assert_eq!([heading, &format!("{heading}{row}")].map(count), [Some(0), Some(1)]);
        assert_eq!(["", row].map(count), [None, None]);
    }

    #[test]
    fn a_folder_that_is_absent_or_unreadable_is_not_an_empty_one() {
        let root = tempfile::tempdir().unwrap();
        let images = root.path().join("images");
        assert_eq!(disk_files("s", &images).unwrap(), None);

        fs::create_dir_all(images.join("100")).unwrap();
        for file in ["100/vm-100-disk-0.qcow2", "100/snap-a-vm-100-disk-0.qcow2", "101"] {
            fs::write(images.join(file), "").unwrap();
        }
        let ids =
            Vec::from_iter(disk_files("s", &images).unwrap().unwrap().into_iter().map(|it| it.id));
        assert_eq!(ids, ["s:100/vm-100-disk-0.qcow2"]);

        std::os::unix::fs::symlink("102", images.join("102")).unwrap();
        assert!(disk_files("s", &images).unwrap_err().to_string().contains("images/102"));
    }
}
