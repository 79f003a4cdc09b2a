//! Runs one step: decide what it needs, wait for whoever is in the way, run its command, decide again.

use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};

use super::executor::{
    Executor, bake, claim, command, crash_point, decide, erase_gate, firewall, image, readiness,
};
use super::rollback::{self, reopen};
use super::steps::{self, Action, Need, Seen};
use super::{Halt, Presence, Reason, Result, Step, Wait, fail, invalid};
use crate::cloud_init::snippets::{self, PlaceError};
use crate::pve::Config;
use crate::queue::{Permit, Weight};
use crate::settings::format_duration;

/// How old a listing of a storage's volumes may be, so that VMs built together share one.
const MAX_LISTING_AGE: Duration = Duration::from_secs(5);
/// A decision that is younger than this is not made again before acting on it.
const MAX_DECISION_AGE: Duration = Duration::from_millis(20);
/// A template's report ends the wait for it. Hundreds may wait, and should not all look up at each change in the cluster.
const TEMPLATE_RECHECK: Duration = Duration::from_secs(5);

pub async fn run_step(exec: &mut Executor, step: Step) -> Result {
    exec.guest.entry.report.step = step.to_string();
    exec.guest.entry.report.progress = None;
    if step.is_done_by_commands() {
        return run_commands(exec, step).await;
    }
    // Snippets are written in a moment, or time out.
    exec.permit.take_if(|_| step != Step::Snippets);
    crash_point(step, "before");
    match step {
        Step::Fetch => image::fetch(exec).await?,
        Step::Snippets => place_snippets(exec).await?,
        Step::Bake => bake::watch(exec).await?,
        Step::Export => bake::export(exec).await?,
        Step::Claim => claim::claim(exec).await?,
        Step::Firewall => {
            // It has no command, but is held to the same checks of owner and locks.
            run_commands(exec, step).await?;
            firewall::write(exec).await?;
        }
        _ if steps::needs_probe(&exec.guest, exec.is_running()) => readiness::wait(exec).await?,
        _ => {}
    }
    crash_point(step, "after");
    Ok(())
}

/// Runs the step's commands while it needs any. Only the config, not an exit code, says that they worked.
async fn run_commands(exec: &mut Executor, step: Step) -> Result {
    let mut cluster = exec.context.watcher.cluster.subscribe();
    let (mut admitted, mut blocked_since, mut parts_run) = (None, None, Vec::new());
    loop {
        exec.sources.clear();
        let mut orders = exec.orders.clone();
        orders.mark_unchanged();
        exec.refresh_order()?;
        let (need, decided) = (inspect(exec, step, &parts_run).await?, Instant::now());
        match need {
            Need::Done => return Ok(()),
            Need::Wait { kind, detail, on_timeout } => {
                (admitted, exec.permit) = (None, None);
                let limit = exec.context.settings.lock_timeout;
                match on_timeout {
                    Some(mut failure) => {
                        if blocked_since.get_or_insert_with(Instant::now).elapsed() > limit {
                            failure.message += &format!(" (waited {})", format_duration(limit));
                            return Err(Halt::Failed(failure));
                        }
                    }
                    None => blocked_since = None,
                }
                exec.show_wait(kind, detail);
                let mut sources = std::mem::take(&mut exec.sources);
                let mut sources =
                    FuturesUnordered::from_iter(sources.values_mut().map(|it| it.changed()));
                let cluster_changed = async {
                    if kind == Wait::Template {
                        tokio::time::sleep(TEMPLATE_RECHECK).await;
                    }
                    cluster.changed().await
                };
                let woken = async {
                    tokio::select! { _ = cluster_changed => {}, Some(_) = sources.next() => {}, _ = orders.changed() => {} }
                };
                exec.unless_superseded(woken).await?;
            }
            Need::Run(action) if parts_run.contains(&action.part) => {
                let Action { call, detail, .. } = *action;
                let message =
                    format!("`{call}` reported success, but this is still to do: {detail}");
                return fail(Reason::TaskFailed, &message, "`drover logs` shows its tasks");
            }
            Need::Run(action) => {
                let admission = match admitted.take() {
                    Some(admission) => admission,
                    None => match queue(exec, step, &action).await? {
                        admission if decided.elapsed() < MAX_DECISION_AGE => admission,
                        // The queue was long, so decide once more, holding the permit.
                        admission => {
                            admitted = Some(admission);
                            continue;
                        }
                    },
                };
                parts_run.push(action.part.clone());
                run_action(exec, step, *action, admission).await?;
                blocked_since = None;
            }
        }
    }
}

