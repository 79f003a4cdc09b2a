//! Disk image files, through the real `qemu-img`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Info {
    pub format: String,
    pub virtual_size: u64,
    pub backing_filename: Option<String>,
    #[serde(default)]
    pub format_specific: serde_json::Value,
}

pub fn qemu_img(verb: &str) -> Command {
    let mut command = Command::new("qemu-img");
    command.arg(verb).stdin(Stdio::null());
    command
}

/// Runs `qemu-img` and returns its stdout; on failure the error is its stderr.
pub fn run(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().context("cannot run qemu-img; install qemu-utils")?;
    if !output.status.success() {
        bail!("{}", String::from_utf8_lossy(&output.stderr).trim_end());
    }
    Ok(output.stdout)
}

/// Asks `qemu-img` what a file is, or how it reads as `format`.
pub fn probe(path: &Path, format: Option<&str>) -> Result<Info> {
    let mut command = qemu_img("info");
    command.args(["-U", "--output=json"]).args(format.iter().flat_map(|format| ["-f", format]));
    Ok(serde_json::from_slice(&run(command.arg(path))?)?)
}

/// The virtual size and backing file of a qcow2 file. Listings read hundreds of these, which
/// would take seconds through `qemu-img`.
pub fn qcow2_header(path: &Path) -> Option<(u64, Option<String>)> {
    let file = File::open(path).ok()?;
    let mut header = [0; 32];
    file.read_exact_at(&mut header, 0).ok()?;
    let field = |range: std::ops::Range<usize>| {
        header[range].iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
    };
    if !header.starts_with(b"QFI\xfb") {
        return None;
    }
    let mut backing = vec![0; usize::try_from(field(16..20).min(1023)).ok()?];
    file.read_exact_at(&mut backing, field(8..16)).ok()?;
    Some((field(24..32), String::from_utf8(backing).ok().filter(|name| !name.is_empty())))
}

/// Makes an empty sparse image.
pub fn create(path: &Path, format: &str, bytes: u64) -> Result<()> {
    if format == "raw" {
        return Ok(File::create(path)?.set_len(bytes)?);
    }
    run(qemu_img("create").args(["-q", "-f", format]).arg(path).arg(bytes.to_string())).map(drop)
}

/// Makes a qcow2 file that reads as `backing`, a path relative to it.
pub fn create_overlay(path: &Path, backing: &str, backing_format: &str, bytes: u64) -> Result<()> {
    let mut command = qemu_img("create");
    command.args(["-q", "-f", "qcow2", "-u", "-b", backing, "-F", backing_format]);
    run(command.arg(path).arg(bytes.to_string())).map(drop)
}

pub fn resize(path: &Path, format: &str, bytes: u64) -> Result<()> {
    if format == "raw" {
        return Ok(File::options().write(true).open(path)?.set_len(bytes)?);
    }
    run(qemu_img("resize").args(["-q", "--shrink", "-f", format]).arg(path).arg(bytes.to_string()))
        .map(drop)
}
