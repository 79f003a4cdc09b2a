//! Turns a VM's disk into one file that stands alone.

use std::ffi::OsStr;
use std::time::Duration;

use drover_proto::pb;
use tempfile::NamedTempFile;

use super::import::qemu_img;
use super::{CONVERTING, ImageCache, unavailable};

/// Few disks fill the cache's margin in this time.
const SPACE_CHECK: Duration = Duration::from_millis(100);

impl ImageCache {
    /// A qcow2 of the disk and all that it is linked to, which is removed when dropped. The inner error
    /// may pass. `format` is never probed, since a guest could have written another's header to a raw disk.
    pub(crate) async fn flatten(
        &self,
        source: &str,
        format: &str,
    ) -> Result<Result<NamedTempFile, pb::Failure>, pb::Failure> {
        let unwritable = |error| self.unwritable(&error);
        let suffix = format!(".{CONVERTING}");
        let copy =
            tempfile::Builder::new().suffix(&suffix).tempfile_in(&self.dir).map_err(unwritable)?;
        let options = ["convert", "-f", format, "-O", "qcow2", source].map(OsStr::new);
        let arguments = [&options[..], &[copy.path().as_ref()]].concat();
        // A block device does not tell beforehand how much of it is data.
        let space_runs_out = async {
            loop {
                if let Err(error) = self.check_space(0) {
                    return unwritable(error);
                }
                tokio::time::sleep(SPACE_CHECK).await;
            }
        };
        let converted = tokio::select! {
            converted = qemu_img(&arguments) => converted?,
            failure = space_runs_out => return Err(failure),
        };
        let failed = |why| unavailable(format!("cannot copy {source}: {why}"), "check its storage");
        Ok(converted.map(|_| copy).map_err(failed))
    }
}
