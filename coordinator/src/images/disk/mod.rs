//! Reads disk images' headers and tables: how large the disk is, whether it stands alone, and
//! whether the file holds all that its tables point at.

mod header;
mod qcow2;
mod raw;
mod vdi;
mod vhd;
mod vhdx;
mod view;
mod vmdk;

use drover_proto::Size;

use super::error::ImageError;
use header::{SECTOR, be, checked_size, le, used_of_block};
pub use raw::is_partitioned;
pub use view::View;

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

/// Checks as much as `view` shows, and gives the disk's size if that is among it. Refuses an image
/// that is encrypted or needs another file.
pub fn inspect(format: Format, view: &View) -> Result<Option<Size>, ImageError> {
    let bytes = match format {
        Format::Raw => raw::inspect(view),
        Format::Qcow2 => qcow2::inspect(view),
        Format::Vmdk => vmdk::inspect(view),
        Format::Vhd => vhd::inspect(view),
        Format::Vhdx => vhdx::inspect(view),
        Format::Vdi => vdi::inspect(view),
    };
    match bytes {
        Err(ImageError::Unread) => Ok(None),
        bytes => Ok(Some(Size(bytes?))),
    }
}
