//! What is on a storage. Any storage may hang, so every look has a limit and holds up only those who need it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use drover_proto::{Vmid, pb, unix_ms};

use super::call::Call;
use super::runner::Runner;
use super::storage::{IMAGE_CONTENT, Storage};
use super::{Node, file_names};

type Count = Result<Arc<Vec<pb::Volume>>, String>;

#[derive(Default)]
pub struct Census {
    storages: Mutex<HashMap<String, Arc<Counted>>>,
}

#[derive(Default)]
struct Counted {
    /// With the time it began.
    last: tokio::sync::Mutex<Option<(Instant, Count)>>,
    /// A thread stuck on a dead mount cannot be ended; this keeps more from joining it.
    thread: Arc<tokio::sync::Mutex<()>>,
}

impl Census {
    fn of(&self, storage: &str) -> Arc<Counted> {
        crate::lock(&self.storages).entry(storage.to_owned()).or_default().clone()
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
            let turn = thread.lock_owned().await;
            tokio::task::spawn_blocking(move || (work(), drop(turn)).0).await?
        };
        match tokio::time::timeout(limit, visit).await {
            Ok(result) => result.map_err(|error| format!("storage {storage}: {error}")),
            Err(_) => Err(format!("storage {storage} did not answer in {} s", limit.as_secs())),
        }
    }

    /// The guests' volumes, from a count that began no earlier than `since`; many callers share one.
    pub async fn volumes(
        &self,
        (node, runner): (&Node, &Runner),
        storage: &Storage,
        since: Instant,
        limit: Duration,
    ) -> Result<Arc<Vec<pb::Volume>>, String> {
        let (asked, counted) = (Instant::now(), self.of(&storage.id));
        let mut last = counted.last.lock().await;
        match &*last {
            Some((began, Ok(volumes))) if *began >= since => return Ok(volumes.clone()),
            Some((began, Err(error))) if *began >= asked => return Err(error.clone()),
            _ => {}
        }
        let began = Instant::now();
        let result = match storage.folder("images").filter(|_| storage.is_file_based()) {
            Some(folder) => {
                let (id, folder) = (storage.id.clone(), node.path(folder));
                self.visit(&storage.id, limit, move || disk_files(&id, folder)).await
            }
            None => runner
                .query(&Call::list_volumes(&storage.id), limit)
                .await
                .map(|text| parse_list(&text)),
        };
        last.insert((began, result.map(Arc::new))).1.clone()
    }

    /// ISO, import and container-template files.
    pub async fn files(
        &self,
        node: &Node,
        storage: &Storage,
        limit: Duration,
    ) -> Result<Vec<pb::VolumeFile>, String> {
        let folders: Vec<(String, PathBuf)> = IMAGE_CONTENT
            .iter()
            .filter(|content| storage.holds(content))
            .filter_map(|content| {
                Some((format!("{}:{content}", storage.id), node.path(storage.folder(content)?)))
            })
            .collect();
        let list = move || {
            let mut files = Vec::new();
            for (prefix, folder) in folders {
                for name in file_names(&folder)? {
                    if let Some(file) =
                        fs::metadata(folder.join(&name)).ok().filter(fs::Metadata::is_file)
                    {
                        let modified_ms = unix_ms(file.modified()?);
                        files.push(pb::VolumeFile {
                            volume: format!("{prefix}/{name}"),
                            bytes: file.len(),
                            modified_ms,
                        });
                    }
                }
            }
            Ok(files)
        };
        self.visit(&storage.id, limit, list).await
    }
}

/// Reading the folders is far quicker than `pvesm list`, which opens every disk.
fn disk_files(storage: &str, folder: PathBuf) -> io::Result<Vec<pb::Volume>> {
    let mut volumes = Vec::new();
    for vmid in file_names(&folder)?.iter().filter_map(|name| name.parse::<Vmid>().ok()) {
        let mut names = file_names(&folder.join(vmid.to_string())).unwrap_or_default();
        names.retain(|name| {
            [".raw", ".qcow2", ".vmdk", ".subvol"].iter().any(|suffix| name.ends_with(suffix))
        });
        volumes.extend(names.iter().map(|name| pb::Volume {
            id: format!("{storage}:{vmid}/{name}"),
            vmid: vmid.get(),
            bytes: 0,
        }));
    }
    Ok(volumes)
}

fn parse_list(text: &str) -> Vec<pb::Volume> {
    let row = |line: &str| {
        let [id, _, "images" | "rootdir", bytes, vmid] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(pb::Volume {
            id: id.to_owned(),
            vmid: vmid.parse().ok()?,
            bytes: bytes.parse().unwrap_or_default(),
        })
    };
    text.lines().filter_map(row).collect()
}
