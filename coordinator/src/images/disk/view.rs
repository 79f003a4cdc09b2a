//! A whole file, or only its two ends.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::images::error::ImageError;

const MAX_READ: u64 = 1 << 20;

pub struct View<'a> {
    content: Content<'a>,
    length: Option<u64>,
    /// How much more may be read. Tables that point at each other could otherwise be walked for hours.
    allowance: Cell<u64>,
}

enum Content<'a> {
    File(&'a File),
    Ends { head: &'a [u8], tail: &'a [u8] },
}

impl<'a> View<'a> {
    pub fn of_file(file: &'a File, length: u64) -> Self {
        let allowance = Cell::new(length.saturating_add(4 * MAX_READ));
        Self { content: Content::File(file), length: Some(length), allowance }
    }

    pub fn of_ends(head: &'a [u8], tail: &'a [u8], length: Option<u64>) -> Self {
        let allowance = Cell::new((head.len() + tail.len()) as u64 + 4 * MAX_READ);
        Self { content: Content::Ends { head, tail }, length, allowance }
    }

    pub(super) fn length(&self) -> Result<u64, ImageError> {
        self.length.ok_or(ImageError::Unread)
    }

    /// Fails if the file is known to end before these bytes do.
    pub(super) fn require(&self, offset: u64, bytes: u64) -> Result<(), ImageError> {
        let end = offset.saturating_add(bytes);
        match self.length {
            Some(length) if bytes > 0 && end > length => Err(ImageError::Truncated(format!(
                "it has {length} bytes, but needs at least {end}"
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn read(&self, offset: u64, bytes: u64) -> Result<Vec<u8>, ImageError> {
        self.require(offset, bytes)?;
        let size = usize::try_from(bytes).ok().filter(|_| bytes <= MAX_READ);
        let size =
            size.ok_or_else(|| ImageError::damaged(format!("it has a header of {bytes} bytes")))?;
        let left = self.allowance.get().checked_sub(bytes);
        self.allowance.set(left.ok_or_else(|| ImageError::damaged("its tables overlap"))?);
        match self.content {
            Content::File(file) => {
                let mut buffer = vec![0; size];
                file.read_exact_at(&mut buffer, offset)?;
                Ok(buffer)
            }
            Content::Ends { head, tail } => {
                let within = |part: &'a [u8], start: u64| {
                    part.get(usize::try_from(offset.checked_sub(start)?).ok()?..)?.get(..size)
                };
                within(head, 0)
                    .or_else(|| within(tail, self.length?.checked_sub(tail.len() as u64)?))
                    .map(<[u8]>::to_vec)
                    .ok_or(ImageError::Unread)
            }
        }
    }

    pub(super) fn last(&self, bytes: u64) -> Result<Vec<u8>, ImageError> {
        self.read(self.length()?.saturating_sub(bytes), bytes)
    }

    /// Visits, with its index, each entry of a table that is not all zero.
    pub(super) fn table(
        &self,
        offset: u64,
        entries: u64,
        width: usize,
        mut visit: impl FnMut(u64, &[u8]) -> Result<(), ImageError>,
    ) -> Result<(), ImageError> {
        const BATCH: u16 = 4096;
        self.require(offset, entries.saturating_mul(width as u64))?;
        for first in (0..entries).step_by(BATCH.into()) {
            let start = offset.saturating_add(first.saturating_mul(width as u64));
            let batch = self.read(start, (entries - first).min(BATCH.into()) * width as u64)?;
            for (index, entry) in (first..).zip(batch.chunks(width)) {
                if entry.iter().any(|byte| *byte != 0) {
                    visit(index, entry)?;
                }
            }
        }
        Ok(())
    }
}
