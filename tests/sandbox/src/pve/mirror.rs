//! QEMU's mirror jobs, which copy the disks of a running VM.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Result, bail};

use super::copier::Image;
use super::copy;
use super::volume::Volume;
use crate::units::render_bytes;

/// The names of the jobs that have started and not ended.
#[derive(Default)]
pub struct Mirrors(Vec<String>);

fn render_duration(seconds: u64) -> String {
    let parts = [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    let shown = parts.iter().filter(|(count, _)| *count > 0);
    let words: Vec<String> = shown.map(|(count, unit)| format!("{count}{unit}")).collect();
    if words.is_empty() { "0s".to_owned() } else { words.join(" ") }
}

impl Mirrors {
    /// Mirrors drive `key` until the job is ready. A failure cancels every job.
    pub fn run(
        &mut self,
        key: &str,
        source: &Volume,
        target: &Volume,
        limit_kib: Option<u64>,
    ) -> Result<()> {
        let node = source.storage.node;
        let (prefix, unit) = if node.is_pve9() { ("mirror", "KiB") } else { ("drive", "KB") };
        let (job, bytes, start) =
            (format!("{prefix}-{key}"), source.existing_size()?, Instant::now());
        let limit = limit_kib.map(|limit| format!(" with bandwidth limit: {limit} {unit}/s"));
        say!("drive mirror is starting for drive-{key}{}", limit.unwrap_or_default());
        self.0.push(job.clone());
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

    fn say_each(&self, text: &str) {
        self.0.iter().for_each(|job| say!("{job}: {text}"));
    }

    pub fn synchronise(&self) {
        self.say_each("switching to actively synced mode");
        self.say_each("successfully switched to actively synced mode");
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn complete(&mut self) {
        for job in &self.0 {
            say!("{job}: Completing block job...\n{job}: Completed successfully.");
        }
        self.say_each("mirror-job finished");
        self.0.clear();
    }

    pub fn cancel(&mut self) {
        self.say_each("Cancelling block job");
        self.say_each("Done.");
        self.0.clear();
    }
}
