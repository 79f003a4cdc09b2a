//! Makes a file safe to name in `import-from=`.
//!
//! Proxmox imports by path every format that drover accepts, but misreads two cases: it lets an
//! extension such as `.raw` overrule the content, and takes a fixed VHD's footer for disk data.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use drover_proto::{ImageKey, pb};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{CONVERTING, ImageCache, fits_in_option, remove_if_present, unavailable};

const FORMATS: [&str; 6] = ["raw", "qcow2", "vmdk", "vpc", "vhdx", "vdi"];
const EXTENSIONS_READ_AS_FORMATS: [&str; 7] =
    ["raw", "cow", "qcow", "qcow2", "qed", "vmdk", "cloop"];
const VHD_FOOTER: u64 = 512;

impl ImageCache {
    /// Checks a fetched blob or a file on a storage, and gives a path that Proxmox reads correctly:
    /// its own, or that of a link or a converted copy in the cache. Never changes the file.
    pub async fn importable(&self, key: &ImageKey, path: &Path) -> Result<PathBuf, pb::Failure> {
        let unreadable = |error: io::Error| {
            let message = format!("cannot read {} on the node: {error}", path.display());
            unavailable(message, "check that the file is still there")
        };
        // Proxmox follows links before it looks at the extension.
        let path = &path.canonicalize().map_err(unreadable)?;
        let info = qemu_img(&["info".as_ref(), "--output=json".as_ref(), path.as_ref()]).await?;
        let info =
            info.and_then(|json| serde_json::from_slice(&json).map_err(|error| error.to_string()));
        let info: Value =
            info.map_err(|why| refused(path, &format!("cannot be opened as a disk image: {why}")))?;
        let format = standalone_format(&info).map_err(|why| refused(path, &why))?;
        // The coordinator has checked all of a blob, but only the two ends of a volume.
        if format != "raw" && self.dir.canonicalize().is_ok_and(|own| !path.starts_with(own)) {
            check_whole(path, format, path.metadata().map_err(unreadable)?.len()).await?;
        }

        let fixed_vhd =
            if format == "raw" { fixed_vhd_size(path).map_err(unreadable)? } else { None };
        let extension = path.extension().and_then(OsStr::to_str).unwrap_or_default();
        let misnamed = extension != format && EXTENSIONS_READ_AS_FORMATS.contains(&extension);
        let misread = misnamed || fixed_vhd.is_some();
        if !misread && fits_in_option(path) {
            return Ok(path.clone());
        }

        let _guard = self.writer_lock(key).lock_owned().await;
        let substitute = self.dir.join(format!("{key}-{}", version_of(path).map_err(unreadable)?));
        if substitute.exists() {
            return Ok(substitute);
        }
        if misread {
            let mut source =
                json!({ "driver": format, "file": { "filename": path.to_string_lossy() } });
            if let Some(size) = fixed_vhd {
                source["size"] = size.into();
            }
            self.convert(&source, info["actual-size"].as_u64().unwrap_or(0), &substitute).await?;
        } else {
            remove_if_present(&substitute)
                .and_then(|()| std::os::unix::fs::symlink(path, &substitute))
                .map_err(|error| self.unwritable(&error))?;
        }
        Ok(substitute)
    }

    async fn convert(&self, source: &Value, needed: u64, target: &Path) -> Result<(), pb::Failure> {
        let unwritable = |error| self.unwritable(&error);
        self.check_space(needed).map_err(unwritable)?;
        let suffix = format!(".{CONVERTING}");
        let partial =
            tempfile::Builder::new().suffix(&suffix).tempfile_in(&self.dir).map_err(unwritable)?;
        let source = format!("json:{source}");
        // With this cache mode qemu-img flushes the copy before it exits.
        let options = ["convert", "-t", "writeback", "-O", "qcow2", &source].map(OsStr::new);
        qemu_img(&[&options[..], &[partial.path().as_ref()]].concat()).await?.map_err(|why| {
            let hint = format!("check the file, and the space in {}", self.dir.display());
            unavailable(format!("cannot convert the image on the node: {why}"), &hint)
        })?;
        partial.persist(target).map(drop).map_err(|error| unwritable(error.error))
    }
}

