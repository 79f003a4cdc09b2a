//! What all parts of a running agent share.

mod order_sync;
mod reports;
mod watcher;

use std::collections::HashMap;
use std::sync::Arc;

use drover_proto::files::read_settings;
use drover_proto::{Credentials, SecretFiles, Uid, pb};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};
use tonic::transport::Channel;

use self::order_sync::OrderSync;
use self::reports::ReportCache;
pub use self::watcher::RunningCheck;
use self::watcher::Watcher;
use crate::disks::History;
use crate::images::ImageCache;
use crate::journal::Journal;
use crate::pve::schema::Schema;
use crate::pve::volume_users::VolumeUsers;
use crate::pve::{Call, Node, Runner, StorageAccess};
use crate::queue::CommandQueue;
use crate::settings::{Paths, Settings};
use crate::vm_config::ExpectedConfig;

/// What each driver has worked out, so that an inventory sees a guest as its driver does.
pub struct ByUid<T>(Mutex<HashMap<Uid, Arc<T>>>);

impl<T> ByUid<T> {
    pub fn set(&self, uid: &Uid, value: Option<T>) {
        match value {
            Some(value) => self.0.lock().insert(uid.clone(), Arc::new(value)),
            None => self.0.lock().remove(uid),
        };
    }

    pub fn get(&self, uid: &str) -> Option<Arc<T>> {
        self.0.lock().get(uid).cloned()
    }
}

pub struct Context {
    pub node: Node,
    pub settings: Settings,
    /// The fingerprint in this coordinator's markers.
    pub ca: String,
    pub cluster: drover_proto::ClusterName,
    pub runner: Arc<Runner>,
    pub storages: StorageAccess,
    pub volume_users: VolumeUsers,
    pub queue: CommandQueue,
    pub journal: Journal,
    pub secrets: SecretFiles,
    pub images: ImageCache,
    pub reports: ReportCache,
    pub expected_configs: ByUid<ExpectedConfig>,
    pub disk_histories: ByUid<History>,
    pub order_sync: OrderSync,
    pub watcher: Watcher,
    /// Set while the coordinator is reachable.
    pub channel: watch::Sender<Option<Channel>>,
    /// Marked guests on this node for which the agent has no order.
    pub sightings: watch::Sender<pb::Sightings>,
    pub pve_version: OnceCell<String>,
    pub(crate) schema: Schema,
    /// Why the assignment could not be written to disk, while that lasts.
    pub save_failure: Mutex<Option<pb::Failure>>,
}

impl Context {
    pub fn open(paths: &Paths, credentials: &Credentials) -> anyhow::Result<Self> {
        let settings: Settings = read_settings(&paths.settings())?;
        let node = Node::open(&paths.root)?;
        let (ca, cluster) = (credentials.ca_fingerprint()?, node.members()?.cluster_name()?);
        let runner = Arc::new(Runner::open(&node, paths.state.join("calls"), settings.preload)?);
        Ok(Self {
            ca,
            cluster,
            storages: StorageAccess::new(node.clone(), runner.clone(), settings.storage_timeout),
            runner,
            volume_users: VolumeUsers::default(),
            queue: CommandQueue::new(settings.copies_per_storage.get().into()),
            journal: Journal::open(paths.state.join("journal"))?,
            secrets: SecretFiles::open(paths.state.join("secrets"))?,
            images: ImageCache::open(&paths.state.join("images"))?,
            reports: ReportCache::default(),
            expected_configs: ByUid(Mutex::default()),
            disk_histories: ByUid(Mutex::default()),
            order_sync: OrderSync::default(),
            watcher: Watcher::default(),
            channel: watch::Sender::default(),
            sightings: watch::Sender::default(),
            pve_version: OnceCell::new(),
            schema: Schema::default(),
            save_failure: Mutex::default(),
            node,
            settings,
        })
    }

    /// From `pve-manager/8.4.1/2a5fa54a (running kernel: …)`; empty when it cannot be had.
    pub async fn load_pve_version(&self) -> String {
        let ask = || async {
            let output = self.runner.query(&Call::version(), self.settings.storage_timeout).await?;
            output.split('/').nth(1).map(str::to_owned).ok_or(output)
        };
        self.pve_version.get_or_try_init(ask).await.cloned().unwrap_or_default()
    }
}
