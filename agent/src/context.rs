//! What all parts of a running agent share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use drover_proto::files::read_settings;
use drover_proto::{Credentials, SecretFiles, Uid, pb};
use tokio::sync::{OnceCell, watch};
use tonic::transport::Channel;

use crate::admission::Admission;
use crate::board::Board;
use crate::changes::Changes;
use crate::disks::History;
use crate::expectation::Expectation;
use crate::freshness::Freshness;
use crate::images::ImageCache;
use crate::journal::Journal;
use crate::pve::Node;
use crate::pve::borrowers::Borrowers;
use crate::pve::call::Call;
use crate::pve::runner::Runner;
use crate::pve::stamps::Listings;
use crate::pve::storage::Storage;
use crate::pve::volumes::Census;
use crate::settings::{Paths, Settings};

/// What each driver has worked out, so that a survey sees a guest as its driver does.
pub struct ByUid<T>(Mutex<HashMap<Uid, Arc<T>>>);

impl<T> Default for ByUid<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> ByUid<T> {
    pub fn set(&self, uid: &Uid, value: Option<T>) {
        match value {
            Some(value) => crate::lock(&self.0).insert(uid.clone(), Arc::new(value)),
            None => crate::lock(&self.0).remove(uid),
        };
    }

    pub fn get(&self, uid: &str) -> Option<Arc<T>> {
        crate::lock(&self.0).get(uid).cloned()
    }
}

pub struct Context {
    pub node: Node,
    pub settings: Settings,
    /// The fingerprint in this coordinator's markers.
    pub ca: String,
    pub cluster: drover_proto::ClusterName,
    pub runner: Runner,
    pub census: Census,
    pub listings: Listings,
    pub borrowers: Borrowers,
    pub admission: Admission,
    pub journal: Journal,
    pub secrets: SecretFiles,
    pub images: ImageCache,
    pub board: Board,
    pub expectations: ByUid<Expectation>,
    pub histories: ByUid<History>,
    pub freshness: Freshness,
    pub changes: Changes,
    /// Set while the coordinator is reachable.
    pub channel: watch::Sender<Option<Channel>>,
    /// Marked guests on this node that it has no order for.
    pub sightings: watch::Sender<pb::Sightings>,
    pub pve_version: OnceCell<String>,
    /// Why the orders that it holds are not on its disk.
    pub unsaved: Mutex<Option<pb::Failure>>,
}

impl Context {
    pub fn open(paths: &Paths, credentials: &Credentials) -> anyhow::Result<Self> {
        let settings: Settings = read_settings(&paths.settings())?;
        let node = Node::open(&paths.root)?;
        Ok(Self {
            ca: credentials.ca_fingerprint()?,
            cluster: node.members()?.cluster_name()?,
            runner: Runner::open(&node, paths.state.join("calls"), settings.preload)?,
            census: Census::default(),
            listings: Listings::default(),
            borrowers: Borrowers::default(),
            admission: Admission::new(settings.copies_per_storage.get().into()),
            journal: Journal::open(paths.state.join("journal"))?,
            secrets: SecretFiles::open(paths.state.join("secrets"))?,
            images: ImageCache::open(&paths.state.join("images"))?,
            board: Board::default(),
            expectations: ByUid::default(),
            histories: ByUid::default(),
            freshness: Freshness::default(),
            changes: Changes::default(),
            channel: watch::Sender::default(),
            sightings: watch::Sender::default(),
            pve_version: OnceCell::new(),
            unsaved: Mutex::default(),
            node,
            settings,
        })
    }

    /// From `pve-manager/8.4.1/2a5fa54a (running kernel: …)`; empty when it cannot be had.
    pub async fn ask_pve_version(&self) -> String {
        let ask = || async {
            let output = self.runner.query(&Call::version(), self.settings.storage_timeout).await?;
            output.split('/').nth(1).map(str::to_owned).ok_or(output)
        };
        self.pve_version.get_or_try_init(ask).await.cloned().unwrap_or_default()
    }

    /// The guests' volumes on a storage, counted no earlier than `since`.
    pub async fn volumes(
        &self,
        storage: &Storage,
        since: Instant,
    ) -> Result<Arc<Vec<pb::Volume>>, String> {
        self.census
            .volumes((&self.node, &self.runner), storage, since, self.settings.storage_timeout)
            .await
    }
}
