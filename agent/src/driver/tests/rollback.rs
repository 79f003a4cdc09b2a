//! How a command's end is read, and what its rollback may do.

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use super::*;
use crate::driver::executor::result::Observed;
use crate::driver::executor::{CommandResult, erase_gate};
use crate::driver::rollback::plan::{self, Rollback, TaskLog};
use crate::journal::{CallRecord, Footprint, OpenStep, Target};
use crate::pve::call::Call;
use crate::pve::task::Upid;

/// When our command began.
const BEGAN_MS: i64 = 100_000;
const KILLED: i32 = 9;

fn open(step: Step) -> OpenStep {
    let volumes_before = vec!["s:vm-100-disk-0".into()];
    let footprint =
        Footprint { storages: vec!["s".into()], volumes_before, ..Footprint::default() };
    OpenStep::new(
        step,
        Vmid::MIN,
        footprint,
        CallRecord { since_ms: BEGAN_MS, ..Default::default() },
    )
}

/// `status` is as `wait` gives it.
fn result(status: i32, stderr: &str, log: &str) -> CommandResult {
    let mut seen = Observed::default();
    (seen.record.command, seen.record.expects) =
        ("qm x".into(), Some(("resize".into(), Vmid::MIN)));
    seen.log.feed(log.as_bytes());
    seen.ended = Some(Some(ExitStatus::from_raw(status)));
    CommandResult::new(seen, stderr, Duration::ZERO)
}

fn killed() -> CommandResult {
    result(KILLED, "", "")
}

/// It began a second after our command.
fn task(kind: &str, id: u32) -> Upid {
    format!("UPID:a:1:1:{:X}:{kind}:{id}:root@pam:", BEGAN_MS / 1000 + 1).parse().unwrap()
}

#[test]
fn the_task_s_log_outranks_the_exit_status() {
    let outcome = |result: CommandResult| {
        (result.orderly, describe(result.into_result().map(|()| Need::Done)))
    };
    assert_eq!(outcome(result(KILLED, "", "TASK OK\n")), (true, "done".into()));
    assert_eq!(outcome(result(0, "", "TASK ERROR: odd\n")), (true, "TaskFailed: qm x: odd".into()));
    assert_eq!(
        outcome(result(0, "odd\nqm x <vmid>\n", "")),
        (true, "TaskFailed: qm x: odd".into())
    );
    assert_eq!(outcome(result(0, "trying to acquire lock...\n OK\n", "")), (true, "done".into()));
    assert_eq!(
        outcome(killed()),
        (false, "retry TaskFailed: `qm x` was killed by signal 9".into())
    );
    assert!(!result(1 << 8, "can't lock file '/var/log/pve/tasks/.active.lock'", "").orderly);
}

#[test]
fn a_success_is_rolled_back_only_where_it_may_leave_disks() {
    let left = |step, log| plan::may_have_left_something(&open(step), &result(0, "", log));
    assert!(!left(Step::Destroy, "TASK OK\n") && left(Step::Migrate, "TASK OK\n"));
    assert!(left(Step::Destroy, "Could not remove disk 'x'\nTASK WARNINGS: 1\n"));
    assert!(left(Step::Clone, "TASK ERROR: odd\n"));
}

#[test]
fn nothing_is_ours_after_a_collision_or_if_the_command_never_started() {
    let ours = |result, started| {
        plan::may_be_ours(&Case::new().guest, &open(Step::Clone), &result, started)
    };
    assert!(ours(killed(), true) && !ours(killed(), false));
    assert!(!ours(result(1 << 8, "VM 100 already exists on node 'b'", ""), true));
    assert!(!ours(
        result(1 << 8, "can't lock file '/var/lock/qemu-server/lock-100.conf'", ""),
        true
    ));
}

#[test]
fn each_interrupted_step_gets_its_rollback() {
    use Rollback::*;
    let ours = |text| Presence::Ours(config(text));
    let mut guest = Case::new().guest;
    guest.order.spec.node = "b".into();
    let choose = |guest: &Guest, open: &OpenStep, presence: &Presence| {
        plan::choose(guest, open, &killed(), presence, &storage::parse(STORAGES))
    };
    for (step, presence, rollback) in [
        (Step::Clone, ours("lock: clone"), RemoveGuest),
        (Step::Import, ours("lock: create"), RemoveGuest),
        (Step::Clone, ours(VM), Nothing),
        (Step::Clone, ours("lock: backup"), Nothing),
        (Step::Start, ours("lock: clone"), Nothing),
        (Step::Clone, Presence::Foreign(String::new()), RemoveStubIfOurs),
        (Step::Clone, Presence::MarkerLost, Nothing),
        (Step::Clone, Presence::Absent, FreeUnclaimed),
        (Step::Destroy, Presence::Absent, FreeUnclaimed),
        (Step::Destroy, Presence::NoQuorum, Nothing),
        (Step::Destroy, ours(VM), Nothing),
        (Step::Configure, Presence::Absent, Nothing),
        (Step::Configure, ours(VM), RevertSettings),
        (Step::DeleteSnapshots, ours(VM), UnlockSnapshots),
        (Step::Move, ours(VM), FinishDiskMove),
        (Step::Template, ours("template: 1\nscsi0: s:vm-100-disk-0"), RemoveGuest),
        (Step::Template, ours("template: 1\nscsi0: s:base-100-disk-0"), Nothing),
        (Step::Template, ours(VM), Nothing),
        (Step::Migrate, ours("lock: migrate"), AbortMigration { remove_guest: false }),
        (Step::Migrate, Presence::Moved("b".parse().unwrap()), FreeOriginals),
    ] {
        assert_eq!(choose(&guest, &open(step), &presence), rollback, "{step} {presence:?}");
    }
    let removing = OpenStep { scrapping: true, ..open(Step::Clone) };
    assert_eq!(choose(&guest, &removing, &ours(VM)), RemoveGuest);
    assert_eq!(choose(&guest, &removing, &Presence::Absent), FinishRemoval);
    let (migration, locked) = (open(Step::Migrate), ours("lock: migrate"));
    guest.order.spec.template = true;
    assert_eq!(choose(&guest, &migration, &locked), AbortMigration { remove_guest: true });
    guest.order.spec.node = "a".into();
    assert_eq!(choose(&guest, &migration, &locked), FinishArrival);
    let refused = result(1 << 8, "odd", "");
    assert_eq!(plan::choose(&guest, &open(Step::Clone), &refused, &Presence::Absent, &[]), Nothing);
}