/// Gives what `qemu-img` printed, or its stderr.
pub(super) async fn qemu_img(arguments: &[&OsStr]) -> Result<Result<Vec<u8>, String>, pb::Failure> {
    let mut command = tokio::process::Command::new("qemu-img");
    let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.map_err(|error| {
        let message = format!("cannot run qemu-img: {error}");
        pb::Failure::new(pb::Reason::AgentError, message, "check that it is on the agent's PATH")
    })?;
    let stderr = String::from_utf8_lossy(&output.stderr).trim().replace(char::is_control, " ");
    Ok(if output.status.success() { Ok(output.stdout) } else { Err(stderr) })
}

/// An import would fill in zeros for data that a file's tables place past its end.
async fn check_whole(path: &Path, format: &str, bytes: u64) -> Result<(), pb::Failure> {
    #[derive(serde::Deserialize)]
    struct Extent {
        data: bool,
        length: u64,
        offset: Option<u64>,
    }
    let options = ["map", "--output=json", "-f", format].map(OsStr::new);
    let map = qemu_img(&[&options[..], &[path.as_ref()]].concat()).await?;
    let map = map.and_then(|json| serde_json::from_slice(&json).map_err(|error| error.to_string()));
    let extents: Vec<Extent> = map.map_err(|why| refused(path, &format!("is damaged: {why}")))?;
    let stored = extents.iter().filter(|extent| extent.data);
    let needed = stored.filter_map(|it| Some(it.offset?.saturating_add(it.length))).max();
    let Some(needed) = needed.filter(|needed| *needed > bytes) else { return Ok(()) };
    let why = format!("is truncated: it has {bytes} bytes, but needs {needed}");
    Err(pb::Failure { hint: "fetch or copy the image again".into(), ..refused(path, &why) })
}

/// The format, unless the image could make the import read any other file of the node.
fn standalone_format(info: &Value) -> Result<&str, String> {
    let details = &info["format-specific"]["data"];
    let mut extents = details["extents"].as_array().into_iter().flatten();
    match info["format"].as_str().unwrap_or_default() {
        _ if !info["backing-filename"].is_null() => Err("depends on a backing file".into()),
        _ if !details["data-file"].is_null() => Err("depends on an external data file".into()),
        _ if extents.any(|extent| extent["filename"] != info["filename"]) => {
            Err("is a vmdk descriptor whose data is in other files".into())
        }
        _ if info["encrypted"] == true => Err("is an encrypted image".into()),
        _ if info["virtual-size"] == 0 => Err("is empty".into()),
        format if FORMATS.contains(&format) => Ok(format),
        format => Err(format!("is a {format} image, which drover does not import")),
    }
}

fn refused(path: &Path, why: &str) -> pb::Failure {
    let hint = "make one plain file of it: `qemu-img convert -O qcow2 IN OUT.qcow2`";
    pb::Failure::new(pb::Reason::InvalidConfiguration, format!("{} {why}", path.display()), hint)
}

fn fixed_vhd_size(path: &Path) -> io::Result<Option<u64>> {
    let file = File::open(path)?;
    let Some(data_bytes) = file.metadata()?.len().checked_sub(VHD_FOOTER) else { return Ok(None) };
    let mut footer = [0; 64];
    file.read_exact_at(&mut footer, data_bytes)?;
    let is_fixed = footer.starts_with(b"conectix") && footer.ends_with(&2_u32.to_be_bytes());
    Ok(is_fixed.then_some(data_bytes))
}

/// Changes when the file is replaced or rewritten.
fn version_of(path: &Path) -> io::Result<String> {
    let file = path.metadata()?;
    let state = format!("\0{} {} {}", file.len(), file.mtime(), file.mtime_nsec());
    let digest =
        Sha256::new().chain_update(path.as_os_str().as_bytes()).chain_update(state).finalize();
    Ok(format!("{:.16}", hex::encode(digest)))
}
