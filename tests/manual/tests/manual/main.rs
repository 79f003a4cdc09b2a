//! The manual's links, fleet files and commands work as they are printed.
#![cfg(test)]

mod command_lines;
mod fleet_files;
mod links;
mod page;
mod walkthroughs;

use std::fs;
use std::path::Path;

/// Gives `home` the public key that the manual's examples name.
fn add_public_key(home: &Path) -> std::io::Result<()> {
    const KEY: &str =
        "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB test\n";
    fs::create_dir(home.join(".ssh"))?;
    fs::write(home.join(".ssh/id_ed25519.pub"), KEY)
}

/// Lists every problem at once, so that one run is enough to fix them all.
#[track_caller]
fn assert_none(problems: &[String]) {
    assert!(problems.is_empty(), "\n{}\n", problems.join("\n"));
}
