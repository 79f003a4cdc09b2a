//! The process that stands where `qemu-img convert` does: in the worker's group, holding no lock,
//! and copying on when the worker is killed.
//!
//! It runs the real `qemu-img` on one slice of data at a time, so the rate can change mid-copy.
//! Progress goes to stdout in hundredths of a percent.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{image, rrd, task};
use crate::faults::{self, Health, Point};
use crate::node::{Node, Vmid};
use crate::units::{KIB, MIB};

pub const PROGRAM: &str = "usr/libexec/qemu-img";

const LARGEST_SLICE: u64 = 128 * MIB;
const SLICES_PER_SECOND: u64 = 5;
const SECTOR: u64 = 512;

#[derive(Serialize, Deserialize)]
pub struct Image {
    pub path: PathBuf,
    pub format: String,
    /// The node and storage it is on, whose faults affect the copy.
    pub storage: Option<(String, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub source: Image,
    pub target: Image,
    pub limit_kib: Option<u64>,
    pub verb: String,
    pub vmid: Option<Vmid>,
    pub pids: (u32, Option<u32>),
}

pub fn main(node: &Node, args: &[String]) -> Result<()> {
    let job: Job = serde_json::from_str(args.last().context("no job given")?)?;
    node.call.set((job.verb.clone().leak(), job.vmid));
    task::inherit_pids(job.pids);
    say!("0");
    job.check_storages(node, 0)?;
    let held = job.source.path.metadata()?.blocks().saturating_mul(SECTOR);
    if job.rate(node).is_some() || held > LARGEST_SLICE || faults::is_trapped(node, Point::Copying)
    {
        job.copy_in_slices(node)?;
    } else if held > 0 || job.source.format != "raw" {
        job.convert(None)?;
    }
    say!("10000");
    rrd::request_refresh(node);
    Ok(())
}

impl Job {
    fn rate(&self, node: &Node) -> Option<u64> {
        let limit = self.limit_kib.map(|limit| limit.saturating_mul(KIB));
        faults::copy_rate(node).into_iter().chain(limit).min()
    }

    fn copy_in_slices(&self, node: &Node) -> Result<()> {
        let mut extents = self.data_extents()?;
        let total: u64 = extents.iter().map(|extent| extent.end - extent.start).sum();
        let (mut copied, mut reported) = (0, 0);
        loop {
            node.wait_for(None, || self.rate(node) != Some(0))?;
            self.check_storages(node, copied)?;
            let started = Instant::now();
            let wanted = self.rate(node).map_or(LARGEST_SLICE, |rate| rate / SLICES_PER_SECOND);
            let wanted = wanted.min(LARGEST_SLICE).min(total / 2).max(1).next_multiple_of(SECTOR);
            let (span, bytes) = take_slice(&mut extents, wanted);
            if bytes > 0 {
                self.convert(Some(span))?;
            }
            node.wait_for(None, || match self.rate(node) {
                Some(0) => false,
                Some(rate) => {
                    started.elapsed() >= Duration::from_secs_f64(bytes as f64 / rate as f64)
                }
                None => true,
            })?;
            let is_first = copied == 0;
            copied += bytes;
            let progress = u128::from(copied) * 10_000 / u128::from(total.max(1));
            if progress >= reported + 100 && !extents.is_empty() {
                say!("{progress}");
                reported = progress;
            }
            if is_first {
                faults::reach(node, Point::Copying)?;
            }
            if extents.is_empty() {
                return Ok(());
            }
        }
    }

    fn check_storages(&self, node: &Node, offset: u64) -> Result<()> {
        for (image, action) in [(&self.source, "reading"), (&self.target, "writing")] {
            let Some((holder, storage)) = &image.storage else { continue };
            let holder = Node::find(&node.sandbox, holder)?;
            let reason = match faults::health_when_responsive(&holder, storage)? {
                _ if !node.reaches(&holder) => "Input/output error",
                Health::Offline => "Input/output error",
                Health::Full if action == "writing" => "No space left on device",
                _ => continue,
            };
            bail!("qemu-img: error while {action} at byte {offset}: {reason}");
        }
        Ok(())
    }

    fn data_extents(&self) -> Result<VecDeque<Range<u64>>> {
        #[derive(Deserialize)]
        struct Extent {
            start: u64,
            length: u64,
            data: bool,
            zero: bool,
        }
        let mut map = image::qemu_img("map");
        map.args(["-U", "--output=json", "-f", &self.source.format]).arg(&self.source.path);
        let extents: Vec<Extent> = serde_json::from_slice(&image::run(&mut map)?)?;
        let data = extents.iter().filter(|extent| extent.data && !extent.zero);
        Ok(data
            .map(|extent| extent.start..(extent.start + extent.length).next_multiple_of(SECTOR))
            .collect())
    }

    /// Copies a span of the disk, or all of it.
    fn convert(&self, span: Option<Range<u64>>) -> Result<()> {
        let open = |image: &Image| {
            let whole = json!({ "driver": image.format, "file": { "driver": "file", "filename": image.path } });
            let view = match &span {
                Some(span) => {
                    json!({ "driver": "raw", "offset": span.start, "size": span.end - span.start, "file": whole })
                }
                None => whole,
            };
            OsString::from(format!("json:{view}"))
        };
        let driver =
            |image: &Image| if span.is_some() { "raw".to_owned() } else { image.format.clone() };
        let mut convert = image::qemu_img("convert");
        convert.args([
            "-U",
            "-n",
            "--target-is-zero",
            "-f",
            &driver(&self.source),
            "-O",
            &driver(&self.target),
        ]);
        image::run(convert.arg(open(&self.source)).arg(open(&self.target))).map(drop)
    }
}

/// Takes up to `wanted` bytes of data off the front; returns the span they lie in and their count.
fn take_slice(extents: &mut VecDeque<Range<u64>>, wanted: u64) -> (Range<u64>, u64) {
    let start = extents.front().map_or(0, |extent| extent.start);
    let (mut end, mut taken) = (start, 0);
    while taken < wanted
        && let Some(extent) = extents.front_mut()
    {
        let bytes = (extent.end - extent.start).min(wanted - taken);
        extent.start += bytes;
        (end, taken) = (extent.start, taken + bytes);
        if extent.is_empty() {
            extents.pop_front();
        }
    }
    (start..end, taken)
}
