//! What all parts of a running coordinator share. One lock guards it, so deciding and storing are one step.
//! Those who only look are let in while a long decision is made or stored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use drover_proto::{FleetName, GroupName, ImageKey, NodeId, SecretFiles, pb};
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockUpgradableReadGuard, RwLockWriteGuard};
use ring::rand::{SecureRandom, SystemRandom};
use tokio::sync::{Notify, watch};
use tokio::task::block_in_place;
use tonic::Status;

use super::links::Link;
use super::pki::Authority;
use super::settings::Settings;
use super::supply::Acquisition;
use crate::images::{Http, ImageStore};
use crate::plan::SecretKey;
use crate::store::{Change, Records, RosterEntry, Store};

pub const STORE_FILE: &str = "drover.db";
pub const SECRET_KEY_FILE: &str = "secrets.key";

/// How long those who wait for a node's work give it to come back, as after a restart.
const RETURN_TIME: Duration = Duration::from_secs(30);
/// Lets a burst of changes share one look.
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

pub struct Hub {
    pub settings: Settings,
    /// The coordinators that share the store.
    roster: watch::Receiver<Vec<RosterEntry>>,
    pub authority: Authority,
    pub images: ImageStore,
    pub http: Http,
    pub secrets: SecretFiles,
    pub secret_key: SecretKey,
    /// Records change only by whole commits, so they are sound even if a holder panicked.
    state: RwLock<State>,
    /// Agents come by the thousand. They queue here before they take `state`, so that only one
    /// at a time ties up a thread and competes with operators.
    pub agents_queue: tokio::sync::Mutex<()>,
    /// Wakes the reconciler.
    pub work: Notify,
    /// Wakes whoever hands out new VMIDs after collisions.
    pub collisions: Notify,
    /// Wakes whoever has new disks made for a VM that has moved away from its first.
    pub strandings: Notify,
    /// Wakes watchers.
    pub news: watch::Sender<()>,
}

pub struct State {
    pub records: Records,
    store: Mutex<Box<dyn Store>>,
    /// Applied to `records` already, and stored with the next commit.
    unsaved: Vec<Change>,
    pub links: BTreeMap<NodeId, Link>,
    /// When each node's link broke; for the others, `started`.
    pub lost: BTreeMap<NodeId, Instant>,
    pub refused: super::versions::Refused,
    started: Instant,
    pub generation: u64,
    pub acquisitions: BTreeMap<ImageKey, Acquisition>,
    /// Groups in which a VM has failed since the reconciler last looked.
    pub troubled: BTreeSet<(FleetName, GroupName)>,
}

impl Hub {
    pub fn open(
        dir: &Path,
        settings: Settings,
        roster: watch::Receiver<Vec<RosterEntry>>,
        mut store: Box<dyn Store>,
    ) -> anyhow::Result<Self> {
        super::links::make_room();
        let mut records = store.load()?;
        records.epoch += 1;
        store.commit(&[Change::SetEpoch(records.epoch)])?;
        let (unsaved, links, lost, generation, acquisitions, troubled) = Default::default();
        let state = State {
            records,
            store: Mutex::new(store),
            unsaved,
            links,
            lost,
            refused: BTreeMap::new(),
            started: Instant::now(),
            generation,
            acquisitions,
            troubled,
        };
        let explain = |failure: pb::Failure| anyhow!("{failure}; {}", failure.hint);
        let key = std::fs::read(dir.join(SECRET_KEY_FILE))
            .with_context(|| format!("cannot read {SECRET_KEY_FILE} in {}", dir.display()))?;
        Ok(Self {
            authority: Authority::load(dir)?,
            images: ImageStore::open(&dir.join("images"), &settings.images).map_err(explain)?,
            http: Http::new(&settings.images).map_err(explain)?,
            secrets: SecretFiles::open(dir.join("secrets"))?,
            secret_key: SecretKey::new(&key),
            settings,
            roster,
            state: RwLock::new(state),
            agents_queue: tokio::sync::Mutex::default(),
            work: Notify::new(),
            collisions: Notify::new(),
            strandings: Notify::new(),
            news: watch::Sender::default(),
        })
    }

    /// Its own and then the standbys', for join tokens and new operators' configs.
    pub fn addresses(&self) -> Vec<String> {
        let mut addresses = self.settings.addresses.clone();
        for address in self.roster.borrow().iter().flat_map(|member| &member.addresses) {
            if !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        addresses
    }

    /// If it has to wait, handshakes, keep-alives and image streams go on meanwhile.
    pub fn state(&self) -> RwLockWriteGuard<'_, State> {
        self.state.try_write().unwrap_or_else(|| block_in_place(|| self.state.write()))
    }

    /// For a short look, which need not wait for a [`Turn`] to end.
    pub fn look(&self) -> RwLockReadGuard<'_, State> {
        self.state.try_read().unwrap_or_else(|| block_in_place(|| self.state.read()))
    }

    /// For work that may write to the store; wakes everyone afterwards.
    pub fn change<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        self.decide(|turn| turn.edit(work))
    }

    /// The same for work that grows with the fleet.
    pub fn decide<T>(&self, work: impl FnOnce(&mut Turn) -> T) -> T {
        let result = self.in_turn(work);
        self.work.notify_one();
        self.news.send_replace(());
        result
    }

    /// Wakes nobody.
    pub fn in_turn<T>(&self, work: impl FnOnce(&mut Turn) -> T) -> T {
        block_in_place(|| work(&mut Turn(self.state.upgradable_read())))
    }

    /// Waits until `done` holds, looking again at every change and as nodes run out of time to return.
    pub async fn until(&self, mut done: impl FnMut(&State) -> bool) {
        let mut news = self.news.subscribe();
        while !done(&self.look()) {
            tokio::time::sleep(BETWEEN_LOOKS).await;
            _ = tokio::time::timeout(Duration::from_secs(1), news.changed()).await;
        }
    }
}

