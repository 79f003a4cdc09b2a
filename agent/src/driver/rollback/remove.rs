//! Removes a guest that was never finished.

use super::leftovers::{self, undo};
use crate::driver::executor::{Executor, command, erase_gate};
use crate::driver::{OpenStep, Result, Step};
use crate::pve::{Call, Config};

pub enum Removal {
    Done,
    /// Its protection had to be lifted first. That changed its config, so the rollback begins again.
    Unprotected,
}

/// Its leftover volumes go first, while its config still holds the VMID.
pub async fn guest(exec: &mut Executor, open: &OpenStep, config: &Config) -> Result<Removal> {
    let vmid = open.vmid;
    exec.ensure_unchanged(vmid, config)?;
    exec.show("rolling back what was half made");
    exec.guest.entry.open.iter_mut().for_each(|open| open.scrapping = true);
    // A clone inherits its template's protection, which would block its own rollback.
    if config.flag("protection") {
        let unprotect = Call::set(vmid, &config.digest).option("protection", 0);
        undo(exec, &unprotect.option("skiplock", 1)).await?;
        return Ok(Removal::Unprotected);
    }
    leftovers::free_all(exec, open, config).await?;
    erase_gate::check_scrapping(exec, open, config).await?;
    exec.ensure_unchanged(vmid, config)?;
    let destroy = Call::destroy(vmid)
        .maybe("skiplock", config.lock().map(|_| "1"))
        .maybe("purge", (open.step == Step::Destroy).then_some("1"));
    let destroy = erase_gate::approve_undo(exec, &destroy)?;
    // `destroy` only warns of a disk that it cannot free.
    let mut open = OpenStep { scrapping: true, ..open.clone() };
    open.footprint.erases.extend(config.volumes_of(vmid));
    exec.guest.entry.open = Some(open.clone());
    command::run_undo(exec, &destroy).await?;
    finish(exec, &open).await.map(|()| Removal::Done)
}

/// What is left to do once the config is gone.
pub async fn finish(exec: &mut Executor, open: &OpenStep) -> Result {
    if open.step != Step::Destroy {
        exec.guest.forget_machine();
        exec.guest.entry.may_build = true;
    }
    leftovers::free_unclaimed(exec, open).await
}
