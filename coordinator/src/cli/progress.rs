//! Shows work as it happens, on stderr: redrawn in place on a terminal, and otherwise as a log.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use drover_client::{Changes, Client, RECONNECT_TIMEOUT, Update, Watch, WatchEvent, WatchState};
use drover_proto::pb;

use super::render::live_view;
use super::render::progress_log::ProgressLog;
use super::terminal::{self, Screen};
use super::{Result, Session, json};

/// Why a command follows work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// The command ordered it. The word begins the headline: `Applying`.
    Ordered(&'static str),
    /// `drover release`, after which a VM that is gone has not been deleted.
    Releasing,
    /// `drover watch`, which shows every event, with `--json` as lines on stdout.
    Watching,
}

/// Follows the work on a target until it has settled, and gives the VMs and halts it ended with.
pub async fn follow(
    session: &Session,
    client: &Client,
    activity: Activity,
    target: &str,
) -> Result<pb::StatusReply> {
    session.attach(target);
    let (verb, watch) = match activity {
        Activity::Ordered(verb) => (verb, Watch::new(client, target)),
        Activity::Releasing => ("Releasing", Watch::new(client, target)),
        Activity::Watching => ("Watching", Watch::existing(client, target)),
    };
    let title = format!("{verb} {}", if target.is_empty() { "all fleets" } else { target });
    show(session, activity, title, watch).await
}

/// The same for some of a target's VMs, whatever the others are doing.
pub async fn follow_vms(
    session: &Session,
    client: &Client,
    title: String,
    target: &str,
    uids: BTreeSet<String>,
) -> Result<pb::StatusReply> {
    session.attach(target);
    show(session, Activity::Ordered(""), title, Watch::new(client, target).only(uids)).await
}

async fn show(
    session: &Session,
    activity: Activity,
    title: String,
    mut watch: Watch,
) -> Result<pb::StatusReply> {
    let mut display = Display::new(title, session.all || activity == Activity::Watching);
    display.log.releasing = activity == Activity::Releasing;
    let json_lines = session.json && activity == Activity::Watching;
    if json_lines && terminal::stdout_is_terminal() {
        // A redraw would wipe the JSON lines.
        display.screen = None;
    }
    while let Some(event) = watch.next().await? {
        match event {
            WatchEvent::Updated(changes) => {
                display.log_changes(watch.state(), &changes, watch.elapsed());
                let line = || json::text(&json::update(watch.state(), &changes), true);
                if json_lines && !terminal::stdout(&line()) {
                    return Err(session.interrupted());
                }
            }
            WatchEvent::Tick => display.redraw(watch.state(), watch.elapsed()),
            WatchEvent::Disconnected => {
                let limit = RECONNECT_TIMEOUT.as_secs();
                display.print(&format!("warning: lost the coordinator; trying again for {limit}s"));
            }
            WatchEvent::Reconnected(client) => {
                session.report_renewal(&client);
                display.print("The coordinator is back.");
            }
        }
    }
    let vms = watch.state().vms().into_iter().cloned().collect();
    Ok(pb::StatusReply { vms, halts: watch.state().halts.clone(), ..Default::default() })
}

/// Shows the upload of one image, as a transfer like any other.
pub struct UploadDisplay {
    pub image: String,
    display: Display,
    state: WatchState,
    started: Instant,
}

impl UploadDisplay {
    pub fn new(session: &Session, image: &str) -> Self {
        let display = Display::new(format!("Uploading {image}"), session.all);
        Self { image: image.into(), display, state: WatchState::default(), started: Instant::now() }
    }

    pub fn show(&mut self, progress: pb::Progress) {
        let (name, activity, progress) = (self.image.clone(), "uploading".into(), Some(progress));
        let transfers = vec![pb::Transfer { name, activity, progress, ..Default::default() }];
        let status = pb::StatusReply { transfers, ..Default::default() };
        self.state.merge(Update { status, is_complete: true }, self.started.elapsed());
        self.display.redraw(&self.state, self.started.elapsed());
    }
}

struct Display {
    title: String,
    /// Without one, the log is printed.
    screen: Option<Screen>,
    log: ProgressLog,
}

impl Display {
    fn new(title: String, every_event: bool) -> Self {
        Self { title, screen: Screen::open(), log: ProgressLog::new(every_event) }
    }

    fn log_changes(&mut self, state: &WatchState, changes: &Changes, now: Duration) {
        if self.screen.is_none() {
            terminal::stderr(&self.log.next(state, changes, now));
        }
    }

    fn redraw(&mut self, state: &WatchState, now: Duration) {
        match &mut self.screen {
            Some(screen) => screen.draw(&live_view::frame(&self.title, state, now, screen.size())),
            // A wait that lasts gets a line although nothing changed.
            None => self.log_changes(state, &Changes::default(), now),
        }
    }

    /// Prints a line that no redraw wipes.
    fn print(&mut self, text: &str) {
        if let Some(screen) = &mut self.screen {
            screen.draw("");
        }
        terminal::stderr(text);
    }
}
