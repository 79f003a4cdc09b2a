//! Lets the crash sweep kill the agent on either side of each step.

use parking_lot::Mutex;

use crate::journal::Step;

/// Debug builds stop dead here when `DROVER_CRASH_AT` says `STEP:before` or `STEP:after`, for a test to kill.
/// `STEP:before#2` means the second time. Whatever it says, each point passed is logged.
pub fn crash_point(step: Step, side: &str) {
    static PASSED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let wanted = std::env::var("DROVER_CRASH_AT").ok().filter(|_| cfg!(debug_assertions));
    let Some(wanted) = wanted else { return };
    let (here, mut passed) = (format!("{step}:{side}"), PASSED.lock());
    tracing::info!("boundary {here}");
    passed.push(here.clone());
    let times = passed.iter().filter(|point| **point == here).count();
    if wanted == here || wanted == format!("{here}#{times}") {
        _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGSTOP);
    }
}
