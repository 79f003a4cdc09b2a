//! VirtualBox's VDI, version 1.1.

use super::{ImageError, SECTOR, View, checked_size, le};

const VERSION: u64 = 0x0001_0001;
const DYNAMIC: u64 = 1;
const FIXED: u64 = 2;

pub fn inspect(view: &View) -> Result<u64, ImageError> {
    let header = view.read(0, SECTOR)?;
    if le(&header, 68, 4) != VERSION {
        return Err(ImageError::Unsupported("a VDI of a version other than 1.1"));
    }
    let names_parent = header.iter().skip(424).take(32).any(|byte| *byte != 0);
    if names_parent || !matches!(le(&header, 76, 4), DYNAMIC | FIXED) {
        return Err(ImageError::Dependent("a parent disk"));
    }
    let (data_offset, block, allocated) =
        (le(&header, 344, 4), le(&header, 376, 4), le(&header, 388, 4));
    checked_size(le(&header, 368, 8), || view.require(0, data_offset + allocated * block))
}
