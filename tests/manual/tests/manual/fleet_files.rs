//! Every `yaml` block passes `drover validate`: as a fleet file, a part of one, or user data.

use std::fs;
use std::process::Command;

use anyhow::Result;
use drover_e2e::{Ran, binary};

use crate::page::Page;
use crate::{add_public_key, assert_none};

/// What a fragment may take for granted. The fragment is merged over this as a second file.
const BASE: &str = "
version: 1
fleet: manual
networks:
  lan: { bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.50-192.0.2.99 }
defaults: { template: debian, networks: [lan] }
groups:
  web: { count: 2 }
";
const WITH_USER_DATA: &str =
    "defaults: { cloud_init: { render: true, user_data: { file: shown.yaml } } }";

/// The files that `drover validate` needs for a block that is saved as `shown.yaml`.
fn files_for(block: &str) -> Option<&'static [&'static str]> {
    let has_line = |start: &str| block.lines().any(|line| line.starts_with(start));
    if block.contains("- alert:") {
        None // Prometheus's rules.
    } else if has_line("#cloud-config") {
        Some(&["base.yaml", "with-user-data.yaml"])
    } else if has_line("version:") {
        Some(&["shown.yaml"])
    } else {
        Some(&["base.yaml", "shown.yaml"])
    }
}

#[test]
fn every_fleet_file_and_fragment_is_valid() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let home = folder.path();
    add_public_key(home)?;
    fs::write(home.join("base.yaml"), BASE)?;
    fs::write(home.join("with-user-data.yaml"), WITH_USER_DATA)?;

    let (mut checked, mut problems) = (0, Vec::new());
    let blocks = Page::all()?.into_iter().flat_map(|page| page.blocks);
    for block in blocks.filter(|block| block.language == "yaml") {
        let Some(files) = files_for(&block.text) else { continue };
        fs::write(home.join("shown.yaml"), &block.text)?;
        let mut validate = Command::new(binary("drover"));
        validate.arg("validate").args(files).current_dir(home);
        let ran = Ran::of(validate.env("HOME", home).env("ADMIN_PASSWORD", "an example"));
        if ran.code != Some(0) {
            problems.push(format!("{}:\n{}", block.place, ran.stderr));
        }
        checked += 1;
    }
    assert_none(&problems);
    assert!(checked >= 15, "only {checked} blocks were found");
    Ok(())
}
