//! Opens a step for rollback when the node shows an interrupted command that the journal does not have open.

use drover_proto::pb::Destination;

use super::migration_log::MigrationLog;
use crate::disks::Ledger;
use crate::driver::executor::{Executor, facts};
use crate::driver::steps::erase_rules;
use crate::driver::{Goal, Guest, Presence, Reason, Result, retry};
use crate::journal::{CallRecord, Footprint, OpenStep, Step, Target};
use crate::pve::{Config, Drive, Upid};

/// With the journal lost, an interrupted clone still carries our marker; that is proof enough.
pub fn if_abandoned_clone(exec: &mut Executor, config: &Config) -> Result {
    let (node, guest) = (&exec.context.node, &exec.guest);
    let Some(origin) = guest.order.spec.from_template() else { return Ok(()) };
    let is_half_made = config.lock() == Some("clone") && !guest.was_created();
    if !is_half_made || node.vm_flock(guest.vmid()).is_some() {
        return Ok(());
    }
    let source = exec.source_vmid().map(|source| node.config(source)).transpose()?.flatten();
    let drives = source.unwrap_or_default().drives();
    let storages = drives.iter().filter_map(Drive::storage).chain([origin.storage.as_str()]);
    exec.guest.entry.open = Some(OpenStep { scrapping: true, ..open(exec, Step::Clone, storages) });
    retry(Reason::TaskFailed, "its clone was interrupted", "`drover retry` makes it again")
}

/// The worker of a killed command may write its stub after the step was closed, so that is rolled back once more.
pub fn if_late_stub(exec: &mut Executor) -> Result {
    let (vmid, last) = (exec.guest.vmid(), exec.guest.entry.cut_short.clone());
    if let Some(step) = last.filter(|step| step.vmid == vmid && step.call.id != exec.reopened)
        && exec.config()?.is_stub()
    {
        let message = format!("`{}` was interrupted", step.call.command);
        exec.reopened.clone_from(&step.call.id);
        exec.guest.entry.open = Some(step);
        return retry(Reason::TaskFailed, &message, "`drover retry` rolls it back");
    }
    Ok(())
}

/// A replica's sender cannot lift its lock here, nor does one of release 0.2 free its partial copies.
pub fn unfinished_arrival(exec: &Executor) -> std::io::Result<Option<OpenStep>> {
    let Guest { order, entry, node, .. } = &exec.guest;
    if !order.spec.template || !order.migrates() || order.spec.node != **node {
        return Ok(None);
    }
    let Presence::Ours(config) = exec.presence()? else { return Ok(None) };
    // One clone and one migration, if all went well.
    let resent = entry.report.tasks.iter().filter(|task| task.node != **node).count() > 2;
    let is_unfinished = !config.is_template() && (resent || config.lock() == Some("migrate"));
    let drives = config.drives();
    let storages = drives.iter().filter(|_| resent).filter_map(Drive::storage);
    Ok(is_unfinished.then(|| open(exec, Step::Migrate, storages)))
}

/// The same for a VM. Its ledger is still from the other node unless it has been at rest here since.
pub fn unfinished_move(exec: &Executor) -> std::io::Result<Option<OpenStep>> {
    let Guest { order, node, .. } = &exec.guest;
    if !order
        .operation
        .destination
        .as_ref()
        .is_some_and(|to| to.node == **node && to.from != to.node)
    {
        return Ok(None);
    }
    let Presence::Ours(config) = exec.presence()? else { return Ok(None) };
    let has_rested =
        Ledger::find(&config.description, &order.uid).is_some_and(|it| it.node == **node);
    Ok(((config.lock() == Some("migrate") || exec.is_running()) && !has_rested)
        .then(|| open(exec, Step::MoveVm, std::iter::empty())))
}

/// With the journal lost, a live migration that goes where the order does is taken for the order's.
/// The step has no volumes in its footprint, so its rollback erases none.
pub fn unfinished_departure(exec: &mut Executor) -> std::io::Result<Option<OpenStep>> {
    if !exec.guest.without_journal {
        return Ok(None);
    }
    let (node, order) = (&exec.context.node, &exec.guest.order);
    let leaves = |to: &&Destination| !to.lost && to.from == *node.name && to.node != to.from;
    let Some(to) = order.operation.destination.as_ref().filter(leaves) else { return Ok(None) };
    let Presence::Ours(config) = exec.presence()? else { return Ok(None) };
    let ledger = Ledger::find(&config.description, &order.uid).filter(|it| it.node == *node.name);
    let (Some(ledger), Some("migrate")) = (ledger, config.lock()) else { return Ok(None) };

    let is_migration = |it: &Upid| it.kind == "qmigrate" && it.id == order.vmid.to_string();
    let Some(task) = node.tasks_since(0).into_iter().rfind(is_migration) else { return Ok(None) };
    let log = MigrationLog(node.read_task_log(&task).unwrap_or_default());
    let slots = ledger.disks.into_iter().map(|disk| (disk.slot, disk.volume)).collect();
    let process = node.process_of(order.vmid);
    // A later process is that of a migration back to this node.
    let has_returned = process.as_ref().is_some_and(|it| it.started_ms() / 1000 > task.started + 1);
    // The config is rewritten only after everything has been sent.
    let is_certain = match log.is_rewritten(&config, &slots) {
        Some(is_rewritten) => !is_rewritten || log.has_sent_everything(&[]),
        None => !log.has_sent_everything(&[]),
    };
    if !log.is_live() || !log.goes_to(&to.node) || has_returned || !is_certain {
        return Ok(None);
    }

    let target = Some(Target { node: to.node.clone(), slots, ..Target::default() });
    let footprint = Footprint { target, process, ..Footprint::default() };
    let (command, task) = ("qm migrate".into(), Some(task.to_string()));
    let call = CallRecord { command, task, ..exec.new_record() };
    let open = OpenStep::new(Step::MoveVm, order.vmid, footprint, call);
    exec.guest.warn(
        "the journal of its move was lost, so no disk was freed; `drover doctor` lists any that are spare".into(),
    );
    Ok(Some(open))
}

/// A bake that stopped while nobody watched, as in a power cut, begins again with a fresh clone.
/// A VM that has been given a disk or a snapshot by hand is not scrapped.
pub async fn interrupted_bake(exec: &mut Executor) -> Result<Option<OpenStep>> {
    let guest = &exec.guest;
    if guest.order.goal != Goal::Present || !guest.is_half_baked() || exec.is_running() {
        return Ok(None);
    }
    let Presence::Ours(config) = exec.presence()? else { return Ok(None) };
    if config.lock().is_some() || !config.snapshot_list().is_empty() {
        return Ok(None);
    }
    let (disks, volumes) =
        (facts::disks(exec, &config).await?, config.volumes_of(exec.guest.vmid()));
    let may_go = erase_rules::check_disks(&exec.guest, disks.among(&volumes)).is_ok();
    Ok(may_go.then(|| OpenStep { scrapping: true, ..open(exec, Step::Bake, std::iter::empty()) }))
}

fn open<'a>(exec: &Executor, step: Step, storages: impl Iterator<Item = &'a str>) -> OpenStep {
    let footprint =
        Footprint { storages: storages.map(str::to_owned).collect(), ..Footprint::default() };
    OpenStep::new(step, exec.guest.vmid(), footprint, exec.new_record())
}
