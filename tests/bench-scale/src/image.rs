//! A compressed image from a loopback URL to a VM's disk on a sandbox node, against its stages alone.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail, ensure};
use drover_proto::Size;

use crate::Options;
use crate::figures::Figure::{Memory, Ratio, Time};
use crate::figures::{Figures, timed};
use crate::programs::Sandbox;
use crate::stages::{self, BLOCK};

/// Fills a block with bytes that pack to about a third, as a root file system does: phrases
/// from a small stock, between runs of noise.
fn fill(block: &mut [u8], state: &mut u64) {
    let mut random = || {
        *state ^= *state << 13;
        *state ^= *state >> 7;
        *state ^= *state << 17;
        *state
    };
    for phrase in block.chunks_mut(32) {
        let dice = random();
        let stock = (dice % 4 != 0).then_some(dice >> 55);
        for (word, n) in phrase.chunks_mut(8).zip(1_u64..) {
            let known = stock.map(|it| (it * 4 + n).wrapping_mul(0x9E37_79B9_7F4A_7C15));
            word.copy_from_slice(&known.unwrap_or_else(&mut random).to_le_bytes());
        }
    }
}

/// Writes the image and its zstd form, and gives the offsets of its data: 3 of every 8 blocks.
fn make(size: Size, raw: &Path, packed: &Path) -> Result<Vec<u64>> {
    let (raw, mut packer) = (File::create(raw)?, zstd::Encoder::new(File::create(packed)?, 3)?);
    let (mut block, hole) = (vec![0; BLOCK], vec![0; BLOCK]);
    let (mut offsets, mut state) = (Vec::new(), 1);
    for index in 0..size.mib() {
        if index % 32 >= 12 {
            packer.write_all(&hole)?;
            continue;
        }
        fill(&mut block, &mut state);
        if index == 0 {
            // A partition table, by which a raw image is known: one Linux partition.
            block[..510].fill(0);
            block[450] = 0x83;
            block[510..512].copy_from_slice(&[0x55, 0xAA]);
        }
        let offset = Size::from_mib(index).0;
        raw.write_all_at(&block, offset)?;
        packer.write_all(&block)?;
        offsets.push(offset);
    }
    raw.set_len(Size::from_mib(size.mib()).0)?;
    raw.sync_all()?;
    packer.finish()?.sync_all()?;
    Ok(offsets)
}

const SPENT: [&str; 4] =
    ["  all cores in programs", "  in the kernel", "  idle", "  waiting for the disk"];

/// The machine's times so far, in the order of `SPENT`.
fn processor_times() -> Result<[Duration; 4]> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).map_while(|it| it.parse().ok()).collect();
    let [user, nice, kernel, idle, disk, ..] = ticks[..] else {
        bail!("/proc/stat lacks its times")
    };
    Ok([user + nice, kernel, idle, disk].map(|ticks| Duration::from_millis(ticks * 10)))
}

pub fn measure(options: &Options, dir: &Path, figures: &mut Figures) -> Result<()> {
    let [raw, packed, copy] = ["disk.raw", "disk.raw.zst", "copy.raw"].map(|name| dir.join(name));
    let offsets = make(options.image_size, &raw, &packed)?;
    figures.heading(&format!(
        "A {} raw image with {} of data, {} as zstd, from a loopback URL onto a node",
        options.image_size,
        Size::from_mib(offsets.len().try_into()?),
        Size(packed.metadata()?.len())
    ));
    let server = stages::serve(packed.clone())?;

    let (sum, hashing) = timed(|| stages::hash(&packed))?;
    let writing = |stage: &dyn Fn() -> Result<()>| -> Result<Duration> {
        let ((), took) = timed(stage)?;
        fs::remove_file(&copy)?;
        Ok(took)
    };
    let alone = [
        ("download alone", timed(|| stages::download(server))?.1),
        ("hash alone", hashing),
        ("unpack alone", timed(|| stages::unpack(&packed))?.1),
        ("transfer, write and sync alone", writing(&|| stages::transfer(&raw, &offsets, &copy))?),
        ("qemu-img import alone", writing(&|| stages::import(&raw, &copy))?),
    ];
    alone.iter().for_each(|(stage, took)| figures.note(stage, Time(*took)));
    let slowest = alone.iter().map(|(_, took)| *took).max().unwrap_or_default();

    let fleet = format!(
        "version: 1\nfleet: image\n\
         images:\n  big: {{ url: \"http://{server}/disk.raw.zst\", checksum: \"sha256:{sum}\" }}\n\
         groups:\n  vm: {{ image: big, storage: local-lvm, clone: linked, start: false }}\n"
    );
    for shares in [true, false] {
        figures.heading(if shares {
            "  with the coordinator on the node"
        } else {
            "  with the coordinator elsewhere, but on the same cores and disk"
        });
        let dir = tempfile::tempdir_in(dir)?;
        let sandbox =
            Sandbox::up(dir.path(), if shares { &["--coordinator-on", "pve1"] } else { &[] })?;
        apply(&sandbox, &fleet, slowest, figures)?;
    }
    Ok(())
}

fn apply(sandbox: &Sandbox, fleet: &str, slowest: Duration, figures: &mut Figures) -> Result<()> {
    let (began, before) = (SystemTime::now(), processor_times()?);
    let (made, total) = timed(|| sandbox.operator.apply(fleet, "Stopped"))?;
    ensure!(made == 1, "the VM was not made");
    let (after, onto_node) = (processor_times()?, sandbox.first_task()?.duration_since(began)?);
    figures.note("drover apply, until the image is on the node", Time(onto_node));
    figures.at_most(
        "  against the slowest stage",
        Ratio(onto_node.div_duration_f64(slowest)),
        Ratio(1.3),
    );
    figures.note("drover apply, up to a linked clone", Time(total));
    for (what, (after, before)) in SPENT.iter().zip(after.into_iter().zip(before)) {
        figures.note(what, Time(after.saturating_sub(before)));
    }
    let coordinator = sandbox.process("coordinator")?.peak_resident()?;
    let agent = sandbox.process("pve1")?.peak_resident()?;
    let both = Memory(Size(coordinator.0 + agent.0));
    figures.at_most("peak resident memory", both, Memory(Size::from_mib(100)));
    figures.note("  of the coordinator", Memory(coordinator));
    figures.note("  of the agent", Memory(agent));
    Ok(())
}
