//! Reads disk images' headers and tables: how large the disk is, whether it stands alone, and
//! whether the file holds all that its tables point at.

mod qcow2;
mod raw;
mod vdi;
mod vhd;
mod vhdx;
mod view;
mod vmdk;

use drover_proto::Size;

use super::flaw::Flaw;
pub use raw::is_partitioned;
pub use view::View;

const SECTOR: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Also a fixed VHD, which is raw data and a footer.
    Raw,
    Qcow2,
    Vmdk,
    Vhd,
    Vhdx,
    Vdi,
}

/// Checks as much as `view` shows, and gives the disk's size if that is among it.
pub fn inspect(format: Format, view: &View) -> Result<Option<Size>, Flaw> {
    match format {
        Format::Raw => run::<raw::Raw>(view),
        Format::Qcow2 => run::<qcow2::Qcow2>(view),
        Format::Vmdk => run::<vmdk::Vmdk>(view),
        Format::Vhd => run::<vhd::Vhd>(view),
        Format::Vhdx => run::<vhdx::Vhdx>(view),
        Format::Vdi => run::<vdi::Vdi>(view),
    }
}

trait Header: Sized {
    /// Refuses an image that is encrypted or needs another file.
    fn read(view: &View) -> Result<Self, Flaw>;
    fn disk_bytes(&self) -> u64;
    fn check_whole(&self, view: &View) -> Result<(), Flaw>;
}

fn run<H: Header>(view: &View) -> Result<Option<Size>, Flaw> {
    let header = match H::read(view) {
        Err(Flaw::Unseen) => return Ok(None),
        header => header?,
    };
    let bytes = header.disk_bytes();
    if bytes == 0 || bytes > 1 << 62 {
        return Err(Flaw::damaged(format!("its header gives a disk of {bytes} bytes")));
    }
    match header.check_whole(view) {
        Ok(()) | Err(Flaw::Unseen) => Ok(Some(Size(bytes.next_multiple_of(SECTOR)))),
        Err(flaw) => Err(flaw),
    }
}

/// The big-endian number of `width` bytes at `at`; zero past the end.
fn be(bytes: &[u8], at: usize, width: usize) -> u64 {
    let field = bytes.get(at..at + width).unwrap_or_default();
    field.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// The little-endian number of `width` bytes at `at`; zero past the end.
fn le(bytes: &[u8], at: usize, width: usize) -> u64 {
    let field = bytes.get(at..at + width).unwrap_or_default();
    field.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// How much of block number `index` lies within a disk. Writers may leave the rest out.
fn used_of_block(index: u64, block_bytes: u64, disk_bytes: u64) -> u64 {
    disk_bytes.saturating_sub(index.saturating_mul(block_bytes)).min(block_bytes)
}
