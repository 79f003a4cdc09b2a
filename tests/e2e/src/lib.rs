//! A sandbox per test, driven through the real binaries as a user would drive it.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod bed;
mod crash;
mod mix;
mod node;
mod picture;
mod postgres;
mod run;
mod site;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use bed::Bed;
pub use mix::{Mix, Release};
pub use node::Guest;
pub use picture::Picture;
pub use postgres::{Database, free_port};
pub use run::{Ran, Vm};
pub use site::{KEPT_DATA, Site};

/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// One of the workspace's binaries, which `packaging/test` builds first.
/// `DROVER_TEST_BINARIES` names another folder, to run the tests against another release.
pub fn binary(name: &str) -> PathBuf {
    let built = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let folder = std::env::var_os("DROVER_TEST_BINARIES").map_or_else(built, PathBuf::from);
    let path = std::path::absolute(folder.join(name)).unwrap();
    assert!(path.exists(), "{} is missing; run `cargo build --workspace` first", path.display());
    path
}

/// For a test that plays an agent of this release.
pub fn hello() -> drover_proto::pb::Hello {
    drover_proto::pb::Hello { version: env!("CARGO_PKG_VERSION").into(), ..Default::default() }
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().to_owned()
}

/// A file of the reference material that may lie beside the repository.
pub fn shared(path: &str) -> PathBuf {
    repository().join("../shared").join(path)
}

/// Looks until `look` finds something.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "never saw {what}");
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(250)),
        );
    }
}
