//! A sandbox whose coordinator, agents and command are of different releases.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use crate::{Bed, Ran, binary};

/// `drover-sandbox` starts the programs that lie beside it, so a copy of it lies here with links to them.
const SANDBOX: &str = "programs/drover-sandbox";
const COORDINATOR: &str = "programs/drover";
const AGENT: &str = "programs/drover-agent";
const COMMAND: &str = "programs/command/drover";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// In the folder that `DROVER_TEST_OLD_BINARIES` names.
    Old,
    Today,
}

impl Release {
    pub fn binary(self, name: &str) -> PathBuf {
        if self == Self::Today {
            return binary(name);
        }
        let folder = std::env::var_os("DROVER_TEST_OLD_BINARIES")
            .expect("set DROVER_TEST_OLD_BINARIES to what `tests/e2e/releases/build 0.2.0` prints");
        let path = std::path::absolute(folder).unwrap().join(name);
        assert!(path.exists(), "{} is missing", path.display());
        path
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Mix {
    pub coordinator: Release,
    pub agent: Release,
    pub command: Release,
}

impl Mix {
    pub const OLD: Self = Self::all(Release::Old);
    pub const TODAY: Self = Self::all(Release::Today);

    const fn all(release: Release) -> Self {
        Self { coordinator: release, agent: release, command: release }
    }
}

impl Bed {
    /// As `up`. The simulated nodes are today's in every mix.
    pub fn mixed(mix: Mix, options: &[&str]) -> Self {
        let bed = Self::unmade();
        fs::create_dir_all(bed.path(COMMAND).parent().unwrap()).unwrap();
        // A copy written by this process could be held open by another test's child, and not run.
        Ran::of(Command::new("cp").arg(binary("drover-sandbox")).arg(bed.path(SANDBOX))).ok();
        bed.link(COORDINATOR, mix.coordinator, "drover");
        bed.link(AGENT, mix.agent, "drover-agent");
        bed.link(COMMAND, mix.command, "drover");
        bed.sandbox("up", options).ok();
        bed
    }

    /// Restarts the services of a `mixed` bed whose release changes. Guests run on.
    pub fn switch_to(&self, mix: Mix) {
        if self.link(AGENT, mix.agent, "drover-agent") {
            self.nodes().iter().for_each(|node| _ = self.sandbox("kill", &[node]).ok());
        }
        if self.link(COORDINATOR, mix.coordinator, "drover") {
            self.sandbox("kill", &["coordinator"]).ok();
        }
        self.link(COMMAND, mix.command, "drover");
        self.sandbox("up", &[]).ok();
    }

    /// Whether the link has changed.
    fn link(&self, link: &str, release: Release, name: &str) -> bool {
        let (link, target) = (self.path(link), release.binary(name));
        let changes = !fs::read_link(&link).is_ok_and(|old| old == target);
        _ = fs::remove_file(&link);
        symlink(target, link).unwrap();
        changes
    }

    pub(crate) fn sandbox_program(&self) -> PathBuf {
        self.program(SANDBOX, "drover-sandbox")
    }

    pub(crate) fn command_program(&self) -> PathBuf {
        self.program(COMMAND, "drover")
    }

    fn program(&self, own: &str, name: &str) -> PathBuf {
        Some(self.path(own)).filter(|path| path.exists()).unwrap_or_else(|| binary(name))
    }
}
