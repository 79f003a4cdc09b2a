//! `install`: puts this program into a folder of plugins.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// No public host can have this name, so a missing provider is never fetched from a stranger.
const SOURCE: &str = "drover.internal/drover/drover";
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(dir: Option<PathBuf>) -> Result<()> {
    let dir = dir.or_else(|| Some(std::env::home_dir()?.join(".terraform.d/plugins")));
    let dir = dir.context("there is no home folder; name a folder with --dir")?;
    let folder = dir.join(SOURCE).join(VERSION).join(platform());
    let path = folder.join(env!("CARGO_PKG_NAME"));
    // By a rename, as the old copy may be running, or be this very program.
    let copy = || -> Result<()> {
        fs::create_dir_all(&folder)?;
        let partial = tempfile::NamedTempFile::new_in(&folder)?.into_temp_path();
        fs::copy(std::env::current_exe()?, &partial)?;
        Ok(partial.persist(&path)?)
    };
    copy().with_context(|| {
        format!("cannot write {}; name another folder with --dir", path.display())
    })?;
    Ok(writeln!(
        std::io::stdout(),
        "Installed {}. Add this to your configuration, and run `init`:\n\n\
         terraform {{\n  required_providers {{\n    drover = {{ source = \"{SOURCE}\" }}\n  }}\n}}",
        path.display()
    )?)
}

/// In Go's names, such as `linux_amd64`.
fn platform() -> String {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        same => same,
    };
    format!("{}_{architecture}", std::env::consts::OS)
}
