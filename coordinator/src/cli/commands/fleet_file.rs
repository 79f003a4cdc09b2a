//! Reads a fleet file, and all it refers to, on the operator's machine.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use drover_proto::pb;
use tokio::task::spawn_blocking;

use crate::cli::args::FleetFile;
use crate::cli::render::text::shell_quoted;
use crate::cli::{Error, Result, terminal};
use crate::fleet::{self, ChecksumSpec, Fleet, ImageOrigin, Parsed, Spanned};
use crate::images;

/// Reading an image for longer than this gets a line on stderr.
const SLOW_READ: Duration = Duration::from_secs(1);

pub async fn read(args: &FleetFile) -> Result<(pb::FleetSource, Parsed)> {
    let (path, counts) = (args.file.clone(), args.counts.iter().cloned().collect());
    // The file may be a pipe, and Ctrl-C must work while nothing arrives.
    let loaded = spawn_blocking(move || fleet::load(&path, counts)).await.map_err(panicked)?;
    let source = loaded.map_err(|problem| {
        let file_name = args.file.display().to_string();
        Error::refused(&pb::FleetSource { file_name, ..Default::default() }, &[problem], &[])
    })?;
    let parsed = fleet::parse(&source);
    Ok((source, parsed))
}

/// Refuses a file with errors, and gives the warnings of any other.
pub async fn read_valid(args: &FleetFile) -> Result<(pb::FleetSource, Fleet, Vec<pb::Problem>)> {
    let (source, Parsed { fleet, errors, warnings, .. }) = read(args).await?;
    let fleet = fleet.filter(|_| errors.is_empty());
    let fleet = fleet.ok_or_else(|| Error::refused(&source, &errors, &warnings))?;
    Ok((source, fleet, warnings))
}

/// The fleet's local image files, each once, by the path as written.
pub fn local_images(fleet: &Fleet) -> BTreeMap<&str, &Spanned<ImageOrigin>> {
    let files = fleet.images().filter_map(|(_, image)| match &image.origin.value {
        ImageOrigin::File(written) => Some((written.as_str(), &image.origin)),
        ImageOrigin::Url(_) | ImageOrigin::Volume(_) => None,
    });
    files.collect()
}

pub async fn probe_images(
    fleet_file: &Path,
    fleet: &Fleet,
) -> Result<BTreeMap<String, pb::LocalImage>> {
    let mut probed = BTreeMap::new();
    for written in local_images(fleet).into_keys() {
        let path = fleet::local_path(fleet_file, written);
        let sha512 = fleet.images().any(|(_, image)| {
            matches!(&image.origin.value, ImageOrigin::File(file) if file == written)
                && !matches!(image.checksum.as_deref(), None | Some(ChecksumSpec::Sha256(_)))
        });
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

/// The command for the same file and counts under another verb, ready to paste.
pub fn command_line(verb: &str, args: &FleetFile) -> String {
    let counts = args.counts.iter().map(|(group, count)| format!(" --count {group}={count}"));
    format!("drover {verb} {}{}", shell_quoted(&args.file), counts.collect::<String>())
}
