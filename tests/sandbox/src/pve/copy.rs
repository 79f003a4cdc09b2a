//! Copying a disk into a volume, as the worker sees it: a child process and its progress.

use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::poll::{PollFd, PollFlags, poll};

use super::copier::{self, Image, Job};
use super::storage::Family;
use super::task;
use super::volume::Volume;
use crate::node::Node;
use crate::units::render_bytes;

impl Image {
    pub fn of(volume: &Volume) -> Self {
        Self {
            path: volume.path(),
            format: volume.file_format().to_owned(),
            storage: Some((volume.storage.node.spec.id.clone(), volume.storage.id().to_owned())),
        }
    }
}

/// Copies with `transferred …` lines. `limit_kib` is Proxmox's own bandwidth limit.
pub fn convert(source: Image, target: &Volume, bytes: u64, limit_kib: Option<u64>) -> Result<()> {
    let node = target.storage.node;
    let command = format!(
        "/usr/bin/qemu-img convert -p -n {}-f {} -O {} {} {}{}",
        limit_kib.map_or(String::new(), |limit| format!("-r {limit}K ")),
        source.format,
        target.format,
        if source.storage.is_some() {
            node.shown(&source.path)
        } else {
            source.path.display().to_string()
        },
        if target.storage.family == Family::Lvm { "" } else { "zeroinit:" },
        target.shown_path(),
    );
    if let Err(error) = run(node, source, target, limit_kib, |hundredths| report(bytes, hundredths))
    {
        bail!("copy failed: command '{command}' failed: {error:#}");
    }
    report(bytes, 10_000);
    Ok(())
}

/// So many hundredths of a percent of `bytes`.
pub fn share(bytes: u64, hundredths: u64) -> u64 {
    u64::try_from(u128::from(bytes) * u128::from(hundredths) / 10_000).unwrap_or(bytes)
}

fn report(bytes: u64, hundredths: u64) {
    let (done, total) = (render_bytes(share(bytes, hundredths)), render_bytes(bytes));
    say!("transferred {done} of {total} ({}.{:02}%)", hundredths / 100, hundredths % 100);
}

/// The progress lines of a copy from firmware that the sandbox does not have.
pub fn report_instant(bytes: u64) {
    [0, 10_000, 10_000].into_iter().for_each(|hundredths| report(bytes, hundredths));
}

/// Copies, and calls `report` with the progress in hundredths of a percent.
pub fn run(
    node: &Node,
    source: Image,
    target: &Volume,
    limit_kib: Option<u64>,
    report: impl Fn(u64),
) -> Result<()> {
    run_with(node, source, target, limit_kib, report, |line| say!("{line}"))
}

/// As [`run`], and hands the copier's other lines to `complain`.
pub fn run_with(
    node: &Node,
    source: Image,
    target: &Volume,
    limit_kib: Option<u64>,
    report: impl Fn(u64),
    complain: impl Fn(&str),
) -> Result<()> {
    let (verb, vmid) = node.call.get();
    let job = Job {
        source,
        target: Image::of(target),
        limit_kib,
        verb: verb.into(),
        vmid,
        pids: task::pids(),
    };
    let (reader, writer) = std::io::pipe()?;
    let mut child = Command::new(node.path(copier::PROGRAM))
        .args(["convert", &serde_json::to_string(&job)?])
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()
        .context("cannot start the copy")?;
    let mut lines = BufReader::new(reader);
    loop {
        if let Err(interrupt) = node.check_interrupt() {
            child.kill()?;
            child.wait()?;
            return Err(interrupt);
        }
        let pipe = PollFd::new(lines.get_ref().as_fd(), PollFlags::POLLIN);
        if lines.buffer().is_empty() && poll(&mut [pipe], 100u8) != Ok(1) {
            continue;
        }
        let mut line = String::new();
        if lines.read_line(&mut line)? == 0 {
            break;
        }
        match line.trim_end().parse() {
            Ok(hundredths) => report(hundredths),
            Err(_) => complain(line.trim_end()),
        }
    }
    let status = child.wait()?;
    node.check_interrupt()?;
    match status.code() {
        Some(0) => Ok(()),
        Some(_) => bail!("exit code 1"),
        None => bail!(
            "got signal {}",
            std::os::unix::process::ExitStatusExt::signal(&status).unwrap_or(0)
        ),
    }
}
