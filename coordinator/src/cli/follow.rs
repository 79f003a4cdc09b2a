//! Follows work until it has settled, across restarts of the coordinator.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use drover_proto::pb;
use tonic::{Code, Streaming};

use super::board::order;
use super::display::{Display, REDRAW};
use super::outcome::{Error, Exit, Reply};
use super::session::{Client, Session};
use super::{json, render, terminal};

/// How long the coordinator may stay away.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Watch<'a> {
    /// Begins the headline: `Applying`.
    pub verb: &'a str,
    pub target: &'a str,
    /// The target is known to be right, so not finding it means that its last VM has gone.
    pub known: bool,
    /// Print each update on stdout.
    pub json_lines: bool,
    /// A VM that leaves has been released, not deleted.
    pub releasing: bool,
}

impl<'a> Watch<'a> {
    /// For work that this command has just ordered.
    pub fn of(verb: &'a str, target: &'a str) -> Self {
        Self { verb, target, known: true, json_lines: false, releasing: false }
    }
}

/// A first, whole update and the stream of those after it.
type Opened = (pb::StatusReply, Option<Streaming<pb::StatusReply>>);

/// Gives the VMs as they ended, and why any rollout halted.
pub async fn until_settled(
    session: &Session,
    mut client: Client,
    watch: &Watch<'_>,
) -> Result<(Vec<pb::VmStatus>, Vec<pb::Failure>), Error> {
    session.attach(watch.target);
    let what = if watch.target.is_empty() { "all fleets" } else { watch.target };
    let mut display = Display::new(watch.verb, what);
    display.lines.releasing = watch.releasing;
    if watch.json_lines && terminal::stdout_is_terminal() {
        display = display.plain();
    }
    let (mut update, mut stream) = match open(&mut client, watch.target, watch.known).await {
        Err(error) if error.exit == Exit::Unreachable => {
            reconnect(session, watch.target, &mut display).await?
        }
        opened => opened?,
    };
    let mut whole = true;
    let mut redraw = tokio::time::interval(REDRAW);
    loop {
        let halts = std::mem::take(&mut update.halts);
        let changes = display.update(update, whole);
        if watch.json_lines
            && !terminal::data(&json::text(&json::update(&display.board, &changes), true))
        {
            return Err(session.interrupted());
        }
        let Some(updates) = stream.as_mut().filter(|_| !display.board.settled) else {
            return Ok((display.board.in_order().iter().map(|it| it.vm.clone()).collect(), halts));
        };
        let next = loop {
            tokio::select! {
                next = updates.message() => break next,
                _ = redraw.tick() => display.draw(),
            }
        };
        whole = !matches!(next, Ok(Some(_)));
        match next {
            Ok(Some(next)) => update = next,
            Err(status) if !lost(&status) => return Err(status.into()),
            Ok(None) | Err(_) => {
                (update, stream) = reconnect(session, watch.target, &mut display).await?;
            }
        }
    }
}

/// Whether opening the watch again may help.
fn lost(status: &tonic::Status) -> bool {
    matches!(status.code(), Code::NotFound | Code::Cancelled | Code::Unknown)
        || Error::from(status.clone()).exit == Exit::Unreachable
}

async fn open(client: &mut Client, target: &str, known: bool) -> Result<Opened, Error> {
    let opening = async {
        let mut stream = client.watch(pb::Target { path: target.to_owned() }).await?.into_inner();
        let hung_up = || tonic::Status::unavailable("the coordinator hung up");
        Ok::<_, tonic::Status>((stream.message().await?.ok_or_else(hung_up)?, Some(stream)))
    };
    match opening.await {
        Err(status) if known && status.code() == Code::NotFound => {
            Ok((pb::StatusReply { settled: true, ..Default::default() }, None))
        }
        opened => Ok(opened?),
    }
}

async fn reconnect(
    session: &Session,
    target: &str,
    display: &mut Display,
) -> Result<Opened, Error> {
    let seconds = PATIENCE.as_secs();
    display.say(&format!("warning: lost the coordinator; trying again for {seconds}s"));
    let delays = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(Duration::from_secs(2))
        .with_jitter()
        .without_max_times()
        .build();
    let attempts = async {
        for delay in delays {
            tokio::time::sleep(delay).await;
            match async { open(&mut session.connect().await?, target, true).await }.await {
                Err(error) if error.exit == Exit::Unreachable => {}
                ended => return Some(ended),
            }
        }
        None
    };
    let opened =
        tokio::time::timeout(PATIENCE, attempts).await.ok().flatten().ok_or_else(|| {
            let message = format!("the coordinator has been unreachable for {seconds}s");
            Error::unreachable(message, render::goes_on(target))
        })??;
    display.say("The coordinator is back.");
    Ok(opened)
}

/// The VMs, as they are now, of a target that is known to be right.
pub async fn snapshot(client: &mut Client, target: &str) -> Result<Vec<pb::VmStatus>, Error> {
    let mut vms = match client.status(pb::Target { path: target.to_owned() }).await {
        Err(status) if status.code() == Code::NotFound => Vec::new(),
        reply => reply?.into_inner().vms,
    };
    vms.sort_by(|a, b| order(a).cmp(&order(b)));
    Ok(vms)
}

/// The closing table and the next move.
pub fn ended(session: &Session, vms: &[pb::VmStatus], halts: &[pb::Failure]) -> Reply {
    // For a large fleet, the document takes longer than all the rest.
    let mut document = json::vms(if session.json { vms } else { &[] });
    let listed =
        halts.iter().map(|halt| json::error(&halt.reason().to_string(), &halt.message, &halt.hint));
    json::merge(&mut document, serde_json::json!({"halts": listed.collect::<Vec<_>>()}));
    let halted: String =
        halts.iter().map(|halt| format!("error: {halt}\n  hint: {}\n", halt.hint)).collect();
    Reply::new(render::vms::status(vms, session.all), document)
        .note(halted + &render::vms::next_move(vms))
        .exit(Exit::failed_if(!halts.is_empty() || !vms.iter().all(render::is_well)))
}

/// A VM that was refused alone makes the command fail, although the others went ahead.
pub fn with_skipped(mut reply: Reply, skipped: &[pb::Failure]) -> Reply {
    json::merge(&mut reply.json, serde_json::json!({"refused": json::skipped(skipped)}));
    if skipped.is_empty() {
        return reply;
    }
    let errors: String = skipped.iter().map(|it| render::error(&it.message, &it.hint)).collect();
    let note = errors + &reply.note;
    reply.note(note).exit(Exit::Failed)
}

pub fn detached(target: &str, vms: &[pb::VmStatus]) -> Reply {
    Reply::new("", json::vms(vms)).note(render::goes_on(target))
}
