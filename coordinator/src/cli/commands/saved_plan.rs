//! A saved plan. It holds what a person reviews and nothing of the fleet file's text, so no secret:
//! `apply` reads the sources again, and the coordinator's digest tells whether they are the same.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use drover_proto::{now_ms, pb};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cli::args::FleetFile;
use crate::cli::render::text::{shell_quoted, timestamp};
use crate::cli::{Error, Reason, Result, json};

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
    counts: BTreeMap<String, u32>,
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
    pub fn new(args: &FleetFile, plan: &pb::PlanReply) -> Self {
        Self {
            format: FORMAT.into(),
            version: VERSION,
            made: timestamp(now_ms()),
            fleet: plan.fleet.clone(),
            file: args.file.clone(),
            counts: args.counts.iter().cloned().collect(),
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
            let name = self.file.file_name().unwrap_or_default();
            self.file = relative(&folder(path)?, &folder(&self.file)?).join(name);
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

    /// `path` is the plan's own. `moved` is the fleet file, if it is no longer where the plan says.
    pub fn fleet_file(&self, path: &Path, moved: Option<PathBuf>) -> Result<FleetFile> {
        let file = path.parent().unwrap_or(Path::new("")).join(&self.file);
        if moved.is_none() && !file.exists() {
            let (file, path) = (shell_quoted(&file), shell_quoted(path));
            let message = format!("the plan was made from {file}, which is not there");
            let hint = format!("name the fleet file: drover apply FILE --plan {path}");
            return Err(Error::new(Reason::NOT_FOUND, message, hint));
        }
        let counts = self.counts.clone().into_iter().collect();
        Ok(FleetFile { file: moved.unwrap_or(file), counts })
    }

    /// Fails unless both the digest and the actions, which are what was reviewed, match `now`.
    pub fn check_current(&self, now: &pb::PlanReply) -> Result<()> {
        let why = if self.fleet != now.fleet
            || without_reasons(self.actions.clone()) != without_reasons(json::actions(&now.actions))
        {
            "its actions are not those that the fleet needs now"
        } else if self.digest != now.digest {
            "the fleet file, a file, variable or image it names, or a VM has changed since"
        } else {
            return Ok(());
        };
        let message = format!("the saved plan is stale: {why}; nothing was changed");
        let hint = "make and review a new one with `drover plan FILE --out PLAN`";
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

fn folder(file: &Path) -> io::Result<PathBuf> {
    Path::new(".").join(file.parent().unwrap_or(Path::new(""))).canonicalize()
}

/// The path from one folder to another; absolute when they have only the root in common.
fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    if shared <= 1 {
        return to.to_owned();
    }
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    up.chain(to.components().skip(shared)).collect()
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
            assert_eq!(relative(Path::new(from), Path::new(to)), Path::new(way));
        }
    }
}
