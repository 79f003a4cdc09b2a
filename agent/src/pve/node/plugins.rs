//! The node's storages, and what their plugins say through `plugins.pl`: what each can do, who owns a volume,
//! and where it can be read.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use drover_proto::Vmid;
use serde::de::DeserializeOwned;

use super::Node;
pub use super::plugin_cache::Plugins;
use super::plugin_cache::{LOADING_LIMIT, Setup};
use super::runner::Runner;
use crate::pve::Config;
use crate::pve::call::{Call, LOCALE};
use crate::pve::drive::{owner, storage_of};
use crate::pve::storage::{self, IMAGE_CONTENT, Storage};

const SCRIPT: &str = include_str!("plugins.pl");
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);

/// A volume as `qemu-img` opens it.
#[derive(serde::Deserialize)]
pub(crate) struct OpenVolume {
    /// A file, a device, or a specification such as `rbd:POOL/NAME`.
    pub path: String,
    pub format: String,
}

/// Plugins may print as they load, so the answer is the last line.
fn answer<T: DeserializeOwned>(printed: &str) -> Result<BTreeMap<String, Option<T>>, String> {
    serde_json::from_str(printed.lines().last().unwrap_or_default()).map_err(|it| it.to_string())
}

impl Node {
    fn all_storages(&self) -> io::Result<Vec<Storage>> {
        Ok(storage::parse(&self.read("/etc/pve/storage.cfg")?.unwrap_or_default()))
    }

    /// Those enabled on this node.
    pub fn storages(&self) -> io::Result<Vec<Storage>> {
        let mut storages = self.all_storages()?;
        storages.retain(|storage| storage.is_enabled_on(&self.name));
        let known = self.plugins.abilities.lock();
        for storage in &mut storages {
            storage.abilities =
                known.iter().find(|(asked, _)| asked == storage).map(|it| it.1.clone());
        }
        Ok(storages)
    }

    pub fn storage(&self, id: &str) -> io::Result<Option<Storage>> {
        Ok(self.storages()?.into_iter().find(|storage| storage.id == id))
    }

    /// The file behind an ISO, import or container-template volume, and never one outside those folders.
    pub fn image_file(&self, volume: &str) -> io::Result<PathBuf> {
        let message = format!("{} has no file {volume}", self.name);
        let unknown = || io::Error::new(io::ErrorKind::NotFound, message.as_str());
        let (storage, name) = volume.split_once(':').ok_or_else(unknown)?;
        let (content, file) = name.split_once('/').ok_or_else(unknown)?;
        let is_plain_name =
            matches!(Path::new(file).components().collect::<Vec<_>>()[..], [Component::Normal(_)]);
        let storage =
            self.storage(storage)?.filter(|_| is_plain_name && IMAGE_CONTENT.contains(&content));
        let folder = storage.and_then(|storage| storage.folder(content)).ok_or_else(unknown)?;
        Ok(self.path(folder).join(file))
    }

    /// Asks again only when the storages or the packages have changed. Without an answer, a storage's type decides.
    pub async fn learn_abilities(&self, runner: &Runner) -> io::Result<()> {
        let mut asked = self.plugins.asked.lock().await;
        let packages = self.modified_ms(&self.path("/var/lib/dpkg/status")).ok();
        let setup = (self.all_storages()?, packages);
        let holds = |(known, failed): &(Setup, Option<Instant>)| {
            *known == setup && failed.is_none_or(|at| at.elapsed() < PAUSE_AFTER_FAILURE)
        };
        if asked.as_ref().is_some_and(holds) {
            return Ok(());
        }
        let args = ["-e", SCRIPT, "abilities"].map(str::to_owned).into();
        let call = Call { program: "perl", args, ..Call::default() };
        let failed = match runner.query(&call, LOADING_LIMIT).await.and_then(|it| answer(&it)) {
            Ok(mut answers) => {
                let answered = |it: &Storage| Some((it.clone(), answers.remove(&it.id)??));
                *self.plugins.abilities.lock() = setup.0.iter().filter_map(answered).collect();
                None
            }
            Err(error) => {
                tracing::warn!("storages are judged by their type for now, because {error}");
                Some(Instant::now())
            }
        };
        *asked = Some((setup, failed));
        Ok(())
    }

    /// Makes a stopped VM's volume readable. It stays active until Proxmox next stops or destroys the VM.
    pub(crate) async fn activate(
        &self,
        runner: &Runner,
        volume: &str,
    ) -> Result<OpenVolume, String> {
        let args = ["-e", SCRIPT, "activate", volume].map(str::to_owned).into();
        let call = Call { program: "perl", args, ..Call::default() };
        let mut answers = answer(&runner.query(&call, LOADING_LIMIT).await?)?;
        answers.remove(volume).flatten().ok_or_else(|| "its storage gave no path".to_owned())
    }

    /// Adds the owners that only a plugin can tell. Proxmox erases by those too, so they must not be guessed.
    pub(super) fn with_owners(&self, mut config: Config) -> io::Result<Config> {
        let mut unusual = unusual_volumes(&config);
        if unusual.is_empty() {
            return Ok(config);
        }
        let storages = self.all_storages()?;
        let is_foreign = |volume: &String| {
            storages.iter().any(|it| storage_of(volume) == Some(&it.id) && it.is_third_party())
        };
        unusual.retain(is_foreign);
        let mut known = self.plugins.owners.lock();
        if !unusual.iter().all(|volume| known.contains_key(volume)) {
            // One question for the whole cluster, since each takes as long as loading Perl.
            let mut wanted = BTreeSet::from_iter(unusual.iter().cloned());
            for (vmid, listed) in self.vmlist()? {
                let other = self.bare_config(&listed.node, vmid)?.unwrap_or_default();
                wanted.extend(unusual_volumes(&other).into_iter().filter(is_foreign));
            }
            *known = self.ask_owners(wanted).map_err(|why| {
                io::Error::other(format!("cannot ask Proxmox who owns {}: {why}", unusual[0]))
            })?;
        }
        let owned = |volume: String| Some((volume.clone(), (*known.get(&volume)?)?));
        config.owners = unusual.into_iter().filter_map(owned).collect();
        Ok(config)
    }

    fn ask_owners(
        &self,
        volumes: BTreeSet<String>,
    ) -> Result<BTreeMap<String, Option<Vmid>>, String> {
        let mut perl = Command::new("perl");
        perl.args(["-e", SCRIPT, "owners"]).args(volumes).envs(LOCALE).stdin(Stdio::null());
        let output = self.plugins.thread.run(move || perl.output());
        let output = output.ok_or("its storage plugins do not answer")?;
        let output = output.map_err(|error| format!("cannot run perl: {error}"))?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).trim().to_owned());
        }
        answer(&String::from_utf8_lossy(&output.stdout))
    }
}

fn unusual_volumes(config: &Config) -> Vec<String> {
    let mut volumes = config.volumes();
    volumes.retain(|volume| owner(volume).is_none());
    volumes
}
