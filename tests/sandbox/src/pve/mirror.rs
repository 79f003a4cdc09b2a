//! QEMU's mirror jobs, which copy the disks of a running VM.
//!
//! A job outlives a worker that is killed, and is then in the way of the next one.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Result, bail};
use sha1::{Digest, Sha1};

use super::copier::Image;
use super::copy;
use super::volume::Volume;
use crate::guest::held::{self, Held};
use crate::node::{Node, Vmid};
use crate::units::render_bytes;

pub struct Mirrors<'a> {
    node: &'a Node,
    vmid: Vmid,
    /// The drives whose job has started and not ended.
    keys: Vec<String>,
    /// What those jobs have the guest keep open.
    opened: Vec<Held>,
}

fn render_duration(seconds: u64) -> String {
    let parts = [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    let shown = parts.iter().filter(|(count, _)| *count > 0);
    let words: Vec<String> = shown.map(|(count, unit)| format!("{count}{unit}")).collect();
    if words.is_empty() { "0s".to_owned() } else { words.join(" ") }
}

impl<'a> Mirrors<'a> {
    pub fn new(node: &'a Node, vmid: Vmid) -> Self {
        Self { node, vmid, keys: Vec::new(), opened: Vec::new() }
    }

    fn job(&self, key: &str) -> String {
        format!("{}-{key}", if self.node.is_pve9() { "mirror" } else { "drive" })
    }

    /// Mirrors drive `key` until the job is ready. A failure cancels every job.
    pub fn run(
        &mut self,
        key: &str,
        source: &Volume,
        target: &Volume,
        limit_kib: Option<u64>,
    ) -> Result<()> {
        let (node, vmid) = (self.node, self.vmid);
        let local = (target.storage.node.spec.id == node.spec.id).then(|| target.id());
        let export = Held::Export(key.to_owned());
        let is_exported = held::all(node, vmid).contains(&export);
        if is_exported && local.is_none() {
            let name = &hex::encode(Sha1::digest(format!("{vmid}{key}")))[..31];
            bail!(
                "adding blockdev '{name}' failed : VM {vmid} qmp command 'blockdev-add' failed - Duplicate nodes with node-name='{name}'"
            );
        }
        let unit = if node.is_pve9() { "KiB" } else { "KB" };
        let limit = limit_kib.map(|limit| format!(" with bandwidth limit: {limit} {unit}/s"));
        say!("drive mirror is starting for drive-{key}{}", limit.unwrap_or_default());
        self.keys.push(key.to_owned());
        self.check_no_job(key, is_exported)?;
        // VE 9 opens the target apart from the job, and only this worker would close it.
        let opened = match node.is_pve9() {
            true => vec![Held::Job(key.to_owned(), None), local.map_or(export, Held::Volume)],
            false => vec![Held::Job(key.to_owned(), local)],
        };
        self.opened.extend(opened.clone());
        held::add(node, vmid, opened)?;

        let (job, bytes, start) = (self.job(key), source.existing_size()?, Instant::now());
        let report = |hundredths: u64| {
            say!(
                "{job}: transferred {} of {} ({}.{:02}%) in {}{}",
                render_bytes(copy::share(bytes, hundredths)),
                render_bytes(bytes),
                hundredths / 100,
                hundredths % 100,
                render_duration(start.elapsed().as_secs()),
                if hundredths == 10_000 { ", ready" } else { "" },
            );
        };
        let complaint = Cell::new(None);
        let note = |line: &str| complaint.set(line.rsplit(": ").next().map(str::to_owned));
        if let Err(error) = copy::run_with(node, Image::of(source), target, limit_kib, report, note)
        {
            self.cancel();
            match complaint.take() {
                Some(reason) => bail!("block job (mirror) error: {job}: {reason} (io-status: ok)"),
                None => bail!("block job (mirror) error: {error:#}"),
            }
        }
        say!("all 'mirror' jobs are ready");
        Ok(())
    }

    /// The start fails over a job that was left behind, and its clean-up cancels that job.
    fn check_no_job(&mut self, key: &str, is_exported: bool) -> Result<()> {
        let is_old = |held: &Held| matches!(held, Held::Job(drive, _) if drive == key);
        let Some(old) = held::all(self.node, self.vmid).into_iter().find(is_old) else {
            return Ok(());
        };
        self.opened.push(old);
        self.cancel();
        let reason = match is_exported {
            true => format!("Job ID '{}' already in use", self.job(key)),
            false => "Need a root block node".to_owned(),
        };
        let (start, command) = match self.node.is_pve9() {
            true => ("error starting blockdev mirrror -", "blockdev-mirror"),
            false => ("mirroring error:", "drive-mirror"),
        };
        bail!("{start} VM {} qmp command '{command}' failed - {reason}", self.vmid)
    }

    fn say_each(&self, text: &str) {
        self.keys.iter().for_each(|key| say!("{}: {text}", self.job(key)));
    }

    pub fn synchronise(&self) {
        self.say_each("switching to actively synced mode");
        self.say_each("successfully switched to actively synced mode");
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn complete(&mut self) {
        for job in self.keys.iter().map(|key| self.job(key)) {
            say!("{job}: Completing block job...\n{job}: Completed successfully.");
        }
        self.end("mirror-job finished");
    }

    pub fn cancel(&mut self) {
        self.say_each("Cancelling block job");
        self.end("Done.");
    }

    fn end(&mut self, text: &str) {
        self.say_each(text);
        self.keys.clear();
        let opened = std::mem::take(&mut self.opened);
        if let Err(error) = held::release(self.node, self.vmid, |held| opened.contains(held)) {
            warn!("{error:#}");
        }
    }
}
