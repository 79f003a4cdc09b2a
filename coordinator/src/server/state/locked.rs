//! The state behind the coordinator's lock, and how changes reach the store and then the records.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::time::{Duration, Instant};

use drover_proto::{FleetName, GroupName, ImageKey, NodeId, Uid, Version, pb};
use parking_lot::{Mutex, RwLockUpgradableReadGuard};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tonic::{Result, Status};

use super::changed::{Changed, may_free_secrets};
use super::open_commands::OpenCommands;
use super::{AgentLink, HookTask};
use crate::store::{Change, Records, Store};

/// How long a disconnected node is waited for, as after a restart.
const RECONNECT_GRACE: Duration = Duration::from_secs(30);

pub struct State {
    pub records: Records,
    store: Mutex<Box<dyn Store>>,
    /// Applied to `records` already, and stored with the next commit.
    unsaved: Vec<Change>,
    pub changed: Changed,
    pub open_commands: OpenCommands,
    /// No secret has been written or given up since those that no record names were removed.
    pub secrets_are_tidy: bool,
    pub links: BTreeMap<NodeId, AgentLink>,
    /// When each node's link broke. A node that has had none counts from `started`.
    pub disconnected_at: BTreeMap<NodeId, Instant>,
    started: Instant,
    /// The version of each agent that was refused when it last called.
    pub refused_agents: BTreeMap<NodeId, Version>,
    /// Of the last assignment sent to any node.
    pub generation: u64,
    pub image_fetches: BTreeMap<ImageKey, ImageFetch>,
    /// Groups in which a VM has failed since the reconciler's last pass.
    pub groups_with_failures: BTreeSet<(FleetName, GroupName)>,
    /// By VM, which has one at a time.
    pub hook_tasks: BTreeMap<Uid, HookTask>,
    /// When the pause after each of these VMs ends. Another coordinator begins it anew.
    pub pauses: BTreeMap<Uid, Instant>,
}

/// A download, or an upload from a node, under way. Dropping this ends it.
pub struct ImageFetch {
    pub progress: watch::Sender<pb::Progress>,
    /// The node that was asked to send the image.
    pub from: Option<NodeId>,
    /// What was wrong with the bytes that node sent.
    pub refusal: Option<pb::Failure>,
    pub task: AbortHandle,
}

impl Drop for ImageFetch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The sole right to change the state. Others may read it until it does change.
pub struct WriteGuard<'a>(pub(super) RwLockUpgradableReadGuard<'a, State>);

impl Deref for WriteGuard<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl WriteGuard<'_> {
    pub fn edit<T>(&mut self, work: impl FnOnce(&mut State) -> T) -> T {
        self.0.with_upgraded(work)
    }

    /// As [`State::commit`], with readers kept out only once the store has been written.
    pub fn commit(&mut self, changes: Vec<Change>) -> Result<()> {
        if changes.is_empty() && self.unsaved.is_empty() {
            return Ok(());
        }
        let unsaved = self.edit(|state| std::mem::take(&mut state.unsaved));
        let written = self.write(unsaved, changes);
        self.edit(|state| state.apply_written(written))
    }
}

/// What the store has taken, or else why not and what is still unsaved.
type Written = Result<Vec<Change>, (Status, Vec<Change>)>;

impl State {
    /// Reads the records and begins a new epoch.
    pub fn load(mut store: Box<dyn Store>) -> anyhow::Result<Self> {
        let mut records = store.load()?;
        records.keep_index();
        records.epoch += 1;
        store.commit(&[Change::SetEpoch(records.epoch)])?;
        let mut open_commands = OpenCommands::default();
        store.open_commands()?.iter().for_each(|entry| open_commands.note(entry));
        Ok(Self {
            records,
            open_commands,
            store: Mutex::new(store),
            unsaved: Vec::new(),
            changed: Changed::default(),
            secrets_are_tidy: false,
            links: BTreeMap::new(),
            disconnected_at: BTreeMap::new(),
            started: Instant::now(),
            refused_agents: BTreeMap::new(),
            generation: 0,
            image_fetches: BTreeMap::new(),
            groups_with_failures: BTreeSet::new(),
            hook_tasks: BTreeMap::new(),
            pauses: BTreeMap::new(),
        })
    }

    /// Stores the changes, and only then applies them to the records.
    pub fn commit(&mut self, changes: Vec<Change>) -> Result<()> {
        let unsaved = std::mem::take(&mut self.unsaved);
        self.apply_written(self.write(unsaved, changes))
    }

    fn write(&self, mut batch: Vec<Change>, changes: Vec<Change>) -> Written {
        let unsaved = batch.len();
        let departures = self.open_commands.departures(&self.records, &changes);
        batch.extend(changes.into_iter().chain(departures));
        let stored = if batch.is_empty() { Ok(()) } else { self.store.lock().commit(&batch) };
        let changes = batch.split_off(unsaved);
        stored.map(|()| changes).map_err(|error| {
            let message = format!("cannot write to the store, so nothing was changed: {error:#}");
            (Status::internal(message), batch)
        })
    }

    fn apply_written(&mut self, written: Written) -> Result<()> {
        let changes = written.map_err(|(status, unsaved)| {
            (self.unsaved, self.secrets_are_tidy) = (unsaved, false);
            status
        })?;
        changes.into_iter().for_each(|change| self.apply(change));
        Ok(())
    }

    /// For what an agent has reported and would report again, so that many reports share one write.
    pub fn apply_unsaved(&mut self, change: Change) {
        let departures =
            self.open_commands.departures(&self.records, std::slice::from_ref(&change));
        for change in [change].into_iter().chain(departures) {
            self.unsaved.push(change.clone());
            self.apply(change);
        }
    }

    fn apply(&mut self, change: Change) {
        self.changed.note(&self.records, &change);
        self.secrets_are_tidy &= !may_free_secrets(&self.records, &change);
        if let Change::History(entry) | Change::Outcome(entry) = &change {
            self.open_commands.note(entry);
        }
        self.records.apply(change);
    }

    pub fn events(&mut self, guest: &Uid) -> Result<Vec<pb::Event>> {
        self.commit(Vec::new())?;
        let mut events = self.store.get_mut().events(guest).map_err(internal)?;
        // Releases up to 0.2 logged URLs whole.
        events.iter_mut().for_each(|it| drover_proto::web_url::hide_credentials(&mut it.text));
        Ok(events)
    }

    /// For reading the history, which the records do not hold.
    pub fn read_store<T>(
        &self,
        read: impl FnOnce(&mut dyn Store) -> anyhow::Result<T>,
    ) -> Result<T> {
        read(self.store.lock().as_mut()).map_err(internal)
    }

    pub fn is_connected(&self, node: &NodeId) -> bool {
        self.links.contains_key(node)
    }

    /// Connected, or disconnected so briefly that it is worth waiting for.
    pub fn is_expected(&self, node: &NodeId) -> bool {
        let away = || self.disconnected_at.get(node).unwrap_or(&self.started).elapsed();
        self.is_connected(node)
            || (self.records.nodes.contains_key(node) && away() < RECONNECT_GRACE)
    }

    /// Whether the guest has work under way on a node that is worth waiting for.
    pub fn is_worked_on(&self, uid: &str) -> bool {
        let record = self.records.guest(uid);
        record.is_some_and(|it| it.is_underway() && self.is_expected(&it.driver_id()))
    }
}

/// For a background task, which has no caller to tell.
pub fn or_log<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|status| tracing::error!("{}", status.message())).ok()
}

pub fn internal(error: impl std::fmt::Display) -> Status {
    Status::internal(format!("{error:#}"))
}
