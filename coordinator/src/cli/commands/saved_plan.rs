//! A saved plan. It holds what a person reviews and nothing of the fleet file's text, so no secret:
//! `apply` reads the sources again, and the coordinator's digest tells whether they are the same.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use drover_proto::{now_ms, pb};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fleet_file::{self, set_from_variable};
use crate::cli::render::text::{shell_quoted, timestamp};
use crate::cli::{Error, Reason, Result, json};
use crate::fleet::{Definition, folder_of, path_between};

const FORMAT: &str = "drover-plan";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct SavedPlan {
    format: String,
    version: u64,
    made: String,
    fleet: String,
    /// On disk it is relative to the plan, so that a checkout can move with both in it.
    file: PathBuf,
    /// The files after the first, likewise. A release that skips them gets another digest, and refuses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    layers: Vec<PathBuf>,
    /// Where the relative paths in stdin and `--set` begin, likewise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    folder: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    set: BTreeMap<String, String>,
    /// Those of `--set` whose values are left out, for `apply` to be given again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    secret_params: BTreeSet<String>,
    counts: BTreeMap<String, u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    targets: Vec<String>,
    pub needs: Vec<String>,
    unchanged: u32,
    actions: Value,
    digest: String,
}

/// The fields that every version of a saved plan has.
#[derive(Deserialize)]
struct Header {
    format: String,
    version: u64,
}

impl SavedPlan {
    pub fn new(definition: &Definition, secret: &BTreeSet<String>, plan: &pb::PlanReply) -> Self {
        let Definition { files, set, counts, targets, folder } = definition;
        let (withheld, saved): (BTreeMap<_, _>, _) =
            set.clone().into_iter().partition(|(name, _)| secret.contains(name));
        let folder = (definition.reads_stdin() || !set.is_empty()).then(|| folder.clone());
        Self {
            format: FORMAT.into(),
            version: VERSION,
            made: timestamp(now_ms()),
            fleet: plan.fleet.clone(),
            file: files.first().cloned().unwrap_or_default(),
            layers: files.iter().skip(1).cloned().collect(),
            folder,
            set: saved,
            secret_params: withheld.into_keys().collect(),
            counts: counts.clone(),
            targets: targets.clone(),
            needs: json::needs(&plan.actions),
            unchanged: plan.unchanged,
            actions: json::actions(&plan.actions),
            digest: plan.digest.clone(),
        }
    }

    pub fn save(mut self, path: &Path) -> Result<()> {
        let refuse = |why: String| {
            let message = format!("cannot save the plan as {}: {why}", shell_quoted(path));
            Error::usage(message, "give --out another path")
        };
        let exists = fs::metadata(path).is_ok_and(|it| it.is_file() && it.len() > 0);
        if exists && read(path).ok().and_then(|bytes| version(&bytes)).is_none() {
            return Err(refuse("that file exists and is no plan".into()));
        }
        let mut write = || -> io::Result<()> {
            let home = folder_of(path)?;
            let files = std::iter::once(&mut self.file).chain(&mut self.layers);
            for file in files.filter(|file| !Definition::is_stdin(file)) {
                let name = file.file_name().unwrap_or_default();
                *file = path_between(&home, &folder_of(file)?).join(name);
            }
            if let Some(folder) = &mut self.folder {
                *folder = path_between(&home, &Path::new(".").join(&*folder).canonicalize()?);
            }
            fs::write(path, serde_json::to_string_pretty(&self)? + "\n")
        };
        write().map_err(|error| refuse(error.to_string()))
    }

    pub fn load(path: &Path) -> Result<Self> {
        let refuse = |why: String| {
            let hint = "`drover plan FILE --out PLAN` makes one";
            Error::usage(format!("{} {why}", shell_quoted(path)), hint)
        };
        let bytes = read(path).map_err(|error| refuse(format!("cannot be read: {error}")))?;
        match version(&bytes) {
            None => Err(refuse("is not a saved plan".into())),
            Some(VERSION) => serde_json::from_slice(&bytes)
                .map_err(|error| refuse(format!("is a damaged plan: {error}"))),
            Some(other) => Err(refuse(format!(
                "is a plan of version {other}, and this release reads version {VERSION}"
            ))),
        }
    }

