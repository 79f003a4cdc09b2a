//! VirtualBox's VDI, version 1.1.

use super::{Flaw, Header, SECTOR, View, le};

const VERSION: u64 = 0x0001_0001;
const DYNAMIC: u64 = 1;
const FIXED: u64 = 2;

pub struct Vdi {
    disk_bytes: u64,
    file_bytes: u64,
}

impl Header for Vdi {
    fn read(view: &View) -> Result<Self, Flaw> {
        let header = view.read(0, SECTOR)?;
        if le(&header, 68, 4) != VERSION {
            return Err(Flaw::Unsupported("a VDI of a version other than 1.1"));
        }
        let names_parent = header.iter().skip(424).take(32).any(|byte| *byte != 0);
        if names_parent || !matches!(le(&header, 76, 4), DYNAMIC | FIXED) {
            return Err(Flaw::Dependent("a parent disk"));
        }
        let (data_offset, block, allocated) =
            (le(&header, 344, 4), le(&header, 376, 4), le(&header, 388, 4));
        Ok(Self { disk_bytes: le(&header, 368, 8), file_bytes: data_offset + allocated * block })
    }

    fn disk_bytes(&self) -> u64 {
        self.disk_bytes
    }

    fn check_whole(&self, view: &View) -> Result<(), Flaw> {
        view.holds(0, self.file_bytes)
    }
}
