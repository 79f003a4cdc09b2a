//! A driver's life: for each revision, run its steps with retries, record how that ended, and observe.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use drover_proto::pb::report::{State, Wait};
use drover_proto::pb::{Failure, Goal, Reason};
use drover_proto::{Uid, pb};
use tracing::Level;

use super::executor::{Executor, Orders, readiness};
use super::observe::observe;
use super::step_loop::run_step;
use super::{Guest, Halt, OperationKind, Order, Power, Presence, Result, fail, rollback, steps};
use crate::context::Context;
use crate::journal::Step;

/// Drives one guest until its order is withdrawn. `since` is when the order came.
pub async fn run(context: Arc<Context>, order: Order, mut orders: Orders, since: Instant) -> Uid {
    let uid = order.uid.clone();
    let Some(guest) = load(&context, order, &mut orders).await else {
        context.reports.remove(&uid);
        return uid;
    };
    let exec = &mut Executor::new(context, orders, guest, since);
    while let Some(order) = latest(&mut exec.orders) {
        exec.guest.order = order;
        if exec.guest.merge_protection()
            && let Err(error) = exec.save(true).await
        {
            exec.log(Level::ERROR, error);
        }
        if exec.guest.order.revision > exec.guest.entry.report.revision {
            exec.guest.begin_revision();
        }
        exec.share_disk_history();
        if exec.guest.has_work() {
            exec.guest.entry.report.set_state(State::Working);
            exec.guest.entry.report.drift.clear();
            exec.context.expected_configs.set(&uid, None);
            let mut outcome = attempt_with_retries(exec).await;
            if let Err(Halt::Failed(failure)) = &mut outcome {
                failure.message += start_after_failed_move(exec).await;
            }
            let report = &mut exec.guest.entry.report;
            (report.step, report.detail, report.wait, report.progress) = Default::default();
            if matches!(outcome, Err(Halt::Superseded)) {
                continue;
            }
            conclude(exec, outcome).await;
        }
        observe(exec).await;
    }
    retire(exec).await;
    uid
}

fn latest(orders: &mut Orders) -> Option<Order> {
    orders.borrow_and_update().clone()
}

/// `None` if the order is withdrawn before the journal can be read. Until then nothing is done to the guest.
async fn load(context: &Context, mut order: Order, orders: &mut Orders) -> Option<Guest> {
    let mut ticks = context.watcher.cluster.subscribe();
    loop {
        let (node, ca) = (context.node.name.clone(), context.ca.clone());
        let error = match context.journal.load(&order.uid) {
            Ok(entry) => return Some(Guest::new(order, entry, node, ca)),
            Err(error) => error,
        };
        order = latest(orders)?;
        let hint = "fix that file, or remove it to go on from what the VM's notes and the coordinator know";
        let report = pb::Report {
            uid: order.uid.to_string(),
            revision: order.revision,
            state: State::Failed.into(),
            failure: Some(Failure::new(Reason::AgentError, error.to_string(), hint)),
            protection: None,
            ..order.last_report.clone()
        };
        context.reports.put(order.vmid.get(), &report);
        tokio::select! { _ = ticks.changed() => {}, _ = orders.changed() => {} }
    }
}

async fn attempt_with_retries(exec: &mut Executor) -> Result {
    let retries = exec.context.settings.retries;
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(250))
        .with_max_delay(Duration::from_secs(20));
    let backoff = backoff.with_jitter().with_max_times(retries);
    let (mut pauses, mut failed_steps) = (backoff.build().zip(1..), BTreeSet::new());
    loop {
        let outcome = attempt(exec).await;
        exec.permit = None;
        let Err(Halt::Retryable(mut failure)) = outcome else { return outcome };
        // A rollback may undo the steps before it, and doing those again is no progress.
        let is_first_here = failed_steps.insert(exec.guest.entry.report.step.clone());
        if std::mem::take(&mut exec.made_progress) && is_first_here {
            pauses = backoff.build().zip(1..);
        }
        let Some((pause, number)) = pauses.next() else {
            if retries > 0 {
                failure.message += &format!(" (tried {} times)", retries.saturating_add(1));
            }
            return Err(Halt::Failed(failure));
        };
        exec.log(Level::INFO, format_args!("will retry: {failure}"));
        exec.show_wait(Wait::Other, format!("retry {number} of {retries} after: {failure}"));
        exec.unless_superseded(tokio::time::sleep(pause)).await?;
    }
}