    /// The command that applies it from `path`.
    pub fn command_line(&self, path: &Path) -> String {
        // Naming stdin shows that the command needs it again.
        let files = self.files().filter(|_| self.reads_stdin());
        self.apply_line(&String::from_iter(files.map(|it| format!(" {}", shell_quoted(it)))), path)
    }

    fn apply_line(&self, files: &str, path: &Path) -> String {
        let secrets: String = self.secret_params.iter().map(|it| set_from_variable(it)).collect();
        format!("drover apply{files} --plan {}{secrets}", shell_quoted(path))
    }

    fn files(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.file).chain(&self.layers)
    }

    fn reads_stdin(&self) -> bool {
        self.files().any(|file| Definition::is_stdin(file))
    }

    /// `path` is the plan's own. `given` has the secret params, and the files if they have moved.
    pub fn definition(&self, path: &Path, given: Definition) -> Result<Definition> {
        let beside = |other: &PathBuf| match Definition::is_stdin(other) {
            true => other.clone(),
            false => path.parent().unwrap_or(Path::new("")).join(other),
        };
        let with = |files: &str| self.apply_line(files, path);
        let mut files = given.files;
        if files.is_empty() {
            files.extend(self.files().map(beside));
            if let Some(file) = files.iter().find(|it| !it.exists() && !Definition::is_stdin(it)) {
                let message =
                    format!("the plan was made from {}, which is not there", shell_quoted(file));
                let what = if files.len() > 1 { "files, in order" } else { "file" };
                let hint = format!("name the fleet {what}: {}", with(&" FILE".repeat(files.len())));
                return Err(Error::new(Reason::NOT_FOUND, message, hint));
            }
        } else if files.len() != self.files().count() {
            let saved = Vec::from_iter(self.files().map(|file| shell_quoted(&beside(file))));
            let message =
                format!("the plan was made from {}; nothing was changed", saved.join(", "));
            return Err(Error::new(
                Reason::STALE,
                message,
                "name as many files, in that order, or none",
            ));
        }
        if let Some(name) = self.secret_params.iter().find(|it| !given.set.contains_key(*it)) {
            let message =
                format!("the plan does not hold the value of `{name}`, as that is secret");
            return Err(Error::usage(message, format!("set it again: {}", with(""))));
        }
        Ok(Definition {
            files,
            set: self.set.clone().into_iter().chain(given.set).collect(),
            counts: self.counts.clone(),
            targets: self.targets.clone(),
            folder: self.folder.as_ref().map(beside).filter(|it| it.is_dir()).unwrap_or_default(),
        })
    }

    /// Fails unless both the digest and the actions, which are what was reviewed, match `now`.
    pub fn check_current(
        &self,
        now: &pb::PlanReply,
        definition: &Definition,
        secret: &BTreeSet<String>,
    ) -> Result<()> {
        let why = if self.fleet != now.fleet
            || without_reasons(self.actions.clone()) != without_reasons(json::actions(&now.actions))
        {
            "its actions are not those that the fleet needs now"
        } else if self.digest == now.digest {
            return Ok(());
        } else if self.layers.is_empty() && self.folder.is_none() {
            "the fleet file, a file, variable or image it names, or a VM has changed since"
        } else {
            "a fleet file or --set, a file, variable or image they name, or a VM has changed since"
        };
        let message = format!("the saved plan is stale: {why}; nothing was changed");
        // What was secret stays so, whatever the files say now.
        let replan = fleet_file::command_line("plan", definition, &(secret | &self.secret_params));
        let hint = format!("make and review a new one with `{replan} --out PLAN`");
        Err(Error::new(Reason::STALE, message, hint))
    }
}

/// Reasons quote free space, which changes all the time.
fn without_reasons(mut actions: Value) -> Value {
    for action in actions.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        action.remove("why");
        // Release 0.2 saved no such list.
        action.entry("erases").or_insert(Value::Array(Vec::new()));
    }
    actions
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    Ok(bytes)
}

fn version(bytes: &[u8]) -> Option<u64> {
    let header: Header = serde_json::from_slice(bytes).ok()?;
    (header.format == FORMAT).then_some(header.version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_to_the_fleet_file_survives_moving_both() {
        for (from, to, way) in [
            ("/ci/repo", "/ci/repo", ""),
            ("/ci/repo/out", "/ci/repo/fleets", "../fleets"),
            ("/tmp", "/ci/repo", "/ci/repo"),
        ] {
            assert_eq!(path_between(Path::new(from), Path::new(to)), Path::new(way));
        }
    }
}
