//! `Bake` and `Export`: follows a guest that bakes an image, and sends its disk to the coordinator.

use std::time::{Duration, Instant};

use drover_proto::now_ms;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::OwnedWriteHalf;
use tonic::Code;

use super::Executor;
use crate::cloud_init::bake_report::{LINE_BYTES, POWER_OFF, Report, ReportReader, State, Tail};
use crate::driver::{Condition, Failure, Halt, Reason, Result, Wait, fail, retry};
use crate::images;
use crate::queue::Weight;
use crate::settings::format_duration;

/// A guest that powers off sends no event.
const POLL: Duration = Duration::from_millis(200);
/// A guest that has not reported for so long has hung or crashed, and only its console can tell why.
const SILENCE: Duration = Duration::from_secs(15);

enum Line {
    Console(String),
    Report(String),
}

/// A guest's two serial ports, and what has come from them.
#[derive(Default)]
struct Ports {
    connection: Option<(BoxStream<'static, Line>, OwnedWriteHalf)>,
    reader: ReportReader,
    console: Tail,
    last: Option<(Report, Instant)>,
}

fn lines(port: impl AsyncRead + Unpin + Send + 'static) -> BoxStream<'static, String> {
    let next = async |mut port: BufReader<_>| {
        let mut line = Vec::new();
        let length = (&mut port).take(LINE_BYTES).read_until(b'\n', &mut line).await.ok()?;
        (length > 0).then(|| (String::from_utf8_lossy(&line).into_owned(), port))
    };
    stream::unfold(BufReader::new(port), next).boxed()
}

impl Ports {
    async fn connect(&mut self, exec: &Executor) {
        let (node, vmid) = (&exec.context.node, exec.guest.vmid());
        let Ok(reports) = node.connect(vmid, "serial1").await else { return };
        let (reports, answers) = reports.into_split();
        let console = stream::iter(node.connect(vmid, "serial0").await).flat_map(lines);
        let both = stream::select(lines(reports).map(Line::Report), console.map(Line::Console));
        self.connection = Some((both.boxed(), answers));
    }

    /// Never returns while there is no connection. Cancel safe.
    async fn next_report(&mut self) -> Report {
        while let Some((lines, _)) = &mut self.connection {
            match lines.next().await {
                None => self.connection = None,
                Some(Line::Console(line)) => self.console.push(&line),
                Some(Line::Report(line)) => {
                    if let Some(report) = self.reader.feed(&line) {
                        self.last = Some((report.clone(), Instant::now()));
                        return report;
                    }
                }
            }
        }
        std::future::pending().await
    }

    fn stage(&self) -> &str {
        match &self.last {
            None => "booting",
            Some((Report { state: State::Working(stage), .. }, _)) => stage,
            Some(_) => "powering off",
        }
    }

    fn output(&self) -> &Tail {
        match &self.last {
            Some((report, at)) if at.elapsed() < SILENCE || self.console.last().is_none() => {
                &report.output
            }
            _ => &self.console,
        }
    }

    fn fail(&self, reason: Reason, message: String, hint: &str) -> Result {
        let output = self.output().lines();
        Err(Halt::Failed(Failure { output, ..Failure::new(reason, message, hint) }))
    }
}

/// Returns once the guest has baked and powered off.
pub async fn watch(exec: &mut Executor) -> Result {
    let limit = exec.guest.order.spec.ready.as_ref().map_or(0, |ready| ready.timeout_seconds);
    let began_ms = exec.guest.condition(Condition::Started).map_or_else(now_ms, |it| it.since_ms);
    let (mut ports, listening) = (Ports::default(), Instant::now());
    loop {
        exec.own_config()?;
        match (exec.is_running(), exec.guest.has_baked()) {
            (false, true) => return Ok(()),
            (false, false) => {
                let message = format!("the VM stopped while it was {}", ports.stage());
                let hint = "leave it running; `bake.run` must not reboot or power off";
                return ports.fail(Reason::GuestFailed, message, hint);
            }
            (true, _) if ports.connection.is_none() => ports.connect(exec).await,
            (true, _) => {}
        }
        let next = tokio::time::timeout(POLL, ports.next_report());
        match exec.unless_superseded(next).await?.map(|report| report.state) {
            Ok(State::Failed(why)) => {
                return ports.fail(Reason::GuestFailed, why, "fix the image's `bake`");
            }
            Ok(State::Baked) => power_off(exec, &mut ports).await?,
            // A guest that reports without pause must not keep the agent busy.
            Ok(State::Working(_)) => tokio::time::sleep(POLL / 10).await,
            Err(_) => {}
        }
        // Time in which nobody listened does not fail a guest that has finished meanwhile.
        let has_listened = ports.last.is_some() || listening.elapsed() > SILENCE;
        if now_ms() - began_ms > i64::from(limit) * 1000 && has_listened && !has_just_baked(exec) {
            return time_out(&ports, Duration::from_secs(limit.into()));
        }
        let line = ports.output().last().map(|line| format!(": {line}")).unwrap_or_default();
        exec.show(format!("{}{line}", ports.stage()));
    }
}

/// For so long, a guest may go on powering off.
fn has_just_baked(exec: &Executor) -> bool {
    let seconds = i64::from(exec.guest.order.spec.stop_timeout_seconds);
    exec.guest.condition(Condition::Ready).is_some_and(|it| now_ms() - it.since_ms < seconds * 1000)
}

/// The journal comes first: a VM that is off cannot say again that it has finished.
async fn power_off(exec: &mut Executor, ports: &mut Ports) -> Result {
    if !exec.guest.has_baked() {
        exec.guest.set(Condition::Ready, true);
    }
    exec.save(true).await?;
    if let Some((_, answers)) = &mut ports.connection {
        // If this is lost, the guest reports again.
        _ = tokio::time::timeout(POLL, answers.write_all(POWER_OFF)).await;
    }
    Ok(())
}

fn time_out(ports: &Ports, limit: Duration) -> Result {
    let message = format!("after {} the VM was still {}", format_duration(limit), ports.stage());
    let hint = match ports.last {
        Some(_) => "check that `bake.network` reaches what it needs, or raise `bake.timeout`",
        None => {
            "`from` must be a Linux image with cloud-init; if it is only slow, raise `bake.timeout`"
        }
    };
    ports.fail(Reason::GuestTimeout, message, hint)
}

pub async fn export(exec: &mut Executor) -> Result {
    let (context, key) = (exec.context.clone(), exec.guest.order.spec.bakes.clone());
    let Some(disk) = exec.own_config()?.boot_disk() else {
        return fail(Reason::GuestFailed, "the VM has lost its disk", "bake again");
    };
    let storage = disk.storage().map(|id| context.node.storage(id)).transpose()?.flatten();
    exec.show_wait(Wait::Other, "queued behind other disk copies");
    let permit =
        exec.unless_superseded(context.queue.admit(storage.as_ref(), Weight::Copy)).await?;
    exec.show("copying its disk");
    let volume =
        exec.unless_superseded(context.node.activate(&context.runner, disk.file())).await?;
    let volume = volume
        .map_err(|why| Halt::storage_unavailable(format!("cannot open {}: {why}", disk.file())))?;
    // Proxmox's cleanup after the guest may deactivate the volume once more, so a failure is retried.
    let copy = exec.unless_superseded(context.images.flatten(&volume.path, &volume.format)).await?;
    let copy = copy.map_err(Halt::Failed)?.map_err(Halt::Retryable)?;
    drop(permit);
    if exec.is_running() {
        return fail(Reason::GuestFailed, "someone has started the VM again", "leave it off");
    }

    let channel = exec.channel("which takes the image").await?;
    exec.show("sending the image to the coordinator");
    let sent = exec.unless_superseded(images::push(channel, &key, copy.path())).await?;
    let Err(status) = sent else { return Ok(()) };
    let message = format!("cannot send the image to the coordinator: {}", status.message());
    let hint = "see the coordinator's log";
    match status.code() {
        Code::FailedPrecondition => fail(Reason::ImageUnavailable, &message, hint),
        _ => retry(Reason::ImageUnavailable, &message, hint),
    }
}