async fn attempt(exec: &mut Executor) -> Result {
    rollback::recover(exec).await?;
    let (context, order) = (exec.context.clone(), &exec.guest.order);
    let steps = match (order.goal, &order.invalid) {
        (Goal::Absent, _) => steps::steps_to_delete(order),
        (Goal::Released, _) => steps::steps_to_release(order),
        (Goal::Present, None) => steps::steps_for(order),
        (Goal::Present, Some(failure)) => return Err(Halt::Failed(failure.clone())),
        (Goal::Cancelled | Goal::Unspecified, _) => {
            let hint = "`drover retry` goes on with it; `drover destroy` removes it";
            return fail(Reason::Cancelled, cancel(exec).await?, hint);
        }
    };
    if let Some(failure) = context.save_failure.lock().clone() {
        return Err(Halt::Failed(failure));
    }
    exec.unless_superseded(context.node.learn_abilities(&context.runner)).await??;
    if steps.contains(&Step::Pool) {
        exec.unless_superseded(context.load_pve_version()).await?;
    }
    for step in steps {
        run_step(exec, step).await?;
    }
    readiness::read_recovered_addresses(exec).await
}

/// A restart that is cancelled must not leave its VM down. Gives the message for the operator.
async fn cancel(exec: &mut Executor) -> Result<&'static str> {
    if let Presence::Ours(config) = exec.presence()? {
        exec.guest.note_created(&config);
        exec.guest.merge_ledger(&config);
    }
    exec.guest.forget_unstarted_swap(&exec.config()?);
    let (guest, is_here) = (&exec.guest, matches!(exec.presence()?, Presence::Ours(_)));
    if !guest.entry.resume || !is_here || exec.is_running() {
        return Ok("cancelled");
    }
    let restarts = [OperationKind::Update, OperationKind::Move, OperationKind::Restart]
        .contains(&guest.order.operation.kind())
        && steps::should_start(guest);
    if !restarts || guest.open_swap().is_some() {
        return Ok("cancelled, after it was shut down; it is still off");
    }
    run_step(exec, Step::Start).await?;
    Ok("cancelled, after it was shut down; it has been started again")
}

/// Nor must a move that fails. Gives what to add to the failure's message.
async fn start_after_failed_move(exec: &mut Executor) -> &'static str {
    let Guest { order, entry, node, .. } = &exec.guest;
    let never_left = order.destination().is_some_and(|to| !to.lost && to.from == **node);
    let was_moving =
        [Step::MoveDisk, Step::MoveVm].iter().any(|it| it.to_string() == entry.report.step);
    let is_down = entry.resume && entry.open.is_none() && !exec.is_running();
    if order.goal != Goal::Present || !never_left || !was_moving || !is_down {
        return "";
    }
    match run_step(exec, Step::Start).await {
        Ok(()) if exec.is_running() => "; it has been started again where it was",
        Err(Halt::Lost) => "",
        _ => "; it is still off",
    }
}

async fn conclude(exec: &mut Executor, outcome: Result) {
    let Guest { order, entry, node, .. } = &mut exec.guest;
    match outcome {
        Err(Halt::Superseded | Halt::Lost) => {}
        Err(Halt::Failed(mut failure) | Halt::Retryable(mut failure)) => {
            if failure.reason() == Reason::AgentError && failure.hint.is_empty() {
                let target =
                    if order.fleet.is_empty() { "" } else { &format!(" {}", order.target()) };
                failure.hint = format!("fix this on {node}, then run `drover retry{target}`");
            }
            entry.failure = Some(failure.clone());
            exec.log(Level::WARN, format_args!("failed: {failure}"));
        }
        Ok(()) => {
            let (state, logged) = match order.goal {
                Goal::Absent | Goal::Released => (State::Gone, "Gone"),
                _ if !order.spec.start && !order.spec.template => (State::Stopped, "Stopped"),
                _ if order.operation.power() == Power::Off => (State::Ready, "Stopped"),
                _ => (State::Ready, "Ready"),
            };
            (entry.resume, entry.report.settled_revision) = (false, entry.report.revision);
            entry.report.set_state(state);
            exec.log(Level::INFO, logged);
        }
    }
    let Guest { order, entry, .. } = &exec.guest;
    if let Err(error) = exec.context.journal.compact(&order.uid, entry).await {
        exec.log(Level::ERROR, format_args!("cannot write the journal: {error}"));
    }
}

async fn retire(exec: &mut Executor) {
    let recovered = rollback::recover(exec).await;
    let (context, uid) = (&exec.context, &exec.guest.order.uid);
    if let Err(halt) = recovered {
        exec.log(Level::WARN, format_args!("cannot roll back until the next start: {halt:?}"));
    } else if exec.guest.entry.report.state() != State::Gone {
        context.journal.forget(uid);
    }
    context.reports.remove(uid);
    context.disk_histories.set(uid, None);
    context.expected_configs.set(uid, None);
}