#[test]
fn a_stub_is_ours_only_if_our_command_was_alive_to_write_it() {
    let wrote = |step, lock: &str, task, after_ms: i64, log: &str| {
        let (stub, result) = (config(&format!("lock: {lock}")), CommandResult { task, ..killed() });
        let log = TaskLog { text: log.into(), modified_ms: BEGAN_MS + 3000 };
        plan::could_have_written(&open(step), &result, &stub, BEGAN_MS + after_ms, &log)
    };
    let silent = |after_ms| wrote(Step::Clone, "clone", None, after_ms, "");
    assert_eq!([-1001, -1000, 15_000, 15_001].map(silent), [false, true, true, false]);
    let create =
        |after_ms| wrote(Step::Import, "create", Some(task("qmcreate", 100)), after_ms, "");
    assert_eq!([2000, 2001].map(create), [true, false]);
    let late = |log| wrote(Step::Clone, "clone", Some(task("qmclone", 900)), 9000, log);
    assert_eq!(["creating a clone of VM 900", "create linked clone"].map(late), [true, false]);
    assert!(
        !wrote(Step::Clone, "create", None, 0, "") && !wrote(Step::Clone, "destroyed", None, 0, "")
    );
    assert!(wrote(Step::Destroy, "destroyed", None, 999_000, ""));
}

#[test]
fn a_task_that_may_have_taken_the_vmid_is_a_rival() {
    let rival = |kind, id, log: Result<&str, ErrorKind>| {
        plan::creates_vmid(&task(kind, id), Vmid::MIN, || Ok(log?.to_owned()))
    };
    assert!(
        rival("qmrestore", 100, Ok(""))
            && !rival("qmcreate", 101, Ok(""))
            && !rival("qmstart", 100, Ok(""))
    );
    assert!(
        rival("qmclone", 900, Ok("vm-100-disk-0")) && rival("qmclone", 900, Ok("with ID 100\n"))
    );
    assert!(!rival("qmclone", 900, Ok("with ID 1000\nvm-1000-disk-0")));
    assert!(
        rival("qmclone", 900, Err(ErrorKind::TimedOut))
            && !rival("qmclone", 900, Err(ErrorKind::NotFound))
    );
}

#[test]
fn a_rollback_erases_only_what_its_step_made_or_was_approved_to_erase() {
    let (mut guest, mut open) = (Case::new().guest, open(Step::Clone));
    open.footprint.erases = vec!["thick:vm-100-disk-5".into()];
    open.footprint.target =
        Some(Target { node: "b".into(), storages: vec!["s".into()], ..Default::default() });
    let passes = |guest: &Guest, open: &OpenStep, call: Call| {
        erase_gate::check_undo(guest, open, call.effects(Vmid::MIN, &config(VM), false).unwrap())
            .is_ok()
    };
    for (volume, passed) in [
        ("s:vm-100-disk-1", true),
        ("thick:vm-100-disk-5", true),
        ("s:vm-100-disk-0", false),
        ("s:vm-100-mine", false),
        ("s:vm-101-disk-1", false),
        ("thick:vm-100-disk-1", false),
    ] {
        assert_eq!(passes(&guest, &open, Call::free(volume)), passed, "{volume}");
    }
    let on = |node| passes(&guest, &open, Call::free_on(node, "s", "s:vm-100-disk-1"));
    assert_eq!(["b", "c"].map(on), [true, false]);

    open.scrapping = true;
    assert!(!passes(&guest, &open, Call::destroy(Vmid::MIN)));
    guest.order.spec.template = true;
    assert!(passes(&guest, &open, Call::destroy(Vmid::MIN)));
}

#[test]
fn a_failed_set_has_only_its_own_keys_reverted_and_only_its_empty_disks_erased() {
    let mut open = open(Step::Configure);
    open.footprint.keys = ["cores", "scsi1", "scsi2"].map(String::from).into();
    let pending = "[PENDING]\nmemory: 64\nscsi1: s:vm-100-disk-0\nscsi2: s:vm-100-disk-1\nscsi3: s:vm-100-disk-2\n";
    assert!(plan::pending_to_revert(&open, &config(&format!("lock: backup\n{pending}"))).is_none());
    assert!(plan::pending_to_revert(&open, &config("[PENDING]\nmemory: 64\n")).is_none());
    let revert = plan::pending_to_revert(&open, &config(pending)).unwrap();
    assert_eq!(revert.keys, ["scsi1", "scsi2"]);
    assert_eq!(revert.empty_disks, ["s:vm-100-disk-1"]);

    open.footprint.erases = revert.empty_disks;
    let unused = "unused0: s:vm-100-disk-0\nunused1: s:vm-100-disk-1\nunused2: s:vm-100-disk-2\n";
    assert_eq!(plan::unused_to_erase(&open, &config(unused)), ["unused1"]);
    assert_eq!(plan::unused_to_erase(&open, &config(&format!("{unused}protection: 1"))), [""; 0]);
}