/// The sole right to change the state. Others may look at it until it does change.
pub struct Turn<'a>(RwLockUpgradableReadGuard<'a, State>);

impl Deref for Turn<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl Turn<'_> {
    pub fn edit<T>(&mut self, work: impl FnOnce(&mut State) -> T) -> T {
        self.0.with_upgraded(work)
    }

    /// As [`State::commit`], with lookers kept out only once the store has been written.
    pub fn commit(&mut self, changes: Vec<Change>) -> Result<(), Status> {
        if changes.is_empty() && self.unsaved.is_empty() {
            return Ok(());
        }
        let earlier = self.edit(|state| std::mem::take(&mut state.unsaved));
        let write = self.write(earlier, changes);
        self.edit(|state| state.believe(write))
    }
}

/// What the store has taken, or else why not and what is still unsaved.
type Written = Result<Vec<Change>, (Status, Vec<Change>)>;

impl State {
    /// Stores the changes, and only then believes them.
    pub fn commit(&mut self, changes: Vec<Change>) -> Result<(), Status> {
        let earlier = std::mem::take(&mut self.unsaved);
        self.believe(self.write(earlier, changes))
    }

    fn write(&self, mut batch: Vec<Change>, changes: Vec<Change>) -> Written {
        let earlier = batch.len();
        batch.extend(changes);
        let stored = if batch.is_empty() { Ok(()) } else { self.store.lock().commit(&batch) };
        let changes = batch.split_off(earlier);
        stored.map(|()| changes).map_err(|error| {
            let message = format!("cannot write to the store, so nothing was changed: {error:#}");
            (Status::internal(message), batch)
        })
    }

    fn believe(&mut self, written: Written) -> Result<(), Status> {
        let changes = written.map_err(|(status, unsaved)| {
            self.unsaved = unsaved;
            status
        })?;
        changes.into_iter().for_each(|change| self.records.apply(change));
        Ok(())
    }

    /// For what an agent has said and would say again, so that many reports share one write.
    pub fn note(&mut self, change: Change) {
        self.unsaved.push(change.clone());
        self.records.apply(change);
    }

    pub fn events(&mut self, guest: &drover_proto::Uid) -> Result<Vec<pb::Event>, Status> {
        self.commit(Vec::new())?;
        let mut events = self.store.get_mut().events(guest).map_err(internal)?;
        // Releases up to 0.2 logged URLs whole.
        events.iter_mut().for_each(|it| drover_proto::web_url::hide_credentials(&mut it.text));
        Ok(events)
    }

    pub fn history(
        &self,
        fleet: Option<&str>,
        limit: u32,
    ) -> Result<Vec<pb::HistoryEntry>, Status> {
        self.store.lock().history(fleet, limit).map_err(internal)
    }

    pub fn history_fleets(&self) -> Result<Vec<String>, Status> {
        self.store.lock().history_fleets().map_err(internal)
    }

    /// Connected, or away so briefly that it is worth waiting for.
    pub fn is_expected(&self, node: &NodeId) -> bool {
        let away = || self.lost.get(node).unwrap_or(&self.started).elapsed();
        self.links.contains_key(node)
            || (self.records.nodes.contains_key(node) && away() < RETURN_TIME)
    }
}

pub fn random<const N: usize>() -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| anyhow!("the system gives no random numbers"))?;
    Ok(bytes)
}

pub fn internal(error: impl std::fmt::Display) -> Status {
    Status::internal(format!("{error:#}"))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::server::{apply, history, init, storage};
    use crate::store::{Scope, Sqlite};

    fn hub_in(dir: &Path) -> Hub {
        init::init(init::InitOptions {
            dir: dir.to_owned(),
            listen: "127.0.0.1:7443".parse().unwrap(),
            addresses: Vec::new(),
            operator: "admin".into(),
            config: dir.join("config.toml"),
            may_exist: false,
        })
        .unwrap();
        let store = Box::new(Sqlite::open(&dir.join(STORE_FILE)).unwrap());
        let roster = watch::Sender::default().subscribe();
        Hub::open(dir, storage::settings(dir).unwrap(), roster, store).unwrap()
    }

    #[test]
    fn plan_and_history_never_take_the_turn_that_an_apply_needs() {
        let dir = tempfile::tempdir().unwrap();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let hub = runtime.block_on(async { hub_in(dir.path()) });
        hub.change(|state| state.commit(vec![history::entry("f", "ci", "apply", &[])])).unwrap();
        let text = "version: 1\nfleet: f\ngroups: { web: { template: 9000 } }\n".to_owned();
        let source = pb::FleetSource { text, ..Default::default() };
        let (answer, answers) = mpsc::channel();
        let look = async {
            let plan = apply::plan(&hub, &source).await.unwrap();
            let entries = [Scope::default(), Scope::new(vec!["f*".into()]).unwrap()].map(|scope| {
                history::list(&hub, &scope, &Default::default()).unwrap().entries.len()
            });
            answer.send((plan, entries)).unwrap();
        };
        let answered = std::thread::scope(|threads| {
            hub.in_turn(|_| {
                threads.spawn(|| runtime.block_on(look));
                answers.recv_timeout(Duration::from_secs(60))
            })
        });
        let (plan, entries) = answered.expect("they waited for the turn");
        assert!(plan.errors[0].message.contains("no node has joined"), "{:?}", plan.errors);
        assert_eq!(entries, [1, 1]);
    }
}
