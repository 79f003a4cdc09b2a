//! One line per check, and whether to go on.

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// From here on a signal ends the checks early instead of the process, so cleaning up still happens.
pub fn catch_signals() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let (mut interrupt, mut terminate, mut hangup) = {
        let _inside = runtime.enter();
        let catch = |kind| signal(kind).context("cannot catch signals");
        (
            catch(SignalKind::interrupt())?,
            catch(SignalKind::terminate())?,
            catch(SignalKind::hangup())?,
        )
    };
    std::thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = hangup.recv() => {}
            }
        });
        INTERRUPTED.store(true, Ordering::Relaxed);
        say("Interrupted; cleaning up.");
    });
    Ok(())
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// A closed stdout must not stop the cleaning up.
pub fn say(line: &str) {
    let line = line.replace(char::is_control, " ");
    let _ = writeln!(std::io::stdout(), "{line}");
}

#[derive(Default)]
pub struct Tally {
    passed: usize,
    failed: usize,
    parts: Vec<Part>,
}

/// The checks of one subject, in words that name nothing of the cluster.
struct Part {
    subject: &'static str,
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Tally {
    /// The checks that follow are of this subject.
    pub fn begin(&mut self, subject: &'static str) {
        self.parts.push(Part { subject, passed: 0, failed: 0, skipped: 0 });
    }

    pub fn skip(&mut self, what: &str, why: &str) {
        self.parts.last_mut().into_iter().for_each(|part| part.skipped += 1);
        say(&format!("skip  {what}: {why}"));
    }

    /// One line per subject.
    pub fn results(&self) -> impl Iterator<Item = String> {
        self.parts.iter().map(|Part { subject, passed, failed, skipped }| {
            format!("{subject:<16} {passed:>3} ok {failed:>3} not ok {skipped:>3} skipped")
        })
    }

    pub fn check<T>(&mut self, claim: &str, result: Result<T>) -> Option<T> {
        if let Some(part) = self.parts.last_mut() {
            *(if result.is_ok() { &mut part.passed } else { &mut part.failed }) += 1;
        }
        match &result {
            Ok(_) => {
                self.passed += 1;
                say(&format!("ok    {claim}"));
            }
            Err(error) => {
                self.failed += 1;
                say(&format!("FAIL  {claim}: {error:#}"));
            }
        }
        result.ok()
    }

    pub fn close(mut self) -> ExitCode {
        if interrupted() {
            self.check::<()>("the run is complete", Err(anyhow::anyhow!("it was interrupted")));
        }
        say(&format!("{} passed, {} failed", self.passed, self.failed));
        ExitCode::from(u8::from(self.failed > 0))
    }
}