/// `parts_run` are the parts of the step whose commands have just been run.
async fn inspect(exec: &mut Executor, step: Step, parts_run: &[String]) -> Result<Need> {
    let (presence, no_config) = (exec.presence()?, Config::default());
    let config = if let Presence::Ours(config) = &presence { config } else { &no_config };
    match presence {
        Presence::Foreign(_) => reopen::if_late_stub(exec)?,
        Presence::Ours(_) => {
            exec.guest.note_created(config);
            exec.guest.merge_ledger(config);
            reopen::if_abandoned_clone(exec, config)?;
        }
        _ => {}
    }
    let seen = Seen::new(config, parts_run);
    let need = decide(exec, seen, |guest, seen| steps::need(step, &presence, guest, seen)).await?;
    let Need::Run(action) = &need else { return Ok(need) };
    // With nothing seen yet, so that every fact is read after the step's own.
    let seen = Seen::new(config, parts_run);
    match decide(exec, seen, |guest, seen| steps::recheck(&presence, guest, seen)).await? {
        Some(wait) => Ok(wait),
        None => Ok(erase_gate::wait_for_coordinator(exec, action)?.unwrap_or(need)),
    }
}

/// A permit to run a command, and the volumes of our VMID that were there beforehand.
struct Admission {
    permit: Permit,
    volumes_before: Vec<String>,
}

async fn queue(exec: &mut Executor, step: Step, action: &Action) -> Result<Admission> {
    let (context, weight) = (exec.context.clone(), action.weight);
    let storage = action.storage.as_ref().map(|id| context.node.storage(id)).transpose()?.flatten();
    let permit = match exec.permit.take().and_then(|held| held.renewed(storage.as_ref(), weight)) {
        Some(permit) => permit,
        None => {
            let place = storage.as_ref().map(|it| format!(" on {}", it.id)).unwrap_or_default();
            let work = if weight == Weight::Copy { "disk copies" } else { "commands" };
            exec.show_wait(Wait::Other, format!("queued behind other {work}{place}"));
            let permit =
                exec.unless_superseded(context.queue.admit(storage.as_ref(), weight)).await?;
            exec.show(action.detail.clone());
            permit
        }
    };
    let recent = Instant::now().checked_sub(MAX_LISTING_AGE);
    let since = recent.map_or(exec.stale_before, |recent| recent.max(exec.stale_before));
    let listing = exec.volumes(exec.guest.vmid(), &action.footprint.storages, since);
    let volumes_before = exec.unless_superseded(listing).await??;
    match volumes_before.first().filter(|_| step.creates_guest()) {
        Some(volume) => steps::vmid_taken(&mut exec.guest, &format!("the volume {volume}")),
        None => Ok(Admission { permit, volumes_before }),
    }
}

async fn run_action(
    exec: &mut Executor,
    step: Step,
    mut action: Action,
    Admission { permit, volumes_before }: Admission,
) -> Result {
    if let Some(target) = &mut action.footprint.target {
        let listing = exec.volumes_on(target, exec.guest.vmid());
        target.volumes_before = exec.unless_superseded(listing).await??;
    }
    // The listing may be older than the guest's newest disks.
    let (config, harmless_error) = (exec.config()?, action.harmless_error);
    action.footprint.volumes_before = [volumes_before, config.volumes()].concat();
    exec.log(tracing::Level::INFO, &action.detail);
    let approved = erase_gate::approve(exec, action, &config).await?;
    let result = command::run(exec, step, &approved, &permit).await?;
    rollback::close(exec, &result).await?;
    if !result.failure().zip(harmless_error).is_some_and(|(it, text)| it.message.contains(text)) {
        result.into_result()?;
    }
    (exec.made_progress, exec.permit) = (true, Some(permit));
    Ok(())
}

async fn place_snippets(exec: &Executor) -> Result {
    for snippet in exec.guest.order.spec.snippets() {
        match exec.unless_superseded(snippets::place(&exec.context, snippet)).await? {
            Ok(()) => {}
            Err(PlaceError::Unavailable(error)) => return Err(Halt::storage_unavailable(error)),
            Err(PlaceError::NoSuchStorage) => {
                let (node, id) = (&exec.guest.node, &snippet.storage);
                return invalid(&format!("{node} has no storage `{id}` that holds snippets"));
            }
        }
    }
    Ok(())
}
