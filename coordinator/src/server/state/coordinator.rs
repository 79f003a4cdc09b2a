//! The leader's services, and the ways to its state. One lock guards that, so deciding and storing are
//! one step. Readers are let in while a long decision is made or stored.

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use drover_proto::{SecretFiles, pb};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use tokio::sync::{Notify, watch};
use tokio::task::block_in_place;

use super::{State, WriteGuard};
use crate::images::{Http, ImageStore};
use crate::plan::SecretKey;
use crate::server::data_dir::{self, Settings};
use crate::server::pki::Authority;
use crate::store::{RosterEntry, Store};

/// Lets a burst of changes share one check.
const RECHECK_DELAY: Duration = Duration::from_millis(20);

pub struct Coordinator {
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
    pub wake: Wakeups,
}

/// A wake-up carries no data: it tells a task to look at the records again.
#[derive(Default)]
pub struct Wakeups {
    pub reconciler: Notify,
    /// The reconciler is woken by more than a report, and so should not wait for others.
    pub commanded: Notify,
    pub vmid_collisions: Notify,
    pub stranded_replaces: Notify,
    pub expiry: Notify,
    pub watchers: watch::Sender<()>,
}

impl Coordinator {
    pub fn open(
        dir: &Path,
        settings: Settings,
        roster: watch::Receiver<Vec<RosterEntry>>,
        store: Box<dyn Store>,
    ) -> anyhow::Result<Self> {
        let state = RwLock::new(State::load(store)?);
        let explain = |failure: pb::Failure| anyhow!("{failure}; {}", failure.hint);
        Ok(Self {
            secret_key: SecretKey::new(&data_dir::secret_key(dir)?),
            authority: Authority::load(dir)?,
            images: ImageStore::open(&dir.join("images"), &settings.images).map_err(explain)?,
            http: Http::new(&settings.images).map_err(explain)?,
            secrets: data_dir::secret_files(dir)?,
            settings,
            roster,
            state,
            agents_queue: tokio::sync::Mutex::default(),
            wake: Wakeups::default(),
        })
    }

    /// Its own addresses and then the standbys', for join tokens and new operators' configs.
    pub fn addresses(&self) -> Vec<String> {
        let mut addresses = self.settings.addresses.clone();
        for address in self.roster.borrow().iter().flat_map(|member| &member.addresses) {
            if !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        addresses
    }

    /// Exclusive access. If it has to wait, handshakes, keep-alives and image streams go on meanwhile.
    pub fn lock(&self) -> RwLockWriteGuard<'_, State> {
        self.state.try_write().unwrap_or_else(|| block_in_place(|| self.state.write()))
    }

    /// For a short read, which need not wait for a [`WriteGuard`] to be dropped.
    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.try_read().unwrap_or_else(|| block_in_place(|| self.state.read()))
    }

    /// As [`Self::write`], for short work, during which readers are kept out.
    pub fn edit<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        self.write(|guard| guard.edit(work))
    }

    /// For work that may write to the store. Wakes the reconciler and the watchers afterwards.
    pub fn write<T>(&self, work: impl FnOnce(&mut WriteGuard) -> T) -> T {
        let result = self.write_without_waking(work);
        self.wake.reconciler.notify_one();
        self.wake.commanded.notify_one();
        self.wake.watchers.send_replace(());
        result
    }

    pub fn write_without_waking<T>(&self, work: impl FnOnce(&mut WriteGuard) -> T) -> T {
        block_in_place(|| work(&mut WriteGuard(self.state.upgradable_read())))
    }

    /// Checks `done` at every change, and every second, since nodes run out of time to reconnect.
    pub async fn wait_until(&self, mut done: impl FnMut(&State) -> bool) {
        let mut changes = self.wake.watchers.subscribe();
        while !done(&self.read()) {
            tokio::time::sleep(RECHECK_DELAY).await;
            _ = tokio::time::timeout(Duration::from_secs(1), changes.changed()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::server::admin::init;
    use crate::server::data_dir::settings;
    use crate::server::operations::{apply, history};
    use crate::store::{Scope, Sqlite};

    fn coordinator_in(dir: &Path) -> Coordinator {
        init::init(init::InitOptions {
            dir: dir.to_owned(),
            listen: "127.0.0.1:7443".parse().unwrap(),
            addresses: Vec::new(),
            operator: "admin".into(),
            config: dir.join("config.toml"),
            may_exist: false,
        })
        .unwrap();
        let store = Box::new(Sqlite::open(&dir.join(data_dir::STORE_FILE)).unwrap());
        let roster = watch::Sender::default().subscribe();
        Coordinator::open(dir, settings::read(dir).unwrap(), roster, store).unwrap()
    }

    #[test]
    fn plan_and_history_never_take_the_write_guard_that_an_apply_needs() {
        let dir = tempfile::tempdir().unwrap();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let coordinator = runtime.block_on(async { coordinator_in(dir.path()) });
        coordinator
            .edit(|state| state.commit(vec![history::entry("f", "ci", "apply", &[])]))
            .unwrap();
        let text = "version: 1\nfleet: f\ngroups: { web: { template: 9000 } }\n".to_owned();
        let source = pb::FleetSource { text, ..Default::default() };
        let (answer, answers) = mpsc::channel();
        let look = async {
            let plan = apply::plan(&coordinator, &Default::default(), &source).await.unwrap();
            let entries = [Scope::default(), Scope::new(vec!["f*".into()]).unwrap()].map(|scope| {
                history::list(&coordinator, &scope, &Default::default()).unwrap().entries.len()
            });
            answer.send((plan, entries)).unwrap();
        };
        let answered = std::thread::scope(|threads| {
            coordinator.write_without_waking(|_| {
                threads.spawn(|| runtime.block_on(look));
                answers.recv_timeout(Duration::from_secs(60))
            })
        });
        let (plan, entries) = answered.expect("they waited for the write guard");
        assert!(plan.errors[0].message.contains("no node has joined"), "{:?}", plan.errors);
        assert_eq!(entries, [1, 1]);
    }
}
