//! Reads a fleet's files, and all they refer to, on the operator's machine.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_proto::pb;
use tokio::task::spawn_blocking;

use crate::cli::args::FleetValues;
use crate::cli::render::text::shell_quoted;
use crate::cli::{Error, Result, terminal};
use crate::fleet::{self, Definition, Fleet, Parsed};
use crate::images;

/// Reading an image for longer than this gets a line on stderr.
const SLOW_READ: Duration = Duration::from_secs(1);

/// Of a name that is set twice, the last value counts.
pub fn definition(files: &[PathBuf], values: &FleetValues) -> Result<Definition> {
    let split = |(pair, number): (&OsString, u32)| {
        let pair = pair.to_str().and_then(|pair| pair.split_once('='));
        let is_name = |name: &str| !name.is_empty() && !name.contains([' ', ':']);
        let (name, value) = pair.filter(|(name, _)| is_name(name)).ok_or_else(|| {
            let hint = "write UTF-8 text with no space before the `=`, as in --set replicas=3";
            Error::usage(format!("--set number {number} is not NAME=VALUE"), hint)
        })?;
        Ok((name.to_owned(), value.to_owned()))
    };
    let set = values.set.iter().zip(1..).map(split).collect::<Result<_>>()?;
    let counts = values.counts.iter().cloned().collect();
    Ok(Definition { files: files.to_vec(), set, counts, ..Default::default() })
}

pub async fn read(definition: &Definition) -> Result<(pb::FleetSource, Parsed)> {
    if definition.reads_stdin() {
        terminal::reserve_stdin();
    }
    let to_load = definition.clone();
    // A file may be a pipe, and Ctrl-C must work while nothing arrives.
    let loaded = spawn_blocking(move || to_load.load()).await.map_err(panicked)?;
    let source = loaded.map_err(|problem| Error::refused(&definition.names(), &[problem], &[]))?;
    let parsed = fleet::parse(&source);
    Ok((source, parsed))
}

/// Refuses a fleet with errors. The `Parsed` has the rest: its warnings and secret params.
pub async fn read_valid(definition: &Definition) -> Result<(pb::FleetSource, Fleet, Parsed)> {
    let (source, mut parsed) = read(definition).await?;
    let fleet = parsed.fleet.take().filter(|_| parsed.errors.is_empty());
    let fleet = fleet.ok_or_else(|| Error::refused(&source, &parsed.errors, &parsed.warnings))?;
    Ok((source, fleet, parsed))
}

pub async fn probe_images(
    fleet_file: &Path,
    fleet: &Fleet,
) -> Result<BTreeMap<String, pb::LocalImage>> {
    let mut probed = BTreeMap::new();
    for written in fleet.local_images().into_keys() {
        let path = fleet::local_path(fleet_file, written);
        let sha512 = fleet.needs_sha512(written);
        let mut probe = spawn_blocking(move || images::probe_file_with_sha512(&path, sha512));
        let image = match tokio::time::timeout(SLOW_READ, &mut probe).await {
            Ok(image) => image,
            Err(_) => {
                terminal::stderr(&format!("Reading {written} for its checksum..."));
                probe.await
            }
        };
        probed.insert(written.to_owned(), image.map_err(panicked)?);
    }
    Ok(probed)
}

fn panicked(error: tokio::task::JoinError) -> Error {
    Error::failed(format!("reading was aborted: {error}"))
}

/// The command for the same inputs under another verb, ready to paste.
pub fn command_line(verb: &str, definition: &Definition, secret: &BTreeSet<String>) -> String {
    let Definition { files, set, counts, targets, .. } = definition;
    let files = files.iter().map(|file| format!(" {}", shell_quoted(file)));
    let set = set.iter().map(|(name, value)| match secret.contains(name) {
        true => set_from_variable(name),
        false => format!(" --set {name}={}", shell_quoted(Path::new(value))),
    });
    let counts = counts.iter().map(|(group, count)| format!(" --count {group}={count}"));
    let targets = targets.iter().map(|it| format!(" --target {}", shell_quoted(Path::new(it))));
    format!("drover {verb}{}", files.chain(set).chain(counts).chain(targets).collect::<String>())
}

/// Stands for a secret in a command to paste. The shell refuses it until the variable has a value.
pub fn set_from_variable(name: &str) -> String {
    let variable = name.to_uppercase().replace('-', "_");
    format!(" --set {name}=\"${{PARAM_{variable}:?}}\"")
}
